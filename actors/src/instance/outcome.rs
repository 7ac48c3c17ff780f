//! What an instance makes of a job's outcome: its streak, its next tick, and what to store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::cadence::SLOW;
use super::job::{Ended, Outcome};
use super::{InstanceActor, State, Ticking};
use crate::Event;
use crate::failure::Failure;
use crate::pass::StopReason;
use crate::pool::InstanceReport;
use crate::replica::{Registered, Replica};
use crate::row_log::{Topic, log_row};
use crate::store::{Mark, Record};

const MINUTE: Duration = Duration::from_secs(60);

/// The wait that a streak of failures has earned.
pub(super) fn backoff(replica: &Replica, kind: &Registered, failures: u32) -> Duration {
    match failures {
        0 => Duration::ZERO,
        _ => {
            replica.backoff(&kind.options.tick_retry.unwrap_or(replica.config.tick_retry), failures)
        }
    }
}

impl InstanceActor {
    pub(super) fn finish(&mut self, ended: Ended) {
        let state = std::mem::replace(&mut self.state, State::Idle);
        // A build that failed or was dropped is over too.
        self.pass.end_build();
        let (worker, outcome) = match ended {
            Ok(finished) => finished,
            Err(Some(panic)) => (None, Outcome::Failed(panic)),
            Err(None) if matches!(state, State::Retiring(_)) => (None, Outcome::Interrupted),
            Err(None) => {
                self.replica.die("the runtime that runs its passes was shut down");
                self.stop = Some(StopReason::FleetDied);
                (None, Outcome::Interrupted)
            }
        };
        self.worker = worker;
        let now = Instant::now();
        match (state, outcome) {
            (State::Ticking(ticking), outcome) => self.finish_pass(ticking, outcome, now),
            (State::Building(_), outcome) => self.finish_build(outcome, now),
            (_, Outcome::Failed(Failure { message, .. })) => {
                let (kind, key, error) = (&*self.hold.kind, &*self.hold.key, &*message);
                log_row!(warn, self.replica, Topic::HookFailed, kind, key, error);
            }
            _ => {}
        }
        // These are the reasons that the job can find out before the actors do.
        match self.pass.stop_reason() {
            Some(reason @ StopReason::TimedOut) => self.rebuild = self.rebuild.or(Some(reason)),
            Some(
                reason @ (StopReason::LeaseLost | StopReason::ClaimLost | StopReason::Suspended),
            ) => {
                self.stop = self.stop.or(Some(reason));
            }
            _ => {}
        }
        if self.pass.is_halted() {
            self.deadline = Some(now);
        }
    }

    fn finish_pass(
        &mut self,
        Ticking { began, wake, .. }: Ticking,
        outcome: Outcome,
        now: Instant,
    ) {
        self.hold.busy.store(false, Relaxed);
        // A config that changed meanwhile has not had its chance yet.
        let superseded = self.rebuild.is_some();
        let long_running = self.kind.options.long_running;
        match outcome {
            Outcome::Succeeded => {
                self.cadence.succeeded(now);
                let slow = self.cadence.rate() >= SLOW && !long_running;
                let record = (self.end_streak() || slow).then(|| self.record(None, Some(began)));
                self.report(record, wake.map(|(_, mark)| mark));
            }
            Outcome::Failed(failure) => {
                self.only_builds_failed = false;
                let backoff = self.count(&failure);
                self.cadence.failed(now, backoff, failure.retry_after);
                self.build_at = None;
                if superseded {
                    self.cadence.hurry(now);
                }
                let record = self.record(Some(failure.message), Some(now));
                self.report(Some(record), wake.map(|(_, mark)| mark));
            }
            Outcome::Interrupted => self.wake = self.wake.take().or(wake),
        }
        if superseded && long_running {
            self.cadence.hurry(now);
        }
    }

    /// A build ahead of the tick fails visibly, and delays the tick by no more than its backoff.
    fn finish_build(&mut self, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Succeeded if self.only_builds_failed => {
                self.end_streak();
                self.cadence.hold_off(now, None);
                self.report(Some(self.record(None, None)), None);
            }
            Outcome::Failed(failure) => {
                self.only_builds_failed |= self.hold.failures.load(Relaxed) == 0;
                let wait = self.count(&failure).max(failure.retry_after.unwrap_or_default());
                self.cadence.hold_off(now, failure.retry_after);
                if self.rebuild.is_none() {
                    self.cadence.put_off(now + wait);
                }
                self.build_at.get_or_insert(now + wait);
                self.report(Some(self.record(Some(failure.message), None)), None);
            }
            _ => {}
        }
    }

    /// Adds to the streak, and returns the wait that it has earned.
    fn count(&self, failure: &Failure) -> Duration {
        let failures = self.hold.failures.load(Relaxed).saturating_add(1);
        self.hold.failures.store(failures, Relaxed);
        self.kind.metrics.tick_failures.increment(1);
        let error = &*failure.message;
        let (kind, key) = (&*self.hold.kind, &*self.hold.key);
        // A row that keeps failing should not bury the rest of the log.
        if failures.is_power_of_two() {
            log_row!(warn, self.replica, Topic::PassFailed, kind, key, failures, error);
        } else {
            tracing::debug!(kind, key, failures, error, "{}", Topic::PassFailed.message());
        }
        self.replica.emit(|| Event::Failed {
            kind: kind.into(),
            key: key.into(),
            failures,
            error: error.into(),
        });
        backoff(&self.replica, &self.kind, failures)
    }

    /// Returns whether there was a streak.
    fn end_streak(&mut self) -> bool {
        self.only_builds_failed = false;
        let failures = self.hold.failures.swap(0, Relaxed);
        if failures > 0 {
            let (kind, key) = (&*self.hold.kind, &*self.hold.key);
            log_row!(info, self.replica, Topic::Recovered, kind, key, failures);
        }
        failures > 0
    }

    fn record(&self, error: Option<Arc<str>>, last_run: Option<Instant>) -> Record {
        let failures = self.hold.failures.load(Relaxed);
        Record {
            failures,
            error,
            last_run,
            retry_at: self.cadence.retry_at().filter(|_| failures > 0),
        }
    }

    fn report(&self, record: Option<Record>, woken: Option<Mark>) {
        if record.is_some() || woken.is_some() {
            self.pool.do_send(InstanceReport { token: self.hold.token, record, woken });
        }
    }

    pub(super) fn long_after(&self) -> Duration {
        let options = &self.kind.options;
        match options.overlong_after {
            _ if options.long_running => MINUTE,
            Some(after) => after,
            None => (self.cadence.rate() * 10).clamp(MINUTE, MINUTE * 60),
        }
    }

    pub(super) fn ran_long(&mut self, now: Instant) {
        let State::Ticking(ticking) = &mut self.state else { return };
        if self.kind.options.long_running {
            if !self.pass.is_building() {
                if self.end_streak() {
                    self.report(Some(self.record(None, None)), None);
                }
                return;
            }
            // Time in the constructor is no healthy run, so look again later.
            ticking.long_at = Some(now + MINUTE);
        }
        if !std::mem::replace(&mut ticking.reported, true) {
            let elapsed = now - ticking.began;
            self.warn_of_overlong(elapsed);
        }
    }

    pub(super) fn warn_of_overlong(&self, elapsed: Duration) {
        let (kind, key) = (&*self.hold.kind, &*self.hold.key);
        log_row!(warn, self.replica, Topic::Overlong, kind, key, ?elapsed);
        self.replica.emit(|| Event::Overlong { kind: kind.into(), key: key.into(), elapsed });
    }

    pub(super) fn warn_of_cut_off(&self) {
        let (kind, key) = (&*self.hold.kind, &*self.hold.key);
        // A lost lease has a warning of its own, and may cut off thousands at once.
        if self.stop != Some(StopReason::LeaseLost) {
            let is_hook = matches!(self.state, State::Retiring(_));
            let topic = if is_hook { Topic::HookDropped } else { Topic::PassDropped };
            log_row!(warn, self.replica, topic, kind, key);
        }
    }
}
