//! Decides whether a retry can be declined without looking its row up.
//!
//! A row that was found filled stays filled until one of its claims is freed, or the row changes.
//! The listings name both, and such a row is then looked up at once. Every few seconds a listing
//! also brings the store's own count of freed claims. While that count has risen by exactly the
//! claims that the listings named, every other filled row must still be filled.
//!
//! A row is looked up at its next retry in these cases:
//!
//! - The two numbers disagree. They also do so once whenever a replica joins or leaves.
//! - No count has come for ten seconds.
//! - The row was removed and declared again, and the claim from before its removal still stands.
//!
//! A claim that is deleted by hand changes neither number. Its holder's audit finds that.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::FreedCount;

/// How long after the last count retries are still declined without a look-up.
const TRUSTED_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Counts {
    /// What the store's count must be, if the listings have named every freed claim.
    expected: Option<u64>,
    counted_at: Option<Instant>,
}

impl Counts {
    /// Takes in a listing's counts. Returns false if a claim may have been freed that no listing named.
    pub(super) fn take(&mut self, count: FreedCount, now: Instant) -> bool {
        self.expected = self.expected.map(|expected| expected.wrapping_add(count.listed));
        let Some(total) = count.total else { return true };
        self.counted_at = Some(now);
        self.expected.replace(total) == Some(total)
    }

    pub(super) fn are_recent(&self, now: Instant) -> bool {
        self.counted_at.is_some_and(|at| now <= at + TRUSTED_FOR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_agrees_only_if_the_listings_named_all_that_it_gained() {
        let (mut counts, now) = (Counts::default(), Instant::now());
        let listings = [(0, Some(7)), (2, None), (1, Some(10)), (1, Some(12)), (0, Some(12))];
        let agree = listings.map(|(listed, total)| counts.take(FreedCount { listed, total }, now));
        assert_eq!(agree, [false, true, true, false, true]);
    }
}
