//! One row: its state and why, its settings, and what can be done to it.

use jiff::Timestamp;
use maud::{Markup, html};

use super::Page;
use super::mail::Mailbox;
use super::parts::{self, DURATIONS_OVER, ago, badge, card, fact, lines, sentence};
use super::row_actions::Offer;
use super::row_records::{self as records, Listed};
use crate::admin::text::{self as text, escape};
use crate::inspect::{
    Checkpoint, ClaimEvent, Cursor, Inspector, Instance, Query, RetiredRow, Row, RowRecord,
    RowTimings, Run, State, TopQuery,
};
use crate::ui::action::{FormToken, RowSubject};
use crate::ui::place::{RowName, Search};
use crate::ui::refusal::Refusal;

/// What a row has whether or not it is retired.
struct Kept {
    name: RowName,
    /// Read only if the database would allow actions.
    subject: Option<RowSubject>,
    history: Listed<ClaimEvent>,
    checkpoints: Listed<Checkpoint>,
    mail: Mailbox,
}

struct RowPage {
    now: Timestamp,
    row: Row,
    kept: Kept,
    /// If it was among the slowest or costliest of its kind lately.
    timings: Option<RowTimings>,
    timings_cover: String,
    cursor: Listed<Cursor>,
    holders: Listed<Instance>,
    runs: Listed<Run>,
}

struct RetiredRowPage {
    now: Timestamp,
    row: RetiredRow,
    kept: Kept,
}

fn of_row<R: RowRecord>(name: &RowName, limit: u32) -> Query<R> {
    Query::new().kind(&name.kind).key(&name.key).limit(limit)
}

pub async fn read(
    inspector: &Inspector,
    name: &RowName,
    with_secrets: bool,
    can_act: bool,
) -> Result<Box<dyn Page>, Refusal> {
    let (mut row, mut checkpoints) = (of_row::<Row>(name, 1), of_row::<Checkpoint>(name, 10));
    if with_secrets {
        (row, checkpoints) = (row.with_config(), checkpoints.with_value());
    }
    let kept = Kept {
        name: name.clone(),
        // First, so that a button never carries newer facts than the page shows.
        subject: if can_act { Some(RowSubject::read(inspector, name).await?) } else { None },
        history: Listed::read(inspector, of_row(name, 20)).await?,
        checkpoints: Listed::read(inspector, checkpoints).await?,
        mail: Mailbox::read(inspector, name, with_secrets).await?,
    };
    let mut found = inspector.list(&row).await?;
    let Some(row) = found.items.pop() else {
        let row = Listed::read(inspector, of_row(name, 1))
            .await?
            .records
            .pop()
            .ok_or_else(|| name.unknown())?;
        return Ok(Box::new(RetiredRowPage { now: found.at, row, kept }));
    };
    let top =
        inspector.top(&TopQuery::new().kind(&name.kind).since(DURATIONS_OVER).limit(200)).await?;
    Ok(Box::new(RowPage {
        now: found.at,
        row,
        kept,
        timings_cover: parts::covered(&top, DURATIONS_OVER),
        timings: top.slowest.into_iter().chain(top.costliest).find(|timed| timed.key == name.key),
        cursor: Listed::read(inspector, of_row(name, 1)).await?,
        holders: Listed::read(inspector, of_row(name, 50)).await?,
        runs: Listed::read(inspector, of_row::<Run>(name, 70).latest_first()).await?,
    }))
}

impl Kept {
    fn title(&self) -> String {
        format!("{} {}", self.name.kind, text::visible_key(&self.name.key))
    }

    /// The page, with the card `state` at its top, and more cards between the mail and the history.
    fn around(
        &self,
        state: Markup,
        cards: Markup,
        config: Markup,
        now: Timestamp,
        token: Option<&FormToken>,
    ) -> Markup {
        let name @ RowName { kind, key } = &self.name;
        let offer =
            self.subject.as_ref().zip(token).map(|(subject, token)| Offer { name, subject, token });
        html! {
            header.title {
                h1 { a.kind href=(Search::of(kind, "", "").href()) { (escape(kind)) } " " span.key { (text::visible_key(key)) } }
                @if let Some(offer) = &offer { (offer.buttons()) }
            }
            section.card { (state) }
            @if let Some(offer) = &offer { (offer.blocker()) }
            (self.mail.cards(name, offer.is_some()))
            (cards)
            div.pair {
                (card("History", html! { "of its claims" }, records::history(&self.history, now)))
                div.stack {
                    (card("Checkpoint", html! {}, records::checkpoints(&self.checkpoints, now)))
                    (self.mail.card_if_empty())
                    (config)
                }
            }
        }
    }
}

impl RowPage {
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
            (State::Failing, _) => Some(format!(
                "it has failed {} times in a row, the first {since} ago",
                row.failures
            )),
            (State::Suspended, Some(reason)) => {
                Some(format!("it has been suspended for {since}: {reason}"))
            }
            (State::Suspended, None) => Some(format!("it has been suspended for {since}")),
            (State::Disabled, _) => {
                Some(format!("it has been disabled for {since}, as its target is 0"))
            }
            _ if row.holders.is_empty() => Some(format!("it has had no holder for {since}")),
            _ => Some(format!("it has had too few holders for {since}")),
        };
        let retry = row.retry_at.filter(|&at| at > now);
        let retry =
            retry.map(|at| format!("it waits {} more, as its error asked", text::between(now, at)));
        let overruns = self.timings.as_ref().filter(|timings| {
            let in_a_pass =
                timings.mean_duration.as_secs_f64() * timings.timed as f64 / timings.passes as f64;
            row.state == State::Running
                && row.schedule.is_none()
                && in_a_pass.is_finite()
                && in_a_pass > row.poll_rate.as_secs_f64()
        });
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
                (fact(&format!("Its work in {}", self.timings_cover), html! {
                    @if timings.timed > 0 { "mean " (text::measured(timings.mean_duration)) ", longest " (text::measured(timings.max_duration)) ", " }
                    (text::rounded(timings.threads)) " threads"
                }))
            }
            (fact("Poll rate", html! { (text::exact(row.poll_rate)) }))
            (fact("Target", html! { (text::target(row)) }))
            (fact("Weight", html! { (text::number(row.weight.into())) }))
            @if !row.requires.is_empty() { (fact("Requires", parts::labels(&row.requires))) }
            @if !row.scope.is_empty() { (fact("Scope", html! { (escape(&row.scope)) })) }
            (fact("Configured", ago(row.configured_at, now)))
        } }
    }
}

impl Page for RowPage {
    fn title(&self) -> String {
        self.kept.title()
    }

    fn content(&self, token: Option<&FormToken>) -> Markup {
        let (row, now) = (&self.row, self.now);
        let state = html! {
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
        };
        let cards = html! {
            (card("Holders", html! {}, records::holders(&self.holders, now)))
            (card("Runs", html! { "latest first, with repeats counted" }, records::runs(&self.runs, now)))
        };
        let config = card(
            "Config",
            html! {},
            html! { div.padded { (records::secret(row.config.as_deref())) } },
        );
        self.kept.around(state, cards, config, now, token)
    }
}

impl Page for RetiredRowPage {
    fn title(&self) -> String {
        self.kept.title()
    }

    fn content(&self, token: Option<&FormToken>) -> Markup {
        let row = &self.row;
        let state = html! { p #state.state {
            (badge("retired")) " It was retired " (ago(row.retired_at, self.now))
            ". It does not run, and keeps its checkpoint, mail and timers until it is declared again."
            @if row.suspended {
                " It will then still be suspended" @if let Some(reason) = &row.suspended_reason { ": " (escape(reason)) } "."
            }
        } };
        self.kept.around(state, html! {}, html! {}, self.now, token)
    }
}
