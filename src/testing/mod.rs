//! Tools for an app's own tests. Needs the `testing` feature and a Unix system.

mod binaries;
mod instance;
mod keeper;
mod postgres;
mod store_thread;
mod timers;

pub use self::timers::Timer;
pub use instance::TestInstance;
pub use postgres::{TempPostgres, TempPostgresBuilder};
