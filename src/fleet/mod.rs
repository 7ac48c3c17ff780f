//! Starting a replica, the threads that it runs on, and the handle that the app keeps.

mod builder;
mod handle;
mod host;
mod lease_thread;
mod locate;
mod signals;

pub use self::builder::Builder;
pub use self::handle::Fleet;
pub use self::locate::Holder;
