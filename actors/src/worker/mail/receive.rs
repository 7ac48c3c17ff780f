//! How a pass takes mail from its mailbox.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use serde::de::DeserializeOwned;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::delivery::ReadRequest;
use super::mailbox::{Next, Watching};
use super::taken::{Taken, kind_of, metrics, notice_lost_claim, storable_reason};
use super::watch::{KILLS_HOLDERS, Watch};
use crate::model::StopReason;
use crate::store::{Answer, Incoming};
use crate::worker::WorkerContext;
use crate::{Error, json};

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

/// Takes up to `most` of the next mail, unless the pass has been told to stop. Dropping the future
/// loses none.
///
/// An ask that is not a `T` is refused, and passed over. Other such mail is an error, as is mail that
/// kills its holders.
pub async fn try_receive_many<T: DeserializeOwned>(
    context: &WorkerContext,
    most: usize,
) -> Result<Vec<(Taken, T)>, Error> {
    let mailbox = &context.claim().mailbox;
    context.note_look_for_mail();
    if most == 0 || mailbox.is_unused() {
        return Ok(Vec::new());
    }
    if let Some(error) = mailbox.blocking_error() {
        drop_blocked_pass(context);
        yield_now().await;
        return Err(error);
    }
    loop {
        let (mut readable, mut ages, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        let mut batch = take(context, most).await?.into_iter();
        let mut has_given_back = false;
        for (incoming, answered) in &mut batch {
            let (age, body) = (incoming.age, read_body(&incoming));
            let (tries, mail) = (incoming.tries, Taken::new(context, incoming, answered));
            match body {
                Ok(body) => {
                    ages.push(age);
                    readable.push((mail, body));
                }
                Err(why) if mail.is_ask && !tries.kill_holders() => {
                    refusals.push(mail.send(Answer::Refusal(storable_reason(&why)), true));
                }
                Err(why) => {
                    let mut state = mailbox.state();
                    if state.suspects.has(mail.id) {
                        state.suspects.blocking = Some((mail.id, Error::BadMail(why.clone())));
                        if kind_of(context).is_some_and(|kind| kind.is_long_running) {
                            tokio::spawn(drop_blocked_pass_soon(context.clone()));
                        }
                        return Err(Error::BadMail(why));
                    }
                    // The mail before it is handled first.
                    state.suspects.add(mail.id.into());
                    state.give_back(mail.id);
                    has_given_back = true;
                    break;
                }
            }
        }
        batch.for_each(|(mail, _)| mailbox.state().give_back(mail.id));
        if refusals.is_empty() && !(has_given_back && readable.is_empty()) {
            metrics(context).inspect(|all| ages.into_iter().for_each(|age| all.wait.record(age)));
            return Ok(readable);
        }
        // This future may be dropped while it waits. So it keeps no mail, and the task that stores
        // the refusals deals with a failure.
        readable.into_iter().for_each(|(mail, _)| mailbox.state().give_back(mail.id));
        join_all(refusals).await;
    }
}

/// A pass that goes on after that error may never end. Its row would then neither fail nor get any more mail.
fn drop_blocked_pass(context: &WorkerContext) {
    if context.claim().mailbox.blocking_error().is_some() && context.stop_reason().is_none() {
        context.cancel(StopReason::TimedOut);
        context.abort();
    }
}

async fn drop_blocked_pass_soon(context: WorkerContext) {
    sleep(Duration::from_secs(5)).await;
    drop_blocked_pass(&context);
}

fn read_body<T: DeserializeOwned>(mail: &Incoming) -> Result<T, String> {
    if mail.tries.kill_holders() {
        return Err(KILLS_HOLDERS.into());
    }
    json::from_bytes(&mail.body)
        .map_err(|error| format!("the worker cannot read the body: {error}"))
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
            Next::Watch(watching) => drop(tokio::spawn(record_try(context.clone(), watching))),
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

/// It is a task of its own, so that it goes on if the future that waits for it is dropped.
async fn record_try(context: WorkerContext, watching: Watching) {
    let outcome = Watch::begin(&context, watching.ids.clone(), watching.is_alone).await;
    let mailbox = &context.claim().mailbox;
    mailbox.state().finish_watch(&watching, outcome, &mailbox.client.0.retry);
    mailbox.changed().notify_waiters();
}
