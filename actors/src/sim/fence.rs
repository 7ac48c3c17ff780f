//! Fenced transactions, and the locks that they have on claims.

use super::Database;
use super::tables::Tables;
use crate::model::Token;
use crate::store::{Answer, Answered, MailId};

/// A fenced transaction between its check and its commit, which has its claim locked.
pub struct Fence {
    db: Database,
    id: i64,
}

#[derive(Clone, Copy)]
pub(super) struct Lock {
    token: Token,
    can_be_ended: bool,
}

impl Database {
    /// Checks a token and locks its claim. `None` if the claim is gone, or its row is.
    pub fn fence(&self, token: Token) -> Option<Fence> {
        self.lock(Lock { token, can_be_ended: true })
    }

    /// The same, for a transaction that no sweep or release can end, such as another role's.
    pub fn fence_out_of_reach(&self, token: Token) -> Option<Fence> {
        self.lock(Lock { token, can_be_ended: false })
    }

    fn lock(&self, lock: Lock) -> Option<Fence> {
        let mut tables = self.tables();
        tables.honours(lock.token).then(|| {
            let id = tables.next_id();
            tables.locks.insert(id, lock);
            Fence { db: self.clone(), id }
        })
    }
}

impl Tables {
    pub(super) fn is_locked(&self, token: Token) -> bool {
        self.locks.values().any(|lock| lock.token == token)
    }

    /// Ends the transactions on these claims. Postgres only signals them, so the statement that
    /// does this may still find their locks in place; callers free what they can first.
    pub(super) fn end_transactions(&mut self, tokens: &[Token]) {
        self.locks.retain(|_, lock| !(lock.can_be_ended && tokens.contains(&lock.token)));
    }
}

impl Fence {
    /// Returns whether it committed. A sweep, a release or a restore may have ended it. So does the
    /// removal of its row, which on Postgres would wait for it.
    pub fn commit(self) -> bool {
        let tables = self.db.tables();
        tables.locks.get(&self.id).is_some_and(|lock| tables.honours(lock.token))
    }

    /// Commits with an answer to mail in it. Nothing is committed unless this returns `Stored`.
    pub fn commit_answer(self, mail: MailId, answer: &Answer) -> Answered {
        let mut tables = self.db.tables();
        match tables.locks.get(&self.id).map(|lock| lock.token) {
            Some(token) => tables.answer_mail(token, mail, answer),
            None => Answered::ClaimLost,
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.db.tables().locks.remove(&self.id);
    }
}
