//! The plain values that every other module shares.

mod ids;
mod limits;
mod row;
mod stop_reason;
mod time;

pub use self::ids::*;
pub(crate) use self::limits::*;
pub use self::limits::{MAILBOX_LIMIT, MAX_TARGET, MAX_WEIGHT, Terms, check_kind};
pub use self::row::*;
pub use self::stop_reason::StopReason;
pub(crate) use self::time::earliest;
