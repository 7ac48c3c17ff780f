//! Mailboxes, and the replies to asks.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use super::Database;
use super::keys::StoredKey;
use super::listing::Change;
use super::store::MemoryStore;
use super::tables::Tables;
use crate::Error;
use crate::model::{LeaseId, RowId, Token};
use crate::store::{
    Answer, Answered, Answering, AskerId, Incoming, MailId, MailRange, MailStore, Outgoing, Page,
    Read, Tries, TryNote,
};

#[derive(Clone, Default)]
pub(super) struct MailTables {
    pub(super) mail: BTreeMap<(RowId, MailId), StoredMail>,
    pub(super) replies: BTreeMap<(AskerId, MailId), Answer>,
    /// By the time at which it is due.
    pub(super) delayed: BTreeMap<(Instant, MailId), (RowId, StoredMail)>,
    pub(super) keys: BTreeMap<(RowId, String), StoredKey>,
    /// The mail that each claim has recorded a try at.
    pub(super) under_way: BTreeMap<Token, Vec<MailId>>,
}

#[derive(Clone)]
pub(super) struct StoredMail {
    pub(super) sent: Arc<Outgoing>,
    /// For mail that was delayed, its first id.
    pub(super) sent_as: Option<MailId>,
    pub(super) sent_at: Instant,
    /// An ask's asker and deadline.
    pub(super) ask: Option<(AskerId, Instant)>,
    pub(super) state: State,
    pub(super) tries: Tries,
}

impl StoredMail {
    fn incoming(&self, id: MailId) -> Incoming {
        let now = Instant::now();
        let time_left = self.ask.map(|(_, deadline)| deadline - now);
        Incoming {
            id,
            sent_as: self.sent_as,
            timer: self.sent.timer.as_deref().map(Into::into),
            traceparent: self.sent.traceparent.clone(),
            body: self.sent.body.as_deref().unwrap_or_default().into(),
            age: now - self.sent_at,
            time_left,
            tries: self.tries,
            is_copy: false,
        }
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum State {
    Waiting,
    SetAside(Arc<str>),
    Withdrawn,
}

impl Database {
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
        let mut tables = self.tables();
        for (_, mail) in tables.mail.mail.iter_mut().filter(|((own, _), _)| *own == row) {
            mail.tries.crashes = mail.tries.crashes.min(1);
            if let State::SetAside(_) = mail.state {
                (mail.state, mail.tries.failures) = (State::Waiting, 0);
            }
        }
        tables.announce(Change::Mail { row, id: None, is_ask: false });
    }

    /// Sets aside a row's waiting mail that has this body, as an operator would.
    pub fn set_aside(&self, row: RowId, body: &str) {
        let mut tables = self.tables();
        for (_, mail) in tables.mail.mail.iter_mut().filter(|((own, _), _)| *own == row) {
            if mail.state == State::Waiting && mail.sent.body.as_deref() == Ok(body) {
                mail.state = State::SetAside("an operator set it aside".into());
            }
        }
        tables.announce(Change::Mail { row, id: None, is_ask: false });
    }

    /// How many replies their askers have not confirmed.
    pub fn stored_replies(&self) -> usize {
        self.tables().mail.replies.len()
    }
}

impl Tables {
    pub(super) fn mail_of(&self, row: RowId) -> impl Iterator<Item = (MailId, &StoredMail)> {
        let all = (row, MailId(i64::MIN))..=(row, MailId(i64::MAX));
        self.mail.mail.range(all).map(|(&(_, id), mail)| (id, mail))
    }

    pub(super) fn deliverable(&self, row: RowId) -> impl Iterator<Item = (MailId, &StoredMail)> {
        let now = Instant::now();
        self.mail_of(row).filter(move |(_, mail)| {
            mail.state == State::Waiting && mail.ask.is_none_or(|(_, deadline)| now < deadline)
        })
    }

    pub(super) fn has_mail(&self, row: RowId) -> bool {
        self.deliverable(row).next().is_some()
    }

    /// An ask that waits for one of the lease's rows.
    pub(super) fn ask_for(&self, lease: LeaseId, row: RowId, id: MailId) -> Option<Incoming> {
        self.claim_of(lease, row).filter(|claim| claim.holding.slot == Some(0))?;
        let is_ask = |mail: &&StoredMail| mail.state == State::Waiting && mail.ask.is_some();
        self.mail.mail.get(&(row, id)).filter(is_ask).map(|mail| mail.incoming(id))
    }

    fn read_mail(&self, Read { token, ids, taken, most }: &Read) -> Option<Page> {
        let holding = &self.claims.get(token).filter(|_| self.honours(*token))?.holding;
        let row = (holding.slot == Some(0)).then_some(holding.row)?;
        let is_wanted = |(id, _): &(MailId, _)| {
            (ids.first..=ids.last).contains(id) && taken.binary_search(id).is_err()
        };
        let mut unread = self.deliverable(row).filter(is_wanted).peekable();
        let first = unread.next();
        let others = std::iter::from_fn(|| unread.next_if(|(_, mail)| mail.sent.timer.is_none()));
        Some(Page {
            mail: (first.into_iter().chain(others).take(*most))
                .map(|(id, mail)| mail.incoming(id))
                .collect(),
            rest: unread.map(|(id, _)| MailRange::from(id)).reduce(MailRange::spanning),
            earlier: Vec::new(),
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
            (State::Waiting, Some((asker, _)), _) => self.reply(asker, id, answer),
            _ => {}
        }
        if let Some(mail) = self.mail.mail.remove(&place) {
            self.answer_key(place.0, &mail, answer);
        }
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

    async fn note_tries(&self, notes: &[(Token, TryNote)]) -> Result<Vec<bool>, Error> {
        let mut tables = self.db.tables();
        Ok(notes.iter().map(|(token, note)| tables.note_try(*token, note)).collect())
    }
}
