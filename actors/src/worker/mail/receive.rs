//! What a pass does with its mailbox: taking mail, and answering it.

use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::delivery::AnswerRequest;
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
                tokio::select! {
                    biased;
                    reason = context.cancelled() => return Err(Error::Cancelled(reason)),
                    () = changed => {}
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

/// Takes the next mail, if there is any and the pass has not been told to stop. Mail that is not a
/// `T` is refused, and passed over. Dropping the future loses no other.
pub async fn try_receive<T: DeserializeOwned>(
    context: &WorkerContext,
) -> Result<Option<(Taken, T)>, Error> {
    while let Some(Incoming { id, body, time_left, .. }) = take(context).await? {
        let mail = Taken { context: context.clone(), id, is_ask: time_left.is_some() };
        let why = match json::from_bytes(&body) {
            Ok(body) => return Ok(Some((mail, body))),
            Err(error) => format!("the worker cannot read the body: {error}"),
        };
        // The task that stores this deals with a failure, as this future may be dropped.
        let _ = mail.send(refusal(&why), true).await;
    }
    Ok(None)
}

async fn take(context: &WorkerContext) -> Result<Option<Incoming>, Error> {
    let (held, mut has_waited) = (context.claim(), false);
    let mailbox = &held.mailbox;
    if mailbox.is_unused() {
        return Ok(None);
    }
    while context.stop_reason().is_none() && !held.is_given_up() {
        let changed = mailbox.changed().notified();
        let next = mailbox.state().next(has_waited, Instant::now());
        match next {
            Next::Mail(mail, waited) => {
                metrics(context).inspect(|metrics| metrics.wait.record(waited));
                return Ok(Some(mail));
            }
            Next::Empty => break,
            Next::Failed(error) => return Err(notice_lost_claim(context, error)),
            Next::Read => {
                mailbox.client.0.reads.send(context.clone()).map_err(|_| Error::Stopped)?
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
    Ok(None)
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
    /// Its id.
    pub id: MailId,
    /// Whether its sender waits for an answer.
    pub is_ask: bool,
}

impl Taken {
    /// Stores an answer in a transaction of the library's own.
    pub async fn answer(&self, answer: Answer) -> Result<(), Error> {
        let answer = match answer {
            Answer::Refusal(why) => refusal(&why),
            reply => reply,
        };
        let (gives_up_at, mut failures) = (Instant::now() + ANSWER_PATIENCE, 0_u32);
        let mut may_be_stored = false;
        loop {
            let error = match self.send(answer.clone(), false).await {
                Ok(Answered::Stored) => return Ok(()),
                Ok(Answered::Gone) if may_be_stored => return Ok(()),
                Ok(Answered::Gone) => return Err(Error::AlreadyAnswered),
                Ok(Answered::ClaimLost) => {
                    return Err(notice_lost_claim(&self.context, Error::ClaimLost));
                }
                Ok(Answered::Locked) => Error::AlreadyAnswered,
                Err(error) if error.is_retryable() => {
                    may_be_stored = true;
                    error
                }
                Err(error) => return Err(error),
            };
            failures += 1;
            let wait = self.context.claim().mailbox.client.0.retry.delay(failures);
            if Instant::now() + wait > gives_up_at {
                return Err(error);
            }
            sleep(wait).await;
        }
    }

    async fn send(&self, answer: Answer, is_unreadable: bool) -> Result<Answered, Error> {
        let (outcome, stored) = oneshot::channel();
        let request = AnswerRequest { mail: self.clone(), answer, is_unreadable, outcome };
        let _ = self.context.claim().mailbox.client.0.answers.send(request);
        stored.await.unwrap_or(Err(Error::Stopped))
    }

    /// Notes that a fenced transaction which answered it has committed.
    pub fn note_fenced_answer(&self) {
        self.context.claim().mailbox.state().answered_in_transaction(self.id);
        self.metrics().inspect(|metrics| metrics.answered.increment(1));
    }

    pub(super) fn metrics(&self) -> Option<&MailMetrics> {
        metrics(&self.context)
    }
}
