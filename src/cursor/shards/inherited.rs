//! What a new shard takes over from the shards that were there before their number changed.
//!
//! Each old shard stopped at a place of its own, so no single position says what was delivered. A
//! new shard starts from what they had all passed, and skips the rows that the old shard which had
//! them passed beyond that. Its first window goes past every old position, and they are then dropped.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::shard::Shard;
use crate::cursor::checkpoint::delivered::Delivered;
use crate::cursor::checkpoint::position::{Position, Window};
use crate::cursor::checkpoint::snapshot::Snapshot;
use crate::cursor::deliver::queries::TableQueries;

/// How far one old shard had come, or an unsharded cursor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Inherited {
    pub(crate) shard: Option<Shard>,
    seen: Option<Snapshot>,
    window: Option<Window>,
}

impl Inherited {
    pub(crate) fn newest(&self) -> Option<&Snapshot> {
        self.window.as_ref().map(|window| &window.to).or(self.seen.as_ref())
    }
}

/// One position for all the rows of the old shards, which must be of the same table and cluster.
///
/// It is exact if they agree on `after_id` and `new_since`. Otherwise the caller must check it.
pub(crate) fn merge(old: &[Position]) -> Position {
    let mut inherited = Vec::new();
    for Position { shard, seen, window, inherited: earlier, .. } in old {
        let own = Inherited { shard: shard.clone(), seen: seen.clone(), window: window.clone() };
        for entry in earlier.iter().chain([&own]) {
            if entry.newest().is_some() && !inherited.contains(entry) {
                inherited.push(entry.clone());
            }
        }
    }
    let seen: Option<Vec<_>> = old.iter().map(|old| old.seen.clone()).collect();
    Position {
        after_id: old.iter().filter_map(|old| old.after_id).max(),
        highest_id: old.iter().filter_map(|old| old.highest_id).max(),
        seen: seen.and_then(|seen| seen.into_iter().reduce(Snapshot::intersection)),
        new_since: old
            .iter()
            .filter_map(|old| old.new_since.clone())
            .reduce(Snapshot::intersection),
        id_column: old.first().and_then(|old| old.id_column.clone()),
        filter: old.first().and_then(|old| old.filter.clone()),
        accepted_at: old.iter().filter_map(|old| old.accepted_at).max(),
        copies: old.iter().filter_map(|old| old.copies).reduce(|a, b| a.union(b)),
        delivered: Delivered::union(&old.iter().map(|old| &old.delivered).collect::<Vec<_>>()),
        inherited,
        ..Position::default()
    }
}

/// The part of a merged position that one new shard needs.
pub(crate) fn for_shard(merged: &Position, shard: &Shard) -> Position {
    let mut position = Position { shard: Some(shard.clone()), ..merged.clone() };
    position.inherited.retain(|old| old.shard.as_ref().is_none_or(|old| old.may_overlap(shard)));
    position
}

/// SQL for whether an old shard has passed the row. There is none if nothing is inherited.
pub(crate) fn is_passed(source: &TableQueries, position: &Position) -> Option<String> {
    let TableQueries { id, xid, .. } = source;
    // Each split hashes the row once, however many shards it has.
    let mut splits = BTreeMap::<_, BTreeMap<u32, Vec<String>>>::new();
    for Inherited { shard, seen, window } in &position.inherited {
        let index = shard.as_ref().map_or(0, |shard| shard.index);
        let tests = splits.entry(shard.as_ref().map(Shard::split)).or_default();
        let tests = tests.entry(index).or_insert_with(|| vec!["false".to_owned()]);
        tests.extend(seen.iter().map(|seen| format!("pg_visible_in_snapshot({xid}, '{seen}')")));
        tests.extend(window.iter().map(|Window { to, last_id }| {
            format!("{id} + 0 <= {last_id} AND pg_visible_in_snapshot({xid}, '{to}')")
        }));
    }
    let cases = splits.into_iter().map(|(split, shards)| {
        let index = split.map_or("0".to_owned(), |split| source.shard_index(split));
        let branch =
            |(index, tests): (_, Vec<_>)| format!("WHEN {index} THEN {}", tests.join(" OR "));
        let branches: Vec<_> = shards.into_iter().map(branch).collect();
        format!("CASE {index} {} ELSE false END", branches.join(" "))
    });
    cases.reduce(|a, b| format!("{a} OR {b}")).map(|any| format!("({any})"))
}
