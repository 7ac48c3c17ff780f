//! Sending mail, and fetching replies.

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
    AskerId, MailId, MailRange, NewMail, Outgoing, Replies, SendProblem, SenderStore, SentMail,
};

/// Mail that has its id, in a transaction that is still open. Dropping it rolls that back.
pub struct Uncommitted {
    db: Database,
    row: RowId,
    /// Its id.
    pub id: MailId,
    mail: StoredMail,
}

impl Uncommitted {
    /// Commits the transaction.
    pub fn commit(self) {
        self.db.tables().put_mail(self.row, self.id, self.mail);
    }
}

impl Database {
    /// Tells a row something in a transaction of the app's.
    pub fn begin_tell(&self, tell: Tell) -> Result<Uncommitted, Error> {
        let crate::store::command::Command::Tell(mail) = tell.into() else { unreachable!() };
        let (row, id, mail) = self.tables().prepare_tell(&mail)?;
        Ok(Uncommitted { db: self.clone(), row, id, mail })
    }
}

impl Tables {
    fn recipient(&self, kind: &str, key: &str) -> Result<RowId, SendProblem> {
        let id = self.find(kind, key).filter(|_| kind != MANAGER_KIND).ok_or(SendProblem::NoRow)?;
        self.rows[&id].row.target.ok_or(SendProblem::NoLimit)?;
        Ok(id)
    }

    fn check_room(&self, row: RowId) -> Result<RowId, SendProblem> {
        if self.deliverable(row).count() < MAILBOX_LIMIT { Ok(row) } else { Err(SendProblem::Full) }
    }

    fn prepare_tell(&mut self, mail: &Outgoing) -> Result<(RowId, MailId, StoredMail), Error> {
        let body = mail.body.clone().map_err(Error::Invalid)?;
        let row = self.recipient(&mail.kind, &mail.key).and_then(|row| self.check_room(row));
        let row = row.map_err(|problem| problem.into_error(mail))?;
        let mail = StoredMail { body, sent_at: Instant::now(), ask: None, state: State::Waiting };
        Ok((row, MailId(self.next_id()), mail))
    }

    pub(super) fn tell(&mut self, mail: &Outgoing) -> Result<(), Error> {
        let (row, id, mail) = self.prepare_tell(mail)?;
        self.put_mail(row, id, mail);
        Ok(())
    }

    fn put_mail(&mut self, row: RowId, id: MailId, mail: StoredMail) {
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

    fn send_mail(&mut self, asker: AskerId, new: &NewMail<'_>) -> Result<SentMail, SendProblem> {
        let (row, now) = (self.recipient(new.kind, new.key)?, Instant::now());
        if new.timeout.is_some() {
            self.check_served(row)?;
        }
        let sent = SentMail { row: self.check_room(row)?, mail: MailId(self.next_id()) };
        let (body, ask) = (new.body.into(), new.timeout.map(|timeout| (asker, now + timeout)));
        self.put_mail(
            row,
            sent.mail,
            StoredMail { body, sent_at: now, ask, state: State::Waiting },
        );
        Ok(sent)
    }
}

#[async_trait(?Send)]
impl SenderStore for MemoryStore {
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail<'_>],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error> {
        let mut tables = self.db.tables();
        Ok(mail.iter().map(|new| tables.send_mail(asker, new)).collect())
    }

    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentMail]) -> Result<(), Error> {
        let mut tables = self.db.tables();
        for ask in asks {
            let stored = tables.mail.mail.get_mut(&(ask.row, ask.mail));
            if let Some(mail) = stored.filter(|mail| mail.ask.is_some_and(|(own, _)| own == asker))
            {
                mail.state = State::Withdrawn;
            }
        }
        Ok(())
    }

    async fn collect_replies(
        &self,
        asker: AskerId,
        awaited: &[MailRange],
        ended: &[MailId],
        _flush: bool,
    ) -> Result<Replies, Error> {
        let replies = &mut self.db.tables().mail.replies;
        ended.iter().for_each(|&id| drop(replies.remove(&(asker, id))));
        let own =
            awaited.iter().flat_map(|ids| replies.range((asker, ids.first)..=(asker, ids.last)));
        let answers = own.map(|(&(_, id), answer)| (id, answer.clone())).collect();
        Ok(Replies { answers, may_have_more: false })
    }
}
