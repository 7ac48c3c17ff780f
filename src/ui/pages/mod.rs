//! The pages. Each reads all that it shows at first, and can then be drawn for any visitor.

mod charts;
mod form;
mod frame;
mod overview;
mod parts;
mod replica;
mod replicas;
mod row;
mod row_records;
mod rows;

use std::sync::Arc;

use maud::{Markup, html};

pub(super) use self::form::Form;
pub(super) use self::frame::Frame;
use self::parts::sentence;
use super::Access;
use super::place::Place;
use super::refusal::Refusal;
use crate::inspect::Inspector;

pub(super) trait Page: Send + Sync {
    fn title(&self) -> String;
    fn content(&self, access: &Access) -> Markup;
}

pub(super) async fn read(
    inspector: Inspector,
    place: Place,
    with_secrets: bool,
) -> Result<Arc<dyn Page>, Refusal> {
    let inspector = &inspector;
    Ok(match &place {
        Place::Overview => Arc::new(overview::OverviewPage::read(inspector).await?),
        Place::Rows(search) => Arc::new(rows::RowsPage::read(inspector, search).await?),
        Place::Row(name) => Arc::new(row::RowPage::read(inspector, name, with_secrets).await?),
        Place::Replicas => Arc::new(replicas::ReplicasPage::read(inspector).await?),
        Place::Replica(name) => Arc::new(replica::ReplicaPage::read(inspector, name).await?),
    })
}

impl Page for Refusal {
    fn title(&self) -> String {
        self.title.into()
    }

    fn content(&self, _: &Access) -> Markup {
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
