//! The SQL that creates the schema, or brings it up to date.

use postgres_protocol::escape::escape_literal;

use super::Schema;
use crate::Error;

/// The schema's version once this library has migrated it. It works with no other.
pub(crate) const LATEST: u32 = 3;

/// The functions that the tables' defaults and constraints call.
const BEFORE_TABLES: &str =
    concat!(include_str!("sql/identity.sql"), "\n", include_str!("sql/labels.sql"));

const TABLES: &str = include_str!("sql/tables.sql");

/// The other functions, the triggers and the views. Every migration applies them afresh.
const DEFINITIONS: &[&str] = &[
    include_str!("sql/encoding.sql"),
    include_str!("sql/rows.sql"),
    include_str!("sql/retired.sql"),
    include_str!("sql/on_demand.sql"),
    include_str!("sql/feed.sql"),
    include_str!("sql/schedules.sql"),
    include_str!("sql/cursors.sql"),
    include_str!("sql/leases.sql"),
    include_str!("sql/sessions.sql"),
    include_str!("sql/loads.sql"),
    include_str!("sql/fence.sql"),
    include_str!("sql/claims.sql"),
    include_str!("sql/moves.sql"),
    include_str!("sql/reports.sql"),
    include_str!("sql/checkpoints.sql"),
    include_str!("sql/progress.sql"),
    include_str!("sql/keys.sql"),
    include_str!("sql/timers.sql"),
    include_str!("sql/sending.sql"),
    include_str!("sql/mail.sql"),
    include_str!("sql/tries.sql"),
    include_str!("sql/copies.sql"),
    include_str!("sql/set_aside.sql"),
    include_str!("sql/rewind.sql"),
    include_str!("sql/asks.sql"),
    include_str!("sql/rows_from.sql"),
    include_str!("sql/limits.sql"),
    include_str!("sql/tidy.sql"),
    include_str!("sql/reconcile.sql"),
    include_str!("sql/views.sql"),
    include_str!("sql/survey.sql"),
    include_str!("sql/dashboard.sql"),
    include_str!("sql/settings.sql"),
];

/// The changes to the tables and their data, from version 2 on. A released one never changes its effect.
const MIGRATIONS: [&str; LATEST as usize - 1] =
    [include_str!("migrations/0002.sql"), include_str!("migrations/0003.sql")];

/// What an upgrade does about the running replicas of an older version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OlderReplicas {
    /// It runs only once they have all stopped.
    Await,
    /// It asks them to drain, and runs once they hold nothing.
    Drain,
}

/// The SQL that creates pgfleet's schema from nothing, for teams that apply their own migrations.
///
/// It runs only inside a transaction, as with `psql --single-transaction`. Replicas can then start
/// with [`Builder::migrate(false)`](crate::Builder::migrate).
pub fn migration_sql(schema: &str) -> Result<String, Error> {
    migration_sql_from(schema, 0)
}

/// The SQL that brings pgfleet's schema from `version` to this library's. Version 0 is no schema,
/// as for [`migration_sql`]. The highest `version` in the table `migration` is the one to give.
///
/// An upgrade fails, and names them, while replicas of an older version are running. It does nothing
/// to a schema that has had it.
///
/// The rest holds for every upgrade, whether this SQL, a replica or `pgfleet migrate` makes it:
///
/// - It waits for open transactions that use pgfleet's tables, and holds no lock meanwhile. Every 10 s a warning
///   names them, with their age if its role may see that in `pg_stat_activity`.
/// - It asks for its locks for at most 0.7 s at a time. So it cannot finish while such transactions keep overlapping
///   that each last longer than that.
/// - It ends a frozen replica's transaction if it logs in as the same role, or is a member of `pg_signal_backend`.
/// - The claims of an old replica that crashed end with the reason `upgrade` in the history.
/// - A message that an old process sends either takes full effect or fails.
pub fn migration_sql_from(schema: &str, version: u32) -> Result<String, Error> {
    let schema = Schema::new(schema)?;
    match version {
        0 => Ok(creation(&schema)),
        1..LATEST => Ok(upgrade(&schema, version, OlderReplicas::Await)),
        LATEST => Ok(format!("-- Version {LATEST} is the latest, so there is nothing to do.\n")),
        _ => Err(Error::Invalid(format!(
            "there is no SQL from version {version}: this pgfleet knows the schema up to version {LATEST}"
        ))),
    }
}

pub(crate) fn creation(schema: &Schema) -> String {
    let definitions = [BEFORE_TABLES, TABLES, &definitions()].join("\n");
    framed(schema, &include_str!("migrations/create.sql").replace("{definitions}", &definitions))
}

pub(crate) fn upgrade(schema: &Schema, from: u32, older: OlderReplicas) -> String {
    let due = (2..).zip(MIGRATIONS).filter(|&(version, _)| version > from).map(|(_, sql)| sql);
    let migrations: Vec<_> = std::iter::once(BEFORE_TABLES).chain(due).collect();
    let work = with_latest(include_str!("migrations/upgrade.sql"))
        .replace("{from}", &from.to_string())
        .replace("{older_replicas}", &find_older_replicas(older))
        .replace("{migrations}", &migrations.join("\n"))
        .replace("{definitions}", &definitions());
    format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED;\n{}", framed(schema, &work))
}

/// Statements whose column `older_replicas` says which replicas an upgrade must wait for. They run as the
/// schema's owner, so a role that could not go on to migrate is refused before it drains anything.
pub(crate) fn look_at_older_replicas(schema: &Schema, older: OlderReplicas) -> String {
    let drain = match older {
        OlderReplicas::Await => String::new(),
        OlderReplicas::Drain => with_latest(include_str!("migrations/drain.sql")),
    };
    format!(
        "SET LOCAL search_path = {schema}, pg_temp;
         DO $$ BEGIN
             PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = to_regclass('lease');
         END $$;
         {drain}; {}",
        find_older_replicas(older)
    )
}

fn find_older_replicas(older: OlderReplicas) -> String {
    with_latest(include_str!("migrations/older_replicas.sql"))
        .replace("{drained_may_stay}", &(older == OlderReplicas::Drain).to_string())
}

/// Puts PL/pgSQL into the statements that check for a transaction, and keep the caller's settings.
fn framed(schema: &Schema, work: &str) -> String {
    with_latest(include_str!("migrations/frame.sql")).replace("{work}", work).replacen(
        "{schema}",
        &escape_literal(schema.name()),
        1,
    )
}

fn definitions() -> String {
    let internal_functions: Vec<_> = (DEFINITIONS.iter().chain([&BEFORE_TABLES]))
        .flat_map(|sql| sql.lines().filter(|line| !line.contains("RETURNS trigger")))
        .filter_map(|line| {
            Some(line.strip_prefix("CREATE OR REPLACE FUNCTION ")?.split_once('(')?.0)
        })
        .filter(|name| name.starts_with('_'))
        .collect();
    let grants = include_str!("sql/grants.sql")
        .replace("{internal_functions}", &internal_functions.join(",\n    "));
    [DEFINITIONS.join("\n"), grants, with_latest(include_str!("migrations/version.sql"))].join("\n")
}

fn with_latest(sql: &str) -> String {
    sql.replace("{latest}", &LATEST.to_string())
}
