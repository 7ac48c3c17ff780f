//! What surrounds every page: the head, the navigation, and the notices.

use std::time::Duration;

use maud::{DOCTYPE, Markup, html};

use super::Page;
use crate::admin::text::escape;
use crate::ui::action::Done;
use crate::ui::place::Place;
use crate::ui::{Access, assets};

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub schema: &'a str,
    pub access: &'a Access,
    pub place: Option<&'a Place>,
    pub done: Option<Done>,
    /// When the script fetches the page again. A form has none.
    pub refresh_in: Option<Duration>,
}

impl<'a> Frame<'a> {
    pub fn new(schema: &'a str, access: &'a Access) -> Self {
        Self { schema, access, place: None, done: None, refresh_in: None }
    }

    pub fn around(self, page: &dyn Page) -> Markup {
        let refresh_in = self.refresh_in.map(|time| time.as_millis());
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta name="color-scheme" content="light dark";
                    title { (escape(&page.title())) " · " (escape(self.schema)) }
                    link rel="icon" href=(assets::href("icon.svg"));
                    link rel="stylesheet" href=(assets::href("app.css"));
                    script defer src=(assets::href("app.js")) {}
                }
                body {
                    a.skip href="#content" { "Skip to the content" }
                    (self.header())
                    p #stale.notice.bad role="alert" hidden {}
                    @if let Some(done) = self.done { p #done.notice.good role="status" { (done.sentence()) } }
                    noscript { p.notice.warn { "Without JavaScript this page does not keep itself current. Reload it." } }
                    main #content data-refresh-in=[refresh_in] { (page.content(self.access)) }
                }
            }
        }
    }

    fn header(self) -> Markup {
        let current = self.place.map(|place| match place {
            Place::Overview => "overview",
            Place::Rows(_) | Place::Row(_) => "rows",
            Place::Replicas | Place::Replica(_) => "replicas",
        });
        html! {
            header.top {
                a.brand href="overview" {
                    img src=(assets::href("icon.svg")) alt="" width="22" height="22";
                    "pgfleet"
                    @if self.schema != "pgfleet" { span.dim title="Schema" { (escape(self.schema)) } }
                }
                nav aria-label="Pages" {
                    @for (href, label) in [("overview", "Overview"), ("rows", "Rows"), ("replicas", "Replicas")] {
                        a href=(href) aria-current=[(current == Some(href)).then_some("page")] { (label) }
                    }
                }
                @if current != Some("rows") || matches!(self.place, Some(Place::Row(_))) {
                    form.find action="rows" role="search" {
                        input #search type="search" name="q" placeholder="Find a key   /" aria-label="Find a key";
                    }
                }
                div.status {
                    @if !self.access.may_act { span.badge { "read-only" } }
                    button #live type="button" title="Pause or continue the updates" hidden {}
                }
            }
        }
    }
}
