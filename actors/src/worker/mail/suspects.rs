//! What a mailbox knows of the mail that may be bad.

use std::collections::BTreeSet;

use super::blame::RowsInHand;
use super::watch::Watch;
use crate::Error;
use crate::store::{Incoming, MailId, MailRange};

#[derive(Default)]
pub(super) struct Suspects {
    /// This mail comes one at a time, so that a failure or a crash can be put down to one.
    ids: Option<MailRange>,
    /// The mail that the running pass cannot be given, and so cannot get past.
    pub(super) blocking: Option<(MailId, Error)>,
    /// Whether the mail in hand has been so together with other mail.
    pub(super) has_had_several: bool,
    /// Whether the running pass has spent much of its time waiting for a turn.
    pub(super) has_waited_long: bool,
    /// The mail whose try is recorded, or is about to be.
    pub(super) watched: BTreeSet<MailId>,
    pub(super) watch: Option<Watch>,
    /// What a cursor's handler has been given.
    pub(super) rows: Option<RowsInHand>,
    /// The same, for a handler that has timed out. Its worker's successor counts that.
    pub(super) timed_out_rows: Option<RowsInHand>,
}

impl Suspects {
    pub(super) fn has(&self, id: MailId) -> bool {
        self.ids.is_some_and(|ids| (ids.first..=ids.last).contains(&id))
    }

    pub(super) fn has_any_of(&self, range: MailRange) -> bool {
        self.ids.is_some_and(|ids| ids.first <= range.last && range.first <= ids.last)
    }

    pub(super) fn add(&mut self, added: MailRange) {
        self.ids = Some(self.ids.map_or(added, |ids| ids.spanning(added)));
    }

    pub(super) fn add_tried(&mut self, page: &[Incoming]) {
        let tried = page.iter().filter(|mail| mail.tries.failures > 0 || mail.tries.crashes > 0);
        tried.for_each(|mail| self.add(mail.id.into()));
    }

    /// Whether a try at it must be recorded, and is not yet.
    pub(super) fn needs_watch(&self, mail: &Incoming) -> bool {
        let is_watched = self.watch.is_some() && self.watched.contains(&mail.id);
        mail.tries.are_recorded() && !mail.tries.kill_holders() && !is_watched
    }

    pub(super) fn answered(&mut self, id: MailId) {
        self.ids.take_if(|ids| ids.last <= id);
        if self.watched.remove(&id) && self.watched.is_empty() {
            self.watch = None;
        }
    }

    pub(super) fn end_pass(&mut self) {
        (self.blocking, self.watch, self.rows) = (None, None, None);
        self.has_waited_long = false;
        self.watched.clear();
    }
}
