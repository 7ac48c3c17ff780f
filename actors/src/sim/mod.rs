//! For tests: a database in memory, on tokio's clock, and the [`contract`] that it shares with the
//! Postgres store.

mod backup;
mod claims;
pub mod contract;
mod fence;
mod keys;
mod limits;
mod listing;
mod loads;
mod mail;
mod offers;
mod reports;
mod retired;
mod rows;
mod sending;
mod sessions;
mod store;
mod tables;
mod timers;
mod tries;

use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::{Mutex, MutexGuard};
use tokio::task::yield_now;
use tokio::time::Instant;

pub use self::backup::Backup;
pub use self::fence::Fence;
pub use self::sending::Uncommitted;
use self::store::MemoryStore;
use self::tables::Tables;
use crate::Error;
use crate::model::{LeaseId, Row, RowId, StopReason, Token};
use crate::store::command::Command;
use crate::store::{Candidate, Claim, Member, Store};

/// A database in memory. A call is made of the same statements as on Postgres, each of which is a
/// transaction that takes no time and never fails.
#[derive(Clone, Default)]
pub struct Database(Arc<Mutex<Tables>>);

/// A claim as the database records it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The life of the row that it was made on.
    pub row: RowId,
    /// The row's kind.
    pub kind: Arc<str>,
    /// The row's key.
    pub key: Arc<str>,
    /// The slot, unless the row had no limit.
    pub slot: Option<u32>,
    /// Its token.
    pub token: Token,
    /// The lease that keeps it.
    pub lease: LeaseId,
    /// The name of the replica that took that lease.
    pub holder: Arc<str>,
}

/// One line of the history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// When it happened.
    pub at: Instant,
    /// What happened.
    pub step: Step,
    /// The claim that it happened to.
    pub claim: Holding,
    /// Present if the claim was made in this step.
    pub terms: Option<Box<Terms>>,
}

/// How things stood when a claim was made, so that a test can judge whether it was allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The row.
    pub row: Row,
    /// What the holder joined as.
    pub holder: Arc<Candidate>,
    /// If the holder has a ceiling on the kind, the weight of all its rows of that kind afterwards.
    pub weight_held: Option<u64>,
}

/// A step in the life of a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It was made, while the row had this target.
    Claimed(Option<u32>),
    /// Its holder freed it.
    Released(StopReason),
    /// Its holder gave the whole lease back.
    Left,
    /// A sweep freed it.
    Expired,
    /// Another replica ended its lease, whose session had closed.
    SessionClosed,
    /// The database went back to a time when it did not stand.
    Lost,
    /// It had been freed, and the database went back to a time when it stood.
    Revived,
}

impl Database {
    /// A store for one replica, which lets other tasks run between the statements of a call.
    pub fn store(&self) -> Rc<dyn Store> {
        self.store_with(|| yield_now().map(Ok).boxed_local())
    }

    /// A store that awaits `between` between the statements of a call. An error ends the call.
    pub fn store_with(
        &self,
        between: impl Fn() -> LocalBoxFuture<'static, Result<(), Error>> + 'static,
    ) -> Rc<dyn Store> {
        let mut tables = self.tables();
        tables.connections += 1;
        let connection = tables.connections;
        Rc::new(MemoryStore { db: self.clone(), connection, between: Box::new(between) })
    }

    /// Asks the live replicas of this name to drain, as the SQL function `drain` does.
    pub fn ask_to_drain(&self, name: &str) {
        self.tables().ask_to_drain(name);
    }

    /// Sets how many claims one sweep may free, so that a small fleet can need several.
    pub fn limit_sweeps(&self, claims: Option<usize>) {
        self.tables().sweep_limit = claims;
    }

    /// Changes rows from outside any replica, as psql would.
    pub fn apply(&self, command: impl Into<Command>) -> Result<u64, Error> {
        self.tables().apply(&command.into())
    }

    /// Prunes the whole change log, so that a reader that is behind has missed something.
    pub fn prune(&self) {
        let mut tables = self.tables();
        tables.pruned = tables.log.len();
    }

    /// Frees a claim behind its holder's back, as an operator or a failover could.
    pub fn revoke(&self, token: Token) {
        self.tables().free(token, Step::Expired);
    }

    /// Runs `change`, and keeps what it does out of the change log, as if the triggers were off.
    pub fn unlogged(&self, change: impl FnOnce()) {
        let (entries, listeners) = {
            let mut tables = self.tables();
            (tables.log.len(), std::mem::take(&mut tables.listeners))
        };
        change();
        let mut tables = self.tables();
        tables.log.truncate(entries);
        tables.listeners = listeners;
    }

    /// The members of every scope.
    pub fn members(&self) -> Vec<Member> {
        self.tables().members()
    }

    /// A claim as its holder would read it.
    pub fn read_claim(&self, token: Token) -> Option<Claim> {
        self.tables().read_claim(token, None)
    }

    /// The name of the replica that took a live lease.
    pub fn name_of(&self, lease: LeaseId) -> Option<String> {
        self.tables().live(lease).map(|lease| lease.candidate.name.clone())
    }

    /// Every row with its details, the manager rows included.
    pub fn rows(&self) -> Vec<Row> {
        let tables = self.tables();
        let rows = tables.rows.values();
        rows.map(|stored| Row { details: Some(stored.details(None)), ..stored.row.clone() })
            .collect()
    }

    /// Every claim.
    pub fn claims(&self) -> Vec<Holding> {
        self.tables().claims.values().map(|claim| claim.holding.clone()).collect()
    }

    /// The history, after its first `skip` lines. It is never swept, so that tests can read it all.
    pub fn history(&self, skip: usize) -> Vec<Entry> {
        self.tables().history.get(skip..).unwrap_or_default().to_vec()
    }

    /// Whether the lease has neither expired nor been given back.
    pub fn is_live(&self, lease: LeaseId) -> bool {
        self.tables().live(lease).is_some()
    }

    /// When the lease expires, if it is live.
    pub fn expiry(&self, lease: LeaseId) -> Option<Instant> {
        self.tables().live(lease).map(|lease| lease.expires)
    }

    /// Whether the claim has not been freed.
    pub fn stands(&self, token: Token) -> bool {
        self.tables().claims.contains_key(&token)
    }

    /// Whether a wake on the row still waits for its tick.
    pub fn is_woken(&self, row: RowId) -> bool {
        self.tables().rows.get(&row).is_some_and(|stored| stored.woken.is_some())
    }

    /// The last error that was stored for a slot.
    pub fn last_error(&self, row: RowId, slot: u32) -> Option<Arc<str>> {
        self.tables().rows.get(&row)?.slots.get(&slot)?.record.error.clone()
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock()
    }
}
