//! Works out the checkpoints of a cursor's new shards from those of its old ones, or refuses to.

use tokio_postgres::Client;

use super::inherited;
use super::shard::{self, Shard};
use crate::Error;
use crate::cursor::Start;
use crate::cursor::checkpoint::position::Position;
use crate::cursor::checkpoint::rule::is_passed_by;
use crate::cursor::deliver::queries::TableQueries;
use crate::cursor::executor::{Executor, into_error};
use crate::cursor::progress::declared::{Declared, describe, value};
use crate::cursor::restore::copies;
use crate::cursor::table::needs;
use crate::pg::Params;

pub(crate) struct Handover {
    /// The old row whose settings a shard with a new key gets.
    pub(crate) model_key: String,
    /// There is none if no old row has run.
    merged: Option<Position>,
    /// If the old shards differ in `after_id`, the oldest transaction that was open at the check.
    checked_below: Option<u64>,
}

impl Handover {
    /// It goes by the shards that the checkpoints name, so it also mends configs that were edited.
    /// `prefix` is what comes before the index in a shard's key.
    pub(crate) async fn plan(
        client: &Client,
        prefix: &str,
        rows: &[Declared],
        new: &[Shard],
    ) -> Result<Self, Error> {
        // If none has run, those that start at the present still have their declarations.
        let any_has_run = rows.iter().any(has_run);
        let started = rows.iter().filter(|row| has_run(row) || !any_has_run);
        let started: Vec<_> = started.filter_map(as_stored).collect();
        let (Some(model), Some(new)) = (started.first().or(rows.first()), new.first()) else {
            return Err(Error::Invalid("there are no shards to change".to_owned()));
        };
        if let Some(row) = rows.iter().find(|row| !row.cursor.has_same_rows_as(&model.cursor)) {
            let key = &model.key;
            return Err(
                row.refusal(&format!("its table, columns or filter differ from those of {key:?}"))
            );
        }
        let catalog = describe(client, &model.cursor.table()).await?;
        let mut whole = model.cursor.clone();
        whole.shard = Some(new.clone());
        let mut database = Executor::Client(client);
        needs::check(&mut database, &catalog, &whole).await.map_err(into_error)?;
        let model_key = model.key.clone();
        if started.is_empty() {
            return Ok(Self { model_key, merged: None, checked_below: None });
        }

        let old = one_for_each_shard(prefix, rows, &started, model)?;
        let mut positions = Vec::new();
        for row in &old {
            let position = row.resume(client, &catalog).await?;
            if has_run(row) && position.is_finishing_old_rows() {
                return Err(row.refusal(NOT_CAUGHT_UP));
            }
            positions.push(position);
        }
        let mut merged = Position {
            table: Some(catalog.name.clone()),
            identity: Some(catalog.identity.clone()),
            parts: Some(catalog.part_oids()),
            ..inherited::merge(&positions)
        };
        let mut checked_below = None;
        for (row, own) in old.iter().zip(&positions) {
            if (own.after_id, &own.new_since) != (merged.after_id, &merged.new_since) {
                let source = TableQueries::new(&catalog, &row.cursor)?;
                if differ(client, &source, own, &merged).await? {
                    return Err(row.refusal(NOT_CAUGHT_UP));
                }
                checked_below = Some(catalog.present.xmin);
            }
        }
        whole.shard = None;
        let source = TableQueries::new(&catalog, &whole)?;
        merged.copies = copies::find(&mut database, &source, &merged).await.map_err(into_error)?;
        Ok(Self { model_key, merged: Some(merged), checked_below })
    }

    /// Whether the plan accounts for every row that can still commit. A transaction that began
    /// before `xid` may hold an id between two old shards' `after_id`, which the check did not see.
    pub(crate) fn is_settled(&self, xid: u64) -> bool {
        self.checked_below.is_none_or(|oldest_open| oldest_open > xid)
    }

    pub(crate) fn checkpoint(&self, shard: &Shard) -> Option<Position> {
        self.merged.as_ref().map(|merged| inherited::for_shard(merged, shard))
    }
}

const NOT_CAUGHT_UP: &str = "it has yet to catch up after a restore, or with a checkpoint that was \
                             set by hand; let the shards run until it has, and try again";

fn has_run(row: &Declared) -> bool {
    row.position.as_ref().is_some_and(|stored| stored.declared.is_none())
}

/// The row with the shard that its checkpoint is of. There is none if it has no checkpoint.
fn as_stored(row: &Declared) -> Option<Declared> {
    let (stored, mut row) = (row.position.as_ref()?, row.clone());
    if !stored.suits(row.cursor.shard.as_ref()) {
        row.cursor.shard.clone_from(&stored.shard);
    }
    Some(row)
}

/// Refuses old shards that leave some rows out, or have some twice.
fn one_for_each_shard(
    prefix: &str,
    rows: &[Declared],
    started: &[Declared],
    model: &Declared,
) -> Result<Vec<Declared>, Error> {
    let split = model.cursor.shard.as_ref().map(Shard::split);
    for (at, row) in started.iter().enumerate() {
        let shard = row.cursor.shard.as_ref();
        let twin = started[..at].iter().find(|earlier| earlier.cursor.shard.as_ref() == shard);
        if let Some(other) = twin.or((shard.map(Shard::split) != split).then_some(model)) {
            return Err(row.refusal(&format!(
                "it has run as {}, which overlaps the row {:?}; remove one of the two",
                shard::describe(shard),
                other.key
            )));
        }
    }
    let Some((by, of)) = split else { return Ok(started.to_vec()) };
    let find = |index| {
        let shard = Some(Shard { by: by.to_owned(), index, of });
        if let Some(row) = started.iter().find(|row| row.cursor.shard == shard) {
            return Ok(row.clone());
        }
        let key = format!("{prefix}{index}");
        let Some(row) = rows.iter().find(|row| row.key == key && !has_run(row)) else {
            return Err(Error::Invalid(format!(
                "{} has no row {key:?}, so what it delivered is unknown; declare it again, with a \
                 checkpoint if it had run",
                shard::describe(shard.as_ref())
            )));
        };
        if row.cursor.start == Start::Present && row.position.is_none() {
            return Err(row.refusal("it starts at the present but has never run; let it run first"));
        }
        let mut row = row.clone();
        row.cursor.shard = shard;
        Ok(row)
    };
    (0..of).map(find).collect()
}

/// Whether the merged position judges any row of this old shard otherwise than its own does.
async fn differ(
    client: &Client,
    source: &TableQueries,
    own: &Position,
    merged: &Position,
) -> Result<bool, Error> {
    let Some(after_id) = merged.after_id else { return Ok(false) };
    let (TableQueries { table, id, xid, .. }, mut params) = (source, Params::default());
    let mut suspects = match own.after_id {
        Some(own) => format!("{id} > {}::bigint", params.add(own)),
        None => "true".to_owned(),
    };
    if let Some(since) = &merged.new_since {
        suspects += &format!(" OR {xid} >= {}::xid8", params.add(since.xmin));
    }
    let [by_own, by_merged] =
        [own, merged].map(|position| is_passed_by(&position.by_snapshots(), source, &mut params));
    let filter = source.filter(&mut params);
    let sql = format!(
        "SELECT count(*) > 0 FROM {table}
         WHERE {filter} AND {id} <= {}::bigint AND ({suspects}) AND {by_own} <> {by_merged}",
        params.add(after_id)
    );
    value(client, &sql, &params).await
}
