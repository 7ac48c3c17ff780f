//! Cursors as any process can see them: their rows and their stored checkpoints.

use pgfleet_actors::json;
use tokio_postgres::{Client, Row};

use crate::Error;
use crate::cursor::checkpoint::position::Position;
use crate::cursor::executor::{Executor, into_error};
use crate::cursor::restore::resume::resume;
use crate::cursor::table::catalog::Catalog;
use crate::cursor::{Cursor, Table};
use crate::pg::{Params, quote, translate};

/// A cursor's row, with its checkpoint.
#[derive(Clone)]
pub(crate) struct Declared {
    pub(crate) kind: String,
    pub(crate) key: String,
    pub(crate) cursor: Cursor,
    pub(crate) position: Option<Position>,
}

impl Declared {
    /// Reads the rows `w` that `which` selects from `relation`, which is SQL for the table `worker` or its like.
    pub(crate) async fn read(
        client: &Client,
        (schema, relation): (&str, &str),
        which: &str,
        params: &Params,
    ) -> Result<Vec<Self>, Error> {
        let schema = quote(schema);
        let sql = format!(
            "SELECT w.kind, w.key, w.config::text, coalesce(c.value::text, 'null') FROM {relation} w
             LEFT JOIN {schema}.checkpoint c ON (c.kind, c.key, c.slot) = (w.kind, w.key, 0) WHERE {which}
             ORDER BY w.kind, w.key"
        );
        let read = |row: &Row| {
            let text = |at: usize| row.try_get::<_, &str>(at).map_err(translate);
            let (kind, key) = (text(0)?.to_owned(), text(1)?.to_owned());
            let refuse = |why: &dyn std::fmt::Display| {
                Error::Invalid(format!("row {key:?} of kind {kind:?} is not a valid cursor: {why}"))
            };
            let cursor: Cursor = json::from_str(text(2)?).map_err(|error| refuse(&error))?;
            cursor.check().map_err(|error| refuse(&error))?;
            let position = json::from_str(text(3)?).map_err(|error| refuse(&error))?;
            Ok(Self { kind, key, cursor, position })
        };
        query(client, &sql, params).await?.iter().map(read).collect()
    }

    /// The position that the cursor would go on from. Rows in doubt are an error, since they would
    /// count as passed, and be deleted without being delivered.
    pub(crate) async fn resume(
        &self,
        client: &Client,
        catalog: &Catalog,
    ) -> Result<Position, Error> {
        let stored = self.position.clone().unwrap_or_default();
        let resumed =
            resume(&mut Executor::Client(client), catalog, &self.cursor, &stored, None).await;
        resumed.map(|resumed| resumed.position).map_err(|error| match into_error(error) {
            Error::Invalid(why) => self.refusal(&why),
            error => error,
        })
    }

    pub(crate) fn refusal(&self, why: &str) -> Error {
        Error::Invalid(format!("row {:?} of kind {:?}: {why}", self.key, self.kind))
    }
}

pub(crate) async fn describe(client: &Client, table: &Table) -> Result<Catalog, Error> {
    Catalog::read(&mut Executor::Client(client), table).await.map_err(into_error)
}

pub(crate) async fn query(client: &Client, sql: &str, params: &Params) -> Result<Vec<Row>, Error> {
    params.query(client, sql).await.map_err(translate)
}

/// For a statement that selects one value.
pub(crate) async fn value<T: tokio_postgres::types::FromSqlOwned + Default>(
    client: &Client,
    sql: &str,
    params: &Params,
) -> Result<T, Error> {
    let rows = query(client, sql, params).await?;
    rows.first().map_or(Ok(T::default()), |row| row.try_get(0)).map_err(translate)
}
