//! The commands about shared limits.

use std::time::{Duration, SystemTime};

use clap::{Args, Subcommand};
use jiff::Timestamp;
use pgfleet::inspect::{LimitUse, Query};
use pgfleet::tokio_postgres::Client;
use pgfleet::tokio_postgres::types::Type;
use pgfleet::{RemoveLimit, SetLimit};
use pgfleet_actors::worker::limits::LONGEST_PAUSE;

use crate::args::{self, Limit};
use crate::context::Context;
use crate::failure::Failure;
use crate::list::{Printer, given};
use crate::records::Tabular;
use crate::screen::say;
use crate::table::Table;
use crate::text::{self, between, exact, parse_period};

#[derive(Args)]
pub struct Listing {
    /// Only this limit
    name: Option<String>,
    /// Only this key's budget
    #[arg(long)]
    key: Option<String>,
    /// At most this many lines, or `all` [default: 100 for a table on a terminal, otherwise all]
    #[arg(long, value_name = "COUNT", value_parser = args::limit)]
    limit: Option<Limit>,
    /// Print a JSON array of objects
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a limit, or set the given terms of one that exists
    Set {
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// Give no permit of a limit for a while, for any key
    Pause {
        name: String,
        /// As in 30s or 5min. The most is an hour
        #[arg(value_parser = parse_pause)]
        duration: Duration,
    },
    /// Delete a limit, so that asking for its permits is an error
    Remove { name: String },
}

#[derive(Args)]
#[group(required = true)]
pub struct Terms {
    /// The most permits in a period, as in 20/s or 1000/15min, or `none`
    #[arg(long, value_parser = parse_rate)]
    rate: Option<Term<(u32, Duration)>>,
    /// How many more may be saved up in a quiet time, or `none`
    #[arg(long, value_name = "COUNT", value_parser = parse_count)]
    burst: Option<Term<u32>>,
    /// The most permits at one time, or `none`
    #[arg(long, value_name = "COUNT", value_parser = parse_count)]
    at_once: Option<Term<u32>>,
}

/// A value, or `none`.
#[derive(Clone, Copy)]
struct Term<T>(Option<T>);

fn unless_none<T>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Term<T>, String> {
    let text = Some(text.trim()).filter(|text| !text.eq_ignore_ascii_case("none"));
    text.map(parse).transpose().map(Term)
}

fn parse_rate(text: &str) -> Result<Term<(u32, Duration)>, String> {
    const FORM: &str = "write a whole number and a period, as in 20/s or 1000/15min";
    unless_none(text, |text| {
        let (permits, per) =
            text.split_once('/').or_else(|| text.split_once(" per ")).ok_or(FORM)?;
        let one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        Ok((
            permits.trim().parse().map_err(|_| FORM)?,
            parse_period(&format!("{one}{}", per.trim()))?,
        ))
    })
}

fn parse_count(text: &str) -> Result<Term<u32>, String> {
    unless_none(text, |text| text.parse().map_err(|_| "write a whole number, or `none`".into()))
}

fn parse_pause(text: &str) -> Result<Duration, String> {
    Some(parse_period(text)?)
        .filter(|&pause| pause <= LONGEST_PAUSE)
        .ok_or_else(|| "a pause lasts an hour at most".into())
}

pub async fn list(db: &Context, args: Listing) -> Result<(), Failure> {
    let query = given(Query::new(), args.name, Query::limit_name);
    Printer::new(args.limit, args.json).print(db, given(query, args.key, Query::budget_key)).await
}

pub async fn run(db: &Context, command: Command) -> Result<(), Failure> {
    match command {
        Command::Set { name, terms } => {
            say(&db.transaction(async |client| set(db, client, &name, &terms).await).await?)
        }
        Command::Remove { name } => match db.actions().send(RemoveLimit::new(&name)).await? {
            0 => Err(Failure::No(format!("there is no limit {name:?}"))),
            _ => say(&format!("removed: limit {name:?}")),
        },
        Command::Pause { name, duration } => {
            let sql = format!(
                "SELECT {}.pause_limit($1, make_interval(secs => $2)), clock_timestamp()",
                db.schema
            );
            let params = [(&name as _, Type::TEXT), (&duration.as_secs_f64() as _, Type::FLOAT8)];
            let row = db
                .transaction(async |client| Ok(client.query_typed_one(&sql, &params).await?))
                .await?;
            let left = row
                .try_get::<_, SystemTime>(0)?
                .duration_since(row.try_get(1)?)
                .unwrap_or_default();
            say(&format!(
                "paused: limit {name:?}, for {}",
                exact(Duration::from_secs(left.as_secs_f64().ceil() as u64))
            ))
        }
    }
}

/// Keeps the terms that are not given, and says what the limit has become.
async fn set(db: &Context, client: &Client, name: &str, new: &Terms) -> Result<String, Failure> {
    let sql = format!(
        "SELECT rate::integer, date_part('epoch', per), burst, at_once FROM {}.shared_limit WHERE name = $1 FOR UPDATE",
        db.schema
    );
    let (mut rate, mut burst, mut at_once) = (None, 0, None);
    if let Some(old) = client.query_typed_opt(&sql, &[(&name, Type::TEXT)]).await? {
        let number =
            |at| old.try_get::<_, Option<i32>>(at).map(|number| number.map(i32::unsigned_abs));
        let per = Duration::try_from_secs_f64(old.try_get(1)?).unwrap_or_default();
        (rate, burst, at_once) =
            (number(0)?.map(|permits| (permits, per)), number(2)?.unwrap_or(0), number(3)?);
    }
    let (rate, at_once) =
        (new.rate.map_or(rate, |new| new.0), new.at_once.map_or(at_once, |new| new.0));
    let burst = new.burst.map_or(rate.and(Some(burst)), |new| new.0).unwrap_or(0);
    let message = given(SetLimit::new(name).burst(burst), rate, |limit, (permits, per)| {
        limit.rate(permits, per)
    });
    let changed = db.fleet.send_in(client, given(message, at_once, SetLimit::at_once)).await?;
    let terms = [
        rate.map(|(permits, per)| text::rate(permits, per, burst)),
        at_once.map(|permits| format!("{permits} at once")),
    ];
    let terms = Vec::from_iter(terms.into_iter().flatten()).join(", and ");
    Ok(format!("{}: limit {name:?} allows {terms}", if changed > 0 { "set" } else { "unchanged" }))
}

impl Tabular for LimitUse {
    fn table(rows: &[Self], now: Timestamp) -> Table {
        let has_keys = rows.iter().any(|row| !row.key.is_empty());
        let cells = |row: &Self| {
            let rate = row.rate.map(|permits| text::rate(permits, row.per, row.burst));
            let of = |used: Option<u64>, allowed: Option<String>| {
                Some(format!("{} of {}", used?, allowed?))
            };
            [
                (&row.name).into(),
                if has_keys && row.key.is_empty() { "(no key)" } else { &row.key }.into(),
                of(row.used, rate).unwrap_or_default().into(),
                of(row.in_use, row.at_once.map(|most| most.to_string())).unwrap_or_default().into(),
                row.waiting.to_string().into(),
                row.paused_until
                    .map(|until| format!("for {}", between(now, until)))
                    .unwrap_or_default()
                    .into(),
            ]
        };
        Table::new(["LIMIT", "KEY", "RATE", "AT ONCE", "WAITING", "PAUSED"], rows.iter().map(cells))
    }
}
