//! One row: its state and why, its settings, and what can be done to it.

use jiff::Timestamp;
use maud::{Markup, html};

use super::Page;
use super::parts::{self, ago, badge, card, fact, lines, sentence};
use super::row_records::{self as records, Listed};
use crate::admin::text::{self as text, escape};
use crate::inspect::{
    Checkpoint, ClaimEvent, Cursor, Inspector, Instance, Mail, Query, Row, RowRecord, RowTimings,
    Run, State, TopQuery,
};
use crate::ui::Access;
use crate::ui::action::{Action, Verb};
use crate::ui::place::{RowName, Search};
use crate::ui::refusal::Refusal;

pub struct RowPage {
    now: Timestamp,
    row: Row,
    /// If it was among the slowest or costliest of its kind lately.
    timings: Option<RowTimings>,
    cursor: Listed<Cursor>,
    holders: Listed<Instance>,
    runs: Listed<Run>,
    history: Listed<ClaimEvent>,
    checkpoints: Listed<Checkpoint>,
    mail: Listed<Mail>,
}

pub fn of_row<R: RowRecord>(name: &RowName, limit: u32) -> Query<R> {
    Query::new().kind(&name.kind).key(&name.key).limit(limit)
}

impl RowPage {
    pub async fn read(
        inspector: &Inspector,
        name: &RowName,
        with_secrets: bool,
    ) -> Result<Self, Refusal> {
        let (mut row, mut checkpoints, mut mail) =
            (of_row::<Row>(name, 1), of_row::<Checkpoint>(name, 10), of_row::<Mail>(name, 10));
        if with_secrets {
            (row, checkpoints, mail) =
                (row.with_config(), checkpoints.with_value(), mail.with_body());
        }
        let mut found = inspector.list(&row).await?;
        let row = found.items.pop().ok_or_else(|| name.unknown())?;
        let top = inspector.top(&TopQuery::new().kind(&name.kind).limit(200)).await?;
        Ok(Self {
            now: found.at,
            row,
            timings: top
                .slowest
                .into_iter()
                .chain(top.costliest)
                .find(|timed| timed.key == name.key),
            cursor: Listed::read(inspector, of_row(name, 1)).await?,
            holders: Listed::read(inspector, of_row(name, 50)).await?,
            runs: Listed::read(inspector, of_row::<Run>(name, 70).latest_first()).await?,
            history: Listed::read(inspector, of_row(name, 20)).await?,
            checkpoints: Listed::read(inspector, checkpoints).await?,
            mail: Listed::read(inspector, mail).await?,
        })
    }

    fn actions(&self) -> Markup {
        let row = &self.row;
        let action = |verb| Action::Row(verb, RowName::new(&row.kind, &row.key));
        html! { div.actions {
            @if row.suspended { (parts::button(&action(Verb::Resume), "Resume")) }
            @else if row.state != State::Disabled {
                (parts::button(&action(Verb::Wake), "Wake"))
                @if row.schedule.is_some() { (parts::button_that_asks(&action(Verb::Fire), "Fire")) }
            }
            @if !row.holders.is_empty() && row.target.is_some() { (parts::button_that_asks(&action(Verb::Move), "Move")) }
            (parts::button_that_asks(&action(Verb::Change), "Change"))
            @if !row.suspended { (parts::button_that_asks(&action(Verb::Suspend), "Suspend")) }
        } }
    }

    /// Unlike `Row::explain`, it leaves the error out, which has room of its own here.
    fn why(&self) -> String {
        let (row, now) = (&self.row, self.now);
        let since = text::age(row.since, now);
        let stuck = row.stuck_since.zip(row.stuck_in);
        let stuck = stuck.map(|(since, job)| {
            format!("its {job} has run for {}, and has not ended", text::between(since, now))
        });
        let state = match (row.state, &row.suspended_reason) {
            (State::Running, _) => {
                stuck.is_none().then(|| format!("it has been held for {since}, with no failure"))
            }
            (State::Failing, _) if row.failures == 1 => {
                Some(format!("its last pass failed {since} ago"))
            }
            (State::Failing, _) => {
                Some(format!("it has failed for {since}, {} times in a row", row.failures))
            }
            (State::Suspended, Some(reason)) => {
                Some(format!("it has been suspended for {since}: {reason}"))
            }
            (State::Suspended, None) => Some(format!("it has been suspended for {since}")),
            (State::Disabled, _) => Some(format!("its target has been 0 for {since}")),
            _ if row.holders.is_empty() => Some(format!("it has had no holder for {since}")),
            _ => Some(format!("it has had too few holders for {since}")),
        };
        let retry = row.retry_at.filter(|&at| at > now);
        let retry =
            retry.map(|at| format!("it waits {} more, as its error asked", text::between(now, at)));
        let overruns = self
            .timings
            .as_ref()
            .filter(|timings| row.schedule.is_none() && timings.mean_duration > row.poll_rate);
        let overruns = overruns.map(|_| "its passes take longer than its poll rate".into());
        let phrases = [stuck, state, retry, row.why_waiting(), overruns].into_iter().flatten();
        phrases.map(|phrase| sentence(&phrase)).collect::<Vec<_>>().join(" ")
    }

    fn facts(&self) -> Markup {
        let (row, now) = (&self.row, self.now);
        html! { dl.facts {
            @if let Some(schedule) = &row.schedule { (fact("Schedule", html! { code { (escape(&schedule.to_string())) } })) }
            @if row.next_run_at.is_some() { (fact(if row.failures > 0 { "Next try" } else { "Next run" }, html! { (text::next_run(row, now)) })) }
            @if let Some(at) = row.last_run_at { (fact("Last recorded run", ago(at, now))) }
            @for cursor in &self.cursor.records {
                // Until it has been counted, `follow` may be any part of a config, and an error may quote that.
                @let may_show = cursor.lag.is_some() || row.config.is_some();
                @if may_show { (fact("Follows", html! { code { (escape(&cursor.table())) } })) }
                (fact("Lag", html! {
                    @if let Some(why) = &cursor.lag_error {
                        "unknown" small { @if may_show { (escape(why)) } @else { code { "pgfleet cursors" } " says why" } }
                    }
                    @else { (text::lag(cursor)) @if cursor.lag == Some(1) { " row" } @else { " rows" } }
                }))
            }
            @if let Some(timings) = &self.timings {
                (fact("Mean pass", html! { (text::measured(timings.mean_duration)) small { "in the last five minutes" } }))
                (fact("Longest pass", html! { (text::measured(timings.max_duration)) }))
                (fact("Threads", html! { (text::rounded(timings.threads)) }))
            }
            (fact("Poll rate", html! { (text::exact(row.poll_rate)) }))
            (fact("Target", html! { (text::target(row)) }))
            (fact("Weight", html! { (parts::number(row.weight.into())) }))
            @if !row.requires.is_empty() { (fact("Requires", parts::labels(&row.requires))) }
            @if !row.scope.is_empty() { (fact("Scope", html! { (escape(&row.scope)) })) }
            (fact("Configured", ago(row.configured_at, now)))
        } }
    }
}

impl Page for RowPage {
    fn title(&self) -> String {
        format!("{} {}", self.row.kind, self.row.key)
    }

    fn content(&self, access: &Access) -> Markup {
        let (row, now) = (&self.row, self.now);
        html! {
            header.title {
                h1 {
                    a.kind href=(Search::of(&row.kind, "", "").href()) { (escape(&row.kind)) }
                    " " span.key { (escape(&text::visible_key(&row.key))) }
                }
                @if access.may_act { (self.actions()) }
            }
            section.card {
                p #state.state { (badge(text::condition(row))) " " (self.why()) }
                @if row.stuck_since.is_some() {
                    p.empty {
                        @if row.suspended { "It has been told to stop, and is dropped at its replica's " code { "drain_timeout" } ", 25 s by default." }
                        @else { "To start it afresh, suspend it until it has stopped, and resume it. With a " code { "Kind::timeout" } ", that happens by itself." }
                    }
                }
                @if let Some(error) = &row.last_error {
                    div.error.past[row.failures == 0] {
                        small {
                            "Last error" @if let Some(at) = row.last_error_at { ", " (ago(at, now)) }
                            @if row.failures == 0 { ". It has recovered since." }
                        }
                        pre { (lines(error)) }
                    }
                }
                (self.facts())
            }
            (card("Holders", html! {}, records::holders(&self.holders, now)))
            (card("Runs", html! { "latest first, with repeats counted" }, records::runs(&self.runs, now)))
            div.pair {
                (card("History", html! { "of its claims" }, records::history(&self.history, now)))
                div.stack {
                    (card("Checkpoint", html! {}, records::checkpoints(&self.checkpoints, now)))
                    (card("Mail", html! { "that has no answer yet" }, records::mail(&self.mail, now)))
                    (card("Config", html! {}, html! { div.padded { (records::secret(row.config.as_deref())) } }))
                }
            }
        }
    }
}
