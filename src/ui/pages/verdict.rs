//! The verdict at the top of the overview: each cause, since when, and what to do.

use jiff::Timestamp;
use maud::{Markup, html};

use super::parts::{button_that_asks, capitalized, lines, replica_link, row_link};
use crate::admin::text::{age, counted, escape, number};
use crate::inspect::{ExampleRow, Finding, Level, Overview, ReplicaState, Trouble};
use crate::ui::action::{Action, Verb};
use crate::ui::place::{RowName, Search};

fn tone(level: Level) -> &'static str {
    match level {
        Level::Ok => "good",
        Level::Warning => "warn",
        Level::Problem => "bad",
    }
}

pub fn draw(overview: &Overview, has_retired_rows: bool, may_act: bool) -> Markup {
    let Overview { verdict, at, .. } = overview;
    let active = overview
        .replicas
        .iter()
        .filter(|replica| replica.state == ReplicaState::Active && !replica.is_late(*at));
    let active = counted(active.count() as u64, "active replica");
    html! {
        @if overview.rows == 0 && verdict.findings.is_empty() {
            section.card.verdict {
                header { h1 { @if has_retired_rows { "All rows are retired" } @else { "No rows yet" } } span.dim { (active) } }
                p.empty {
                    "A worker is a row. Declare one in your app, or with " code { "pgfleet declare KIND KEY" } "."
                    @if has_retired_rows { " " a href="retired" { "See the retired rows" } "." }
                }
            }
        } @else {
            section.card.verdict.(tone(verdict.level)) {
                header { h1 { (capitalized(&verdict.headline)) } span.dim { (verdict.tally) " · " (active) } }
                @for finding in &verdict.findings {
                    div.finding.(tone(finding.level)) {
                        @if finding.summary != verdict.headline { h2 { (capitalized(&finding.summary)) } }
                        (details(finding, *at, may_act))
                    }
                }
            }
        }
    }
}

fn details(finding: &Finding, now: Timestamp, may_act: bool) -> Markup {
    let is_of_manager = finding.trouble == Trouble::ManagerSuspended;
    html! {
        @if let Some(error) = &finding.error { pre.why { (lines(error)) } }
        @if !is_of_manager && !finding.examples.is_empty() {
            ul.examples { @for row in &finding.examples { (example(row, now)) } }
        }
        p.next {
            b { "Next: " }
            @for (place, part) in finding.next_step.split('`').enumerate() {
                @if place % 2 == 1 { code { (part) } } @else { (part) }
            }
            @if let Some((href, label)) = link(finding) { " " a href=(href) { (label) } }
        }
        @for row in finding.examples.iter().filter(|_| is_of_manager && may_act) {
            div { (button_that_asks(&Action::Row(Verb::Resume, RowName::new(&row.kind, &row.key), None), "Resume")) }
        }
    }
}

fn example(row: &ExampleRow, now: Timestamp) -> Markup {
    html! { li {
        div { (row_link(&row.kind, &row.key)) }
        div.why { (escape(&row.detail)) }
        div.dim {
            @if let Some(holder) = row.holders.first() { "on " (replica_link(holder)) ", " }
            @if row.since.is_some() { span.narrow { "for " (age(row.since, now)) } }
        }
    } }
}

/// The page that has more of a finding.
fn link(finding: &Finding) -> Option<(String, String)> {
    let state = match finding.trouble {
        Trouble::ManagerSuspended | Trouble::CrashLoop | Trouble::ReplicasStopped => return None,
        Trouble::ReplicasSilent | Trouble::ReplicasDraining | Trouble::ReplicasSick => {
            return Some(("replicas".into(), "See the replicas".into()));
        }
        Trouble::LimitPaused => return Some(("limits".into(), "See the limits".into())),
        Trouble::SetAside => return Some(("mail".into(), "See what is set aside".into())),
        _ if finding.rows <= finding.examples.len() as u64 => return None,
        Trouble::Stuck => "stuck",
        Trouble::Failing => "failing",
        _ => "problems",
    };
    let kind = if let [only] = &finding.kinds[..] { only } else { "" };
    Some((Search::of(kind, state, "").href(), format!("See all {}", number(finding.rows))))
}
