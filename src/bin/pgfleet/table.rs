//! Aligned columns.

use crate::screen::{DIM, Line, Piece};

/// Past this, a cell pushes the rest of its own line along instead of widening every line.
const WIDEST: usize = 48;

/// Joins items with commas, on as many lines as it takes to keep within a column.
pub fn wrapped(items: Vec<String>) -> Vec<Piece> {
    let mut lines = Vec::<String>::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if Piece::from(format!("{line}, {item}")).width() <= WIDEST => {
                *line += &format!(", {item}");
            }
            _ => lines.push(item),
        }
    }
    lines.into_iter().map(Piece::from).collect()
}

/// Rows of cells. The first holds the headings.
pub struct Table(Vec<Vec<Piece>>);

/// The width of each column, or `None` for one that is left out.
pub struct Layout(Vec<Option<usize>>);

impl Table {
    pub fn new<const N: usize>(
        headings: [&str; N],
        rows: impl IntoIterator<Item = [Piece; N]>,
    ) -> Self {
        let headings = headings.map(|heading| Piece::new(heading, DIM));
        Self(std::iter::once(headings).chain(rows).map(Vec::from).collect())
    }

    /// A column with nothing in it is left out, unless more rows follow that may need it.
    pub fn layout(&self, more_follow: bool) -> Layout {
        let width = |at: usize| {
            let is_used = more_follow || self.0[1..].iter().any(|row| !row[at].is_empty());
            self.0.iter().map(|row| row[at].width().min(WIDEST)).max().filter(|_| is_used)
        };
        Layout((0..self.0[0].len()).map(width).collect())
    }

    /// The headings, and then the rows.
    pub fn lines_in(self, layout: &Layout) -> impl Iterator<Item = Line> {
        self.0.into_iter().map(|row| {
            let (mut line, mut gap) = (Line::new(), 0);
            for (cell, width) in row.into_iter().zip(&layout.0) {
                let Some(width) = width else { continue };
                let after = width.saturating_sub(cell.width()) + 2;
                if !cell.is_empty() {
                    line.extend([" ".repeat(std::mem::take(&mut gap)).into(), cell]);
                }
                gap += after;
            }
            line
        })
    }

    pub fn lines(self) -> Vec<Line> {
        let layout = self.layout(false);
        self.lines_in(&layout).collect()
    }
}
