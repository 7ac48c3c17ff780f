//! The arguments of the commands that change things.

use std::io::Read;
use std::time::Duration;

use clap::{Args, Subcommand};
use pgfleet::Target;
use serde_json::value::RawValue;

use crate::failure::Failure;
use crate::text::{parse_period, parse_target};

#[derive(Args)]
pub struct Declare {
    /// Which code runs the row
    pub kind: String,
    /// Its name within the kind
    pub key: String,
    /// The time between two ticks, as in 500ms, '5 min' or 1d [new row: 1s]
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    pub poll_rate: Option<Duration>,
    /// How many replicas run it at once, or `no-limit` for one on each [new row: 1]
    #[arg(long, value_name = "COUNT", value_parser = parse_target)]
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
    /// Return only when the other replica holds it. It fails if the row comes back, or goes elsewhere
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

#[derive(Args)]
pub struct Rewind {
    /// The cursor's kind
    pub kind: String,
    /// Its name, if its shards' keys are NAME/0, NAME/1 and so on, or the key of an unsharded one
    pub name: String,
    /// Only the rows above this id [default: all]
    #[arg(long, value_name = "ID", allow_negative_numbers = true, conflicts_with = "truncate")]
    pub after_id: Option<i64>,
    /// Empty this table in the same transaction, to rebuild a projection. Repeat it for several.
    /// Emptying one separately, before or after, would double or lose rows
    #[arg(long, value_name = "TABLE")]
    pub truncate: Vec<String>,
    /// Go on with the rows that are left, even if some were deleted
    #[arg(long)]
    pub despite_pruning: bool,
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

/// Reads a JSON argument. It may hold credentials, so an error does not quote it, as clap's would.
pub fn json(name: &str, argument: String) -> Result<Box<RawValue>, Failure> {
    let mut bytes = argument.into_bytes();
    if bytes == b"-" {
        bytes.clear();
        std::io::stdin().read_to_end(&mut bytes).map_err(|error| {
            Failure::Usage(format!("cannot read {name} from standard input: {error}"))
        })?;
    }
    // A byte order mark picks UTF-8 or UTF-16.
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let refuse = |why: &str| Err(Failure::Usage(format!("{name} {why}")));
    if text.contains('\0') {
        return refuse(
            "holds a NUL byte; if it is UTF-16 with no byte order mark, save it as UTF-8",
        );
    } else if is_malformed {
        return refuse(&format!("is not valid {}; save it as UTF-8", encoding.name()));
    } else if text.replace(r"\\", "").contains(r"\u0000") {
        return refuse(r"holds a NUL character (\u0000), which Postgres cannot store");
    }
    serde_json::from_str(&text).map_err(|error| {
        let is_bare_word = text.starts_with(char::is_alphabetic);
        let hint =
            if is_bare_word { r#"; write a string with its quotes, as in '"text"'"# } else { "" };
        Failure::Usage(format!("{name} is not valid JSON: {error}{hint}"))
    })
}

/// Reads `name=value`, also with the spaces, quotes or `==` of other tools' selectors.
fn label(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write it as in region=eu")?;
    let (name, value) = (name.trim(), value.strip_prefix('=').unwrap_or(value).trim());
    let operators = ['!', '<', '>', '~', '='];
    if name.ends_with(operators) || value.starts_with(operators) {
        return Err("a row can only require that a label equals a value, as in region=eu".into());
    }
    let unquoted =
        ['"', '\''].iter().find_map(|&mark| value.strip_prefix(mark)?.strip_suffix(mark));
    if value.split([',', ';', ' ']).skip(1).any(|part| part.contains('=')) {
        return Err("give each label its own --requires".into());
    }
    Ok((name.into(), unquoted.unwrap_or(value).into()))
}
