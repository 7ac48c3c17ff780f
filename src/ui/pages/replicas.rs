//! The replicas, with their load and what they hold.

use std::collections::BTreeSet;

use jiff::Timestamp;
use maud::{Markup, html};

use super::Page;
use super::parts::{RATES_OVER, badge, covered, empty, labels, replica_link, table_with};
use crate::Error;
use crate::admin::text::{between, counted, escape, number, rounded, timed};
use crate::inspect::{self, Inspector, Query, Replica, ReplicaState, Timings, Top, TopQuery};
use crate::ui::action::FormToken;
use crate::ui::place::{Place, ReplicaFigure, ReplicaOrder, Search};

/// The overview shows so many.
const MOST_ON_OVERVIEW: usize = 10;

pub struct ReplicasPage {
    order: ReplicaOrder,
    replicas: inspect::Page<Replica>,
    top: Top,
}

impl ReplicasPage {
    pub async fn read(inspector: &Inspector, order: ReplicaOrder) -> Result<Self, Error> {
        let replicas = inspector.list(&Query::new().limit(u32::MAX)).await?;
        Ok(Self {
            order,
            replicas,
            top: inspector.top(&TopQuery::new().since(RATES_OVER).limit(0)).await?,
        })
    }
}

impl Page for ReplicasPage {
    fn title(&self) -> String {
        "Replicas".into()
    }

    fn content(&self, _: Option<&FormToken>) -> Markup {
        let inspect::Page { at, items, .. } = &self.replicas;
        html! {
            header.title {
                h1 { "Replicas" }
                span.dim { (counted(items.len() as u64, "replica")) ", with figures of " (covered(&self.top, RATES_OVER)) }
            }
            section.card { (table(sorted(lines(items, &self.top), self.order.sort), self.order.sort, *at)) }
        }
    }
}

/// A replica, with its timings if it has run rows lately.
#[derive(Clone, Copy)]
struct Line<'a>(&'a Replica, Option<&'a Timings>);

fn lines<'a>(replicas: &'a [Replica], top: &'a Top) -> Vec<Line<'a>> {
    let timings = |id| top.replicas.iter().find(|timed| timed.id == id).map(|timed| &timed.timings);
    replicas.iter().map(|replica| Line(replica, timings(replica.id))).collect()
}

impl Line<'_> {
    fn figure(self, figure: ReplicaFigure) -> f64 {
        match (figure, self.1) {
            (ReplicaFigure::Load, _) => self.0.load.values().fold(0.0, |sum, load| sum + load),
            (_, None) => 0.0,
            (ReplicaFigure::Passes, Some(timings)) => timings.passes_per_second,
            (ReplicaFigure::Threads, Some(timings)) => timings.threads,
            (ReplicaFigure::Failures, Some(timings)) => timings.failures as f64,
            (ReplicaFigure::Lateness, Some(timings)) => timings.mean_lateness.as_secs_f64(),
        }
    }
}

/// The highest first. With no figure they stay in the order of their names.
fn sorted(mut lines: Vec<Line<'_>>, by: Option<ReplicaFigure>) -> Vec<Line<'_>> {
    if let Some(by) = by {
        lines.sort_by(|a, b| b.figure(by).total_cmp(&a.figure(by)));
    }
    lines
}

/// All of a few replicas. Of many, it picks in turns the most loaded, the busiest, and those that are unwell.
pub fn hottest(replicas: &[Replica], top: &Top, now: Timestamp) -> Markup {
    let all = lines(replicas, top);
    if all.len() <= MOST_ON_OVERVIEW {
        return table(all, None, now);
    }
    let unwell = all
        .iter()
        .copied()
        .filter(|Line(replica, _)| replica.is_late(now) || !replica.sick_in.is_empty());
    let rankings = [
        sorted(all.clone(), Some(ReplicaFigure::Load)),
        sorted(all.clone(), Some(ReplicaFigure::Threads)),
        unwell.collect(),
    ];
    let mut ids = BTreeSet::new();
    let in_turns = (0..all.len())
        .flat_map(|turn| rankings.iter().filter_map(move |ranking| ranking.get(turn)));
    let shown =
        in_turns.copied().filter(|line| ids.insert(line.0.id)).take(MOST_ON_OVERVIEW).collect();
    let by_load = Some(ReplicaFigure::Load);
    html! {
        (table(sorted(shown, by_load), by_load, now))
        footer {
            span.dim { "These have the most load or the busiest threads, or are unwell." }
            a.narrow href=(Place::Replicas(ReplicaOrder { sort: by_load }).href()) { "See all " (all.len()) }
        }
    }
}

pub fn state(replica: &Replica, now: Timestamp) -> Markup {
    html! { span.chips {
        @let is_silent = replica.state != ReplicaState::Expired && replica.is_late(now);
        @if !is_silent || replica.state != ReplicaState::Active { (badge(replica.state.as_str())) }
        @if is_silent {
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

fn table(lines: Vec<Line<'_>>, order: Option<ReplicaFigure>, now: Timestamp) -> Markup {
    use ReplicaFigure::*;
    if lines.is_empty() {
        return empty(
            "No replica is up. One shows here once an app starts a fleet with a kind on this schema.",
        );
    }
    let heaviest = lines.iter().map(|line| line.figure(Load)).fold(f64::MIN_POSITIVE, f64::max);
    let body = html! { @for line @ Line(replica, timings) in lines { tr {
        td.grow {
            span.chips {
                (replica_link(&replica.name)) (state(replica, now))
                @if !replica.scope.is_empty() { span.dim { "scope " (escape(&replica.scope)) } }
                (labels(&replica.labels))
            }
        }
        td.extra.tight { (holdings(replica)) }
        td.narrow title="Its weight, divided by its size" {
            meter value=(format!("{:.3}", line.figure(Load) / heaviest)) aria-hidden="true" {} " " (rounded(line.figure(Load)))
        }
        td.number.minor { (rounded(line.figure(Passes))) }
        td.number { (rounded(line.figure(Threads))) }
        td.number.minor.alarm[line.figure(Failures) > 0.0] { (number(timings.map_or(0, |timings| timings.failures))) }
        td.number.minor { (timed(timings.map(|timings| timings.mean_lateness).unwrap_or_default())) }
    } } };
    // Each column's heading, and what a click on it sorts by.
    let columns = [
        ("Replica", Some(None)),
        ("Weight held!", None),
        ("Load", Some(Some(Load))),
        ("#Passes/s?", Some(Some(Passes))),
        ("#Threads", Some(Some(Threads))),
        ("#Failures?", Some(Some(Failures))),
        ("#Lateness?", Some(Some(Lateness))),
    ];
    let heading = |place: usize, name: &str| match columns[place].1 {
        Some(sort) => {
            html! { a href=(Place::Replicas(ReplicaOrder { sort }).href()) aria-current=[(sort == order).then_some("true")] title="Sort by this" { (name) } }
        }
        None => html! { (name) },
    };
    table_with(&columns.map(|column| column.0), heading, body)
}
