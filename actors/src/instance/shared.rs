//! What all instances of a replica have in common, and what they tell the pool.

use std::rc::Rc;

use actix::{Message, Recipient};

use super::alarms::Alarms;
use super::dispatch::Dispatcher;
use crate::model::{RowId, StopReason, Token};
use crate::replica::Replica;
use crate::store::{Mark, Record, Run};

/// What an instance tells the pool.
pub(crate) enum Notice {
    /// Something to store under the claim with this token.
    Report {
        row: RowId,
        token: Token,
        /// How the slot is doing, if that needs to be stored.
        record: Option<Record>,
        /// The row's wake requests up to this mark have had their tick.
        woken: Option<Mark>,
        /// Entries for the row's recent runs.
        runs: Vec<Run>,
    },
    /// The worker is gone, so the claim can be released. This is the instance's last notice.
    Stopped { row: RowId, reason: StopReason },
}

impl Message for Notice {
    type Result = ();
}

/// The parts that are the same for every instance, so that each needs only one pointer to them.
pub(crate) struct Shared {
    pub(super) replica: Rc<Replica>,
    pub(super) pool: Recipient<Notice>,
    pub(super) dispatcher: Dispatcher,
    pub(super) alarms: Alarms,
}

impl Shared {
    pub(crate) fn new(replica: Rc<Replica>, pool: Recipient<Notice>) -> Rc<Self> {
        Rc::new(Self { replica, pool, dispatcher: Dispatcher::default(), alarms: Alarms::start() })
    }
}
