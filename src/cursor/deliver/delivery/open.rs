//! Starting a cursor from its stored checkpoint.

use std::sync::Arc;

use tokio::time::Instant;

use super::Delivery;
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::start::Declaration;
use crate::cursor::deliver::audit::Audit;
use crate::cursor::deliver::poll::PollShare;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::Executor;
use crate::cursor::restore::refused::CheckpointRefused;
use crate::cursor::restore::resume::{Resumed, resume};
use crate::cursor::shards::siblings;
use crate::cursor::table::catalog::Catalog;
use crate::cursor::table::needs;
use crate::cursor::{Cursor, Start};
use crate::worker::step::{Checkpoint, Reader, Step, StepError, TableIncarnation};
use crate::{BoxError, Tick};

impl Delivery {
    /// Checks the table, and starts from the stored checkpoint.
    pub(crate) async fn open(
        reader: &mut Reader,
        tick: &Tick,
        cursor: &Cursor,
    ) -> Result<Self, BoxError> {
        let mut catalog =
            Catalog::read(&mut Executor::Worker(reader, tick), &cursor.table()).await?;
        needs::check(&mut Executor::Worker(reader, tick), &catalog, cursor).await?;
        let mut source = TableQueries::new(&catalog, cursor)?;
        // The incarnation is read first, so that a checkpoint from an earlier one cannot pass for current.
        let opening = source.open(reader, tick).await?;
        catalog.present = opening.present;
        let (mut checkpoint, stored) = Checkpoint::load::<Position>(tick).await?;
        let start = stored.clone().unwrap_or_else(|| Position {
            declared: (cursor.start == Start::Present).then(|| Declaration::now(&catalog)),
            ..Position::default()
        });
        let stored = stored.filter(|stored| stored.declared.is_none());

        let mut database = Executor::Worker(reader, tick);
        let resumed = resume(&mut database, &catalog, cursor, &start, opening.foreign_id).await;
        // The next attempt might not find these causes again.
        let noted = match resumed.as_ref().err().and_then(|error| error.downcast_ref()) {
            Some(&CheckpointRefused::IdsWentBack { id, .. }) => {
                Some(Position { ids_went_back: Some(id), ..start.clone() })
            }
            Some(CheckpointRefused::Rotated { old, .. }) => {
                Some(Position { rotated_to: Some(old.clone()), ..start.clone() })
            }
            _ => None,
        };
        if let Some(noted) = noted.filter(|noted| *noted != start) {
            checkpoint.save(tick, &noted).await?;
        }
        let Resumed { mut position, ceiling, sequence } = resumed?;
        source.sequence = sequence;

        let (identity, incarnation) = (catalog.identity, opening.incarnation);
        let (name, background_pid) = (source.table.clone(), source.background_pid);
        checkpoint.table =
            Some(TableIncarnation { name, background_pid, incarnation: incarnation.clone() });
        let mut delivery = Self {
            watch: PollShare::join(tick, &source, &incarnation),
            audit: Audit::new(stored.is_some()),
            only_audits: false,
            strays: position.in_doubt.take().filter(|_| !position.is_finishing_old_rows()),
            source,
            identity,
            incarnation,
            checkpoint,
            position,
            ceiling,
            backlog: None,
            stale: false,
            idle_save_at: Instant::now(),
            may_have_grown: false,
        };
        if delivery.position.is_finishing_old_rows() && ceiling.is_none() {
            delivery.position = delivery.above_ceiling(delivery.position.clone());
        }
        match (&stored, &cursor.shard) {
            (None, Some(shard)) => {
                // Its checkpoint tells the other shards which one it is, before it delivers a row.
                let check = |step: Arc<Step>| async move {
                    siblings::check_shard(step.transaction().await?, &step.tick, shard).await
                };
                let saved = delivery.checkpoint.advance(tick, &delivery.position, check).await;
                return saved.map(|()| delivery).map_err(StepError::into_cause);
            }
            (None, None) => siblings::check_unsharded(reader, tick).await?,
            (Some(_), _) => {}
        }
        // What was just established holds for this moment, and the next batch may be weeks away.
        if stored.is_none_or(|stored| delivery.knows_more_than(&stored)) {
            delivery.checkpoint.save(tick, &delivery.position).await?;
        }
        Ok(delivery)
    }

    /// A part that has left does not count. While the stored checkpoint lists it, it can come back.
    fn knows_more_than(&self, stored: &Position) -> bool {
        let Position { table, identity, new_since, copies, parts, filter, delivered, .. } =
            &self.position;
        let has_new_part = parts
            .as_ref()
            .is_some_and(|parts| stored.parts.as_ref().is_none_or(|known| !parts.is_subset(known)));
        has_new_part
            || stored.copies_up_to.is_some()
            || *copies != stored.copies
            || *filter != stored.filter
            || delivered.unknown_to != stored.delivered.unknown_to
            || (table, identity, new_since) != (&stored.table, &stored.identity, &stored.new_since)
    }
}
