//! What a pass does with its mailbox: taking mail, and answering it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::delivery::{AnswerRequest, ReadRequest};
use super::mailbox::Next;
use crate::error::failure::clean;
use crate::model::StopReason;
use crate::observe::metrics::MailMetrics;
use crate::store::{Answer, Answered, Incoming, MailId};
use crate::worker::WorkerContext;
use crate::{Error, json};

/// How long an answer is tried again while the database is unavailable or the mail is locked.
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);

/// Waits for mail, through any outage. Dropping the future loses none.
pub async fn receive<T: DeserializeOwned>(context: &WorkerContext) -> Result<(Taken, T), Error> {
    let mailbox = &context.claim().mailbox;
    loop {
        let changed = mailbox.changed().notified();
        match try_receive(context).await {
            Ok(Some(mail)) => return Ok(mail),
            Ok(None) => {
                let freed_at = mailbox.state().hold_back.ends_at();
                tokio::select! {
                    biased;
                    reason = context.cancelled() => return Err(Error::Cancelled(reason)),
                    () = changed => {}
                    Some(()) = OptionFuture::from(freed_at.map(sleep_until)) => {}
                }
            }
            Err(error) if error.is_retryable() => {
                let retry_at = mailbox.state().retry_at().unwrap_or_else(Instant::now);
                let _ = timeout_at(retry_at, context.cancelled()).await;
            }
            Err(error) => return Err(error),
        }
    }
}

/// As [`try_receive_many`], for one mail.
pub async fn try_receive<T: DeserializeOwned>(
    context: &WorkerContext,
) -> Result<Option<(Taken, T)>, Error> {
    Ok(try_receive_many(context, 1).await?.pop())
}

/// Takes up to `most` of the next mail, unless the pass has been told to stop. Mail that is not a
/// `T` is refused, and passed over. Dropping the future loses no other.
pub async fn try_receive_many<T: DeserializeOwned>(
    context: &WorkerContext,
    most: usize,
) -> Result<Vec<(Taken, T)>, Error> {
    if most == 0 || context.claim().mailbox.is_unused() {
        return Ok(Vec::new());
    }
    loop {
        let (mut readable, mut ages, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        for (incoming, answered) in take(context, most).await? {
            let Incoming { id, sent_as, timer, traceparent, body, age, time_left } = incoming;
            let mail = Taken {
                context: context.clone(),
                id,
                sent_as: sent_as.unwrap_or(id),
                timer,
                traceparent,
                is_ask: time_left.is_some(),
                bytes: body.len(),
                answered,
            };
            ages.push(age);
            match json::from_bytes(&body) {
                Ok(body) => readable.push((mail, body)),
                Err(error) => {
                    let why = refusal(&format!("the worker cannot read the body: {error}"));
                    refusals.push(mail.send(why, true));
                }
            }
        }
        if refusals.is_empty() {
            metrics(context).inspect(|all| ages.into_iter().for_each(|age| all.wait.record(age)));
            return Ok(readable);
        }
        // This future may be dropped while it waits. So it keeps no mail, and the task that stores
        // the refusals deals with a failure.
        readable
            .into_iter()
            .for_each(|(mail, _)| context.claim().mailbox.state().give_back(mail.id));
        join_all(refusals).await;
    }
}

async fn take(
    context: &WorkerContext,
    most: usize,
) -> Result<Vec<(Incoming, Arc<AtomicBool>)>, Error> {
    let (held, mut has_waited) = (context.claim(), false);
    let mailbox = &held.mailbox;
    while context.stop_reason().is_none() && !held.is_given_up() {
        let changed = mailbox.changed().notified();
        let is_in_transaction = context.checkpoint_memory().is_in_transaction();
        let next = mailbox.state().next(held.token, most, has_waited, is_in_transaction);
        match next {
            Next::Mail(batch) => return Ok(batch),
            Next::Empty => break,
            Next::Failed(error) => return Err(notice_lost_claim(context, error)),
            Next::Read(reading) => {
                let request = ReadRequest { context: context.clone(), reading };
                mailbox.client.0.reads.send(request).map_err(|_| Error::Stopped)?
            }
            Next::Wait => {}
        }
        has_waited = true;
        tokio::select! {
            biased;
            () = changed => {}
            _ = context.cancelled() => {}
            () = mailbox.client.0.reads.closed() => return Err(Error::Stopped),
        }
    }
    Ok(Vec::new())
}

fn refusal(why: &str) -> Answer {
    // The mark of a cut is not in every database's encoding.
    Answer::Refusal(clean(why).replace('…', "...").into())
}

fn metrics(context: &WorkerContext) -> Option<&MailMetrics> {
    context.claim().mailbox.client.0.kind_metrics.get(&context.claim().kind)
}

fn notice_lost_claim(context: &WorkerContext, error: Error) -> Error {
    if error == Error::ClaimLost {
        context.cancel(StopReason::ClaimLost);
    }
    error
}

/// Mail that a pass has taken, without its body.
#[derive(Clone)]
pub struct Taken {
    pub(super) context: WorkerContext,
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
    /// The length of its body.
    pub(super) bytes: usize,
    answered: Arc<AtomicBool>,
}

impl Taken {
    /// Stores an answer in a transaction of the library's own. After an error that is
    /// [retryable](Error::is_retryable) it may have been stored, and after any other it was not.
    pub async fn answer(&self, answer: Answer) -> Result<(), Error> {
        let answer = match answer {
            Answer::Refusal(why) => refusal(&why),
            reply => reply,
        };
        let (gives_up_at, mut failures) = (Instant::now() + ANSWER_PATIENCE, 0_u32);
        // The error of an earlier try that may have taken effect.
        let mut doubt = None;
        let is_repeat = self.is_answered();
        loop {
            let error = match self.send(answer.clone(), false).await {
                Ok(Answered::Stored) => return Ok(()),
                Ok(Answered::Gone) if doubt.is_some() => return Ok(()),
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
    fn send(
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
    }

    /// Whether this holder knows that it has left the mailbox.
    pub fn is_answered(&self) -> bool {
        self.answered.load(Relaxed)
    }

    pub(super) fn metrics(&self) -> Option<&MailMetrics> {
        metrics(&self.context)
    }
}
