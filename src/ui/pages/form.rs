//! An action's form, which says what will happen and asks first.

use std::collections::BTreeSet;

use maud::{Markup, html};
use pgfleet_actors::model::in_chain;

use super::Page;
use super::parts::{row_name, sentence};
use super::row::of_row;
use crate::admin::text::{self as text, escape};
use crate::inspect::{Inspector, Query, Replica, ReplicaState, Row};
use crate::ui::Access;
use crate::ui::action::{Action, Fields, Verb};
use crate::ui::place::RowName;
use crate::ui::refusal::Refusal;

pub struct Form {
    action: Action,
    fields: Fields,
    /// The replicas that a move suggests.
    receivers: Vec<String>,
    /// The kinds that a drain may leave with no replica.
    orphans: BTreeSet<String>,
    /// Why the last try failed.
    refusal: Option<Refusal>,
}

impl Form {
    pub async fn read(inspector: &Inspector, action: Action) -> Result<Self, Refusal> {
        let row = async |name: &RowName| {
            inspector.list(&of_row::<Row>(name, 1)).await?.items.pop().ok_or_else(|| name.unknown())
        };
        let replicas = Query::<Replica>::new().states([ReplicaState::Active]).limit(u32::MAX);
        let mut form = Self::again(action.clone(), Fields::default(), None);
        match &action {
            Action::Row(Verb::Change, name) => form.fields = settings_of(&row(name).await?),
            Action::Row(Verb::Move, name) => {
                form.receivers =
                    receivers(&row(name).await?, inspector.list(&replicas).await?.items);
            }
            Action::Drain(replica) => {
                form.orphans = orphans(&replica.name, &inspector.list(&replicas).await?.items)
            }
            Action::Row(..) => {}
        }
        Ok(form)
    }

    /// With what was typed. It reads nothing, as the database may be what failed.
    pub fn again(action: Action, fields: Fields, refusal: Option<Refusal>) -> Self {
        let receivers = Vec::from_iter(Some(fields.to.clone()).filter(|to| !to.is_empty()));
        Self { action, fields, receivers, orphans: BTreeSet::new(), refusal }
    }

    /// The verb, and what it does.
    fn words(&self) -> (&'static str, &'static str) {
        match self.action {
            Action::Row(Verb::Suspend, _) => (
                "Suspend",
                "It stops on every replica, and does no work until someone resumes it. Its checkpoint and its mail are kept.",
            ),
            Action::Row(Verb::Resume, _) => ("Resume", "A replica claims it, and it runs again."),
            Action::Row(Verb::Wake, _) => {
                ("Wake", "It ticks once, without waiting for its poll rate.")
            }
            Action::Row(Verb::Fire, _) => (
                "Fire",
                "The schedule runs once now, beside its usual times. What that run does cannot be undone from here.",
            ),
            Action::Row(Verb::Move, _) => (
                "Move",
                "Its holder stops it, and another replica starts it anew. It loses what it keeps in memory.",
            ),
            Action::Row(Verb::Change, _) => (
                "Change",
                "It takes effect at once. An app that declares the row again may undo it.",
            ),
            Action::Drain(_) => (
                "Drain",
                "Each replica of this name hands its rows over, and claims no more until it is restarted. Rows that no other replica can run stop.",
            ),
        }
    }

    fn inputs(&self) -> Markup {
        let Fields {
            reason,
            to,
            poll_rate,
            target,
            weight,
            old_poll_rate,
            old_target,
            old_weight,
            ..
        } = &self.fields;
        let setting = |label: &str, name: &str, value: &str, old: &str, hint: &str| {
            html! {
                label { (label) input name=(name) value=(value) required autocomplete="off"; small { (hint) } }
                input type="hidden" name={ "old_" (name) } value=(old);
            }
        };
        html! { @match self.action {
            Action::Row(Verb::Suspend, _) => label {
                "Reason" input name="reason" value=(reason) maxlength="1000" autofocus;
                small { "Optional. It shows wherever the row does." }
            },
            Action::Row(Verb::Move, _) => label { "To" select name="to" autofocus {
                option value="" { "the least loaded replica" }
                @for name in &self.receivers { option value=(name) selected[name == to] { (escape(name)) } }
            } },
            Action::Row(Verb::Change, _) => {
                (setting("Poll rate", "poll_rate", poll_rate, old_poll_rate, "The time between two ticks, as in 500ms, 30s or 1h."))
                (setting("Target", "target", target, old_target, "How many replicas run it at once. no-limit is one on each."))
                (setting("Weight", "weight", weight, old_weight, "Its cost against other rows of its kind."))
                @if self.fields.lowers_target() {
                    input type="hidden" name="confirmed_target" value=(target);
                    p.notice.warn role="alert" {
                        @if target.trim() == "0" { "A target of 0 stops the row everywhere." } @else { "A lower target may stop some of its instances." }
                        " Press Change again to go ahead."
                    }
                }
            },
            Action::Drain(_) if !self.orphans.is_empty() => p.notice.warn {
                "No other active replica in its scope runs " (escape(&Vec::from_iter(self.orphans.iter().map(String::as_str)).join(", ")))
                ". Such rows stop until one does."
            },
            _ => {},
        } }
    }
}

fn settings_of(row: &Row) -> Fields {
    let (poll_rate, target, weight) =
        (text::exact(row.poll_rate), text::target(row), row.weight.to_string());
    Fields {
        old_poll_rate: poll_rate.clone(),
        old_target: target.clone(),
        old_weight: weight.clone(),
        poll_rate,
        target,
        weight,
        ..Fields::default()
    }
}

/// The names of those that are eligible for the row, and do not hold it.
fn receivers(row: &Row, mut replicas: Vec<Replica>) -> Vec<String> {
    replicas.retain(|replica| {
        replica.kinds.contains(&row.kind)
            && in_chain(&replica.scope, &row.scope)
            && row.requires.iter().all(|(name, value)| replica.labels.get(name) == Some(value))
            && !row.holders.contains(&replica.name)
    });
    replicas.dedup_by(|a, b| a.name == b.name);
    replicas.into_iter().map(|replica| replica.name).collect()
}

/// The kinds that replicas of this name hold, and that no other runs in their chain of scopes.
fn orphans(name: &str, replicas: &[Replica]) -> BTreeSet<String> {
    let (leaving, staying): (Vec<_>, Vec<_>) =
        replicas.iter().partition(|replica| replica.name == name);
    let held =
        leaving.iter().flat_map(|replica| replica.weight.keys().map(|kind| (kind, &replica.scope)));
    held.filter(|(kind, scope)| {
        !staying.iter().any(|other| other.kinds.contains(kind) && in_chain(&other.scope, scope))
    })
    .map(|(kind, _)| kind.clone())
    .collect()
}

impl Page for Form {
    fn title(&self) -> String {
        self.words().0.into()
    }

    fn content(&self, _: &Access) -> Markup {
        let (verb, effect) = self.words();
        let stops_work = matches!(self.action, Action::Row(Verb::Suspend, _) | Action::Drain(_))
            || self.fields.lowers_target();
        html! {
            form.card.ask method="post" action=(self.action.href()) {
                h1 {
                    (verb) " "
                    @match &self.action {
                        Action::Row(_, row) => (row_name(&row.kind, &row.key)),
                        Action::Drain(replica) => span.key { (escape(&replica.name)) },
                    }
                    "?"
                }
                p { (effect) }
                @if let Some(refusal) = &self.refusal {
                    p #refusal.notice.bad role="alert" {
                        (refusal.title) ". " (sentence(&refusal.detail))
                        @if refusal.status == 503 { " It may or may not have taken effect." }
                    }
                }
                (self.inputs())
                div.actions {
                    button.primary.danger[stops_work] { (verb) }
                    a.button href=(self.action.place().href()) { "Cancel" }
                }
            }
        }
    }
}
