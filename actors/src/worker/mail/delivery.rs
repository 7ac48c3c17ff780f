//! The two tasks that read pages for the mailboxes, and store the passes' answers.

use std::rc::Rc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Taken;
use super::batch::{BATCH, outcome_of_each, short_answer, take_batch};
use super::mailbox::Reading;
use crate::Error;
use crate::observe::row_log::{RowLog, Topic, log_row};
use crate::store::{Answer, Answered, Answering, MailStore, Page};
use crate::worker::WorkerContext;

pub(super) struct AnswerRequest {
    pub(super) mail: Taken,
    pub(super) answer: Answer,
    /// The pass never saw the mail, and so will not try again if this fails.
    pub(super) is_unreadable: bool,
    pub(super) outcome: oneshot::Sender<Result<Answered, Error>>,
}

pub(super) async fn read_pages(
    store: Rc<dyn MailStore>,
    mut requests: mpsc::UnboundedReceiver<WorkerContext>,
) {
    let mut waiting = Vec::new();
    while !waiting.is_empty() || requests.recv_many(&mut waiting, BATCH).await > 0 {
        let now = Instant::now();
        let begin = |context: &WorkerContext| {
            context.claim().mailbox.state().begin_read(context.claim().token, now)
        };
        let readings: Vec<_> = waiting.iter().map(begin).collect();
        let reads: Vec<_> = readings.iter().map(|reading| reading.read.clone()).collect();
        let pages = store.read_mail(&reads).await;
        let outcomes = match pages
            .and_then(|all| if all.is_empty() { Err(short_answer()) } else { Ok(all) })
        {
            Ok(pages) => pages.into_iter().map(|page| page.ok_or(Error::ClaimLost)).collect(),
            Err(error) => vec![Err(error); reads.len()],
        };
        // Those that the store left out stay in `waiting`, and are read next.
        let served = waiting.drain(..outcomes.len().min(reads.len()));
        for ((context, reading), outcome) in served.zip(readings).zip(outcomes) {
            finish_read(&context, reading, outcome);
        }
    }
}

fn finish_read(context: &WorkerContext, reading: Reading, outcome: Result<Page, Error>) {
    let mailbox = &context.claim().mailbox;
    mailbox.state().finish_read(reading, outcome, &mailbox.client.0.retry);
    mailbox.changed().notify_waiters();
}

pub(super) async fn store_answers(
    store: Rc<dyn MailStore>,
    mut requests: mpsc::UnboundedReceiver<AnswerRequest>,
    row_log: Rc<RowLog>,
) {
    let (mut waiting, recorder) = (Vec::new(), Recorder { row_log });
    while !waiting.is_empty() || requests.recv_many(&mut waiting, BATCH).await > 0 {
        let batch = take_batch(&mut waiting, |request| request.answer.bytes());
        let answering = |AnswerRequest { mail, answer, .. }: &AnswerRequest| Answering {
            token: mail.context.claim().token,
            mail: mail.id,
            answer: answer.clone(),
        };
        let answers: Vec<_> = batch.iter().map(answering).collect();
        let outcomes = outcome_of_each(&answers, async |some| store.answer_mail(some).await).await;
        for (request, outcome) in batch.into_iter().zip(outcomes) {
            recorder.record(&request, &outcome);
            let _ = request.outcome.send(outcome);
        }
    }
}

/// Notes each answer's outcome, as the pass may no longer be waiting for it.
struct Recorder {
    row_log: Rc<RowLog>,
}

impl Recorder {
    fn record(&self, request: &AnswerRequest, outcome: &Result<Answered, Error>) {
        let AnswerRequest { mail, answer, is_unreadable, .. } = request;
        let held = mail.context.claim();
        match outcome {
            Ok(Answered::Stored | Answered::Gone) => held.mailbox.state().answered(mail.id),
            Err(error) if *is_unreadable && error.is_retryable() => {
                held.mailbox.state().put_back(mail.id, error.clone(), &held.mailbox.client.0.retry);
                held.mailbox.changed().notify_waiters();
            }
            _ => {}
        }
        let (Ok(Answered::Stored), Some(metrics)) = (outcome, mail.metrics()) else { return };
        let Answer::Refusal(_) = answer else { return metrics.answered.increment(1) };
        metrics.refused.increment(1);
        if !mail.is_ask {
            // The reason may quote the body, so only the view `mail` has it.
            let (kind, key, id) = (&*held.kind, &*held.key, mail.id.0);
            log_row!(warn, self, Topic::MailSetAside, kind, key, id);
        }
    }
}
