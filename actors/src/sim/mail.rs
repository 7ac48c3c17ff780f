//! Mailboxes, and the replies to asks.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use super::Database;
use super::listing::Change;
use super::store::MemoryStore;
use super::tables::Tables;
use crate::Error;
use crate::messages::Tell;
use crate::model::{MAILBOX_LIMIT, MANAGER_KIND, RowId, Token};
use crate::store::{
    Answer, Answered, Answering, AskProblem, AskerId, Incoming, MailId, MailStore, NewAsk,
    Notification, Outgoing, Page, Read, Replies, SentAsk,
};

#[derive(Clone, Default)]
pub(super) struct MailTables {
    mail: BTreeMap<(RowId, MailId), StoredMail>,
    replies: BTreeMap<(AskerId, MailId), Answer>,
}

#[derive(Clone)]
struct StoredMail {
    body: Arc<str>,
    sent_at: Instant,
    /// An ask's asker and deadline.
    ask: Option<(AskerId, Instant)>,
    state: State,
}

#[derive(Clone, PartialEq)]
enum State {
    Waiting,
    SetAside(Arc<str>),
    Withdrawn,
}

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

    /// The mail that waits for a row, in order.
    pub fn waiting_mail(&self, row: RowId) -> Vec<MailId> {
        self.tables().deliverable(row).map(|(id, _)| id).collect()
    }

    /// The deadline of an ask that has not been answered.
    pub fn deadline_of(&self, row: RowId, id: MailId) -> Option<Instant> {
        self.tables().mail.mail.get(&(row, id))?.ask.map(|(_, deadline)| deadline)
    }

    /// A row's set-aside mail, with the reasons.
    pub fn set_aside_mail(&self, row: RowId) -> Vec<(MailId, Arc<str>)> {
        let with_reason = |(id, mail): (MailId, &StoredMail)| match &mail.state {
            State::SetAside(why) => Some((id, why.clone())),
            _ => None,
        };
        self.tables().mail_of(row).filter_map(with_reason).collect()
    }

    /// Puts a row's set-aside mail back, as the SQL function `resend_mail` does.
    pub fn resend_mail(&self, row: RowId) {
        let set_aside = self.set_aside_mail(row);
        let mut tables = self.tables();
        for (id, _) in set_aside {
            tables.mail.mail.entry((row, id)).and_modify(|mail| mail.state = State::Waiting);
        }
        tables.announce(Change::Mail { row, id: None, is_ask: false });
    }

    /// How many replies their askers have not confirmed.
    pub fn stored_replies(&self) -> usize {
        self.tables().mail.replies.len()
    }
}

impl Tables {
    fn mail_of(&self, row: RowId) -> impl Iterator<Item = (MailId, &StoredMail)> {
        let all = (row, MailId(i64::MIN))..=(row, MailId(i64::MAX));
        self.mail.mail.range(all).map(|(&(_, id), mail)| (id, mail))
    }

    fn deliverable(&self, row: RowId) -> impl Iterator<Item = (MailId, &StoredMail)> {
        let now = Instant::now();
        self.mail_of(row).filter(move |(_, mail)| {
            mail.state == State::Waiting && mail.ask.is_none_or(|(_, deadline)| now < deadline)
        })
    }

    pub(super) fn has_mail(&self, row: RowId) -> bool {
        self.deliverable(row).next().is_some()
    }

    fn recipient(&self, kind: &str, key: &str) -> Result<RowId, AskProblem> {
        let id = self.find(kind, key).filter(|_| kind != MANAGER_KIND).ok_or(AskProblem::NoRow)?;
        self.rows[&id].row.target.ok_or(AskProblem::NoLimit)?;
        Ok(id)
    }

    fn check_room(&self, row: RowId) -> Result<RowId, AskProblem> {
        let waiting = self.mail_of(row).filter(|(_, mail)| mail.state == State::Waiting);
        if waiting.count() < MAILBOX_LIMIT { Ok(row) } else { Err(AskProblem::Full) }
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

    fn read_mail(&self, Read { token, taken, most }: &Read) -> Option<Page> {
        let holding = &self.claims.get(token).filter(|_| self.honours(*token))?.holding;
        let row = (holding.slot == Some(0)).then_some(holding.row)?;
        let is_waiting = |id: &MailId| {
            self.mail.mail.get(&(row, *id)).is_some_and(|mail| mail.state == State::Waiting)
        };
        let now = Instant::now();
        let mut unread = self.deliverable(row).filter(|(id, _)| !taken.contains(id));
        let incoming = |(id, mail): (MailId, &StoredMail)| Incoming {
            id,
            body: mail.body.as_bytes().into(),
            age: now - mail.sent_at,
            time_left: mail.ask.map(|(_, deadline)| deadline - now),
        };
        Some(Page {
            mail: unread.by_ref().take(*most).map(incoming).collect(),
            unanswered: taken.iter().copied().filter(is_waiting).collect(),
            has_more: unread.next().is_some(),
        })
    }

    pub(super) fn answer_mail(&mut self, token: Token, id: MailId, answer: &Answer) -> Answered {
        if !self.honours(token) {
            return Answered::ClaimLost;
        }
        let place = (self.claims[&token].holding.row, id);
        let Some(mail) = self.mail.mail.get_mut(&place) else { return Answered::Gone };
        match (&mail.state, mail.ask, answer) {
            (State::SetAside(_), ..) => return Answered::Gone,
            (_, None, Answer::Refusal(why)) => {
                mail.state = State::SetAside(why.clone());
                return Answered::Stored;
            }
            (State::Waiting, Some((asker, _)), _) => {
                self.mail.replies.insert((asker, id), answer.clone());
                self.notify(Notification::Reply(asker.address()));
            }
            _ => {}
        }
        self.mail.mail.remove(&place);
        Answered::Stored
    }
}

#[async_trait(?Send)]
impl MailStore for MemoryStore {
    async fn read_mail(&self, reads: &[Read]) -> Result<Vec<Option<Page>>, Error> {
        // It leaves reads out sooner than Postgres does, so that a small fleet meets that too.
        let tables = self.db.tables();
        Ok(reads.iter().take(3).map(|read| tables.read_mail(read)).collect())
    }

    async fn answer_mail(&self, answers: &[Answering]) -> Result<Vec<Answered>, Error> {
        let mut tables = self.db.tables();
        Ok(answers.iter().map(|one| tables.answer_mail(one.token, one.mail, &one.answer)).collect())
    }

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
