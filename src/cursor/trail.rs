//! Where a running cursor is, and how it moves on.
//!
//! It takes a snapshot, delivers in id order the rows that this one sees and the previous one did
//! not, and takes the next. A late commit is simply in a later window, and nothing is waited for.
//!
//! A restore leaves the table with another cluster's transaction ids, which new rows may repeat.
//! So the cursor first finishes the old rows, which the old position still sorts: those up to the
//! highest id that was delivered, or that has a transaction id from the future. It then follows the
//! rows above that ceiling as if from the beginning, along with any new rows below it.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::backlog::{Backlog, Path};
use super::catalog::Catalog;
use super::database::Database;
use super::doubt::Doubt;
use super::lookout::{Round, Watch};
use super::position::{Position, Window};
use super::resume::{Resumed, resume};
use super::snapshot::Snapshot;
use super::source::{Bounds, Source};
use super::{Cursor, Start, copies, needs, siblings};
use crate::step::{Checkpoint, Reader, Step, StepError, TableEpoch};
use crate::{BoxError, Tick};

/// How often a shard that has no rows to deliver stores how far the table has grown.
const IDLE_SAVE: Duration = Duration::from_secs(60);

pub(super) struct Trail {
    source: Source,
    identity: String,
    epoch: String,
    checkpoint: Checkpoint,
    /// The stored position, moved past any windows that were empty: an idle cursor seldom writes.
    position: Position,
    /// After a restore, the id up to which rows are the old cluster's.
    ceiling: Option<i64>,
    backlog: Option<Backlog>,
    /// The backlog was listed in an earlier pass, so rows may have been committed and woken since.
    stale: bool,
    /// When a shard next looks whether the table has grown, if it finds no row of its own.
    idle_save_at: Instant,
    /// Whether it has found no row since then, and so may have something to store.
    may_have_grown: bool,
    watch: Option<Watch>,
}

/// What the look that the table's cursors share says to a tick.
pub(super) enum SharedLook {
    /// The cursor has nothing to do.
    NoNews,
    /// The cursor must list its rows. If it catches up, that holds for this round.
    MayHaveNews(Option<Round>),
}

/// What a cursor should do next.
pub(super) enum Next<T> {
    /// Deliver these rows, and then commit up to this id.
    Deliver(Vec<T>, i64),
    /// Ask again.
    Continue,
    /// Nothing is waiting.
    Rest,
    /// The epoch or the table has changed, so check the table again and start from the stored checkpoint.
    Reopen,
}

impl Trail {
    /// Checks the table, and starts from the stored checkpoint.
    pub(super) async fn open(
        reader: &mut Reader,
        tick: &Tick,
        cursor: &Cursor,
    ) -> Result<Self, BoxError> {
        let mut catalog = Catalog::read(&mut Database::Pass(reader, tick), &cursor.table()).await?;
        needs::check(&mut Database::Pass(reader, tick), &catalog, cursor).await?;
        let mut source = Source::new(&catalog, cursor)?;
        // The epoch is read first, so that a checkpoint from an earlier one cannot pass for current.
        let opening = source.open(reader, tick).await?;
        catalog.present = opening.present;
        let (mut checkpoint, stored) = Checkpoint::load::<Position>(tick).await?;
        let starts_here = stored.is_none() && cursor.start == Start::Present;
        let start = match &stored {
            Some(stored) => stored.clone(),
            None if starts_here => Position {
                identity: Some(catalog.identity.clone()),
                seen: Some(catalog.present.clone()),
                after_id: opening.foreign_id,
                highest_id: opening.highest_id,
                shard: cursor.shard.clone(),
                ..Position::default()
            },
            None => Position::default(),
        };

        let mut database = Database::Pass(reader, tick);
        let resumed = resume(&mut database, &catalog, cursor, &start, opening.foreign_id).await;
        if let Err(error) = &resumed
            && matches!(error.downcast_ref(), Some(Doubt::IdsWentBack { .. }))
            && !start.ids_went_back
        {
            checkpoint.save(tick, &Position { ids_went_back: true, ..start.clone() }).await?;
        }
        let Resumed { position, ceiling, sequence } = resumed?;
        source.sequence = sequence;

        let (identity, epoch) = (catalog.identity, opening.epoch);
        let (name, witness) = (source.table.clone(), source.witness);
        checkpoint.table = Some(TableEpoch { name, witness, epoch: epoch.clone() });
        let mut trail = Self {
            watch: tick.connections.lookouts.watch(&source, &epoch),
            source,
            identity,
            epoch,
            checkpoint,
            position,
            ceiling,
            backlog: None,
            stale: false,
            idle_save_at: Instant::now(),
            may_have_grown: false,
        };
        if trail.position.is_finishing_old_rows() && ceiling.is_none() {
            trail.position = trail.above_ceiling(trail.position.clone());
        }
        match (&stored, &cursor.shard) {
            (None, Some(shard)) => {
                // Its checkpoint tells the other shards which one it is, before it delivers a row.
                let check = |step: Arc<Step>| async move {
                    siblings::check_shard(step.transaction().await?, &step.tick, shard).await
                };
                let saved = trail.checkpoint.advance(tick, &trail.position, check).await;
                return saved.map(|()| trail).map_err(StepError::into_cause);
            }
            (None, None) => siblings::check_unsharded(reader, tick).await?,
            (Some(_), _) => {}
        }
        // What was just established holds for this moment, and the next batch may be weeks away.
        if starts_here || stored.is_some_and(|stored| trail.knows_more_than(&stored)) {
            trail.checkpoint.save(tick, &trail.position).await?;
        }
        Ok(trail)
    }

    /// A part that has left does not count. While the stored checkpoint lists it, it can come back.
    fn knows_more_than(&self, stored: &Position) -> bool {
        let Position { table, identity, new_since, copies, parts, .. } = &self.position;
        let has_new_part = parts
            .as_ref()
            .is_some_and(|parts| stored.parts.as_ref().is_none_or(|known| !parts.is_subset(known)));
        has_new_part
            || stored.copies_up_to.is_some()
            || *copies != stored.copies
            || (table, identity, new_since) != (&stored.table, &stored.identity, &stored.new_since)
    }

    /// A tick that was asked for never goes by an earlier look.
    pub(super) async fn shared_look(&mut self, tick: &Tick) -> SharedLook {
        let may_rest = tick.pass.hold().is_regular_tick() && self.waits_only_for_new_rows();
        let Some(watch) = &mut self.watch else { return SharedLook::MayHaveNews(None) };
        let caught_up_in = watch.caught_up_in.take();
        if !may_rest {
            return SharedLook::MayHaveNews(caught_up_in);
        }
        match watch.round(&self.source, tick).await {
            round @ Some(_) if round == caught_up_in => {
                watch.caught_up_in = round;
                SharedLook::NoNews
            }
            round => SharedLook::MayHaveNews(round),
        }
    }

    pub(super) fn note_caught_up(&mut self, round: Option<Round>) {
        if let Some(watch) = &mut self.watch {
            watch.caught_up_in = round;
        }
    }

    /// Whether a listing that found no row would also change nothing that has to be stored.
    fn waits_only_for_new_rows(&self) -> bool {
        let Position { seen, window, inherited, .. } = &self.position;
        let is_between_windows = seen.is_some() && window.is_none() && self.backlog.is_none();
        let is_catching_up =
            self.ceiling.is_some() || !inherited.is_empty() || copies::any_ahead(&self.position);
        let should_note_growth = self.may_have_grown && self.idle_save_at <= Instant::now();
        is_between_windows && !is_catching_up && !should_note_growth
    }

    /// Until [`deliver`](Self::deliver) succeeds, it gives the same rows again.
    pub(super) async fn next<T: DeserializeOwned>(
        &mut self,
        reader: &mut Reader,
        tick: &Tick,
        most: usize,
    ) -> Result<Next<T>, BoxError> {
        let is_fresh = !self.stale && self.position.window.is_none() && self.ceiling.is_none();
        if !self.list(reader, tick).await? {
            return Ok(Next::Reopen);
        }
        let Some(backlog) = &self.backlog else { return Ok(Next::Continue) };
        let ids = backlog.peek(most);
        let Some(&last) = ids.last() else {
            if !backlog.is_done() {
                return Ok(Next::Continue);
            }
            let is_first = self.position.seen.is_none() && self.position.after_id.is_some();
            let had_ceiling = self.ceiling.is_some();
            // Once a snapshot that sees a copy is stored, an update of that copy raises no doubt.
            let mut database = Database::Pass(reader, tick);
            let passes_copy =
                copies::any_before(&mut database, &self.source, &self.position, &backlog.to)
                    .await?;
            let had_inherited = !self.position.inherited.is_empty();
            self.position = self.with_window_closed(self.position.clone());
            self.drop_backlog();
            let has_grown = self.note_growth(reader, tick).await?;
            // A checkpoint needs its identity to tell of a further restore, and a snapshot to tell
            // new rows below `after_id` from old ones.
            let needs_save = is_first || passes_copy || had_ceiling && self.ceiling.is_none();
            if needs_save || had_inherited || has_grown {
                self.checkpoint.save(tick, &self.position).await?;
            }
            return Ok(if is_fresh { Next::Rest } else { Next::Continue });
        };
        let rows = self.source.fetch(reader, tick, (&self.position, &backlog.to), &ids).await?;
        Ok(rows.map_or(Next::Reopen, |rows| Next::Deliver(rows, last)))
    }

    /// No index finds a shard's rows. If one that gets none never stored its place, its next start
    /// and its `lag` would have to hash ever more of the other shards' rows.
    async fn note_growth(&mut self, reader: &mut Reader, tick: &Tick) -> Result<bool, BoxError> {
        // While old rows are being finished, `highest_id` is what tells the new ones from them.
        let may_raise = self.position.shard.is_some() && !self.position.is_finishing_old_rows();
        self.may_have_grown = may_raise && Instant::now() < self.idle_save_at;
        if !may_raise || self.may_have_grown {
            return Ok(false);
        }
        self.idle_save_at = Instant::now() + IDLE_SAVE;
        let highest_id = self.source.highest_id(reader, tick).await?;
        let has_grown = highest_id > self.position.highest_id;
        self.position.highest_id = self.position.highest_id.max(highest_id);
        Ok(has_grown)
    }

    /// Lists ids if none are at hand. Returns whether the epoch and the table are unchanged.
    async fn list(&mut self, reader: &mut Reader, tick: &Tick) -> Result<bool, BoxError> {
        let everything = Snapshot::EVERYTHING;
        let (to, after, path) = match &self.backlog {
            Some(backlog) => match backlog.wants_listing() {
                Some((after, path)) => (Some(&backlog.to), Some(after), path),
                None => return Ok(true),
            },
            None => {
                let open = self.position.window.as_ref().map(|window| &window.to);
                (open.or(self.ceiling.map(|_| &everything)), self.position.done_to(), Path::Window)
            }
        };
        let bounds = Bounds { position: &self.position, to, after, up_to: self.ceiling };
        let Some(listing) = self.source.list(reader, tick, bounds, path, &self.epoch).await? else {
            return Ok(false);
        };
        match &mut self.backlog {
            Some(backlog) => backlog.extend(path, listing),
            None => self.backlog = Some(Backlog::new(listing)),
        }
        Ok(true)
    }

    /// Whether committing up to `last` leaves the cursor caught up: the batch was all that a new
    /// snapshot showed.
    pub(super) fn catches_up_at(&self, last: i64) -> bool {
        !self.stale
            && self.position.window.is_none()
            && self.ceiling.is_none()
            && self.backlog.as_ref().is_some_and(|backlog| backlog.ends_at(last))
    }

    /// Keeps the listed ids for a later pass.
    pub(super) fn put_off(mut self) -> Self {
        self.stale = true;
        self
    }

    /// Runs the handler, and records with its writes that the window is delivered up to `last`.
    pub(super) async fn deliver<Fut>(
        &mut self,
        tick: &Tick,
        last: i64,
        handler: impl FnOnce(Arc<Step>) -> Fut,
    ) -> Result<(), StepError>
    where
        Fut: Future<Output = Result<(), BoxError>>,
    {
        let position = self.delivered_to(last);
        self.checkpoint.advance(tick, &position, handler).await?;
        self.position = position;
        if let Some(backlog) = &mut self.backlog {
            backlog.advance(last);
            if backlog.is_done() {
                self.drop_backlog();
            }
        }
        Ok(())
    }

    fn delivered_to(&self, last: i64) -> Position {
        let mut position = self.position.clone();
        let Some(backlog) = &self.backlog else { return position };
        position.highest_id = position.highest_id.max(Some(last));
        position.window = Some(Window { to: backlog.to.clone(), last_id: last });
        if backlog.ends_at(last) { self.with_window_closed(position) } else { position }
    }

    fn with_window_closed(&self, position: Position) -> Position {
        match &self.backlog {
            Some(backlog) if backlog.to == Snapshot::EVERYTHING => self.above_ceiling(position),
            Some(backlog) => {
                let seen = Some(backlog.to.clone());
                Position { window: None, seen, inherited: Vec::new(), ..position }
            }
            None => Position { window: None, ..position },
        }
    }

    /// For when the position has passed the backlog's window.
    fn drop_backlog(&mut self) {
        self.stale = false;
        if self.backlog.take().is_some_and(|backlog| backlog.to == Snapshot::EVERYTHING) {
            self.ceiling = None;
        }
    }

    fn above_ceiling(&self, position: Position) -> Position {
        let after_id = position.after_id.max(self.ceiling);
        Position {
            table: position.table,
            identity: Some(self.identity.clone()),
            after_id,
            highest_id: after_id,
            parts: position.parts,
            new_since: position.new_since,
            copies: position.copies,
            shard: position.shard,
            ..Position::default()
        }
    }
}
