//! The ids of a window that are still to be delivered.
//!
//! Rows are found by transaction id and delivered by id, and no index gives both. Sorting the
//! window for every batch would take quadratic time, so it is sorted once, and kept as runs of
//! consecutive ids. Only a window with millions of ids or very many gaps needs listing again.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::cursor::checkpoint::snapshot::Snapshot;

/// The most runs that are listed at once, 1 MiB of them, and the most blocks of 64 ids.
pub(crate) const MOST_RUNS: i64 = 65_536;

/// How to find the ids that are not listed yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Path {
    /// Through the index of transaction ids, which visits the whole window.
    Window,
    /// Through the index of ids up to this one, which visits other rows too.
    Ids(i64),
}

/// What one statement found.
pub(crate) struct Listing {
    pub(crate) to: Snapshot,
    /// The first runs, in order.
    pub(crate) runs: VecDeque<RangeInclusive<i64>>,
    /// How many ids it found, and the highest, including those that are not in `runs`.
    pub(crate) count: i64,
    pub(crate) last: Option<i64>,
}

pub(crate) struct Backlog {
    pub(crate) to: Snapshot,
    runs: VecDeque<RangeInclusive<i64>>,
    unlisted: Option<Unlisted>,
}

#[derive(Clone, Copy)]
struct Unlisted {
    after: i64,
    last: i64,
    count: i64,
}

impl Backlog {
    /// From a listing of all that is left of a window.
    pub(crate) fn new(Listing { to, runs, count, last }: Listing) -> Self {
        let ends = runs.back().map(|run| *run.end()).zip(last).filter(|(after, last)| after < last);
        let unlisted =
            ends.map(|(after, last)| Unlisted { after, last, count: count - size(&runs) });
        Self { to, runs, unlisted }
    }

    /// The id to list from and the cheaper way to do it, if the runs are used up and more remain.
    /// Walking the ids visits each once, which bounds the whole window's cost by its span.
    pub(crate) fn wants_listing(&self) -> Option<(i64, Path)> {
        let Unlisted { after, last, count } = self.unlisted.filter(|_| self.runs.is_empty())?;
        let walk = (last.saturating_sub(after) / count.max(1)).max(1).saturating_mul(MOST_RUNS);
        let path = if walk < count {
            Path::Ids(after.saturating_add(walk).min(last))
        } else {
            Path::Window
        };
        Some((after, path))
    }

    pub(crate) fn extend(&mut self, path: Path, listing: Listing) {
        let (Path::Ids(walked_to), Some(before)) = (path, self.unlisted) else {
            *self = Self::new(listing);
            return;
        };
        let Self { runs, unlisted, .. } = Self::new(listing);
        let after = unlisted.map_or(walked_to, |cut_short| cut_short.after);
        let count = before.count - size(&runs);
        self.unlisted = Some(Unlisted { after, count, ..before }).filter(|_| after < before.last);
        self.runs = runs;
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = i64> {
        self.runs.iter().cloned().flatten()
    }

    /// Forgets the ids up to this one.
    pub(crate) fn advance(&mut self, done: i64) {
        while let Some(run) = self.runs.pop_front() {
            if *run.end() > done {
                self.runs.push_front((done + 1).max(*run.start())..=*run.end());
                return;
            }
        }
    }

    pub(crate) fn ends_at(&self, id: i64) -> bool {
        self.unlisted.is_none() && self.runs.back().is_some_and(|run| *run.end() == id)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.runs.is_empty() && self.unlisted.is_none()
    }
}

/// The first runs in these blocks, which are in order. Each has its number, and a bit for each of its
/// 64 ids. Postgres finds blocks in half the time that it takes to find runs.
pub(crate) fn runs_in(blocks: impl Iterator<Item = (i64, i64)>) -> VecDeque<RangeInclusive<i64>> {
    let ids = blocks.flat_map(|(block, bits)| {
        (0..64).filter(move |bit| bits & (1 << bit) != 0).map(move |bit| block * 64 + bit)
    });
    let mut runs = VecDeque::<RangeInclusive<i64>>::new();
    for id in ids {
        if let Some(run) = runs.back_mut().filter(|run| *run.end() + 1 == id) {
            *run = *run.start()..=id;
        } else if runs.len() < MOST_RUNS as usize {
            runs.push_back(id..=id);
        } else {
            break;
        }
    }
    runs
}

fn size(runs: &VecDeque<RangeInclusive<i64>>) -> i64 {
    runs.iter().map(|run| run.end() - run.start() + 1).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(ids: &[i64]) -> Listing {
        let block =
            |ids: &[i64]| (ids[0] >> 6, ids.iter().fold(0, |bits, id| bits | (1 << (id & 63))));
        let blocks = ids.chunk_by(|a, b| a >> 6 == b >> 6).map(block);
        Listing {
            to: Snapshot::EVERYTHING,
            runs: runs_in(blocks.take(MOST_RUNS as usize)),
            count: ids.len() as i64,
            last: ids.last().copied(),
        }
    }

    /// Drains a window of these ids, and returns how many rows the listings visited for each.
    fn visits_per_row(ids: Vec<i64>) -> i64 {
        let (mut backlog, mut visits) = (Backlog::new(list(&ids)), ids.len() as i64);
        let mut delivered = Vec::new();
        while !backlog.is_done() {
            if let Some((after, path)) = backlog.wants_listing() {
                let (to, cost) = match path {
                    Path::Window => (i64::MAX, ids.len() as i64),
                    Path::Ids(to) => (to, to - after),
                };
                visits += cost;
                let place = |bound| ids.partition_point(|&id| id <= bound);
                backlog.extend(path, list(&ids[place(after)..place(to)]));
            }
            let batch: Vec<_> = backlog.ids().take(777).collect();
            backlog.advance(batch.last().copied().unwrap_or(i64::MIN));
            delivered.extend(batch);
        }
        assert!(delivered == ids, "the ids did not each come once, in order");
        visits / ids.len() as i64
    }

    #[test]
    fn a_window_with_few_gaps_is_listed_once_however_wide() {
        assert_eq!(visits_per_row((1..=1_000_000).filter(|id| id % 100 != 0).collect()), 1);
        assert_eq!(visits_per_row(vec![i64::MIN, -5, 100, 1 << 40, i64::MAX]), 1);
    }

    #[test]
    fn a_window_full_of_gaps_is_walked_instead_of_listed_again_and_again() {
        assert!(visits_per_row((0..2_000_000).map(|n| n * 2).collect()) <= 5);
    }

    #[test]
    fn a_sparse_window_is_listed_again_instead_of_walking_the_table() {
        assert!(visits_per_row((0..200_000).map(|n| n * 1000).collect()) <= 4);
    }

    #[test]
    fn a_walk_survives_dense_and_empty_stretches() {
        let dense = |from: i64| (0..400_000).map(move |n| from + n * 2);
        assert!(visits_per_row(dense(0).chain(dense(3_000_000)).collect()) <= 12);
    }
}
