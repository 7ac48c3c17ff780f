//! The lists on a row's page.

use jiff::Timestamp;
use maud::{Markup, html};
use serde_json::value::RawValue;

use super::parts::{ago, badge, empty, labels, lines, moment, replica_link, sentence, table};
use crate::Error;
use crate::admin::text::{self as text, escape, number};
use crate::inspect::{Checkpoint, ClaimEvent, Inspector, Instance, Query, Record, Run};

/// The most characters of a config, a checkpoint or a body that a page shows.
const LONGEST_VALUE: usize = 10_000;

pub struct Listed<R> {
    pub records: Vec<R>,
    has_more: bool,
    /// A role may read some views and not others. That spoils only this list.
    refusal: Option<String>,
}

impl<R: Record> Listed<R> {
    pub async fn read(inspector: &Inspector, query: Query<R>) -> Result<Self, Error> {
        match inspector.list(&query).await {
            Ok(page) => {
                Ok(Self { records: page.items, has_more: page.next.is_some(), refusal: None })
            }
            Err(Error::Database { message, .. }) => Ok(Self {
                records: Vec::new(),
                has_more: false,
                refusal: Some(message.to_string()),
            }),
            Err(error) => Err(error),
        }
    }

    /// `command` is the one that lists them all.
    fn draw(
        &self,
        if_none: &str,
        command: &str,
        headings: &[&str],
        cells: impl Fn(&R) -> Markup,
    ) -> Markup {
        html! {
            @if let Some(refusal) = &self.refusal { (empty(&sentence(refusal))) }
            @else if self.records.is_empty() { (empty(if_none)) }
            @else { (table(headings, html! { @for record in &self.records { tr { (cells(record)) } } })) }
            @if self.has_more { footer { span.dim { "There are more: see " code { "pgfleet " (command) } "." } } }
        }
    }
}

/// Most rows have only slot 0, which is not worth a word.
fn on(replica: Option<&str>, slot: Option<u32>) -> Markup {
    html! {
        @if let Some(replica) = replica { (replica_link(replica)) }
        @if let Some(slot @ 1..) = slot { span.dim { " slot " (slot) } }
    }
}

pub fn holders(holders: &Listed<Instance>, now: Timestamp) -> Markup {
    let headings = ["Replica", "Labels?", "#Failures", "#Token?", "#Claimed"];
    holders.draw("No live replica holds it.", "instances", &headings, |holder| html! {
        td.tight { (on(Some(&holder.replica), holder.slot)) @if holder.stuck_since.is_some() { " " (badge("stuck")) } }
        td.grow.minor { (labels(&holder.replica_labels)) }
        td.number.alarm[holder.failures > 0] { (number(holder.failures)) }
        td.number.minor { (holder.token) }
        td.number { (ago(holder.claimed_at, now)) }
    })
}

pub fn runs(runs: &Listed<Run>, now: Timestamp) -> Markup {
    let if_none = "Nothing to tell. Failures, recoveries and stuck passes show here, and so does each run of a schedule or of a row with a poll rate of a minute or more.";
    runs.draw(if_none, "runs", &["Outcome", "Detail", "On!", "#Took?", "#When"], |run| html! {
        td.narrow { (badge(run.outcome.as_str())) }
        td.grow {
            span.text { (lines(&text::run_detail(run))) }
            @if run.count > 1 { small { (number(run.count)) " times in " (text::between(run.first_at, run.at)) } }
            @if let Some(took) = run.duration { small.phone { "took " (text::measured(took)) } }
        }
        td.extra.tight { (on(run.replica.as_deref(), run.slot)) }
        td.number.minor { @if let Some(took) = run.duration { (text::measured(took)) } }
        td.number { (moment(run.at, now)) }
    })
}

pub fn history(events: &Listed<ClaimEvent>, now: Timestamp) -> Markup {
    events.draw("It has not changed hands lately.", "history", &["Event", "By", "#When"], |event| html! {
        td.narrow { (badge(event.event.as_str())) }
        td.grow {
            (on(event.replica.as_deref(), event.slot))
            @if let Some(reason) = &event.reason { small { (escape(&reason.replace('_', " "))) } }
        }
        td.number { (moment(event.at, now)) }
    })
}

pub fn checkpoints(checkpoints: &Listed<Checkpoint>, now: Timestamp) -> Markup {
    checkpoints.draw(
        "It has saved none.",
        "checkpoint",
        &["Slot", "Value", "#Saved"],
        |checkpoint| {
            html! {
                td.narrow { (checkpoint.slot) }
                td.grow { (secret(checkpoint.value.as_deref())) }
                td.number { (ago(checkpoint.saved_at, now)) }
            }
        },
    )
}

/// A value that is read only for those who may see it.
pub fn secret(value: Option<&RawValue>) -> Markup {
    let Some(json) = value.map(RawValue::get) else {
        return html! { p.dim title="Start pgfleet ui with --show-secrets, or have the app's callback allow it" { "Hidden, as it may hold secrets." } };
    };
    let end = json.char_indices().nth(LONGEST_VALUE).map_or(json.len(), |(end, _)| end);
    html! {
        pre { (text::escape_json(&json[..end])) }
        @if end < json.len() { small { "Cut short. It has " (number(json.len() as u64)) " bytes." } }
    }
}
