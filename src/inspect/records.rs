//! What the views say of a row beside its state: its claims, runs, checkpoints and mail.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{ClaimChange, MailState, Outcome, StuckIn, json};

/// A live replica's claim, from the view `instance`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Instance {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The slot, unless the row has no limit.
    pub slot: Option<u32>,
    /// The claim's token.
    pub token: i64,
    /// The holder's name.
    pub replica: String,
    /// The holder's lease.
    pub replica_id: i64,
    /// When it was claimed.
    #[serde(with = "json")]
    pub claimed_at: Timestamp,
    /// The slot's failures in a row.
    pub failures: u64,
    /// The slot's last error.
    pub last_error: Option<String>,
    /// When that was stored.
    #[serde(with = "json")]
    pub last_error_at: Option<Timestamp>,
    /// The holder's labels.
    pub replica_labels: BTreeMap<String, String>,
    /// Whether its row has been removed, so that it is about to stop.
    pub removed: bool,
    /// When a pass or a constructor began that is overlong and still runs.
    #[serde(with = "json")]
    pub stuck_since: Option<Timestamp>,
}

/// The beginning or the end of a claim, from the view `history`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClaimEvent {
    /// When it happened.
    #[serde(with = "json")]
    pub at: Timestamp,
    /// What happened.
    pub event: ClaimChange,
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The slot, unless the row has no limit.
    pub slot: Option<u32>,
    /// The claim's token.
    pub token: i64,
    /// The holder's name.
    pub replica: Option<String>,
    /// Why the claim ended, such as `shutdown` or `rebalance`.
    pub reason: Option<String>,
}

/// One entry of a row's recent runs, from the view `run`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Run {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The slot, unless the row has no limit.
    pub slot: Option<u32>,
    /// What happened.
    pub outcome: Outcome,
    /// When it last happened. A failure is dated by its end, and the others by their beginning.
    #[serde(with = "json")]
    pub at: Timestamp,
    /// How long it took then. A recovery has none, nor has a stuck job that was not seen to end.
    #[serde(with = "json")]
    pub duration: Option<Duration>,
    /// How many times in a row it happened.
    pub count: u64,
    /// When it first happened.
    #[serde(with = "json")]
    pub first_at: Timestamp,
    /// The name of the replica that it happened on.
    pub replica: Option<String>,
    /// A failure's error, as it last read.
    pub error: Option<String>,
    /// Which job was stuck.
    pub stuck_in: Option<StuckIn>,
    /// The time that a schedule's successful firing was for.
    #[serde(default, with = "json")]
    pub firing_time: Option<Timestamp>,
    /// How many firings were passed over before it. The count stops at 10,000.
    pub missed: Option<u32>,
    /// The trace of the mail that a failure last left unanswered, or else of its pass.
    pub trace_id: Option<String>,
}

/// A slot's checkpoint, from the view `checkpoint`.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The slot.
    pub slot: u32,
    /// When it was saved.
    #[serde(with = "json")]
    pub saved_at: Timestamp,
    /// Its value, if the query [asked for it](super::Query::with_value). It may hold secrets.
    #[serde(default, deserialize_with = "json::present", skip_serializing_if = "Option::is_none")]
    pub value: Option<Box<RawValue>>,
}

/// It leaves out the value.
impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Checkpoint");
        fields.field("kind", &self.kind).field("key", &self.key).field("slot", &self.slot);
        fields.field("saved_at", &self.saved_at).finish_non_exhaustive()
    }
}

/// Mail that is waiting for an answer, is delayed or was set aside, from the view `mail`.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mail {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// Its id, which serializes as a string. Waiting mail is taken lowest id first, apart from mail
    /// that was delayed. A lower id may still arrive after a higher one was taken.
    #[serde(with = "json")]
    pub id: i64,
    /// Where it is.
    pub state: MailState,
    /// When it was sent.
    #[serde(with = "json")]
    pub sent_at: Timestamp,
    /// The time since then, or for mail that was delayed, since it came due.
    #[serde(with = "json")]
    pub age: Duration,
    /// When it is or was due, if it was delayed.
    #[serde(with = "json")]
    pub deliver_at: Option<Timestamp>,
    /// Its name as a timer.
    pub timer: Option<String>,
    /// An ask's deadline.
    #[serde(with = "json")]
    pub deadline: Option<Timestamp>,
    /// When it was set aside.
    #[serde(with = "json")]
    pub set_aside_at: Option<Timestamp>,
    /// Why it was set aside. This may quote the body.
    pub reason: Option<String>,
    /// How many tries at it have failed or killed their holders, since it was last sent.
    pub tries: u32,
    /// Its body, if the query [asked for it](super::Query::with_body). It may hold secrets.
    #[serde(default, deserialize_with = "json::present", skip_serializing_if = "Option::is_none")]
    pub body: Option<Box<RawValue>>,
}

/// It leaves out the body and the reason.
impl fmt::Debug for Mail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Mail");
        fields.field("kind", &self.kind).field("key", &self.key).field("id", &self.id);
        fields.field("state", &self.state).finish_non_exhaustive()
    }
}
