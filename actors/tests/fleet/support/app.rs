//! The app: workers that do what a test scripts, write down what happens to them, and check the
//! promises each time that they are polled.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pgfleet_actors::BoxError;
use pgfleet_actors::model::{LeaseId, StopReason, Token};
use pgfleet_actors::sim::{Backup, Database, Step};
use pgfleet_actors::worker::{Factory, Runner, WorkerContext};
use tokio::time::{Instant, sleep};

use super::process::Process;

pub type Outcome = Result<(), BoxError>;

/// A process, a kind and a key.
type Identity = (u64, Arc<str>, Arc<str>);

type Script = Arc<dyn Fn(WorkerContext, usize) -> BoxFuture<'static, Outcome> + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum What {
    /// A worker was built from this config.
    Built(String),
    BuildFailed,
    Began,
    /// The pass returned, having been told this.
    Ended(Option<StopReason>),
    /// The pass was dropped or panicked, having been told this.
    Cut(Option<StopReason>),
    Hook(StopReason),
    Dropped,
}

#[derive(Clone, Debug)]
pub struct Note {
    pub at: Instant,
    pub replica: Arc<str>,
    pub kind: Arc<str>,
    pub key: Arc<str>,
    pub token: Token,
    pub what: What,
}

#[derive(Clone)]
pub struct App {
    db: Database,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    on_build: Option<Script>,
    on_tick: Option<Script>,
    hook_takes: Duration,
    runs_schedules: bool,
    notes: Vec<Note>,
    /// How many builds and how many passes each key has had, on all replicas.
    counts: BTreeMap<Arc<str>, [usize; 2]>,
    /// The workers that exist.
    workers: BTreeSet<(Identity, Token)>,
    revoked: BTreeSet<Token>,
    /// The claims that their holders have tried to release.
    released: BTreeSet<Token>,
    /// The claims that a restore has taken away.
    lost: BTreeSet<Token>,
    /// The leases whose holders have been told that the schema is wrong.
    void_leases: BTreeSet<LeaseId>,
    /// The sessions that the server has seen close, and whose holders do not know that yet.
    unaware: BTreeSet<(LeaseId, u64)>,
    ended_by_witness: BTreeSet<LeaseId>,
    /// How often a pass was polled under the exception to promise 2.
    unaware_polls: u64,
    restores: usize,
    processes: BTreeMap<u64, Arc<Process>>,
    violations: Vec<String>,
}

impl App {
    pub(super) fn new(db: Database) -> Self {
        Self { db, state: Arc::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Scripts every pass. The number counts the passes of its key, from 0.
    pub fn on_tick<F>(&self, script: impl Fn(WorkerContext, usize) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        self.state().on_tick = Some(Arc::new(move |context, nth| script(context, nth).boxed()));
    }

    /// Scripts every build, in the same way.
    pub fn on_build<F>(&self, script: impl Fn(WorkerContext, usize) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        self.state().on_build = Some(Arc::new(move |context, nth| script(context, nth).boxed()));
    }

    /// Every pass takes this long, whatever it is told.
    pub fn passes_take(&self, duration: Duration) {
        self.on_tick(move |_, _| sleep(duration).map(Ok));
    }

    /// Every pass runs until it is told to stop.
    pub fn passes_wait(&self) {
        self.on_tick(async |context, _| Err(context.cancelled().await.into()));
    }

    /// Every kind's workers count as schedules.
    pub fn run_schedules(&self) {
        self.state().runs_schedules = true;
    }

    pub fn hooks_take(&self, duration: Duration) {
        self.state().hook_takes = duration;
    }

    /// Frees a claim behind its holder's back, which excuses that holder for running on.
    pub fn revoke(&self, token: Token) {
        self.state().revoked.insert(token);
        self.db.revoke(token);
    }

    /// Takes the database back in time, which excuses each replica until its grace has ended.
    pub fn restore(&self, backup: &Backup) {
        let before = self.db.claims();
        self.db.restore(backup);
        let state = &mut *self.state();
        state.lost.extend(before.iter().map(|claim| claim.token));
        // So is one that had ended unknown to its holder, if its lease has come back without it. A witness
        // may have ended it, or an earlier restore may have undone a renewal.
        let has_worker = |token| state.workers.iter().any(|&(_, own)| own == token);
        let ended =
            Vec::from_iter(self.db.history(0).into_iter().filter(|entry| match entry.step {
                Step::Expired => state.restores > 0 && has_worker(entry.claim.token),
                step => step == Step::SessionClosed,
            }));
        state.lost.extend(
            ended
                .iter()
                .filter(|entry| self.db.is_live(entry.claim.lease))
                .map(|entry| entry.claim.token),
        );
        state.lost.retain(|&token| !self.db.stands(token));
        state.restores += 1;
        state.processes.values().for_each(|process| process.grace.begin());
    }

    /// Once a replica's grace has ended, none of its workers is under a lost claim, not even an
    /// idle one. As the claims never go over a row's target, neither do its instances then.
    pub(super) fn check_lost_claims(&self) {
        let state = &mut *self.state();
        for ((process, _, key), token) in &state.workers {
            let process = &state.processes[process];
            if state.lost.contains(token) && !process.grace.lasts() {
                let name = &process.name;
                state.violations.push(format!("{name}: {key} still runs under the lost {token:?}"));
            }
        }
    }

    pub fn was_released(&self, token: Token) -> bool {
        self.state().released.contains(&token)
    }

    pub fn restores(&self) -> usize {
        self.state().restores
    }

    pub(super) fn void(&self, lease: LeaseId) {
        self.state().void_leases.insert(lease);
    }

    pub(super) fn set_unaware(&self, session: (LeaseId, u64), is_unaware: bool) {
        let unaware = &mut self.state().unaware;
        let _ = if is_unaware { unaware.insert(session) } else { unaware.remove(&session) };
    }

    pub(super) fn ended_by_witness(&self, lease: LeaseId) {
        self.state().ended_by_witness.insert(lease);
    }

    /// The exception to promise 2: a witness has ended the lease, and its holder has still not
    /// learnt that the session closed.
    fn excuse_if_unaware(&self, lease: LeaseId) -> bool {
        let state = &mut *self.state();
        let is_excused = state.ended_by_witness.contains(&lease)
            && state.unaware.iter().any(|&(own, _)| own == lease);
        state.unaware_polls += u64::from(is_excused);
        is_excused
    }

    pub fn unaware_polls(&self) -> u64 {
        self.state().unaware_polls
    }

    pub(super) fn released(&self, tokens: impl Iterator<Item = Token>) {
        self.state().released.extend(tokens);
    }

    pub fn notes(&self) -> Vec<Note> {
        self.state().notes.clone()
    }

    /// What happened to a key's workers, in order.
    pub fn story(&self, key: &str) -> Vec<What> {
        let state = self.state();
        state.notes.iter().filter(|note| &*note.key == key).map(|note| note.what.clone()).collect()
    }

    pub fn times(&self, key: &str, what: &What) -> Vec<Instant> {
        let wanted = |note: &&Note| &*note.key == key && note.what == *what;
        self.state().notes.iter().filter(wanted).map(|note| note.at).collect()
    }

    /// When each of a key's passes began.
    pub fn ticks(&self, key: &str) -> Vec<Instant> {
        self.times(key, &What::Began)
    }

    pub fn workers(&self) -> usize {
        self.state().workers.len()
    }

    /// A panic in a pass would only count as its failure, so broken promises are collected.
    pub fn violated(&self, what: String) {
        self.state().violations.push(what);
    }

    pub(super) fn first_violation(&self) -> Option<String> {
        self.state().violations.first().cloned()
    }

    pub(super) fn factory(&self, process: Arc<Process>) -> Arc<dyn Factory> {
        self.state().processes.insert(process.id, process.clone());
        Arc::new(Code { app: self.clone(), process })
    }
}

/// The app's code in one process.
#[derive(Clone)]
struct Code {
    app: App,
    process: Arc<Process>,
}

impl Code {
    fn note(&self, context: &WorkerContext, what: What) {
        let (held, replica) = (context.claim(), self.process.name.clone());
        let (kind, key, token) = (held.kind.clone(), held.key.as_str().into(), held.token);
        self.app.state().notes.push(Note { at: Instant::now(), replica, kind, key, token, what });
    }

    fn require(&self, holds: bool, context: &WorkerContext, otherwise: &str) {
        if !holds && !self.app.state().revoked.contains(&context.claim().token) {
            self.app.violated(format!("{}: {otherwise}: {:?}", self.process.name, context.claim()));
        }
    }

    /// Whether a restore took the claim or its lease away, and the replica need not know yet.
    fn is_excused(&self, context: &WorkerContext) -> bool {
        let held = context.claim();
        self.process.grace.lasts()
            && (self.app.state().lost.contains(&held.token) || !self.app.db.is_live(held.lease.id))
    }

    fn identity(&self, context: &WorkerContext) -> Identity {
        (self.process.id, context.claim().kind.clone(), context.claim().key.as_str().into())
    }

    /// Whether this process has no other worker for the key. A restore may bring back a row that was removed,
    /// while the worker of the row that replaced it is still stopping. Promise 6 allows that.
    fn is_alone(&self, context: &WorkerContext) -> bool {
        let (identity, state) = (self.identity(context), self.app.state());
        let row_of = |token| {
            let mut claims = self.app.db.history(0).into_iter().map(|entry| entry.claim);
            claims.find(|claim| claim.token == token).map(|claim| claim.row)
        };
        let twins = (identity.clone(), Token(i64::MIN))..=(identity, Token(i64::MAX));
        state.workers.range(twins).all(|&(_, twin)| {
            state.lost.contains(&twin)
                && self.process.grace.lasts()
                && row_of(twin) != row_of(context.claim().token)
        })
    }

    async fn run(&self, context: &WorkerContext, is_tick: bool) -> Outcome {
        let (script, nth) = {
            let mut state = self.app.state();
            let count = &mut state.counts.entry(context.claim().key.as_str().into()).or_default()
                [usize::from(is_tick)];
            let nth = std::mem::replace(count, *count + 1);
            (if is_tick { state.on_tick.clone() } else { state.on_build.clone() }, nth)
        };
        let mut body =
            script.map_or_else(|| async { Ok(()) }.boxed(), |run| run(context.clone(), nth));
        let (db, held) = (&self.app.db, context.claim());
        poll_fn(|cx| {
            std::task::ready!(self.process.passes.poll_open(cx));
            let void = self.app.state().void_leases.contains(&held.lease.id);
            self.require(!void, context, "a pass was polled after the schema had gone");
            let released = self.app.was_released(held.token);
            self.require(!released, context, "a pass was polled under a token that was released");
            let is_unaware = self.app.excuse_if_unaware(held.lease.id);
            self.require(
                db.is_live(held.lease.id) || self.is_excused(context) || is_unaware,
                context,
                "a pass was polled after its lease ended",
            );
            self.require(
                db.stands(held.token) || self.is_excused(context) || is_unaware,
                context,
                "a pass was polled after its claim was freed",
            );
            body.poll_unpin(cx)
        })
        .await
    }
}

impl Factory for Code {
    fn build(&self, context: WorkerContext) -> BoxFuture<'_, Result<Box<dyn Runner>, BoxError>> {
        Box::pin(async move {
            self.run(&context, false)
                .await
                .inspect_err(|_| self.note(&context, What::BuildFailed))?;
            self.require(self.is_alone(&context), &context, "a row has two workers in one process");
            self.app.state().workers.insert((self.identity(&context), context.claim().token));
            self.note(&context, What::Built(context.config().into()));
            Ok(Box::new(Worker { code: self.clone(), context }) as Box<dyn Runner>)
        })
    }

    fn builds_schedules(&self) -> bool {
        self.app.state().runs_schedules
    }
}

struct Worker {
    code: Code,
    context: WorkerContext,
}

/// Notes the end of a pass, however it comes.
struct Running<'a>(&'a Worker, fn(Option<StopReason>) -> What);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Worker { code, context } = self.0;
        code.note(context, self.1(context.stop_reason()));
    }
}

impl Runner for Worker {
    fn tick(&mut self, context: WorkerContext) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            self.code.note(&context, What::Began);
            let mut running = Running(self, What::Cut);
            let outcome = self.code.run(&context, true).await;
            running.1 = What::Ended;
            outcome
        })
    }

    fn stop(&mut self, reason: StopReason) -> BoxFuture<'_, ()> {
        self.code.note(&self.context, What::Hook(reason));
        let takes = self.code.app.state().hook_takes;
        Box::pin(async move {
            if !takes.is_zero() {
                sleep(takes).await;
            }
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let (Self { code, context }, db) = (&*self, &self.code.app.db);
        code.app.state().workers.remove(&(code.identity(context), context.claim().token));
        code.note(context, What::Dropped);
        // Only an expiry or a restore may take a claim from a worker, which cannot help either.
        let held = context.claim();
        let lost = code.app.state().lost.contains(&held.token);
        let in_order = lost || db.stands(held.token) || !db.is_live(held.lease.id);
        code.require(in_order, context, "a claim was released before its worker was dropped");
    }
}
