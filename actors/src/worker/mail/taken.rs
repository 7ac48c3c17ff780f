//! Mail that a pass has taken, and how it is answered.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::KindMail;
use super::delivery::AnswerRequest;
use crate::Error;
use crate::error::failure::clean;
use crate::model::StopReason;
use crate::observe::metrics::MailMetrics;
use crate::store::{Answer, Answered, Incoming, MailId};
use crate::worker::{Item, WorkerContext};

/// How long an answer is tried again while the database is unavailable or the mail is locked.
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);

/// Mail that a pass has taken, without its body.
#[derive(Clone)]
pub struct Taken {
    pub(super) context: WorkerContext,
    item: Item,
    /// Its place in the mailbox.
    pub id: MailId,
    /// The id that its sender got, by which users know it.
    pub sent_as: MailId,
    /// Its name as a timer.
    pub timer: Option<Arc<str>>,
    /// Its W3C trace context.
    pub traceparent: Option<Arc<str>>,
    /// Whether its sender waits for an answer.
    pub is_ask: bool,
    /// Whether it is a cursor's copy of a row of its table.
    pub is_copy: bool,
    /// The length of its body.
    pub(super) bytes: usize,
    answered: Arc<AtomicBool>,
}

impl Taken {
    pub(super) fn new(context: &WorkerContext, mail: Incoming, answered: Arc<AtomicBool>) -> Self {
        let Incoming { id, sent_as, timer, traceparent, body, time_left, is_copy, .. } = mail;
        let (context, sent_as) = (context.clone(), sent_as.unwrap_or(id));
        let (is_ask, bytes, item) = (time_left.is_some(), body.len(), context.begin_item());
        Self { context, item, id, sent_as, timer, traceparent, is_ask, is_copy, bytes, answered }
    }

    /// Stores an answer in a transaction of the library's own. After an error that is
    /// [retryable](Error::is_retryable) it may have been stored, and after any other it was not.
    pub async fn answer(&self, answer: Answer) -> Result<(), Error> {
        let answer = match answer {
            Answer::Refusal(why) => Answer::Refusal(storable_reason(&why)),
            reply => reply,
        };
        let (gives_up_at, mut failures) = (Instant::now() + ANSWER_PATIENCE, 0_u32);
        // The error of an earlier try that may have taken effect.
        let mut doubt = None;
        let is_repeat = self.is_answered();
        loop {
            let error = match self.send(answer.clone(), false).await {
                Ok(Answered::Stored) => return Ok(()),
                // A timer may as well have been cancelled, so for one the doubt stays.
                Ok(Answered::Gone) if doubt.is_some() && self.timer.is_none() => return Ok(()),
                Ok(Answered::Gone) if is_repeat => Error::AlreadyAnswered,
                Ok(Answered::Gone) => {
                    self.context.claim().mailbox.note_lost_mail();
                    Error::AlreadyAnswered
                }
                Ok(Answered::ClaimLost) => notice_lost_claim(&self.context, Error::ClaimLost),
                Ok(Answered::Locked) => {
                    Error::Unavailable("another transaction has the mail locked".into())
                }
                Err(error) if error.is_retryable() => doubt.insert(error).clone(),
                Err(error) => error,
            };
            failures += 1;
            let wait = self.context.claim().mailbox.client.0.retry.delay(failures);
            if !error.is_retryable() || Instant::now() + wait > gives_up_at {
                return Err(doubt.unwrap_or(error));
            }
            sleep(wait).await;
        }
    }

    /// Makes a span for this delivery.
    #[cfg(feature = "opentelemetry")]
    pub fn new_span(&self) -> tracing::Span {
        let sender = self.traceparent.as_deref().and_then(crate::trace::TraceParent::parse);
        let held = self.context.claim();
        crate::trace::mail_span(&held.kind, &held.key, self.sent_as.0, self.is_ask, sender)
    }

    /// Queues the answer at once. The future gives its outcome.
    pub(super) fn send(
        &self,
        answer: Answer,
        is_unreadable: bool,
    ) -> impl Future<Output = Result<Answered, Error>> + use<> {
        self.context.claim().mailbox.state().answering(self.id);
        self.context.claim().mailbox.recheck_held_back();
        let (outcome, stored) = oneshot::channel();
        let request = AnswerRequest { mail: self.clone(), answer, is_unreadable, outcome };
        let queued = self.context.claim().mailbox.client.0.answers.send(request);
        let queued = queued.map_err(|_| Error::Stopped);
        async move {
            queued?;
            let cut_off = "the fleet stopped while the answer was on its way";
            stored.await.unwrap_or_else(|_| Err(Error::Unavailable(cut_off.into())))
        }
    }

    /// Notes that a fenced transaction has committed its answer, so that it has left the mailbox for certain.
    pub fn note_fenced_answer(&self) {
        self.note_gone();
        self.metrics().inspect(|metrics| metrics.answered.increment(1));
    }

    pub(super) fn note_gone(&self) {
        self.answered.store(true, Relaxed);
        self.context.claim().mailbox.state().answered(self.id);
        self.context.end_item(self.item);
    }

    /// Whether this holder knows that it has left the mailbox.
    pub fn is_answered(&self) -> bool {
        self.answered.load(Relaxed)
    }

    pub(super) fn metrics(&self) -> Option<&MailMetrics> {
        metrics(&self.context)
    }
}

/// The text of a refusal, cut and masked.
pub fn storable_reason(why: &str) -> Arc<str> {
    // The mark of a cut is not in every database's encoding.
    clean(why).replace('…', "...").into()
}

pub(super) fn metrics(context: &WorkerContext) -> Option<&MailMetrics> {
    kind_of(context).map(|kind| &kind.metrics)
}

pub(super) fn kind_of(context: &WorkerContext) -> Option<&KindMail> {
    context.claim().mailbox.client.0.kinds.get(&context.claim().kind)
}

pub(super) fn notice_lost_claim(context: &WorkerContext, error: Error) -> Error {
    if error == Error::ClaimLost {
        context.cancel(StopReason::ClaimLost);
    }
    error
}
