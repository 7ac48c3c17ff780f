//! The control messages. The [`Manager`](crate::Manager) handles them all.

mod declare;
mod limit;
mod mail;
mod rewind;
mod rows;

use actix::Message;

pub use declare::{Declare, DeclareMany};
pub use limit::{RemoveLimit, SetLimit};
pub use mail::to_json;
pub use mail::{Ask, CancelTimer, Tell};
pub use rewind::Rewind;
pub use rows::{
    Fire, Move, Remove, Resume, Retire, SetPollRate, SetTarget, Suspend, Wake, WithdrawFirings,
};

use crate::store::command::Command;
use crate::{Error, Events, Status};

/// A control message that changes rows. It is durable, takes effect on whichever replica holds them, and answers with
/// the number of rows that it created, changed, retired, removed, woke, fired or told, or of the timers that it
/// cancelled, or of the limits that it changed.
///
/// Only pgfleet's own messages implement this trait.
///
/// # Order
///
/// A replica applies the messages about one row in the order in which it receives them, even if you do not wait for
/// the answers. A message about a whole kind counts as one about each of its rows. A message that failed with
/// [`Error::Unavailable`] may still take effect, even after a later message has.
///
/// # Deadlines and the queue
///
/// These hold for a message that is sent through a fleet. Past a deadline, the answer is [`Error::Unavailable`].
/// [`Tell`] and [`Ask`] have deadlines of their own.
///
/// | Step | Deadline | Past it, the message |
/// | --- | --- | --- |
/// | Waiting behind earlier messages about its rows | 30 s in which no message goes through, and 10 minutes in all | has no effect |
/// | Waiting for a connection | 10 s in which no message goes through, and 60 s in all | has no effect |
/// | Running | 10 s and 0.5 ms for each row, with 5 s to wait for a lock | may have taken effect |
///
/// The messages and mail that wait to be sent may take 256 MiB, which is about 130,000 small ones. Past that, the
/// answer is [`Error::QueueFull`].
///
/// A shutdown waits for them. If the database has not confirmed them all by its end, it returns
/// [`Error::Unconfirmed`] with their number. That includes messages that were sent with `do_send` and dropped
/// earlier, for which the fleet also logs a warning, at most once a minute.
pub trait RowMessage:
    Message<Result = Result<u64, Error>> + Into<Command> + Send + 'static
{
}

/// Reconciles now, and answers when that is done. A standby tries the manager row.
#[derive(Clone, Copy, Debug)]
pub struct Reconcile;

impl Message for Reconcile {
    type Result = Result<(), Error>;
}

/// Hands this replica's rows over, and answers when it holds none. It claims no more afterwards,
/// but still answers control messages.
///
/// Idle instances are released at once, and each busy one as its pass ends. A pass that is still
/// running after `drain_timeout` is dropped.
#[derive(Clone, Copy, Debug)]
pub struct Drain;

impl Message for Drain {
    type Result = Result<(), Error>;
}

/// Asks for a snapshot of this replica. It sends no statement.
#[derive(Clone, Copy, Debug)]
pub struct GetStatus;

impl Message for GetStatus {
    type Result = Result<Status, Error>;
}

/// Asks for a stream of this replica's events from now on.
#[derive(Clone, Copy, Debug)]
pub struct Subscribe;

impl Message for Subscribe {
    type Result = Result<Events, Error>;
}
