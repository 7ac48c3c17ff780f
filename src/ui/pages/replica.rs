//! One replica: its labels, its load and its rows. Replicas that share a name share the page.

use jiff::Timestamp;
use maud::{Markup, html};

use super::parts::{self, DURATIONS_OVER, ago, card, empty, fact};
use super::{Page, charts, replicas};
use crate::admin::text::{between, escape, exact, number};
use crate::inspect::{
    self, ClaimEvent, Inspector, Minute, Query, Replica, ReplicaState, Row, Top, TopQuery,
};
use crate::ui::action::{Action, FormToken};
use crate::ui::place::{ReplicaName, Search};
use crate::ui::refusal::Refusal;

pub struct ReplicaPage {
    name: ReplicaName,
    leases: inspect::Page<Replica>,
    rows: inspect::Page<Row>,
    top: Top,
    minutes: Vec<Minute>,
}

impl ReplicaPage {
    pub async fn read(inspector: &Inspector, replica: &ReplicaName) -> Result<Self, Refusal> {
        let name = &replica.name;
        let leases = inspector.list(&Query::<Replica>::new().name(name)).await?;
        // The history links to replicas that have gone.
        let history = Query::<ClaimEvent>::new().replica(name).limit(1);
        if leases.items.is_empty() && inspector.list(&history).await?.items.is_empty() {
            return Err(Refusal::not_found(format!("no replica is named {name:?}")));
        }
        let timings = TopQuery::new().replica(name).since(DURATIONS_OVER).limit(5);
        Ok(Self {
            name: replica.clone(),
            leases,
            rows: inspector.list(&Query::<Row>::new().replica(name).limit(25)).await?,
            top: inspector.top(&timings).await?,
            minutes: inspector.last_hour(&timings).await?,
        })
    }
}

impl Page for ReplicaPage {
    fn title(&self) -> String {
        self.name.name.clone()
    }

    fn content(&self, token: Option<&FormToken>) -> Markup {
        let inspect::Page { at, items: leases, .. } = &self.leases;
        let can_drain =
            |lease: &Replica| matches!(lease.state, ReplicaState::Active | ReplicaState::Standby);
        let href = |state| Search::of("", state, &self.name.name).href();
        let search = html! {
            a href=(href("problems")) { "Those with a problem" } " · " a href=(href("")) { "Search them" }
        };
        let rows = html! {
            @if self.rows.items.is_empty() { (empty("It holds no rows.")) } @else { (parts::rows_table(&self.rows.items, self.rows.at)) }
            @if let Some(next) = &self.rows.next {
                footer { a href=(Search { after: next.to_string(), ..Search::of("", "", &self.name.name) }.href()) { "More of its rows" } }
            }
        };
        html! {
            header.title {
                h1 { span.kind { "Replica" } " " span.key { (escape(&self.name.name)) } }
                @if token.is_some() && leases.iter().any(can_drain) {
                    div.actions { (parts::button_that_asks(&Action::Drain(self.name.clone()), "Drain")) }
                }
            }
            @if leases.is_empty() { p.notice { "This replica has gone. Below is what it did in the last hour." } }
            @for lease in leases { section.card { (facts(lease, *at)) } }
            (charts::last_hour(&self.minutes, *at))
            (parts::rankings(&self.top))
            (card("Its rows", search, rows))
        }
    }
}

fn facts(replica: &Replica, now: Timestamp) -> Markup {
    html! { dl.facts {
        (fact("State", replicas::state(replica, now)))
        (fact("Rows", html! { (number(replica.instances)) }))
        (fact("Started", ago(replica.started_at, now)))
        (fact("Lease", html! {
            "renewed " (ago(replica.renewed_at, now))
            @if replica.expires_at > now { small { "expires in " (between(now, replica.expires_at)) } }
        }))
        (fact("Version", html! { (escape(&replica.version)) }))
        (fact("Size", html! { (replica.relative_size) }))
        (fact("Labels", if replica.labels.is_empty() { html! { "none" } } else { parts::labels(&replica.labels) }))
        (fact("Kinds", html! { (escape(&replica.kinds.join(", "))) }))
        @if !replica.weight.is_empty() || !replica.max_weight.is_empty() { (fact("Weight held", replicas::holdings(replica))) }
        @if !replica.scope.is_empty() { (fact("Scope", html! { (escape(&replica.scope)) })) }
        @if let Some(grace) = replica.crash_grace { (fact("Crash grace", html! { (exact(grace)) })) }
        @if !replica.sick_in.is_empty() {
            (fact("Rows fail here and work elsewhere", html! { (escape(&replica.sick_in.join(", "))) }))
        }
    } }
}
