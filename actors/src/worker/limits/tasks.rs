//! The two tasks that keep the time and make the calls.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::{LimitClient, LimitSetup};
use crate::config::retry::pick;
use crate::store::{Borrowing, LimitStore};

/// The most budgets in one call. Its first turns must not be over before its last are lent.
const BATCH: usize = 100;

/// After this long with no call, the store may have to connect first.
const COLD_AFTER: Duration = Duration::from_secs(30);

pub(super) async fn keep_time(client: LimitClient) {
    let on_earlier_alarm = client.budgets().on_earlier_alarm.clone();
    loop {
        let next = client.budgets().next_alarm();
        match next {
            Some(at) => drop(timeout_at(at, on_earlier_alarm.notified()).await),
            None => on_earlier_alarm.notified().await,
        }
        client.budgets().ring();
    }
}

/// Tells the callers when the task is dropped, as it is with the actors.
pub(super) struct CloseOnDrop(pub(super) LimitClient);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.budgets().close();
    }
}

pub(super) async fn borrow(client: CloseOnDrop, store: Rc<dyn LimitStore>, setup: LimitSetup) {
    let client = &client.0;
    let on_call_wanted = client.budgets().on_call_wanted.clone();
    // After a refusal, so many budgets go alone, since it may have been about only one of them.
    let (mut failures, mut alone) = (0_u32, 0_usize);
    let mut called_at: Option<Instant> = None;
    for number in 1.. {
        while !client.budgets().wants_call() {
            alone = 0;
            on_call_wanted.notified().await;
        }
        if called_at.is_none_or(|at| at.elapsed() > COLD_AFTER) {
            warm_up(client, &*store).await;
        }
        called_at = Some(Instant::now());
        let begun = client.budgets().begin_call(if alone > 0 { 1 } else { BATCH });
        alone = alone.saturating_sub(1);
        let (requests, sent): (Vec<_>, Vec<_>) = begun.into_iter().unzip();
        let lease = client.budgets().lease().map(|lease| lease.id);
        let (call, began) =
            (Borrowing { borrower: setup.borrower, number, lease, requests }, Instant::now());
        let outcome = store.borrow(&call).await;
        let ended = call.requests.iter().map(|(name, _)| name).zip(sent);
        match outcome {
            Ok(answers) => {
                failures = 0;
                let mut budgets = client.budgets();
                budgets.note_round_trip(began.elapsed());
                ended
                    .zip(answers)
                    .for_each(|((name, sent), lent)| budgets.take_answer(name, sent, lent));
            }
            Err(error) => {
                let is_final = !error.is_retryable() && call.requests.len() == 1;
                ended.for_each(|(name, sent)| {
                    client.budgets().take_error(name, sent, &error, is_final)
                });
                if error.is_retryable() {
                    tracing::debug!(%error, "cannot borrow permits; their callers wait");
                    client.budgets().begin_outage(error);
                    failures = failures.saturating_add(1);
                    sleep(pick(&setup.retry.window(failures, 0.0), 0.0)).await;
                } else if !is_final {
                    alone = BATCH;
                }
            }
        }
    }
}

/// Connects and times a round trip, with two calls that borrow nothing. Otherwise the first turn could be over before it arrives.
async fn warm_up(client: &LimitClient, store: &dyn LimitStore) {
    let nothing = Borrowing { borrower: 0, number: 0, lease: None, requests: Vec::new() };
    for _ in 0..2 {
        let began = Instant::now();
        if store.borrow(&nothing).await.is_err() {
            return;
        }
        (0..2).for_each(|_| client.budgets().note_round_trip(began.elapsed()));
    }
}
