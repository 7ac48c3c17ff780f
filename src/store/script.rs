//! The SQL that creates the schema, or brings it up to date.
//!
//! Functions keep the search path that they were created under, so only the script's first lines
//! name the schema.

use super::Schema;
use super::lane::NO_TRANSACTION_TIMEOUT;
use crate::Error;

/// The schema's version once this library has migrated it.
pub(super) const LATEST: u32 = 2;

/// The oldest version whose library still works with the latest schema.
const COMPATIBLE_FROM: u32 = 1;

/// The functions that the tables' defaults and constraints call.
const BEFORE_TABLES: &str =
    concat!(include_str!("sql/identity.sql"), "\n", include_str!("sql/labels.sql"));

const TABLES: &str = include_str!("sql/tables.sql");

/// The other functions, the triggers and the views. Every migration applies them afresh.
const DEFINITIONS: [&str; 22] = [
    include_str!("sql/encoding.sql"),
    include_str!("sql/rows.sql"),
    include_str!("sql/feed.sql"),
    include_str!("sql/schedules.sql"),
    include_str!("sql/leases.sql"),
    include_str!("sql/sessions.sql"),
    include_str!("sql/placement.sql"),
    include_str!("sql/claims.sql"),
    include_str!("sql/runs.sql"),
    include_str!("sql/reports.sql"),
    include_str!("sql/fence.sql"),
    include_str!("sql/checkpoints.sql"),
    include_str!("sql/progress.sql"),
    include_str!("sql/mail.sql"),
    include_str!("sql/asks.sql"),
    include_str!("sql/tidy.sql"),
    include_str!("sql/reconcile.sql"),
    include_str!("sql/audit.sql"),
    include_str!("sql/for_0_1_0.sql"),
    include_str!("sql/views.sql"),
    include_str!("sql/survey.sql"),
    include_str!("sql/grants.sql"),
];

/// A change to the tables and their data. A released one never changes.
struct Migration {
    version: u32,
    /// What may take long. It runs before any migration's `locked`, while leases are renewed.
    slow: &'static str,
    /// What needs the locks that keep renewals waiting.
    locked: &'static str,
}

const MIGRATIONS: [Migration; LATEST as usize - 1] = [Migration {
    version: 2,
    slow: include_str!("migrations/0002/slow.sql"),
    locked: include_str!("migrations/0002/locked.sql"),
}];

/// The SQL that creates pgfleet's schema from nothing, for teams that apply their own migrations.
///
/// It must run in one transaction, as with `psql --single-transaction`. Replicas can then start
/// with [`Builder::migrate(false)`](crate::Builder::migrate).
pub fn migration_sql(schema: &str) -> Result<String, Error> {
    migration_sql_from(schema, 0)
}

/// The SQL that brings pgfleet's schema from `version` to this library's. Version 0 is no schema,
/// as for [`migration_sql`]. The highest `version` in the table `migration` is the one to give.
///
/// An upgrade is safe under running replicas, and does nothing to a schema that has had it. Give it
/// a transaction of its own: lease renewals wait from its last step until that commits.
pub fn migration_sql_from(schema: &str, version: u32) -> Result<String, Error> {
    let schema = Schema::new(schema)?;
    match version {
        0 => Ok(creation(&schema)),
        1..LATEST => Ok(upgrade(&schema, version)),
        LATEST => Ok(format!("-- Version {LATEST} is the latest, so there is nothing to do.\n")),
        _ => Err(Error::Invalid(format!(
            "there is no SQL from version {version}: this pgfleet knows the schema up to version {LATEST}"
        ))),
    }
}

pub(super) fn creation(schema: &Schema) -> String {
    // CREATE SCHEMA IF NOT EXISTS needs a right on the database even when the schema exists.
    format!(
        "SET LOCAL search_path = {schema};\n\
         DO $$ BEGIN\n    \
             IF current_schema() IS NULL THEN\n        \
                 EXECUTE 'CREATE SCHEMA ' || current_setting('search_path');\n    \
             END IF;\n\
         END $$;\n\
         SET LOCAL search_path = {schema}, pg_temp;\n\n\
         {BEFORE_TABLES}\n{TABLES}\n{}\n{}\
         SET LOCAL search_path TO DEFAULT;\n",
        DEFINITIONS.join("\n"),
        record_versions(),
    )
}

pub(super) fn upgrade(schema: &Schema, from: u32) -> String {
    let due = || MIGRATIONS.iter().filter(|migration| migration.version > from);
    let slow: Vec<_> = due().map(|migration| migration.slow).collect();
    let versions = record_versions();
    let locked: Vec<_> = std::iter::once(BEFORE_TABLES)
        .chain(due().map(|migration| migration.locked))
        .chain(DEFINITIONS)
        .chain([&*versions])
        .collect();
    let upgrade = include_str!("migrations/upgrade.sql")
        .replace("{latest}", &LATEST.to_string())
        .replace("{slow}", &slow.join("\n"))
        .replace("{locked}", &locked.join("\n"));
    // The idle time-out frees the locks from a client that does not go on to commit.
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;\n\
         SET LOCAL search_path = {schema}, pg_temp;\n\
         SET LOCAL statement_timeout = 0;\n\
         {NO_TRANSACTION_TIMEOUT};\n\
         SET LOCAL idle_in_transaction_session_timeout = '3s';\n\n\
         {upgrade}\
         SET LOCAL search_path TO DEFAULT;\n"
    )
}

fn record_versions() -> String {
    format!(
        "-- The table `migration` is empty in a schema that was dumped without its data. This is not.\n\
         CREATE OR REPLACE FUNCTION _schema_version(OUT version integer, OUT compatible_from integer)\n\
         LANGUAGE sql IMMUTABLE AS 'SELECT {LATEST}, {COMPATIBLE_FROM}';\n\
         GRANT EXECUTE ON FUNCTION _schema_version TO PUBLIC;\n\
         INSERT INTO migration (version, compatible_from)\n\
         SELECT version, least(version, {COMPATIBLE_FROM}) FROM generate_series(1, {LATEST}) AS version \
         ON CONFLICT DO NOTHING;\n"
    )
}
