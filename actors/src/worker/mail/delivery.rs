//! The tasks that read pages for the mailboxes, and store the passes' answers and tries.
//!
//! Their queues need no limit: a claim has one read under way at a time, and a pass waits for each of its
//! answers. Notes of tries are dropped when the database fails a call.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Taken;
use super::batch::{BATCH, outcome_of_each, short_answer};
use super::mailbox::Reading;
use super::turns::Turns;
use crate::Error;
use crate::model::Token;
use crate::observe::row_log::{RowLog, Topic, log_row};
use crate::store::{Answer, Answered, Answering, MailId, MailStore, TryNote};
use crate::worker::{HeldClaim, WorkerContext};

/// When the database fails a call, the requests that have been queued for this long fail with it.
/// Otherwise each batch would have to wait out the deadlines of all those before it.
const LONGEST_WAIT_IN_OUTAGE: Duration = Duration::from_secs(5);

pub(super) struct ReadRequest {
    pub(super) context: WorkerContext,
    pub(super) reading: Reading,
}

pub(super) struct AnswerRequest {
    pub(super) mail: Taken,
    pub(super) answer: Answer,
    /// The pass never saw the mail, and so will not try again if this fails.
    pub(super) is_unreadable: bool,
    pub(super) outcome: oneshot::Sender<Result<Answered, Error>>,
}

pub(super) struct NoteRequest {
    pub(super) token: Token,
    pub(super) note: TryNote,
    /// For a note that may set mail aside: its row, and the id by which users know it.
    pub(super) subject: Option<(WorkerContext, MailId)>,
    pub(super) outcome: oneshot::Sender<Result<bool, Error>>,
}

struct RequestQueue<T> {
    requests: mpsc::UnboundedReceiver<T>,
    turns: Turns<Arc<str>, T>,
    claim_of: fn(&T) -> &HeldClaim,
}

impl<T> RequestQueue<T> {
    fn push(&mut self, request: T) {
        self.turns.push((self.claim_of)(&request).kind.clone(), 1, request);
    }

    /// Waits until a request is queued. Returns false once no more can come.
    async fn wait(&mut self) -> bool {
        if self.turns.is_empty() {
            let Some(request) = self.requests.recv().await else { return false };
            self.push(request);
        }
        while let Ok(request) = self.requests.try_recv() {
            self.push(request);
        }
        true
    }

    /// Takes out the first requests, each with its outcome, and those that an outage fails with them.
    fn settle<O>(&mut self, outcomes: Vec<Result<O, Error>>) -> Vec<(T, Result<O, Error>)> {
        let outage = outcomes.last().and_then(|last| last.as_ref().err());
        let outage = outage.filter(|error| error.is_retryable()).cloned();
        let with_request = |outcome| Some((self.turns.pop()?, outcome));
        let mut settled: Vec<_> = outcomes.into_iter().map_while(with_request).collect();
        if let Some(error) = outage {
            let overdue = self.turns.take_older_than(LONGEST_WAIT_IN_OUTAGE);
            settled.extend(overdue.into_iter().map(|request| (request, Err(error.clone()))));
        }
        settled
    }
}

pub(super) async fn read_pages(
    store: Rc<dyn MailStore>,
    requests: mpsc::UnboundedReceiver<ReadRequest>,
) {
    let mut queue =
        RequestQueue { requests, turns: Turns::new(), claim_of: |one| one.context.claim() };
    while queue.wait().await {
        // The store leaves out the reads that do not fit, and they stay in the queue.
        let batch = queue.turns.batch(|request| size_of_val(&*request.reading.read.taken));
        let reads: Vec<_> = batch.iter().map(|request| request.reading.read.clone()).collect();
        let sent_at = Instant::now();
        let outcomes = match store.read_mail(&reads).await {
            Ok(pages) if pages.is_empty() => vec![Err(short_answer()); reads.len()],
            Ok(pages) => pages.into_iter().map(|page| page.ok_or(Error::ClaimLost)).collect(),
            Err(error) => vec![Err(error); reads.len()],
        };
        for (ReadRequest { context, reading }, outcome) in queue.settle(outcomes) {
            let mailbox = &context.claim().mailbox;
            mailbox.state().finish_read(reading, sent_at, outcome, &mailbox.client.0.retry);
            mailbox.changed().notify_waiters();
        }
    }
}

pub(super) async fn store_answers(
    store: Rc<dyn MailStore>,
    requests: mpsc::UnboundedReceiver<AnswerRequest>,
    row_log: Rc<RowLog>,
) {
    let mut queue =
        RequestQueue { requests, turns: Turns::new(), claim_of: |one| one.mail.context.claim() };
    let recorder = Recorder { row_log };
    while queue.wait().await {
        // Deleting a large body takes time too.
        let batch = queue.turns.batch(|request| request.mail.bytes + request.answer.bytes());
        let answering = |AnswerRequest { mail, answer, .. }: &AnswerRequest| Answering {
            token: mail.context.claim().token,
            mail: mail.id,
            answer: answer.clone(),
        };
        let answers: Vec<_> = batch.into_iter().map(answering).collect();
        let outcomes = outcome_of_each(&answers, async |some| store.answer_mail(some).await).await;
        for (request, outcome) in queue.settle(outcomes) {
            recorder.record(&request, &outcome);
            let _ = request.outcome.send(outcome);
        }
    }
}

pub(super) async fn store_notes(
    store: Rc<dyn MailStore>,
    mut requests: mpsc::UnboundedReceiver<NoteRequest>,
    row_log: Rc<RowLog>,
) {
    let (recorder, mut batch) = (Recorder { row_log }, Vec::new());
    while requests.recv_many(&mut batch, BATCH).await > 0 {
        let notes: Vec<_> = batch.iter().map(|one| (one.token, one.note.clone())).collect();
        let outcomes = outcome_of_each(&notes, async |some| store.note_tries(some).await).await;
        let error = outcomes.last().and_then(|last| last.as_ref().err());
        let outage = error.filter(|error| error.is_retryable()).cloned();
        for (request, outcome) in batch.drain(..).zip(outcomes) {
            if let (Ok(true), Some((context, id))) = (&outcome, &request.subject) {
                recorder.record_refusal(context.claim(), Some(*id));
            }
            let _ = request.outcome.send(outcome);
        }
        // The passes that failed meanwhile have probably failed because of it.
        while let Some(error) = &outage
            && let Ok(request) = requests.try_recv()
        {
            let _ = request.outcome.send(Err(error.clone()));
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
            Ok(Answered::Stored | Answered::Gone) => mail.note_gone(),
            Err(error) if *is_unreadable && error.is_retryable() => {
                held.mailbox.state().put_back(mail.id, error.clone(), &held.mailbox.client.0.retry);
                held.mailbox.changed().notify_waiters();
            }
            _ => {}
        }
        let (Ok(Answered::Stored), Some(metrics)) = (outcome, mail.metrics()) else { return };
        let Answer::Refusal(_) = answer else { return metrics.answered.increment(1) };
        self.record_refusal(held, (!mail.is_ask).then_some(mail.sent_as));
    }

    fn record_refusal(&self, held: &HeldClaim, set_aside: Option<MailId>) {
        let kind = held.mailbox.client.0.kinds.get(&held.kind);
        kind.inspect(|kind| kind.metrics.refused.increment(1));
        if let Some(MailId(id)) = set_aside {
            // The reason may quote the body, so only the view `mail` has it.
            let (kind, key) = (&*held.kind, &*held.key);
            log_row!(warn, self, Topic::MailSetAside, kind, key, id);
        }
    }
}
