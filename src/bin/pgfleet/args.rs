//! The command line. Its doc comments are the help.

use std::io::Read;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use jiff::{Span, SpanRelativeTo};
use pgfleet::Target;
use serde_json::value::RawValue;

use crate::failure::Failure;
use crate::placement::WaitReason;
use crate::records::{ReplicaState, State};

const EPILOGUE: &str = "\
Examples:
  pgfleet status --watch
  pgfleet workers --state failing,short,unserved
  pgfleet suspend sync acme --reason 'bad credentials'

Exit codes:
  0  done
  1  no: check found a problem, or the row or replica is missing or not ready
  2  a bad argument
  3  could not tell: the database is out of reach, too slow, or refused";

/// See and steer the background workers that pgfleet keeps running.
#[derive(Parser)]
#[command(name = "pgfleet", version, after_help = EPILOGUE)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// A connection string, as for psql [env: PGFLEET_DATABASE_URL, or else DATABASE_URL]
    #[arg(long, global = true, value_name = "URL")]
    pub database_url: Option<String>,
    /// The schema that the fleet lives in
    #[arg(long, global = true, env = "PGFLEET_SCHEMA", default_value = "pgfleet")]
    #[arg(hide_env_values = true)]
    pub schema: String,
    /// How long connecting, each statement and --wait may take. A migration may take longer
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = period)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the fleet on one screen, with whatever is wrong first
    Status(Status),
    /// Exit with 1 if a row is failing, short of its target or unserved
    Check(Check),
    /// List the rows and their state
    Workers(Workers),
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
    /// Create a row, or set the given fields of one that exists
    Declare(Declare),
    /// Delete rows and their checkpoints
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
    },
    /// Move one running row to another replica, with its checkpoint
    Move(Move),
    /// Change the number of a cursor's shards, with no row lost or delivered twice
    Reshard(Reshard),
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
    },
}

#[derive(Args)]
pub struct Status {
    /// Keep it up to date until Ctrl-C
    #[arg(long, short)]
    pub watch: bool,
    /// The pause between two updates
    #[arg(long, value_name = "DURATION", default_value = "2s", requires = "watch")]
    #[arg(value_parser = period)]
    pub interval: Duration,
    /// Print a JSON object, on one line for each update
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Check {
    /// Overlook a problem until it has lasted this long, so that a handoff pages nobody
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration)]
    pub grace: Duration,
    /// Only rows of this kind. It is a problem if there are none
    #[arg(long)]
    pub kind: Option<String>,
    /// Only rows in this scope or below it. It is a problem if there are none
    #[arg(long)]
    pub scope: Option<String>,
}

#[derive(Args)]
pub struct Listing {
    /// Only this kind
    #[arg(long)]
    pub kind: Option<String>,
    /// Only this key
    #[arg(long)]
    pub key: Option<String>,
    /// Only keys that begin with this
    #[arg(long, value_name = "TEXT", conflicts_with = "key")]
    pub key_prefix: Option<String>,
    /// At most this many, or `all` [default: 100 for a table on a terminal, otherwise all]
    #[arg(long, value_name = "COUNT", value_parser = limit)]
    pub limit: Option<Limit>,
    /// Print a JSON array of objects
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy)]
pub enum Limit {
    AtMost(u32),
    All,
}

#[derive(Args)]
pub struct Workers {
    #[command(flatten)]
    pub listing: Listing,
    /// Only these states, with commas between them
    #[arg(long, value_delimiter = ',')]
    pub state: Vec<State>,
    /// Only rows that wait for a holder for these reasons, with commas between them
    #[arg(long, value_delimiter = ',', value_name = "REASON")]
    pub wait_reason: Vec<WaitReason>,
    /// Only this scope and those below it
    #[arg(long)]
    pub scope: Option<String>,
    /// Only rows that this replica holds
    #[arg(long)]
    pub replica: Option<String>,
}

#[derive(Args)]
pub struct Replicas {
    /// Only those that run this kind
    #[arg(long)]
    pub kind: Option<String>,
    /// Only these states, with commas between them
    #[arg(long, value_delimiter = ',')]
    pub state: Vec<ReplicaState>,
    /// Only this scope and those below it
    #[arg(long)]
    pub scope: Option<String>,
    /// Print a JSON array of objects
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Instances {
    #[command(flatten)]
    pub listing: Listing,
    /// Only this replica
    #[arg(long)]
    pub replica: Option<String>,
}

#[derive(Args)]
pub struct History {
    #[command(flatten)]
    pub listing: Listing,
    /// Only this replica
    #[arg(long)]
    pub replica: Option<String>,
    /// Only these events, with commas between them
    #[arg(long, value_delimiter = ',')]
    pub event: Vec<Event>,
    /// Only this far back, as in 15m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub since: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Event {
    Claimed,
    Released,
    Expired,
}

#[derive(Args)]
pub struct Declare {
    /// Which code runs the row
    pub kind: String,
    /// Its name within the kind
    pub key: String,
    /// The time between two ticks, as in 500ms, '5 min' or 1d [new row: 1s]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    pub poll_rate: Option<Duration>,
    /// How many replicas run it at once, or `no-limit` for one on each [new row: 1]
    #[arg(long, value_name = "COUNT", value_parser = target)]
    pub target: Option<Target>,
    /// A path such as eu/orders [new row: the root, '']
    #[arg(long)]
    pub scope: Option<String>,
    /// A label that its holder must have. Repeat it for several; they replace those that it had
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    pub requires: Vec<(String, String)>,
    /// Let it run whatever a replica's labels are, as a new row does
    #[arg(long, conflicts_with = "requires")]
    pub requires_nothing: bool,
    /// Its cost against other rows of its kind, from 1 to 1000000 [new row: 1]
    #[arg(long)]
    pub weight: Option<u32>,
    /// The whole config as JSON, or - to read it from standard input [new row: {}]
    #[arg(long, value_name = "JSON")]
    pub config: Option<String>,
    /// Leave a row that exists as it is
    #[arg(long)]
    pub if_absent: bool,
}

#[derive(Args)]
pub struct Move {
    /// The row's kind
    pub kind: String,
    /// The row's key
    pub key: String,
    /// The replica's name [default: the eligible one that would have the lowest load]
    #[arg(long, value_name = "REPLICA")]
    pub to: Option<String>,
    /// Return only when the other replica holds it
    #[arg(long)]
    pub wait: bool,
}

#[derive(Args)]
pub struct Reshard {
    /// The cursor's kind
    pub kind: String,
    /// Its name, if its shards' keys are NAME/0, NAME/1 and so on, or the key of an unsharded one
    pub name: String,
    /// How many shards it is to have
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub of: u32,
    /// The column whose hash picks a row's shard [default: the one that it has]
    #[arg(long, value_name = "COLUMN")]
    pub by: Option<String>,
}

/// A forgotten key must never select the whole kind, so that takes `--all`.
#[derive(Args)]
pub struct Rows {
    /// The kind
    pub kind: String,
    /// The key of one row
    #[arg(required_unless_present = "all")]
    pub key: Option<String>,
    /// Every row of the kind, in place of a key
    #[arg(long, conflicts_with = "key")]
    pub all: bool,
    /// Succeed even if there is no such row
    #[arg(long)]
    pub if_exists: bool,
}

#[derive(Subcommand)]
pub enum Checkpoint {
    /// Print it as JSON
    Get(Slot),
    /// Replace it. The row must be suspended, and its instances stopped
    Set {
        #[command(flatten)]
        slot: Slot,
        /// The new value as JSON, or - to read it from standard input
        #[arg(value_name = "JSON", allow_negative_numbers = true)]
        value: String,
    },
    /// Delete it. The row must be suspended, and its instances stopped
    Clear(Slot),
}

#[derive(Args)]
pub struct Slot {
    /// The row's kind
    pub kind: String,
    /// The row's key
    pub key: String,
    /// Which slot, on a row whose target is above 1
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(i32).range(0..10_000))]
    pub slot: i32,
}

/// The word that names `value` on the command line, which is also its word in the views.
pub fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Reads a JSON argument. It may hold credentials, so an error does not quote it, as clap's would.
pub fn json(name: &str, mut text: String) -> Result<Box<RawValue>, Failure> {
    if text == "-" {
        text.clear();
        std::io::stdin().read_to_string(&mut text).map_err(|error| {
            Failure::Usage(format!("cannot read {name} from standard input: {error}"))
        })?;
    }
    serde_json::from_str(&text)
        .map_err(|error| Failure::Usage(format!("{name} is not valid JSON: {error}")))
}

fn duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let span: Span = text.trim().parse().map_err(|_| "write it as in 500ms, '5 min' or 1d")?;
    let signed = span.to_duration(SpanRelativeTo::days_are_24_hours());
    let signed = signed.map_err(|_| "months and years vary in length; write it in days")?;
    let duration = Duration::try_from(signed).map_err(|_| "it is negative")?;
    if duration > Duration::from_secs(366 * 24 * 3600) {
        return Err("the limit is 366 days".into());
    }
    Ok(duration)
}

fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|period| period.as_millis() > 0)
        .ok_or_else(|| "it must be at least 1ms".into())
}

fn label(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write it as in region=eu")?;
    if value.split(',').skip(1).any(|part| part.contains('=')) {
        return Err("give each label its own --requires".into());
    }
    Ok((name.into(), value.into()))
}

fn limit(text: &str) -> Result<Limit, String> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Limit::AtMost(count)),
        _ if text == "all" => Ok(Limit::All),
        _ => Err("give a number from 1, or `all`".into()),
    }
}

fn target(text: &str) -> Result<Target, String> {
    match text.parse() {
        Ok(count) => Ok(Target::Replicas(count)),
        _ if text == "no-limit" => Ok(Target::NoLimit),
        _ => Err("give a number from 0 to 10000, or `no-limit`".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        let typed = [("500ms", 500), ("5 min", 300_000), ("1d", 86_400_000), ("1.5s", 1500)];
        for (text, millis) in typed.into_iter().chain([("1h30m", 5_400_000), ("0", 0)]) {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["5", "", "soon", "-1s", "1 month", "367d"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
