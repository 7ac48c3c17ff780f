//! The budgets that a replica is using, with the times at which each needs attention.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::budget::{Budget, Conditions, Sent};
use crate::model::earliest;
use crate::store::{BudgetName, Demand, Lent, LimitNews};
use crate::{Error, Lease};

/// Notifications are relied on for this long after one has come. Behind a pooler none does.
const NOTIFIED_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Budgets {
    entries: BTreeMap<BudgetName, Entry>,
    addresses: BTreeMap<i64, BudgetName>,
    alarms: BTreeSet<(Instant, BudgetName)>,
    to_call: VecDeque<BudgetName>,
    pub(super) on_earlier_alarm: Arc<Notify>,
    pub(super) on_call_wanted: Arc<Notify>,
    takes_lease: bool,
    lease: Option<Arc<Lease>>,
    /// Of the last calls that were answered.
    round_trips: [Duration; 3],
    notified_at: Option<Instant>,
    /// Why the last call failed, until the next is made.
    outage: Option<Error>,
    last_number: u64,
    is_closed: bool,
    pub(super) scripts: BTreeMap<Arc<str>, Script>,
}

#[derive(Default)]
struct Entry {
    budget: Budget,
    /// It may ring with nothing to do, as it is only ever moved forward.
    alarm: Option<Instant>,
    /// It is in `to_call`, or its call is under way.
    is_calling: bool,
    address: Option<i64>,
}

/// What a test has put in a limit's place.
#[derive(Default)]
pub(super) struct Script {
    pub(super) gives: bool,
    pub(super) pauses: Vec<Duration>,
}

impl Budgets {
    pub(super) fn new(takes_lease: bool) -> Self {
        Self { takes_lease, ..Self::default() }
    }

    pub(super) fn check_open(&self) -> Result<(), Error> {
        if self.is_closed { Err(Error::Stopped) } else { Ok(()) }
    }

    /// Every caller gets [`Error::Stopped`].
    pub(super) fn close(&mut self) {
        *self = Self { is_closed: true, ..Self::default() };
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn lease(&self) -> Option<&Lease> {
        self.lease.as_deref()
    }

    fn conditions(&self) -> Conditions {
        let (now, mut round_trips) = (Instant::now(), self.round_trips);
        round_trips.sort();
        Conditions {
            now,
            lease: self
                .lease()
                .filter(|lease| lease.is_live() && !lease.pause.is_on())
                .map(|lease| lease.id),
            round_trip: round_trips[1],
            is_notified: self.notified_at.is_some_and(|at| now < at + NOTIFIED_FOR),
        }
    }

    /// Changes a budget, and then does what has become possible or needed.
    pub(super) fn change<T>(
        &mut self,
        name: &BudgetName,
        change: impl FnOnce(&mut Budget) -> T,
    ) -> T {
        let conditions @ Conditions { now, .. } = self.conditions();
        let entry = self.entries.entry(name.clone()).or_default();
        let outcome = change(&mut entry.budget);
        entry.budget.serve(conditions);
        if let Some(error) = &self.outage {
            entry.budget.answer_triers(u64::MAX, &Err(error.clone()));
        }
        if let Some(address) = entry.budget.address().filter(|_| entry.address.is_none()) {
            entry.address = Some(address);
            self.addresses.insert(address, name.clone());
        }
        let mut call_at = entry.budget.next_call(conditions).filter(|_| !entry.is_calling);
        if call_at.take_if(|at| *at <= now).is_some() {
            entry.is_calling = true;
            self.to_call.push_back(name.clone());
            self.on_call_wanted.notify_one();
        }
        let idle_from =
            entry.budget.idle_from(now).filter(|_| !entry.is_calling && call_at.is_none());
        if idle_from.is_some_and(|at| at <= now) {
            self.forget(name);
        } else if let Some(at) = earliest([call_at, entry.budget.next_serving(now), idle_from])
            && entry.alarm.is_none_or(|alarm| at < alarm)
        {
            entry.alarm.replace(at).map(|later| self.alarms.remove(&(later, name.clone())));
            if self.next_alarm().is_none_or(|first| at < first) {
                self.on_earlier_alarm.notify_one();
            }
            self.alarms.insert((at, name.clone()));
        }
        outcome
    }

    fn forget(&mut self, name: &BudgetName) {
        let Some(Entry { alarm, address, .. }) = self.entries.remove(name) else { return };
        alarm.map(|at| self.alarms.remove(&(at, name.clone())));
        address.map(|address| self.addresses.remove(&address));
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|(at, _)| *at)
    }

    pub(super) fn ring(&mut self) {
        let now = Instant::now();
        while self.next_alarm().is_some_and(|at| at <= now)
            && let Some((_, name)) = self.alarms.pop_first()
        {
            self.entries.entry(name.clone()).and_modify(|entry| entry.alarm = None);
            self.change(&name, |_| ());
        }
    }

    pub(super) fn set_lease(&mut self, lease: Arc<Lease>) {
        self.lease = Some(lease);
        self.take_news(LimitNews::Changed);
    }

    pub(super) fn take_news(&mut self, news: LimitNews) {
        let named = |address| self.addresses.get(&address).cloned();
        match news {
            LimitNews::Changed => {
                for name in Vec::from_iter(self.entries.keys().cloned()) {
                    self.change(&name, |budget| budget.distrust(true));
                }
            }
            LimitNews::Paused(address) => {
                named(address).inspect(|name| self.change(name, |budget| budget.distrust(false)));
            }
            LimitNews::Place(address, lease) => {
                let name =
                    named(address).filter(|_| self.lease().is_some_and(|own| own.id == lease));
                self.notified_at = Some(Instant::now());
                name.inspect(|name| self.change(name, Budget::note_free_place));
            }
        }
    }

    /// Takes up to `most` budgets that need a call, in order of their names.
    pub(super) fn begin_call(&mut self, most: usize) -> Vec<((BudgetName, Demand), Sent)> {
        self.outage = None;
        let conditions = self.conditions();
        let names = BTreeSet::from_iter(self.to_call.drain(..most.min(self.to_call.len())));
        let begin = |name: BudgetName| {
            let (demand, sent) = self.change(&name, |budget| budget.begin_call(conditions));
            ((name, demand), sent)
        };
        names.into_iter().map(begin).collect()
    }

    pub(super) fn wants_call(&self) -> bool {
        !self.to_call.is_empty()
    }

    pub(super) fn note_round_trip(&mut self, took: Duration) {
        self.round_trips.rotate_left(1);
        self.round_trips[2] = took;
    }

    pub(super) fn take_answer(&mut self, name: &BudgetName, sent: Sent, answer: Option<Lent>) {
        let (conditions, takes_lease) = (self.conditions(), self.takes_lease);
        self.end_call(name, |budget| match answer {
            None => budget.take_refusal(sent, &Error::UnknownLimit(name.limit.to_string())),
            Some(Lent { at_once: Some(_), .. }) if !takes_lease => {
                let why = format!(
                    "the limit {:?} has an at_once, so its permits need a lease, which a fleet with no kinds \
                     does not take; acquire them in a worker, or on a fleet that runs one",
                    name.limit
                );
                budget.take_refusal(sent, &Error::Invalid(why));
            }
            Some(lent) => budget.take_answer(sent, lent, conditions),
        });
    }

    /// With `is_final`, the budget's callers get the error. Otherwise the call is made again.
    pub(super) fn take_error(
        &mut self,
        name: &BudgetName,
        sent: Sent,
        error: &Error,
        is_final: bool,
    ) {
        self.end_call(name, |budget| match is_final {
            true => budget.take_refusal(sent, error),
            false => budget.take_outage(sent, error),
        });
    }

    /// Until the next call, those that do not wait get this error.
    pub(super) fn begin_outage(&mut self, error: Error) {
        self.outage = Some(error);
        for name in self.to_call.clone() {
            self.change(&name, |_| ());
        }
    }

    fn end_call(&mut self, name: &BudgetName, take: impl FnOnce(&mut Budget)) {
        self.entries.entry(name.clone()).and_modify(|entry| entry.is_calling = false);
        self.change(name, take);
    }
}
