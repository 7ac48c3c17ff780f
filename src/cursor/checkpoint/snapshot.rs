//! Postgres's snapshots, in their text form `xmin:xmax:running,running`.

use serde::{Deserialize, Serialize};

use crate::cursor::executor::array;
use crate::pg::Params;

/// A `pg_snapshot`, which says which transactions had ended at some moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Snapshot {
    /// Every transaction below this one had ended.
    pub(crate) xmin: u64,
    /// No transaction from this one on had ended.
    pub(crate) xmax: u64,
    /// Those below `xmax` that had not.
    running: Vec<u64>,
}

impl Snapshot {
    /// Sees every transaction of any cluster.
    pub(crate) const EVERYTHING: Self = Self::before(u64::MAX >> 1);

    /// Sees exactly the transactions below `xid`.
    pub(crate) const fn before(xid: u64) -> Self {
        Self { xmin: xid, xmax: xid, running: Vec::new() }
    }

    /// Sees what this one sees, up to and including `xid`.
    pub(crate) fn up_to(&self, xid: u64) -> Self {
        let xmax = self.xmax.min(xid.saturating_add(1));
        let running = self.running.iter().copied().filter(|&running| running < xmax).collect();
        Self { xmin: self.xmin.min(xmax), xmax, running }
    }

    /// Sees what this one sees, apart from `xid`. A snapshot never lists its own transaction.
    pub(crate) fn without(self, xid: Option<u64>) -> Self {
        let Some(xid) = xid.filter(|&xid| xid > 0) else { return self };
        self.intersection(Self { xmin: xid, xmax: u64::MAX, running: vec![xid] })
    }

    /// Sees the transactions that both see.
    pub(crate) fn intersection(self, other: Self) -> Self {
        let xmax = self.xmax.min(other.xmax);
        let mut running = [self.running, other.running].concat();
        running.retain(|&xid| xid < xmax);
        running.sort_unstable();
        running.dedup();
        Self { xmin: self.xmin.min(other.xmin), xmax, running }
    }

    /// Orders the snapshots of one cluster by when they were taken.
    pub(crate) fn age_order(&self) -> impl Ord + use<> {
        (self.xmax, std::cmp::Reverse(self.running.len()))
    }

    pub(crate) fn sees(&self, xid: u64) -> bool {
        xid < self.xmax && !self.running.contains(&xid)
    }

    /// The full id of a transaction that had ended by this snapshot, given the low 32 bits that a
    /// row's `xmin` holds. The ids of `initdb`'s rows come out as the first ordinary one.
    pub(crate) fn widen(&self, low_bits: u32) -> u64 {
        const FIRST_ORDINARY: u64 = 3;
        let age = (self.xmax as u32).wrapping_sub(low_bits);
        self.xmax.saturating_sub(age.into()).max(FIRST_ORDINARY)
    }

    /// The running transactions, with commas between them.
    fn running(&self) -> String {
        self.running.iter().map(u64::to_string).collect::<Vec<_>>().join(",")
    }

    /// Two conditions on the column `xid` that an index can serve. Together they find the rows that
    /// the snapshot `to`, which is SQL, sees and this one does not: those of later transactions, and
    /// those of transactions that were running.
    pub(crate) fn unseen_conditions(
        &self,
        xid: &str,
        to: &str,
        params: &mut Params,
    ) -> [String; 2] {
        let (from, running) = (params.add(self.xmax), params.add(array(&self.running)));
        [
            format!("{xid} >= {from}::xid8 AND {xid} < pg_snapshot_xmax({to})"),
            // The first ANY gives the planner values. The second keeps the scan off the rows of a
            // transaction that still runs, which may be millions.
            format!(
                "{xid} = ANY ({running}::xid8[]) AND {xid} = ANY (ARRAY(
                     SELECT x FROM unnest({running}::xid8[]) x WHERE pg_visible_in_snapshot(x, {to})))"
            ),
        ]
    }

    /// Whether Postgres could have taken this snapshot. It refuses to read any other.
    fn is_valid(&self) -> bool {
        (1..=self.xmax).contains(&self.xmin)
            && self.running.is_sorted()
            && self.running.iter().all(|xid| (self.xmin..self.xmax).contains(xid))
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
        parse().filter(Self::is_valid).ok_or_else(|| "this is not a snapshot".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn any_snapshot(random: &mut StdRng) -> Snapshot {
        let xmin = (random.random::<u64>() >> random.random_range(1..64)).max(1);
        let xmax = xmin + random.random_range(0..40);
        Snapshot { xmin, xmax, running: (xmin..xmax).filter(|_| random.random()).collect() }
    }

    #[test]
    fn every_snapshot_is_read_back_from_its_text() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..5_000 {
            let snapshot = any_snapshot(&mut random);
            assert_eq!(Snapshot::try_from(snapshot.to_string()), Ok(snapshot));
        }
    }

    #[test]
    fn an_intersection_is_a_valid_snapshot_that_sees_what_both_see() {
        let mut random = StdRng::seed_from_u64(3);
        for _ in 0..2_000 {
            let [a, b] = [(); 2].map(|()| {
                let xmin = random.random_range(1..20);
                let xmax = xmin + random.random_range(0..10);
                Snapshot { xmin, xmax, running: (xmin..xmax).filter(|_| random.random()).collect() }
            });
            let both = a.clone().intersection(b.clone());
            assert!(both.is_valid(), "{a} {b}");
            assert!((1..40).all(|xid| both.sees(xid) == (a.sees(xid) && b.sees(xid))), "{a} {b}");
        }
    }

    #[test]
    fn damaged_text_is_refused_or_read_as_a_snapshot_that_survives_a_round_trip() {
        let pieces =
            ["", ":", ",", "0", "7", "-", "+", " ", "\0", "é", "'", "18446744073709551616"];
        let mut random = StdRng::seed_from_u64(2);
        let (mut read, mut refused) = (0, 0);
        for _ in 0..20_000 {
            let text = any_snapshot(&mut random).to_string();
            let mut text: Vec<_> = text.chars().map(String::from).collect();
            for _ in 0..random.random_range(1..4) {
                let at = random.random_range(0..text.len());
                text[at] = pieces.choose(&mut random).unwrap().to_string();
            }
            match Snapshot::try_from(text.concat()) {
                Ok(snapshot) => {
                    assert_eq!(Snapshot::try_from(snapshot.to_string()), Ok(snapshot));
                    read += 1;
                }
                Err(error) => {
                    assert!(error.ends_with("is not a snapshot") && !error.contains('\0'));
                    refused += 1;
                }
            }
        }
        assert!(read > 100 && refused > 100, "{read} were read and {refused} refused");
    }

    #[test]
    fn a_snapshot_that_postgres_would_not_read_is_refused() {
        for text in ["0:5:", "6:5:", "5:9:4", "5:9:9", "5:9:7,6"] {
            assert!(Snapshot::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_short_transaction_id_is_widened_across_a_wraparound() {
        let present = Snapshot::before((3 << 32) + 10);
        assert_eq!(present.widen(7), (3 << 32) + 7);
        assert_eq!(present.widen(u32::MAX), (3 << 32) - 1);
    }
}
