//! Mail as a pass gets it, and the ways to answer it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use pgfleet_actors::store::Answer;
use pgfleet_actors::trace::TraceParent;
use pgfleet_actors::worker::mail::{Taken, reply_json};
use serde::Serialize;

use crate::{Error, Transaction};

/// Mail that a pass has taken, with its body as a `T`.
///
/// It stays in the mailbox until it is answered or refused. If the pass does neither, the next pass
/// gets it first, with the same [`id`](Self::id).
///
/// | To answer | With a reply | Without | The mail's effects happen |
/// | --- | --- | --- | --- |
/// | in a fenced transaction | [`reply_in`](Self::reply_in) | [`done_in`](Self::done_in) | exactly once, if they are in that transaction |
/// | on its own | [`reply`](Self::reply) | [`done`](Self::done) | at least once |
///
/// Each of them serves told mail and asks alike. A second answer is [`Error::AlreadyAnswered`], and
/// one from a holder that has lost its claim is [`Error::ClaimLost`]. An answer in a transaction is
/// sent with the commit, so `reply_in` and `done_in` may return `Ok` then, and the commit fails.
#[must_use = "mail that is not answered comes again in the next pass"]
pub struct Mail<T> {
    taken: Taken,
    body: T,
    #[cfg(feature = "opentelemetry")]
    span: super::mail_span::MailSpan,
}

impl<T> Mail<T> {
    pub(crate) fn new((taken, body): (Taken, T)) -> Self {
        Self {
            #[cfg(feature = "opentelemetry")]
            span: super::mail_span::MailSpan::new(|| taken.new_span()),
            taken,
            body,
        }
    }

    /// What was sent.
    pub fn body(&self) -> &T {
        &self.body
    }

    /// Unique in the schema, and the same each time that this mail is delivered. Give it to a system
    /// outside Postgres as an idempotency key.
    pub fn id(&self) -> i64 {
        self.taken.sent_as.0
    }

    /// Its name, if it was sent as a [timer](crate::Tell::timer).
    pub fn timer(&self) -> Option<&str> {
        self.taken.timer.as_deref()
    }

    /// The sender's trace context, as the value of a W3C `traceparent` header.
    pub fn traceparent(&self) -> Option<&str> {
        self.taken.traceparent.as_deref().filter(|header| TraceParent::parse(header).is_some())
    }

    /// Its span, which ends when the mail is dropped. Needs the feature `opentelemetry`.
    ///
    /// While a pass holds this mail and no other, all that it does is in this span already. Enter it
    /// by hand for one mail of several, or in a task that the pass has spawned.
    #[cfg(feature = "opentelemetry")]
    pub fn span(&self) -> &tracing::Span {
        &self.span.span
    }

    /// Whether it was sent as an [`Ask`](crate::Ask). The reply to told mail goes nowhere.
    pub fn is_ask(&self) -> bool {
        self.taken.is_ask
    }

    /// Answers with a reply of up to 1 MiB as JSON. It succeeds even if the asker has given up.
    ///
    /// A reply that cannot be stored is [`Error::Invalid`], and the ask is refused with the cause.
    ///
    /// It borrows no connection, and tries for 30 s while the database is unavailable.
    pub async fn reply(&self, reply: impl Serialize) -> Result<(), Error> {
        let stored = match self.reply_json(&reply) {
            Ok(reply) => self.taken.answer(Answer::Reply(reply)).await,
            Err(error) => Err(error),
        };
        self.refuse_if_invalid(stored).await
    }

    fn reply_json(&self, reply: &impl Serialize) -> Result<Arc<str>, Error> {
        if self.is_ask() { reply_json(reply) } else { Ok("null".into()) }
    }

    /// No further try would give a better reply, and the asker would wait for all its time.
    async fn refuse_if_invalid<R>(&self, outcome: Result<R, Error>) -> Result<R, Error> {
        if let (Err(Error::Invalid(why)), true) = (&outcome, self.is_ask()) {
            self.refuse(format!("its reply cannot be stored: {why}")).await?;
        }
        outcome
    }

    /// Answers with no reply. An asker gets JSON's `null`, which reads as `()` or `None`.
    pub async fn done(&self) -> Result<(), Error> {
        self.reply(()).await
    }

    /// As [`reply`](Self::reply), but only if the transaction commits. Pass `&tx`, or `&mut tx` for
    /// one on sqlx. If it rolls back, the mail can be answered again.
    pub async fn reply_in(
        &self,
        tx: impl FencedTransaction,
        reply: impl Serialize,
    ) -> Result<(), Error> {
        let (mut tx, reply) = (tx, self.reply_json(&reply));
        let reply = self.refuse_if_invalid(reply).await?;
        tx.answer_mail(&self.taken, reply).await
    }

    /// As [`done`](Self::done), but only if the transaction commits.
    pub async fn done_in(&self, tx: impl FencedTransaction) -> Result<(), Error> {
        self.reply_in(tx, ()).await
    }

    /// Refuses it. An asker gets [`Error::Refused`] with the reason, cut to 2,000 bytes. Told mail is
    /// set aside with the reason, until an operator sends it again or drops it.
    pub async fn refuse(&self, reason: impl std::fmt::Display) -> Result<(), Error> {
        self.taken.answer(Answer::Refusal(reason.to_string().into())).await
    }
}

// A body may hold credentials.
impl<T> std::fmt::Debug for Mail<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Mail");
        fields.field("id", &self.id()).field("is_ask", &self.is_ask()).finish_non_exhaustive()
    }
}

/// A fenced transaction that mail can be answered in: `&Transaction`, `&mut SqlxTransaction` or
/// `&mut SqlxTransactionRef`.
pub trait FencedTransaction: AnswersMail {}

/// It cannot be named outside the crate, so it is no promise.
pub trait AnswersMail: Send {
    fn answer_mail<'a>(
        &'a mut self,
        mail: &'a Taken,
        reply: Arc<str>,
    ) -> BoxFuture<'a, Result<(), Error>>;
}

impl<X: AnswersMail> FencedTransaction for X {}

impl AnswersMail for &Transaction {
    fn answer_mail<'a>(
        &'a mut self,
        mail: &'a Taken,
        reply: Arc<str>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(self.answer(mail, reply))
    }
}

#[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
mod on_sqlx {
    use super::{AnswersMail, Arc, BoxFuture, Error, Taken};
    use crate::{SqlxPool, SqlxTransaction, SqlxTransactionRef};

    impl<P: SqlxPool> AnswersMail for &mut SqlxTransaction<P> {
        fn answer_mail<'a>(
            &'a mut self,
            mail: &'a Taken,
            reply: Arc<str>,
        ) -> BoxFuture<'a, Result<(), Error>> {
            Box::pin(self.answer(mail, reply))
        }
    }

    impl<P: SqlxPool> AnswersMail for &mut SqlxTransactionRef<'_, P> {
        fn answer_mail<'a>(
            &'a mut self,
            mail: &'a Taken,
            reply: Arc<str>,
        ) -> BoxFuture<'a, Result<(), Error>> {
            Box::pin(self.0.answer(mail, reply))
        }
    }
}
