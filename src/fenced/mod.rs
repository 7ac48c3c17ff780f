//! The fenced transaction. It takes as many round trips as a plain one, on either driver.
//!
//! ```text
//! begin    BEGIN; name the transaction; set the mark
//!          …the pass's own statements…
//! commit   save the checkpoint, answer mail, record the step; check the fence; COMMIT
//! ```
//!
//! The name is that of the lease, so that a sweep can end the transaction if this process freezes.
//! The fence and COMMIT travel in one message, so that a frozen process cannot sit on the fence's locks.
//!
//! A pass may switch to a role that has no rights on our schema. So each of our statements runs
//! under the role that the transaction began with, and leaves the pass its own.
//!
//! Postgres cannot be made to refuse a COMMIT that the pass sends itself, short of taking the snapshot
//! before the pass can choose an isolation level. So the transaction sets a *mark* on its session, which
//! our commit clears and a rollback undoes. A mark that is still there shows such a COMMIT.
//!
//! On a connection of the fleet's own pool that leads straight to the server, the commit's call is a
//! prepared statement. SQL's EXECUTE runs it, as that can share a message with COMMIT.
//!
//! BEGIN is answered before the pass's first statement is sent. If the two went together and BEGIN was
//! cancelled, that statement would commit by itself.
//!
//! [`calls`] and [`ending`] have the flow, [`pending`] what waits for the commit, and [`wire`] what they
//! ask of a driver.

mod calls;
mod claim;
mod connections;
mod database;
mod ending;
mod error;
mod outage;
mod pending;
mod pooled;
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub(crate) mod sqlx;
mod transaction;
mod turns;
mod wire;

pub(crate) use self::calls::parse_checkpoint;
pub(crate) use self::claim::FencedClaim;
pub(crate) use self::connections::Connections;
#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
pub use self::error::SqlxTransactionError;
pub use self::error::{FencedError, TransactionError};
pub(crate) use self::outage::is_outage;
pub use self::transaction::Transaction;
