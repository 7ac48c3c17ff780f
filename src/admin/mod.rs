//! What the `pgfleet` command and the dashboard share. It is not public API, and changes without notice.

pub mod text;

pub use crate::inspect::database::{Answer, TimedPool};
pub use crate::inspect::filter::Filter;
#[cfg(feature = "cli")]
pub use crate::schema::migrate::drain_and_migrate;
