//! The messages that act on one existing row, or on all the rows of a kind.

use std::time::Duration;

use actix::Message;

use super::RowMessage;
use crate::Error;
use crate::model::Target;
use crate::store::command::{Action, Command, Selection};

/// Defines a message with the constructors that they all share.
macro_rules! row_message {
    ($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty)?) => $action:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name(Selection, Action);

        impl $name {
            /// For one row. If it does not exist, the answer is [`Error::UnknownRow`].
            pub fn new(kind: impl Into<String>, key: impl Into<String> $(, $argument: $type)?) -> Self {
                let key = Some(key.into());
                Self(Selection { kind: kind.into(), key, must_exist: true }, $action)
            }

            /// For every row of a kind, if it has any.
            pub fn kind(kind: impl Into<String> $(, $argument: $type)?) -> Self {
                Self(Selection { kind: kind.into(), key: None, must_exist: false }, $action)
            }

            /// Answers 0 instead of an error if the row does not exist.
            pub fn if_exists(mut self) -> Self {
                self.0.must_exist = false;
                self
            }
        }

        impl Message for $name {
            type Result = Result<u64, Error>;
        }

        impl RowMessage for $name {}

        impl From<$name> for Command {
            fn from($name(selection, action): $name) -> Self {
                Self::Act(selection, action)
            }
        }
    };
}

row_message! {
    /// Deletes rows, with their checkpoints, mail and runs. None of their fenced transactions commits afterwards.
    ///
    /// It also deletes rows that are [retired](Retire). So does `TRUNCATE pgfleet.worker`, but a `DELETE` on that
    /// table does not.
    Remove() => Action::Remove
}

row_message! {
    /// Stops rows and takes them out of the table `worker` and the replicas' memory, but keeps their fields,
    /// checkpoints, mail, timers and runs. A row's count of failures and the time of its last tick are dropped within
    /// a minute or two. The view `retired` and `inspect::RetiredRow` list such rows.
    ///
    /// The worker is told to stop with [`StopReason::Removed`](crate::model::StopReason::Removed), and its fenced
    /// transactions cannot commit while the row is retired. But a pass may retire its own row in a transaction, and
    /// that one still commits, with its checkpoint and answers. A row of a kind that is [on
    /// demand](crate::Kind::on_demand) stays, or comes back at once, if it has mail.
    ///
    /// [`Declare`](super::Declare), [`Remove`], [`CancelTimer`](super::CancelTimer) and the repeat of an idempotency
    /// key still find a retired row. To every other message it is unknown, unless that is mail and the kind is on
    /// demand.
    ///
    /// # Coming back
    ///
    /// `Declare` brings the row back, and so does any `INSERT` of its name into `worker`, or renaming another row to
    /// that name.
    ///
    /// - `Declare` sets only the fields that it names, and none with `if_absent`. An `INSERT` sets them all, to their
    ///   defaults if it leaves them out.
    /// - A suspension stands.
    /// - Its mail is delivered, with the timers that fell due meanwhile.
    /// - A schedule counts the firings in between as missed.
    /// - A cursor goes on from its position. Until then it holds `cursor::passed` back, so remove one that will not
    ///   return.
    ///
    /// Above `READ COMMITTED`, declaring a row that was retired after the transaction's snapshot is a serialization
    /// failure.
    Retire() => Action::Retire
}

row_message! {
    /// Stops rows until they are resumed.
    Suspend() => Action::Suspend(None)
}

impl Suspend {
    /// Says why. When a whole kind is suspended, rows that already were keep their own reason.
    pub fn reason(mut self, reason: impl Into<String>) -> Self {
        self.1 = Action::Suspend(Some(reason.into()));
        self
    }
}

row_message! {
    /// Lets suspended rows run again.
    Resume() => Action::Resume(None)
}

impl Resume {
    /// Resumes only rows that were suspended for exactly this reason.
    pub fn reason(mut self, reason: impl Into<String>) -> Self {
        self.1 = Action::Resume(Some(reason.into()));
        self
    }
}

row_message! {
    /// Changes the time between two ticks, without restarting the worker.
    SetPollRate(poll_rate: Duration) => Action::SetPollRate(poll_rate)
}

row_message! {
    /// Changes how many replicas run a row at once. When it falls, the highest slots stop.
    SetTarget(target: impl Into<Target>) => Action::SetTarget(target.into())
}

row_message! {
    /// Asks for one extra tick now. Wakes during a pass merge into one tick after it.
    ///
    /// A wake stands until a tick that began after it has run, through handoffs and crashes. It
    /// cuts a failure's backoff down to a second, but never a retry time that the error named.
    Wake() => Action::Wake
}

row_message! {
    /// Asks a schedule for one extra firing now. Requests never merge: each is one firing, so one
    /// that is sent again after [`Error::Unavailable`] may fire twice, unless it has an
    /// [idempotency key](Self::idempotency_key).
    ///
    /// A request waits until its firing has committed, through handoffs, crashes and suspensions.
    /// That firing overlaps no other, and the regular ones keep their times.
    ///
    /// The answer is [`Error::Invalid`] if the row is not a schedule, or already has 100 requests
    /// waiting. For a whole kind such rows are passed over, unless none is a schedule.
    Fire() => Action::Fire(None)
}

impl Fire {
    /// Makes it safe to send again. A row that knows this key of 1 to 512 bytes gets no other firing, and counts as
    /// fired. In SQL, `fire` gives the first firing's time. The row remembers the key until 24 hours after the
    /// firing.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.1 = Action::Fire(Some(key.into()));
        self
    }
}

row_message! {
    /// Withdraws the firings that [`Fire`] asked for and that have not committed, and answers with how
    /// many there were. One that is running goes on, but its transaction cannot commit.
    WithdrawFirings() => Action::WithdrawFirings
}

/// Moves one running row to another replica, with its checkpoint, even if its kind is pinned.
///
/// It answers 1 once the holder has been asked, and 0 if the row already runs on the replica that is named. A pass
/// that is still running after `drain_timeout` is dropped. Balance then makes up for the move with other rows, and
/// leaves this one until a replica joins or goes. To keep a row somewhere for good, have it [require a
/// label](super::Declare::requires). A row may be moved to a sick replica, but leaves again if it fails there.
///
/// The answer is [`Error::UnknownRow`] if there is no such row, and [`Error::Invalid`] with the reason if the row is
/// not running, has no limit, has nowhere to go, or is on its way to another replica.
#[derive(Clone, Debug)]
#[must_use]
pub struct Move {
    kind: String,
    key: String,
    to: Option<String>,
}

impl Move {
    /// To the eligible replica that would then have the lowest load. Of a row with several slots,
    /// the lowest slot moves.
    pub fn new(kind: impl Into<String>, key: impl Into<String>) -> Self {
        Self { kind: kind.into(), key: key.into(), to: None }
    }

    /// To the replica of this name, which must be active and eligible, and have room.
    pub fn to(mut self, replica: impl Into<String>) -> Self {
        self.to = Some(replica.into());
        self
    }
}

impl Message for Move {
    type Result = Result<u64, Error>;
}

impl RowMessage for Move {}

impl From<Move> for Command {
    fn from(Move { kind, key, to }: Move) -> Self {
        Self::Move { kind, key, to }
    }
}
