//! Sending mail, and fetching replies.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use super::Database;
use super::listing::Change;
use super::mail::{State, StoredMail};
use super::store::MemoryStore;
use super::tables::Tables;
use crate::Error;
use crate::messages::Tell;
use crate::model::{MAILBOX_LIMIT, MANAGER_KIND, RowId};
use crate::store::{
    AskerId, Due, MailId, MailRange, NewMail, Outgoing, Replies, SendProblem, SenderStore, SentMail,
};

/// Mail that has its id, in a transaction that is still open. Dropping it rolls that back.
pub struct Uncommitted {
    db: Database,
    row: RowId,
    /// Its id.
    pub id: MailId,
    /// `None` if it is a repeat.
    mail: Option<StoredMail>,
}

impl Uncommitted {
    /// Commits the transaction.
    pub fn commit(self) {
        let (mut tables, Some(mail)) = (self.db.tables(), self.mail) else { return };
        // On Postgres, a second transaction with the same key would have waited for this one.
        if tables.take_repeat(self.row, &mail.sent, None) == Ok(None) {
            tables.put_mail(self.row, self.id, mail);
        }
    }
}

impl Database {
    /// Tells a row something in a transaction of the app's.
    pub fn begin_tell(&self, tell: Tell) -> Result<Uncommitted, Error> {
        let crate::store::command::Command::Tell(mail) = tell.into() else { unreachable!() };
        let prepared =
            self.tables().prepare(&mail, None).map_err(|problem| problem.into_error(&mail));
        let (sent, mail) = prepared?;
        Ok(Uncommitted { db: self.clone(), row: sent.row, id: sent.mail, mail })
    }
}

impl Tables {
    fn recipient(&self, kind: &str, key: &str) -> Result<RowId, SendProblem> {
        let is_retired = self.find(kind, key) != self.live_or_retired(kind, key);
        let missing = if is_retired { SendProblem::Retired } else { SendProblem::NoRow };
        let id = self.find(kind, key).filter(|_| kind != MANAGER_KIND).ok_or(missing)?;
        self.rows[&id].row.target.ok_or(SendProblem::NoLimit)?;
        Ok(id)
    }

    fn check_room(&self, row: RowId, mail: &Outgoing) -> Result<(), SendProblem> {
        let is_kept = |other: &StoredMail| mail.timer.is_none() || other.sent.timer != mail.timer;
        let (count, problem) = match mail.due.is_some_and(|due| !due.wait().is_zero()) {
            true => (
                self.delayed_of(row).filter(|(_, other)| is_kept(other)).count(),
                SendProblem::DelayedFull,
            ),
            false => (
                self.deliverable(row).filter(|(_, other)| is_kept(other)).count(),
                SendProblem::Full,
            ),
        };
        if count < MAILBOX_LIMIT { Ok(()) } else { Err(problem) }
    }

    /// Gives mail its id. There is nothing to store if it is a repeat.
    fn prepare(
        &mut self,
        mail: &Arc<Outgoing>,
        ask: Option<(AskerId, Instant)>,
    ) -> Result<(SentMail, Option<StoredMail>), SendProblem> {
        if let Some(row) = self.live_or_retired(&mail.kind, &mail.key)
            && let Some(id) = self.take_repeat(row, mail, ask)?
        {
            return Ok((SentMail { row, mail: id }, None));
        }
        self.summon(&mail.kind, &mail.key);
        let row = self.recipient(&mail.kind, &mail.key)?;
        if ask.is_some() {
            self.check_served(row)?;
        }
        self.check_room(row, mail)?;
        let (sent, sent_at) = (mail.clone(), Instant::now());
        let stored = StoredMail {
            sent,
            sent_as: None,
            sent_at,
            ask,
            state: State::Waiting,
            tries: Default::default(),
        };
        Ok((SentMail { row, mail: MailId(self.next_id()) }, Some(stored)))
    }

    pub(super) fn send_mail(
        &mut self,
        mail: &Arc<Outgoing>,
        ask: Option<(AskerId, Instant)>,
    ) -> Result<SentMail, SendProblem> {
        let (sent, stored) = self.prepare(mail, ask)?;
        stored.into_iter().for_each(|stored| self.put_mail(sent.row, sent.mail, stored));
        Ok(sent)
    }

    fn put_mail(&mut self, row: RowId, id: MailId, mail: StoredMail) {
        // On Postgres, the open transaction would have kept the row from retiring.
        if self.live_or_retired(&mail.sent.kind, &mail.sent.key) == Some(row) {
            self.summon(&mail.sent.kind, &mail.sent.key);
        }
        mail.sent.timer.iter().for_each(|name| _ = self.end_timer(row, name));
        self.store_key(row, id, &mail);
        match mail.sent.due.map(Due::wait).filter(|wait| !wait.is_zero()) {
            Some(wait) => {
                self.mail.delayed.insert((mail.sent_at + wait, id), (row, mail));
                self.announce(Change::Delayed);
            }
            None => self.put_in_mailbox(row, id, mail),
        }
    }

    pub(super) fn put_in_mailbox(&mut self, row: RowId, id: MailId, mail: StoredMail) {
        self.announce(Change::Mail { row, id: Some(id), is_ask: mail.ask.is_some() });
        self.mail.mail.insert((row, id), mail);
    }

    fn check_served(&self, id: RowId) -> Result<(), SendProblem> {
        let row = &self.rows[&id].row;
        let is_held = self.claims_by_name(id).map(|claim| &claim.holding).any(|claim| {
            claim.row == id && claim.slot == Some(0) && self.live(claim.lease).is_some()
        });
        let could_take = self
            .leases
            .values()
            .any(|lease| lease.is_live() && !lease.is_draining() && lease.is_eligible(row));
        match row.target {
            _ if row.suspended => Err(SendProblem::Suspended),
            Some(1..) if is_held || could_take => Ok(()),
            _ => Err(SendProblem::Unserved),
        }
    }
}

#[async_trait(?Send)]
impl SenderStore for MemoryStore {
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error> {
        let mut tables = self.db.tables();
        let ask = |new: &NewMail| new.timeout.map(|timeout| (asker, Instant::now() + timeout));
        Ok(mail.iter().map(|new| tables.send_mail(&new.mail, ask(new))).collect())
    }

    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentMail]) -> Result<(), Error> {
        let mut tables = self.db.tables();
        for ask in asks {
            let place = (ask.row, ask.mail);
            let is_own = |mail: &StoredMail| mail.ask.is_some_and(|(own, _)| own == asker);
            let stored = tables.mail.mail.get(&place);
            if stored.is_some_and(|mail| is_own(mail) && !tables.is_repeated(ask.row, mail)) {
                tables.mail.mail.entry(place).and_modify(|mail| mail.state = State::Withdrawn);
            }
        }
        Ok(())
    }

    async fn collect_replies(
        &self,
        asker: AskerId,
        awaited: &[MailRange],
        ended: &[MailId],
    ) -> Result<Replies, Error> {
        let replies = &mut self.db.tables().mail.replies;
        ended.iter().for_each(|&id| drop(replies.remove(&(asker, id))));
        let own =
            awaited.iter().flat_map(|ids| replies.range((asker, ids.first)..=(asker, ids.last)));
        let answers = own.map(|(&(_, id), answer)| (id, answer.clone())).collect();
        Ok(Replies { answers, may_have_more: false })
    }
}
