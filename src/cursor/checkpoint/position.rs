//! A cursor's checkpoint: which rows it has passed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::delivered::Delivered;
use super::snapshot::Snapshot;
use super::start::Declaration;
use crate::cursor::restore::copies::XidRange;
use crate::cursor::shards::inherited::Inherited;
use crate::cursor::shards::shard::Shard;
use crate::cursor::table::catalog::Catalog;

/// A row is passed if its id is at most `after_id`; or if its id is at most `highest_id` and
/// `seen` sees its transaction, or `window` or `inherited` covers it. `new_since` makes one exception,
/// and no row in a gap of `delivered` is passed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
// Ignoring a typing error in a checkpoint that is set by hand would deliver the whole table again.
#[serde(default, deny_unknown_fields, expecting = "a cursor's checkpoint")]
pub(crate) struct Position {
    /// The table's name, to notice a config that names another. An operator leaves it out to
    /// accept the table as it stands.
    pub(crate) table: Option<String>,
    /// The identity of the table whose transaction ids the snapshots speak of. There is none while
    /// the cursor finishes the rows from before a restore.
    pub(crate) identity: Option<String>,
    /// Set after a restore, or by hand. The transaction ids of these rows may be another cluster's.
    pub(crate) after_id: Option<i64>,
    /// After a restore, the rows above this are known to be new whatever their transaction ids.
    pub(crate) highest_id: Option<i64>,
    pub(crate) seen: Option<Snapshot>,
    pub(crate) window: Option<Window>,
    pub(crate) delivered: Delivered,
    /// The ids among which an audit found a row in doubt. Each start checks them again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) in_doubt: Option<RangeInclusive<i64>>,
    /// The table's sequence was found below this id, which the cursor had passed. It stays set when
    /// the sequence catches up, since the rows inserted meanwhile would be skipped.
    pub(crate) ids_went_back: Option<i64>,
    /// The table that had this one's name, while that has undelivered rows. A restore loses its oid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rotated_to: Option<String>,
    /// The id column and the filter under which the rows were passed.
    pub(crate) id_column: Option<String>,
    pub(crate) filter: Option<BTreeMap<String, String>>,
    /// The oids of the partitions and child tables whose rows the snapshots account for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) parts: Option<BTreeSet<u32>>,
    /// Set when new rows may have low ids. A row that was inserted in this cluster after this
    /// snapshot is new, whatever `after_id` and the snapshots from before a restore say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) new_since: Option<Snapshot>,
    /// The transaction ids of the restored rows that `new_since` does not see.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) copies: Option<XidRange>,
    /// An operator's word that the low rows up to this transaction id are not new. It moves
    /// `new_since`, and is not written back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) copies_up_to: Option<u64>,
    /// The shard whose rows all this speaks of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) shard: Option<Shard>,
    /// A shard has no doubt about shard values that changed before this transaction id, at which it
    /// began or its table was accepted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) accepted_at: Option<u64>,
    /// How far the shards before a `reshard` had come, until the first window after it closes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) inherited: Vec<Inherited>,
    /// All that is stored of a cursor that starts at the present, until it first runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) declared: Option<Declaration>,
    /// The transaction that stores this sets aside the copies that were staged under this id. It is not read back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) staged: Option<i64>,
    /// The same, for the copy that it has replayed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) replayed: Option<i64>,
}

/// The rows that `to` sees and `seen` does not are being delivered, and are done up to `last_id`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Window {
    pub(crate) to: Snapshot,
    pub(crate) last_id: i64,
}

impl Position {
    /// The name of the table that this position is of, unless that is the given one: restored
    /// under the same name, or renamed. A position that has passed nothing suits any table.
    pub(crate) fn other_table(&self, catalog: &Catalog) -> Option<&str> {
        let is_same_table = self.identity.as_ref() == Some(&catalog.identity);
        let has_passed_rows = self.newest().is_some() || self.after_id.is_some();
        self.table
            .as_deref()
            .filter(|&name| name != catalog.name && !is_same_table && has_passed_rows)
    }

    /// Whether a cursor with this shard may go on from here. One that was set by hand suits any.
    pub(crate) fn suits(&self, shard: Option<&Shard>) -> bool {
        self.shard.as_ref() == shard || self.shard.is_none() && self.is_set_by_hand()
    }

    pub(crate) fn is_set_by_hand(&self) -> bool {
        self.table.is_none() && self.identity.is_none() && self.highest_id.is_none()
    }

    /// Whether an operator has accepted the table as it stands, or set the whole checkpoint.
    pub(crate) fn is_accepted(&self) -> bool {
        self.table.is_none()
    }

    /// Without what was known of the table before an operator accepted it.
    pub(crate) fn into_accepted(mut self) -> Self {
        self.delivered.forget_counts();
        Self { parts: None, new_since: None, copies: None, ..self }
    }

    /// As a running cursor lists rows: it goes by its snapshots above `highest_id` too.
    pub(crate) fn running(&self) -> Self {
        Self { highest_id: Some(i64::MAX), ..self.clone() }
    }

    /// The position that has passed every row which no listing will find, delivered or not.
    pub(crate) fn by_snapshots(&self) -> Self {
        Self { delivered: Delivered::default(), ..self.running() }
    }

    /// Whether the cursor may have come to this row already.
    pub(crate) fn has_gone_past(&self, id: i64, xid: u64) -> bool {
        Some(id) <= self.after_id
            || self.seen.as_ref().is_some_and(|seen| seen.sees(xid))
            || self.window.as_ref().is_some_and(|open| id <= open.last_id && open.to.sees(xid))
    }

    /// Whether the snapshots are from before a restore, and the rows that they left are not done.
    pub(crate) fn is_finishing_old_rows(&self) -> bool {
        self.identity.is_none()
    }

    /// The latest snapshot under which any row was passed.
    pub(crate) fn newest(&self) -> Option<&Snapshot> {
        let earlier = self.inherited.iter().filter_map(Inherited::newest).chain(&self.seen);
        let open = self.window.as_ref().map(|window| &window.to);
        open.or_else(|| earlier.max_by_key(|snapshot| snapshot.age_order()))
    }

    /// The id up to which the open window, or the next one, has nothing to deliver.
    pub(crate) fn done_to(&self) -> Option<i64> {
        let awaits_low_ids = self.new_since.is_some() && !self.is_finishing_old_rows();
        let after_id = self.after_id.filter(|_| !awaits_low_ids);
        after_id.max(self.window.as_ref().map(|window| window.last_id))
    }
}
