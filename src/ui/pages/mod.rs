//! The pages. Each reads all that it shows at first, and can then be drawn for any visitor.

mod charts;
mod form;
mod frame;
mod limits;
mod mail;
mod overview;
mod parts;
mod replica;
mod replicas;
mod retired;
mod row;
mod row_actions;
mod row_records;
mod rows;
mod verdict;

use std::sync::Arc;

use maud::{Markup, html};

pub(super) use self::form::Form;
pub(super) use self::frame::Frame;
use self::parts::sentence;
use super::action::FormToken;
use super::place::Place;
use super::refusal::Refusal;
use crate::inspect::Inspector;

pub(super) trait Page: Send + Sync {
    fn title(&self) -> String;

    /// There is a token if the visitor is offered actions.
    fn content(&self, token: Option<&FormToken>) -> Markup;
}

pub(super) struct Read {
    pub page: Box<dyn Page>,
    /// It is `None` if the database would refuse every action.
    pub token: Option<FormToken>,
}

pub(super) async fn read(
    inspector: Inspector,
    place: Place,
    with_secrets: bool,
) -> Result<Arc<Read>, Refusal> {
    let inspector = &inspector;
    let token = FormToken::read(inspector).await?;
    let page: Box<dyn Page> = match &place {
        Place::Overview => Box::new(overview::OverviewPage::read(inspector).await?),
        Place::Rows(search) => Box::new(rows::RowsPage::read(inspector, search).await?),
        Place::Row(name) => row::read(inspector, name, with_secrets, token.is_some()).await?,
        Place::Retired(search) => Box::new(retired::RetiredPage::read(inspector, search).await?),
        Place::Mail(search) => {
            Box::new(mail::MailPage::read(inspector, search, with_secrets).await?)
        }
        Place::Replicas(order) => Box::new(replicas::ReplicasPage::read(inspector, *order).await?),
        Place::Replica(name) => Box::new(replica::ReplicaPage::read(inspector, name).await?),
        Place::Limits(search) => Box::new(limits::LimitsPage::read(inspector, search).await?),
    };
    Ok(Arc::new(Read { page, token }))
}

impl Page for Refusal {
    fn title(&self) -> String {
        self.title.into()
    }

    fn content(&self, _: Option<&FormToken>) -> Markup {
        html! {
            section.card.refusal {
                h1 { (self.title) }
                p #refusal { (sentence(&self.detail)) }
                @if self.status >= 500 {
                    p.dim { "The dashboard reads everything from the database. It shows the fleet again once that answers." }
                } @else {
                    p { a href="overview" { "Go to the overview" } " or " a href="rows" { "look through the rows" } "." }
                }
            }
        }
    }
}
