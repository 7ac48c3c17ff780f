//! What a holder knows of its row's mailbox. It decides when to read, and when mail needs a tick.

use std::collections::{BTreeSet, VecDeque};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::MailClient;
use crate::model::Token;
use crate::store::{Incoming, MailId, Page, Read};
use crate::{Error, RetryPolicy};

/// A read asks for twice what the pass took of the last page, within these bounds.
const SMALLEST_PAGE: usize = 8;
const LARGEST_PAGE: usize = 32;

/// An older page is read again, as its mail may have been withdrawn or dropped since.
const PAGE_LIFE: Duration = Duration::from_secs(1);

/// The wait for another tick after a pass whose read failed, or was still under way.
const REREAD_WAIT: Duration = Duration::from_secs(1);

/// The most ids that `taken_before_news` keeps. Forgetting one costs only a needless tick.
const MOST_REMEMBERED: usize = 256;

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
    /// Whether the store may have mail that is in neither `page` nor `taken`.
    may_have_unread: bool,
    /// Whether a read is queued or under way.
    is_reading: bool,
    /// Mail that was read and not yet taken.
    page: VecDeque<Incoming>,
    /// When the read of `page` was sent. The mail's age and time left count from then.
    page_read_at: Option<Instant>,
    taken_of_page: usize,
    /// Whether the last page grew too old before any of it was taken.
    has_wasted_page: bool,
    /// What the running pass has taken, and is not known to have answered.
    taken: BTreeSet<MailId>,
    /// Those of `taken` whose answers were in a transaction that committed.
    committed: Vec<MailId>,
    /// The id and the deadline of the mail that was taken last, if that is an ask.
    last_ask: Option<(MailId, Instant)>,
    /// Mail that a pass took before any listing named it. That news must not bring a tick.
    taken_before_news: Vec<MailId>,
    highest_announced: Option<MailId>,
    /// Whether mail has arrived since the last pass began, and is not all taken.
    needs_tick: bool,
    /// Whether the running pass has answered any mail.
    has_answered: bool,
    /// Set if the last read failed. It is kept here, as the future that waited for it may be dropped.
    failure: Option<ReadFailure>,
    /// How many passes have ended. A page that was read for an earlier pass is thrown away.
    passes: u64,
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
    /// Take this, which has waited so long since it was sent.
    Mail(Incoming, Duration),
    Empty,
    /// Queue a read, and wait for it.
    Read,
    /// Wait for the read that is queued.
    Wait,
    Failed(Error),
}

/// A read that is under way.
pub(super) struct Reading {
    pub(super) read: Read,
    began: Instant,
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

    /// Takes in the news that this mail, or some mail, has arrived. Returns whether it needs a tick,
    /// which mail that a pass has taken already does not.
    pub fn announce(&self, id: Option<MailId>) -> bool {
        let is_new = self.state().announce(id);
        if is_new {
            self.changed().notify_waiters();
        }
        is_new
    }

    /// Has the next pass, or one that waits, read the mailbox. It brings no tick.
    pub(crate) fn look_again(&self) {
        self.state().may_have_unread = true;
        self.changed().notify_waiters();
    }

    /// The pass that begins now is the tick for all the mail so far.
    pub(crate) fn begin_pass(&self) {
        if !self.is_unused() {
            self.state().needs_tick = false;
        }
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

impl State {
    fn announce(&mut self, id: Option<MailId>) -> bool {
        // News without an id may follow a restore, which brings back mail that the pass is done with.
        if id.is_none() {
            self.committed.drain(..).for_each(|id| _ = self.taken.remove(&id));
        }
        let is_taken =
            id.is_some_and(|id| self.taken.contains(&id) || self.taken_before_news.contains(&id));
        self.highest_announced = self.highest_announced.max(id);
        self.taken_before_news.retain(|&taken| Some(taken) > self.highest_announced);
        if !is_taken {
            self.needs_tick = true;
            self.may_have_unread |= !self.page.iter().any(|mail| Some(mail.id) == id);
        }
        !is_taken
    }

    fn may_have_untaken(&self) -> bool {
        self.may_have_unread || self.is_reading || !self.page.is_empty()
    }

    /// `has_waited` is whether the caller has waited for a read. It then takes what that read gave,
    /// however long ago, or a slow runtime would never get any mail. Nor are two pages in a row
    /// wasted, for a `select!` that drops each wait to do something slow.
    pub(super) fn next(&mut self, has_waited: bool, now: Instant) -> Next {
        let page_age = self.page_read_at.map_or(Duration::ZERO, |at| now - at);
        if !has_waited && !self.has_wasted_page && page_age > PAGE_LIFE && !self.page.is_empty() {
            self.has_wasted_page = self.taken_of_page == 0;
            self.forget_page();
        }
        self.page.retain(|mail| mail.time_left.is_none_or(|left| left > page_age));
        let mail = self.page.pop_front();
        self.needs_tick &= self.may_have_untaken();
        if let Some(mail) = mail {
            self.taken_of_page += 1;
            self.has_wasted_page = false;
            self.taken.insert(mail.id);
            self.last_ask = mail.time_left.map(|left| (mail.id, now + (left - page_age)));
            if Some(mail.id) > self.highest_announced
                && self.taken_before_news.len() < MOST_REMEMBERED
            {
                self.taken_before_news.push(mail.id);
            }
            let waited = mail.age + page_age;
            return Next::Mail(mail, waited);
        }
        match &self.failure {
            _ if self.is_reading => Next::Wait,
            Some(failure) if has_waited || now < failure.retry_at => {
                Next::Failed(failure.error.clone())
            }
            _ if self.may_have_unread => {
                self.is_reading = true;
                Next::Read
            }
            _ => Next::Empty,
        }
    }

    fn forget_page(&mut self) {
        self.may_have_unread |= !std::mem::take(&mut self.page).is_empty();
    }

    pub(super) fn begin_read(&mut self, token: Token, now: Instant) -> Reading {
        self.may_have_unread = false;
        let most = (2 * self.taken_of_page).clamp(SMALLEST_PAGE, LARGEST_PAGE);
        let read = Read { token, taken: self.taken.iter().copied().collect(), most };
        Reading { read, began: now, passes: self.passes }
    }

    pub(super) fn finish_read(
        &mut self,
        reading: Reading,
        outcome: Result<Page, Error>,
        retry: &RetryPolicy,
    ) {
        self.is_reading = false;
        match &outcome {
            Ok(_) => self.failure = None,
            Err(error) => self.fail(error.clone(), retry),
        }
        let Some(mut page) = outcome.ok().filter(|_| reading.passes == self.passes) else {
            self.may_have_unread = true;
            return;
        };
        // Only a read can tell that an answer in a fenced transaction has taken effect.
        page.unanswered.sort_unstable();
        for id in reading.read.taken.iter().filter(|id| page.unanswered.binary_search(id).is_err())
        {
            self.taken.remove(id);
        }
        self.committed.retain(|id| self.taken.contains(id));
        self.may_have_unread |= page.has_more;
        (self.page, self.page_read_at) = (page.mail.into(), Some(reading.began));
        self.taken_of_page = 0;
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

    /// Has mail read again after a wait, because it could not be set aside.
    pub(super) fn put_back(&mut self, id: MailId, error: Error, retry: &RetryPolicy) {
        self.taken.remove(&id);
        self.may_have_unread = true;
        self.fail(error, retry);
    }

    /// Notes that the pass has answered mail, which has left the mailbox for certain.
    pub(super) fn answered(&mut self, id: MailId) {
        self.has_answered = true;
        self.taken.remove(&id);
    }

    /// The transaction may have rolled the answer back to a savepoint, so the next read decides.
    pub(super) fn answered_in_transaction(&mut self, id: MailId) {
        self.has_answered = true;
        self.committed.push(id);
    }

    fn end_pass(&mut self, end: PassEnd) -> Option<Duration> {
        let has_answered = std::mem::take(&mut self.has_answered);
        let goes_on = match end {
            // A pass that answers nothing gets no further tick, or it would be run without end.
            PassEnd::Succeeded => has_answered && self.may_have_untaken(),
            PassEnd::Failed => false,
            PassEnd::Interrupted => self.may_have_untaken() || !self.taken.is_empty(),
        };
        // Every pass may fail on the same ask, so the mail behind it gets a tick when that expires.
        let in_the_way = self
            .last_ask
            .take()
            .filter(|(id, _)| self.taken.contains(id) && self.may_have_untaken());
        self.forget_page();
        self.may_have_unread |= !std::mem::take(&mut self.taken).is_empty();
        self.committed.clear();
        self.passes += 1;
        match self.failure.take() {
            None if goes_on || self.needs_tick => Some(Duration::ZERO),
            None if !self.is_reading || end == PassEnd::Failed => {
                in_the_way.map(|(_, deadline)| deadline - Instant::now())
            }
            _ => Some(REREAD_WAIT),
        }
    }
}
