//! The arguments of the commands that only read.

use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use pgfleet::inspect::{ClaimChange, Outcome, ReplicaState, State, Timestamp, WaitReason};

use crate::text::{Since, parse_duration, parse_period, parse_since};

#[derive(Args)]
pub struct Watch {
    /// Keep it up to date until Ctrl-C
    #[arg(long, short)]
    pub watch: bool,
    /// The pause between two updates
    #[arg(long, value_name = "DURATION", default_value = "2s", requires = "watch")]
    #[arg(value_parser = parse_period)]
    pub interval: Duration,
    /// Print a JSON object, on one line for each update
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Check {
    /// Overlook a problem until it has lasted this long, so that a handoff pages nobody
    ///
    /// It counts from a row's `since`, the start of a stuck pass, or when mail was set aside.
    /// A silent replica is then only a warning. It does not excuse replicas that keep dying.
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    pub grace: Duration,
    /// Overlook a failing row while it waits for the retry time that its error named
    ///
    /// That lasts until its next try, and at most 5 minutes beyond that time. A row that fails with RetryAfter
    /// every time is overlooked for as long as that goes on.
    #[arg(long)]
    pub allow_retry_after: bool,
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
    #[arg(long, value_delimiter = ',', value_parser = one_of(State::ALL, State::as_str))]
    pub state: Vec<State>,
    /// Only rows whose pass or constructor is overlong
    #[arg(long)]
    pub stuck: bool,
    /// Only rows that are stuck, failing, short or unserved
    #[arg(long)]
    pub problems: bool,
    /// Only rows that wait for a holder for these reasons, with commas between them
    #[arg(long, value_delimiter = ',', value_name = "REASON")]
    #[arg(value_parser = one_of(WaitReason::ALL, WaitReason::as_str))]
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
    #[arg(value_parser = one_of(ReplicaState::ALL, ReplicaState::as_str))]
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
    #[arg(long, value_delimiter = ',', value_parser = one_of(ClaimChange::ALL, ClaimChange::as_str))]
    pub event: Vec<ClaimChange>,
    /// Only this far back, as in 15m or 2026-03-02T03:04:05Z
    #[arg(long, value_name = "DURATION|TIME", value_parser = parse_since)]
    pub since: Option<Since>,
}

#[derive(Args)]
pub struct Runs {
    /// The same as --kind
    #[arg(value_name = "KIND", conflicts_with = "kind")]
    pub row_kind: Option<String>,
    /// The same as --key
    #[arg(value_name = "KEY", conflicts_with_all = ["key", "key_prefix"])]
    pub row_key: Option<String>,
    #[command(flatten)]
    pub listing: Listing,
    /// Only what happened on this replica
    #[arg(long)]
    pub replica: Option<String>,
    /// Only these outcomes, with commas between them
    #[arg(long, value_delimiter = ',', value_parser = one_of(Outcome::ALL, Outcome::as_str))]
    pub outcome: Vec<Outcome>,
    /// Only this far back, as in 12h or 2026-03-02T03:04:05Z
    #[arg(long, value_name = "DURATION|TIME", value_parser = parse_since)]
    pub since: Option<Since>,
}

#[derive(Args)]
pub struct Top {
    /// How far back to look, up to 1h
    #[arg(long, value_name = "DURATION|TIME", default_value = "5m", value_parser = within_an_hour)]
    pub since: Duration,
    /// Only this kind
    #[arg(long)]
    pub kind: Option<String>,
    /// Only this replica
    #[arg(long)]
    pub replica: Option<String>,
    /// How many rows each of the two rankings has at most
    #[arg(long, value_name = "COUNT", default_value_t = 10)]
    pub limit: u32,
    #[command(flatten)]
    pub output: Watch,
}

/// Reads one of the words of a view, which the help then lists.
pub fn one_of<W>(
    all: &[W],
    word: fn(W) -> &'static str,
) -> impl TypedValueParser<Value = W> + use<W>
where
    W: FromStr<Err = pgfleet::Error> + Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(all.iter().copied().map(word)).try_map(|word| word.parse::<W>())
}

fn within_an_hour(text: &str) -> Result<Duration, String> {
    let age = match parse_since(text)? {
        Since::Age(age) => age,
        Since::Time(time) => Duration::try_from(Timestamp::now().duration_since(time))
            .map_err(|_| "that time has not come yet")?,
    };
    match age.as_millis() {
        0 => Err("it must be at least 1ms".into()),
        1..=3_600_000 => Ok(age),
        _ => Err("timings are kept for 1h".into()),
    }
}

pub fn limit(text: &str) -> Result<Limit, String> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Limit::AtMost(count)),
        _ if text == "all" => Ok(Limit::All),
        _ => Err("give a number from 1, or `all`".into()),
    }
}
