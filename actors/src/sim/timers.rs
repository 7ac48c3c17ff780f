//! Delayed mail, and timers.

use std::time::Duration;

use tokio::time::Instant;

use super::Database;
use super::listing::Change;
use super::mail::{State, StoredMail};
use super::tables::Tables;
use crate::model::{LeaseId, RowId};
use crate::store::{Answer, MailId};

/// Any replica delivers mail that has been due for this long.
const OVERDUE: Duration = Duration::from_secs(1);

impl Database {
    /// The ids of a row's delayed mail, with the times at which it is due, earliest first.
    pub fn delayed_mail(&self, row: RowId) -> Vec<(MailId, Instant)> {
        self.tables().delayed_of(row).map(|((due, id), _)| (id, due)).collect()
    }
}

impl Tables {
    pub(super) fn delayed_of(
        &self,
        row: RowId,
    ) -> impl Iterator<Item = ((Instant, MailId), &StoredMail)> {
        let own = self.mail.delayed.iter().filter(move |(_, (own, _))| *own == row);
        own.map(|(&place, (_, mail))| (place, mail))
    }

    /// Returns whether the row had a timer of this name.
    pub(super) fn end_timer(&mut self, row: RowId, name: &str) -> bool {
        let is_it = |mail: &StoredMail| mail.sent.timer.as_deref() == Some(name);
        let delayed = self.delayed_of(row).find(|(_, mail)| is_it(mail)).map(|(place, _)| place);
        let due = self.mail_of(row).find(|(_, mail)| is_it(mail)).map(|(id, _)| (row, id));
        let ended =
            delayed.and_then(|place| self.mail.delayed.remove(&place)).map(|(_, mail)| mail);
        let Some(ended) = ended.or_else(|| self.mail.mail.remove(&due?)) else { return false };
        if due.is_some() && ended.state == State::Waiting {
            self.announce(Change::Mail { row, id: None, is_ask: false });
        }
        self.answer_key(row, &ended, &Answer::Reply("null".into()));
        true
    }

    pub(super) fn oldest_active_lease(&self) -> Option<LeaseId> {
        self.leases.iter().find(|(_, lease)| lease.is_member()).map(|(&id, _)| id)
    }

    /// The time until the next mail is due, if this lease is the one to deliver it.
    pub(super) fn due_in(&self, lease: LeaseId) -> Option<Duration> {
        let (&(due, _), _) = self.mail.delayed.first_key_value()?;
        let delivers = due.elapsed() > OVERDUE || self.oldest_active_lease() == Some(lease);
        delivers.then(|| due - Instant::now())
    }

    /// Returns whether it delivered any.
    pub(super) fn deliver_due(&mut self, lease: LeaseId) -> bool {
        let delivers = self.due_in(lease) == Some(Duration::ZERO);
        while let Some(first) = self.mail.delayed.first_entry()
            && delivers
            && first.key().0 <= Instant::now()
        {
            let ((sent_at, sent_as), (row, mail)) = first.remove_entry();
            if self.live_or_retired(&mail.sent.kind, &mail.sent.key) == Some(row) {
                self.summon(&mail.sent.kind, &mail.sent.key);
                let id = MailId(self.next_id());
                self.put_in_mailbox(
                    row,
                    id,
                    StoredMail { sent_at, sent_as: Some(sent_as), ..mail },
                );
            }
        }
        delivers
    }
}
