//! Reports and summaries, as the JSON that their SQL functions take.

use std::time::Duration;

use pgfleet_actors::store::{KindSummary, Report, Run, RunOutcome, Totals};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::micros;

/// Times travel as distances from now, since the two clocks need not agree.
pub(super) fn encode(reports: &[Report], text: fn(&str) -> String) -> Value {
    let now = Instant::now();
    let encode = |report: &Report| {
        let record = report.record.as_ref();
        json!({
            "token": report.token.0,
            "sequence": report.sequence,
            "failures": record.map(|record| record.failures),
            "only_builds": record.map(|record| record.only_builds_failed),
            "error": record.and_then(|record| record.error.as_deref()).map(text),
            "since_run": record.and_then(|record| record.last_run).map(|at| micros(now - at)),
            "retry_in": record.and_then(|record| record.retry_at).map(|at| micros(at - now)),
            "next_tick_in": record.and_then(|record| record.next_tick).map(|at| micros(at - now)),
            "woken": report.woken.as_ref().map(|mark| &*mark.0),
            "runs": report.runs.iter().map(|run| encode_run(run, now, text)).collect::<Value>(),
        })
    };
    reports.iter().map(encode).collect()
}

fn encode_run(run: &Run, now: Instant, text: fn(&str) -> String) -> Value {
    let (outcome, stuck_in) = match run.outcome {
        RunOutcome::Succeeded => ("succeeded", None),
        RunOutcome::Failed(_) => ("failed", None),
        RunOutcome::Recovered => ("recovered", None),
        RunOutcome::StuckInPass => ("stuck", Some("pass")),
        RunOutcome::StuckInConstructor => ("stuck", Some("constructor")),
    };
    json!({
        "number": run.number,
        "outcome": outcome,
        "stuck_in": stuck_in,
        "count": run.count,
        "first_ago": micros(now - run.first_at),
        "ago": micros(now - run.at),
        "micros": run.duration.map(micros),
        "error": run.error().map(text),
    })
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
