//! What one replica has and wants of one budget: who is served, and when the database is asked.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::loan::{Loan, seconds};
use crate::Error;
use crate::model::{LeaseId, earliest};
use crate::store::{Demand, Lent};

/// Permits are given on an answer for this long. It bounds how late a pause can be noticed.
const TRUSTED: Duration = Duration::from_millis(75);

/// An idle place is kept for this long after the last answer, unless another replica waits.
const PLACE_KEPT: Duration = Duration::from_millis(150);

/// The bounds on the time between two calls of a replica that is in line for a place.
const SHORTEST_POLL: Duration = Duration::from_millis(25);
const LONGEST_POLL: Duration = Duration::from_secs(1);

/// Callers that wait for a far turn or the end of a pause ask this often whether the limit has changed.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

/// A caller that has not run for this long after it was served must queue again.
const LONGEST_DELIVERY: Duration = Duration::from_secs(1);

/// Until when the caller may take its permit, or `None` if it is refused.
pub(super) type Answer = Result<Option<Instant>, Error>;

/// How things stand with the replica.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    pub(super) now: Instant,
    /// The lease, while it can be trusted.
    pub(super) lease: Option<LeaseId>,
    pub(super) round_trip: Duration,
    pub(super) is_notified: bool,
}

#[derive(Default)]
pub(super) struct Budget {
    /// The callers that wait, and those that do not, by their numbers.
    waiters: BTreeMap<u64, oneshot::Sender<Answer>>,
    triers: BTreeMap<u64, oneshot::Sender<Answer>>,
    in_use: u32,
    /// The most that were in use since the last call.
    peak: u32,
    /// What the database counts for this replica, at the least.
    places: u32,
    loan: Option<Loan>,
    next_loan_size: u32,
    /// How many loans in a row were over before their callers could use them.
    missed_loans: u32,
    /// Whether a caller has run too late for the permit that it was given, since the last call.
    was_late: bool,
    /// When a caller was last served, or the first one came.
    served_at: Option<Instant>,
    heard: Option<Heard>,
    /// The last answer may be out of date.
    has_news: bool,
    /// The database has something to give, or may count other places than `places`.
    must_call: bool,
    own_pause: Option<Instant>,
    /// It is present until the database has confirmed `own_pause`.
    pausers: Option<Vec<oneshot::Sender<Result<(), Error>>>>,
}

struct Heard {
    at: Instant,
    lease: Option<LeaseId>,
    paused_until: Instant,
    /// There was news before the call that is under way.
    is_outdated: bool,
    lent: Lent,
}

/// What must be known of a call when its answer comes.
pub(super) struct Sent {
    at: Instant,
    lease: Option<LeaseId>,
    last_trier: Option<u64>,
    pausers: Option<Vec<oneshot::Sender<Result<(), Error>>>>,
}

fn count(callers: usize) -> u32 {
    callers.try_into().unwrap_or(u32::MAX)
}

fn answer_all<T: Clone>(callers: impl IntoIterator<Item = oneshot::Sender<T>>, answer: &T) {
    for caller in callers {
        let _ = caller.send(answer.clone());
    }
}

impl Budget {
    pub(super) fn enter(&mut self, number: u64, may_wait: bool) -> oneshot::Receiver<Answer> {
        let (caller, answer) = oneshot::channel();
        if self.waiters.is_empty() {
            self.served_at = Some(Instant::now());
        }
        if may_wait { &mut self.waiters } else { &mut self.triers }.insert(number, caller);
        answer
    }

    pub(super) fn leave(&mut self, number: u64) {
        self.waiters.remove(&number).or_else(|| self.triers.remove(&number));
    }

    /// Whether a caller that was served may take its permit. If not, the permit is taken back.
    pub(super) fn receive(&mut self, deadline: Instant) -> bool {
        let now = Instant::now();
        let is_in_time = now < deadline && self.paused_until(now).is_none();
        self.was_late = deadline <= now;
        if is_in_time {
            self.missed_loans = 0
        } else {
            self.take_back()
        }
        is_in_time
    }

    pub(super) fn take_back(&mut self) {
        self.in_use = self.in_use.saturating_sub(1);
    }

    pub(super) fn pause(&mut self, until: Instant) -> oneshot::Receiver<Result<(), Error>> {
        let (caller, stored) = oneshot::channel();
        self.own_pause = self.own_pause.max(Some(until));
        self.pausers.get_or_insert_default().push(caller);
        stored
    }

    /// The last answer no longer holds. Permits that are out may have to be counted anew.
    pub(super) fn distrust(&mut self, recount: bool) {
        self.has_news = true;
        self.must_call |= recount && self.in_use > 0;
    }

    pub(super) fn note_free_place(&mut self) {
        self.must_call |= !self.waiters.is_empty();
    }

    pub(super) fn address(&self) -> Option<i64> {
        Some(self.heard.as_ref()?.lent.address)
    }

    fn waiting(&self) -> u32 {
        count(self.waiters.len() + self.triers.len())
    }

    fn trusted(&self, at: Instant) -> Option<&Heard> {
        self.heard
            .as_ref()
            .filter(|heard| !self.has_news && !heard.is_outdated && at < heard.at + TRUSTED)
    }

    fn paused_until(&self, now: Instant) -> Option<Instant> {
        let heard = self.heard.as_ref().map(|heard| heard.paused_until);
        heard.max(self.own_pause).filter(|&until| now < until)
    }

    fn turns_left(&self) -> u32 {
        self.loan.as_ref().map_or(0, Loan::left)
    }

    fn next_turn(&self) -> Option<Instant> {
        self.loan.as_ref()?.next_beginning()
    }

    fn idle_places(&self, lease: Option<LeaseId>) -> u32 {
        let is_ours =
            self.heard.as_ref().is_some_and(|heard| lease.is_some() && heard.lease == lease);
        if is_ours { self.places.saturating_sub(self.in_use) } else { 0 }
    }

    /// An idle place is kept for each turn that a caller waits for, or that turn would be lost.
    fn places_to_keep(&self, lease: Option<LeaseId>) -> u32 {
        self.idle_places(lease).min(self.waiting()).min(self.turns_left())
    }

    /// Gives permits to the callers in order, for as long as there are any to give.
    pub(super) fn serve(&mut self, Conditions { now, lease, .. }: Conditions) {
        let paused_until = self.paused_until(now);
        if let Some(loan) = &mut self.loan {
            loan.drop_void_turns(now, paused_until);
        }
        let Some(Heard { lent, .. }) = self.trusted(now) else { return };
        let (needs_turn, needs_place) = (lent.rate_version.is_some(), lent.at_once.is_some());
        // While others wait, a place that has become idle is dealt anew. With a rate, each loan does that.
        let must_deal = lent.others_wait && lent.places == 0 && !needs_turn;
        while self.waiting() > 0
            && paused_until.is_none()
            && (!needs_place || !must_deal && self.idle_places(lease) > 0)
        {
            let mut deadline = now + LONGEST_DELIVERY;
            if needs_turn {
                let Some(end) = self.loan.as_mut().and_then(|loan| loan.take(now)) else { break };
                deadline = deadline.min(end);
            }
            let caller = self.waiters.pop_first().or_else(|| self.triers.pop_first());
            self.in_use += u32::from(
                caller.is_some_and(|(_, caller)| caller.send(Ok(Some(deadline))).is_ok()),
            );
            (self.peak, self.served_at) = (self.peak.max(self.in_use), Some(now));
        }
        if paused_until.is_some() || !self.waiters.is_empty() {
            self.answer_triers(u64::MAX, &Ok(None));
        }
    }

    /// Answers those up to this number that do not wait.
    pub(super) fn answer_triers(&mut self, last: u64, answer: &Answer) {
        while let Some(caller) = self.triers.first_entry().filter(|caller| *caller.key() <= last) {
            let _ = caller.remove().send(answer.clone());
        }
    }

    /// When the database must next be asked.
    pub(super) fn next_call(&self, conditions: Conditions) -> Option<Instant> {
        let Conditions { now, lease, .. } = conditions;
        if self.must_call || self.pausers.is_some() || !self.triers.is_empty() {
            return Some(now);
        }
        let has_waiters = !self.waiters.is_empty();
        let Some(heard) = &self.heard else { return has_waiters.then_some(now) };
        let has_surplus =
            heard.lent.at_once.is_some() && self.places != self.in_use + self.places_to_keep(lease);
        let give_back_at = has_surplus.then(|| heard.at + PLACE_KEPT);
        if has_waiters {
            let wanted_at =
                if self.has_news { now } else { self.call_for_waiters(heard, conditions) };
            earliest([Some(wanted_at), Some(heard.at + LOOK_AGAIN), give_back_at])
        } else if heard.lent.is_in_line || has_surplus && heard.lent.others_wait {
            Some(now)
        } else {
            give_back_at
        }
    }

    fn call_for_waiters(&self, heard: &Heard, conditions: Conditions) -> Instant {
        let Conditions { now, lease, round_trip, is_notified } = conditions;
        if let Some(until) = self.paused_until(now) {
            return until;
        }
        if let Some(at_once) = heard.lent.at_once.filter(|_| self.idle_places(lease) == 0) {
            let waited = heard.at.saturating_duration_since(self.served_at.unwrap_or(now));
            return match heard.lent.is_in_line {
                _ if lease.is_none() || self.in_use >= at_once => heard.at + LONGEST_POLL,
                true if is_notified => heard.at + LONGEST_POLL,
                true => heard.at + (waited / 4).clamp(SHORTEST_POLL, LONGEST_POLL),
                false => now,
            };
        }
        match self.next_turn() {
            Some(turn) if self.trusted(turn.max(now)).is_some() => heard.at + LOOK_AGAIN,
            Some(turn) => turn.checked_sub(round_trip + Duration::from_millis(10)).unwrap_or(now),
            None => now,
        }
    }

    /// When a caller could be served with no call, if that is still to come.
    pub(super) fn next_serving(&self, now: Instant) -> Option<Instant> {
        self.next_turn().filter(|&turn| now < turn && !self.waiters.is_empty())
    }

    /// From when nothing is lost by forgetting it, if it needs no call. A turn whose caller has gone
    /// is kept for the next.
    pub(super) fn idle_from(&self, now: Instant) -> Option<Instant> {
        let turn = self.loan.as_ref().filter(|loan| loan.left() > 0).map(Loan::last_end);
        let answer = self.heard.as_ref().map(|heard| heard.at + LONGEST_POLL);
        (self.in_use == 0 && self.waiting() == 0).then(|| turn.max(answer).unwrap_or(now))
    }

    /// Gives the idle places back. They are gone from now on, whatever becomes of the call.
    pub(super) fn begin_call(&mut self, conditions: Conditions) -> (Demand, Sent) {
        let Conditions { now, lease, round_trip, .. } = conditions;
        self.serve(conditions);
        let (waiting, idle_places) = (self.waiting(), self.places_to_keep(lease));
        let spent = self.loan.take_if(|loan| loan.left() == 0);
        if waiting == 0 {
            self.next_loan_size = 0;
        } else if let Some(spent) = &spent {
            self.next_loan_size = spent.size_of_next(now);
        }
        let was_missed =
            spent.is_some_and(|loan| loan.was_missed(self.served_at.unwrap_or(now), now));
        self.missed_loans += u32::from(std::mem::take(&mut self.was_late) || was_missed);
        // Turns that keep ending before the callers get to run must be longer.
        let allowance = Duration::from_millis(match self.missed_loans {
            0 => 2,
            missed => 5 << missed.min(10),
        });
        let pause = self.own_pause.filter(|_| self.pausers.is_some());
        let demand = Demand {
            waiting,
            may_wait: !self.waiters.is_empty(),
            in_use: self.in_use,
            idle_places,
            turns_left: self.turns_left(),
            next_turn_in: self.next_turn().map_or(0.0, |turn| (turn - now).as_secs_f64()),
            usual_turns: self.next_loan_size,
            spare_places: self.peak.saturating_sub(self.in_use + waiting),
            margin: (round_trip * 3 / 2 + allowance).as_secs_f64(),
            pause: pause.map_or(0.0, |until| until.saturating_duration_since(now).as_secs_f64()),
        };
        (self.places, self.peak) = (self.in_use + idle_places, self.in_use);
        if let Some(heard) = self.heard.as_mut().filter(|_| self.has_news) {
            heard.is_outdated = true;
        }
        (self.has_news, self.must_call) = (false, false);
        let last_trier = self.triers.last_key_value().map(|(&number, _)| number);
        (demand, Sent { at: now, lease, last_trier, pausers: self.pausers.take() })
    }

    pub(super) fn take_answer(&mut self, sent: Sent, lent: Lent, conditions: Conditions) {
        let now = conditions.now;
        self.places += lent.places;
        self.loan.take_if(|loan| loan.rate_version() != lent.rate_version);
        if lent.turns > 0 {
            self.loan = Some(Loan::new(lent.clone(), sent.at, now));
        }
        let paused_until = now + seconds(lent.paused_for);
        self.heard =
            Some(Heard { at: now, lease: sent.lease, paused_until, is_outdated: false, lent });
        answer_all(sent.pausers.unwrap_or_default(), &Ok(()));
        self.serve(conditions);
        // An answer that came too late for its turns is no refusal.
        let was_slow = self.missed_loans < 3
            && self.loan.as_ref().is_some_and(|loan| loan.was_missed(sent.at, now));
        if let Some(last) = sent.last_trier.filter(|_| !self.has_news && !was_slow) {
            self.answer_triers(last, &Ok(None));
        }
    }

    /// The call is made again. Only those that wait for a permit go on waiting.
    pub(super) fn take_outage(&mut self, sent: Sent, error: &Error) {
        self.must_call |= self.heard.as_ref().is_none_or(|heard| heard.lent.at_once.is_some());
        self.has_news = true;
        if let Some(pausers) = sent.pausers {
            answer_all(pausers, &Err(error.clone()));
            self.pausers.get_or_insert_default();
        }
    }

    /// Fails every caller. The limit is gone, or the database will not lend from it.
    pub(super) fn take_refusal(&mut self, sent: Sent, error: &Error) {
        answer_all(sent.pausers.unwrap_or_default(), &Err(error.clone()));
        self.answer_triers(u64::MAX, &Err(error.clone()));
        answer_all(std::mem::take(&mut self.waiters).into_values(), &Err(error.clone()));
        // Places that the database counts must still be given back, when their permits are dropped.
        let counts_places = self.places > 0 && !matches!(error, Error::UnknownLimit(_));
        self.heard.take_if(|_| !counts_places);
        self.heard.iter_mut().for_each(|heard| heard.lent.is_in_line = false);
        (self.loan, self.has_news) = (None, true);
    }
}
