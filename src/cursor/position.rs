//! A cursor's checkpoint: which rows it has passed.

use serde::{Deserialize, Serialize};

/// A row is passed if its id is at most `after_id`; or if its id is at most `highest_id` and
/// either `seen` sees its transaction, or `window` covers it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Position {
    /// The table's name, to notice a config that now names another.
    pub(super) table: Option<String>,
    /// The identity of the table whose transaction ids the snapshots speak of.
    pub(super) identity: Option<String>,
    /// Set after a restore, or by hand. The transaction ids of these rows may be another cluster's.
    pub(super) after_id: Option<i64>,
    /// After a restore, the rows above this are known to be new whatever their transaction ids.
    pub(super) highest_id: Option<i64>,
    pub(super) seen: Option<Snapshot>,
    pub(super) window: Option<Window>,
    /// The table's sequence was found behind the cursor. It stays set when the sequence catches
    /// up, since the rows inserted meanwhile would be skipped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) ids_went_back: bool,
}

/// The rows that `to` sees and `seen` does not are being delivered, and are done up to `last_id`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    pub(super) to: Snapshot,
    pub(super) last_id: i64,
}

impl Position {
    /// Whether ids that count as passed are being given out again. `ceiling` is the highest id
    /// from before a restore.
    pub(super) fn is_ahead_of(&self, sequence_at: Option<i64>, ceiling: Option<i64>) -> bool {
        let passed = ceiling.max(self.after_id);
        self.ids_went_back || sequence_at.zip(passed).is_some_and(|(at, passed)| at < passed)
    }

    /// The id up to which the open window, or the next one, has nothing to deliver.
    pub(super) fn done_to(&self) -> Option<i64> {
        self.after_id.max(self.window.as_ref().map(|window| window.last_id))
    }
}

/// What to tell about a cursor that [is ahead of](Position::is_ahead_of) its table.
pub(super) fn ids_went_back(table: &str) -> String {
    format!(
        "the ids of {table} have gone back, and the cursor would skip new rows; suspend its row, \
         call set_checkpoint with NULL to start over or with {{\"after_id\": N}} to go on above N, \
         and resume it. The sequence must stand at N or above"
    )
}

/// A `pg_snapshot`, which says which transactions had ended at some moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Snapshot {
    pub(super) xmin: u64,
    /// No transaction from this one on had ended.
    pub(super) xmax: u64,
    /// Those below `xmax` that had not.
    running: Vec<u64>,
}

impl Snapshot {
    /// Sees every transaction of any cluster.
    pub(super) const EVERYTHING: Self =
        Self { xmin: u64::MAX >> 1, xmax: u64::MAX >> 1, running: Vec::new() };

    /// The running transactions, with commas between them.
    pub(super) fn running(&self) -> String {
        self.running.iter().map(u64::to_string).collect::<Vec<_>>().join(",")
    }
}

impl std::fmt::Display for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}:{}", self.xmin, self.xmax, self.running())
    }
}

impl From<Snapshot> for String {
    fn from(snapshot: Snapshot) -> Self {
        snapshot.to_string()
    }
}

impl TryFrom<String> for Snapshot {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (xmin, rest) = text.split_once(':')?;
            let (xmax, running) = rest.split_once(':')?;
            let running = running.split_terminator(',').map(|xid| xid.parse().ok());
            let running = running.collect::<Option<_>>()?;
            Some(Self { xmin: xmin.parse().ok()?, xmax: xmax.parse().ok()?, running })
        };
        parse().ok_or_else(|| format!("{text:?} is not a snapshot"))
    }
}
