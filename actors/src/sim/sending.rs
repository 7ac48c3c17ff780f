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
use crate::store::{AskProblem, AskerId, MailId, NewAsk, Outgoing, Replies, SenderStore, SentAsk};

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
    fn recipient(&self, kind: &str, key: &str) -> Result<RowId, AskProblem> {
        let id = self.find(kind, key).filter(|_| kind != MANAGER_KIND).ok_or(AskProblem::NoRow)?;
        self.rows[&id].row.target.ok_or(AskProblem::NoLimit)?;
        Ok(id)
    }

    fn check_room(&self, row: RowId) -> Result<RowId, AskProblem> {
        if self.deliverable(row).count() < MAILBOX_LIMIT { Ok(row) } else { Err(AskProblem::Full) }
    }

    fn prepare_tell(&mut self, mail: &Outgoing) -> Result<(RowId, MailId, StoredMail), Error> {
        let body = mail.body.clone().map_err(Error::Invalid)?;
        let row = self.recipient(&mail.kind, &mail.key).and_then(|row| self.check_room(row));
        let row = row.map_err(|problem| problem.into_error(mail.kind.clone(), mail.key.clone()))?;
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

    fn send_ask(&mut self, asker: AskerId, ask: &NewAsk) -> Result<SentAsk, AskProblem> {
        let id = self.recipient(&ask.kind, &ask.key)?;
        let row = &self.rows[&id].row;
        let is_held = self.claims_by_name(id).map(|claim| &claim.holding).any(|claim| {
            claim.row == id && claim.slot == Some(0) && self.live(claim.lease).is_some()
        });
        let could_take = self
            .leases
            .values()
            .any(|lease| lease.is_live() && !lease.is_draining() && lease.is_eligible(row));
        if row.suspended {
            return Err(AskProblem::Suspended);
        } else if row.target == Some(0) || !(is_held || could_take) {
            return Err(AskProblem::Unserved);
        }
        let (sent, now) =
            (SentAsk { row: self.check_room(id)?, mail: MailId(self.next_id()) }, Instant::now());
        let (body, ask) = (ask.body.clone(), Some((asker, now + ask.timeout)));
        self.put_mail(id, sent.mail, StoredMail { body, sent_at: now, ask, state: State::Waiting });
        Ok(sent)
    }
}

#[async_trait(?Send)]
impl SenderStore for MemoryStore {
    async fn send_asks(
        &self,
        asker: AskerId,
        asks: &[NewAsk],
    ) -> Result<Vec<Result<SentAsk, AskProblem>>, Error> {
        let mut tables = self.db.tables();
        Ok(asks.iter().map(|ask| tables.send_ask(asker, ask)).collect())
    }

    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentAsk]) -> Result<(), Error> {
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

    async fn collect_replies(&self, asker: AskerId, received: &[MailId]) -> Result<Replies, Error> {
        let replies = &mut self.db.tables().mail.replies;
        received.iter().for_each(|&id| drop(replies.remove(&(asker, id))));
        let own = replies.iter().filter(|((own, _), _)| *own == asker);
        let answers = own.map(|(&(_, id), answer)| (id, answer.clone())).collect();
        Ok(Replies { answers, may_have_more: false })
    }
}
