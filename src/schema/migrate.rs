//! Checks the schema's version and migrates it, safely when replicas start together.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::Schema;
use super::script::{self, LATEST, OlderReplicas};
use crate::Error;
use crate::pg::lane::{ConnectionSource, NO_TRANSACTION_TIMEOUT, OwnConnection};
use crate::pg::{silence, translate};

/// How long the server has to say which version the schema is at.
const VERSION_DEADLINE: Duration = Duration::from_secs(10);

/// How long a migration may go without an answer, or a warning that says what it waits for.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

/// How often a migration looks whether the older replicas have gone, and says that they have not.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// The SQLSTATE with which an upgrade refuses to run beside older replicas.
const OLDER_REPLICAS_RUN: &str = "PF010";

/// Checks the schema, and migrates it if that is needed. With `None` it may not migrate.
pub(crate) async fn prepare(
    source: &ConnectionSource,
    schema: &Schema,
    migrate: Option<OlderReplicas>,
) -> Result<(), Error> {
    let connection = source.open("pgfleet migrate").await?;
    let found = version(&connection.client, schema).await?;
    let outcome = match (found, migrate) {
        (LATEST, _) => Ok(()),
        (_, None) => Err(behind(schema, found, "")),
        (_, Some(older)) => apply(&connection, schema, older).await.map_err(|error| match error {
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

/// Says so if a statement failed because a restore has taken the schema back to an older version,
/// or a later library has migrated it. It is not migrated from here, as that restore may still be under way.
pub(crate) async fn explain(source: &ConnectionSource, schema: &Schema, error: Error) -> Error {
    if matches!(error, Error::Unavailable(_)) {
        return error;
    }
    match prepare(source, schema, None).await {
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
    let drain = if found > 0 { " (with --drain if older replicas are running)" } else { "" };
    Error::Schema(format!(
        "schema {schema} {state} needs migration {}{why}; run `pgfleet migrate`{drain} as a role that may, \
         or apply the output of `pgfleet migrate --print{from}`",
        found + 1
    ))
}

async fn apply(
    connection: &OwnConnection,
    schema: &Schema,
    older: OlderReplicas,
) -> Result<(), Error> {
    // The idle time-out frees the locks from a replica that froze while it held them.
    let begin = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0;
         SET LOCAL idle_in_transaction_session_timeout = '20s'; {NO_TRANSACTION_TIMEOUT}"
    );
    let lock = "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('pgfleet migrate', 0))";
    loop {
        run(connection, &format!("{begin}; {lock}")).await?;
        let sql = match version(&connection.client, schema).await? {
            LATEST => return run(connection, "COMMIT").await.map(drop),
            0 => script::creation(schema),
            found => {
                // An upgrade may wait for hours. It takes the lock itself, and only while it tries.
                run(connection, "COMMIT").await?;
                let look = script::look_at_older_replicas(schema, older);
                await_older_replicas(connection, schema, &format!("{begin}; {look}; COMMIT"))
                    .await?;
                format!("{begin}; {}", script::upgrade(schema, found, older))
            }
        };
        match run(connection, &(sql + "COMMIT")).await {
            // One has started since the last look.
            Err(Error::Database { sqlstate, .. }) if sqlstate == OLDER_REPLICAS_RUN => {
                run(connection, "ROLLBACK").await?;
            }
            Err(error) => return Err(error),
            Ok(_) => {
                tracing::info!(schema = schema.name(), version = LATEST, "migrated the schema");
                return Ok(());
            }
        }
    }
}

/// Sends `look` until it names no replica.
async fn await_older_replicas(
    connection: &OwnConnection,
    schema: &Schema,
    look: &str,
) -> Result<(), Error> {
    let mut next_warning = Instant::now() + Duration::from_secs(1);
    while let Some(replicas) = run(connection, look).await? {
        if Instant::now() >= next_warning {
            tracing::warn!(schema = schema.name(), "the migration is waiting, as {replicas}");
            next_warning = Instant::now() + WARNING_INTERVAL;
        }
        sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}

/// Sends statements that may take any time, and returns their column `older_replicas`, if any.
async fn run(connection: &OwnConnection, sql: &str) -> Result<Option<String>, Error> {
    let silent = async { while timeout(LONGEST_SILENCE, connection.warned()).await.is_ok() {} };
    let answers = tokio::select! {
        answers = connection.client.simple_query(sql) => answers.map_err(translate)?,
        () = silent => return Err(Error::Unavailable(silence(LONGEST_SILENCE))),
    };
    Ok(answers.iter().find_map(|answer| match answer {
        SimpleQueryMessage::Row(row) => row.try_get("older_replicas").ok()?.map(str::to_owned),
        _ => None,
    }))
}

/// The schema's version, or 0 if it has none. One that is too new for this library is an error.
async fn version(client: &Client, schema: &Schema) -> Result<u32, Error> {
    let read = timeout(VERSION_DEADLINE, read_versions(client, schema))
        .await
        .map_err(|_| Error::Unavailable(silence(VERSION_DEADLINE)))?;
    let (server, found) = read.map_err(translate)?;
    if server < 140_000 {
        return Err(Error::Schema(format!(
            "the server is Postgres {}; pgfleet needs 14 or later",
            server / 10_000
        )));
    }
    if found.unsigned_abs() > LATEST {
        return Err(Error::Schema(format!(
            "schema {schema} is at version {found}, and this pgfleet knows version {LATEST}, so upgrade it"
        )));
    }
    Ok(found.unsigned_abs())
}

/// The server's version and the schema's.
async fn read_versions(
    client: &Client,
    schema: &Schema,
) -> Result<(i32, i32), tokio_postgres::Error> {
    // Reads the catalogs as tables, as the session's caches may be older than the lock.
    let sql = "SELECT pg_catalog.current_setting('server_version_num')::integer,
                      EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1 AND tablename = 'migration'),
                      EXISTS (SELECT FROM pg_catalog.pg_proc JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
                              WHERE nspname = $1 AND proname = '_schema_version')";
    let row = client.query_typed_one(sql, &[(&schema.name(), Type::TEXT)]).await?;
    let (server, has_table, has_function) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    let if_empty = match (has_table, has_function) {
        (false, _) => return Ok((server, 0)),
        (true, false) => "1".to_owned(),
        (true, true) => format!("({schema}._schema_version()).version"),
    };
    let sql = format!("SELECT coalesce(max(version), {if_empty}) FROM {schema}.migration");
    let row = client.query_typed_one(&sql, &[]).await?;
    Ok((server, row.try_get(0)?))
}
