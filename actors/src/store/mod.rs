//! The one trait through which the actors reach the database, and the values that cross it.

mod claim;
pub mod command;
mod lease;
mod limit;
mod listing;
mod mail;
mod member;
mod report;
mod run;
mod sending;
mod session;
mod summary;

use async_trait::async_trait;

pub use self::claim::*;
use self::command::Command;
pub use self::lease::*;
pub use self::limit::*;
pub use self::listing::*;
pub use self::mail::*;
pub use self::member::*;
pub use self::report::*;
pub use self::run::*;
pub use self::sending::*;
pub use self::session::*;
pub use self::summary::*;
use crate::Error;

/// The database, as one replica uses it.
///
/// Every call ends, by a deadline of the store's own if need be. After an error, or when the
/// future is dropped, the outcome is unknown: the call may have taken effect, or may yet. So each
/// is safe to repeat, and harmless when it arrives late.
///
/// The database may go back in time, by a restore or a failover. Leases and claims are then lost or
/// revived, but no lease id, token or row id is issued twice, and the next listing has
/// [`missed`](Listing::missed) set. On Postgres, new ids and tokens are never lower than the server's clock, and
/// every reconcile checks whether the server's start time or the files of pgfleet's tables have changed.
///
/// An idle replica makes at most five calls a second. One renewal keeps all its claims, and a reconcile reads only
/// what has changed. Attempts at rows that are held elsewhere slow down to one every 30 s. They need no call while the
/// active replicas stay the same and `reconcile_interval` is at most 5 s. The audit, every five minutes, takes one
/// statement for each 50,000 rows, and the timings of all rows go in one summary, about as often as a renewal.
#[async_trait(?Send)]
pub trait Store:
    LeaseStore + SessionStore + ListingStore + ClaimStore + ReportStore + MailStore + LimitStore
{
    /// Changes rows, and returns how many.
    async fn apply(&self, command: &Command) -> Result<u64, Error>;

    /// Waits until the server next refuses this replica a connection because it has too many.
    async fn next_refused_connection(&self) -> Error {
        std::future::pending().await
    }
}
