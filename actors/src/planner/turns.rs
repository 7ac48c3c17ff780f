//! Which of some like rows go to which member, once it is settled how many each gets.
//!
//! Rows that were declared together, such as a cursor's shards, have neighbouring ids and are often
//! busy together. So the members take turns.

use super::load_table::Ratio;

/// Of more rows than this, each member gets one run, which the store reads far more cheaply.
const MOST_IN_TURNS: u64 = 1000;

/// The member that gets each row, in the order of the rows. `counts` says how many each gets.
pub(super) fn take_turns(counts: &[u64]) -> Vec<usize> {
    let turns_of = |(member, &count): (usize, &u64)| {
        // Its turns lie in the middles of `count` equal parts of the rows.
        (0..count).map(move |turn| (Ratio { amount: 2 * turn + 1, size: 2 * count }, member))
    };
    let mut turns: Vec<_> = counts.iter().enumerate().flat_map(turns_of).collect();
    if counts.iter().sum::<u64>() <= MOST_IN_TURNS {
        turns.sort_unstable();
    }
    turns.into_iter().map(|(_, member)| member).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_members_turns_are_spread_evenly_unless_the_rows_are_many() {
        assert_eq!(take_turns(&[4, 0, 2]), [0, 2, 0, 0, 2, 0]);
        assert!(take_turns(&[1000, 1000]).is_sorted());
    }
}
