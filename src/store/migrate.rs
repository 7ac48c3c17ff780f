//! Checks the schema's version and migrates it, safely when replicas start together.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::lane::{Connection, NO_TRANSACTION_TIMEOUT, Source, silence};
use super::script::{self, LATEST};
use super::{Schema, translate};
use crate::Error;

/// How long the server has to say which version the schema is at.
const QUICK: Duration = Duration::from_secs(10);

/// How long a migration may go without an answer, or a warning that says what it waits for.
const SLOW: Duration = Duration::from_secs(120);

/// Checks the schema, and migrates it if that is needed and allowed.
pub(super) async fn prepare(source: &Source, schema: &Schema, migrate: bool) -> Result<(), Error> {
    let connection = source.open("pgfleet migrate").await?;
    let found = version(&connection.client, schema).await?;
    let outcome = match found {
        LATEST.. => Ok(()),
        _ if !migrate => Err(behind(schema, found, "")),
        _ => apply(&connection, schema).await.map_err(|error| match error {
            Error::Database { message, sqlstate }
                if sqlstate == SqlState::INSUFFICIENT_PRIVILEGE.code() =>
            {
                behind(schema, found, &format!(", which this role may not apply ({message})"))
            }
            Error::Database { message, .. } => {
                Error::Schema(format!("migrating schema {schema} failed: {message}"))
            }
            error => error,
        }),
    };
    outcome.inspect(|()| connection.finished())
}

/// Says so if a statement failed because a restore has taken the schema back to an older version.
/// It is not migrated again from here, as that restore may still be under way.
pub(super) async fn explain(source: &Source, schema: &Schema, error: Error) -> Error {
    if matches!(error, Error::Unavailable(_)) {
        return error;
    }
    match prepare(source, schema, false).await {
        Err(cause @ Error::Schema(_)) => cause,
        _ => error,
    }
}

/// As [`explain`], on the connection on which the statement was refused.
pub(crate) async fn explain_on(client: &Client, schema: &Schema, error: Error) -> Error {
    match version(client, schema).await {
        Ok(found) if found < LATEST => behind(schema, found, ""),
        Err(cause @ Error::Schema(_)) => cause,
        _ => error,
    }
}

fn behind(schema: &Schema, found: u32, why: &str) -> Error {
    let (state, from) = match found {
        0 => ("holds no fleet; if the name and the database are right, it".into(), String::new()),
        _ => (format!("is at version {found} and"), format!(" --from {found}")),
    };
    Error::Schema(format!(
        "schema {schema} {state} needs migration {}{why}; run `pgfleet migrate` as a role that may, \
         or apply the output of `pgfleet migrate --print{from}`",
        found + 1
    ))
}

async fn apply(connection: &Connection, schema: &Schema) -> Result<(), Error> {
    let run = async |sql: &str| {
        tokio::select! {
            done = connection.client.batch_execute(sql) => done.map_err(translate),
            () = async { while timeout(SLOW, connection.warned()).await.is_ok() {} } => Err(silence(SLOW)),
        }
    };
    let begin = "BEGIN ISOLATION LEVEL READ COMMITTED";
    // The idle time-out frees the lock from a replica that froze while it held it.
    run(&format!(
        "{begin}; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; {NO_TRANSACTION_TIMEOUT};
         SET LOCAL idle_in_transaction_session_timeout = '20s';
         SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('pgfleet migrate', 0))"
    ))
    .await?;
    let sql = match version(&connection.client, schema).await? {
        LATEST.. => return run("COMMIT").await,
        0 => script::creation(schema),
        // An upgrade may wait for hours. It takes the lock itself, and only while it tries.
        found => format!("COMMIT; {begin}; {}", script::upgrade(schema, found)),
    };
    run(&(sql + "COMMIT")).await?;
    tracing::info!(schema = schema.name(), version = LATEST, "migrated the schema");
    Ok(())
}

/// The schema's version, or 0 if it has none. One that is too new for this library is an error.
async fn version(client: &Client, schema: &Schema) -> Result<u32, Error> {
    let read = timeout(QUICK, read_versions(client, schema)).await.map_err(|_| silence(QUICK))?;
    let (server, found, needs) = read.map_err(translate)?;
    if server < 140_000 {
        return Err(Error::Schema(format!(
            "the server is Postgres {}; pgfleet needs 14 or later",
            server / 10_000
        )));
    }
    if needs.unsigned_abs() > LATEST {
        return Err(Error::Schema(format!(
            "schema {schema} is at version {found}, which needs a pgfleet that knows version {needs}; \
             this one knows version {LATEST}, so upgrade it"
        )));
    }
    Ok(found.unsigned_abs())
}

/// The server's version, the schema's, and the oldest that the schema is compatible with.
async fn read_versions(
    client: &Client,
    schema: &Schema,
) -> Result<(i32, i32, i32), tokio_postgres::Error> {
    // Reads the catalogs as tables, as the session's caches may be older than the lock.
    let sql = "SELECT pg_catalog.current_setting('server_version_num')::integer,
                      EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1 AND tablename = 'migration'),
                      EXISTS (SELECT FROM pg_catalog.pg_proc JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
                              WHERE nspname = $1 AND proname = '_schema_version')";
    let row = client.query_typed_one(sql, &[(&schema.name(), Type::TEXT)]).await?;
    let (server, has_table, has_function) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    let if_empty = match (has_table, has_function) {
        (false, _) => return Ok((server, 0, 0)),
        (true, false) => "(VALUES (1, 1))".to_owned(),
        (true, true) => format!("{schema}._schema_version()"),
    };
    let sql = format!(
        "SELECT coalesce((SELECT max(version) FROM {schema}.migration), version),
                coalesce((SELECT max(compatible_from) FROM {schema}.migration), compatible_from)
         FROM {if_empty} AS if_empty (version, compatible_from)"
    );
    let row = client.query_typed_one(&sql, &[]).await?;
    Ok((server, row.try_get(0)?, row.try_get(1)?))
}
