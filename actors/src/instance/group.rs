//! All the instances of a replica, the one task that polls them, and what they tell the pool.
//!
//! Each instance is an actor with its own context and mailbox. A tokio task for each would take more
//! memory, and its alignment leaves the heap full of holes. Sharing a task also gives a natural end
//! to each turn, at which the instances' jobs and notices are sent on together.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use actix::dev::ContextFut;
use actix::{Context, Message, Recipient, WeakAddr};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::mpsc;
use tokio::task::{coop, spawn_local};
use tokio::time::{Instant, sleep_until};

use super::alarms::Alarms;
use super::dispatch::Dispatcher;
use super::{InstanceActor, Order};
use crate::model::{Details, RowId, StopReason, Token};
use crate::replica::{Registered, Replica};
use crate::store::{Claim, Mark, Record, Run};
use crate::worker::HeldClaim;

/// Instances that start one after the other lie side by side in memory, and tick at far less cost if
/// they do so together. So up to this many share one random wait for their first tick.
const MOST_IN_STEP: u64 = 16;

/// Instances share a wait only as far as their kind is left with this many different ones.
const FEWEST_WAITS: u64 = 1000;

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

/// The notices of one turn, in order.
pub(crate) struct Notices(pub(crate) Vec<Notice>);

impl Message for Notices {
    type Result = ();
}

/// The parts that are the same for every instance, so that each needs only one pointer to them.
pub(super) struct Shared {
    pub(super) replica: Rc<Replica>,
    pub(super) notices: RefCell<Vec<Notice>>,
    pub(super) dispatcher: Dispatcher,
    pub(super) alarms: Alarms,
}

type Started = ContextFut<InstanceActor, Context<InstanceActor>>;

/// The pool's way to start instances and give them orders.
pub(crate) struct Instances {
    /// A weak address takes a tenth of the memory. An instance needs no strong one, as it keeps
    /// itself alive until it is told to stop.
    addresses: HashMap<RowId, WeakAddr<InstanceActor>>,
    shared: Rc<Shared>,
    started: mpsc::UnboundedSender<Started>,
    /// The last random number for a first tick, and how many instances have had it.
    last_draw: Option<(f64, u64)>,
}

impl Instances {
    pub(crate) fn new(replica: Rc<Replica>, pool: Recipient<Notices>) -> Self {
        let (dispatcher, alarms) = (Dispatcher::new(replica.runtime.clone()), Alarms::new());
        let shared = Rc::new(Shared { replica, notices: RefCell::default(), dispatcher, alarms });
        let (started, arrivals) = mpsc::unbounded_channel();
        // `FuturesUnordered` ends each turn itself. tokio's budget would only make it poll in vain.
        spawn_local(coop::unconstrained(run(shared.clone(), arrivals, pool)));
        Self { addresses: HashMap::new(), shared, started, last_draw: None }
    }

    /// `of_kind` is how many instances of the kind the replica has.
    pub(crate) fn start(
        &mut self,
        kind: Arc<Registered>,
        of_kind: u64,
        held: Arc<HeldClaim>,
        claim: Claim,
        details: Details,
    ) {
        let in_step = (of_kind / FEWEST_WAITS).min(MOST_IN_STEP);
        let usable = self.last_draw.filter(|&(_, uses)| uses < in_step);
        let (draw, uses) = usable.unwrap_or_else(|| (self.shared.replica.draw(), 0));
        self.last_draw = Some((draw, uses + 1));
        let row = claim.row;
        let actor = InstanceActor::new(self.shared.clone(), kind, held, claim, details, draw);
        let started = Context::new().into_future(actor);
        self.addresses.insert(row, started.address().downgrade());
        let _ = self.started.send(started);
    }

    pub(crate) fn order(&self, row: RowId, order: Order) {
        if let Some(instance) = self.addresses.get(&row).and_then(WeakAddr::upgrade) {
            instance.do_send(order);
        }
    }

    /// Forgets an instance that has stopped.
    pub(crate) fn forget(&mut self, row: RowId) {
        self.addresses.remove(&row);
    }
}

/// Polls the instances and rings their alarms, for as long as the replica runs.
async fn run(
    shared: Rc<Shared>,
    mut arrivals: mpsc::UnboundedReceiver<Started>,
    pool: Recipient<Notices>,
) {
    let mut actors = FuturesUnordered::new();
    let mut timer = pin!(sleep_until(Instant::now()));
    poll_fn(|task| {
        while let Poll::Ready(Some(actor)) = arrivals.poll_recv(task) {
            actors.push(actor);
        }
        if timer.as_mut().poll(task).is_ready() {
            shared.alarms.ring();
        }
        while actors.poll_next_unpin(task) == Poll::Ready(Some(())) {}
        shared.dispatcher.send_waiting();
        let notices = shared.notices.take();
        if !notices.is_empty() {
            pool.do_send(Notices(notices));
        }
        if let Some(first) = shared.alarms.first() {
            if timer.deadline() != first {
                timer.as_mut().reset(first);
            }
            if timer.as_mut().poll(task).is_ready() {
                task.waker().wake_by_ref();
            }
        }
        if arrivals.is_closed() && actors.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await
}
