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
    /// Deletes rows, with their checkpoints, mail and runs. None of their fenced transactions commits
    /// afterwards. It also deletes rows that are [retired](Retire).
    Remove() => Action::Remove
}

row_message! {
    /// Stops rows and takes them out of the table `worker`, but keeps their checkpoints, mail, timers
    /// and runs. A row goes on from those when it is declared again. Until then it counts as unknown
    /// for most messages, though not for [`Remove`].
    ///
    /// A pass may retire its own row, and its transaction still commits. A row of a kind that is
    /// [on demand](crate::Kind::on_demand) stays, or comes back at once, if it has mail.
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
    /// Makes it safe to send again. A row that knows this key of 1 to 512 bytes gets no other firing, and
    /// counts as fired. It remembers the key until 24 hours after the firing.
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
/// It answers 1 once the holder has been asked, and 0 if the row already runs on the replica that
/// is named. A pass that is still running after `drain_timeout` is dropped. Balance then makes up
/// for the move with other rows, and leaves this one until a replica joins or goes.
///
/// The answer is [`Error::UnknownRow`] if there is no such row, and [`Error::Invalid`] with the
/// reason if the row is not running, has nowhere to go, or is on its way to another replica.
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
