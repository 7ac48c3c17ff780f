//! The statements that store reports and summaries.

use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use pgfleet_actors::store::{
    KindSummary, Record, Report, ReportStore, Run, RunOutcome, Summary, Totals,
};
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::{PgStore, micros};
use crate::Error;

#[async_trait(?Send)]
impl ReportStore for PgStore {
    async fn report(&self, reports: &[Report]) -> Result<(), Error> {
        match self.send_reports(reports, str::to_owned).await {
            // The database's encoding lacks a character, and releases wait behind these reports.
            Err(Error::Invalid(_)) => {
                self.send_reports(reports, |text| text.escape_default().to_string()).await
            }
            sent => sent,
        }
    }

    async fn store_summary(&self, summary: &Summary) -> Result<(), Error> {
        let (span, kinds) = (micros(summary.span), encode_kinds(&summary.kinds));
        let params = [
            (&summary.lease.0 as _, Type::INT8),
            (&span as _, Type::INT8),
            (&kinds as _, Type::JSONB),
        ];
        self.messages.query(&self.call("_store_summary($1, $2, $3)"), &params).await.map(drop)
    }
}

/// A successful run, with its report's place in the batch and its own place in the report, both from 1.
struct Success<'a> {
    report: i32,
    turn: i32,
    run: &'a Run,
}

fn column<'a, I, T>(items: &'a [I], cell: impl FnMut(&'a I) -> T) -> Vec<T> {
    items.iter().map(cell).collect()
}

impl PgStore {
    /// Times travel as microseconds from now, since the two clocks need not agree.
    async fn send_reports(
        &self,
        reports: &[Report],
        text: fn(&str) -> String,
    ) -> Result<(), Error> {
        let now = Instant::now();
        let (mut successes, mut incidents) = (Vec::new(), Vec::new());
        for (place, report) in (1..).zip(reports) {
            let is_success = |run: &&Run| run.outcome == RunOutcome::Succeeded;
            let turns = (1..).zip(report.runs.iter().filter(is_success));
            successes.extend(turns.map(|(turn, run)| Success { report: place, turn, run }));
            let others = report.runs.iter().filter(|run| !is_success(run));
            incidents.extend(others.map(|run| incident(report, run, now, text)));
        }
        let records = column(reports, |report| report.record.as_ref());
        let times = |span: &dyn Fn(&Record) -> Option<Duration>| {
            column(&records, |record| record.and_then(span).map(micros))
        };
        let firings = column(&successes, |success| success.run.fired.as_deref());
        let firing_times = column(&firings, |fired| {
            fired.map(|fired| micros(fired.time.duration_since(UNIX_EPOCH).unwrap_or_default()))
        });
        let errors = column(&records, |record| (*record)?.error.as_deref().map(text));
        let missed =
            column(&firings, |fired| Some((*fired)?.missed.try_into().unwrap_or(i32::MAX)));
        let params = [
            (&column(reports, |report| report.token.0) as _, Type::INT8_ARRAY),
            (&column(reports, |report| report.sequence) as _, Type::INT8_ARRAY),
            (&column(&records, |r| r.map(|r| i64::from(r.failures))) as _, Type::INT8_ARRAY),
            (&column(&records, |r| r.map(|r| r.only_builds_failed)) as _, Type::BOOL_ARRAY),
            (&errors as _, Type::TEXT_ARRAY),
            (&times(&|record| Some(now - record.last_run?)) as _, Type::INT8_ARRAY),
            (&times(&|record| Some(record.retry_at? - now)) as _, Type::INT8_ARRAY),
            (&times(&|record| Some(record.next_tick? - now)) as _, Type::INT8_ARRAY),
            (&column(reports, |report| Some(&*report.woken.as_ref()?.0)) as _, Type::TEXT_ARRAY),
            (&column(&successes, |one| one.report) as _, Type::INT4_ARRAY),
            (&column(&successes, |one| one.turn) as _, Type::INT4_ARRAY),
            (&column(&successes, |one| one.run.number.cast_signed()) as _, Type::INT8_ARRAY),
            (&column(&successes, |one| micros(now - one.run.at)) as _, Type::INT8_ARRAY),
            (&column(&successes, |one| one.run.duration.map(micros)) as _, Type::INT8_ARRAY),
            (&firing_times as _, Type::INT8_ARRAY),
            (&missed as _, Type::INT4_ARRAY),
            (&Value::Array(incidents) as _, Type::JSONB),
        ];
        let sql =
            "_report($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)";
        self.claims.query(&self.call(sql), &params).await.map(drop)
    }
}

/// A run that is not a success, as `_store_incidents` reads it.
fn incident(report: &Report, run: &Run, now: Instant, text: fn(&str) -> String) -> Value {
    let (outcome, stuck_in) = match run.outcome {
        RunOutcome::Succeeded => ("succeeded", None),
        RunOutcome::Failed(_) => ("failed", None),
        RunOutcome::Recovered => ("recovered", None),
        RunOutcome::StuckInPass => ("stuck", Some("pass")),
        RunOutcome::StuckInConstructor => ("stuck", Some("constructor")),
    };
    json!({
        "token": report.token.0,
        "sequence": report.sequence,
        "number": run.number,
        "outcome": outcome,
        "stuck_in": stuck_in,
        "count": run.count,
        "first_ago": micros(now - run.first_at),
        "ago": micros(now - run.at),
        "micros": run.duration.map(micros),
        "error": run.error().map(text),
        "trace_id": run.trace_id.as_ref().map(ToString::to_string),
    })
}

/// The kinds in which nothing happened share one entry, since an app may have hundreds.
fn encode_kinds(kinds: &[KindSummary]) -> Value {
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
            "timed": totals.timed,
            "duration": micros(totals.duration),
            "max_duration": micros(totals.max_duration),
            "polling": micros(totals.polling),
            "lateness": micros(totals.lateness),
            "max_lateness": micros(totals.max_lateness),
            "row_ids": rows.iter().map(|(row, _)| row.0).collect::<Value>(),
            "row_passes": rows.iter().map(|(_, totals)| totals.passes).collect::<Value>(),
            "row_timed": rows.iter().map(|(_, totals)| totals.timed).collect::<Value>(),
            "row_duration": of_rows(|totals| totals.duration),
            "row_max_duration": of_rows(|totals| totals.max_duration),
            "row_polling": of_rows(|totals| totals.polling),
        })
    };
    let (idle, busy): (Vec<_>, Vec<_>) =
        kinds.iter().partition(|kind| kind.claims == 0 && kind.totals == Totals::default());
    let for_all_idle = idle.first().map(|first| {
        let mut entry = encode(first);
        entry["idle_kinds"] = idle.iter().map(|kind| (&*kind.kind, kind.instances)).collect();
        entry
    });
    busy.into_iter().map(encode).chain(for_all_idle).collect()
}
