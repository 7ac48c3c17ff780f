//! The overview, which answers "is anything wrong?".

use maud::{Markup, html};

use super::parts::{
    self, ago, card, counted, empty, number, replica_link, row_link, sentence, table,
};
use super::{Page, charts, replicas};
use crate::admin::text::{self as text, escape};
use crate::inspect::{
    Check, ClaimChange, Handoff, Inspector, Mail, MailState, Minute, Overview, Query, ReplicaState,
    State, Top, TopQuery,
};
use crate::ui::Access;
use crate::ui::action::{Action, Verb};
use crate::ui::place::{RowName, Search};
use crate::{Error, MANAGER_KIND};

/// The rest are on the page of replicas.
const MOST_REPLICAS: usize = 30;

pub struct OverviewPage {
    overview: Overview,
    top: Top,
    minutes: Vec<Minute>,
    handoffs: Vec<Handoff>,
    set_aside: Vec<Mail>,
}

impl OverviewPage {
    pub async fn read(inspector: &Inspector) -> Result<Self, Error> {
        let overview = inspector.overview(&Check::new()).await?;
        let mut set_aside = Vec::new();
        if overview.set_aside_mail > 0 {
            // A monitor may count mail without being allowed to list it.
            let listed = inspector.list(&Query::<Mail>::new().states([MailState::SetAside])).await;
            set_aside = listed.map(|page| page.items).unwrap_or_default();
            set_aside.dedup_by(|a, b| (&a.kind, &a.key) == (&b.kind, &b.key));
            set_aside.truncate(3);
        }
        Ok(Self {
            overview,
            top: inspector.top(&TopQuery::new().limit(5)).await?,
            minutes: inspector.last_hour(&TopQuery::new()).await?,
            handoffs: inspector.handoffs(8).await?,
            set_aside,
        })
    }

    fn verdict(&self) -> Markup {
        let overview = &self.overview;
        let verdict = text::verdict(overview, number);
        let active =
            overview.replicas.iter().filter(|replica| replica.state == ReplicaState::Active);
        let silent = active.clone().filter(|replica| replica.is_late(overview.at)).count();
        let silent = if silent > 0 { format!(", {silent} of them silent") } else { String::new() };
        let active = counted(active.count() as u64, "active replica") + &silent;
        html! {
            @if overview.problem_rows > 0 {
                section.card.verdict.bad {
                    header {
                        h1 { (verdict) }
                        span.dim { ([text::causes(overview), vec![active]].concat().join(" · ")) }
                    }
                    (parts::rows_table(&overview.problems, overview.at))
                    @if overview.problem_rows > overview.problems.len() as u64 {
                        footer { a href=(Search::of("", "problems", "").href()) { "See all " (number(overview.problem_rows)) } }
                    }
                }
            } @else if !overview.is_healthy() {
                section.card.verdict.bad { header {
                    h1 { @if overview.crash_loop.is_some() { "Replicas keep dying" } @else { "Mail is set aside" } }
                    span.dim { (verdict) " · " (active) }
                } }
            } @else if overview.rows > 0 {
                section.card.verdict.good { header {
                    h1 { "Nothing is wrong" }
                    span.dim { (verdict) " · " (active) }
                } }
            } @else {
                section.card.verdict {
                    header { h1 { "No rows yet" } span.dim { (active) } }
                    p.empty { "A worker is a row. Declare one in your app, or with " code { "pgfleet declare KIND KEY" } "." }
                }
            }
        }
    }

    fn warnings(&self, access: &Access) -> Markup {
        let overview = &self.overview;
        html! {
            @for manager in &overview.suspended_managers {
                div.notice.warn {
                    span { (sentence(&format!("the {}", text::suspension(manager, overview.at)))) }
                    @if access.may_act {
                        (parts::button(&Action::Row(Verb::Resume, RowName::new(MANAGER_KIND, &manager.scope)), "Resume"))
                    }
                }
            }
            @if let Some(crashes) = &overview.crash_loop {
                div.notice.warn { span.chips {
                    span { (sentence(&text::crash_loop(crashes, overview.at)).trim_end_matches('.')) }
                    @for (kind, key) in &crashes.held { (row_link(kind, key)) }
                } }
            }
            @if overview.set_aside_mail > 0 {
                div.notice.warn { span.chips {
                    span { (counted(overview.set_aside_mail, "message")) " set aside." }
                    @for mail in &self.set_aside { (row_link(&mail.kind, &mail.key)) }
                } }
            }
        }
    }

    fn kinds(&self) -> Markup {
        if self.overview.kinds.is_empty() {
            return empty("Each kind that has rows shows here.");
        }
        let body = html! { @for kind in &self.overview.kinds { tr {
            td { a.name href=(Search::of(&kind.kind, "", "").href()) { (escape(&kind.kind)) } }
            td.grow { span.chips {
                @let states = State::ALL.iter().map(|state| (state.as_str(), kind.in_state(*state)));
                @for (state, rows) in states.chain([("stuck", kind.stuck)]).filter(|(_, rows)| *rows > 0) {
                    a.count href=(Search::of(&kind.kind, state, "").href()) { (parts::badge_with(&format!("{}{} ", if state == "stuck" { "of these " } else { "" }, number(rows)), state)) }
                }
            } }
            @let timings = self.top.kinds.iter().find(|timed| timed.kind == kind.kind).map(|timed| &timed.timings);
            td.number.minor { @if let Some(timings) = timings { (text::rounded(timings.passes_per_second)) } }
            td.number.minor { @if let Some(timings) = timings { (text::measured(timings.mean_duration)) } }
        } } };
        table(&["Kind", "Rows", "#Passes/s?", "#Mean?"], body)
    }

    fn handoffs(&self) -> Markup {
        if self.handoffs.is_empty() {
            return empty("No row has been claimed or released lately.");
        }
        let body = html! { @for handoff in &self.handoffs { tr {
            td.grow {
                @if let Some(replica) = &handoff.replica { (replica_link(replica)) " " }
                @match handoff.event {
                    ClaimChange::Expired => span.alarm { "lost" },
                    event => (event),
                }
                " "
                @if handoff.rows == 1 { (row_link(&handoff.kind, &handoff.key)) } @else {
                    @if handoff.rows_is_capped { "at least " }
                    (counted(handoff.rows, "row"))
                }
                @if let Some(reason) = &handoff.reason { span.dim { " · " (escape(&reason.replace('_', " "))) } }
            }
            td.number { (ago(handoff.at, self.overview.at)) }
        } } };
        table(&["What", "#When"], body)
    }
}

impl Page for OverviewPage {
    fn title(&self) -> String {
        match self.overview.problem_rows {
            0 => "Overview".into(),
            problems => counted(problems, "problem"),
        }
    }

    fn content(&self, access: &Access) -> Markup {
        let Overview { at, replicas: all, .. } = &self.overview;
        let shown = &all[..all.len().min(MOST_REPLICAS)];
        let replicas = html! {
            (replicas::replicas_table(shown, &self.top, *at))
            @if shown.len() < all.len() { footer { a href="replicas" { "See all " (all.len()) } } }
        };
        html! {
            (self.warnings(access))
            (self.verdict())
            (charts::last_hour(&self.minutes, *at))
            (card("Replicas", html! { "timings of the last five minutes" }, replicas))
            div.pair {
                (card("Kinds", html! {}, self.kinds()))
                (card("Recent handoffs", html! {}, self.handoffs()))
            }
            (parts::rankings(&self.top.slowest, &self.top.costliest))
        }
    }
}
