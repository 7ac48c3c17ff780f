//! The message that takes a cursor back.

use actix::Message;

use super::RowMessage;
use crate::Error;
use crate::store::command::Command;

/// Has a cursor and all its shards deliver their rows again, from the oldest in the table. They need not
/// be stopped: no batch from before commits afterwards. The answer is the number of shards.
///
/// To rebuild a projection, send it in a transaction, and then empty the projection in the same one.
///
/// The answer is [`Error::Invalid`] if rows that the cursor has passed were deleted since, as it would not
/// get those again. Copies of the rows that come again are dropped, if they were set aside.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rewind {
    kind: String,
    name: String,
    after_id: Option<i64>,
    despite_pruning: bool,
}

impl Rewind {
    /// For the cursor with this key, or whose shards have the keys `name/0`, `name/1` and so on.
    pub fn new(kind: impl Into<String>, name: impl Into<String>) -> Self {
        Self { kind: kind.into(), name: name.into(), after_id: None, despite_pruning: false }
    }

    /// Only the rows above this id come again. A shard that has not come so far stays where it is.
    pub fn after_id(mut self, id: i64) -> Self {
        self.after_id = Some(id);
        self
    }

    /// Goes on with the rows that are left, even if some were deleted.
    pub fn despite_pruning(mut self) -> Self {
        self.despite_pruning = true;
        self
    }
}

impl Message for Rewind {
    type Result = Result<u64, Error>;
}

impl RowMessage for Rewind {}

impl From<Rewind> for Command {
    fn from(Rewind { kind, name, after_id, despite_pruning }: Rewind) -> Self {
        Self::Rewind { kind, name, after_id, despite_pruning }
    }
}
