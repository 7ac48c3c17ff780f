//! Which ids a cursor has delivered, in a bounded space.
//!
//! Snapshots say which transactions a cursor has gone past, and assume that a row was in the table,
//! and was this cursor's, from the moment that its `xid` committed. An import, a subscription, an
//! attached table or a changed shard value each break that. So a cursor also records the ids that
//! it really delivered. A row with any other id is not passed, whatever brought it there.
//!
//! Runs of consecutive ids are kept as they are. When there are too many, old ones are joined into
//! spans that only count their rows. Deletes can lower such a count, but nothing may raise it.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// This many keep a checkpoint below the size at which Postgres compresses it.
const MOST_SPANS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Delivered {
    /// Up to this id there is no record, and the snapshots alone decide.
    pub(crate) unknown_to: Option<i64>,
    /// In order, and all above `unknown_to`.
    spans: Vec<Span>,
    /// An id has come a second time, so ids may not stand for rows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_repeats: bool,
    /// It began as a [`union`](Self::union), so it also has ids that other shards delivered.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_union: bool,
}

/// The ids from `low` to `high`, stored as `low..high` or `low..high:ids:xor`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Span {
    pub(crate) low: i64,
    pub(crate) high: i64,
    /// The delivered ids that can be left in it. There is none if every id was delivered.
    pub(crate) count: Option<Count>,
}

/// A number of ids, and the XOR of their low bits, which changes if one takes another's place.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Count {
    pub(crate) ids: u64,
    pub(crate) xor: u16,
}

impl Count {
    fn of(ids: RangeInclusive<i64>) -> Self {
        let xor_up_to = |n: u16| [n, 1, n ^ 1, 0][usize::from(n % 4)];
        let (low, high) = ids.into_inner();
        let xor = xor_up_to(high as u16) ^ xor_up_to(low as u16) ^ low as u16;
        Self { ids: high.abs_diff(low).saturating_add(1), xor }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { ids: self.ids.saturating_add(other.ids), xor: self.xor ^ other.xor }
    }
}

/// Whether an id was delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Answer {
    No,
    Maybe,
    Yes,
}

/// For a checkpoint that has no record at all.
impl Default for Delivered {
    fn default() -> Self {
        Self::above(Some(i64::MAX))
    }
}

impl Delivered {
    /// An empty record of the ids above this one.
    pub(crate) fn above(unknown_to: Option<i64>) -> Self {
        Self { unknown_to, spans: Vec::new(), has_repeats: false, is_union: false }
    }

    /// The record of several cursors together.
    pub(crate) fn union(records: &[&Self]) -> Self {
        let mut union = Self::above(records.iter().filter_map(|record| record.unknown_to).max());
        (union.has_repeats, union.is_union) = (Self::may_repeat(records), true);
        let mut spans: Vec<_> = records.iter().flat_map(|record| &record.spans).copied().collect();
        spans.retain(|span| Some(span.high) > union.unknown_to);
        spans.sort_by_key(|span| span.low);
        for mut span in spans {
            span.low = span.low.max(union.unknown_to.map_or(i64::MIN, |id| id + 1));
            match union.spans.last_mut() {
                Some(last) if span.low <= last.high || last.runs_into(span) => {
                    *last = last.join(span);
                }
                _ => union.spans.push(span),
            }
        }
        union.shorten(union.highest().unwrap_or(0));
        union
    }

    /// Whether the shards with these records may have to deliver an id that one of them has already.
    /// That includes a shard that was rewound after a reshard, whose old ids the others still have.
    pub(crate) fn may_repeat(records: &[&Self]) -> bool {
        records.iter().any(|record| record.has_repeats || record.is_union != records[0].is_union)
    }

    /// The highest id in the record.
    pub(crate) fn highest(&self) -> Option<i64> {
        self.spans.last().map(|span| span.high)
    }

    pub(crate) fn has(&self, id: i64) -> Answer {
        match self.spans.get(self.place_of(id)).filter(|span| span.low <= id) {
            Some(Span { count: None, .. }) => Answer::Yes,
            None if Some(id) > self.unknown_to => Answer::No,
            _ => Answer::Maybe,
        }
    }

    fn place_of(&self, id: i64) -> usize {
        self.spans.partition_point(|span| span.high < id)
    }

    /// Records the ids of one batch.
    pub(crate) fn add(&mut self, ids: impl IntoIterator<Item = i64>) {
        let mut latest = None;
        for id in ids {
            self.insert(id);
            latest = Some(id);
        }
        self.shorten(latest.unwrap_or_default());
    }

    fn insert(&mut self, id: i64) {
        if Some(id) <= self.unknown_to {
            return;
        }
        let at = self.place_of(id);
        match self.spans.get_mut(at).filter(|span| span.low <= id) {
            Some(Span { count: Some(count), .. }) => *count = count.plus(Count::of(id..=id)),
            Some(_) => self.has_repeats = true,
            None => {
                self.spans.insert(at, Span { low: id, high: id, count: None });
                for at in [at + 1, at] {
                    let is_inside = (1..self.spans.len()).contains(&at);
                    if is_inside && self.spans[at - 1].runs_into(self.spans[at]) {
                        self.close_gap_before(at);
                    }
                }
            }
        }
    }

    /// Gives up the gaps that are least likely to be filled: small ones, far below the id `latest`.
    /// It also keeps spans narrow, since a delete can hide an arrival in the same span.
    fn shorten(&mut self, latest: i64) {
        while self.spans.len() > MOST_SPANS {
            let worth = |at: usize| {
                let (before, after) = (self.spans[at - 1], self.spans[at]);
                let gap = after.low.abs_diff(before.high) as f64;
                let width = after.high.abs_diff(before.low) as f64;
                gap * width / (latest.saturating_sub(after.high) as f64).max(f64::EPSILON)
            };
            let mut gaps: Vec<_> = (1..self.spans.len()).map(|at| (at, worth(at))).collect();
            gaps.sort_by(|a, b| a.1.total_cmp(&b.1));
            // Closing a gap changes what its neighbours are worth, so they wait for the next round.
            let mut closes = vec![false; self.spans.len() + 1];
            for &(at, _) in &gaps[..self.spans.len() - MOST_SPANS] {
                closes[at] = !closes[at - 1] && !closes[at + 1];
            }
            for (span, closes) in std::mem::take(&mut self.spans).into_iter().zip(closes) {
                match self.spans.last_mut().filter(|_| closes) {
                    Some(last) => *last = last.join(span),
                    None => self.spans.push(span),
                }
            }
        }
    }

    fn close_gap_before(&mut self, at: usize) {
        let after = self.spans.remove(at);
        self.spans[at - 1] = self.spans[at - 1].join(after);
    }

    /// Notes that only `count` of this span's ids are left in the table.
    pub(crate) fn lower(&mut self, span: Span, count: Count) {
        if let Some(span) = self.spans.iter_mut().find(|own| **own == span) {
            span.count = Some(count);
        }
    }

    /// Lets each counted span have any rows, until it is next counted.
    pub(crate) fn forget_counts(&mut self) {
        let counts = self.spans.iter_mut().filter_map(|span| span.count.as_mut());
        counts.for_each(|count| count.ids = u64::MAX);
    }

    /// The spans that only count their rows.
    pub(crate) fn counted(&self) -> impl Iterator<Item = Span> {
        self.spans.iter().copied().filter(|span| span.count.is_some())
    }

    /// The ids that were certainly not delivered, in order.
    pub(crate) fn gaps(&self) -> Vec<RangeInclusive<i64>> {
        let mut next = self.unknown_to.map_or(Some(i64::MIN), |id| id.checked_add(1));
        let mut gaps = Vec::new();
        for span in &self.spans {
            gaps.extend(next.filter(|&low| low < span.low).map(|low| low..=span.low - 1));
            next = span.high.checked_add(1);
        }
        gaps.extend(next.map(|low| low..=i64::MAX));
        gaps
    }

    /// The ids that were certainly delivered, in order.
    pub(crate) fn runs(&self) -> impl Iterator<Item = RangeInclusive<i64>> {
        self.spans.iter().filter(|span| span.count.is_none()).map(Span::ids)
    }
}

/// The text of an `int8multirange`, which cannot name the highest `bigint` as an end.
pub(crate) fn multirange(ranges: impl IntoIterator<Item = RangeInclusive<i64>>) -> String {
    let text = |range: RangeInclusive<i64>| match range.into_inner() {
        (low, i64::MAX) => format!("[{low},)"),
        (low, high) => format!("[{low},{high}]"),
    };
    format!("{{{}}}", ranges.into_iter().map(text).collect::<Vec<_>>().join(","))
}

impl Span {
    pub(crate) fn ids(&self) -> RangeInclusive<i64> {
        self.low..=self.high
    }

    /// Whether this and a span that begins no lower make one run of delivered ids.
    fn runs_into(self, next: Self) -> bool {
        self.count.or(next.count).is_none() && next.low <= self.high.saturating_add(1)
    }

    fn join(self, next: Self) -> Self {
        let count = |span: Self| span.count.unwrap_or(Count::of(span.ids()));
        let count = (!self.runs_into(next)).then(|| count(self).plus(count(next)));
        Self { low: self.low, high: self.high.max(next.high), count }
    }
}

impl From<Span> for String {
    fn from(Span { low, high, count }: Span) -> Self {
        match count {
            Some(Count { ids, xor }) => format!("{low}..{high}:{ids}:{xor}"),
            None => format!("{low}..{high}"),
        }
    }
}

impl TryFrom<String> for Span {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let (ids, count) = match text.split_once(':') {
                Some((range, count)) => {
                    let (ids, xor) = count.split_once(':')?;
                    (range, Some(Count { ids: ids.parse().ok()?, xor: xor.parse().ok()? }))
                }
                None => (&*text, None),
            };
            let (low, high) = ids.split_once("..")?;
            Some(Self { low: low.parse().ok()?, high: high.parse().ok()?, count })
        };
        parse().filter(|span| span.low <= span.high).ok_or("not a span of ids")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Checks that the record says nothing false of the ids from -100 to 1,500.
    fn assert_true_of(record: &Delivered, ids: &BTreeSet<i64>) {
        assert!(record.spans.len() <= MOST_SPANS);
        let gaps = record.gaps();
        for id in -100..1500 {
            let answer = record.has(id);
            assert_ne!(answer, if ids.contains(&id) { Answer::No } else { Answer::Yes }, "{id}");
            assert_eq!(gaps.iter().any(|gap| gap.contains(&id)), answer == Answer::No, "{id}");
        }
        for span in record.counted() {
            let each = ids.range(span.ids()).map(|&id| Count { ids: 1, xor: id as u16 });
            let (found, count) = (each.fold(Count::default(), Count::plus), span.count.unwrap());
            assert!(found == count || found.ids < count.ids, "{span:?}");
        }
        let stored = serde_json::to_value(record).unwrap();
        assert_eq!(&Delivered::deserialize(stored).unwrap(), record);
    }

    #[test]
    fn a_record_and_a_union_of_records_stay_small_and_true() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..40 {
            let [(a, of_a), (b, of_b)] = [(); 2].map(|()| {
                let mut record = Delivered::above(random.random_bool(0.3).then_some(50));
                let mut ids = BTreeSet::new();
                for n in 0..random.random_range(0..1400) {
                    let id = n - random.random_range(0..100);
                    if random.random_bool(0.5) && ids.insert(id) {
                        record.add([id]);
                    }
                }
                assert_true_of(&record, &ids);
                assert!(!record.has_repeats);
                (record, ids)
            });
            assert_true_of(&Delivered::union(&[&a, &b]), &(&of_a | &of_b));
        }
    }

    #[test]
    fn a_wide_gap_and_the_latest_gaps_outlast_the_others() {
        let ids: Vec<_> = (1..20_000).step_by(2).filter(|id| !(1000..3000).contains(id)).collect();
        for batch_size in [1, 500, 10_000] {
            let mut record = Delivered::above(None);
            ids.chunks(batch_size).for_each(|batch| record.add(batch.iter().copied()));
            assert_eq!(
                [2, 2000, 19_998].map(|id| record.has(id)),
                [Answer::Maybe, Answer::No, Answer::No]
            );
            assert_true_of(&record, &ids.iter().copied().collect());
        }
    }

    #[test]
    fn the_ends_of_bigint_are_ids_like_any_other() {
        let mut record = Delivered::above(None);
        record.add([i64::MAX, i64::MIN]);
        assert_eq!(record.gaps(), [i64::MIN + 1..=i64::MAX - 1]);
        assert_eq!(Delivered::union(&[&record, &Delivered::default()]).gaps(), []);
    }
}
