//! A cursor's checkpoint: which rows it has passed, and how that is stored.
//!
//! Version 0.1.0 refuses a checkpoint with a field that it does not know. It does not look at
//! `table`, though, as long as `identity` matches. So the facts that it lacks are stored as a
//! comment after the table's name: `app.outbox /* {"parts":[16391]} */`. If `identity` does not
//! match, that version stops at such a name, rather than go on without those facts.
//!
//! A shard's checkpoint does have fields of its own, since that version must not go on from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::catalog::Catalog;
use super::copies::XidRange;
use super::inherited::Inherited;
use super::shard::Shard;
use super::snapshot::Snapshot;

/// A row is passed if its id is at most `after_id`; or if its id is at most `highest_id` and
/// `seen` sees its transaction, or `window` or `inherited` covers it. `new_since` makes one exception.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub(super) struct Position {
    /// The table's name, to notice a config that names another. An operator leaves it out to
    /// accept the table as it stands.
    pub(super) table: Option<String>,
    /// The identity of the table whose transaction ids the snapshots speak of. There is none while
    /// the cursor finishes the rows from before a restore.
    pub(super) identity: Option<String>,
    /// Set after a restore, or by hand. The transaction ids of these rows may be another cluster's.
    pub(super) after_id: Option<i64>,
    /// After a restore, the rows above this are known to be new whatever their transaction ids.
    pub(super) highest_id: Option<i64>,
    pub(super) seen: Option<Snapshot>,
    pub(super) window: Option<Window>,
    /// The table's sequence was found behind the cursor. It stays set when the sequence catches
    /// up, since the rows inserted meanwhile would be skipped.
    pub(super) ids_went_back: bool,
    /// The oids of the partitions and child tables whose rows the snapshots account for.
    pub(super) parts: Option<BTreeSet<u32>>,
    /// Set when new rows may have low ids. A row that was inserted in this cluster after this
    /// snapshot is new, whatever `after_id` and the snapshots from before a restore say.
    pub(super) new_since: Option<Snapshot>,
    /// The transaction ids of the restored rows that `new_since` does not see.
    pub(super) copies: Option<XidRange>,
    /// An operator's word that the low rows up to this transaction id are not new. It moves
    /// `new_since`, and is not written back.
    pub(super) copies_up_to: Option<u64>,
    /// The shard whose rows all this speaks of.
    pub(super) shard: Option<Shard>,
    /// How far the shards before a `reshard` had come, until the first window after it closes.
    pub(super) inherited: Vec<Inherited>,
}

/// The rows that `to` sees and `seen` does not are being delivered, and are done up to `last_id`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Window {
    pub(super) to: Snapshot,
    pub(super) last_id: i64,
}

impl Position {
    /// The name of the table that this position is of, unless that is the given one: restored
    /// under the same name, or renamed.
    pub(super) fn other_table(&self, catalog: &Catalog) -> Option<&str> {
        let is_same_table = self.identity.as_ref() == Some(&catalog.identity);
        self.table.as_deref().filter(|&name| name != catalog.name && !is_same_table)
    }

    /// Whether a cursor with this shard may go on from here. One that was set by hand suits any.
    pub(super) fn suits(&self, shard: Option<&Shard>) -> bool {
        let is_set_by_hand =
            self.table.is_none() && self.identity.is_none() && self.highest_id.is_none();
        self.shard.as_ref() == shard || self.shard.is_none() && is_set_by_hand
    }

    /// Whether the snapshots are from before a restore, and the rows that they left are not done.
    pub(super) fn is_finishing_old_rows(&self) -> bool {
        self.identity.is_none()
    }

    /// The latest snapshot under which any row was passed.
    pub(super) fn newest(&self) -> Option<&Snapshot> {
        let earlier = self.inherited.iter().filter_map(Inherited::newest).chain(&self.seen);
        let open = self.window.as_ref().map(|window| &window.to);
        open.or_else(|| earlier.max_by_key(|snapshot| snapshot.age_order()))
    }

    /// The id up to which the open window, or the next one, has nothing to deliver.
    pub(super) fn done_to(&self) -> Option<i64> {
        let awaits_low_ids = self.new_since.is_some() && !self.is_finishing_old_rows();
        let after_id = self.after_id.filter(|_| !awaits_low_ids);
        after_id.max(self.window.as_ref().map(|window| window.last_id))
    }
}

/// The JSON form. A new field in an unsharded checkpoint would stop the replicas of version 0.1.0.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "a cursor's checkpoint")]
struct Stored {
    table: Option<String>,
    identity: Option<String>,
    after_id: Option<i64>,
    highest_id: Option<i64>,
    seen: Option<Snapshot>,
    window: Option<Window>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    ids_went_back: bool,
    #[serde(skip_serializing)]
    copies_up_to: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    shard: Option<Shard>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inherited: Vec<Inherited>,
    /// The fields of later versions. They are not written back, as they would be out of date.
    #[serde(flatten, skip_serializing)]
    unknown: BTreeMap<String, IgnoredAny>,
}

/// The comment after the table's name.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Comment {
    #[serde(skip_serializing_if = "Option::is_none")]
    parts: Option<BTreeSet<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    new_since: Option<Snapshot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    copies: Option<XidRange>,
}

impl From<Position> for Stored {
    fn from(position: Position) -> Self {
        let Position { identity, after_id, highest_id, seen, window, ids_went_back, .. } = position;
        let comment = Comment {
            parts: position.parts,
            new_since: position.new_since,
            copies: position.copies,
        };
        let table = match (position.table, serde_json::to_string(&comment)) {
            (Some(name), Ok(json)) if comment != Comment::default() => {
                Some(format!("{name} /* {json} */"))
            }
            (name, _) => name,
        };
        let (copies_up_to, unknown) = (None, BTreeMap::new());
        Self {
            table,
            identity,
            after_id,
            highest_id,
            seen,
            window,
            ids_went_back,
            copies_up_to,
            shard: position.shard,
            inherited: position.inherited,
            unknown,
        }
    }
}

impl TryFrom<Stored> for Position {
    type Error = String;

    fn try_from(stored: Stored) -> Result<Self, String> {
        let Stored {
            table,
            identity,
            after_id,
            highest_id,
            seen,
            window,
            ids_went_back,
            copies_up_to,
            shard,
            inherited,
            unknown,
        } = stored;
        let earlier = inherited.iter().filter_map(|old| old.shard.as_ref());
        earlier.chain(&shard).try_for_each(Shard::check).map_err(|error| error.to_string())?;
        if shard.is_none() && !inherited.is_empty() {
            return Err("only a shard's checkpoint can have `inherited`".to_owned());
        }
        // In a checkpoint that no cursor wrote, an unknown field is a typing error. Ignoring it
        // would deliver the whole table again.
        let is_set_by_hand = table.is_none() && identity.is_none() && highest_id.is_none();
        let stray =
            unknown.keys().next().map(String::as_str).or(copies_up_to.map(|_| "copies_up_to"));
        if let Some(field) = stray.filter(|_| is_set_by_hand) {
            return Err(format!("unknown field `{}`, expected `after_id`", field.escape_debug()));
        }
        // A name cannot end like a comment, as it would then be in quotes.
        let commented =
            table.as_deref().and_then(|text| text.strip_suffix(" */")?.rsplit_once(" /* "));
        let (table, Comment { parts, new_since, copies }) = match commented {
            Some((name, json)) => {
                let comment = serde_json::from_str(json).map_err(|error| error.to_string())?;
                (Some(name.to_owned()), comment)
            }
            None => (table, Comment::default()),
        };
        Ok(Self {
            table,
            identity,
            after_id,
            highest_id,
            seen,
            window,
            ids_went_back,
            parts,
            new_since,
            copies,
            copies_up_to,
            shard,
            inherited,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_checkpoint_of_the_first_version_is_written_back_as_it_was() {
        let stored = json!({
            "table": "public.event", "identity": "7/5/16390", "after_id": null, "highest_id": 9,
            "seen": "740:745:740,742", "window": {"to": "750:750:", "last_id": 8},
        });
        let position = Position::deserialize(&stored).unwrap();
        assert_eq!(serde_json::to_value(position).unwrap(), stored);
    }

    #[test]
    fn a_name_that_looks_like_a_comment_stays_apart_from_the_comment() {
        for parts in [None, Some(BTreeSet::new()), Some([7, 9].into())] {
            let table = Some(r#"public."a /* {""parts"":[1]} */""#.to_owned());
            let position = Position { table, parts, ..Position::default() };
            let stored = serde_json::to_value(&position).unwrap();
            assert_eq!(Position::deserialize(stored).unwrap(), position);
        }
    }

    #[test]
    fn a_later_version_may_add_to_the_comment() {
        let stored = json!({"table": r#"public.event /* {"parts":[7],"shards":4} */"#});
        assert_eq!(Position::deserialize(stored).unwrap().parts, Some([7].into()));
    }
}
