//! The commands on cursors.

use std::collections::HashMap;
use std::time::Duration;

use clap::ValueEnum;
use jiff::Timestamp;
use pgfleet::cursor;
use pgfleet::deadpool_postgres::Object;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::timeout;

use crate::args::{Listing, Reshard};
use crate::database::{Database, Filter, silence};
use crate::failure::Failure;
use crate::list;
use crate::records::{State, ago, key};
use crate::screen::{self, Line, PLAIN, Piece, Screen};
use crate::table::table;
use crate::text::{count, escape_json};

/// A lag is counted up to this many rows.
const MOST_LAG: u64 = 100_000;

/// The longest that one statement of a count may take.
const PATIENCE: Duration = Duration::from_secs(2);

/// After this many counts on one table have run out of time, its other cursors are not counted.
const MOST_TIME_OUTS: u32 = 3;

/// A line of `pgfleet cursors`. A config may be broken, so its `shard` may be any JSON.
#[derive(Serialize, Deserialize)]
struct Cursor {
    kind: String,
    key: String,
    schema: Option<String>,
    follow: String,
    shard: Option<Box<RawValue>>,
    state: String,
    last_error: Option<String>,
    saved_at: Option<String>,
    lag: Option<u64>,
    #[serde(default)]
    lag_is_capped: bool,
    lag_error: Option<String>,
}

pub async fn list(db: &Database, args: Listing) -> Result<(), Failure> {
    let (screen, filter) = (Screen::detect(), list::filter(&args));
    let most = list::most(args.limit, args.json, screen);
    let sql = format!(
        "SELECT kind, key, config ->> 'schema' AS schema, config ->> 'follow' AS follow, config -> 'shard' AS shard, state, last_error,
                (SELECT saved_at FROM {schema}.checkpoint c WHERE (c.kind, c.key, c.slot) = (w.kind, w.key, 0))
         FROM {schema}.worker_state w WHERE {filter} AND config ->> 'follow' IS NOT NULL ORDER BY kind, key LIMIT {}",
        most.map_or("ALL".into(), |most| (u64::from(most) + 1).to_string()),
        schema = db.schema,
    );
    let answer = db.select(&sql, &filter).await?;
    let found = answer.objects.len();
    let mut cursors = answer.parse::<Cursor>()?;
    cursors.truncate(most.map_or(found, |most| most as usize));

    let mut time_outs = HashMap::new();
    for cursor in &mut cursors {
        let time_outs = time_outs.entry(cursor.table()).or_default();
        match count_lag(db, cursor, time_outs).await? {
            Ok(lag) => (cursor.lag, cursor.lag_is_capped) = (Some(lag), lag == MOST_LAG),
            Err(why) => cursor.lag_error = Some(why),
        }
    }

    if args.json {
        let objects =
            cursors.iter().map(|cursor| serde_json::to_string(cursor).unwrap_or_default());
        let objects: Vec<_> = objects.map(|object| escape_json(&object)).collect();
        return screen::print(&format!("[{}]\n", objects.join(",\n ")));
    }
    list::print_table(screen, lines(&cursors, answer.now), cursors.len(), found)
}

/// The inner error is this cursor's alone. Each count has its own transaction, so none harms another.
async fn count_lag(
    db: &Database,
    cursor: &Cursor,
    time_outs: &mut u32,
) -> Result<Result<u64, String>, Failure> {
    if *time_outs >= MOST_TIME_OUTS {
        return Ok(Err("not counted, as other counts on its table took too long".into()));
    }
    let limit = format!("SET LOCAL statement_timeout = {}", PATIENCE.min(db.timeout).as_millis());
    let counted = db.transaction(async |client| {
        client.batch_execute(&limit).await?;
        Ok(cursor::lag_up_to(client, db.fleet.schema(), &cursor.kind, &cursor.key, MOST_LAG).await)
    });
    // The connection outlived the error, so "unavailable" means that the statement was cancelled.
    Ok(counted.await?.map_err(|error| match error {
        pgfleet::Error::Unavailable(why) => {
            *time_outs += 1;
            format!("the table is locked, or too slow to count: {why}")
        }
        error => error.to_string(),
    }))
}

impl Cursor {
    fn table(&self) -> String {
        match &self.schema {
            None => self.follow.clone(),
            Some(schema) => format!("{schema}.{}", self.follow),
        }
    }
}

fn lines(cursors: &[Cursor], now: Timestamp) -> Vec<Line> {
    let row = |cursor: &Cursor| {
        let Cursor { shard, state, saved_at, lag, lag_is_capped, .. } = cursor;
        let shard = shard.as_ref().and_then(|shard| serde_json::from_str(shard.get()).ok());
        let shard: Value = shard.unwrap_or_default();
        let shard =
            shard["by"].as_str().map(|by| format!("{} of {} by {by}", shard["index"], shard["of"]));
        let style = State::from_str(state, false).map_or(PLAIN, State::style);
        let saved_at = saved_at.as_ref().and_then(|at| at.parse().ok());
        let failure = cursor.last_error.as_deref().filter(|_| state == "failing");
        let or_more = if *lag_is_capped { "+" } else { "" };
        [
            (&cursor.kind).into(),
            key(&cursor.key),
            cursor.table().into(),
            shard.unwrap_or_default().into(),
            Piece::new(state, style),
            lag.map_or("?".into(), |lag| format!("{lag}{or_more}").into()),
            saved_at.map_or("-".into(), |at| ago(at, now).into()),
            cursor.lag_error.as_deref().or(failure).unwrap_or_default().into(),
        ]
    };
    let headings = ["KIND", "KEY", "TABLE", "SHARD", "STATE", "LAG", "SAVED", "DETAIL"];
    table(headings, cursors.iter().map(row))
}

pub async fn reshard(db: &Database, args: Reshard) -> Result<(), Failure> {
    #[derive(Deserialize)]
    struct Found {
        by: Option<String>,
    }
    let Reshard { kind, name, of, by } = args;
    let filter = Filter::row(Some(&kind), None).and(
        "(key = ? OR starts_with(key, ?) AND substr(key, length(?) + 1) ~ '^/{0,1}[0-9]+$' AND config -> 'shard' IS NOT NULL)",
        Some(&name),
    );
    // The library prefers keys of the form NAME/INDEX too, and a slash sorts before the digits.
    let sql = format!(
        "SELECT config #>> '{{shard,by}}' AS by FROM {}.worker WHERE {filter} ORDER BY key LIMIT 1",
        db.schema
    );
    let Some(found) = db.select(&sql, &filter).await?.parse::<Found>()?.pop() else {
        return Err(Failure::No(format!(
            "kind {kind:?} has no row {name:?}, and no shards of that name"
        )));
    };
    let by = by.or(found.by).ok_or_else(|| {
        Failure::Usage(
            "the cursor has no shards yet; give the column to split it by with --by".into(),
        )
    })?;

    let lent = timeout(db.timeout, db.fleet.pool().get()).await.map_err(|_| silence(db.timeout))?;
    let mut client = Object::take(lent.map_err(|error| Failure::unavailable(&error))?);
    // The library waits up to a minute for the old shards to stop.
    let patience = Duration::from_secs(60) + db.timeout;
    let change = cursor::reshard(&mut client, db.fleet.schema(), &kind, &name, &by, of);
    let done = match timeout(patience, change).await.map_err(|_| silence(patience))? {
        Ok(true) => "resharded",
        Ok(false) => "unchanged",
        Err(pgfleet::Error::Invalid(why)) => return Err(Failure::No(why)),
        Err(error) => return Err(error.into()),
    };
    let shards = count(of.into(), "shard");
    screen::say(&format!("{done}: {name:?} of kind {kind:?} has {shards} by {by:?}"))
}
