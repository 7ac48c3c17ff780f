//! What a holder knows of its row's mailbox. It decides what to read, and when mail needs a tick.
//!
//! A read covers only the range of ids that news has named, so it does not walk over answered mail,
//! which an open snapshot keeps in the index. Mail that commits late has news of its own, which takes
//! the range back. The range's upper end keeps the order: whatever committed before some mail in it
//! was sent, has been named too. Only a transaction that has just committed can have mail both in the range
//! and before it. The store points that out, and the read is then made again from the start.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::MailClient;
use super::hold_back::{Handling, HoldBack, SUSPECT_HOLD, TIMER_HOLD};
use super::stale_timers::StaleTimers;
use super::suspects::Suspects;
use super::watch::Watch;
use crate::model::{MAILBOX_LIMIT, Token};
use crate::store::{Incoming, MailId, MailRange, Page, Read, Tries};
use crate::trace::{TraceId, TraceParent};
use crate::{Error, RetryPolicy};

/// A read asks for at least this many, and for a multiple of what the pass takes at a time.
const SMALLEST_PAGE: usize = 32;

/// The most mail whose try is recorded at a time.
const MOST_WATCHED: usize = 100;

/// An older page is read again, as its mail may have been withdrawn or dropped since.
const PAGE_LIFE: Duration = Duration::from_secs(1);

/// The wait for another tick after a pass whose read failed, or was still under way.
const REREAD_WAIT: Duration = Duration::from_secs(1);

/// This long after its deadline here, an ask has expired on the database's clock too.
const DEADLINE_MARGIN: Duration = Duration::from_secs(60);

/// One claim's view of its row's mailbox, shared by its instance, its passes and the mail tasks.
pub struct Mailbox {
    pub(super) client: MailClient,
    /// Made when mail is first announced or waited for, since most rows never get any.
    used: OnceLock<Box<Used>>,
}

#[derive(Default)]
struct Used {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
pub(super) struct State {
    /// Where the store may have mail that is not in `page`, `taken` or the read under way.
    unread: Option<MailRange>,
    /// Whether a read, or the recording of a try, is queued or under way.
    has_call_under_way: bool,
    /// Mail that was read and not yet taken.
    page: VecDeque<Incoming>,
    /// When the read of `page` was sent. The mail's age and time left count from then.
    page_read_at: Option<Instant>,
    has_taken_of_page: bool,
    /// Whether the last page grew too old before any of it was taken.
    has_wasted_page: bool,
    /// What the running pass has taken, and is not known to have answered.
    taken: BTreeMap<MailId, Unanswered>,
    pub(super) stale_timers: StaleTimers,
    pub(super) hold_back: HoldBack,
    pub(super) suspects: Suspects,
    /// Whether the running pass could not answer mail that was cancelled, replaced or dropped meanwhile.
    has_lost_mail: bool,
    /// The same, for the last pass that took mail.
    had_lost_mail: bool,
    /// Whether mail has arrived since the last pass began, and is not all taken.
    needs_tick: bool,
    /// Whether the running pass has answered any mail.
    pub(super) has_answered: bool,
    /// When mail was last read or answered.
    last_activity: Option<Instant>,
    /// Set if the last read failed. It is kept here, as the future that waited for it may be dropped.
    failure: Option<ReadFailure>,
    /// How many passes have ended. A page that was read for an earlier pass is thrown away.
    passes: u64,
}

struct Unanswered {
    sent_as: MailId,
    tries: Tries,
    /// Only an ask has one.
    deadline: Option<Instant>,
    trace_id: Option<TraceId>,
    is_timer: bool,
    /// Lives for as long as the pass could still answer.
    handle: Weak<AtomicBool>,
}

struct ReadFailure {
    error: Error,
    streak: u32,
    retry_at: Instant,
}

/// How a pass ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassEnd {
    /// It returned `Ok`.
    Succeeded,
    /// It failed.
    Failed,
    /// It was told to stop, and gave up early.
    Interrupted,
}

/// What a pass that wants mail must do next.
pub(super) enum Next {
    /// Take these, whose ages are as of now. Each comes with the flag for its answer.
    Mail(Vec<(Incoming, Arc<AtomicBool>)>),
    Empty,
    /// Queue this read, and wait for it.
    Read(Reading),
    /// Record a try at this mail, and wait for that.
    Watch(Watching),
    /// Wait for the one of those two that is queued.
    Wait,
    Failed(Error),
}

/// A read that is under way.
pub(super) struct Reading {
    pub(super) read: Read,
    passes: u64,
}

/// A try that is being recorded.
pub(super) struct Watching {
    pub(super) ids: Vec<MailId>,
    pub(super) is_alone: bool,
    passes: u64,
}

impl Mailbox {
    pub(crate) fn new(client: MailClient) -> Self {
        Self { client, used: OnceLock::new() }
    }

    /// The replica's mail tasks.
    pub fn client(&self) -> &MailClient {
        &self.client
    }

    pub(super) fn is_unused(&self) -> bool {
        self.used.get().is_none()
    }

    pub(super) fn changed(&self) -> &Notify {
        &self.used.get_or_init(Box::default).changed
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.used.get_or_init(Box::default).state.lock()
    }

    /// Takes in the news that mail has arrived in this range. Returns whether it needs a tick, which
    /// mail that the pass has taken already does not.
    pub fn announce(&self, ids: MailRange) -> bool {
        let mut state = self.state();
        if ids.first == ids.last && state.taken.contains_key(&ids.first) {
            return false;
        }
        state.needs_tick = true;
        state.add_unread(ids);
        drop(state);
        self.changed().notify_waiters();
        true
    }

    /// As [`announce`](Self::announce), for asks that were read along with their news. They need no other
    /// read, unless mail waits before them or a pass may have had them already.
    pub(crate) fn announce_asks(&self, asks: Vec<Incoming>, read_at: Instant) -> bool {
        let mut state = self.state();
        if state.may_have_untaken()
            || state.last_activity >= Some(read_at)
            || asks.iter().any(|ask| state.taken.contains_key(&ask.id))
        {
            drop(state);
            let ids = asks.iter().map(|ask| MailRange::from(ask.id)).reduce(MailRange::spanning);
            return ids.is_some_and(|ids| self.announce(ids));
        }
        state.needs_tick = true;
        state.set_page(asks, read_at);
        drop(state);
        self.changed().notify_waiters();
        true
    }

    /// When mail was last read or answered.
    pub(crate) fn last_mail_at(&self) -> Option<Instant> {
        self.used.get()?.state.lock().last_activity
    }

    /// Has the next pass, or one that waits, read the whole mailbox. It brings no tick.
    pub fn look_again(&self) {
        self.state().add_unread(MailRange::ALL);
        self.changed().notify_waiters();
    }

    /// The pass that begins now is the tick for all the mail so far.
    pub(crate) fn begin_pass(&self) {
        if !self.is_unused() {
            self.state().needs_tick = false;
        }
    }

    /// The sender's trace of the first mail that the running pass has taken and not answered.
    pub(crate) fn unanswered_trace(&self) -> Option<TraceId> {
        self.used.get()?.state.lock().taken.values().next()?.trace_id
    }

    /// The first mail that the running pass has yet to answer, if that is a timer.
    pub fn handled_timer(&self) -> Option<MailId> {
        let state = self.used.get()?.state.lock();
        first_in_hand(&state.taken).filter(|(_, mail)| mail.is_timer).map(|(&id, _)| id)
    }

    /// Wakes a pass that waits for mail which is held back, as an answer or a transaction's end may free it.
    pub fn recheck_held_back(&self) {
        if let Some(used) = self.used.get().filter(|used| used.state.lock().hold_back.is_on()) {
            used.changed.notify_waiters();
        }
    }

    /// Notes that mail could not be answered, because it had been cancelled, replaced or dropped.
    pub fn note_lost_mail(&self) {
        self.state().has_lost_mail = true;
    }

    /// Whether the running pass's error is put down to that. Twice in a row, the worker is the likelier cause.
    pub(crate) fn excuses_error(&self) -> bool {
        let state = self.used.get().map(|used| used.state.lock());
        state.is_some_and(|state| state.has_lost_mail && !state.had_lost_mail)
    }

    /// Why the running pass cannot be given its next mail, if it cannot. It then fails, whatever it returns.
    pub fn blocking_error(&self) -> Option<Error> {
        self.used.get()?.state.lock().suspects.blocking.as_ref().map(|(_, error)| error.clone())
    }

    /// Puts back what the pass left unanswered. Returns the wait for another tick, if one is needed.
    pub fn end_pass(&self, end: PassEnd) -> Option<Duration> {
        if self.is_unused() { None } else { self.state().end_pass(end) }
    }
}

impl std::fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mailbox").finish_non_exhaustive()
    }
}

fn first_in_hand(taken: &BTreeMap<MailId, Unanswered>) -> Option<(&MailId, &Unanswered)> {
    taken.iter().find(|(_, mail)| mail.handle.strong_count() > 0)
}

impl State {
    fn add_unread(&mut self, ids: MailRange) {
        self.unread = Some(self.unread.map_or(ids, |unread| unread.spanning(ids)));
    }

    fn may_have_untaken(&self) -> bool {
        self.unread.is_some() || self.has_read_ahead()
    }

    pub(super) fn has_read_ahead(&self) -> bool {
        self.has_call_under_way || !self.page.is_empty()
    }

    /// `has_waited` is whether the caller has waited for a read. It then takes what that read gave,
    /// however long ago, or a slow runtime would never get any mail. Nor are two pages in a row
    /// wasted, for a `select!` that drops each wait to do something slow.
    pub(super) fn next(
        &mut self,
        token: Token,
        most: usize,
        has_waited: bool,
        is_in_transaction: bool,
    ) -> Next {
        let now = Instant::now();
        let page_age = self.page_read_at.map_or(Duration::ZERO, |at| now - at);
        if !has_waited && !self.has_wasted_page && page_age > PAGE_LIFE && !self.page.is_empty() {
            self.has_wasted_page = !self.has_taken_of_page;
            self.forget_page();
        }
        let timer = self.page.front().and_then(|mail| mail.timer.clone());
        let is_suspect = |id: &MailId| self.suspects.has(*id);
        let comes_alone = self.page.front().is_some_and(|mail| {
            is_suspect(&mail.id) || self.taken.keys().next_back().is_some_and(is_suspect)
        });
        let handling = || match first_in_hand(&self.taken) {
            None => Handling::Nothing,
            Some(_) if is_in_transaction => Handling::MailInTransaction,
            Some(_) => Handling::Mail,
        };
        // The handling of earlier mail may replace or cancel any timer.
        let hold = comes_alone.then_some(SUSPECT_HOLD).or(timer.as_ref().map(|_| TIMER_HOLD));
        if self.hold_back.applies(hold, handling) {
            self.forget_page();
            return Next::Empty;
        } else if self.stale_timers.must_read_again(timer.as_deref()) {
            self.forget_page();
        }
        let mut batch = Vec::new();
        self.suspects.has_had_several &= !self.taken.is_empty();
        while batch.len() < most
            && let Some(mut mail) = self.page.pop_front()
        {
            let is_suspect = self.suspects.has(mail.id);
            if self.suspects.needs_watch(&mail) || is_suspect && !batch.is_empty() {
                self.page.push_front(mail);
                break;
            }
            mail.age += page_age;
            mail.time_left = mail.time_left.map(|left| left.saturating_sub(page_age));
            if mail.time_left != Some(Duration::ZERO) {
                let deadline = mail.time_left.map(|left| now + left);
                let sender = mail.traceparent.as_deref().and_then(TraceParent::parse);
                let trace_id = sender.map(|sender| sender.trace_id);
                let answered = Arc::default();
                let (is_timer, handle) = (mail.timer.is_some(), Arc::downgrade(&answered));
                let (sent_as, tries) = (mail.sent_as.unwrap_or(mail.id), mail.tries);
                let taken = Unanswered { sent_as, tries, deadline, trace_id, is_timer, handle };
                self.taken.insert(mail.id, taken);
                batch.push((mail, answered));
                if is_suspect {
                    break;
                }
            }
        }
        self.suspects.has_had_several |= self.taken.len() > 1;
        self.needs_tick &= self.may_have_untaken();
        if !batch.is_empty() {
            (self.has_taken_of_page, self.has_wasted_page) = (true, false);
            return Next::Mail(batch);
        }
        match (&self.failure, self.unread) {
            _ if self.has_call_under_way => Next::Wait,
            (Some(failure), _) if has_waited || now < failure.retry_at => {
                Next::Failed(failure.error.clone())
            }
            _ if !self.page.is_empty() => Next::Watch(self.begin_watch()),
            (_, Some(ids)) => Next::Read(self.begin_read(token, ids, most, now)),
            (_, None) => Next::Empty,
        }
    }

    /// For a page whose first mail needs a recorded try.
    fn begin_watch(&mut self) -> Watching {
        let Self { page, taken, suspects, .. } = self;
        let others = page.iter().skip(1).take_while(|mail| !suspects.has(mail.id));
        let most =
            if page.front().is_some_and(|mail| suspects.has(mail.id)) { 1 } else { MOST_WATCHED };
        let added = Vec::from_iter(page.front().into_iter().chain(others).take(most));
        suspects.watched.retain(|id| taken.contains_key(id));
        suspects.watched.extend(added.iter().map(|mail| mail.id));
        // Its own turn would keep it from the next.
        (suspects.watch, self.has_call_under_way) = (None, true);
        Watching {
            ids: suspects.watched.iter().copied().collect(),
            is_alone: added.iter().any(|mail| mail.tries.crashes > 0),
            passes: self.passes,
        }
    }

    pub(super) fn finish_watch(
        &mut self,
        watching: &Watching,
        outcome: Result<Watch, Error>,
        retry: &RetryPolicy,
    ) {
        self.has_call_under_way = false;
        match outcome {
            _ if watching.passes != self.passes => {}
            Ok(watch) => (self.suspects.watch, self.failure) = (Some(watch), None),
            Err(Error::Cancelled(_)) => {}
            Err(error) => self.fail(error, retry),
        }
        if self.page_read_at.is_some_and(|at| at.elapsed() > PAGE_LIFE) {
            self.suspects.has_waited_long = watching.passes == self.passes;
            self.forget_page();
        }
    }

    /// The mail that a failure may be due to, each with the id by which users know it.
    pub(super) fn mail_to_blame(&self) -> Vec<(MailId, MailId, Tries)> {
        let (blocking, now) = (self.suspects.blocking.as_ref().map(|(id, _)| id), Instant::now());
        (self.taken.iter())
            .filter(|(id, _)| blocking.is_none_or(|blocking| blocking == *id))
            .filter(|(_, mail)| mail.deadline.is_none_or(|deadline| now < deadline))
            .map(|(&id, mail)| (id, mail.sent_as, mail.tries))
            .collect()
    }

    fn forget_page(&mut self) {
        let page = std::mem::take(&mut self.page);
        page.into_iter().for_each(|mail| self.add_unread(mail.id.into()));
    }

    /// Has mail that was taken read again, before the rest of its page.
    pub(super) fn give_back(&mut self, id: MailId) {
        self.taken.remove(&id);
        self.add_unread(id.into());
        self.forget_page();
    }

    fn begin_read(&mut self, token: Token, ids: MailRange, most: usize, now: Instant) -> Reading {
        (self.unread, self.has_call_under_way) = (None, true);
        self.stale_timers.begin_read();
        // A long-running pass may leave any number of asks to expire.
        self.taken.retain(|_, mail| mail.deadline.is_none_or(|at| now < at + DEADLINE_MARGIN));
        let taken = self.taken.range(ids.first..=ids.last).map(|(&id, _)| id).collect();
        let most = if self.suspects.has_any_of(ids) { 1 } else { most };
        let most = SMALLEST_PAGE.next_multiple_of(most.clamp(1, MAILBOX_LIMIT));
        Reading { read: Read { token, ids, taken, most }, passes: self.passes }
    }

    pub(super) fn finish_read(
        &mut self,
        reading: Reading,
        sent_at: Instant,
        outcome: Result<Page, Error>,
        retry: &RetryPolicy,
    ) {
        self.has_call_under_way = false;
        match &outcome {
            Ok(_) => self.failure = None,
            Err(error) => self.fail(error.clone(), retry),
        }
        let Some(page) = outcome.ok().filter(|_| reading.passes == self.passes) else {
            return self.add_unread(reading.read.ids);
        };
        if page.earlier.iter().any(|id| !self.taken.contains_key(id)) {
            return self.add_unread(MailRange { last: reading.read.ids.last, ..MailRange::ALL });
        }
        page.rest.into_iter().for_each(|rest| self.add_unread(rest));
        self.suspects.add_tried(&page.mail);
        self.set_page(page.mail, sent_at);
        self.last_activity = Some(Instant::now());
    }

    fn set_page(&mut self, mail: Vec<Incoming>, read_at: Instant) {
        (self.page, self.page_read_at) = (mail.into(), Some(read_at));
        self.has_taken_of_page = false;
    }

    fn fail(&mut self, error: Error, retry: &RetryPolicy) {
        let streak = self.failure.as_ref().map_or(1, |last| last.streak.saturating_add(1));
        self.failure =
            Some(ReadFailure { error, streak, retry_at: Instant::now() + retry.delay(streak) });
    }

    /// When the mailbox may be read again, if the last read failed.
    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.failure.as_ref().map(|failure| failure.retry_at)
    }

    /// Has mail read again after a wait, because it could not be refused.
    pub(super) fn put_back(&mut self, id: MailId, error: Error, retry: &RetryPolicy) {
        self.give_back(id);
        self.fail(error, retry);
    }

    /// Notes that an answer is on its way, so that the mail is no longer being handled.
    pub(super) fn answering(&mut self, id: MailId) {
        self.taken.entry(id).and_modify(|mail| mail.handle = Weak::new());
    }

    /// Notes that the pass has answered mail, which has left the mailbox for certain.
    pub(super) fn answered(&mut self, id: MailId) {
        self.has_answered = true;
        self.hold_back.restart();
        self.suspects.answered(id);
        self.last_activity = Some(Instant::now());
        self.taken.remove(&id);
    }

    fn end_pass(&mut self, end: PassEnd) -> Option<Duration> {
        let has_answered = std::mem::take(&mut self.has_answered);
        if has_answered || !self.taken.is_empty() {
            self.had_lost_mail = self.has_lost_mail;
        }
        self.has_lost_mail = false;
        let awaits_turn = self.has_call_under_way && !self.suspects.watched.is_empty();
        self.suspects.end_pass();
        if end != PassEnd::Succeeded {
            self.hold_back.restart();
        }
        let has_left_some = self.may_have_untaken() || !self.taken.is_empty();
        // A pass that answers nothing gets no further tick, or it would be run without end.
        let goes_on = match end {
            PassEnd::Succeeded => has_answered && self.may_have_untaken(),
            PassEnd::Failed => has_answered && has_left_some,
            PassEnd::Interrupted => has_left_some,
        };
        // Every pass may fail on the same ask, so the mail behind it gets a tick when that expires.
        let has_other_mail = self.may_have_untaken() || self.taken.len() > 1;
        let in_the_way =
            self.taken.values().filter_map(|mail| mail.deadline).min().filter(|_| has_other_mail);
        let in_the_way = in_the_way.into_iter().chain(self.hold_back.end_pass()).min();
        self.forget_page();
        std::mem::take(&mut self.taken).into_keys().for_each(|id| self.add_unread(id.into()));
        self.passes += 1;
        match self.failure.take() {
            None if goes_on || self.needs_tick => Some(Duration::ZERO),
            None if !self.has_call_under_way || end == PassEnd::Failed && !awaits_turn => {
                in_the_way.map(|deadline| deadline - Instant::now())
            }
            _ => Some(REREAD_WAIT),
        }
    }
}
