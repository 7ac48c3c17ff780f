//! Tools for an app's own tests: a throwaway Postgres, and a worker that ticks only when the test says so.
//!
//! Turn the feature `testing` on in the `[dev-dependencies]` entry for pgfleet. It needs a Unix system with the
//! Postgres server binaries installed, and downloads nothing.
//!
//! Keep the registration of your kinds in a function, so that tests and production share it. [`TestInstance`] has an
//! example. Do not pause tokio's clock, because time-outs then fire during real I/O.
//!
//! | To | Use |
//! | --- | --- |
//! | start a server, or crash it | [`TempPostgres`] |
//! | run a pass | [`TestInstance::tick`], or [`TestInstance::tick_until`] for a long-running one |
//! | test a handoff or the fence | [`TestInstance::lose_claim`] |
//! | give the worker mail | [`TestInstance::tell`], [`TestInstance::ask`] |
//! | see its timers, or make them due | [`TestInstance::timers`], [`TestInstance::deliver_timer`] |
//! | make a schedule fire | [`TestInstance::set_checkpoint`] |
//! | stand in for a shared limit | [`TestInstance::grant_permits`], [`TestInstance::refuse_permits`] |
//! | call a constructor alone, with no database or feature | [`Claimed::new`](crate::Claimed::new) |

mod binaries;
mod instance;
mod keeper;
mod postgres;
mod store_thread;
mod timers;

pub use self::timers::Timer;
pub use instance::TestInstance;
pub use postgres::{TempPostgres, TempPostgresBuilder};
