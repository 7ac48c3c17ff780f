//! The rows that this replica is eligible for, laid out for a million of them.
//!
//! A row takes 56 bytes of one sorted vector, with its key if that has at most 24 bytes. What rows
//! have in common is stored once, as a [`Profile`]. No config is kept here: that comes with a claim.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;

use super::backoff::Wait;
use crate::model::{RowId, RowVersion};
use crate::planner::{Census, Profile};

/// One row, as [`Rows`] lends it out.
#[derive(Clone, Copy)]
pub(super) struct RowRef<'a> {
    pub(super) key: &'a str,
    pub(super) profile: &'a Arc<Profile>,
    pub(super) weight: u32,
}

struct Stored {
    key: CompactString,
    /// A place in `profiles`.
    profile: u32,
    weight: u32,
    version: RowVersion,
    wait: Wait,
}

#[derive(Default)]
pub(super) struct Rows {
    /// By ascending id. A removed row leaves a gap, as closing it would move all that follow.
    entries: Vec<(RowId, Option<Stored>)>,
    gaps: usize,
    /// Where in `entries` the last search ended.
    last_place: Cell<usize>,
    profiles: Profiles,
}

#[derive(Default)]
struct Profiles {
    by_place: Vec<Option<Arc<Profile>>>,
    places: BTreeMap<Arc<Profile>, u32>,
    unused_places: Vec<u32>,
    census: Census,
    /// How many rows of each kind should run somewhere.
    wanted: BTreeMap<Arc<str>, u64>,
    /// Whether a profile has come or gone since this was last asked.
    changed: bool,
}

impl Profiles {
    fn add(&mut self, profile: Profile, weight: u32) -> u32 {
        *self.wanted.entry(profile.kind.clone()).or_default() += u64::from(profile.is_wanted());
        let (profile, place) = match self.places.get_key_value(&profile) {
            Some((known, &place)) => (known.clone(), place),
            None => self.add_new(Arc::new(profile)),
        };
        let amount = self.census.entry(profile).or_default();
        amount.rows += 1;
        amount.weight += u64::from(weight);
        place
    }

    fn add_new(&mut self, profile: Arc<Profile>) -> (Arc<Profile>, u32) {
        let place = self.unused_places.pop().unwrap_or_else(|| {
            self.by_place.push(None);
            self.by_place.len() as u32 - 1
        });
        self.by_place[place as usize] = Some(profile.clone());
        self.places.insert(profile.clone(), place);
        self.changed = true;
        (profile, place)
    }

    fn remove(&mut self, row: &Stored) {
        let Some(profile) = self.by_place[row.profile as usize].clone() else { return };
        let was_wanted = u64::from(profile.is_wanted());
        self.wanted.entry(profile.kind.clone()).and_modify(|rows| *rows -= was_wanted);
        let amount = self.census.entry(profile.clone()).or_default();
        amount.rows -= 1;
        amount.weight -= u64::from(row.weight);
        if amount.rows == 0 {
            self.census.remove(&profile);
            self.places.remove(&profile);
            self.by_place[row.profile as usize] = None;
            self.unused_places.push(row.profile);
            self.changed = true;
        }
    }
}

impl Rows {
    pub(super) fn len(&self) -> usize {
        self.entries.len() - self.gaps
    }

    pub(super) fn census(&self) -> &Census {
        &self.profiles.census
    }

    /// How many rows of a kind should run somewhere.
    pub(super) fn wanted(&self, kind: &str) -> u64 {
        self.profiles.wanted.get(kind).copied().unwrap_or(0)
    }

    /// Whether a profile has come or gone since the last call.
    pub(super) fn profiles_changed(&mut self) -> bool {
        std::mem::take(&mut self.profiles.changed)
    }

    /// Rows are mostly looked up in the order of their ids. Ids are distinct, so a row is no more
    /// places away from the last one than its id is, and only that stretch is searched.
    fn place(&self, id: RowId) -> Option<usize> {
        let last = self.last_place.get().min(self.entries.len().checked_sub(1)?);
        let distance = usize::try_from(self.entries[last].0.0.abs_diff(id.0)).unwrap_or(usize::MAX);
        let from = last.saturating_sub(distance);
        let to = last.saturating_add(distance).min(self.entries.len() - 1);
        let found = self.entries[from..=to].binary_search_by_key(&id, |(id, _)| *id);
        let (Ok(near) | Err(near)) = found;
        self.last_place.set(from + near);
        Some(from + found.ok()?)
    }

    pub(super) fn get(&self, id: RowId) -> Option<RowRef<'_>> {
        let row = self.entries[self.place(id)?].1.as_ref()?;
        let profile = self.profiles.by_place[row.profile as usize].as_ref()?;
        Some(RowRef { key: &row.key, profile, weight: row.weight })
    }

    pub(super) fn wait(&self, id: RowId) -> Option<Wait> {
        Some(self.entries[self.place(id)?].1.as_ref()?.wait)
    }

    pub(super) fn wait_mut(&mut self, id: RowId) -> Option<&mut Wait> {
        let place = self.place(id)?;
        Some(&mut self.entries[place].1.as_mut()?.wait)
    }

    /// Every row's id and wait, by ascending id.
    pub(super) fn iter(&self) -> impl Iterator<Item = (RowId, Wait)> {
        self.entries.iter().filter_map(|(id, row)| Some((*id, row.as_ref()?.wait)))
    }

    /// The ids above `after` and up to `last`, in order, each with its row's version.
    pub(super) fn versions(
        &self,
        after: RowId,
        last: RowId,
    ) -> impl Iterator<Item = (RowId, RowVersion)> {
        let [from, to] =
            [after, last].map(|end| self.entries.partition_point(|(id, _)| *id <= end));
        let entries = self.entries.get(from..to).unwrap_or_default();
        entries.iter().filter_map(|(id, row)| Some((*id, row.as_ref()?.version)))
    }

    /// Makes room for rows that are about to be [`set`](Self::set), all in one pass.
    pub(super) fn make_room(&mut self, ids: impl Iterator<Item = RowId>) {
        if self.gaps > self.entries.len() / 8 {
            self.entries.retain(|(_, row)| row.is_some());
            self.entries.shrink_to_fit();
            self.gaps = 0;
        }
        let mut new: Vec<_> = ids.filter(|&id| self.place(id).is_none()).collect();
        new.sort_unstable();
        new.dedup();
        let Some(&lowest) = new.first() else { return };
        // Ids rise with time, so there are seldom many rows after the lowest new one.
        let unsorted_from = self.entries.partition_point(|(id, _)| *id < lowest);
        if self.entries.capacity() - self.entries.len() < new.len() {
            self.entries.reserve_exact(new.len().max(self.entries.len() / 8));
        }
        self.gaps += new.len();
        self.entries.extend(new.into_iter().map(|id| (id, None)));
        self.entries[unsorted_from..].sort_by_key(|(id, _)| *id);
    }

    /// Stores a row that room has been made for. One that was there keeps its wait.
    pub(super) fn set(
        &mut self,
        id: RowId,
        key: &str,
        profile: Profile,
        weight: u32,
        version: RowVersion,
    ) {
        let Some(place) = self.place(id) else { return };
        let profile = self.profiles.add(profile, weight);
        let old = self.entries[place].1.take();
        match &old {
            Some(old) => self.profiles.remove(old),
            None => self.gaps -= 1,
        }
        let wait = old.map(|old| old.wait).unwrap_or_default();
        self.entries[place].1 = Some(Stored { key: key.into(), profile, weight, version, wait });
    }

    pub(super) fn remove(&mut self, id: RowId) {
        if let Some(old) = self.place(id).and_then(|place| self.entries[place].1.take()) {
            self.profiles.remove(&old);
            self.gaps += 1;
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::planner::Amount;
    use crate::planner::fixtures::{KIND, profile};

    pub(in crate::pool) fn add(rows: &mut Rows, ids: impl Iterator<Item = i64> + Clone) {
        rows.make_room(ids.clone().map(RowId));
        ids.for_each(|id| {
            rows.set(RowId(id), &format!("tenant-{id}"), profile(), 2, RowVersion(0))
        });
    }

    #[test]
    fn a_row_takes_56_bytes_and_little_is_spare() {
        let mut rows = Rows::default();
        (0..100).for_each(|batch| add(&mut rows, batch * 100..batch * 100 + 100));
        assert!(
            rows.entries.iter().flat_map(|(_, row)| row).all(|row| !row.key.is_heap_allocated())
        );
        assert_eq!(size_of::<(RowId, Option<Stored>)>(), 56);
        assert!(rows.entries.capacity() <= 11_250, "{}", rows.entries.capacity());
    }

    #[test]
    fn rows_are_found_whatever_order_they_came_and_went_in() {
        let mut rows = Rows::default();
        add(&mut rows, [50, 10, 30].into_iter());
        rows.remove(RowId(30));
        add(&mut rows, [40, 30, 5, 10].into_iter());
        rows.remove(RowId(50));
        assert_eq!(rows.iter().map(|(id, _)| id.0).collect::<Vec<_>>(), [5, 10, 30, 40]);
        assert_eq!(rows.get(RowId(30)).map(|row| row.key), Some("tenant-30"));
        assert!(rows.get(RowId(50)).is_none());
        assert_eq!((rows.len(), rows.wanted(KIND)), (4, 4));
    }

    #[test]
    fn a_profile_goes_with_its_last_row() {
        let mut rows = Rows::default();
        add(&mut rows, 1..3);
        rows.set(RowId(1), "", Profile { suspended: true, ..profile() }, 7, RowVersion(1));
        rows.remove(RowId(2));
        assert_eq!(rows.census().values().collect::<Vec<_>>(), [&Amount { rows: 1, weight: 7 }]);
        assert_eq!(rows.wanted(KIND), 0);
    }
}
