//! The network between one replica and the database, with whatever faults a test puts on it.

use std::cell::{Cell, RefCell};
use std::future::ready;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::stream::{LocalBoxStream, StreamExt};
use pgfleet_actors::Error;
use pgfleet_actors::command::Command;
use pgfleet_actors::pass::StopReason;
use pgfleet_actors::row::{RowId, Token};
use pgfleet_actors::sim::Database;
use pgfleet_actors::store::{
    Attempt, Candidate, Claim, Free, Grant, LeaseId, Listing, Offered, Offers, Report, Request,
    Standing, Store,
};
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::process::Process;
use super::{App, millis, secs};

/// How long the store waits for an answer.
const DEADLINE: Duration = secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Join,
    Renew,
    Drain,
    Leave,
    ClaimManager,
    Reconcile,
    FindFree,
    Claim,
    Resync,
    Reweigh,
    Holders,
    Offer,
    Report,
    Release,
    Apply,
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
    app: App,
    process: Arc<Process>,
    /// The most bytes of errors in one batch of reports.
    largest_report: Cell<usize>,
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
    ) -> Self {
        let plan = Rc::new(RefCell::new(Box::new(|_| FINE) as Plan));
        let (own_plan, own_process) = (plan.clone(), process.clone());
        let store = db.store_with(move || {
            let fate = own_plan.borrow_mut()(Call::NextStatement);
            next_statement(fate, own_process.clone()).boxed_local()
        });
        let (calls, largest_report, resynced, lease) = Default::default();
        Self {
            db: db.clone(),
            store,
            wire,
            plan,
            calls,
            listens,
            app,
            process,
            largest_report,
            resynced,
            lease,
        }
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

    pub fn largest_report(&self) -> usize {
        self.largest_report.get()
    }

    async fn send<T: 'static>(
        &self,
        call: Call,
        run: impl AsyncFnOnce(Rc<dyn Store>) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        let (sent, fate) = (Instant::now(), self.plan.borrow_mut()(call));
        self.calls.borrow_mut().push((sent, call));
        if fate != FINE {
            let is_setback =
                matches!(call, Call::Reconcile | Call::ClaimManager | Call::Renew | Call::Join);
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
        answer.unwrap_or_else(|| Err(Error::Unavailable(format!("{fate:?}"))))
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
        _ => Err(Error::Unavailable(format!("{fate:?} between two statements"))),
    }
}

/// Sends a call on its way, and waits for no answer.
fn abandon<T>(call: impl Future<Output = T>) -> Option<T> {
    call.now_or_never();
    None
}

#[async_trait(?Send)]
impl Store for Link {
    async fn join(&self, candidate: &Candidate) -> Result<Grant, Error> {
        let (candidate, sent) = (candidate.clone(), Instant::now());
        let grant = self.send(Call::Join, async move |store| store.join(&candidate).await).await;
        grant.inspect(|grant| self.lease.set(Some((grant.id, sent))))
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool, Error> {
        let sent = Instant::now();
        let renewed = self.send(Call::Renew, async move |store| store.renew(lease).await).await?;
        self.lease.set(self.lease().max(renewed.then_some((lease, sent))));
        Ok(renewed)
    }

    async fn drain(&self, lease: LeaseId) -> Result<(), Error> {
        self.send(Call::Drain, async move |store| store.drain(lease).await).await
    }

    async fn leave(&self, lease: LeaseId) -> Result<(), Error> {
        self.send(Call::Leave, async move |store| store.leave(lease).await).await
    }

    async fn claim_manager(&self, lease: LeaseId) -> Result<Standing, Error> {
        self.send(Call::ClaimManager, async move |store| store.claim_manager(lease).await).await
    }

    async fn reconcile(&self, request: &Request) -> Result<Listing, Error> {
        let (lease, request) = (request.lease, request.clone());
        let answer =
            self.send(Call::Reconcile, async move |store| store.reconcile(&request).await).await;
        if matches!(answer, Err(Error::Schema(_))) {
            self.app.void(lease);
        }
        answer
    }

    async fn find_free(&self, lease: LeaseId, epoch: u32, rows: &[RowId]) -> Result<Free, Error> {
        let rows = rows.to_vec();
        self.send(Call::FindFree, async move |store| store.find_free(lease, epoch, &rows).await)
            .await
    }

    async fn claim(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error> {
        let (attempt, place) = (attempt.clone(), self.calls.borrow().len());
        let (app, resynced) = (self.app.clone(), self.resynced.clone());
        let restores = app.restores();
        let claim = async move |store: Rc<dyn Store>| {
            let claims = store.claim(&attempt).await?;
            // Its caller gave up on it and has read its claims since, so it will not look again.
            // A restore can undo the resync, and then the caller does look again.
            let read = resynced.get();
            if read.place > place
                && app.restores() == restores
                && claims.iter().any(|claim| Some(claim.token) > read.newest)
            {
                app.violated(format!("a row is held by nobody: {claims:?}"));
            }
            Ok(claims)
        };
        self.send(Call::Claim, claim).await
    }

    async fn resync(
        &self,
        lease: LeaseId,
        epoch: u32,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error> {
        let (place, resynced) = (self.calls.borrow().len(), self.resynced.clone());
        let db = self.db.clone();
        let resync = async move |store: Rc<dyn Store>| {
            if place > resynced.get().place {
                resynced
                    .set(Resynced { place, newest: db.claims().last().map(|claim| claim.token) });
            }
            store.resync(lease, epoch, known).await
        };
        self.send(Call::Resync, resync).await
    }

    async fn reweigh(&self, lease: LeaseId, rows: &[RowId]) -> Result<(), Error> {
        let rows = rows.to_vec();
        self.send(Call::Reweigh, async move |store| store.reweigh(lease, &rows).await).await
    }

    async fn holders(&self, rows: &[RowId]) -> Result<Vec<(RowId, LeaseId)>, Error> {
        let rows = rows.to_vec();
        self.send(Call::Holders, async move |store| store.holders(&rows).await).await
    }

    async fn offer(&self, offers: &Offers) -> Result<Offered, Error> {
        let offers = offers.clone();
        self.send(Call::Offer, async move |store| store.offer(&offers).await).await
    }

    async fn report(&self, reports: &[Report]) -> Result<(), Error> {
        let errors = reports.iter().filter_map(|report| report.record.as_ref()?.error.as_ref());
        self.largest_report.set(self.largest_report().max(errors.map(|error| error.len()).sum()));
        let reports = reports.to_vec();
        self.send(Call::Report, async move |store| store.report(&reports).await).await
    }

    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error> {
        self.app.released(claims.iter().map(|&(token, _)| token));
        let claims = claims.to_vec();
        self.send(Call::Release, async move |store| store.release(&claims).await).await
    }

    async fn apply(&self, command: &Command) -> Result<u64, Error> {
        let command = command.clone();
        self.send(Call::Apply, async move |store| store.apply(&command).await).await
    }

    /// A refused notification ends the stream, as a broken connection would.
    fn listen(&self) -> Option<LocalBoxStream<'static, ()>> {
        let (notifications, plan) =
            (self.listens.then(|| self.store.listen())??, self.plan.clone());
        let fates = notifications.map(move |()| plan.borrow_mut()(Call::Notify));
        let connected = fates.take_while(|fate| ready(!matches!(fate, Fate::Refused)));
        let heard =
            connected.filter_map(|fate| ready(matches!(fate, Fate::Answered(..)).then_some(())));
        Some(heard.boxed_local())
    }
}
