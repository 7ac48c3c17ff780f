//! Borrowing from the limits that the whole fleet shares.
//!
//! A permit takes a *turn* if its limit has a rate, and a *place* if it has an `at_once`. A turn is a
//! short time in which one permit may be given. A place stays with a replica until that gives it back.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::model::LeaseId;

/// The call about shared limits.
#[async_trait(?Send)]
pub trait LimitStore {
    /// Stores what a replica keeps of some budgets, and lends it more. There is an answer for each
    /// request, which is `None` if there is no such limit or a later call has been there first.
    async fn borrow(&self, call: &Borrowing) -> Result<Vec<Option<Lent>>, Error>;
}

/// Names one budget.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BudgetName {
    /// The limit's name.
    pub limit: Arc<str>,
    /// It is empty for the budget of those that give no key.
    pub key: Arc<str>,
}

/// One call of a replica.
#[derive(Clone, Debug)]
pub struct Borrowing {
    /// A random number that stands for the process.
    pub borrower: i64,
    /// It rises with each of the borrower's calls.
    pub number: i64,
    /// Its places count for as long as this is live. Without a live one it gets none.
    pub lease: Option<LeaseId>,
    /// In order of their names, which is the order in which they are locked.
    pub requests: Vec<(BudgetName, Demand)>,
}

/// What a replica has and wants of one budget.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Demand {
    /// Its callers that have no permit yet.
    pub waiting: u32,
    /// Without this, it only wants what can be had at once.
    pub may_wait: bool,
    /// Its permits that are out.
    pub in_use: u32,
    /// The idle places that it keeps besides. It gives all others back.
    pub idle_places: u32,
    /// The turns that it has left. It gets more only when there are none.
    pub turns_left: u32,
    /// In how many seconds the next of them begins.
    pub next_turn_in: f64,
    /// How many turns it expects to use, with callers that have yet to come.
    pub usual_turns: u32,
    /// The places that it would like for such callers. It gets these only if no other replica waits.
    pub spare_places: u32,
    /// For how many seconds a turn must last, for the answer to arrive in time.
    pub margin: f64,
    /// Pauses the budget for at least so many seconds.
    pub pause: f64,
}

/// The answer about one budget. Times are seconds from when the database looked at it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Lent {
    /// Stands for the budget in notifications.
    pub address: i64,
    /// Present if the limit has a rate. Turns from under another version are void.
    pub rate_version: Option<i64>,
    /// The limit's `at_once`.
    pub at_once: Option<u32>,
    /// What is left of a pause.
    pub paused_for: f64,
    /// The places that were added.
    pub places: u32,
    /// Whether the replica wants more places than it got.
    pub is_in_line: bool,
    /// Whether another replica does.
    pub others_wait: bool,
    /// The turns that were added.
    pub turns: u32,
    /// When the first begins. It is negative if that has begun.
    pub first_turn_in: f64,
    /// The time from one turn's beginning to the next's.
    pub spacing: f64,
    /// How long each lasts, plus the time that the call had spent in the database.
    pub turn_lasts: f64,
}

/// Why a replica should ask about its budgets again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitNews {
    /// A limit was changed, or the database went back in time.
    Changed,
    /// The budget with this address was paused.
    Paused(i64),
    /// A place is free for this lease, in the budget with this address.
    Place(i64, LeaseId),
}
