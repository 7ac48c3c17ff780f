//! The rows: searched, filtered and paged.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::Page;
use super::parts::{lists_of_rows, paging, rows_table};
use crate::Error;
use crate::admin::text::counted;
use crate::inspect::{self, Inspector, Query, Replica, Row, RowRecord, State};
use crate::ui::action::FormToken;
use crate::ui::place::{Place, Search};

const PAGE_SIZE: u32 = 50;

pub struct RowsPage {
    search: Search,
    rows: inspect::Page<Row>,
    /// For the filters' suggestions.
    replicas: Vec<Replica>,
}

impl RowsPage {
    pub async fn read(inspector: &Inspector, search: &Search) -> Result<Self, Error> {
        let rows = inspector.list(&query(search)?).await?;
        let replicas = inspector.list(&Query::new().limit(500)).await?.items;
        Ok(Self { search: search.clone(), rows, replicas })
    }

    fn filters(&self) -> Markup {
        let search = &self.search;
        let suggesting = |label: &str, name: &str, value: &str, options: BTreeSet<&String>| {
            html! {
                label { (label) input name=(name) value=(value) list={ (name) "s" } placeholder="any" autocomplete="off"; }
                datalist id={ (name) "s" } { @for option in options { option value=(option) {} } }
            }
        };
        let replicas = || self.replicas.iter();
        let scopes: BTreeSet<_> =
            replicas().map(|replica| &replica.scope).filter(|scope| !scope.is_empty()).collect();
        let has_scopes = !scopes.is_empty()
            || !search.scope.is_empty()
            || self.rows.items.iter().any(|row| !row.scope.is_empty());
        let states =
            ["problems", "stuck"].into_iter().chain(State::ALL.iter().map(|state| state.as_str()));
        html! {
            form.filters action="rows" role="search" {
                label.wide { "Key contains" input #search type="search" name="q" value=(search.text) placeholder="any"; }
                (suggesting("Kind", "kind", &search.kind, replicas().flat_map(|replica| &replica.kinds).collect()))
                label { "State" select name="state" {
                    option value="" { "any" }
                    @for state in states { option selected[state == search.state] { (state) } }
                } }
                (suggesting("Held by", "replica", &search.replica, replicas().map(|replica| &replica.name).collect()))
                @if has_scopes { (suggesting("Scope", "scope", &search.scope, scopes)) }
                button.primary { "Search" }
                @if *search != Search::default() { a.button href="rows" { "Clear" } }
            }
        }
    }
}

fn query(search: &Search) -> Result<Query<Row>, Error> {
    let mut query = match &*search.state {
        "" => Query::new(),
        "problems" => Query::new().problems(),
        "stuck" => Query::new().stuck(),
        state => Query::<Row>::new().states([state.parse()?]),
    };
    if !search.replica.is_empty() {
        query = query.replica(&search.replica);
    }
    narrowed(query.scope(&search.scope), search)
}

/// One page of those with the search's kind and text.
pub fn narrowed<R: RowRecord>(mut query: Query<R>, search: &Search) -> Result<Query<R>, Error> {
    if !search.text.trim().is_empty() {
        query = query.search(search.text.trim());
    }
    if !search.kind.is_empty() {
        query = query.kind(&search.kind);
    }
    if !search.after.is_empty() {
        query = query.after(search.after.parse()?);
    }
    Ok(query.limit(PAGE_SIZE))
}

impl Page for RowsPage {
    fn title(&self) -> String {
        "Rows".into()
    }

    fn content(&self, _: Option<&FormToken>) -> Markup {
        let inspect::Page { at, items, next } = &self.rows;
        let after = |after: Option<String>| {
            Search { after: after.unwrap_or_default(), ..self.search.clone() }.href()
        };
        let is_first = self.search.after.is_empty();
        html! {
            (lists_of_rows("rows"))
            (self.filters())
            section.card {
                @if !items.is_empty() { (rows_table(items, *at)) }
                @else if self.search == Search::default() {
                    p.empty { "No rows yet. Declare one in your app, or with " code { "pgfleet declare KIND KEY" } "." }
                } @else {
                    p.empty { "No " @if !is_first { "further " } "row matches. " a href="rows" { "See all rows" } ", or "
                        @let retired = Search { text: self.search.text.clone(), ..Search::of(&self.search.kind, "", "") };
                        a href=(Place::Retired(retired).href()) { "look among the retired ones" } "."
                    }
                }
                @if !items.is_empty() || !is_first {
                    (paging(counted(items.len() as u64, "row"), is_first, next.as_ref(), after))
                }
            }
        }
    }
}
