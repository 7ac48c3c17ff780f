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
    Status(Watch),
    /// Exit with 1 if a row is stuck, failing, short of its target or unserved, mail is set aside, or replicas keep dying
    Check(Check),
    /// Show the slowest and the costliest rows, and how busy each replica and kind is
    Top(Top),
    /// List recent failures and recoveries, and the runs of schedules and of rows that tick seldom
    Runs(Runs),
    /// Serve the dashboard until Ctrl-C
    Ui(ui::Options),
    /// List the rows and their state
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
    Cursors(Listing),
    /// List the shared limits, with their use, waiters and pause
    Limits(limits::Listing),
    /// Set, pause or remove a shared limit
    #[command(subcommand)]
    Limit(limits::Command),
    /// Create a row, or set the given fields of one that exists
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
    #[command(override_usage = "pgfleet wake [OPTIONS] <KIND> <KEY | --all>")]
    Wake {
        #[command(flatten)]
        rows: Rows,
    },
    /// Give schedules one extra firing now
    #[command(override_usage = "pgfleet fire [OPTIONS] <KIND> <KEY | --all>")]
    Fire {
        #[command(flatten)]
        rows: Rows,
        /// Makes it safe to send again: a row fires only once for this key
        #[arg(long, value_name = "TEXT")]
        idempotency_key: Option<String>,
    },
    /// Withdraw the extra firings that were asked for and have not committed
    #[command(override_usage = "pgfleet withdraw [OPTIONS] <KIND> <KEY | --all>")]
    Withdraw {
        #[command(flatten)]
        rows: Rows,
    },
    /// Send a row's worker mail, and print its id
    Tell(mail::Tell),
    /// Cancel a row's timer
    CancelTimer(mail::Timer),
    /// Send a row's worker mail, and print its reply as JSON. It waits for --timeout
    Ask(mail::Message),
    /// List mail, set it aside, send it again or drop it
    #[command(subcommand)]
    Mail(mail::Command),
    /// Move one running row to another replica, with its checkpoint
    Move(Move),
    /// Change the number of a cursor's shards, with no row lost or delivered twice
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
    #[command(subcommand)]
    Checkpoint(Checkpoint),
    /// Create or update the schema. No other command does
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
