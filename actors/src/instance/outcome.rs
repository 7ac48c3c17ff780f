//! What a job's outcome changes: the failure streak, the time of the next tick, and what is stored.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::cadence::SLOW;
use super::job::{Finished, Outcome, Task};
use super::{BuildPurpose, Building, InstanceActor, Notice, State, Ticking, Wake};
use crate::Event;
use crate::error::failure::Failure;
use crate::model::{StopReason, earliest};
use crate::observe::row_log::{Topic, log_row};
use crate::replica::{Registered, Replica};
use crate::store::{Record, RunOutcome};
use crate::worker::ScheduleNotes;
use crate::worker::mail::{PassEnd, blame};

const MINUTE: Duration = Duration::from_secs(60);

/// The wait after this many failures in a row.
pub(super) fn backoff(replica: &Replica, kind: &Registered, failures: u32) -> Duration {
    match failures {
        0 => Duration::ZERO,
        _ => {
            replica.backoff(&kind.options.tick_retry.unwrap_or(replica.config.tick_retry), failures)
        }
    }
}

impl InstanceActor {
    /// Takes in the result of the running job. If that was a build for a tick, starts the tick.
    /// There is no result if the app's runtime has dropped the job.
    pub(super) fn finish_job(&mut self, finished: Option<Finished>, now: Instant) {
        let state = std::mem::replace(&mut self.agenda.state, State::Idle);
        let Finished { worker, outcome, ran } = finished.unwrap_or_else(|| {
            self.shared.replica.die("the runtime that runs its passes was shut down");
            self.agenda.stop = Some(StopReason::FleetDied);
            Finished::without_worker(Outcome::Interrupted)
        });
        self.worker = worker;
        self.journal.job_ended(matches!(state, State::Ticking(_)), now);
        // A job can find out before the actors do that the row must stop here.
        let told = self.context.stop_reason();
        if let Some(StopReason::LeaseLost | StopReason::ClaimLost | StopReason::Suspended) = told {
            self.agenda.stop = self.agenda.stop.or(told);
        }
        match (state, outcome) {
            (State::Building(building), outcome) => self.finish_build(building, outcome, now),
            (State::Ticking(ticking), outcome) => self.finish_pass(ticking, ran, outcome, now),
            (_, Outcome::Failed(Failure { message, .. })) => {
                let (kind, key, error) =
                    (&*self.context.claim().kind, &*self.context.claim().key, &*message);
                log_row!(warn, self.shared.replica, Topic::HookFailed, kind, key, error);
            }
            _ => {}
        }
        self.report(None, None);
        // This comes last, because the calls above take `rebuild` to mean a new config.
        if told == Some(StopReason::TimedOut) {
            self.agenda.rebuild = self.agenda.rebuild.or(told);
        }
        // An aborted job has used up the deadline, so the stop hook gets only its grace period.
        if self.context.is_aborted() {
            self.agenda.deadline = Some(now);
        }
    }

    fn finish_build(
        &mut self,
        Building { began, purpose, permit, .. }: Building,
        outcome: Outcome,
        now: Instant,
    ) {
        if matches!(outcome, Outcome::Succeeded) && self.only_builds_failed {
            self.end_streak();
            self.cadence.set_retry_after(now, None);
            // The pool takes a record without failures as a success, and only a pass can make a
            // trial succeed. So on trial, the end of the streak is stored with the next pass.
            if !self.on_trial {
                self.report(Some(self.record(None, None)), None);
            }
        }
        match (purpose, outcome) {
            (BuildPurpose::AheadOfTick, Outcome::Failed(failure)) => {
                self.build_ahead_failed(failure, began, now);
            }
            (BuildPurpose::AheadOfTick, _) => {}
            (BuildPurpose::ForTick(wake), Outcome::Failed(failure)) => {
                self.context.claim().ticks.fetch_add(1, Relaxed);
                self.context.claim().busy.store(false, Relaxed);
                self.pass_failed(failure, wake, began..now, now);
            }
            (BuildPurpose::ForTick(wake), Outcome::Succeeded | Outcome::Interrupted) => {
                // The constructor's time does not count towards the tick's lateness.
                let due = self.next_tick_with(wake.as_ref()).min(began) + (now - began);
                self.restore_wake(wake);
                let may_tick = self.reason_to_drop_worker().is_none();
                match self.worker.take_if(|_| may_tick) {
                    Some(worker) => self.start_tick(Task::Tick { worker, due, permit }, now),
                    None => self.context.claim().busy.store(false, Relaxed),
                }
            }
        }
    }

    /// The failure is stored, and the build is tried again after its backoff. The next tick keeps
    /// its time, unless that is within the backoff.
    fn build_ahead_failed(&mut self, failure: Failure, began: Instant, now: Instant) {
        self.only_builds_failed |= self.context.claim().failures.load(Relaxed) == 0;
        let backoff = self.count_failure(&failure, began..now);
        let wait = backoff.max(failure.retry_after.unwrap_or_default());
        self.cadence.set_retry_after(now, failure.retry_after);
        if self.agenda.rebuild.is_none() {
            self.cadence.postpone_to(now + wait);
        }
        self.agenda.build_at.get_or_insert(now + wait);
        self.report(Some(self.record(Some(failure.message), None)), None);
    }

    fn finish_pass(
        &mut self,
        Ticking { began, wake, .. }: Ticking,
        ran: Option<Range<Instant>>,
        outcome: Outcome,
        now: Instant,
    ) {
        let ran = ran.unwrap_or(began..now);
        let took = (ran.end - ran.start).saturating_sub(self.context.waited());
        self.context.claim().busy.store(false, Relaxed);
        let ScheduleNotes { firings, due_at, .. } = self.context.take_schedule_notes();
        for (began, took, fired) in firings {
            self.journal.fired(began, took, fired);
        }
        if self.context.take_dropped_writes() && matches!(outcome, Outcome::Succeeded) {
            let (kind, key) = (&*self.context.claim().kind, &*self.context.claim().key);
            log_row!(warn, self.shared.replica, Topic::TransactionDropped, kind, key);
        }
        if matches!(outcome, Outcome::Succeeded) {
            // A config that changed during the pass has asked for a tick already.
            self.agenda.due_tick_at = earliest([self.agenda.due_tick_at, due_at]);
            if self.is_slow() && !self.kind.factory.builds_schedules() {
                self.journal.succeeded(ran.start, took);
            }
        }
        match outcome {
            Outcome::Succeeded => self.pass_succeeded(began, wake, now),
            Outcome::Failed(failure) => {
                self.pass_failed(failure, wake, ran.end - took..ran.end, now)
            }
            Outcome::Interrupted => {
                self.restore_wake(wake);
                self.put_mail_back(PassEnd::Interrupted, now);
            }
        }
        // A long-running pass that was stopped for a new config starts again at once.
        if self.kind.options.long_running && self.agenda.rebuild.is_some() {
            self.cadence.make_due(now);
        }
    }

    fn pass_succeeded(&mut self, began: Instant, wake: Option<Wake>, now: Instant) {
        self.cadence.succeeded(now);
        self.put_mail_back(PassEnd::Succeeded, now);
        let long_running = self.kind.options.long_running;
        // A long-running pass that is told to stop within its first minute has not passed a trial.
        if self.on_trial && long_running && self.context.stop_reason().is_some() {
            return self.report(None, wake);
        }
        let must_store = self.count_success() || self.is_slow();
        self.report(must_store.then(|| self.record(None, Some(began))), wake);
    }

    /// Whether each of its passes is stored.
    fn is_slow(&self) -> bool {
        self.cadence.rate() >= SLOW && !self.kind.options.long_running
    }

    fn pass_failed(
        &mut self,
        mut failure: Failure,
        wake: Option<Wake>,
        ran: Range<Instant>,
        now: Instant,
    ) {
        self.only_builds_failed = false;
        let blamed = blame(&self.context, &failure.message, failure.fault);
        if let Some(blamed) = &blamed {
            failure.message = blamed.message.as_str().into();
        }
        let backoff = self.count_failure(&failure, ran);
        self.cadence.failed(now, backoff, failure.retry_after);
        self.tick_schedule_at(now + backoff);
        self.put_mail_back(PassEnd::Failed, now);
        // What it failed on is tried again after the backoff, however long the `poll_rate` is.
        self.agenda.mail_tick_at =
            earliest([self.agenda.mail_tick_at, blamed.map(|_| now + backoff)]);
        self.agenda.build_at = None;
        // The config changed meanwhile. The new one has not failed, so it skips the backoff.
        if self.agenda.rebuild.is_some() {
            self.cadence.make_due(now);
        }
        self.report(Some(self.record(Some(failure.message), Some(now))), wake);
    }

    fn put_mail_back(&mut self, end: PassEnd, now: Instant) {
        self.agenda.mail_tick_at =
            self.context.claim().mailbox.end_pass(end).map(|wait| now + wait);
    }

    /// Leaves a wake request that was not answered for the next tick. A later one includes it.
    fn restore_wake(&mut self, wake: Option<Wake>) {
        self.agenda.wake = self.agenda.wake.take().or(wake);
    }

    /// Adds to the streak, logs the failure, and returns the backoff.
    fn count_failure(&mut self, failure: &Failure, ran: Range<Instant>) -> Duration {
        let trace_id = self.context.claim().mailbox.unanswered_trace().or(failure.trace_id);
        self.journal.failed(failure.message.clone(), trace_id, ran.start, ran.end);
        self.context.claim().timings.add_failure();
        let replica = &self.shared.replica;
        let failures = self.context.claim().failures.load(Relaxed).saturating_add(1);
        self.context.claim().failures.store(failures, Relaxed);
        self.kind.metrics.tick_failures.increment(1);
        let (error, trace_id) = (&*failure.message, trace_id.map(tracing::field::display));
        let (kind, key) = (&*self.context.claim().kind, &*self.context.claim().key);
        // Only failures 1, 2, 4 and so on are warnings, or one row could flood the log.
        if failures.is_power_of_two() {
            log_row!(warn, replica, Topic::PassFailed, kind, key, failures, error, trace_id);
        } else {
            tracing::debug!(
                kind,
                key,
                failures,
                error,
                trace_id,
                "{}",
                Topic::PassFailed.message()
            );
        }
        replica.emit(|| Event::Failed {
            kind: kind.into(),
            key: key.into(),
            failures,
            error: error.into(),
        });
        backoff(replica, &self.kind, failures)
    }

    /// Ends the streak and the trial. Returns whether there was either, which must then be stored.
    fn count_success(&mut self) -> bool {
        self.kind.successes.fetch_add(1, Relaxed);
        let was_on_trial = std::mem::take(&mut self.on_trial);
        self.end_streak() || was_on_trial
    }

    /// Returns whether there was a streak.
    fn end_streak(&mut self) -> bool {
        self.only_builds_failed = false;
        let failures = self.context.claim().failures.swap(0, Relaxed);
        if failures > 0 {
            self.journal.recovered(Instant::now());
            let (kind, key) = (&*self.context.claim().kind, &*self.context.claim().key);
            log_row!(info, self.shared.replica, Topic::Recovered, kind, key, failures);
        }
        failures > 0
    }

    fn record(&self, error: Option<Arc<str>>, last_run: Option<Instant>) -> Record {
        let failures = self.context.claim().failures.load(Relaxed);
        // While only the constructor fails, the next try is the next build.
        let next_build = self.agenda.build_at.filter(|_| self.only_builds_failed);
        Record {
            failures,
            only_builds_failed: self.only_builds_failed,
            error,
            last_run,
            retry_at: self.cadence.retry_at().filter(|_| failures > 0),
            next_tick: earliest([Some(self.cadence.next(self.agenda.due_tick_at)), next_build])
                .filter(|_| failures > 0 || !self.kind.options.long_running),
        }
    }

    /// Stores the time of the next tick after a new `poll_rate`, if the views show it for this row.
    pub(super) fn report_new_rate(&mut self) {
        // The pool would take a record without failures as the success of a trial.
        if self.context.claim().failures.load(Relaxed) > 0 || self.is_slow() && !self.on_trial {
            self.report(Some(self.record(None, None)), None);
        }
    }

    /// Sends the pool these, and the journal's new entries, unless there is nothing to send.
    fn report(&mut self, record: Option<Record>, answered: Option<Wake>) {
        let runs = self.journal.take_unreported();
        if record.is_some() || answered.is_some() || !runs.is_empty() {
            let (row, token, woken) =
                (self.row, self.context.claim().token, answered.map(|wake| wake.mark));
            self.notify(Notice::Report { row, token, record, woken, runs });
        }
    }

    /// How long a build or a pass runs before it is reported as overlong. A long-running pass
    /// counts as a success after this time instead.
    pub(super) fn long_after(&self) -> Duration {
        let options = &self.kind.options;
        match options.overlong_after {
            _ if options.long_running => MINUTE,
            Some(after) => after,
            None => (self.cadence.rate() * 10).clamp(MINUTE, MINUTE * 60),
        }
    }

    pub(super) fn pass_ran_long(&mut self, began: Instant, now: Instant) {
        if self.kind.options.long_running {
            self.count_running_pass_as_success();
        } else {
            self.report_overlong(RunOutcome::StuckInPass, began, now);
        }
    }

    /// Ends the streak and the trial. The last run and a wake request wait for the end of the pass.
    pub(super) fn count_running_pass_as_success(&mut self) {
        if self.count_success() {
            self.report(Some(self.record(None, None)), None);
        }
    }

    pub(super) fn report_overlong(&mut self, outcome: RunOutcome, began: Instant, now: Instant) {
        self.journal.job_is_stuck(outcome, began);
        self.report(None, None);
        let elapsed = now - began;
        let (replica, kind, key) =
            (&self.shared.replica, &*self.context.claim().kind, &*self.context.claim().key);
        log_row!(warn, replica, Topic::Overlong, kind, key, ?elapsed);
        replica.emit(|| Event::Overlong { kind: kind.into(), key: key.into(), elapsed });
    }

    pub(super) fn warn_of_dropped_job(&self) {
        let (kind, key) = (&*self.context.claim().kind, &*self.context.claim().key);
        // A lost lease has a warning of its own, and may drop thousands of jobs at once.
        if self.agenda.stop != Some(StopReason::LeaseLost) {
            let is_hook = matches!(self.agenda.state, State::InStopHook);
            let topic = if is_hook { Topic::HookDropped } else { Topic::PassDropped };
            log_row!(warn, self.shared.replica, topic, kind, key);
        }
    }
}
