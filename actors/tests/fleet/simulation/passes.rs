//! The app's passes in the simulation, with fenced writes to a ledger. Some are quick, some are slow,
//! some fail, and some ignore the signal to stop.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pgfleet_actors::RetryAfter;
use pgfleet_actors::model::{StopReason, Token};
use pgfleet_actors::sim::Database;
use pgfleet_actors::worker::WorkerContext;
use tokio::time::{Instant, timeout};

use super::mail::Mail;
use super::{Dice, Totals};
use crate::support::{App, Outcome, World, millis, sleep};

/// The kind whose passes run until they are told to stop.
pub const ENDLESS: &str = "endless";

/// The token of the last commit on each key and slot.
pub type Ledger = BTreeMap<(Arc<str>, u32), Token>;

#[derive(Clone)]
pub struct Passes {
    db: Database,
    app: App,
    ttl: Duration,
    pub mail: Mail,
    state: Arc<Mutex<State>>,
}

struct State {
    dice: Dice,
    misbehave: bool,
    /// Whether passes meet a service that fails at random, and throttles some rows.
    flaky: bool,
    /// Every pass of these kinds fails on the replicas of these names.
    broken: BTreeSet<(String, String)>,
    ledger: Ledger,
    /// The retry time that a claim's last error named.
    named: BTreeMap<Token, Instant>,
    totals: Totals,
}

impl Passes {
    pub fn install(w: &World, mut dice: Dice, ttl: Duration) -> Self {
        let mail = Mail::new(w, dice.fork());
        let (broken, ledger, named, totals) = Default::default();
        let state = Arc::new(Mutex::new(State {
            dice,
            misbehave: true,
            flaky: false,
            broken,
            ledger,
            named,
            totals,
        }));
        let passes = Self { db: w.db.clone(), app: w.app.clone(), ttl, mail, state };
        let (ticks, builds) = (passes.clone(), passes.clone());
        w.app.on_tick(move |context, _| ticks.clone().tick(context));
        w.app.on_build(move |_, _| builds.clone().build());
        passes
    }

    /// The scripts refer to the app that holds them.
    pub fn uninstall(&self) -> Totals {
        self.app.on_tick(async |_, _| Ok(()));
        self.app.on_build(async |_, _| Ok(()));
        std::mem::take(&mut self.state().totals)
            .into_iter()
            .chain(self.mail.take_totals())
            .collect()
    }

    pub fn behave(&self) {
        self.state().misbehave = false;
        self.state().broken.clear();
        self.mail.behave();
    }

    pub fn set_flaky(&self, flaky: bool) {
        self.state().flaky = flaky;
    }

    /// One call in twenty fails. A third of the rows are mostly told to wait.
    fn call_flaky_service(&self, key: &str) -> Outcome {
        let state = &mut *self.state();
        let is_throttled = key.parse::<usize>().is_ok_and(|n| n % 3 == 0);
        if state.flaky && is_throttled && !state.dice.one_in(5) {
            Err(RetryAfter::new(millis(500), "too many requests").into())
        } else if state.flaky && !is_throttled && state.dice.one_in(20) {
            Err("bad gateway".into())
        } else {
            Ok(())
        }
    }

    pub fn break_kind(&self, replica: &str, kind: &str) {
        self.state().broken.insert((replica.into(), kind.into()));
    }

    pub fn ledger(&self) -> Ledger {
        self.state().ledger.clone()
    }

    /// The ledger is in the database, and goes back in time with it.
    pub fn restore(&self, ledger: Ledger) {
        self.state().ledger = ledger;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn count(&self, name: &'static str) {
        *self.state().totals.entry(name).or_default() += 1;
    }

    /// A number that picks a misdeed if it is low, and a time of up to a TTL.
    fn roll(&self) -> (usize, Duration) {
        let state = &mut *self.state();
        (
            if state.misbehave { state.dice.below(24) } else { usize::MAX },
            state.dice.up_to(self.ttl),
        )
    }

    async fn build(self) -> Outcome {
        match self.roll() {
            (0, _) => return Err("no connection".into()),
            (1, time) => sleep(time).await,
            _ => {}
        }
        Ok(())
    }

    async fn tick(self, context: WorkerContext) -> Outcome {
        self.count("passes");
        let token = context.claim().token;
        if self.state().named.remove(&token).is_some_and(|at| Instant::now() < at) {
            self.app.violated(format!("a pass came before its named retry: {:?}", context.claim()));
        }
        let replica = self.db.name_of(context.claim().lease.id).unwrap_or_default();
        if self.state().broken.contains(&(replica, context.claim().kind.to_string())) {
            return Err("it always fails here".into());
        }
        self.call_flaky_service(&context.claim().key)?;
        match self.roll() {
            (0, _) => return Err("it failed".into()),
            (1, time) if context.stop_reason().is_none() => {
                self.state().named.insert(token, Instant::now() + time);
                return Err(RetryAfter::new(time, "too many requests").into());
            }
            // Unlike `panic!`, this prints nothing.
            (2, _) => std::panic::resume_unwind(Box::new("it panicked")),
            (3..=5, time) => {
                for _ in 0..4 {
                    sleep(time / 2).await;
                    self.write(&context, millis(5)).await?;
                }
            }
            (6, time) => drop(timeout(time, context.cancelled()).await),
            (7, time) => self.write(&context, time / 4).await?,
            _ => {}
        }
        self.write(&context, Duration::ZERO).await?;
        self.mail.serve(&context).await
    }

    /// A fenced transaction whose commit takes a while.
    async fn write(&self, context: &WorkerContext, takes: Duration) -> Outcome {
        let held = context.claim();
        let fence = self.db.fence(held.token);
        if !takes.is_zero() {
            sleep(takes).await;
        }
        if !fence.is_some_and(|fence| fence.commit()) {
            self.count("writes refused");
            context.cancel(StopReason::ClaimLost);
            return Err(StopReason::ClaimLost.into());
        }
        self.count("writes committed");
        if !self.db.stands(held.token) {
            self.app.violated(format!("a write was committed without its claim: {held:?}"));
        }
        let last = held.slot.and_then(|slot| {
            self.state().ledger.insert((held.key.as_str().into(), slot), held.token)
        });
        if last > Some(held.token) {
            self.app.violated(format!("a write came after one of {last:?}: {held:?}"));
        }
        Ok(())
    }
}
