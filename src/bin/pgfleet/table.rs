//! Aligned columns.

use crate::screen::{DIM, Line, Piece};

/// Past this, a cell pushes the rest of its own line along instead of widening every line.
const WIDEST: usize = 48;

/// Lays rows out under their headings. A column with nothing in it is left out.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Piece; N]>,
) -> Vec<Line> {
    let mut rows: Vec<_> = rows.into_iter().collect();
    let used: [bool; N] = std::array::from_fn(|at| rows.iter().any(|row| !row[at].is_empty()));
    rows.insert(0, headings.map(|heading| Piece::new(heading, DIM)));
    let widths: [usize; N] = std::array::from_fn(|at| {
        rows.iter().map(|row| row[at].width().min(WIDEST)).max().unwrap_or(0)
    });
    let line = |row: [Piece; N]| {
        let (mut line, mut gap) = (Line::new(), 0);
        for (at, cell) in row.into_iter().enumerate().filter(|(at, _)| used[*at]) {
            let after = widths[at].saturating_sub(cell.width()) + 2;
            if !cell.is_empty() {
                line.extend([" ".repeat(std::mem::take(&mut gap)).into(), cell]);
            }
            gap += after;
        }
        line
    };
    rows.into_iter().map(line).collect()
}
