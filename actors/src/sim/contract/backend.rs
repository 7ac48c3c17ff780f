//! What the contract needs from a database, and how the one in memory provides it.

use std::rc::Rc;

use async_trait::async_trait;

use crate::model::Token;
use crate::sim::{Database, Fence};
use crate::store::Store;

/// A database that the contract can run against.
#[async_trait(?Send)]
pub trait Backend: Sized {
    /// An open fenced transaction.
    type Fence;

    /// A database with no rows and no leases.
    async fn fresh() -> Self;

    /// A store for one more replica, which listens.
    async fn connect(&self) -> Rc<dyn Store>;

    /// Locks a claim, as a fenced transaction does just before it commits.
    async fn fence(&self, token: Token, reach: Reach) -> Self::Fence;

    /// Returns whether the transaction committed.
    async fn commit(&self, fence: Self::Fence) -> bool;

    /// Asks the replicas of this name to drain, as an operator does.
    async fn ask_to_drain(&self, name: &str);
}

/// Whether a sweep or a release can end a fenced transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It can.
    Within,
    /// It cannot, as when the transaction belongs to another role.
    Beyond,
}

#[async_trait(?Send)]
impl Backend for Database {
    type Fence = Fence;

    async fn fresh() -> Self {
        Self::default()
    }

    async fn connect(&self) -> Rc<dyn Store> {
        self.store()
    }

    async fn fence(&self, token: Token, reach: Reach) -> Fence {
        let fence = match reach {
            Reach::Within => Self::fence(self, token),
            Reach::Beyond => self.fence_out_of_reach(token),
        };
        fence.expect("the claim stands")
    }

    async fn commit(&self, fence: Fence) -> bool {
        fence.commit()
    }

    async fn ask_to_drain(&self, name: &str) {
        Self::ask_to_drain(self, name);
    }
}
