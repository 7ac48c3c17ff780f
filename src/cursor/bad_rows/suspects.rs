//! The search for a bad row among a cursor's next rows.

use pgfleet_actors::store::Tries;
use serde::Deserialize;

/// One of the next `count` ids has a row that fails. The rest is about the row `first_id`.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Suspects {
    pub(super) first_id: i64,
    pub(super) count: usize,
    pub(super) failures: u32,
    /// One crash makes suspects of all the rows, and the second is that row's own.
    pub(super) crashes: u32,
    /// Why that row is to be set aside, if it is.
    pub(super) give_up: Option<String>,
}

impl Suspects {
    /// A failure halves them. A crash cannot be repeated so often, so each row then comes alone.
    pub(super) fn batch_size(&self) -> usize {
        if self.crashes > 0 || self.give_up.is_some() { 1 } else { (self.count / 2).max(1) }
    }

    /// What holds for a batch that begins with this row.
    pub(super) fn starting_at(&self, first_id: i64) -> Self {
        match self.first_id == first_id {
            true => self.clone(),
            false => Self {
                first_id,
                count: self.count,
                crashes: self.crashes.min(1),
                ..Self::default()
            },
        }
    }

    pub(super) fn kill_holders(&self) -> bool {
        Tries { crashes: self.crashes, ..Tries::default() }.kill_holders()
    }

    /// Those that are left after a batch of so many ids has gone through.
    pub(super) fn after(self, last_id: i64, ids: usize) -> Option<Self> {
        // The cursor was set back, or a row that committed late has come first.
        if last_id < self.first_id {
            return None;
        }
        let count = self.count.checked_sub(ids).filter(|&left| left > 0)?;
        Some(Self { count, ..self.starting_at(last_id.checked_add(1)?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_row_of_ten_thousand_comes_alone_within_fifteen_calls() {
        for bad in 1..=10_000 {
            let mut suspects = Suspects { first_id: 1, count: 10_000, ..Suspects::default() };
            let is_found = (0..15).any(|_| {
                let ids = suspects.batch_size();
                let last_id = suspects.first_id + ids as i64 - 1;
                match last_id < bad {
                    true => suspects = suspects.clone().after(last_id, ids).unwrap(),
                    false => suspects.count = ids,
                }
                last_id == bad && ids == 1
            });
            assert!(is_found, "{bad}");
        }
    }
}
