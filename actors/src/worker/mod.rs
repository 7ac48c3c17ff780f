//! The traits through which the actors call the app's code, and what that code is given.

mod checkpoint_memory;
mod context;
mod held_claim;
pub mod limits;
pub mod mail;
mod waits;

use futures_util::future::BoxFuture;

pub use self::checkpoint_memory::CheckpointMemory;
pub(crate) use self::context::ScheduleNotes;
pub use self::context::{Item, Loan, WorkerContext};
pub use self::held_claim::HeldClaim;
use crate::BoxError;
use crate::model::StopReason;

/// Builds the workers of one kind. It is only called on the app's runtime.
pub trait Factory: Send + Sync {
    /// Builds the worker for the claim and config of `context`.
    fn build(&self, context: WorkerContext) -> BoxFuture<'_, Result<Box<dyn Runner>, BoxError>>;

    /// Whether its workers are schedules. Only a pass of such a worker knows when it is due, so it
    /// gets a tick as soon as it is built, and after each backoff. Its runs are its firings.
    fn builds_schedules(&self) -> bool {
        false
    }

    /// Whether this error of a driver's comes from an outage or from another transaction, and so says
    /// nothing against the mail that the pass was handling.
    fn is_outage(&self, _error: &(dyn std::error::Error + 'static)) -> bool {
        false
    }
}

/// A built worker. It is only called, and dropped, on the app's runtime.
pub trait Runner: Send {
    /// Runs one pass.
    fn tick(&mut self, context: WorkerContext) -> BoxFuture<'_, Result<(), BoxError>>;

    /// Runs the stop hook.
    fn stop(&mut self, reason: StopReason) -> BoxFuture<'_, ()>;
}
