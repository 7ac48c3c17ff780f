//! The actions that a row's page offers, which are those that can work.

use maud::{Markup, html};

use super::parts::{button_that_asks, capitalized, hidden_fields};
use crate::ui::action::{Action, Fields, FormToken, RowSubject, Verb};
use crate::ui::place::RowName;

pub struct Offer<'a> {
    pub name: &'a RowName,
    pub subject: &'a RowSubject,
    pub token: &'a FormToken,
}

impl Offer<'_> {
    pub fn buttons(&self) -> Markup {
        use Verb::*;
        let can = |verb| self.subject.obstacle(verb, None).is_none();
        let action = |verb| Action::Row(verb, self.name.clone(), None);
        let asking = [
            (Resume, "Resume"),
            (Fire, "Fire"),
            (Move, "Move"),
            (Rewind, "Rewind"),
            (Change, "Change"),
            (BringBack, "Bring back"),
        ];
        html! { div.actions {
            // Only this one does not ask first, as it can do no harm.
            @if can(Wake) {
                form method="post" action=(action(Wake).href()) {
                    (hidden_fields(&Fields::default().renewed(&self.subject.seen(Wake, None), self.token)))
                    button { "Wake" }
                }
            }
            @for (verb, label) in asking { @if can(verb) { (button_that_asks(&action(verb), label)) } }
            @if can(Suspend) && !can(Resume) { (button_that_asks(&action(Suspend), "Suspend")) }
        } }
    }

    /// What the row fails on, if that is one mail or one row of its table.
    pub fn blocker(&self) -> Markup {
        html! { @if let Some(blocker) = &self.subject.blocker {
            div #blocker.notice.warn {
                span { (capitalized(&blocker.name())) " blocks this row. Nothing behind it is handled until it succeeds or is set aside." }
                (button_that_asks(&Action::Row(Verb::SetAside, self.name.clone(), Some(blocker.id)), "Set aside"))
            }
        } }
    }
}
