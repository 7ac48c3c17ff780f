//! Sets of row ids, as the spans that cover them.

use pgfleet_actors::model::RowId;

/// The low bits of a row's id count the rows that were declared; see `_row_id_from`.
const COUNTER_MASK: i64 = (1 << 20) - 1;

/// Reading past about this many ids costs as much as beginning another span.
const WIDEST_GAP: i64 = 16;

/// Each span goes from one of `firsts` to the same place in `lasts`, and may take in a few other rows.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Spans {
    pub(super) firsts: Vec<i64>,
    pub(super) lasts: Vec<i64>,
}

impl Spans {
    pub(super) fn covering(rows: &[RowId]) -> Self {
        let mut ids: Vec<_> = rows.iter().map(|row| row.0).collect();
        ids.sort_unstable();
        let runs = ids.chunk_by(|one, next| next.wrapping_sub(*one) & COUNTER_MASK <= WIDEST_GAP);
        let (firsts, lasts) = runs.map(|run| (run[0], run[run.len() - 1])).unzip();
        Self { firsts, lasts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_that_were_declared_in_turn_share_a_span_whatever_time_lay_between() {
        let id = |millisecond: i64, counter: i64| RowId(millisecond << 20 | counter);
        let rows = [id(9, 2), id(1, COUNTER_MASK - 3), id(1, COUNTER_MASK - 1), id(9, 500)];
        let ends = |places: [usize; 2]| places.map(|place| rows[place].0).into();
        assert_eq!(Spans::covering(&rows), Spans { firsts: ends([1, 3]), lasts: ends([0, 3]) });
    }
}
