//! What `declare` says of a schedule.

use jiff::Timestamp;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use pgfleet::schedule::Schedule;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::database::{Database, Filter};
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

/// Prints the row's next firings, or why it will have none. It says nothing of a row with no `cron`.
pub async fn show_next_firings(db: &Database, row: &Filter) -> Result<(), Failure> {
    let sql = format!(
        "SELECT config - 'data' AS config, {0}._schedule_of(config) ->> 1 AS zone
         FROM {0}.worker WHERE {row} AND config -> 'cron' IS NOT NULL",
        db.schema
    );
    // The row has been declared, so a look that fails does not fail the command.
    let Ok(answer) = db.sql.select(&sql, row).await else { return Ok(()) };
    let Some(Stored { config, zone }) = answer.parse()?.pop() else { return Ok(()) };
    match serde_json::from_str(config.get()) {
        Ok(schedule) => print(&schedule, zone.as_deref().unwrap_or("UTC"), answer.now),
        Err(error) => {
            // The place is in the stored config, and not in the text that was typed.
            let place = format!(" at line {} column {}", error.line(), error.column());
            let error = error.to_string();
            note(&format!(
                "if this row is a schedule, it will fail: {}",
                error.trim_end_matches(&place)
            ));
            Ok(())
        }
    }
}

fn print(schedule: &Schedule, zone_name: &str, now: Timestamp) -> Result<(), Failure> {
    let zone = TimeZone::get(zone_name).or_else(|_| TimeZoneDatabase::bundled().get(zone_name));
    let zone = zone.unwrap_or(TimeZone::UTC);
    let Some(first) = schedule.next_after(now) else {
        note("the schedule has no firing left: its last time has passed");
        return Ok(());
    };
    say("next firings:")?;
    std::iter::successors(Some(first), |&time| schedule.next_after(time)).take(SHOWN).try_for_each(
        |time| {
            let local = time.to_zoned_datetime(zone.clone());
            say(&format!(
                "  {}, in {}",
                local.strftime("%a %Y-%m-%d %H:%M:%S %Z"),
                between(now, time)
            ))
        },
    )
}
