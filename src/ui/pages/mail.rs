//! Mail: a row's, on its page, and whole lists of one state.

use jiff::Timestamp;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Page;
use super::parts::{
    ago, button_that_asks, card, empty, lines, lists_of_rows, paging, row_link, sentence,
};
use super::row_records::secret;
use crate::Error;
use crate::admin::Filter;
use crate::admin::text::{at_least, between, counted, escape, number, utc};
use crate::inspect::{self, Inspector, Mail, MailState, Query};
use crate::ui::action::{Action, FormToken, Verb};
use crate::ui::place::{MailSearch, Place, RowName};
use crate::ui::refusal::Refusal;

const ON_ROWS_PAGE: u32 = 5;
const PAGE_SIZE: u32 = 25;
const MOST_COUNTED: u64 = 10_000;

/// The reason of a cursor's copy that is set aside only to keep its order; see the SQL function `_waits_in_lane`.
const WAITS_IN_LANE: &str = "it waits behind an earlier row with the same shard value";

fn title(state: MailState) -> &'static str {
    match state {
        MailState::SetAside => "Set aside",
        MailState::Waiting => "Waiting mail",
        MailState::Delayed => "Timers and delayed mail",
    }
}

fn query(row: Option<&RowName>, state: MailState, with_secrets: bool) -> Query<Mail> {
    let query = match state {
        MailState::Delayed => Query::new().delayed_by_due_time(),
        MailState::SetAside if row.is_none() => Query::new().set_aside_latest_first(),
        _ => Query::<Mail>::new().states([state]),
    };
    let query = row.into_iter().fold(query, |query, row| query.kind(&row.kind).key(&row.key));
    if with_secrets { query.with_body() } else { query }
}

/// The first of a row's mail in each state that it has any in. It is an error's message if the role may not read it.
pub struct Mailbox(Result<Vec<Pile>, String>);

struct Pile {
    state: MailState,
    /// Up to one more than [`MOST_COUNTED`].
    count: u64,
    first: inspect::Page<Mail>,
}

impl Mailbox {
    pub async fn read(
        inspector: &Inspector,
        row: &RowName,
        with_secrets: bool,
    ) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Count {
            state: MailState,
            count: u64,
        }
        let (db, filter) = (inspector.database(), Filter::row(Some(&row.kind), Some(&row.key)));
        let sql = format!(
            "SELECT wanted AS state, (SELECT count(*) FROM (SELECT FROM {}.mail WHERE {filter} AND state = wanted LIMIT {MOST_COUNTED} + 1) counted)
             FROM unnest('{{set_aside,waiting,delayed}}'::text[]) AS wanted",
            db.schema
        );
        let counts: Vec<Count> = match db.select(&sql, &filter).await {
            Err(Error::Database { message, .. }) => return Ok(Self(Err(message.to_string()))),
            answer => answer?.parse()?,
        };
        let mut piles = Vec::new();
        for Count { state, count } in counts.into_iter().filter(|counted| counted.count > 0) {
            let first =
                inspector.list(&query(Some(row), state, with_secrets).limit(ON_ROWS_PAGE)).await?;
            piles.push(Pile { state, count, first });
        }
        Ok(Self(Ok(piles)))
    }

    /// A card for each state that has mail.
    pub fn cards(&self, row: &RowName, may_act: bool) -> Markup {
        html! { @for Pile { state, count, first } in self.0.iter().flatten() {
            @let count = format!("{}{}", at_least(*count > MOST_COUNTED), number(MOST_COUNTED.min(*count)));
            section.card id=(state) {
                header {
                    h2 { (title(*state)) " " span.badge.warn[*state == MailState::SetAside] { (count) } }
                    @if may_act && first.items.len() > 1 { (actions_on_all(row, *state)) }
                }
                (list(&first.items, first.at, false, may_act))
                @if first.next.is_some() {
                    @let search = MailSearch { kind: Some(row.kind.clone()), key: Some(row.key.clone()), state: Some(*state), after: None };
                    footer { a href=(Place::Mail(search).href()) { "See all" } }
                }
            }
        } }
    }

    /// A card that says why there is no other.
    pub fn card_if_empty(&self) -> Markup {
        match &self.0 {
            Err(refusal) => card("Mail", html! {}, empty(&sentence(refusal))),
            Ok(piles) if piles.is_empty() => card(
                "Mail",
                html! {},
                empty("No mail is waiting or set aside, and no timer is set."),
            ),
            Ok(_) => html! {},
        }
    }
}

fn actions_on_all(row: &RowName, state: MailState) -> Markup {
    html! { @if state == MailState::SetAside { div.actions {
        (button_that_asks(&Action::Row(Verb::Resend, row.clone(), None), "Resend all"))
        (button_that_asks(&Action::Row(Verb::Drop, row.clone(), None), "Drop all"))
    } } }
}

/// The reason and the body. Both are secrets, as the reason may quote the body.
pub fn contents(reason: Option<&str>, body: Option<&RawValue>) -> Markup {
    /// A cursor keeps its copy of a table's row as text within the body.
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Copy {
        id: i64,
        row: String,
    }
    let copy = body.and_then(|body| serde_json::from_str::<Copy>(body.get()).ok());
    let copy = copy.and_then(|Copy { id, row }| Some((id, RawValue::from_string(row).ok()?)));
    html! {
        @if let (Some(reason), Some(_)) = (reason, body) { p.text.reason { (lines(reason)) } }
        @if let Some((id, row)) = &copy { p.dim { "Table row " (id) } (secret(Some(row))) } @else { (secret(body)) }
    }
}

fn list(mails: &[Mail], now: Timestamp, names_rows: bool, may_act: bool) -> Markup {
    html! { ul.mails { @for mail in mails { li {
        div {
            @if names_rows { p { (row_link(&mail.kind, &mail.key)) } }
            @if let Some(timer) = &mail.timer { p { "Timer " span.key { (escape(timer)) } } }
            (contents(mail.reason.as_deref(), mail.body.as_deref()))
            small {
                @match (mail.set_aside_at, mail.deliver_at.filter(|_| mail.state == MailState::Delayed)) {
                    (Some(at), _) => { "set aside " (ago(at, now)) }
                    (_, Some(due)) if due > now => { "due in " (between(now, due)) ", at " (utc(due)) }
                    (_, Some(due)) => span.alarm { "due " (ago(due, now)) },
                    _ => { "sent " (ago(mail.sent_at, now)) }
                }
                @if mail.tries > 0 { " · tried " (counted(mail.tries.into(), "time")) }
                " · " @if mail.deadline.is_some() { "ask " } @else { "id " } (mail.id)
            }
        }
        @if may_act { div.actions {
            @let action = |verb| Action::Row(verb, RowName::new(&mail.kind, &mail.key), Some(mail.id));
            @if mail.state == MailState::SetAside && mail.reason.as_deref() != Some(WAITS_IN_LANE) {
                (button_that_asks(&action(Verb::Resend), "Resend"))
            }
            (button_that_asks(&action(Verb::Drop), "Drop"))
        } }
    } } } }
}

pub struct MailPage {
    search: MailSearch,
    row: Option<RowName>,
    state: MailState,
    mails: inspect::Page<Mail>,
}

impl MailPage {
    pub async fn read(
        inspector: &Inspector,
        search: &MailSearch,
        with_secrets: bool,
    ) -> Result<Self, Refusal> {
        let state = search.state.unwrap_or(MailState::SetAside);
        let row = search
            .kind
            .as_ref()
            .zip(search.key.as_ref())
            .map(|(kind, key)| RowName::new(kind, key));
        if row.is_none()
            && (state != MailState::SetAside || search.kind.is_some() || search.key.is_some())
        {
            return Err(Refusal::invalid(
                "give both a `kind` and a `key`; of the whole fleet, only set-aside mail is listed",
            ));
        }
        let after = search.after.as_deref().map(str::parse).transpose()?;
        let query = after.into_iter().fold(query(row.as_ref(), state, with_secrets), Query::after);
        Ok(Self {
            search: search.clone(),
            row,
            state,
            mails: inspector.list(&query.limit(PAGE_SIZE)).await?,
        })
    }
}

impl Page for MailPage {
    fn title(&self) -> String {
        title(self.state).into()
    }

    fn content(&self, token: Option<&FormToken>) -> Markup {
        let inspect::Page { at, items, next } = &self.mails;
        let after = |after| Place::Mail(MailSearch { after, ..self.search.clone() }).href();
        html! {
            @if let Some(row) = &self.row {
                header.title {
                    h1 { (title(self.state)) ": " (row_link(&row.kind, &row.key)) }
                    @if token.is_some() && !items.is_empty() { (actions_on_all(row, self.state)) }
                }
            } @else {
                (lists_of_rows("mail"))
            }
            section.card {
                @if !items.is_empty() {
                    (list(items, *at, self.row.is_none(), token.is_some()))
                    (paging(counted(items.len() as u64, "message"), self.search.after.is_none(), next.as_ref(), after))
                } @else if self.row.is_some() || self.search.after.is_some() {
                    (empty("There is no more."))
                } @else {
                    (empty("Nothing is set aside. Mail that a worker refuses shows here, and so do the table rows that a cursor gives up on."))
                }
            }
        }
    }
}
