//! Reports and summaries, as the JSON that their SQL functions take.

use std::time::{Duration, UNIX_EPOCH};

use pgfleet_actors::store::{KindSummary, Record, Report, Run, RunOutcome, Totals};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_postgres::types::{Json, ToSql};

use super::micros;

/// A report as `_report` reads it. Times travel as microseconds from now, since the two clocks need
/// not agree. What is absent is left out, as parsing is a fifth of that statement's cost.
#[derive(Debug, Serialize)]
struct ReportJson<'a> {
    token: i64,
    sequence: i64,
    #[serde(flatten)]
    record: Option<RecordJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    woken: Option<&'a str>,
    runs: Vec<RunJson>,
}

#[derive(Debug, Serialize)]
struct RecordJson {
    failures: u32,
    only_builds: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    since_run: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_in: Option<i64>,
    next_tick_in: Option<i64>,
}

#[derive(Debug, Serialize)]
struct RunJson {
    number: u64,
    outcome: &'static str,
    ago: i64,
    micros: Option<i64>,
    #[serde(flatten)]
    incident: Option<IncidentJson>,
    #[serde(flatten)]
    fired: Option<FiredJson>,
}

/// The fields of a schedule's firing. Its time is by the database's clock, in microseconds since 1970.
#[derive(Debug, Serialize)]
struct FiredJson {
    firing_time: i64,
    missed: u32,
}

/// The fields of a run that is not a success.
#[derive(Debug, Serialize)]
struct IncidentJson {
    stuck_in: Option<&'static str>,
    count: u32,
    first_ago: i64,
    error: Option<String>,
}

pub(super) fn encode<'a>(
    reports: &'a [Report],
    text: fn(&str) -> String,
) -> impl ToSql + Sync + 'a {
    let now = Instant::now();
    let encode_record = |record: &Record| RecordJson {
        failures: record.failures,
        only_builds: record.only_builds_failed,
        error: record.error.as_deref().map(text),
        since_run: record.last_run.map(|at| micros(now - at)),
        retry_in: record.retry_at.map(|at| micros(at - now)),
        next_tick_in: record.next_tick.map(|at| micros(at - now)),
    };
    let encode = |report: &'a Report| ReportJson {
        token: report.token.0,
        sequence: report.sequence,
        record: report.record.as_ref().map(encode_record),
        woken: report.woken.as_ref().map(|mark| &*mark.0),
        runs: report.runs.iter().map(|run| encode_run(run, now, text)).collect(),
    };
    Json(reports.iter().map(encode).collect::<Vec<_>>())
}

fn encode_run(run: &Run, now: Instant, text: fn(&str) -> String) -> RunJson {
    let (outcome, stuck_in) = match run.outcome {
        RunOutcome::Succeeded => ("succeeded", None),
        RunOutcome::Failed(_) => ("failed", None),
        RunOutcome::Recovered => ("recovered", None),
        RunOutcome::StuckInPass => ("stuck", Some("pass")),
        RunOutcome::StuckInConstructor => ("stuck", Some("constructor")),
    };
    RunJson {
        number: run.number,
        outcome,
        ago: micros(now - run.at),
        micros: run.duration.map(micros),
        incident: (run.outcome != RunOutcome::Succeeded).then(|| IncidentJson {
            stuck_in,
            count: run.count,
            first_ago: micros(now - run.first_at),
            error: run.error().map(text),
        }),
        fired: run.fired.as_deref().map(|fired| FiredJson {
            firing_time: micros(fired.time.duration_since(UNIX_EPOCH).unwrap_or_default()),
            missed: fired.missed,
        }),
    }
}

pub(super) fn encode_kinds(kinds: &[KindSummary]) -> Value {
    let encode = |KindSummary { kind, instances, claims, totals, rows }: &KindSummary| {
        let of_rows = |time: fn(&Totals) -> Duration| {
            rows.iter().map(|(_, totals)| micros(time(totals))).collect::<Value>()
        };
        json!({
            "kind": &**kind,
            "instances": instances,
            "claims": claims,
            "passes": totals.passes,
            "failures": totals.failures,
            "duration": micros(totals.duration),
            "max_duration": micros(totals.max_duration),
            "polling": micros(totals.polling),
            "lateness": micros(totals.lateness),
            "max_lateness": micros(totals.max_lateness),
            "row_ids": rows.iter().map(|(row, _)| row.0).collect::<Value>(),
            "row_passes": rows.iter().map(|(_, totals)| totals.passes).collect::<Value>(),
            "row_duration": of_rows(|totals| totals.duration),
            "row_max_duration": of_rows(|totals| totals.max_duration),
            "row_polling": of_rows(|totals| totals.polling),
        })
    };
    kinds.iter().map(encode).collect()
}
