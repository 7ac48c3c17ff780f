//! Finds the row that a cursor's handler fails on, and sets it aside.
//!
//! A batch that fails makes [suspects](suspects) of its rows, and smaller batches narrow them down to one.
//! That row's tries are counted as those at mail are. To set it aside, the cursor stores a copy as mail in
//! the transaction that moves past it, so all that an operator can do with mail serves rows too.

mod stored;
mod suspects;

use std::time::Duration;

use pgfleet_actors::model::MAILBOX_LIMIT;
use pgfleet_actors::store::{MOST_SET_ASIDE, MailId};
use pgfleet_actors::worker::mail::{KILLS_HOLDERS, RowsInHand, Watch, storable_reason};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

pub(super) use self::stored::read_copy;
use self::stored::{NewCopy, Stored};
use self::suspects::Suspects;
use super::deliver::delivery::Progress;
use super::deliver::fetched::Fetched;
use crate::{BoxError, Tick};

/// After a crash, so many batches are recorded before they begin. A late commit may have pushed the bad row out of the first.
const WATCHED_BATCHES: usize = 2;

#[derive(Default)]
pub(super) struct BadRows {
    /// As it was last read, with what this worker has stored since. It is `None` until the first read.
    stored: Option<Stored>,
    is_current: bool,
    suspects: Option<Suspects>,
    /// How many more ids are recorded before their try.
    watched_ids: usize,
    has_had_batch_in_pass: bool,
}

/// A batch that has begun.
pub(super) struct Begun {
    first_id: i64,
    last_id: i64,
    ids: usize,
    /// How many rows it copies, and whether that is for a fault of their own.
    copies: usize,
    gives_up: bool,
    _watch: Option<Watch>,
}

impl BadRows {
    /// An operator may have changed what is stored.
    pub(super) fn begin_pass(&mut self) {
        self.has_had_batch_in_pass = false;
        self.is_current &= self
            .stored
            .as_ref()
            .is_some_and(|stored| stored.suspects.is_none() && stored.copies == 0);
    }

    pub(super) fn outdate(&mut self) {
        self.is_current = false;
    }

    /// Reads what is stored, if that may have changed.
    pub(super) async fn refresh(&mut self, tick: &Tick, full_size: usize) -> Result<(), BoxError> {
        if self.is_current {
            return Ok(());
        }
        let stored = stored::read(tick).await?;
        let is_about_same_row = |own: &Suspects| {
            stored.suspects.as_ref().is_some_and(|its| its.first_id == own.first_id)
        };
        if self.stored.is_none() {
            self.watched_ids = if stored.follows_crash { WATCHED_BATCHES * full_size } else { 0 };
        }
        if self.stored.is_none() || self.suspects.as_ref().is_some_and(is_about_same_row) {
            let own_reason = self.suspects.take().and_then(|own| own.give_up);
            self.suspects = (stored.suspects.clone()).map(|stored| Suspects {
                give_up: stored.give_up.clone().or(own_reason),
                ..stored
            });
        }
        (self.stored, self.is_current) = (Some(stored), true);
        if let Some(rows) = tick.claim.context.claim().mailbox.take_timed_out_rows() {
            self.narrow(tick, rows.first_id, rows.count, Some("the pass timed out")).await;
        }
        Ok(())
    }

    pub(super) async fn was_rewound(tick: &Tick) -> bool {
        stored::read(tick).await.is_ok_and(|stored| stored.was_rewound)
    }

    /// Whether the next batch is an ordinary one.
    pub(super) fn are_none(&self, is_sharded: bool) -> bool {
        let has_lanes = self.stored.as_ref().is_some_and(|stored| !stored.lanes.is_empty());
        self.suspects.is_none() && self.watched_ids == 0 && !(is_sharded && has_lanes)
    }

    pub(super) fn batch_size(&self, full_size: usize) -> usize {
        self.suspects.as_ref().map_or(full_size, Suspects::batch_size).min(full_size)
    }

    /// Takes the rows that are to be set aside out of `rows`, and has `progress` set them aside.
    pub(super) async fn begin<T: DeserializeOwned>(
        &mut self,
        tick: &Tick,
        (table, shard_column): (&str, Option<&str>),
        rows: &mut Vec<Fetched<T>>,
        progress: &mut Progress,
    ) -> Result<Begun, BoxError> {
        let (last_id, ids, context) = (progress.last_id, progress.ids, &tick.claim.context);
        let first_id = rows.first().map_or(last_id, |row| row.id);
        let mut batch = Begun { first_id, last_id, ids, copies: 0, gives_up: false, _watch: None };
        let suspects = self.suspects.as_ref().map(|suspects| suspects.starting_at(first_id));
        let suspects = suspects.unwrap_or(Suspects { first_id, count: ids, ..Suspects::default() });
        let kills = suspects.kill_holders();
        let reason = suspects.give_up.clone().or_else(|| {
            (kills && self.tries_allowed(tick).is_some()).then(|| KILLS_HOLDERS.to_owned())
        });
        let reason = reason.map(|why| format!("row {first_id} of {table}: {why}"));
        let copies = self.take_copies(rows, shard_column, reason.as_deref(), &suspects)?;
        if !copies.is_empty() {
            (batch.copies, batch.gives_up) = (copies.len(), reason.is_some());
            progress.staged = Some(stored::stage(tick, copies).await?);
        }
        if rows.is_empty() {
            return Ok(batch);
        }
        let is_watched = self.watched_ids > 0 || suspects.crashes > 0;
        if is_watched {
            self.store(tick, Some(suspects.clone())).await?;
        }
        let mut in_hand = RowsInHand {
            table: table.into(),
            first_id,
            count: ids,
            earlier_tries: suspects.failures + suspects.crashes,
            have_had_all_time: false,
            are_tried: !kills,
        };
        let (mailbox, began) = (&context.claim().mailbox, Instant::now());
        if is_watched && !kills {
            // A pass that times out while it waits for its turn is then tried again soon.
            mailbox.set_rows_in_hand(Some(in_hand.clone()));
            batch._watch =
                Some(Watch::begin(context, vec![MailId(first_id)], suspects.crashes > 0).await?);
        }
        let is_first = !std::mem::replace(&mut self.has_had_batch_in_pass, true);
        in_hand.have_had_all_time = is_first && began.elapsed() < Duration::from_secs(1);
        mailbox.set_rows_in_hand(Some(in_hand));
        if kills { Err(KILLS_HOLDERS.into()) } else { Ok(batch) }
    }

    /// With a `reason` it takes all the rows, and otherwise those whose lanes have copies already.
    fn take_copies<T: DeserializeOwned>(
        &mut self,
        rows: &mut Vec<Fetched<T>>,
        shard_column: Option<&str>,
        reason: Option<&str>,
        suspects: &Suspects,
    ) -> Result<Vec<NewCopy>, BoxError> {
        let (stored, mut copies) = (self.stored.get_or_insert_default(), Vec::new());
        if reason.is_none() && (shard_column.is_none() || stored.lanes.is_empty()) {
            return Ok(copies);
        }
        let (failures, crashes) = reason.map_or((0, 0), |_| (suspects.failures, suspects.crashes));
        for row in std::mem::take(rows) {
            let (id, json) = (row.id, row.json()?);
            let lane = stored::lane(id, json, shard_column)?;
            if reason.is_some() || stored.lanes.contains(&lane) {
                let (json, reason) = (json.to_owned(), reason.map(str::to_owned));
                copies.push(NewCopy { id, json, lane, reason, failures, crashes });
            } else {
                rows.push(row);
            }
        }
        if reason.is_none() && !copies.is_empty() && stored.copies + copies.len() > MAILBOX_LIMIT {
            return Err(format!(
                "over {MAILBOX_LIMIT} rows would wait behind those that are set aside, so the shard waits; \
                 send those again with `pgfleet mail resend`, or drop them"
            )
            .into());
        }
        Ok(copies)
    }

    /// For a batch that has committed.
    pub(super) async fn passed(&mut self, tick: &Tick, batch: Begun) -> Result<(), BoxError> {
        tick.claim.context.claim().mailbox.set_rows_in_hand(None);
        self.watched_ids = self.watched_ids.saturating_sub(batch.ids);
        self.suspects = self.suspects.take().and_then(|all| all.after(batch.last_id, batch.ids));
        self.stored.get_or_insert_default().copies += batch.copies;
        if batch.gives_up {
            let (kind, key, id) = (tick.kind(), tick.key(), batch.first_id);
            tracing::warn!(kind, key, id, "a cursor's row was set aside; see `pgfleet mail list`");
            self.outdate();
        }
        drop(batch);
        self.forget_stored_suspects(tick).await
    }

    pub(super) async fn caught_up(&mut self, tick: &Tick) -> Result<(), BoxError> {
        (self.suspects, self.watched_ids) = (None, 0);
        self.forget_stored_suspects(tick).await
    }

    async fn forget_stored_suspects(&mut self, tick: &Tick) -> Result<(), BoxError> {
        let are_stored = self.stored.as_ref().is_some_and(|stored| stored.suspects.is_some());
        if are_stored && self.suspects.is_none() { self.store(tick, None).await } else { Ok(()) }
    }

    /// For a batch that has failed, with the cause if that may be its own fault. Returns whether the pass goes on,
    /// with a smaller batch or to set the row aside. A batch's first failure ends it, as many do not come again.
    pub(super) async fn failed(
        &mut self,
        tick: &Tick,
        batch: Begun,
        own_cause: Option<&str>,
    ) -> bool {
        let (was_searching, Begun { first_id, ids, .. }) = (self.suspects.is_some(), batch);
        let is_stored = self.narrow(tick, first_id, ids, own_cause).await;
        let gives_up = self.suspects.as_ref().is_some_and(|suspects| suspects.give_up.is_some());
        is_stored && own_cause.is_some() && (gives_up || was_searching && ids > 1)
    }

    /// Makes these rows the suspects. Even an error that counts as no try does so, since a row that
    /// always meets a statement's time-out must be named too.
    ///
    /// Returns whether it did. If the database takes no note of it, the failure is likely an outage's.
    async fn narrow(
        &mut self,
        tick: &Tick,
        first_id: i64,
        count: usize,
        own_cause: Option<&str>,
    ) -> bool {
        let earlier =
            self.suspects.as_ref().map(|all| all.starting_at(first_id)).unwrap_or_default();
        let cause = own_cause.filter(|_| count == 1);
        let failures = earlier.failures + u32::from(cause.is_some());
        let gives_up = self.tries_allowed(tick).is_some_and(|allowed| failures >= allowed);
        let give_up = cause.filter(|_| gives_up).map(|cause| storable_reason(cause).to_string());
        let suspects = Suspects { first_id, count, failures, give_up, ..earlier };
        let is_stored = self.store(tick, Some(suspects.clone())).await.is_ok();
        if is_stored {
            self.suspects = Some(suspects);
        }
        is_stored
    }

    /// After how many tries a row is set aside, unless the kind or the bound forbids that.
    fn tries_allowed(&self, tick: &Tick) -> Option<u32> {
        let has_room = self.stored.as_ref().is_some_and(|stored| stored.given_up < MOST_SET_ASIDE);
        let client = tick.claim.context.claim().mailbox.client();
        client.set_aside_after(tick.kind()).filter(|_| has_room)
    }

    async fn store(&mut self, tick: &Tick, suspects: Option<Suspects>) -> Result<(), BoxError> {
        stored::note_suspects(tick, suspects.as_ref()).await?;
        self.stored.get_or_insert_default().suspects = suspects;
        Ok(())
    }
}
