//! Creates the schema and keeps it up to date, safely when replicas start together.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::lane::{Source, silence};
use super::{Schema, translate};
use crate::Error;

/// Migration N is at index N - 1. A released one never changes.
const MIGRATIONS: &[Migration] = &[Migration {
    compatible_from: 1,
    sql: concat!(
        include_str!("migrations/0001/rows.sql"),
        "\n",
        include_str!("migrations/0001/feed.sql"),
        "\n",
        include_str!("migrations/0001/leases.sql"),
        "\n",
        include_str!("migrations/0001/claims.sql"),
        "\n",
        include_str!("migrations/0001/fence.sql"),
        "\n",
        include_str!("migrations/0001/reconcile.sql"),
        "\n",
        include_str!("migrations/0001/views.sql"),
    ),
}];

const LATEST: i32 = MIGRATIONS.len() as i32;

const DEADLINE: Duration = Duration::from_secs(60);

struct Migration {
    /// The oldest library version that works with the schema afterwards.
    compatible_from: i32,
    sql: &'static str,
}

/// The SQL that creates pgfleet's schema from nothing, for teams that apply their own migrations.
///
/// It must run in one transaction, as with `psql --single-transaction`. Replicas can then start
/// with [`Builder::migrate(false)`](crate::Builder::migrate).
pub fn migration_sql(schema: &str) -> Result<String, Error> {
    Ok(script(&Schema::new(schema)?, 0))
}

/// Brings the schema from version `from` to the latest. Functions keep the search path that they
/// were created under, so the SQL itself never names the schema.
fn script(schema: &Schema, from: i32) -> String {
    // CREATE SCHEMA IF NOT EXISTS needs a right on the database even when the schema exists.
    let mut script = format!(
        "SET LOCAL search_path = {schema};\n\
         DO $$ BEGIN\n    \
             IF current_schema() IS NULL THEN\n        \
                 EXECUTE 'CREATE SCHEMA ' || current_setting('search_path');\n    \
             END IF;\n\
         END $$;\n\
         SET LOCAL search_path = {schema}, pg_temp;\n"
    );
    for (version, Migration { compatible_from, sql }) in (1..).zip(MIGRATIONS) {
        if version > from {
            script += &format!(
                "\n{sql}\nINSERT INTO migration (version, compatible_from) VALUES ({version}, {compatible_from});\n"
            );
        }
    }
    script + "SET LOCAL search_path TO DEFAULT;\n"
}

/// Checks the schema, and migrates it if that is needed and allowed.
pub(super) async fn prepare(source: &Source, schema: &Schema, migrate: bool) -> Result<(), Error> {
    let connection = source.open("pgfleet migrate").await?;
    let client = &connection.client;
    let prepared = async {
        let found = timeout(DEADLINE / 6, version(client, schema))
            .await
            .map_err(|_| silence(DEADLINE / 6))??;
        if found >= LATEST {
            return Ok(());
        }
        let behind = |why: &str| {
            let state = match found {
                0 => "holds no fleet; if the name and the database are right, it".to_owned(),
                _ => format!("is at version {found} and"),
            };
            Error::Schema(format!(
                "schema {schema} {state} needs migration {}{why}; run \
                 `pgfleet migrate` as a role that may, or apply the output of `pgfleet migrate --print`",
                found + 1
            ))
        };
        if !migrate {
            return Err(behind(""));
        }
        apply(client, schema).await.map_err(|error| match error {
            Error::Database { message, sqlstate }
                if sqlstate == SqlState::INSUFFICIENT_PRIVILEGE.code() =>
            {
                behind(&format!(", which this role may not apply ({message})"))
            }
            Error::Database { message, .. } => {
                Error::Schema(format!("migrating schema {schema} failed: {message}"))
            }
            error => error,
        })
    };
    timeout(DEADLINE, prepared).await.map_err(|_| silence(DEADLINE))??;
    connection.finished();
    Ok(())
}

async fn apply(client: &Client, schema: &Schema) -> Result<(), Error> {
    let run = async |sql: &str| client.batch_execute(sql).await.map_err(|error| translate(&error));
    // The idle time-out frees the lock from a replica that froze while it held it.
    run("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0;
         SET LOCAL idle_in_transaction_session_timeout = '20s';
         SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('pgfleet migrate', 0))")
    .await?;
    let found = version(client, schema).await?;
    if found >= LATEST {
        return run("COMMIT").await;
    }
    run(&(script(schema, found) + "COMMIT")).await?;
    tracing::info!(schema = schema.name(), version = LATEST, "migrated the schema");
    Ok(())
}

/// The schema's version, or 0 if it has none. One that is too new for this library is an error.
async fn version(client: &Client, schema: &Schema) -> Result<i32, Error> {
    let read = async {
        // Reads the catalogs as tables, as the session's caches may be older than the lock.
        let sql = "SELECT pg_catalog.current_setting('server_version_num')::integer, EXISTS (
                       SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1 AND tablename = 'migration')";
        let row = client.query_typed_one(sql, &[(&schema.name(), Type::TEXT)]).await?;
        let server: i32 = row.try_get(0)?;
        if !row.try_get(1)? {
            return Ok((server, 0, 0));
        }
        let sql = format!(
            "SELECT coalesce(max(version), 0), coalesce(max(compatible_from), 0) FROM {schema}.migration"
        );
        let row = client.query_typed_one(&sql, &[]).await?;
        Ok((server, row.try_get(0)?, row.try_get(1)?))
    };
    let (server, found, needs): (i32, i32, i32) = read.await.map_err(|error| translate(&error))?;
    if server < 140_000 {
        return Err(Error::Schema(format!(
            "the server is Postgres {}; pgfleet needs 14 or later",
            server / 10_000
        )));
    }
    if needs > LATEST {
        return Err(Error::Schema(format!(
            "schema {schema} is at version {found}, which needs a pgfleet that knows version {needs}; \
             this one knows version {LATEST}, so upgrade it"
        )));
    }
    Ok(found)
}
