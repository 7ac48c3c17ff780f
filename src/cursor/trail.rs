//! Where a running cursor is, and how it moves on.
//!
//! It takes a snapshot, delivers in id order the rows that this one sees and the previous one did
//! not, and takes the next. A late commit is simply in a later window, and nothing is waited for.
//!
//! A restore leaves the table with another cluster's transaction ids, which new rows may repeat.
//! But ids only grow. Rows up to the highest that was delivered, or that has a transaction id from
//! the future, are all old ones, so the old position still sorts them. The cursor finishes those,
//! and then follows the rows above them as if from the beginning.

use serde::de::DeserializeOwned;

use super::backlog::{Backlog, Path};
use super::catalog::Catalog;
use super::position::{Position, Snapshot, Window, ids_went_back};
use super::source::{Bounds, Source};
use super::{Cursor, Start};
use crate::step::Reader;
use crate::{BoxError, Tick, Transaction};

const START_OVER: &str =
    "suspend the row, clear its checkpoint with set_checkpoint(kind, key, NULL) and resume it";

pub(super) struct Trail {
    source: Source,
    identity: String,
    epoch: String,
    /// The stored position, moved past any windows that were empty: an idle cursor does not write.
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
    /// The epoch has changed, so start from the stored checkpoint.
    Reopen,
}

impl Trail {
    /// Checks the table, and starts from the stored checkpoint.
    pub(super) async fn open(
        reader: &mut Reader,
        tick: &Tick,
        cursor: &Cursor,
    ) -> Result<Self, BoxError> {
        let table = cursor.table();
        let (sql, params) = Catalog::statement(&table);
        let catalog = Catalog::read(&table, &reader.query(tick, sql, &params).await?)?;
        catalog.check(cursor)?;
        let mut source = Source::new(&catalog, cursor);
        // The epoch is read first, so that a checkpoint from an earlier one cannot pass for current.
        let opening = source.open(reader, tick).await?;
        let stored = tick.checkpoint::<Position>().await?;
        let starts_here = stored.is_none() && cursor.start == Start::Present;
        let mut position = stored.unwrap_or_default();
        if starts_here {
            position.identity = Some(catalog.identity.clone());
            position.seen = Some(opening.present.clone());
            (position.after_id, position.highest_id) = (opening.foreign_id, opening.highest_id);
        }

        let is_same_table = position.identity.as_ref() == Some(&catalog.identity);
        if let Some(old) = position.table.replace(catalog.name.clone())
            && old != catalog.name
            && !is_same_table
        {
            let new = &catalog.name;
            return Err(format!("the checkpoint is of {old}, not {new}; {START_OVER}").into());
        }
        let newest = position.window.as_ref().map(|window| &window.to).or(position.seen.as_ref());
        // Copies of one server share an identity, so a dump may have moved between two of them.
        let is_restored = !is_same_table
            || opening.foreign_id > position.after_id
            || newest.is_some_and(|snapshot| snapshot.xmax > opening.present.xmax);
        let ceiling = position.highest_id.max(opening.foreign_id).filter(|_| is_restored);
        if position.is_ahead_of(catalog.column(&cursor.id_column)?.sequence_at, ceiling) {
            if !std::mem::replace(&mut position.ids_went_back, true) {
                let tx = tick.transaction().await?;
                tx.save_checkpoint(&position).await?;
                tx.commit().await?;
            }
            return Err(ids_went_back(&catalog.name).into());
        }

        let (identity, epoch) = (catalog.identity, opening.epoch);
        let mut trail =
            Self { source, identity, epoch, position, ceiling, backlog: None, stale: false };
        match ceiling {
            Some(_) => trail.position.identity = None,
            None if is_restored => trail.start_above_ceiling(),
            None => {}
        }
        if starts_here {
            trail.save(tick.transaction().await?).await?;
        }
        Ok(trail)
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
            self.close_window();
            return Ok(if is_fresh { Next::Rest } else { Next::Continue });
        };
        let window = (self.position.seen.as_ref(), &backlog.to);
        Ok(Next::Deliver(self.source.fetch(reader, tick, window, &ids).await?, last))
    }

    /// Lists ids if none are at hand. Returns whether the epoch still stands.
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
        let bounds = Bounds { seen: self.position.seen.as_ref(), to, after, up_to: self.ceiling };
        let (listing, epoch) = self.source.list(reader, tick, bounds, path).await?;
        match &mut self.backlog {
            Some(backlog) => backlog.extend(path, listing),
            None => self.backlog = Some(Backlog::new(listing)),
        }
        Ok(epoch == self.epoch)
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
            ..Position::default()
        };
    }
}
