//! The replicas, with their load and what they hold.

use std::collections::BTreeSet;

use jiff::Timestamp;
use maud::{Markup, html};

use super::Page;
use super::parts::{badge, counted, empty, labels, number, replica_link, table};
use crate::Error;
use crate::admin::text::{between, escape, measured, rounded};
use crate::inspect::{self, Inspector, Query, Replica, ReplicaState, Top, TopQuery};
use crate::ui::Access;
use crate::ui::place::Search;

pub struct ReplicasPage {
    replicas: inspect::Page<Replica>,
    top: Top,
}

impl ReplicasPage {
    pub async fn read(inspector: &Inspector) -> Result<Self, Error> {
        let replicas = inspector.list(&Query::new().limit(u32::MAX)).await?;
        Ok(Self { replicas, top: inspector.top(&TopQuery::new().limit(0)).await? })
    }
}

impl Page for ReplicasPage {
    fn title(&self) -> String {
        "Replicas".into()
    }

    fn content(&self, _: &Access) -> Markup {
        let inspect::Page { at, items, .. } = &self.replicas;
        html! {
            header.title {
                h1 { "Replicas" }
                span.dim { (counted(items.len() as u64, "replica")) ", with timings of the last five minutes" }
            }
            section.card { (replicas_table(items, &self.top, *at)) }
        }
    }
}

pub fn state(replica: &Replica, now: Timestamp) -> Markup {
    html! { span.chips {
        (badge(replica.state.as_str()))
        @if replica.state != ReplicaState::Expired && replica.is_late(now) {
            span title="It has missed a renewal of its lease, and may have crashed" {
                span.badge.warn { "silent " (between(replica.renewed_at, now)) }
            }
        }
        @if !replica.sick_in.is_empty() {
            span title={ "Rows fail here and work elsewhere: " (escape(&replica.sick_in.join(", "))) } { (badge("sick")) }
        }
    } }
}

/// Its weight in each kind, with the ceiling if it has one.
pub fn holdings(replica: &Replica) -> Markup {
    let kinds: BTreeSet<_> = replica.weight.keys().chain(replica.max_weight.keys()).collect();
    html! { span.chips { @for kind in kinds {
        a.chip href=(Search::of(kind, "", &replica.name).href()) {
            (escape(kind)) " " b { (number(replica.weight.get(kind).copied().unwrap_or(0))) }
            @if let Some(most) = replica.max_weight.get(kind) { " of " (number(*most)) }
        }
    } } }
}

pub fn replicas_table(replicas: &[Replica], top: &Top, now: Timestamp) -> Markup {
    if replicas.is_empty() {
        return empty(
            "No replica is up. One shows here once an app starts a fleet with a kind on this schema.",
        );
    }
    let load = |replica: &Replica| replica.load.values().fold(0.0, |sum, load| sum + load);
    let heaviest = replicas.iter().map(load).fold(f64::MIN_POSITIVE, f64::max);
    let body = html! { @for replica in replicas { tr {
        td { (replica_link(&replica.name)) @if !replica.scope.is_empty() { small title="Scope" { (escape(&replica.scope)) } } }
        td { (state(replica, now)) }
        td.tight title="Its weight, divided by its size" {
            meter value=(format!("{:.3}", load(replica) / heaviest)) aria-hidden="true" {} " " (rounded(load(replica)))
        }
        td.grow.minor { (holdings(replica)) }
        td.minor.tight { (labels(&replica.labels)) }
        @if let Some(timed) = top.replicas.iter().find(|timed| timed.id == replica.id) {
            td.number.minor { (rounded(timed.timings.passes_per_second)) }
            td.number { (rounded(timed.timings.threads)) }
            td.number.minor.alarm[timed.timings.failures > 0] { (number(timed.timings.failures)) }
            td.number.minor { (measured(timed.timings.mean_lateness)) }
        } @else {
            td.minor {} td {} td.minor {} td.minor {}
        }
    } } };
    table(
        &[
            "Replica",
            "State",
            "Load",
            "Weight held?",
            "Labels?",
            "#Passes/s?",
            "#Threads",
            "#Failures?",
            "#Lateness?",
        ],
        body,
    )
}
