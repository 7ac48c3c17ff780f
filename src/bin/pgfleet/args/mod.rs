//! The command line. Its doc comments are the help.

mod changing;
mod reading;

use std::time::Duration;

use clap::{Args, Parser, Subcommand};

pub use self::changing::*;
pub use self::reading::*;
use crate::text::parse_period;
use crate::{limits, mail, ui};

const EPILOGUE: &str = "\
Examples:
  pgfleet status --watch
  pgfleet top
  pgfleet runs sync acme
  pgfleet suspend sync acme --reason 'bad credentials'

Values:
  A duration is written as 500ms, 1.5s, '5 min', 1h30m or 1d. JSON is the text itself, or - for
  standard input, in UTF-8 or in UTF-16 with a byte order mark. Put -- before a key that begins with a dash.

Output:
  On a terminal, a table stops at 100 entries and its lines are cut to fit, unless it has only one.
  A pipe, a file and --json get everything. NO_COLOR turns colour off. Control characters are shown
  as escapes. A long listing is read page by page, and is not one snapshot.
  If a later page fails, the output stops short and the exit code is 3.

Exit codes:
  0  done
  1  no: check found a problem, the row or replica is missing or not ready, or a worker refused
  2  a bad argument
  3  could not tell: the database is out of reach, too slow, or refused, or an ask had no answer";

/// See and steer the background workers that pgfleet keeps running.
#[derive(Parser)]
#[command(name = "pgfleet", version, after_help = EPILOGUE)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: ConnectionArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionArgs {
    /// A connection string, as for psql [env: PGFLEET_DATABASE_URL, or else DATABASE_URL]
    ///
    /// `postgres://` leaves everything to the PG* variables. To read from a standby or as a read-only
    /// session, add target_session_attrs=any. PgBouncer in transaction mode works.
    #[arg(long, global = true, value_name = "URL")]
    pub database_url: Option<String>,
    /// The schema that the fleet lives in
    #[arg(long, global = true, env = "PGFLEET_SCHEMA", default_value = "pgfleet")]
    #[arg(hide_env_values = true)]
    pub schema: String,
    /// How long connecting, each statement, --wait and an ask may take. A migration may take longer
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = parse_period)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the fleet on one screen, with whatever is wrong first
    ///
    /// It prints the verdict of `check`, the replicas, and the rows of each kind by state. A stuck row counts
    /// under STUCK and under its state. RENEWED turns red when half of a replica's lease has passed.
    ///
    /// Some columns show only if the fleet uses them. LOAD is, for each kind, the weight that a replica holds
    /// divided by its SIZE, and "40 of 100" under a ceiling. SICK IN has the kinds that fail there clearly more
    /// than on other replicas. Once it has connected, --watch keeps trying through an outage.
    Status(Watch),
    /// Say what is wrong and what to do, and exit with 1 if work is not being done
    Check(Check),
    /// Show the slowest and the costliest rows, and how busy each replica and kind is
    ///
    /// MEAN and LONGEST are the time of the work: of each firing of a schedule, each batch of a cursor, each mail
    /// from its receipt to its answer, and any other pass. TIMED is how many those were. Ticks that found none of
    /// the first three do not count, nor do a long-running kind's passes. Work counts once it has ended, so use
    /// `status` to find a pass that hangs.
    ///
    /// THREADS is how many of the app's threads the passes kept busy, on average. A blocking call counts.
    /// Awaiting does not, nor does work in tasks that a pass spawns. LATE is how late a pass began, which grows
    /// when the app's runtime is busy or the kind is at its concurrency.
    ///
    /// Each replica stores a summary about every 10s, which names only its ten slowest and ten costliest rows of
    /// each kind. Rates cover the time up to the latest of those, or up to now if the replicas have stopped. What
    /// happened while a replica could not reach the database is missing here, but its failures are in `runs`.
    Top(Top),
    /// List recent failures and recoveries, and the runs of schedules and of rows that tick seldom
    ///
    /// With a limit, as on a terminal, it keeps the latest entries and sorts them by time. Otherwise it groups them by row.
    Runs(Runs),
    /// Serve the dashboard until Ctrl-C
    ///
    /// It always needs a login. With no PGFLEET_UI_PASSWORD it prints a link that logs you in until it stops.
    /// A password needs 12 characters or more, and goes with any user name, which is logged with each action.
    Ui(ui::Options),
    /// List the rows and their state
    ///
    /// EVERY is a schedule's expression, or any other row's poll rate. NEXT RUN is shown for schedules, failing
    /// rows and those that tick once a minute or less often. A single row is shown with its last error, even if
    /// it has recovered.
    Workers(Workers),
    /// List the rows that are retired
    Retired(Listing),
    /// List the replicas
    Replicas(Replicas),
    /// List the claims that live replicas hold
    Instances(Instances),
    /// List claims as they began and ended, the latest last
    History(History),
    /// List the checkpoints
    Checkpoints(Listing),
    /// List the cursors, and how many rows each has yet to deliver
    ///
    /// Counting needs SELECT on each followed table and USAGE on its schema, and a table whose schema the config
    /// does not name must be on this role's search path. A count stops at 100,000 rows or after 2s, and after three
    /// time-outs on one table its other cursors are not counted. Such a cursor shows ? and the reason; add --key
    /// to see that in full.
    Cursors(Listing),
    /// List the shared limits, with their use, waiters and pause
    Limits(limits::Listing),
    /// Set, pause or remove a shared limit
    #[command(subcommand)]
    Limit(limits::Command),
    /// Create a row, or set the given fields of one that exists
    ///
    /// For a schedule, it refuses a config that would fail or never fire, and prints the next three firings.
    /// Like `wake`, `fire` and `tell`, it succeeds for a row that cannot run now, and says why on standard error.
    /// To say that no replica can take it, it needs SELECT on worker_state.
    Declare(Declare),
    /// Stop rows, and keep their checkpoints, mail and runs until they are declared again
    #[command(override_usage = "pgfleet retire [OPTIONS] <KIND> <KEY | --all>")]
    Retire {
        #[command(flatten)]
        rows: Rows,
    },
    /// Delete rows, also retired ones, with their checkpoints and mail
    #[command(override_usage = "pgfleet remove [OPTIONS] <KIND> <KEY | --all --confirm COUNT>")]
    Remove {
        #[command(flatten)]
        rows: Rows,
        /// How many rows --all is to remove. Any other number removes none
        #[arg(long, value_name = "COUNT", conflicts_with = "key")]
        confirm: Option<u64>,
    },
    /// Stop rows until they are resumed
    #[command(override_usage = "pgfleet suspend [OPTIONS] <KIND> <KEY | --all>")]
    Suspend {
        #[command(flatten)]
        rows: Rows,
        /// Say why. With --all, rows that are already suspended keep their own reason
        #[arg(long)]
        reason: Option<String>,
        /// Return only when their instances have stopped
        #[arg(long)]
        wait: bool,
    },
    /// Let suspended rows run again
    #[command(override_usage = "pgfleet resume [OPTIONS] <KIND> <KEY | --all>")]
    Resume {
        #[command(flatten)]
        rows: Rows,
        /// Only rows that were suspended for exactly this reason
        #[arg(long)]
        reason: Option<String>,
    },
    /// Give rows one extra tick now
    ///
    /// A wake is kept until the row runs.
    #[command(override_usage = "pgfleet wake [OPTIONS] <KIND> <KEY | --all>")]
    Wake {
        #[command(flatten)]
        rows: Rows,
    },
    /// Give schedules one extra firing now
    ///
    /// It is refused for a row that is not a schedule, or has 100 requests waiting.
    #[command(override_usage = "pgfleet fire [OPTIONS] <KIND> <KEY | --all>")]
    Fire {
        #[command(flatten)]
        rows: Rows,
        /// Makes it safe to send again: a row fires only once for this key
        #[arg(long, value_name = "TEXT")]
        idempotency_key: Option<String>,
    },
    /// Withdraw the extra firings that were asked for and have not committed
    #[command(override_usage = "pgfleet withdraw-firings [OPTIONS] <KIND> <KEY | --all>")]
    WithdrawFirings {
        #[command(flatten)]
        rows: Rows,
    },
    /// Send a row's worker mail, and print its id
    Tell(mail::Tell),
    /// Cancel a row's timer
    CancelTimer(mail::Timer),
    /// Send a row's worker mail, and print its reply as JSON. It waits for --timeout
    ///
    /// Ctrl-C withdraws it. The exit code is 1 if the worker refuses, or the row is missing, suspended, unserved
    /// or has a full mailbox.
    Ask(mail::Message),
    /// List mail, set it aside, send it again or drop it
    #[command(subcommand)]
    Mail(mail::Command),
    /// Move one running row to another replica, with its checkpoint
    Move(Move),
    /// Change the number of a cursor's shards, with no row lost or delivered twice
    ///
    /// It waits up to a minute beyond --timeout for the old shards to stop.
    Reshard(Reshard),
    /// Have a cursor and all its shards deliver their rows again
    Rewind(Rewind),
    /// Make a replica hand its rows over, and claim no more until it restarts
    Drain {
        /// Its name, as in `pgfleet replicas`
        replica: String,
        /// Return only when it holds no row
        #[arg(long)]
        wait: bool,
    },
    /// Read, set or clear one checkpoint
    ///
    /// `set` and `clear` print the value that they replace. Run `suspend --wait` before them, and `resume` after.
    #[command(subcommand)]
    Checkpoint(Checkpoint),
    /// Create or update the schema. No other command does
    ///
    /// An upgrade waits for the old version's replicas, and for transactions that block it, and names them.
    Migrate {
        /// Print the SQL, to run in one transaction, and connect to nothing
        #[arg(long)]
        print: bool,
        /// Print the SQL that upgrades a schema of this version. Version 0 is no schema
        #[arg(long, value_name = "VERSION", default_value_t = 0, requires = "print")]
        from: u32,
        /// Ask the replicas of an older version to drain, and migrate once they hold nothing. Without
        /// this, it waits until they have stopped
        #[arg(long, conflicts_with = "print")]
        drain: bool,
    },
}
