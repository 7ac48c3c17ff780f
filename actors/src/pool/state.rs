//! [`Pool`]: all that the pool knows, and what starts and stops an instance.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::audit::Audit;
use super::backoff::Backoff;
use super::call_order::CallOrder;
use super::claiming::Chosen;
use super::counts::Counts;
use super::first_slot::FirstSlotChecks;
use super::giving::Giving;
use super::health::OwnHealth;
use super::outbox::Outbox;
use super::reporter::Reporter;
use super::retiring::IdleChecks;
use super::rows::Rows;
use super::summarizer::Summarizer;
use crate::config::retry::pick;
use crate::instance::Order;
use crate::model::{Details, Labels, LeaseId, RowId, StopReason, Token, earliest};
use crate::planner::Profile;
use crate::store::{Arrival, Claim, Mark};
use crate::worker::HeldClaim;
use crate::worker::limits::LimitClient;
use crate::worker::mail::MailClient;
use crate::{BackoffStatus, Error, InstanceStatus, Kind, Lease, ManagerConfig, Status};

pub(super) struct Pool {
    pub(super) rules: Rules,
    pub(super) mode: Mode,
    pub(super) rows: Rows,
    pub(super) backoff: Backoff,
    pub(super) counts: Counts,
    pub(super) audit: Option<Audit>,
    pub(super) claims: Claims,
    pub(super) first_slot_checks: FirstSlotChecks,
    pub(super) idle_checks: IdleChecks,
    pub(super) outbox: Outbox,
    pub(super) calls: CallOrder,
    pub(super) meanwhile: Meanwhile,
    pub(super) reporter: Reporter,
    pub(super) summarizer: Summarizer,
    pub(super) giving: Giving,
    pub(super) health: OwnHealth,
    /// What the actor has yet to do.
    pub(super) actions: Vec<Action>,
}

/// The replica's settings, as far as the pool needs them.
pub(super) struct Rules {
    pub(super) config: ManagerConfig,
    pub(super) kinds: BTreeMap<Arc<str>, Kind>,
    /// Each kind's count of passes that have succeeded, which the instances raise.
    pub(super) successes: BTreeMap<Arc<str>, Arc<AtomicU64>>,
    pub(super) labels: Labels,
    pub(super) mail: MailClient,
    pub(super) limits: LimitClient,
}

impl Rules {
    /// The wait after so many failed calls in a row.
    pub(super) fn database_wait(&self, failures: u32, moment: Moment<'_>) -> Duration {
        let window = self.config.database_retry.window(failures, self.config.jitter_fraction);
        pick(&window, (moment.draw)())
    }
}

/// The time, and a source of random numbers from 0 up to 1.
#[derive(Clone, Copy)]
pub(super) struct Moment<'a> {
    pub(super) now: Instant,
    pub(super) draw: &'a dyn Fn() -> f64,
}

pub(super) enum Mode {
    /// It claims and runs rows. `mark` is that of the last listing.
    Active { lease: Arc<Lease>, mark: Mark },
    /// It stops what runs, and claims nothing. It has no lease if that is lost.
    Paused { lease: Option<Arc<Lease>>, reason: StopReason },
}

impl Mode {
    pub(super) fn lease(&self) -> Option<&Arc<Lease>> {
        match self {
            Self::Active { lease, .. } => Some(lease),
            Self::Paused { lease, .. } => lease.as_ref(),
        }
    }

    pub(super) fn has_lease(&self, id: LeaseId) -> bool {
        self.lease().is_some_and(|lease| lease.id == id)
    }
}

/// The claims that this replica has, or is about to make.
#[derive(Default)]
pub(super) struct Claims {
    /// Those with an instance.
    pub(super) running: BTreeMap<RowId, Running>,
    /// How many of those each kind has.
    per_kind: BTreeMap<Arc<str>, u64>,
    pub(super) chosen: Option<Chosen>,
    /// Rows whose weight is no longer the one that this lease's load has.
    pub(super) to_reweigh: BTreeSet<RowId>,
    /// Rows whose claim the listing did not allow. Until it changes, the next would go the same way.
    /// Each keeps its streak of declines.
    pub(super) refused: BTreeMap<RowId, u32>,
    /// The highest token of all the claims that it has started or refused.
    pub(super) highest_token: Option<Token>,
    /// The config of the last one that started. Rows that are claimed together often have the same,
    /// and then share one copy.
    last_config: Arc<str>,
    won: u64,
    pub(super) declined: u64,
}

impl Claims {
    /// How many instances of a kind run here.
    pub(super) fn count_of(&self, kind: &str) -> u64 {
        self.per_kind.get(kind).copied().unwrap_or(0)
    }
}

/// A claim with an instance.
pub(super) struct Running {
    pub(super) held: Arc<HeldClaim>,
    pub(super) stopping: bool,
    /// How it came here, which balance respects until the peers change.
    pub(super) arrival: Arrival,
}

/// What happened while a call was under way, and that its answer may be too old to know of.
#[derive(Default)]
pub(super) struct Meanwhile {
    pub(super) wakes: BTreeMap<RowId, Mark>,
    /// Rows that got mail.
    pub(super) mailed: BTreeSet<RowId>,
    pub(super) details: BTreeMap<RowId, Details>,
    /// Claims whose reports were stored.
    pub(super) reported: BTreeSet<Token>,
    /// Whether a claim may have been freed that no listing named.
    pub(super) counts_disagreed: bool,
}

pub(super) enum Action {
    Start(Box<(Arc<HeldClaim>, Claim, Details)>),
    Order(RowId, Order),
    Stopped(RowId, Arc<HeldClaim>, StopReason),
    Declined {
        row: RowId,
        streak: u32,
        retry_in: Duration,
    },
    /// A free row was left to another replica.
    Left(RowId),
    WantMembers(bool),
    /// An audit found that these rows differ from the store's.
    ListAgain(Vec<RowId>),
    /// Do not wait much longer for the call that is under way.
    Hurry,
    ReportsFail(Error),
    ReportsRecovered,
}

/// Why an instance on `slot` must not run a row of this profile, if so.
pub(super) fn objection(profile: &Profile, slot: Option<u32>) -> Option<StopReason> {
    if profile.suspended {
        return Some(StopReason::Suspended);
    }
    (!profile.allows(slot)).then_some(StopReason::Surplus)
}

impl Pool {
    pub(super) fn new(rules: Rules) -> Self {
        Self {
            rules,
            mode: Mode::Paused { lease: None, reason: StopReason::Standby },
            rows: Rows::default(),
            backoff: Backoff::default(),
            counts: Counts::default(),
            audit: None,
            claims: Claims::default(),
            first_slot_checks: FirstSlotChecks::new(),
            idle_checks: IdleChecks::default(),
            outbox: Outbox::default(),
            calls: CallOrder::default(),
            meanwhile: Meanwhile::default(),
            reporter: Reporter::default(),
            summarizer: Summarizer::default(),
            giving: Giving::default(),
            health: OwnHealth::default(),
            actions: Vec::new(),
        }
    }

    pub(super) fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// When it next has something to do, if no message comes.
    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let call = self.calls.waits_until().or(self.outbox.next_release());
        earliest([
            self.backoff.next_batch(),
            call.filter(|_| !self.calls.is_calling()),
            self.outbox.next_report().filter(|_| !self.reporter.is_calling),
            self.summary_due(),
            // One that is overdue waits for the call under way, or for a lease.
            self.idle_checks.next().filter(|&at| at > now),
        ])
    }

    pub(super) fn set_mode(&mut self, mode: Mode) {
        if mode.lease().map(|lease| lease.id) != self.mode.lease().map(|lease| lease.id) {
            self.calls.lease_changed();
            self.health = OwnHealth::default();
        }
        self.mode = mode;
    }

    pub(super) fn pause(
        &mut self,
        lease: Option<Arc<Lease>>,
        reason: StopReason,
        deadline: Instant,
    ) {
        self.set_mode(Mode::Paused { lease, reason });
        for id in self.claims.running.keys().copied().collect::<Vec<_>>() {
            self.stop(id, reason, Some(deadline));
        }
        (self.rows, self.backoff, self.counts, self.audit, self.claims.chosen) = Default::default();
        self.claims.to_reweigh.clear();
        self.first_slot_checks.clear();
        self.stop_giving();
        if self.mode.lease().is_some() {
            self.owe_drain_if_draining();
            // Only a success can tell that an outage is over.
            if self.calls.has_failures() {
                self.calls.owe_resync();
            }
        }
    }

    /// A listing missed something, so the database may have gone back in time.
    pub(super) fn missed(&mut self) {
        if self.mode.lease().is_some() {
            self.owe_drain_if_draining();
            self.calls.missed();
            self.actions.push(Action::Hurry);
        }
    }

    fn owe_drain_if_draining(&mut self) {
        if let Mode::Paused { reason: StopReason::Drain | StopReason::Shutdown, .. } = self.mode {
            self.calls.owe_drain();
        }
    }

    pub(super) fn has_claim_on(&self, id: RowId) -> bool {
        self.claims.running.contains_key(&id) || self.outbox.is_releasing(id)
    }

    /// Puts a row among those to claim if it should run and this replica has no claim on it, and
    /// otherwise takes it out.
    pub(super) fn wait_for_if_wanted(&mut self, id: RowId) {
        if !self.has_claim_on(id) && self.rows.get(id).is_some_and(|row| row.profile.is_wanted()) {
            self.backoff.add(&mut self.rows, id);
        } else {
            self.backoff.forget(&mut self.rows, id);
        }
    }

    /// Starts the instance for a claim, or releases the claim if things have changed meanwhile.
    pub(super) fn start(&mut self, mut claim: Claim, lease: &Arc<Lease>, now: Instant) {
        let id = claim.row;
        self.claims.highest_token = self.claims.highest_token.max(Some(claim.token));
        let streak = self.rows.wait(id).unwrap_or_default().streak;
        self.backoff.forget(&mut self.rows, id);
        let row = self.rows.get(id);
        let refusal = match self.mode {
            Mode::Paused { reason, .. } => Some(reason),
            _ if !self.mode.has_lease(lease.id) => Some(StopReason::LeaseLost),
            _ if self.has_claim_on(id) => Some(StopReason::ClaimLost),
            _ => row.and_then(|row| objection(row.profile, claim.slot)),
        };
        // If the listing's are older than the claim's, the next listing brings the newer again.
        let details = self.meanwhile.details.remove(&id).or(claim.details.take());
        let (None, Some(row), Some(mut details)) = (refusal, row, details) else {
            if refusal == Some(StopReason::Surplus) {
                self.claims.refused.insert(id, streak);
            }
            return self.outbox.release(id, claim.token, refusal.unwrap_or(StopReason::Removed));
        };

        let kind = row.profile.kind.clone();
        let (mail, limits) = (self.rules.mail.clone(), self.rules.limits.clone());
        let mut held = HeldClaim::new(kind.clone(), row.key, &claim, lease.clone(), mail, limits);
        held.made_while_sick = self.health.claimed(&kind, &claim, now);
        let held = Arc::new(held);
        if claim.weight != row.weight {
            self.claims.to_reweigh.insert(id);
        }
        self.claims
            .running
            .insert(id, Running { held: held.clone(), stopping: false, arrival: claim.arrival });
        self.check_first_slot_later(id, now);
        self.check_idle_later(id, now);
        self.summarizer.note_claim(&kind);
        *self.claims.per_kind.entry(kind).or_default() += 1;
        self.claims.won += 1;
        self.giving.note_move_request(id, &details);
        if details.config != self.claims.last_config {
            self.claims.last_config = details.config;
        }
        details.config = self.claims.last_config.clone();
        claim.woken = self.meanwhile.wakes.remove(&id).or(claim.woken);
        claim.has_mail |= self.meanwhile.mailed.remove(&id) && claim.slot == Some(0);
        self.actions.push(Action::Start(Box::new((held, claim, details))));
    }

    /// Tells an instance to stop. Its claim is released when it has.
    pub(super) fn stop(&mut self, id: RowId, reason: StopReason, deadline: Option<Instant>) {
        if let Some(running) = self.claims.running.get_mut(&id) {
            running.stopping = true;
            self.actions.push(Action::Order(id, Order::Stop(reason, deadline)));
        }
    }

    /// The instance's worker is dropped, so its claim can go.
    pub(super) fn instance_stopped(&mut self, id: RowId, reason: StopReason) {
        let Some(Running { held, .. }) = self.claims.running.remove(&id) else { return };
        self.claims.per_kind.entry(held.kind.clone()).and_modify(|count| *count -= 1);
        self.giving.forget(id);
        self.idle_checks.forget(id);
        self.health.stopped(id, &held);
        self.summarizer.collect(id, &held);
        held.given_up.store(true, Relaxed);
        self.outbox.release(id, held.token, reason);
        self.actions.push(Action::Stopped(id, held, reason));
    }

    /// How many instances run, and how many more claims wait for their release.
    pub(super) fn count_claims(&self) -> (usize, usize) {
        (self.claims.running.len(), self.outbox.unreleased())
    }

    /// Whether any claim may still stand, counting those that a failed call may have made.
    pub(super) fn may_have_claims(&self) -> bool {
        self.count_claims() != (0, 0) || !self.calls.is_in_step()
    }

    /// How many instances of a kind run here, and how many of its rows should run somewhere.
    pub(super) fn counts(&self, kind: &str) -> (u64, u64) {
        (self.claims.count_of(kind), self.rows.wanted(kind))
    }

    /// A listed row's kind and key.
    pub(super) fn name_of(&self, id: RowId) -> Option<(&str, &str)> {
        self.rows.get(id).map(|row| (&*row.profile.kind, row.key))
    }

    /// Fills in the pool's part of a status.
    pub(super) fn describe(&self, status: Status, now: Instant) -> Status {
        let instance = |Running { held, stopping, .. }: &Running| InstanceStatus {
            kind: held.kind.to_string(),
            key: held.key.to_string(),
            slot: held.slot,
            token: held.token.0,
            ticks: held.ticks.load(Relaxed),
            failures: held.failures.load(Relaxed),
            busy: held.busy.load(Relaxed),
            stopping: *stopping,
        };
        let backing_off = |(id, streak, at): (RowId, u32, Option<Instant>)| {
            let (kind, key) = self.name_of(id)?;
            let retry_in = at.unwrap_or(now).saturating_duration_since(now);
            Some(BackoffStatus { kind: kind.into(), key: key.into(), streak, retry_in })
        };
        let streaks = self.backoff.streaks(&self.rows);
        Status {
            rows_listed: self.rows.len(),
            instances: self.claims.running.values().map(instance).collect(),
            backing_off: streaks.into_iter().filter_map(backing_off).collect(),
            claims_won: self.claims.won,
            claims_declined: self.claims.declined,
            ..status
        }
    }
}
