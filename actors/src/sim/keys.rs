//! Idempotency keys.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::listing::Change;
use super::mail::{State, StoredMail};
use super::tables::Tables;
use crate::model::RowId;
use crate::store::{Answer, AskerId, MailId, Notification, Outgoing, SendProblem};

const KEY_LIFE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub(super) struct StoredKey {
    /// The first mail, its id, and whether it is an ask. A firing has none.
    first: Option<(Arc<Outgoing>, MailId, bool)>,
    answer: Option<(Answer, Instant)>,
    /// The later asks that wait for the answer.
    repeats: Vec<(AskerId, MailId)>,
}

impl Tables {
    fn known_key(&mut self, row: RowId, key: &str) -> Option<&mut StoredKey> {
        let stored = self.mail.keys.get_mut(&(row, key.to_owned()));
        stored.filter(|key| key.answer.as_ref().is_none_or(|(_, at)| at.elapsed() < KEY_LIFE))
    }

    pub(super) fn store_key(&mut self, row: RowId, id: MailId, mail: &StoredMail) {
        if let Some(key) = &mail.sent.idempotency_key {
            let first = Some((mail.sent.clone(), id, mail.ask.is_some()));
            let stored = StoredKey { first, answer: None, repeats: Vec::new() };
            self.mail.keys.insert((row, key.clone()), stored);
        }
    }

    /// Stores a firing's key, and returns whether it is new.
    pub(super) fn store_firing_key(&mut self, row: RowId, key: &str) -> bool {
        let is_new = self.known_key(row, key).is_none();
        if is_new {
            let stored = StoredKey { first: None, answer: None, repeats: Vec::new() };
            self.mail.keys.insert((row, key.to_owned()), stored);
        }
        is_new
    }

    /// If the row knows the mail's key, returns the id that its sender gets.
    pub(super) fn take_repeat(
        &mut self,
        row: RowId,
        mail: &Outgoing,
        ask: Option<(AskerId, Instant)>,
    ) -> Result<Option<MailId>, SendProblem> {
        let Some(key) = &mail.idempotency_key else { return Ok(None) };
        let new_id = MailId(self.next_id());
        let Some(stored) = self.known_key(row, key) else { return Ok(None) };
        let is_same = |(first, _, is_ask): &&(Arc<Outgoing>, _, bool)| {
            (&first.body, &first.timer, *is_ask) == (&mail.body, &mail.timer, ask.is_some())
        };
        let id = stored.first.as_ref().filter(is_same).ok_or(SendProblem::KeyReused)?.1;
        let Some((asker, deadline)) = ask else { return Ok(Some(id)) };
        if let Some((answer, _)) = stored.answer.clone() {
            self.reply(asker, new_id, &answer);
            return Ok(Some(new_id));
        }
        stored.repeats.push((asker, new_id));
        if let Some(first) = self.mail.mail.get_mut(&(row, id)) {
            first.state = State::Waiting;
            first.ask = first.ask.map(|(asker, own)| (asker, own.max(deadline)));
        }
        self.summon(&mail.kind, &mail.key);
        self.announce(Change::Mail { row, id: Some(id), is_ask: true });
        Ok(Some(new_id))
    }

    pub(super) fn is_repeated(&self, row: RowId, mail: &StoredMail) -> bool {
        let key = mail.sent.idempotency_key.clone();
        key.and_then(|key| self.mail.keys.get(&(row, key)))
            .is_some_and(|key| !key.repeats.is_empty())
    }

    /// Keeps the answer to mail that has left its mailbox, and gives it to the repeats.
    pub(super) fn answer_key(&mut self, row: RowId, mail: &StoredMail, answer: &Answer) {
        let key = mail.sent.idempotency_key.as_ref();
        let Some(stored) = key.and_then(|key| self.known_key(row, key)) else { return };
        stored.answer = Some((answer.clone(), Instant::now()));
        for (asker, id) in std::mem::take(&mut stored.repeats) {
            self.reply(asker, id, answer);
        }
    }

    pub(super) fn reply(&mut self, asker: AskerId, id: MailId, answer: &Answer) {
        self.mail.replies.insert((asker, id), answer.clone());
        self.notify(Notification::Reply(asker.address()));
    }
}
