//! The retired rows: searched and paged.

use maud::{Markup, html};

use super::parts::{ago, lists_of_rows, paging, row_link, table};
use super::{Page, rows};
use crate::Error;
use crate::admin::text::{counted, escape};
use crate::inspect::{self, Inspector, Query, RetiredRow};
use crate::ui::action::FormToken;
use crate::ui::place::{Place, Search};

pub struct RetiredPage {
    search: Search,
    rows: inspect::Page<RetiredRow>,
}

impl RetiredPage {
    pub async fn read(inspector: &Inspector, search: &Search) -> Result<Self, Error> {
        Ok(Self {
            search: search.clone(),
            rows: inspector.list(&rows::narrowed(Query::new(), search)?).await?,
        })
    }
}

impl Page for RetiredPage {
    fn title(&self) -> String {
        "Retired rows".into()
    }

    fn content(&self, _: Option<&FormToken>) -> Markup {
        let (search, inspect::Page { at, items, next }) = (&self.search, &self.rows);
        let after = |after: Option<String>| {
            Place::Retired(Search { after: after.unwrap_or_default(), ..search.clone() }).href()
        };
        let body = html! { @for row in items { tr {
            td.grow {
                (row_link(&row.kind, &row.key))
                @if !row.scope.is_empty() { " " span.chip title="Scope" { (escape(&row.scope)) } }
                @if row.suspended { small.why { "suspended" @if let Some(reason) = &row.suspended_reason { ": " (escape(reason)) } } }
            }
            td.number { (ago(row.retired_at, *at)) }
        } } };
        html! {
            (lists_of_rows("retired"))
            form.filters action="retired" role="search" {
                label.wide { "Key contains" input #search type="search" name="q" value=(search.text) placeholder="any"; }
                label { "Kind" input name="kind" value=(search.kind) placeholder="any" autocomplete="off"; }
                button.primary { "Search" }
                @if *search != Search::default() { a.button href="retired" { "Clear" } }
            }
            section.card {
                @if !items.is_empty() {
                    (table(&["Row", "#Retired"], body))
                    (paging(counted(items.len() as u64, "retired row"), search.after.is_empty(), next.as_ref(), after))
                } @else if *search == Search::default() {
                    p.empty { "No row is retired. A retired row does not run, and keeps its checkpoint, mail and timers until it is declared again." }
                } @else {
                    p.empty { "No retired row matches." }
                }
            }
        }
    }
}
