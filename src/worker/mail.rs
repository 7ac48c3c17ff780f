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
///
/// # When mail makes the row tick
///
/// - New mail brings a tick as a [`Wake`](crate::Wake) does, and so does mail that is waiting when the row is
///   claimed. It cuts a failing row's backoff to a second, but does not shorten a [`RetryAfter`](crate::RetryAfter).
/// - If a pass has answered some mail and leaves more in the mailbox, the next pass starts at once, or a second after
///   a failure or a time-out. So a backlog drains even if it outlasts the kind's time-out.
/// - A pass gets each message only once. What it took and did not answer comes again after the backoff if the pass
///   failed, whatever the `poll_rate`. Otherwise it waits for the row's next tick or for new mail. If it is an ask
///   and other mail waits behind it, the row ticks when that ask's deadline passes.
///
/// # What mail costs
///
/// Only the row's holder is notified of mail or a wake, so neither costs more in a larger fleet. A replica batches
/// what it sends, reads and answers, on up to three of its own connections. Kinds take turns there, so one kind's
/// backlog does not hold up another. To watch for a backlog, alert on the oldest `age` in the view `mail`.
///
/// Answered mail leaves dead rows until it is vacuumed, which an open snapshot prevents. A holder reads past them
/// only when it claims the row or reads its claims again, after `pgfleet mail resend` or `drop`, and behind older
/// mail that it has left unanswered.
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
    ///
    /// The mail before a timer may replace or cancel it. So a timer is always the first of its batch, and a pass gets
    /// it only once it has answered the mail before it, or has kept that unanswered for 5 s with no transaction open.
    ///
    /// To repeat a timer, set it again in the transaction that answers it. If someone has cancelled or replaced it
    /// meanwhile, the commit fails, so the pass cannot bring it back.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use pgfleet::{BoxError, Tell, Tick};
    ///
    /// async fn remind(tick: Tick) -> Result<(), BoxError> {
    ///     let Some(mail) = tick.try_receive::<()>().await? else { return Ok(()) };
    ///     let tx = tick.transaction().await?;
    ///     tx.execute("INSERT INTO reminder (tenant) VALUES ($1)", &[&tick.key()]).await?;
    ///     tx.send(Tell::new("tenant", tick.key(), ()).after(Duration::from_secs(24 * 3600)).timer("remind")).await?;
    ///     mail.done_in(&tx).await?;
    ///     Ok(tx.commit().await?)
    /// }
    /// ```
    ///
    /// Without a transaction, call [`Tick::send`](crate::Tick::send) and then [`done`](Self::done). A timer that is
    /// set after the answer is a new one, which an earlier cancellation does not affect.
    pub fn timer(&self) -> Option<&str> {
        self.taken.timer.as_deref()
    }

    /// The sender's trace context, as the value of a W3C `traceparent` header.
    pub fn traceparent(&self) -> Option<&str> {
        self.taken.traceparent.as_deref().filter(|header| TraceParent::parse(header).is_some())
    }

    /// Its span, which ends when the mail is dropped. Needs the feature `opentelemetry`.
    ///
    /// It is named `mail`, at level INFO, with the fields `kind`, `key` and `id`. Its parent is the sender's span,
    /// or the span `pass` if the mail has no trace context.
    ///
    /// While a pass holds this mail and no other, all that it does is in this span already, including the mail that it
    /// sends. For one mail of several, or in a spawned task, use `.instrument(mail.span().clone())`.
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
    /// It borrows no connection, and tries for about 30 s while the database is unavailable. After an error that [is
    /// retryable](Error::is_retryable), the answer may have been stored. After any other, it was not. The same goes
    /// for [`done`](Self::done) and [`refuse`](Self::refuse).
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

    /// As [`reply`](Self::reply), but only if the transaction commits. Pass `&tx`, or `&mut tx` for one on sqlx. If
    /// it rolls back, or rolls back to a savepoint from before this call, the mail can be answered again.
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

    /// Refuses it. An asker gets [`Error::Refused`] with the reason. Told mail is set aside with the reason, until an
    /// operator sends it again or drops it. It then keeps its [`id`](Self::id), and comes before newer mail.
    ///
    /// A refusal is stored at once, and stands even if the batch's transaction rolls back. The reason is cut to about
    /// 2,000 bytes, with control characters escaped and secrets masked.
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
