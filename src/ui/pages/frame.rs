//! What surrounds every page: the head, the navigation, and the notices.

use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Page;
use crate::admin::text::escape;
use crate::ui::action::{Done, FormToken};
use crate::ui::http::ENTER_PREFIX;
use crate::ui::place::Place;
use crate::ui::{Access, assets};

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub schema: &'a str,
    pub access: &'a Access,
    pub place: Option<&'a Place>,
    /// If the request was for the bare prefix, what follows the last slash of its path.
    pub entry: Option<&'a str>,
    pub done: Option<Done>,
    /// Set if the visitor may take actions, and the database would allow them.
    pub token: Option<&'a FormToken>,
    pub is_read_only: bool,
    /// When the script fetches the page again. A form has none.
    pub refresh_in: Option<Duration>,
}

impl<'a> Frame<'a> {
    pub fn new(schema: &'a str, access: &'a Access) -> Self {
        let is_read_only = !access.may_act;
        Self {
            schema,
            access,
            place: None,
            entry: None,
            done: None,
            token: None,
            is_read_only,
            refresh_in: None,
        }
    }

    pub fn with_token(self, token: Option<&'a FormToken>) -> Self {
        let token = token.filter(|_| self.access.may_act);
        Self { token, is_read_only: token.is_none(), ..self }
    }

    pub fn around(self, page: &dyn Page) -> Markup {
        let refresh_in = self.refresh_in.map(|time| time.as_millis());
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    @if let Some(last) = self.entry {
                        script { (PreEscaped(ENTER_PREFIX)) }
                        @if !last.is_empty() { noscript { meta http-equiv="refresh" content={ "0; url=./" (last) "/overview" }; } }
                    }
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
                    p #stale hidden { span role="alert" {} span {} }
                    @if let Some(done) = self.done { p #done.notice.good role="status" { (done.sentence()) } }
                    noscript { p.notice.warn { "Without JavaScript this page does not keep itself current. Reload it." } }
                    main #content data-refresh-in=[refresh_in] { (page.content(self.token)) }
                }
            }
        }
    }

    fn header(self) -> Markup {
        let current = self.place.map(|place| match place {
            Place::Overview => "overview",
            Place::Rows(_) | Place::Row(_) | Place::Retired(_) | Place::Mail(_) => "rows",
            Place::Replicas(_) | Place::Replica(_) => "replicas",
            Place::Limits(_) => "limits",
        });
        html! {
            header.top {
                a.brand href="overview" {
                    img src=(assets::href("icon.svg")) alt="" width="22" height="22";
                    "pgfleet"
                    @if self.schema != "pgfleet" { span.dim title="Schema" { (escape(self.schema)) } }
                }
                nav aria-label="Pages" {
                    @for (href, label) in [("overview", "Overview"), ("rows", "Rows"), ("replicas", "Replicas"), ("limits", "Limits")] {
                        a href=(href) aria-current=[(current == Some(href)).then_some("page")] { (label) }
                    }
                }
                @if !matches!(self.place, Some(Place::Rows(_) | Place::Retired(_))) {
                    form.find action="rows" role="search" {
                        input #search type="search" name="q" placeholder="Find a key   /" aria-label="Find a key";
                    }
                }
                div.status {
                    @if self.is_read_only {
                        span.badge title=[self.access.may_act.then_some("Its database role may only read")] { "read-only" }
                    }
                    button #live type="button" title="Pause or continue the updates" hidden {}
                }
            }
        }
    }
}
