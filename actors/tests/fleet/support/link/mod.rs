//! The network between one replica and the database, with whatever faults a test puts on it.

mod store;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pgfleet_actors::Error;
use pgfleet_actors::model::{LeaseId, Token};
use pgfleet_actors::sim::Database;
use pgfleet_actors::store::{Run, Store, Summary};
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::process::Process;
use super::sessions::Connections;
use super::{App, millis, secs};

/// How long the store waits for an answer.
const DEADLINE: Duration = secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Join,
    Renew,
    /// Opening a session.
    Connect,
    /// A look at the sessions, apart from a reconcile.
    Look,
    LastLook,
    Drain,
    Leave,
    ClaimManager,
    Reconcile,
    FindFree,
    Claim,
    Resync,
    Audit,
    Reweigh,
    Retire,
    Holders,
    Offer,
    Report,
    PublishHealth,
    Summary,
    Release,
    Apply,
    ReadMail,
    AnswerMail,
    NoteTries,
    SendMail,
    WithdrawAsks,
    CollectReplies,
    Borrow,
    /// Not a call, but the step from one of its statements to the next. `Answered` delays that,
    /// and any other fate fails the call.
    NextStatement,
    /// Not a call, but a notification on its way. Any fate but `Answered` loses it.
    Notify,
}

/// What becomes of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It takes the first time to arrive, and its answer the second.
    Answered(Duration, Duration),
    /// It fails at once, and never arrives.
    Refused,
    /// It fails at the deadline, and never arrives.
    Swallowed,
    /// It takes effect, and then fails.
    ReplyLost,
    /// It fails at once, and takes effect this much later.
    Late(Duration),
    /// It fails at once, because the schema is missing or too old.
    WrongSchema,
    /// It panics in the actor that makes it.
    Panics,
}

impl Fate {
    /// How long the caller waits.
    fn takes(self) -> Duration {
        match self {
            Self::Answered(there, back) => DEADLINE.min(there + back),
            Self::Swallowed => DEADLINE,
            _ => millis(1),
        }
    }
}

pub const FINE: Fate = Fate::Answered(Duration::ZERO, millis(1));

type Plan = Box<dyn FnMut(Call) -> Fate>;

pub struct Link {
    db: Database,
    store: Rc<dyn Store>,
    /// Where calls travel, so that they outlive their caller and its process.
    wire: Weak<LocalSet>,
    plan: Rc<RefCell<Plan>>,
    calls: RefCell<Vec<(Instant, Call)>>,
    listens: bool,
    pub(super) app: App,
    pub(super) connections: Connections,
    this: Weak<Self>,
    process: Arc<Process>,
    /// The most bytes of errors in one batch of reports.
    largest_report: Cell<usize>,
    /// How many rows it has asked about, to find the free ones.
    pub looked_up: Cell<usize>,
    /// The runs and the summaries of the calls that went through.
    pub runs: RefCell<Vec<Run>>,
    pub summaries: RefCell<Vec<Summary>>,
    resynced: Rc<Cell<Resynced>>,
    lease: Cell<Option<(LeaseId, Instant)>>,
}

/// The latest resync that has arrived.
#[derive(Clone, Copy, Default)]
struct Resynced {
    /// Its place among the calls.
    place: usize,
    /// The newest claim that stood then.
    newest: Option<Token>,
}

impl Link {
    pub(super) fn new(
        db: &Database,
        wire: Weak<LocalSet>,
        listens: bool,
        app: App,
        process: Arc<Process>,
    ) -> Rc<Self> {
        let plan = Rc::new(RefCell::new(Box::new(|_| FINE) as Plan));
        let (own_plan, own_process) = (plan.clone(), process.clone());
        let store = db.store_with(move || {
            let fate = own_plan.borrow_mut()(Call::NextStatement);
            next_statement(fate, own_process.clone()).boxed_local()
        });
        let (calls, largest_report, resynced, lease) = Default::default();
        Rc::new_cyclic(|this| Self {
            connections: Connections::default(),
            this: this.clone(),
            db: db.clone(),
            store,
            wire,
            plan,
            calls,
            listens,
            app,
            process,
            largest_report,
            looked_up: Cell::new(0),
            runs: RefCell::default(),
            summaries: RefCell::default(),
            resynced,
            lease,
        })
    }

    /// Decides the fate of every call from now on.
    pub fn plan(&self, plan: impl FnMut(Call) -> Fate + 'static) {
        *self.plan.borrow_mut() = Box::new(plan);
    }

    pub fn cut(&self, fate: Fate) {
        self.plan(move |_| fate);
    }

    pub fn heal(&self) {
        self.cut(FINE);
        self.connections.lingering.take();
    }

    /// Every such call meets this fate, and the others go through.
    pub fn always(&self, which: Call, fate: Fate) {
        self.plan(move |call| if call == which { fate } else { FINE });
    }

    /// The next such call meets this fate, and the others go through.
    pub fn once(&self, which: Call, fate: Fate) {
        let mut fate = Some(fate);
        self.plan(move |call| fate.take_if(|_| call == which).unwrap_or(FINE));
    }

    /// When each such call was made.
    pub fn times(&self, which: Call) -> Vec<Instant> {
        self.calls.borrow().iter().filter(|(_, call)| *call == which).map(|(at, _)| *at).collect()
    }

    pub fn calls_since(&self, since: Instant) -> Vec<Call> {
        self.calls.borrow().iter().filter(|(at, _)| *at >= since).map(|(_, call)| *call).collect()
    }

    /// The last lease that the replica was given, and when it last asked for that lease or
    /// for a renewal that was confirmed.
    pub fn lease(&self) -> Option<(LeaseId, Instant)> {
        self.lease.get()
    }

    pub(super) fn note_renewal(&self, confirmed: Option<(LeaseId, Instant)>) {
        self.lease.set(self.lease().max(confirmed));
    }

    pub fn largest_report(&self) -> usize {
        self.largest_report.get()
    }

    pub(super) async fn send<T: 'static>(
        &self,
        call: Call,
        run: impl AsyncFnOnce(Rc<dyn Store>) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        let (sent, fate) = (Instant::now(), self.plan.borrow_mut()(call));
        self.calls.borrow_mut().push((sent, call));
        if fate != FINE {
            let is_setback = matches!(
                call,
                Call::Reconcile | Call::ClaimManager | Call::Renew | Call::Join | Call::Connect
            );
            self.process.grace.fault(sent + fate.takes(), is_setback);
        }
        let store = self.store.clone();
        let arrive = async |after: Duration| {
            if after.is_zero() {
                return run(store).await;
            }
            let landing =
                self.wire.upgrade().expect("the world is there").spawn_local(async move {
                    sleep(after).await;
                    run(store).await
                });
            landing.await.expect("the database does not panic")
        };
        let answer = match fate {
            Fate::Answered(there, back) if there + back < DEADLINE => Some(arrive(there).await),
            Fate::Answered(after, _) | Fate::Late(after) => abandon(arrive(after)),
            Fate::Refused | Fate::Swallowed => None,
            Fate::ReplyLost => abandon(arrive(Duration::ZERO)),
            Fate::WrongSchema => Some(Err(Error::Schema("the schema is too old".into()))),
            Fate::Panics => panic!("a bug in the store"),
        };
        sleep_until(sent + fate.takes()).await;
        let answer = answer.unwrap_or_else(|| Err(Error::Unavailable(format!("{fate:?}").into())));
        // A call that fails takes its connection along.
        if answer.is_err()
            && matches!(call, Call::Reconcile | Call::ClaimManager | Call::Look | Call::LastLook)
        {
            self.connections.reconcile.update(|connection| connection + 1);
        }
        answer
    }
}

async fn next_statement(fate: Fate, process: Arc<Process>) -> Result<(), Error> {
    if fate == FINE {
        return Ok(());
    }
    process.grace.fault(Instant::now() + fate.takes(), true);
    sleep(fate.takes()).await;
    match fate {
        Fate::Answered(..) => Ok(()),
        _ => Err(Error::Unavailable(format!("{fate:?} between two statements").into())),
    }
}

/// Sends a call on its way, and waits for no answer.
fn abandon<T>(call: impl Future<Output = T>) -> Option<T> {
    call.now_or_never();
    None
}
