//! The checkpoint that a worker has last committed, kept so that its next read needs no statement.
//!
//! A failover or a crash can take the stored checkpoint back, so memory is never the last word. It
//! serves one read, and the next commit then checks that the database has the same value. Until then,
//! further reads go to the database.

use std::sync::Arc;

/// The longest checkpoint that is kept, in bytes of JSON.
const LONGEST: usize = 4096;

/// What one worker knows of its slot's checkpoint.
#[derive(Default)]
pub struct CheckpointMemory {
    known: Known,
    open_transactions: u32,
    is_off: bool,
}

#[derive(Default)]
enum Known {
    #[default]
    Nothing,
    /// The last commit left this stored.
    Stored(Arc<str>),
    /// A pass has been given this, and no commit has checked it.
    Unchecked(Arc<str>),
}

impl CheckpointMemory {
    /// Serves a read. On `None` the caller must read the database.
    pub fn recall(&mut self) -> Option<Arc<str>> {
        let Known::Stored(json) = &self.known else { return None };
        let json = json.clone();
        self.known = Known::Unchecked(json.clone());
        Some(json)
    }

    /// Keeps nothing from now on, as the checkpoint may be saved in a way that this cannot follow.
    pub fn turn_off(&mut self) {
        self.is_off = true;
        self.forget_stored();
    }

    /// Notes that a transaction has begun. Of two at a time, either may be the last to commit.
    pub fn began(&mut self) {
        self.open_transactions += 1;
        if self.open_transactions > 1 {
            self.turn_off();
        }
    }

    /// Notes that a transaction has ended, in any way.
    pub fn ended(&mut self) {
        self.open_transactions -= 1;
    }

    pub(crate) fn is_in_transaction(&self) -> bool {
        self.open_transactions > 0
    }

    /// Gives the value that a commit must find stored. `saves` says that it saves another.
    pub fn commit_begins(&mut self, saves: bool) -> Option<Arc<str>> {
        if saves {
            self.forget_stored();
        }
        let Known::Unchecked(json) = &self.known else { return None };
        Some(json.clone())
    }

    /// Notes that a commit has saved or checked this value.
    pub fn committed(&mut self, json: Arc<str>) {
        let is_kept = !self.is_off && json.len() <= LONGEST;
        self.known = if is_kept { Known::Stored(json) } else { Known::Nothing };
    }

    /// Notes that a commit has found or left a value that is unknown, or not to be kept.
    pub fn forget(&mut self) {
        self.known = Known::Nothing;
    }

    fn forget_stored(&mut self) {
        if let Known::Stored(_) = self.known {
            self.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_saving(json: &str) -> CheckpointMemory {
        let mut memory = CheckpointMemory::default();
        memory.committed(json.into());
        memory
    }

    #[test]
    fn a_value_serves_one_read_and_each_commit_checks_it_until_one_succeeds() {
        let mut memory = after_saving("1");
        assert_eq!(memory.commit_begins(false), None);
        assert_eq!(memory.recall().as_deref(), Some("1"));
        assert_eq!(memory.recall(), None);
        memory.turn_off();
        for saves in [false, true, true] {
            assert_eq!(memory.commit_begins(saves).as_deref(), Some("1"));
        }
        memory.committed("2".into());
        assert_eq!((memory.recall(), memory.commit_begins(true)), (None, None));
    }

    #[test]
    fn nothing_is_known_during_a_save_or_after_a_long_one() {
        let mut memory = after_saving("1");
        memory.commit_begins(true);
        assert_eq!(memory.recall(), None);
        assert_eq!(after_saving(&"1".repeat(LONGEST + 1)).recall(), None);
    }

    #[test]
    fn nothing_is_kept_once_two_transactions_have_overlapped() {
        let mut memory = CheckpointMemory::default();
        for _ in 0..2 {
            memory.began();
            memory.committed("1".into());
            memory.ended();
            assert!(memory.recall().is_some());
        }
        memory.began();
        memory.began();
        memory.committed("2".into());
        assert_eq!(memory.recall(), None);
    }
}
