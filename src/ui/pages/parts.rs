//! The pieces that several pages share. Text from the database goes through `escape`, which shows
//! control characters, and then through maud, which keeps it from being markup.

use std::collections::BTreeMap;

use jiff::Timestamp;
use maud::{Markup, html};

use crate::admin::text::{self as text, escape};
use crate::inspect::{Row, RowTimings};
use crate::ui::action::Action;
use crate::ui::place::{Place, ReplicaName, RowName};

pub fn card(title: &str, aside: Markup, content: Markup) -> Markup {
    html! { section.card { header { h2 { (title) } span.dim { (aside) } } (content) } }
}

pub fn empty(why: &str) -> Markup {
    html! { p.empty { (why) } }
}

/// A state, in its colour. The word carries the meaning too.
pub fn badge(word: &str) -> Markup {
    badge_with("", word)
}

pub fn badge_with(prefix: &str, word: &str) -> Markup {
    let tone = match word {
        "running" | "active" | "succeeded" | "recovered" | "claimed" => "good",
        "short" | "draining" | "set_aside" => "warn",
        "stuck" | "failing" | "failed" | "unserved" | "expired" | "sick" => "bad",
        _ => "plain",
    };
    html! { span.badge.(tone) { (prefix) (word.replace('_', " ")) } }
}

/// With commas between the thousands.
pub fn number(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

pub fn counted(how_many: u64, noun: &str) -> String {
    text::count(how_many, noun).replacen(&how_many.to_string(), &number(how_many), 1)
}

/// One of the library's phrases, with a capital and a full stop.
pub fn sentence(phrase: &str) -> String {
    let mut sentence = escape(phrase.trim_end_matches('.')) + ".";
    if let Some(first) = sentence.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    sentence
}

/// Text of several lines, such as an error.
pub fn lines(text: &str) -> String {
    text.lines().map(escape).collect::<Vec<_>>().join("\n")
}

fn utc(at: Timestamp) -> String {
    at.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

pub fn ago(at: Timestamp, now: Timestamp) -> Markup {
    html! { time title=(utc(at)) { (text::ago(at, now)) } }
}

/// How long ago, with the time itself below.
pub fn moment(at: Timestamp, now: Timestamp) -> Markup {
    html! { time { (text::ago(at, now)) small { (utc(at)) } } }
}

pub fn row_name(kind: &str, key: &str) -> Markup {
    html! { span.kind { (escape(kind)) } " " span.key { (escape(&text::visible_key(key))) } }
}

pub fn row_link(kind: &str, key: &str) -> Markup {
    html! { a.name href=(Place::Row(RowName::new(kind, key)).href()) { (row_name(kind, key)) } }
}

pub fn replica_link(name: &str) -> Markup {
    html! { a.name href=(Place::Replica(ReplicaName { name: name.into() }).href()) { (escape(name)) } }
}

pub fn labels(labels: &BTreeMap<String, String>) -> Markup {
    html! { span.chips { @for (name, value) in labels { span.chip { (escape(name)) "=" (escape(value)) } } } }
}

pub fn fact(name: &str, value: Markup) -> Markup {
    html! { div { dt { (name) } dd { (value) } } }
}

/// Takes the action at once.
pub fn button(action: &Action, label: &str) -> Markup {
    html! { form method="post" action=(action.href()) { button { (label) } } }
}

/// Leads to the action's form.
pub fn button_that_asks(action: &Action, label: &str) -> Markup {
    html! { a.button href=(action.href()) { (label) "…" } }
}

/// A heading that begins with `#` is of a column of numbers. One that ends with `?` is left out on a
/// phone, and its cells have the class `minor`.
pub fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll { table {
            thead { tr { @for heading in headings {
                th.number[heading.starts_with('#')].minor[heading.ends_with('?')] scope="col" { (heading.trim_matches(['#', '?'])) }
            } } }
            tbody { (rows) }
        } }
    }
}

pub fn rows_table(rows: &[Row], now: Timestamp) -> Markup {
    const MOST_HOLDERS: usize = 3;
    let body = html! { @for row in rows { tr {
        td.narrow { (badge(text::condition(row))) }
        td.grow {
            (row_link(&row.kind, &row.key))
            @if !row.scope.is_empty() { " " span.chip title="Scope" { (escape(&row.scope)) } }
            @let why = row.explain(now);
            @if !why.is_empty() { small.why { (escape(&why)) } }
        }
        td.minor { span.chips {
            @for holder in row.holders.iter().take(MOST_HOLDERS) { (replica_link(holder)) }
            @if row.holders.len() > MOST_HOLDERS { span.dim { "and " (row.holders.len() - MOST_HOLDERS) " more" } }
        } }
        td.minor.tight { (escape(&text::every(row))) small { (text::next_run(row, now)) } }
        td.number { (text::age(row.stuck_since.or(row.since), now)) }
    } } };
    table(&["State", "Row", "Held by?", "Every?", "#For"], body)
}

/// The slowest and the costliest rows, side by side.
pub fn rankings(slowest: &[RowTimings], costliest: &[RowTimings]) -> Markup {
    let ranking =
        |rows: &[RowTimings], headings: [&str; 2], figures: fn(&RowTimings) -> [String; 2]| {
            if rows.is_empty() {
                return empty("No pass has been timed in the last five minutes.");
            }
            let body = html! { @for row in rows { tr {
                td.grow { (row_link(&row.kind, &row.key)) }
                td.minor.tight { (replica_link(&row.replica)) }
                @for figure in figures(row) { td.number { (figure) } }
            } } };
            table(&["Row", "On?", headings[0], headings[1]], body)
        };
    let slowest = ranking(slowest, ["#Mean", "#Longest"], |row| {
        [row.mean_duration, row.max_duration].map(text::measured)
    });
    let costliest = ranking(costliest, ["#Passes", "#Threads"], |row| {
        [number(row.passes), text::rounded(row.threads)]
    });
    html! { div.pair {
        (card("Slowest rows", html! { "by their longest pass" }, slowest))
        (card("Costliest rows", html! { "by the threads they keep busy" }, costliest))
    } }
}
