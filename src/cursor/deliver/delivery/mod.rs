//! Where a running cursor is, and how it moves on.
//!
//! It takes a snapshot, delivers in id order the rows that this one sees and the previous one did
//! not, and takes the next. A late commit is simply in a later window, and nothing is waited for.
//! Between windows it [audits](super::audit) the table for rows that came in another way.
//!
//! A restore leaves the table with another cluster's transaction ids, which new rows may repeat.
//! So the cursor first finishes the old rows, which the old position still sorts: those up to the
//! highest id that was delivered, or that has a transaction id from the future. It then follows the
//! rows above that ceiling as if from the beginning, along with any new rows below it.

mod idle;
mod open;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::Instant;

pub(crate) use self::idle::SharedLook;
use super::audit::{self, Audit, Findings};
use super::backlog::{Backlog, Path};
use super::fetched::Fetched;
use super::poll::PollShare;
use super::queries::{Bounds, TableQueries};
use crate::cursor::checkpoint::delivered::Answer;
use crate::cursor::checkpoint::position::{Position, Window};
use crate::cursor::checkpoint::snapshot::Snapshot;
use crate::cursor::executor::Executor;
use crate::cursor::restore::copies;
use crate::cursor::restore::refused::CheckpointRefused;
use crate::cursor::shards::moved;
use crate::pg::Params;
use crate::worker::step::{Checkpoint, Reader, Step, StepError};
use crate::{BoxError, Tick};

/// How often a shard that has no rows to deliver stores how far the table has grown.
const IDLE_SAVE: Duration = Duration::from_secs(60);

/// The least work that a batch is, counted in idle listings.
const BATCH_WORK: f64 = 2.0;

pub(crate) struct Delivery {
    source: TableQueries,
    identity: String,
    incarnation: String,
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
    watch: Option<PollShare>,
    audit: Audit,
    /// The shared look found no news, and this tick goes on only for the audit.
    only_audits: bool,
    /// The ids among which strays are being delivered. There is no backlog meanwhile.
    strays: Option<RangeInclusive<i64>>,
}

/// Where a batch takes the cursor.
pub(crate) struct Progress {
    position: Box<Position>,
    pub(crate) last_id: i64,
    /// How many ids it covers, with those whose rows were deleted or left out.
    pub(crate) ids: usize,
    /// The copies that it sets aside.
    pub(crate) staged: Option<i64>,
}

/// The next batch's rows, read while a batch was recorded. They are good only in the same pass.
pub(crate) struct ReadAhead<T>(Vec<Fetched<T>>);

/// What a cursor should do next.
pub(crate) enum Next<T> {
    /// Deliver these rows, and commit this with them.
    Deliver(Vec<Fetched<T>>, Progress),
    /// Ask again.
    Continue,
    /// Nothing is waiting.
    Rest,
    /// The incarnation or the table has changed, so check the table again and start from the stored checkpoint.
    Reopen,
}

impl Delivery {
    /// Until [`deliver`](Self::deliver) succeeds, it gives the same rows again.
    pub(crate) async fn next<T: DeserializeOwned>(
        &mut self,
        reader: &mut Reader,
        tick: &Tick,
        most: usize,
        read_ahead: Option<ReadAhead<T>>,
    ) -> Result<Next<T>, BoxError> {
        let only_audits = std::mem::take(&mut self.only_audits);
        let may_audit = self.strays.is_none() && self.is_between_windows() && self.audit.is_due();
        if may_audit && !self.audit(reader, tick).await? {
            return Ok(Next::Reopen);
        }
        if let Some(ids) = &self.strays {
            let rows = self.source.fetch_strays(reader, tick, &self.position, ids, most).await?;
            match rows.last().map(|row| row.id) {
                Some(last) => {
                    let ids = rows.chunk_by(|one, next| one.id == next.id).count();
                    return self.batch(reader, tick, rows, (last, ids)).await;
                }
                None => self.strays = None,
            }
        } else if only_audits {
            return Ok(Next::Rest);
        }
        let is_fresh = !self.stale && self.position.window.is_none() && self.ceiling.is_none();
        if !self.list(reader, tick).await? {
            return Ok(Next::Reopen);
        }
        let Some(backlog) = &self.backlog else { return Ok(Next::Continue) };
        let ids: Vec<_> = backlog.ids().take(most).collect();
        let Some(&last) = ids.last() else {
            if !backlog.is_done() {
                return Ok(Next::Continue);
            }
            let is_first = self.position.seen.is_none() && self.position.after_id.is_some();
            let had_ceiling = self.ceiling.is_some();
            // Once a snapshot that sees a copy is stored, an update of that copy raises no doubt.
            let mut database = Executor::Worker(reader, tick);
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
        let rows = match read_ahead {
            Some(ReadAhead(rows)) => Some(rows),
            None => self.source.fetch(reader, tick, (&self.position, &backlog.to), &ids).await?,
        };
        match rows {
            Some(rows) => self.batch(reader, tick, rows, (last, ids.len())).await,
            None => Ok(Next::Reopen),
        }
    }

    /// Makes a batch of these rows, which are all that there are up to `last_id`.
    async fn batch<T: DeserializeOwned>(
        &mut self,
        reader: &mut Reader,
        tick: &Tick,
        rows: Vec<Fetched<T>>,
        (last_id, count): (i64, usize),
    ) -> Result<Next<T>, BoxError> {
        let mut ids: Vec<_> = rows.iter().map(|row| row.id).collect();
        ids.dedup();
        let (mut database, own) = (Executor::Worker(reader, tick), (&self.source, &self.position));
        let are_strays = self.strays.is_some();
        let rows = moved::leave_out_delivered(&mut database, tick, own, rows, are_strays).await;
        if let Err(error) = &rows
            && let Some(&CheckpointRefused::StrayOrMoved { id, .. }) = error.downcast_ref()
        {
            self.note_doubt(tick, id..=id).await?;
        }
        let (rows, mut position) = (rows?, self.delivered_to(last_id));
        position.highest_id = position.highest_id.max(ids.last().copied());
        // A row that was left out has not come a second time.
        let is_kept = |id| rows.binary_search_by_key(&id, |row| row.id).is_ok();
        ids.retain(|&id| position.delivered.has(id) != Answer::Yes || is_kept(id));
        position.delivered.add(ids);
        Ok(Next::Deliver(
            rows,
            Progress { position: Box::new(position), last_id, ids: count, staged: None },
        ))
    }

    /// Audits one slice of the table. Returns whether the cursor can go on without opening it anew.
    async fn audit(&mut self, reader: &mut Reader, tick: &Tick) -> Result<bool, BoxError> {
        let mut database = Executor::Worker(reader, tick);
        let findings = self.audit.step(&mut database, &self.source, &self.position).await?;
        if findings == Findings::default() {
            return Ok(true);
        }
        if findings.has_foreign_row
            || !self.source.is_as_opened(reader, tick, &self.incarnation).await?
        {
            return Ok(false);
        }
        for &(span, passed) in &findings.recounts {
            if let Some(doubt) = audit::surplus(&self.source, span, passed) {
                self.note_doubt(tick, span.ids()).await?;
                return Err(doubt.into());
            }
            self.position.delivered.lower(span, passed);
        }
        if !findings.recounts.is_empty() {
            self.checkpoint.save(tick, &self.position).await?;
        }
        self.strays = findings.strays;
        Ok(true)
    }

    /// Without this the next attempt would go on, until its audit had come as far.
    async fn note_doubt(&mut self, tick: &Tick, ids: RangeInclusive<i64>) -> Result<(), BoxError> {
        self.checkpoint.save(tick, &Position { in_doubt: Some(ids), ..self.position.clone() }).await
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
        let sql = format!("SELECT {}", self.source.highest_id());
        let highest_id = reader.query_one(tick, &sql, &Params::default()).await?.try_get(0)?;
        let has_grown = highest_id > self.position.highest_id;
        self.position.highest_id = self.position.highest_id.max(highest_id);
        Ok(has_grown)
    }

    /// Lists ids if none are at hand. Returns whether the incarnation and the table are unchanged.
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
        let Some(listing) = self.source.list(reader, tick, bounds, path, &self.incarnation).await?
        else {
            return Ok(false);
        };
        self.audit.earn(1.0);
        match &mut self.backlog {
            Some(backlog) => backlog.extend(path, listing),
            None => self.backlog = Some(Backlog::new(listing)),
        }
        Ok(true)
    }

    /// Whether committing this leaves the cursor caught up: the batch was all that a new
    /// snapshot showed.
    pub(crate) fn catches_up_at(&self, progress: &Progress) -> bool {
        !self.stale
            && self.position.window.is_none()
            && self.ceiling.is_none()
            && self.backlog.as_ref().is_some_and(|backlog| backlog.ends_at(progress.last_id))
    }

    /// Keeps the listed ids for a later pass.
    pub(crate) fn put_off(mut self) -> Self {
        self.stale = true;
        self
    }

    /// Runs the handler, and records the progress with its writes.
    ///
    /// If the handler has left nothing to commit, the next `most` rows are read meanwhile. Otherwise
    /// they must wait, as it may have deleted some of them.
    pub(crate) async fn deliver<T: DeserializeOwned, Fut>(
        &mut self,
        reader: &mut Reader,
        tick: &Tick,
        most: usize,
        Progress { mut position, last_id, staged, .. }: Progress,
        handler: impl FnOnce(Arc<Step>) -> Fut,
    ) -> Result<Option<ReadAhead<T>>, StepError>
    where
        Fut: Future<Output = Result<(), BoxError>>,
    {
        position.staged = staged;
        let (allow_reading, may_read) = oneshot::channel();
        let handler = |step: Arc<Step>| async move {
            handler(step.clone()).await?;
            let _ = allow_reading.send(step.is_unused());
            Ok(())
        };
        // Whatever goes wrong here, `next` meets again.
        let read_ahead = async {
            let backlog = self.backlog.as_ref().filter(|backlog| !backlog.ends_at(last_id))?;
            may_read.await.ok().filter(|&may_read| may_read)?;
            let ids: Vec<_> = backlog.ids().skip_while(|&id| id <= last_id).take(most).collect();
            let rows = self.source.fetch(reader, tick, (&position, &backlog.to), &ids).await;
            rows.ok()?.filter(|rows| !rows.is_empty()).map(ReadAhead)
        };
        let (recorded, read_ahead) =
            tokio::join!(self.checkpoint.advance(tick, &position, handler), read_ahead);
        recorded?;
        self.position = Position { staged: None, ..*position };
        self.audit.earn(BATCH_WORK);
        if let Some(ids) = &mut self.strays {
            *ids = last_id..=*ids.end();
        }
        if let Some(backlog) = &mut self.backlog {
            backlog.advance(last_id);
            if backlog.is_done() {
                self.drop_backlog();
            }
        }
        Ok(read_ahead)
    }

    /// Runs the handler on the copy with this id, and answers that with its writes.
    pub(crate) async fn replay<Fut>(
        &mut self,
        tick: &Tick,
        copy: i64,
        handler: impl FnOnce(Arc<Step>) -> Fut,
    ) -> Result<(), StepError>
    where
        Fut: Future<Output = Result<(), BoxError>>,
    {
        let position = Position { replayed: Some(copy), ..self.position.clone() };
        self.checkpoint.advance(tick, &position, handler).await
    }

    /// The table's name, as SQL.
    pub(crate) fn table(&self) -> &str {
        &self.source.table
    }

    /// Sets whether the next rows are read so that they can be copied.
    pub(crate) fn keep_json(&mut self, keeps_json: bool) {
        self.source.keeps_json = keeps_json;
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
            identity: Some(self.identity.clone()),
            after_id,
            highest_id: after_id,
            seen: None,
            window: None,
            inherited: Vec::new(),
            ..position
        }
    }
}
