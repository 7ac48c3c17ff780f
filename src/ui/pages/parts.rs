//! The pieces that several pages share. Text from the database goes through `escape`, which shows
//! control characters, and then through maud, which keeps it from being markup.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};

use crate::admin::text::{self as text, escape, number, utc};
use crate::inspect::{PageToken, Row, RowTimings, Top};
use crate::ui::action::{Action, Fields};
use crate::ui::place::{Place, ReplicaName, RowName};

/// How far back the rates go, so that they follow the present.
pub const RATES_OVER: Duration = Duration::from_secs(60);

/// How far back the durations go, so that they include work that is seldom done.
pub const DURATIONS_OVER: Duration = Duration::from_secs(300);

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
        "short" | "draining" | "set_aside" | "paused" => "warn",
        "stuck" | "failing" | "failed" | "unserved" | "expired" | "sick" => "bad",
        _ => "plain",
    };
    html! { span.badge.(tone) { (prefix) (word.replace('_', " ")) } }
}

/// One of the library's phrases, with a capital and a full stop.
pub fn sentence(phrase: &str) -> String {
    capitalized(phrase.trim_end_matches('.')) + "."
}

pub fn capitalized(phrase: &str) -> String {
    let mut text = escape(phrase);
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}

/// Text of several lines, such as an error.
pub fn lines(text: &str) -> String {
    text.lines().map(escape).collect::<Vec<_>>().join("\n")
}

pub fn ago(at: Timestamp, now: Timestamp) -> Markup {
    html! { time title=(utc(at)) { (text::ago(at, now)) } }
}

/// How long ago, with the time itself below.
pub fn moment(at: Timestamp, now: Timestamp) -> Markup {
    html! { time { (text::ago(at, now)) small { (utc(at)) } } }
}

pub fn row_name(kind: &str, key: &str) -> Markup {
    html! { span.kind { (escape(kind)) } " " span.key { (text::visible_key(key)) } }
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

/// What every form sends beside what its user types.
pub fn hidden_fields(fields: &Fields) -> Markup {
    html! { @for (name, value) in [("seen", &fields.seen), ("once", &fields.once), ("token", &fields.token)] {
        input type="hidden" name=(name) value=(value);
    } }
}

/// Leads to the action's form.
pub fn button_that_asks(action: &Action, label: &str) -> Markup {
    html! { a.button href=(action.href()) { (label) "…" } }
}

/// A heading that begins with `#` is of a column of numbers. One that ends with `?` is left out of a narrow
/// card, and its cells have the class `minor`. One that ends with `!` needs a wide card, and its cells have `extra`.
pub fn table(headings: &[&str], rows: Markup) -> Markup {
    table_with(headings, |_, name| html! { (name) }, rows)
}

/// `draw` gets each heading's place and name.
pub fn table_with(headings: &[&str], draw: impl Fn(usize, &str) -> Markup, rows: Markup) -> Markup {
    html! {
        div.scroll { table {
            thead { tr { @for (place, heading) in headings.iter().enumerate() {
                th.number[heading.starts_with('#')].minor[heading.ends_with('?')].extra[heading.ends_with('!')] scope="col" {
                    (draw(place, heading.trim_matches(['#', '?', '!'])))
                }
            } } }
            tbody { (rows) }
        } }
    }
}

/// The heading of the three lists of the page "Rows", with `current` marked.
pub fn lists_of_rows(current: &str) -> Markup {
    html! { header.title {
        h1 { "Rows" }
        nav.tabs aria-label="Lists" {
            @for (href, label) in [("rows", "Declared"), ("retired", "Retired"), ("mail", "Set-aside mail")] {
                a href=(href) aria-current=[(href == current).then_some("page")] { (label) }
            }
        }
    } }
}

/// The foot of one page of a list. `href` makes the address of the page after a token, or of the first.
pub fn paging(
    shown: String,
    is_first: bool,
    next: Option<&PageToken>,
    href: impl Fn(Option<String>) -> String,
) -> Markup {
    html! { footer {
        span.dim { (shown) @if !is_first || next.is_some() { " on this page" } }
        @if !is_first { a.button href=(href(None)) { "First page" } }
        @if let Some(next) = next { a.button rel="next" href=(href(Some(next.to_string()))) { "Next page" } }
    } }
}

/// The time that timings cover, as in "the last minute". It is shorter than was `asked` for in a young fleet.
pub fn covered(top: &Top, asked: Duration) -> String {
    match (asked.as_secs() / 60, top.span.is_zero() || top.span * 5 > asked * 4) {
        (1, true) => "the last minute".into(),
        (minutes, true) => format!("the last {minutes} minutes"),
        _ => format!("the last {}", text::exact(Duration::from_secs(top.span.as_secs()))),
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
        td.extra.tight { (escape(&text::every(row))) small { (text::next_run(row, now)) } }
        td.number { (text::age(row.stuck_since.or(row.since), now)) }
    } } };
    table(&["State", "Row", "Held by?", "Every!", "#For"], body)
}

/// The slowest and the costliest rows, side by side.
pub fn rankings(top: &Top) -> Markup {
    let covered = covered(top, DURATIONS_OVER);
    let ranking = |rows: &[RowTimings],
                   headings: [&str; 2],
                   figures: fn(&RowTimings) -> [String; 2]| {
        if rows.is_empty() {
            return empty("No work was timed.");
        }
        let body = html! { @for row in rows { tr {
            td.grow { (row_link(&row.kind, &row.key)) small { "on " (replica_link(&row.replica)) } }
            @for figure in figures(row) { td.number { (figure) } }
        } } };
        table(&["Row", headings[0], headings[1]], body)
    };
    let slowest = ranking(&top.slowest, ["#Mean", "#Longest"], |row| {
        [row.mean_duration, row.max_duration].map(text::timed)
    });
    let costliest = ranking(&top.costliest, ["#Passes", "#Threads"], |row| {
        [number(row.passes), text::rounded(row.threads)]
    });
    html! { div.pair {
        (card("Slowest rows", html! { "in " (covered) }, slowest))
        (card("Costliest rows", html! { "in " (covered) }, costliest))
    } }
}
