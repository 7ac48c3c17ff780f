//! A fleet made from a seed, and what is done to it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use pgfleet_actors::messages::{
    Declare, Drain, Reconcile, Remove, Resume, SetPollRate, SetTarget, Suspend, Wake,
};
use pgfleet_actors::model::{MANAGER_KIND, RowId, Target};
use pgfleet_actors::store::command::Command;
use pgfleet_actors::{Error, Kind, ManagerConfig, RetryPolicy, RunnerConfig};
use tokio::time::Instant;

use super::life::{CART, Lives};
use super::passes::{ENDLESS, Passes};
use super::placement::{Place, Variety};
use super::restores::Snapshot;
use super::{Dice, Totals};
use crate::support::{Call, FINE, Fate, Options, Replica, World, millis, secs, sleep};

pub const PINNED: &str = "pinned";
pub const KINDS: [&str; 4] = ["plain", "limited", PINNED, ENDLESS];

pub struct Fleet<'a> {
    pub w: &'a World,
    pub dice: Dice,
    pub ttl: Duration,
    pub listens: bool,
    pub uses_crash_grace: bool,
    pub variety: Variety,
    /// Whether the weights of rows change.
    pub reweighs: bool,
    pub seats: Vec<Seat>,
    /// Processes that were told to shut down, and whose seats have new ones.
    pub leaving: Vec<Replica>,
    pub passes: Passes,
    /// When each row was last woken.
    pub wakes: BTreeMap<RowId, Instant>,
    pub lives: Lives,
    /// The mail that has a key: its cart, its body, and whether it is an ask.
    pub keyed: Vec<(String, usize, bool)>,
    pub snapshots: Vec<Snapshot>,
    pub diary: Vec<(Instant, String)>,
    pub rows: usize,
    started: usize,
    totals: Rc<RefCell<Totals>>,
}

/// One replica of the deployment, through all its restarts.
pub struct Seat {
    pub replica: Replica,
    pub kinds: Vec<&'static str>,
    pub place: Place,
    pub crash_grace: Option<Duration>,
    /// It crashed or drained, so only a restart brings it back.
    pub spent: bool,
    /// When its freeze, or the fault on its link, ends.
    pub mends_at: Option<Instant>,
    crashed: bool,
}

impl Seat {
    pub fn mend(&mut self) {
        self.mends_at = None;
        self.replica.thaw();
        self.replica.link.heal();
    }

    pub fn has_gone(&self) -> bool {
        self.crashed || self.replica.outcome().is_some()
    }
}

impl<'a> Fleet<'a> {
    /// Most seeds shrink the timings, so that their faults span more TTLs for the same work.
    pub fn new(w: &'a World, mut dice: Dice, variety: Variety) -> Self {
        let ttl = secs(dice.pick(&[3, 3, 3, 3, 3, 6, 6, 6, 6, 30]));
        let mut fleet = Self {
            passes: Passes::install(w, dice.fork(), ttl),
            listens: !dice.one_in(3),
            uses_crash_grace: dice.one_in(2),
            rows: 2 + dice.below(if variety == Variety::Alike { 14 } else { 40 }),
            reweighs: variety == Variety::Unlike && dice.one_in(2),
            variety,
            w,
            dice,
            ttl,
            seats: Vec::new(),
            leaving: Vec::new(),
            wakes: BTreeMap::new(),
            lives: Lives::default(),
            keyed: Vec::new(),
            snapshots: Vec::new(),
            diary: Vec::new(),
            started: 0,
            totals: Rc::default(),
        };
        for n in 0..fleet.rows {
            w.apply(fleet.declaration(n));
        }
        let mixed = fleet.dice.one_in(3);
        for _ in 0..2 + fleet.dice.below(6) {
            let lacks = mixed.then(|| fleet.dice.below(2 * KINDS.len())).and_then(|n| KINDS.get(n));
            let kinds: Vec<_> =
                KINDS.into_iter().filter(|kind| Some(kind) != lacks).chain([CART]).collect();
            let place = fleet.random_place();
            let crash_grace = fleet.random_crash_grace();
            let replica = fleet.launch(&kinds, &place, crash_grace);
            fleet.seats.push(Seat {
                crash_grace,
                replica,
                kinds,
                place,
                spent: false,
                mends_at: None,
                crashed: false,
            });
        }
        fleet
    }

    pub fn totals(&self) -> Totals {
        self.totals.take().into_iter().chain(self.passes.uninstall()).collect()
    }

    pub fn note(&mut self, name: &'static str, detail: impl std::fmt::Debug) {
        *self.totals.borrow_mut().entry(name).or_default() += 1;
        self.diary.push((Instant::now(), format!("{name}: {detail:?}")));
    }

    /// With a TTL of 30 s, these are the shipped timings, apart from the cap on `tick_retry`.
    fn launch(&mut self, kinds: &[&str], place: &Place, crash_grace: Option<Duration>) -> Replica {
        let ttl = self.ttl;
        let config = crash_grace
            .into_iter()
            .fold(ManagerConfig::default(), ManagerConfig::crash_grace)
            .instance_ttl(ttl)
            .rebalance_delay(ttl / 3)
            .drain_timeout(ttl * 5 / 6)
            .database_retry(RetryPolicy::new(millis(100), ttl / 6))
            .tick_retry(RetryPolicy::new(secs(1), ttl));
        let kind = |&name: &&str| match name {
            "limited" => Kind::new(name).concurrency(2).timeout(ttl),
            PINNED => Kind::new(name).pinned(),
            ENDLESS => Kind::new(name).long_running(),
            CART => Kind::new(name).on_demand(ttl / 6),
            _ => Kind::new(name),
        };
        let (runner, listens) = (RunnerConfig::default().retry_delay(ttl), self.listens);
        // The longest `database_retry` or the wait for a call that hangs, and a few round trips.
        let grace = (ttl / 6).max(secs(2)) + millis(20);
        let options =
            Options { config, runner, listens, grace, ..place.options(kinds.iter().map(kind)) };
        self.started += 1;
        let name = format!("r{}", self.started);
        self.note("starts", (&name, kinds, place, ttl, listens, crash_grace));
        self.w.launch(&name, options)
    }

    /// Puts a new process in a seat, and returns the old one.
    pub fn restart(&mut self, seat: usize) -> Replica {
        let (kinds, place) = (self.seats[seat].kinds.clone(), self.seats[seat].place.clone());
        let crash_grace = self.random_crash_grace();
        let new = Seat {
            replica: self.launch(&kinds, &place, crash_grace),
            crash_grace,
            place,
            kinds,
            spent: false,
            mends_at: None,
            crashed: false,
        };
        std::mem::replace(&mut self.seats[seat], new).replica
    }

    /// In half of the seeds the database keeps all its commits, so that no replica is ever excused.
    pub async fn suffer(&mut self) {
        let goes_back = self.dice.one_in(2);
        self.w.db.limit_sweeps(self.dice.pick(&[None, None, Some(1), Some(4)]));
        for _ in 0..10 + self.dice.below(40) {
            let longest = self.dice.pick(&[millis(3), millis(100), self.ttl / 3, self.ttl / 2]);
            sleep(self.dice.up_to(longest)).await;
            for seat in &mut self.seats {
                if seat.mends_at.is_some_and(|at| at <= Instant::now()) {
                    seat.mend();
                }
            }
            if goes_back {
                self.take_snapshot();
                if self.dice.one_in(6) {
                    self.go_back().await;
                }
            }
            self.follow_lives();
            if self.dice.one_in(2) {
                self.harm()
            } else {
                self.steer()
            }
            if self.dice.one_in(2) {
                self.send_mail();
            }
            match self.dice.below(8) {
                0 => self.retire_some(),
                1..5 => self.set_or_cancel_timer(),
                5..7 => self.send_with_key(),
                _ => {}
            }
            if self.variety == Variety::Unlike {
                self.displace();
            }
            self.follow_lives();
            self.close_sessions();
            self.assert_sound();
        }
    }

    /// No fault of these may kill an actor.
    pub fn assert_sound(&self) {
        self.w.assert_promises();
        let seated = self.seats.iter().map(|seat| &seat.replica);
        for replica in seated.chain(&self.leaving) {
            let outcome = replica.outcome();
            assert!(
                !matches!(outcome, Some(Err(Error::Died(_)))),
                "{}: {outcome:?}",
                replica.name()
            );
        }
    }

    fn harm(&mut self) {
        let seat = self.dice.below(self.seats.len());
        let name = self.seats[seat].replica.name().to_owned();
        if self.seats[seat].spent || self.seats[seat].replica.outcome().is_some() {
            return self.restart(seat).crash();
        }
        let lasts = self.dice.up_to(self.ttl * 2);
        match self.dice.below(13) {
            0 => {
                self.note("crashes", name);
                self.seats[seat].replica.crash();
                (self.seats[seat].spent, self.seats[seat].crashed) = (true, true);
            }
            1 => {
                match self.dice.one_in(2) {
                    true => self.seats[seat].replica.tell(Drain),
                    false => self.w.db.ask_to_drain(&name),
                }
                self.note("drains", name);
                self.seats[seat].spent = true;
            }
            2 | 3 => {
                self.note("shutdowns", name);
                let old = self.restart(seat);
                old.thaw();
                old.terminate();
                self.leaving.push(old);
            }
            4 | 5 => {
                self.note("freezes", (name, lasts));
                self.seats[seat].replica.freeze();
                self.seats[seat].mends_at = Some(Instant::now() + lasts);
            }
            6 | 7 => {
                let fate = self.dice.pick(&[Fate::Refused, Fate::Swallowed, Fate::ReplyLost]);
                self.note("partitions", (name, fate, lasts));
                self.seats[seat].replica.link.cut(fate);
                self.seats[seat].mends_at = Some(Instant::now() + lasts);
            }
            8 => {
                self.note("stalls", (name, lasts));
                self.seats[seat].replica.stall();
                self.seats[seat].mends_at = Some(Instant::now() + lasts);
            }
            9 => {
                self.note("flaky databases", lasts);
                (0..self.seats.len()).for_each(|seat| self.make_flaky(seat, lasts));
            }
            _ => {
                self.note("flaky links", (name, lasts));
                self.make_flaky(seat, lasts * 2);
            }
        }
    }

    fn make_flaky(&mut self, seat: usize, lasts: Duration) {
        let (mut dice, ttl, totals) = (self.dice.fork(), self.ttl, self.totals.clone());
        let odds = self.dice.pick(&[1, 2, 4, 10]);
        self.seats[seat].mends_at = Some(Instant::now() + lasts);
        self.seats[seat].replica.link.plan(move |call| {
            // Claims and offers are rare beside reconciles, and their faults matter most.
            if !dice.one_in(if matches!(call, Call::Claim | Call::Offer) {
                odds.min(2)
            } else {
                odds
            }) {
                return FINE;
            }
            let longest = dice.pick(&[millis(30), millis(500), ttl / 2]);
            let (name, fate) = match dice.below(8) {
                0 => ("calls refused", Fate::Refused),
                1 => ("replies lost", Fate::ReplyLost),
                2 | 3 => ("calls that landed late", Fate::Late(dice.up_to(longest * 2))),
                _ => ("calls delayed", Fate::Answered(dice.up_to(longest), dice.up_to(longest))),
            };
            *totals.borrow_mut().entry(name).or_default() +=
                u64::from(!matches!(call, Call::Notify | Call::NextStatement));
            fate
        });
    }

    fn target(&mut self) -> Target {
        match self.dice.pick(&[Some(0), Some(1), Some(1), Some(1), Some(1), Some(2), Some(3), None])
        {
            Some(replicas) => replicas.into(),
            None => Target::NoLimit,
        }
    }

    fn poll_rate(&mut self) -> Duration {
        self.dice.pick(&[self.ttl / 3, self.ttl, self.ttl, self.ttl * 2, secs(3600)])
    }

    pub fn declaration(&mut self, n: usize) -> Declare {
        let row = Declare::new(KINDS[n % KINDS.len()], n.to_string());
        self.placed(row, n)
            .target(self.target())
            .poll_rate(self.poll_rate())
            .config(self.dice.below(3))
    }

    fn steer(&mut self) {
        let n = self.dice.below(self.rows);
        let (kind, key) = (KINDS[n % KINDS.len()], n.to_string());
        let commands: Vec<Command> = match self.dice.below(16) {
            0..=2 => vec![self.declaration(n).into()],
            3 => vec![self.removal(kind, &key).into()],
            4 => vec![self.removal(kind, &key).into(), self.declaration(n).into()],
            5 => vec![Suspend::new(kind, key).if_exists().into()],
            6 => vec![Resume::kind(kind).into()],
            7 => vec![SetTarget::kind(kind, self.target()).into()],
            8 => vec![SetPollRate::new(kind, key, self.poll_rate()).if_exists().into()],
            9 => vec![Declare::new(MANAGER_KIND, "").target(self.target()).into()],
            10 => vec![Remove::kind(MANAGER_KIND).into()],
            11 => {
                self.note("change logs pruned", ());
                return self.w.db.prune();
            }
            12 => return self.seats[n % self.seats.len()].replica.tell(Reconcile),
            _ => {
                let woken = self.w.db.rows().into_iter().filter(|row| *row.key == key);
                self.wakes.extend(woken.map(|row| (row.id, Instant::now())));
                vec![Wake::new(kind, key).if_exists().into()]
            }
        };
        for command in commands {
            self.note("commands", &command);
            self.w.apply(command);
        }
    }
}
