//! Typed reads of the whole fleet, for an app's own admin page. Needs the feature `inspect`.
//!
//! The `pgfleet` command and the dashboard read through this module, and `--json` prints these
//! types as they serialize. Everything comes from the database, so it works on a fleet with no
//! kinds, and while every replica is down.
//!
//! ```no_run
//! use pgfleet::inspect::{Check, Query, Row, State};
//!
//! # async fn admin(fleet: pgfleet::Fleet) -> Result<(), pgfleet::Error> {
//! let inspector = fleet.inspect();
//! let overview = inspector.overview(&Check::new()).await?;
//! println!("{}: {}", overview.verdict.level, overview.verdict.headline);
//!
//! let mut query = Query::<Row>::new().kind("sync").states([State::Failing]);
//! loop {
//!     let page = inspector.list(&query).await?;
//!     for row in &page.items {
//!         println!("{}: {}", row.key, row.explain(page.at));
//!     }
//!     let Some(next) = page.next else { break };
//!     query = query.after(next);
//! }
//! # Ok(()) }
//! ```
//!
//! Nothing here is cached, and an overview reads every row. A query leaves configs, checkpoints' values and mail
//! bodies out unless it asks for them. Each page starts after the last record of the one before, so rows that come or
//! go meanwhile make no other repeat or go missing.
//!
//! Only the version of pgfleet that wrote this JSON, or a [`PageToken`], can read it back.
//! Times serialize as RFC 3339, and durations as numbers of seconds. A time that Postgres can hold
//! and [`Timestamp`] cannot, such as `infinity`, reads as `Timestamp::MAX` or `Timestamp::MIN`.

mod cursors;
pub(crate) mod database;
pub(crate) mod filter;
#[cfg(any(feature = "ui-axum-0_8", feature = "ui-actix-web"))]
mod handoffs;
pub(crate) mod json;
mod limits;
mod listing;
mod overview;
pub(crate) mod phrases;
mod query;
mod reasons;
mod records;
mod replica;
mod retired;
mod row;
mod timings;
mod verdict;
mod words;

use std::time::Duration;

pub use jiff::Timestamp;

pub use self::cursors::Cursor;
use self::database::Views;
#[cfg(any(feature = "ui-axum-0_8", feature = "ui-actix-web"))]
pub(crate) use self::handoffs::Handoff;
pub use self::limits::LimitUse;
pub use self::listing::{Page, PageToken};
pub use self::overview::{Check, KindCounts, Overview, SuspendedManager};
pub use self::query::{Query, Record, RowRecord};
pub use self::records::{Checkpoint, ClaimEvent, Instance, Mail, Run};
pub use self::replica::Replica;
pub use self::retired::RetiredRow;
pub use self::row::{Row, Schedule};
pub use self::timings::{KindTimings, Minute, ReplicaTimings, RowTimings, Timings, Top, TopQuery};
pub use self::verdict::{ExampleRow, Finding, Verdict};
pub use self::words::{
    ClaimChange, Level, MailState, Outcome, ReplicaState, State, StuckIn, Trouble, WaitReason,
};
use crate::Fleet;

/// Reads the fleet's public views. Get one from [`Fleet::inspect`]. It
/// is cheap to clone.
///
/// Each read borrows one connection from the fleet's [pool](Fleet::pool), and needs only a
/// read-only monitor's grants.
#[derive(Clone, Debug)]
pub struct Inspector {
    db: Views,
}

impl Fleet {
    /// Typed reads of the whole fleet, for an admin page. Needs the feature `inspect`.
    pub fn inspect(&self) -> Inspector {
        Inspector { db: Views::new(self, Duration::from_secs(30)) }
    }
}

impl Inspector {
    /// How long a statement, and the wait for its connection, may each take. 30 s by default.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.db.pool.timeout =
            timeout.clamp(Duration::from_millis(1), Duration::from_secs(24 * 3600));
        self
    }

    pub(crate) fn database(&self) -> &Views {
        &self.db
    }
}
