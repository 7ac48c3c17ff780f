//! The shared limits, and the keys of one.

use jiff::Timestamp;
use maud::{Markup, html};
use serde::Deserialize;

use super::Page;
use super::parts::{empty, table};
use crate::admin::Filter;
use crate::admin::text::{self as text, between, counted, escape, number};
use crate::inspect::{Inspector, LimitUse};
use crate::ui::action::FormToken;
use crate::ui::place::{LimitSearch, Place};
use crate::ui::refusal::Refusal;

const MOST_LINES: usize = 200;

/// One budget, or for a limit that has keys, the most that any of them uses and all their waiters.
#[derive(Deserialize)]
struct Line {
    #[serde(flatten)]
    used: LimitUse,
    #[serde(default)]
    keys: u64,
    #[serde(default)]
    paused_keys: u64,
}

pub struct LimitsPage {
    search: LimitSearch,
    now: Timestamp,
    lines: Vec<Line>,
}

impl LimitsPage {
    pub async fn read(inspector: &Inspector, search: &LimitSearch) -> Result<Self, Refusal> {
        let (db, terms) =
            (inspector.database(), "name, rate, extract(epoch FROM per) AS per, burst, at_once");
        let text = search
            .q
            .as_deref()
            .map(str::trim)
            .filter(|text| !text.is_empty() && search.name.is_some());
        let filter = Filter::default()
            .and("name = ?", search.name.as_ref())
            .and(r#"strpos(lower(key), lower(? COLLATE "C")) > 0"#, text);
        let (columns, order) = match search.name {
            Some(_) => (
                "key, used, in_use, waiting, paused_until",
                "ORDER BY paused_until IS NULL, waiting DESC, in_use DESC, used DESC, key",
            ),
            None => (
                "'' AS key, max(used) AS used, max(in_use) AS in_use, sum(waiting) AS waiting,
                 max(paused_until) FILTER (WHERE key = '') AS paused_until,
                 count(*) FILTER (WHERE key <> '') AS keys, count(paused_until) FILTER (WHERE key <> '') AS paused_keys",
                "GROUP BY name, rate, limit_use.per, burst, at_once ORDER BY name",
            ),
        };
        let sql = format!(
            "SELECT {terms}, {columns} FROM {}.limit_use WHERE {filter} {order} LIMIT {MOST_LINES} + 1",
            db.schema
        );
        let answer = db.select(&sql, &filter).await?;
        let lines: Vec<Line> = answer.parse()?;
        match &search.name {
            Some(name) if lines.is_empty() && text.is_none() => {
                Err(Refusal::not_found(format!("there is no limit {name:?}")))
            }
            _ => Ok(Self { search: search.clone(), now: answer.now, lines }),
        }
    }

    fn line(&self, Line { used: limit, keys, paused_keys }: &Line) -> Markup {
        let of = |used: Option<u64>, most: Option<u32>, allowed: String| {
            html! { @if let (Some(used), Some(most)) = (used, most) {
                meter value=(used) max=(most) aria-hidden="true" {} " " (number(used)) " " span.dim { "of " (allowed) }
            } }
        };
        html! { tr {
            td.grow {
                span.chips {
                    @match (&self.search.name, &*limit.key) {
                        (None, _) => span.key { (escape(&limit.name)) },
                        (_, "") => span.dim { "no key" },
                        (_, key) => span.key { (text::visible_key(key)) },
                    }
                    @if let Some(until) = limit.paused_until { span.badge.warn { "paused for " (between(self.now, until)) } }
                }
                @if *keys > 0 { small {
                    "the busiest of "
                    a href=(Place::Limits(LimitSearch { name: Some(limit.name.clone()), q: None }).href()) { (counted(*keys, "key")) }
                    @if *paused_keys > 0 { ", " (number(*paused_keys)) " of them paused" }
                } }
            }
            td.use { (of(limit.used, limit.rate, text::rate(limit.rate.unwrap_or(0), limit.per, limit.burst))) }
            td.use { (of(limit.in_use, limit.at_once, number(limit.at_once.unwrap_or(0).into()))) }
            td.number { (number(limit.waiting)) }
        } }
    }
}

impl Page for LimitsPage {
    fn title(&self) -> String {
        self.search.name.as_ref().map_or("Limits".into(), |name| format!("Limit {name}"))
    }

    fn content(&self, _: Option<&FormToken>) -> Markup {
        let LimitSearch { name, q } = &self.search;
        let body = html! { @for line in self.lines.iter().take(MOST_LINES) { (self.line(line)) } };
        html! {
            header.title {
                h1 { @if let Some(name) = name { span.kind { "Limit" } " " span.key { (escape(name)) } } @else { "Limits" } }
                span.dim { "with the permits of each one's last period" }
            }
            @if let Some(name) = name {
                form.filters action="limits" role="search" {
                    input type="hidden" name="name" value=(name);
                    label.wide { "Key contains" input type="search" name="q" value=[q] placeholder="any"; }
                    button.primary { "Search" }
                }
            }
            section.card {
                @if !self.lines.is_empty() {
                    (table(&[if name.is_some() { "Key" } else { "Limit" }, "Rate", "At once", "#Waiting"], body))
                    footer { span.dim {
                        @if self.lines.len() > MOST_LINES { "There are more: see " code { "pgfleet limits" } ". " }
                        "To change or pause a limit, use " code { "pgfleet limit" } "."
                    } }
                } @else if name.is_some() {
                    (empty("No such key was used lately."))
                } @else {
                    p.empty {
                        "No limits. One keeps all replicas together within a rate, as for a vendor's API. Set it with "
                        code { "SetLimit" } ", or " code { "pgfleet limit set NAME --rate 20/s" } "."
                    }
                }
            }
        }
    }
}
