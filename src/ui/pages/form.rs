//! An action's form, which says what will happen and on which facts, and asks first.

use maud::{Markup, html};
use serde_json::value::RawValue;

use super::Page;
use super::mail::contents;
use super::parts::{hidden_fields, row_link, row_name, sentence};
use crate::admin::text::{counted, escape};
use crate::ui::action::{Action, Change, Fields, FormToken, Stopping, Subject, Verb};
use crate::ui::refusal::Refusal;

pub struct Form {
    action: Action,
    fields: Fields,
    /// It is not read again after a refusal, as the database may be what failed.
    subject: Option<Subject>,
    /// What has changed since its user last saw the facts.
    changes: Vec<Change>,
    /// Why the last try failed.
    refusal: Option<Refusal>,
    sees_secrets: bool,
}

impl Form {
    /// With the facts as they are now, and what was typed into `earlier`.
    pub fn new(
        action: Action,
        earlier: Fields,
        subject: Subject,
        token: &FormToken,
        sees_secrets: bool,
    ) -> Self {
        let seen = subject.seen();
        let changes = seen.changes_since(&earlier.seen());
        Self {
            action,
            fields: earlier.renewed(&seen, token),
            subject: Some(subject),
            changes,
            refusal: None,
            sees_secrets,
        }
    }

    /// The form as it was sent, so it still takes effect only once.
    pub fn again(action: Action, fields: Fields, refusal: Option<Refusal>) -> Self {
        Self { action, fields, subject: None, changes: Vec::new(), refusal, sees_secrets: false }
    }

    /// The button, what comes between that and the name in the question, and what the action does.
    fn words(&self) -> (&'static str, &'static str, &'static str) {
        let Action::Row(verb, _, id) = self.action else {
            return (
                "Drain",
                "",
                "Each replica of this name hands its rows over, and claims no more until it is restarted.",
            );
        };
        let which = if id.is_some() { "this mail of" } else { "all that is set aside for" };
        match verb {
            Verb::Suspend => (
                "Suspend",
                "",
                "It stops on every replica, and does no work until someone resumes it. Its checkpoint and its mail are kept.",
            ),
            Verb::Resume => ("Resume", "", "It runs again."),
            Verb::Wake => ("Wake", "", "It ticks once, without waiting for its poll rate."),
            Verb::Fire => (
                "Fire",
                "",
                "The schedule runs once now, beside its usual times. What that run does cannot be undone from here.",
            ),
            Verb::Move => (
                "Move",
                "",
                "Its holder stops it, and another replica starts it anew. It loses what it keeps in memory.",
            ),
            Verb::Change => (
                "Change",
                "",
                "It takes effect at once. An app that declares the row again may undo it.",
            ),
            Verb::Rewind => (
                "Rewind",
                "the cursor of",
                "The cursor and all its shards deliver those rows again, so their handler runs on them a second time. \
                 What it wrote the first time stays. To empty a table as well, use pgfleet rewind with --truncate.",
            ),
            Verb::BringBack => (
                "Bring back",
                "",
                "It is declared as it was, and goes on from its checkpoint, mail and timers.",
            ),
            Verb::SetAside => (
                "Set aside",
                "what blocks",
                "The row goes on without it, so what is behind it is handled first. It is kept until you resend or drop it. An ask is refused instead.",
            ),
            Verb::Resend => (
                "Resend",
                which,
                "It goes back into the mailbox, as far as that has room, and the worker tries it again.",
            ),
            Verb::Drop => (
                "Drop",
                which,
                "It is deleted, and no pass gets it from now on. A pass that has it already may still act on it. This cannot be undone.",
            ),
        }
    }

    fn inputs(&self) -> Markup {
        let Fields { reason, to, poll_rate, target, weight, after_id, .. } = &self.fields;
        let setting = |label: &str, name: &str, value: &str, hint: &str| {
            html! { label { (label) input name=(name) value=(value) required autocomplete="off"; small { (hint) } } }
        };
        let receivers = match &self.subject {
            Some(Subject::Row { row, .. }) => Vec::from_iter(&row.receivers),
            _ => Vec::from_iter(Some(to).filter(|to| !to.is_empty())),
        };
        html! { @match self.action {
            Action::Row(Verb::Suspend, ..) => label {
                "Reason" input name="reason" value=(reason) maxlength="1000" autofocus[self.changes.is_empty()];
                small { "Optional. It shows wherever the row does, and replaces any earlier reason." }
            },
            Action::Row(Verb::Move, ..) => label { "To" select name="to" {
                option value="" { "the least loaded replica" }
                @for name in receivers { option value=(name) selected[name == to] { (escape(name)) } }
            } },
            Action::Row(Verb::Change, ..) => {
                (setting("Poll rate", "poll_rate", poll_rate, "The time between two ticks, as in 500ms, 30s or 1h."))
                (setting("Target", "target", target, "How many replicas run it at once. no-limit is one on each."))
                (setting("Weight", "weight", weight, "Its cost against other rows of its kind."))
                @if self.fields.lowers_target() {
                    input type="hidden" name="confirmed_target" value=(target);
                    p.notice.warn role="alert" {
                        @if target.trim() == "0" { "A target of 0 stops the row everywhere." } @else { "A lower target may stop some of its instances." }
                        " Press Change again to go ahead."
                    }
                }
            },
            Action::Row(Verb::Rewind, ..) => {
                label {
                    "Deliver again the rows above id" input name="after_id" value=(after_id) inputmode="numeric" autocomplete="off";
                    small { "Leave it empty for all the rows of its table." }
                }
                label.check {
                    input type="checkbox" name="despite_pruning" checked[!self.fields.despite_pruning.is_empty()];
                    "Go on even if some of those rows have been deleted"
                }
            },
            _ => {},
        } }
    }

    /// The facts, apart from those that the fields show.
    fn facts(&self) -> Markup {
        let seen = self.fields.seen();
        let shown =
            if matches!(self.action, Action::Row(Verb::Change, ..)) { 1 } else { usize::MAX };
        html! { dl.seen { @for (name, value) in seen.facts().iter().take(shown) { dt { (name) } dd { (value) } } } }
    }

    /// What the one mail that it is about says.
    fn mail(&self) -> Option<Markup> {
        let Some(Subject::Row { row, .. }) = &self.subject else { return None };
        let mail = row.mail.as_ref().filter(|_| self.sees_secrets)?;
        let body = RawValue::from_string(mail.body.clone()?).ok()?;
        Some(html! { div.mails { (contents(mail.reason.as_deref(), Some(&body))) } })
    }

    fn stopping(&self) -> &[Stopping] {
        match &self.subject {
            Some(Subject::Replica { replica, .. }) => &replica.stopping,
            _ => &[],
        }
    }
}

fn warning(Stopping { kind, lacks_room, rows, keys }: &Stopping) -> Markup {
    html! { div.notice.warn {
        p {
            (counted(*rows, "row")) " of " (escape(kind))
            @if *lacks_room { " may stop, as the other replicas have too little room for all that this one holds." }
            @else { " would stop, as no other replica has the kind, scope and labels for that." }
        }
        span.chips {
            @for key in keys { (row_link(kind, key)) }
            @if *rows > keys.len() as u64 { "and " (rows - keys.len() as u64) " more" }
        }
    } }
}

impl Page for Form {
    fn title(&self) -> String {
        self.words().0.into()
    }

    fn content(&self, _: Option<&FormToken>) -> Markup {
        let (verb, link, effect) = self.words();
        let obstacle = self.subject.as_ref().and_then(Subject::obstacle);
        let is_grave = matches!(
            self.action,
            Action::Row(Verb::Suspend | Verb::Drop | Verb::Rewind, ..) | Action::Drain(_)
        ) || self.fields.lowers_target();
        let back = self.action.place().href();
        html! {
            form.card.ask method="post" action=(self.action.href()) {
                h1 {
                    (verb) " " @if !link.is_empty() { (link) " " }
                    @match &self.action {
                        Action::Row(_, row, _) => (row_name(&row.kind, &row.key)),
                        Action::Drain(replica) => span.key { (escape(&replica.name)) },
                    }
                    "?"
                }
                @if !self.changes.is_empty() {
                    div #changed.notice.warn role="alert" {
                        p { b { "Nothing was done, as this has changed since you saw it." } }
                        @for Change { name, was, is } in &self.changes { p { (name) ": it was “" (was) "”, and is now “" (is) "”." } }
                    }
                }
                @if let Some(obstacle) = obstacle {
                    p #refusal.notice { "That cannot be done now: " (obstacle) ". Nothing was done." }
                    div.actions { a.button href=(back) { "Go back" } }
                } @else {
                    p { (effect) }
                    @if let Some(refusal) = &self.refusal {
                        p #refusal.notice.bad role="alert" {
                            (refusal.title) ". " (sentence(&refusal.detail))
                            @if refusal.status == 503 { " It may have taken effect. Sending it again will not do it twice." }
                        }
                    }
                    (self.facts())
                    (self.mail().unwrap_or_default())
                    @for rows in self.stopping() { (warning(rows)) }
                    (self.inputs())
                    (hidden_fields(&self.fields))
                    div.actions {
                        button.primary.danger[is_grave] { (verb) }
                        a.button href=(back) { "Cancel" }
                    }
                }
            }
        }
    }
}
