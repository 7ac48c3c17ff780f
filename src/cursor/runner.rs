//! A cursor's pass: the copies that were sent again, and then the table's next batches.

use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pgfleet_actors::store::Answer;
use pgfleet_actors::worker::mail::try_receive;
use pgfleet_actors::{Fault, describe_chain, describe_panic};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::bad_rows::{BadRows, read_copy};
use super::deliver::delivery::{Delivery, Next, ReadAhead, SharedLook};
use super::deliver::fetched::Fetched;
use super::{Batch, Cursor};
use crate::fenced::is_outage;
use crate::worker::step::{Reader, Step, StepError, tick_again};
use crate::{BoxError, Tick, Worker};

/// After this long a pass begins no further batch, and leaves the rest to the next.
const PASS: Duration = Duration::from_secs(5);

/// The mail that the SQL function `rewind` sends.
const REWOUND: &str = "\"rewound\"";

/// The [`Worker`] behind one cursor's row, as [`worker`](super::worker) builds it.
pub struct CursorWorker<T, F> {
    handler: Arc<F>,
    cursor: Cursor,
    reader: Reader,
    /// Taken while it is used, and put back only when it is known to match the stored checkpoint.
    delivery: Option<Delivery>,
    bad_rows: BadRows,
    rows: PhantomData<fn(T)>,
}

impl<T, F, Fut> CursorWorker<T, F>
where
    T: DeserializeOwned + Send,
    F: Fn(Batch<T>) -> Fut + Send + Sync,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    pub(super) fn new(handler: Arc<F>, cursor: Cursor) -> Self {
        let (reader, bad_rows) = Default::default();
        Self { handler, cursor, reader, delivery: None, bad_rows, rows: PhantomData }
    }

    async fn take_delivery(&mut self, tick: &Tick) -> Result<Delivery, BoxError> {
        if let Some(delivery) = self.delivery.take() {
            return Ok(delivery);
        }
        // This comes first, as it asks whether the checkpoint was saved since the last crash.
        self.bad_rows.refresh(tick, self.cursor.batch_size).await?;
        Delivery::open(&mut self.reader, tick, &self.cursor).await
    }

    /// Deals with the row's next mail, and returns whether there was any.
    async fn replay(&mut self, tick: &Tick) -> Result<bool, BoxError> {
        // A cursor that cannot start must not have that put down to its mail.
        let delivery = self.take_delivery(tick).await?;
        let (context, delivery) = (&tick.claim.context, self.delivery.insert(delivery));
        let Some((mail, body)) = try_receive::<Box<RawValue>>(context).await? else {
            return Ok(false);
        };
        self.bad_rows.outdate();
        if body.get() == REWOUND {
            (self.delivery, self.bad_rows) = Default::default();
            mail.answer(Answer::Reply("null".into())).await?;
        } else if mail.is_copy {
            let (rows, table) = (vec![read_copy(&body)?], delivery.table().to_owned());
            let handle = |step| handle(&*self.handler, step, rows, &table);
            if let Err(error) = delivery.replay(tick, mail.id.0, handle).await {
                self.delivery.take_if(|_| matches!(error, StepError::Unsure(_)));
                return Err(error.into_cause());
            }
            mail.note_fenced_answer();
            tick.healthy();
            // The next of its lane may have come into the mailbox.
            context.claim().mailbox.look_again();
        } else {
            mail.answer(Answer::Refusal("a cursor takes no mail".into())).await?;
        }
        Ok(true)
    }

    /// Delivers at most one batch, and returns whether the cursor has caught up.
    async fn advance(
        &mut self,
        tick: &Tick,
        read_ahead: &mut Option<ReadAhead<T>>,
    ) -> Result<bool, BoxError> {
        self.bad_rows.refresh(tick, self.cursor.batch_size).await?;
        let mut delivery = self.take_delivery(tick).await?;
        let (is_sharded, full_size) = (self.cursor.shard.is_some(), self.cursor.batch_size);
        let (is_plain, most) =
            (self.bad_rows.are_none(is_sharded), self.bad_rows.batch_size(full_size));
        delivery.keep_json(!is_plain);
        let next =
            delivery.next(&mut self.reader, tick, most, read_ahead.take().filter(|_| is_plain));
        let (mut rows, mut progress) = match next.await? {
            Next::Deliver(rows, progress) => (rows, progress),
            Next::Reopen => return Ok(false),
            next @ (Next::Continue | Next::Rest) => {
                self.delivery = Some(delivery);
                if matches!(next, Next::Rest) {
                    self.bad_rows.caught_up(tick).await?;
                }
                return Ok(matches!(next, Next::Rest));
            }
        };
        let (caught_up, table) = (delivery.catches_up_at(&progress), delivery.table().to_owned());
        let shard_column = self.cursor.shard.as_ref().map(|shard| &*shard.by);
        let begun = self.bad_rows.begin(tick, (&table, shard_column), &mut rows, &mut progress);
        let batch = match begun.await {
            Ok(batch) => batch,
            Err(error) => {
                self.delivery = Some(delivery.put_off());
                return Err(error);
            }
        };
        let (has_rows, ahead) = (!rows.is_empty(), if is_plain { most } else { 0 });
        let handle = |step| handle(&*self.handler, step, rows, &table);
        let item = tick.claim.context.begin_item();
        let delivered = delivery.deliver(&mut self.reader, tick, ahead, progress, handle).await;
        if has_rows {
            tick.claim.context.end_item(item);
        }
        let error = match delivered {
            Ok(next_rows) => {
                (*read_ahead, self.delivery) = (next_rows, Some(delivery));
                // A backlog may keep the pass going for seconds, and the row has recovered already.
                if has_rows {
                    tick.healthy();
                }
                self.bad_rows.passed(tick, batch).await?;
                if caught_up {
                    self.bad_rows.caught_up(tick).await?;
                }
                return Ok(caught_up);
            }
            // The retry need not list the window again.
            Err(StepError::NotRecorded(error)) => {
                self.delivery = Some(delivery.put_off());
                error
            }
            Err(StepError::Unsure(error)) => error,
        };
        let own_cause =
            (Fault::of(&*error, is_outage) == Fault::Own).then(|| describe_chain(&*error));
        let goes_on = if self.delivery.is_none() && BadRows::was_rewound(tick).await {
            tick.claim.context.claim().mailbox.look_again();
            true
        } else {
            has_rows
                && tick.stop_reason().is_none()
                && self.bad_rows.failed(tick, batch, own_cause.as_deref()).await
        };
        if !goes_on {
            return Err(error);
        }
        tick.claim.context.claim().mailbox.set_rows_in_hand(None);
        Ok(false)
    }
}

/// A panic is an error like any other here, so that the search for its row goes on.
async fn handle<T: DeserializeOwned, Fut: Future<Output = Result<(), BoxError>>>(
    handler: &impl Fn(Batch<T>) -> Fut,
    step: Arc<Step>,
    rows: Vec<Fetched<T>>,
    table: &str,
) -> Result<(), BoxError> {
    // The rows may have been deleted after they were listed, or be set aside.
    if rows.is_empty() {
        return Ok(());
    }
    let rows = rows.into_iter().map(|row| row.into_row(table)).collect::<Result<_, _>>()?;
    let handled = AssertUnwindSafe(async move { handler(Batch { step, rows }).await });
    handled.catch_unwind().await.map_err(|panic| describe_panic(&*panic))?
}

impl<T, F, Fut> Worker for CursorWorker<T, F>
where
    T: DeserializeOwned + Send + 'static,
    F: Fn(Batch<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    async fn tick(&mut self, tick: Tick) -> Result<(), BoxError> {
        let began = Instant::now();
        let (mut round, mut read_ahead) = (None, None);
        let mut may_rest = self.delivery.is_some();
        self.bad_rows.begin_pass();
        tick.claim.context.time_only_items();
        loop {
            if self.replay(&tick).await? {
                (may_rest, read_ahead) = (false, None);
            } else {
                if let Some(delivery) =
                    self.delivery.as_mut().filter(|_| std::mem::take(&mut may_rest))
                {
                    match delivery.shared_look(&tick).await {
                        SharedLook::NoNews => return Ok(()),
                        SharedLook::MayHaveNews(current) => round = current,
                    }
                }
                if self.advance(&tick, &mut read_ahead).await? {
                    break;
                }
            }
            // A cursor that opens its table anew may get another poll, with other rounds.
            round.take_if(|_| self.delivery.is_none());
            if let Some(reason) = tick.stop_reason() {
                return Err(reason.into());
            }
            if began.elapsed() >= PASS {
                tick_again(&mut self.reader, &tick).await?;
                round = None;
                break;
            }
        }
        if let Some(delivery) = &mut self.delivery {
            delivery.note_caught_up(round);
        }
        self.reader.reset();
        Ok(())
    }
}

impl<T, F> std::fmt::Debug for CursorWorker<T, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CursorWorker").field("cursor", &self.cursor).finish_non_exhaustive()
    }
}
