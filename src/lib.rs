//! Keeps an app's long-lived background workers running across its replicas, on the Postgres that
//! the app already has.
//!
//! A worker is a row, named by a `kind` and a `key`. Each replica starts a [`Fleet`] and registers
//! the kinds that it can run. Replicas claim rows, and each claimed row ticks at its `poll_rate`.
//! When a replica stops or dies, the others carry its rows on.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use pgfleet::{Declare, Fleet, Tick};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), pgfleet::Error> {
//!     let fleet = Fleet::builder("postgres://localhost/app")
//!         .worker_fn("sync", |tick: Tick| async move {
//!             // Commits only while this replica's claim on the row stands.
//!             let tx = tick.transaction().await?;
//!             tx.execute("INSERT INTO sync_log (tenant) VALUES ($1)", &[&tick.key()]).await?;
//!             tx.commit().await?;
//!             Ok(())
//!         })
//!         .start()
//!         .await?;
//!
//!     fleet.send(Declare::new("sync", "acme").poll_rate(Duration::from_secs(5))).await?;
//!     fleet.shutdown_on_signal().await
//! }
//! ```
//!
//! # Where to look
//!
//! | To | See |
//! | --- | --- |
//! | start a replica | [`Builder`], [`ManagerConfig`], [`Kind`] |
//! | write a worker | [`Worker`], [`Tick`], [`Transaction`], [`RetryAfter`] |
//! | change rows | [`Declare`], [`Retire`], [`Remove`], [`Suspend`], [`Resume`], [`SetPollRate`], [`SetTarget`], [`Wake`], [`Fire`], [`WithdrawFirings`], [`Rewind`] |
//! | reach a worker | [`Tell`], [`Ask`], [`CancelTimer`], [`Tick::receive`], [`Mail`] |
//! | share a limit | [`SetLimit`], [`Tick::acquire`], [`Permit`] |
//! | place rows | [`Builder::label`], [`Declare::requires`], [`Declare::weight`], [`Kind::max_weight`], [`Move`], [`Fleet::locate`] |
//! | watch and stop a replica | [`GetStatus`], [`Subscribe`], [`Fleet::health`], [`Drain`], [`Fleet::shutdown`] |
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! | --- | --- | --- |
//! | `tls` | yes | TLS connections, through rustls |
//! | `schedule` | yes | The `schedule` module: workers that fire on a cron expression |
//! | `sqlx-0_9`, `sqlx-0_8` | no | Fenced transactions and row messages on the app's own `PgPool` of that version |
//! | `inspect` | no | The `inspect` module: typed reads of the whole fleet, for an admin page |
//! | `ui` | no | The `ui` module: the dashboard, to mount in axum or actix-web |
//! | `ui-axum-0_8`, `ui-actix-web` | no | The same for one of the two, without the other's dependencies |
//! | `metrics` | no | Metrics through the `metrics` facade |
//! | `opentelemetry` | no | Mail carries the current trace context and gets a span, through tracing-opentelemetry 0.34 |
//! | `testing` | no | The `testing` module: a throwaway Postgres, and single ticks |
//! | `cli` | no | The `pgfleet` command |

#[cfg(feature = "inspect")]
#[doc(hidden)]
pub mod admin;
pub mod cursor;
#[cfg(feature = "inspect")]
pub mod inspect;
#[cfg(feature = "schedule")]
pub mod schedule;
#[cfg(all(feature = "testing", unix))]
pub mod testing;
#[cfg(any(feature = "ui-axum-0_8", feature = "ui-actix-web"))]
pub mod ui;

mod fenced;
mod fleet;
mod pg;
mod rows_from;
mod schema;
mod store;
mod worker;

pub use pgfleet_actors::messages::{
    Ask, CancelTimer, Declare, DeclareMany, Drain, Fire, GetStatus, Move, Reconcile, Remove,
    RemoveLimit, Resume, Retire, Rewind, RowMessage, SetLimit, SetPollRate, SetTarget, Subscribe,
    Suspend, Tell, Wake, WithdrawFirings,
};
pub use pgfleet_actors::model::{MANAGER_KIND, StopReason, Target};
pub use pgfleet_actors::worker::limits::Permit;
pub use pgfleet_actors::{
    BackoffStatus, BoxError, Cause, Error, Event, Events, Health, InstanceStatus, Kind, Manager,
    ManagerConfig, ReplicaState, RetryAfter, RetryPolicy, RunnerConfig, Status,
};
// Their types are part of the API, so an app can name the very versions that pgfleet uses.
pub use {actix, deadpool_postgres, tokio_postgres};

#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub use crate::fenced::SqlxTransactionError;
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub use crate::fenced::sqlx::{SqlxConnection, SqlxPool, SqlxTransaction};
pub use crate::fenced::{FencedError, Transaction, TransactionError};
pub use crate::fleet::{Builder, Fleet, Holder};
pub use crate::schema::script::{migration_sql, migration_sql_from};
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub use crate::worker::step::SqlxTransactionRef;
pub use crate::worker::{Claimed, Connection, FencedTransaction, Mail, Tick, Worker};

/// Compiles the code in the README and the manual. A test fails if a page with Rust is missing here.
#[cfg(all(doctest, unix, feature = "schedule"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/recipes.md")]
#[doc = include_str!("../docs/schedules.md")]
#[doc = include_str!("../docs/cursors.md")]
#[doc = include_str!("../docs/mail.md")]
#[doc = include_str!("../docs/drivers.md")]
#[doc = include_str!("../docs/placement.md")]
#[doc = include_str!("../docs/deploying.md")]
#[doc = include_str!("../docs/dashboard.md")]
struct Manual;
