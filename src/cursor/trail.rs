//! Where a running cursor is, and how it moves on.
//!
//! It takes a snapshot, delivers in id order the rows that this one sees and the previous one did
//! not, and takes the next. A late commit is simply in a later window, and nothing is waited for.
//!
//! A restore leaves the table with another cluster's transaction ids, which new rows may repeat.
//! So the cursor first finishes the old rows, which the old position still sorts: those up to the
//! highest id that was delivered, or that has a transaction id from the future. It then follows the
//! rows above that ceiling as if from the beginning, along with any new rows below it.

use serde::de::DeserializeOwned;

use super::backlog::{Backlog, Path};
use super::catalog::Catalog;
use super::database::Database;
use super::doubt::Doubt;
use super::position::{Position, Window};
use super::resume::{Resumed, resume};
use super::snapshot::Snapshot;
use super::source::{Bounds, Source};
use super::{Cursor, Start, copies};
use crate::step::Reader;
use crate::{BoxError, Tick, Transaction};

pub(super) struct Trail {
    source: Source,
    identity: String,
    epoch: String,
    /// The stored position, moved past any windows that were empty: an idle cursor seldom writes.
    position: Position,
    /// After a restore, the id up to which rows are the old cluster's.
    ceiling: Option<i64>,
    backlog: Option<Backlog>,
    /// The backlog was listed in an earlier pass, so rows may have been committed and woken since.
    stale: bool,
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
        catalog.check(cursor)?;
        let mut source = Source::new(&catalog, cursor)?;
        // The epoch is read first, so that a checkpoint from an earlier one cannot pass for current.
        let opening = source.open(reader, tick).await?;
        catalog.present = opening.present;
        let stored = tick.checkpoint::<Position>().await?;
        let starts_here = stored.is_none() && cursor.start == Start::Present;
        let start = match &stored {
            Some(stored) => stored.clone(),
            None if starts_here => Position {
                identity: Some(catalog.identity.clone()),
                seen: Some(catalog.present.clone()),
                after_id: opening.foreign_id,
                highest_id: opening.highest_id,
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
            let tx = tick.transaction().await?;
            tx.save_checkpoint(&Position { ids_went_back: true, ..start.clone() }).await?;
            tx.commit().await?;
        }
        let Resumed { position, ceiling, sequence } = resumed?;
        source.sequence = sequence;

        let (identity, epoch) = (catalog.identity, opening.epoch);
        let mut trail =
            Self { source, identity, epoch, position, ceiling, backlog: None, stale: false };
        if trail.position.is_finishing_old_rows() && ceiling.is_none() {
            trail.start_above_ceiling();
        }
        // What was just established holds for this moment, and the next batch may be weeks away.
        if starts_here || stored.is_some_and(|stored| trail.knows_more_than(&stored)) {
            trail.save(tick.transaction().await?).await?;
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

    /// Until [`commit`](Self::commit), it gives the same rows again.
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
            self.close_window();
            // A checkpoint needs its identity to tell of a further restore, and a snapshot to tell
            // new rows below `after_id` from old ones.
            if is_first || passes_copy || had_ceiling && self.ceiling.is_none() {
                self.save(tick.transaction().await?).await?;
            }
            return Ok(if is_fresh { Next::Rest } else { Next::Continue });
        };
        let rows = self.source.fetch(reader, tick, (&self.position, &backlog.to), &ids).await?;
        Ok(rows.map_or(Next::Reopen, |rows| Next::Deliver(rows, last)))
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

    /// Records in `tx` that the window is delivered up to `last`. It takes the trail, since after
    /// an error only the stored checkpoint tells where the cursor is.
    pub(super) async fn commit(mut self, tx: Transaction, last: i64) -> Result<Self, BoxError> {
        if let Some(backlog) = &mut self.backlog {
            backlog.advance(last);
            self.position.highest_id = self.position.highest_id.max(Some(last));
            self.position.window = Some(Window { to: backlog.to.clone(), last_id: last });
            if backlog.is_done() {
                self.close_window();
            }
        }
        self.save(tx).await?;
        Ok(self)
    }

    async fn save(&self, tx: Transaction) -> Result<(), BoxError> {
        tx.save_checkpoint(&self.position).await?;
        if self.source.epoch_in(&tx).await? != self.epoch {
            return Err("the server restarted or the table was rewritten during the batch".into());
        }
        Ok(tx.commit().await?)
    }

    fn close_window(&mut self) {
        self.stale = false;
        self.position.window = None;
        match self.backlog.take() {
            Some(backlog) if backlog.to == Snapshot::EVERYTHING => self.start_above_ceiling(),
            Some(backlog) => self.position.seen = Some(backlog.to),
            None => {}
        }
    }

    fn start_above_ceiling(&mut self) {
        let after_id = self.position.after_id.max(self.ceiling.take());
        self.position = Position {
            table: self.position.table.take(),
            identity: Some(self.identity.clone()),
            after_id,
            highest_id: after_id,
            parts: self.position.parts.take(),
            new_since: self.position.new_since.take(),
            copies: self.position.copies,
            ..Position::default()
        };
    }
}
