//! What `declare` refuses of a schedule, and says of one.

use std::time::SystemTime;

use jiff::Timestamp;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use pgfleet::schedule::{Schedule, StoredSchedule};
use pgfleet::tokio_postgres::types::Type;
use pgfleet_actors::json;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::context::{Context, Filter};
use crate::failure::Failure;
use crate::screen::{note, say};
use crate::text::between;

/// How many firings are printed.
const SHOWN: usize = 3;

#[derive(Deserialize)]
struct Stored {
    /// Without the app's `data`, which may be large.
    config: Box<RawValue>,
    zone: Option<String>,
}

/// Refuses a schedule that would fail or never fire. An expression that the row has already only
/// needs to be readable.
pub async fn check(
    db: &Context,
    (kind, key): (&str, &str),
    if_absent: bool,
    config: &RawValue,
) -> Result<(), Failure> {
    let sql = format!(
        "SELECT now(), EXISTS (
             SELECT FROM {0}.worker WHERE kind = $1 AND key = $2 AND ($4 OR {0}._schedule_of(config) = typed))
         FROM {0}._schedule_of($3::jsonb) AS typed WHERE typed IS NOT NULL",
        db.schema
    );
    let params = [
        (&kind as _, Type::TEXT),
        (&key as _, Type::TEXT),
        (&config.get() as _, Type::TEXT),
        (&if_absent as _, Type::BOOL),
    ];
    let look = db.transaction(async |client| Ok(client.query_typed_opt(&sql, &params).await?));
    let Some(found) = look.await? else { return Ok(()) };
    let (config, now) = (config.get(), found.try_get::<_, SystemTime>(0)?);
    let refuse = |why: serde_json::Error| Failure::Usage(why.to_string());
    if found.try_get(1)? {
        return json::from_str::<StoredSchedule>(config).map(drop).map_err(refuse);
    }
    let schedule: Schedule = json::from_str(config).map_err(refuse)?;
    match now.try_into().ok().and_then(|now| schedule.next_after(now)) {
        Some(_) => Ok(()),
        None => {
            Err(Failure::Usage("the schedule would never fire: its last time has passed".into()))
        }
    }
}

/// Prints the row's next firings, or why it will have none. It says nothing of a row with no `cron`.
pub async fn show_next_firings(db: &Context, row: &Filter, key: &str) -> Result<(), Failure> {
    let sql = format!(
        "SELECT config - 'data' AS config, {0}._schedule_of(config) ->> 1 AS zone
         FROM {0}.worker WHERE {row} AND config -> 'cron' IS NOT NULL",
        db.schema
    );
    // The row has been declared, so a look that fails does not fail the command.
    let Ok(answer) = db.sql.select(&sql, row).await else { return Ok(()) };
    let Some(Stored { config, zone }) = answer.parse()?.pop() else { return Ok(()) };
    match json::from_str(config.get()) {
        Ok(StoredSchedule(schedule)) => {
            print(&schedule, key, zone.as_deref().unwrap_or("UTC"), answer.now)
        }
        Err(why) => {
            note(&format!("if this row is a schedule, it will fail: {why}"));
            Ok(())
        }
    }
}

fn print(schedule: &Schedule, key: &str, zone_name: &str, now: Timestamp) -> Result<(), Failure> {
    let zone = TimeZone::get(zone_name).or_else(|_| TimeZoneDatabase::bundled().get(zone_name));
    let zone = zone.unwrap_or(TimeZone::UTC);
    let Some(first) = schedule.next_after(now) else {
        note("the schedule has no firing left: its last time has passed");
        return Ok(());
    };
    say("next firings:")?;
    std::iter::successors(Some(first), |&time| schedule.next_after(time)).take(SHOWN).try_for_each(
        |time| {
            let time = time.checked_add(schedule.delay_of(key)).unwrap_or(time);
            let local = time.to_zoned_datetime(zone.clone());
            say(&format!(
                "  {}, in {}",
                local.strftime("%a %Y-%m-%d %H:%M:%S %Z"),
                between(now, time)
            ))
        },
    )
}
