//! Mail in the simulation: what is sent, what the passes do with it, and the rules that are checked
//! each time that a pass takes some.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use pgfleet_actors::Error;
use pgfleet_actors::messages::{Ask, CancelTimer, Tell};
use pgfleet_actors::model::{MANAGER_KIND, Row, RowId, StopReason, Token};
use pgfleet_actors::sim::{Database, Holding};
use pgfleet_actors::store::{Answer, Answered, MailId};
use pgfleet_actors::worker::WorkerContext;
use pgfleet_actors::worker::mail::{Taken, receive, try_receive_many};
use tokio::time::Instant;

use super::calm::ensure;
use super::chaos::Fleet;
use super::passes::ENDLESS;
use super::{Dice, Totals};
use crate::support::{App, Outcome, What, World, millis, secs, sleep};

#[derive(Clone)]
pub struct Mail {
    db: Database,
    app: App,
    state: Arc<Mutex<State>>,
}

struct State {
    dice: Dice,
    misbehave: bool,
    /// By body. Each mail has a number of its own.
    sent: Vec<Sent>,
    /// The told mail that a worker can read, and when it committed.
    told_at: BTreeMap<MailId, Instant>,
    /// The mail that passes have taken, with the count of restores when each was last taken.
    taken: BTreeMap<MailId, usize>,
    /// The body of each row's last timer of each name.
    timers: BTreeMap<(RowId, String), usize>,
    /// The mail that was resent, until a pass takes it.
    resent: BTreeMap<MailId, Resend>,
    totals: Totals,
}

/// Until the claim that held the row hears of a resend, it may take mail that was sent before that.
#[derive(Clone, Copy)]
struct Resend {
    reader: Token,
    next_body: usize,
}

#[derive(Default)]
struct Sent {
    /// Unknown for an ask, which may be stored after its row was declared again.
    row: Option<RowId>,
    /// The readable mail that must come before it.
    after: Vec<MailId>,
    /// It was rolled back or refused on sending, or has not committed yet.
    must_not_come: bool,
    /// The id under which it was first taken.
    id: Option<MailId>,
    /// Whether a fenced transaction has answered it.
    has_taken_effect: bool,
    /// It is a tell that is known to have committed, so it must come unless it is ended.
    is_stored: bool,
    has_key: bool,
    due: Option<Instant>,
    is_timer: bool,
    /// It is a timer that was replaced or cancelled.
    is_ended: bool,
}

impl Mail {
    pub fn new(w: &World, dice: Dice) -> Self {
        let (sent, told_at, taken, timers, resent, totals) = Default::default();
        let state = State { dice, misbehave: true, sent, told_at, taken, timers, resent, totals };
        Self { db: w.db.clone(), app: w.app.clone(), state: Arc::new(Mutex::new(state)) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn behave(&self) {
        self.state().misbehave = false;
    }

    pub fn take_totals(&self) -> Totals {
        std::mem::take(&mut self.state().totals)
    }

    fn count(&self, name: &'static str) {
        *self.state().totals.entry(name).or_default() += 1;
    }

    fn require(&self, holds: bool, otherwise: &str, body: usize) {
        if !holds {
            self.app.violated(format!("mail {body} {otherwise}"));
        }
    }

    pub fn new_body(&self, row: Option<RowId>, after: Vec<MailId>, must_not_come: bool) -> usize {
        let sent = &mut self.state().sent;
        sent.push(Sent { row, after, must_not_come, ..Sent::default() });
        sent.len() - 1
    }

    pub fn new_keyed_body(&self) -> usize {
        let body = self.new_body(None, Vec::new(), false);
        self.state().sent[body].has_key = true;
        body
    }

    pub fn note_stored(&self, body: usize) {
        self.state().sent[body].is_stored = true;
    }

    pub fn note_repeat(&self, body: usize) {
        if self.state().sent[body].has_taken_effect {
            self.count("repeats after the answer");
        }
    }

    /// Notes that this delayed mail has just been stored.
    pub fn note_delayed(&self, body: usize, row: RowId, timer: Option<&str>, due: Instant) {
        if let Some(name) = timer {
            self.end_timer(row, name, "timers replaced");
            self.state().timers.insert((row, name.into()), body);
        }
        let (row, due, is_timer) = (Some(row), Some(due), timer.is_some());
        self.state().sent[body] = Sent { row, due, is_timer, is_stored: true, ..Sent::default() };
    }

    /// Notes the end of a row's timer. Returns whether the database must still have had it.
    pub fn end_timer(&self, row: RowId, name: &str, how: &'static str) -> bool {
        let Some(body) = self.state().timers.remove(&(row, name.into())) else { return false };
        self.state().sent[body].is_ended = true;
        let was_owed = self.state().sent[body].id.is_none() && self.app.restores() == 0;
        if was_owed {
            self.count(how);
        }
        was_owed
    }

    /// A restore brings ended timers back.
    fn is_ended(&self, body: usize) -> bool {
        self.state().sent[body].is_ended && self.app.restores() == 0
    }

    /// Tells a row `count` things in one transaction, which ends `lasts` milliseconds later.
    fn tell(&self, row: &Row, count: usize, lasts: u64, commits: bool) {
        let mut after = self.db.waiting_mail(row.id);
        after.retain(|id| self.state().told_at.contains_key(id));
        let mut transaction = Vec::new();
        for _ in 0..count {
            let body = self.new_body(Some(row.id), after.clone(), true);
            let told = self.db.begin_tell(Tell::new(&*row.kind, &*row.key, body));
            self.require(
                told.is_ok() == row.target.is_some(),
                "was stored with no limit, or refused with one",
                body,
            );
            let Ok(told) = told else { return };
            after.push(told.id);
            transaction.push((body, told));
        }
        let this = self.clone();
        tokio::spawn(async move {
            sleep(millis(lasts)).await;
            for (body, told) in transaction.into_iter().filter(|_| commits) {
                this.count("mail told");
                let state = &mut *this.state();
                (state.sent[body].must_not_come, state.sent[body].is_stored) = (false, true);
                state.told_at.insert(told.id, Instant::now());
                told.commit();
            }
        });
    }

    /// A pass's dealings with its mail. A long-running one goes on until it is told to stop.
    pub async fn serve(&self, context: &WorkerContext) -> Outcome {
        let (mut taken, mut batch) = (BTreeSet::new(), VecDeque::new());
        loop {
            if batch.is_empty() {
                let most = self.state().dice.pick(&[1, 1, 3, 100]);
                let next = match &*context.claim().kind {
                    ENDLESS => receive(context).await.map(|one| vec![one]),
                    _ => try_receive_many(context, most).await,
                };
                batch = match next {
                    Err(Error::Cancelled(_)) => return Ok(()),
                    Err(error @ Error::BadMail(_)) => return self.call_operator(context, error),
                    next => next?.into(),
                };
                batch.iter().for_each(|(mail, body)| self.check(context, mail, *body, &mut taken));
            }
            let Some((mail, body)) = batch.pop_front() else { return Ok(()) };
            let (roll, time) = {
                let state = &mut *self.state();
                (
                    state.dice.below(12) + if state.misbehave { 0 } else { 4 },
                    state.dice.up_to(secs(2)),
                )
            };
            mail.timer.iter().for_each(|name| self.cancel_meanwhile(context, name));
            let reply = Answer::Reply(body.to_string().into());
            match roll {
                // A long-running pass that ends stays down until its next tick.
                0 if &*context.claim().kind != ENDLESS => return Ok(()),
                0 | 1 => return Err("it failed on mail".into()),
                2 => self.answer(&mail, body, Answer::Refusal(body.to_string().into())).await?,
                3 => {
                    sleep(time).await;
                    self.answer_fenced(context, &mail, body, &reply)?;
                }
                4..8 => self.answer(&mail, body, reply).await?,
                _ => self.answer_fenced(context, &mail, body, &reply)?,
            }
        }
    }

    fn call_operator(&self, context: &WorkerContext, error: Error) -> Outcome {
        let held = context.claim();
        for row in self.db.rows().into_iter().filter(|row| *row.key == *held.key) {
            self.count("blocked mailboxes freed");
            let is_reader = |claim: &Holding| claim.row == row.id && claim.slot == Some(0);
            if let Some(reader) = self.db.claims().into_iter().find(is_reader) {
                let state = &mut *self.state();
                let resend = Resend { reader: reader.token, next_body: state.sent.len() };
                let ids = self.db.set_aside_mail(row.id).into_iter().map(|(id, _)| id);
                state.resent.extend(ids.map(|id| (id, resend)));
            }
            self.db.resend_mail(row.id);
            self.db.set_aside(row.id, "\"unreadable\"");
        }
        Err(error.into())
    }

    fn check(
        &self,
        context: &WorkerContext,
        mail: &Taken,
        body: usize,
        taken: &mut BTreeSet<MailId>,
    ) {
        self.count("mail taken");
        let held = context.claim();
        self.require(held.slot == Some(0), "went to another slot than 0", body);
        self.require(
            taken.insert(mail.id) || self.app.restores() > 0,
            "came twice in one pass",
            body,
        );
        self.state().taken.insert(mail.id, self.app.restores());
        if mail.timer.is_some() {
            self.count("timers taken");
        }
        let State { sent, resent, .. } = &mut *self.state();
        let sent = &mut sent[body];
        resent.remove(&mail.id);
        self.require(sent.is_timer == mail.timer.is_some(), "lost its name, or gained one", body);
        self.require(sent.due <= Some(Instant::now()), "came early", body);
        self.require(!sent.must_not_come, "came though it was not stored", body);
        // A restore may forget a key.
        let is_same = *sent.id.get_or_insert(mail.sent_as) == mail.sent_as;
        self.require(is_same || sent.has_key && self.app.restores() > 0, "changed its id", body);
        // A restore takes claims away, and brings answered mail back behind a page that was read.
        let claim = self.db.claims().into_iter().find(|claim| claim.token == held.token);
        let Some(row) = claim.map(|claim| claim.row).filter(|_| self.app.restores() == 0) else {
            return;
        };
        self.require(
            sent.row.is_none_or(|own| own == row),
            "went to a later life of its row",
            body,
        );
        let deadline = self.db.deadline_of(row, mail.id);
        self.require(
            deadline.is_none_or(|at| Instant::now() < at),
            "came after its deadline",
            body,
        );
        let waiting = self.db.waiting_mail(row);
        let may_be_unheard_of =
            |id| resent.get(id).is_some_and(|one| one.reader == held.token && body < one.next_body);
        let overtakes = (sent.after.iter())
            .any(|id| waiting.contains(id) && !taken.contains(id) && !may_be_unheard_of(id));
        self.require(!overtakes, "overtook earlier mail", body);
    }

    /// Now and then, someone cancels a timer that a pass has taken.
    fn cancel_meanwhile(&self, context: &WorkerContext, name: &str) {
        let held = context.claim();
        let row = self.db.rows().into_iter().find(|row| *row.key == *held.key);
        let cancels = {
            let state = &mut *self.state();
            state.misbehave && state.dice.one_in(4)
        };
        if let Some(row) = row.filter(|_| cancels) {
            self.db.apply(CancelTimer::new(&*row.kind, &*row.key, name)).unwrap();
            self.end_timer(row.id, name, "timers cancelled");
        }
    }

    async fn answer(&self, mail: &Taken, body: usize, answer: Answer) -> Outcome {
        // While the answer is on its way, the timer may be ended, or a restore may bring it back.
        let was_ended = self.is_ended(body);
        mail.answer(answer).await?;
        self.require(!(was_ended && self.is_ended(body)), "was answered after its end", body);
        Ok(())
    }

    fn answer_fenced(
        &self,
        context: &WorkerContext,
        mail: &Taken,
        body: usize,
        reply: &Answer,
    ) -> Outcome {
        match self.db.fence(context.claim().token).map(|fence| fence.commit_answer(mail.id, reply))
        {
            Some(Answered::Stored) => {
                self.count("mail answered in a fenced transaction");
                self.require(!self.is_ended(body), "took effect after its end", body);
                mail.note_fenced_answer();
                let had = std::mem::replace(&mut self.state().sent[body].has_taken_effect, true);
                self.require(!had || self.app.restores() > 0, "took effect twice", body);
                Ok(())
            }
            Some(Answered::Gone | Answered::Locked) => {
                if self.is_ended(body) {
                    self.count("answers to ended timers refused");
                }
                Err(Error::AlreadyAnswered.into())
            }
            Some(Answered::ClaimLost) | None => {
                context.cancel(StopReason::ClaimLost);
                Err(Error::ClaimLost.into())
            }
        }
    }

    pub async fn await_reply(self, body: usize, reply: impl Future<Output = Result<usize, Error>>) {
        let (name, is_right) = match reply.await {
            Ok(reply) => ("asks answered", reply == body),
            Err(Error::Refused(why)) => ("asks refused", why == body.to_string()),
            Err(
                Error::NoAnswer { .. } | Error::Unavailable(_) | Error::Schema(_) | Error::Stopped,
            ) => ("asks with no answer", true),
            Err(Error::IdempotencyKeyReused { .. }) => ("asks not stored", false),
            // An earlier one with the same key may have been stored.
            Err(_) if self.state().sent[body].has_key => ("asks not stored", true),
            Err(_) => {
                let sent = &mut self.state().sent[body];
                sent.must_not_come = true;
                ("asks not stored", sent.id.is_none())
            }
        };
        self.count(name);
        self.require(is_right, "had the wrong outcome", body);
    }
}

impl Fleet<'_> {
    /// Sends some row some mail.
    pub fn send_mail(&mut self) {
        let mut rows = self.w.db.rows();
        rows.retain(|row| &*row.kind != MANAGER_KIND);
        if rows.is_empty() {
            return;
        }
        let (row, mail) = (self.dice.pick(&rows), self.passes.mail.clone());
        self.note("sendings of mail", &row.key);
        match self.dice.below(8) {
            0 => drop(self.w.db.apply(Tell::new(&*row.kind, &*row.key, "unreadable"))),
            1..4 => {
                let body = mail.new_body(None, Vec::new(), false);
                let ask = Ask::new(&*row.kind, &*row.key, body)
                    .timeout(millis(1) + self.dice.up_to(self.ttl));
                let reply = self.seats[self.dice.below(self.seats.len())].replica.ask(ask);
                let patience = self.dice.pick(&[millis(2), secs(1), self.ttl * 2, self.ttl * 2]);
                tokio::spawn(tokio::time::timeout(patience, mail.await_reply(body, reply)));
            }
            _ => {
                let (count, lasts) =
                    (self.dice.pick(&[1, 1, 3, 12]), self.dice.pick(&[0, 0, 5, 3000]));
                mail.tell(&row, count, lasts, !self.dice.one_in(6));
            }
        }
    }

    fn mailboxes(&self) -> Vec<Row> {
        let claims = self.w.claims();
        let mut rows = self.w.db.rows();
        rows.retain(|row| claims.iter().any(|claim| claim.row == row.id && claim.slot == Some(0)));
        rows
    }

    /// Mail that still waits has had its tick, or was taken by a running pass and left unanswered. One
    /// more then empties each mailbox.
    pub async fn delivers_all_mail(&mut self) {
        let mail = self.passes.mail.clone();
        let has_had_ticks = async |fleet: &Self| {
            let notes = fleet.w.app.notes();
            fleet.mailboxes().iter().try_for_each(|row| {
                let is_tick = |what| matches!(what, &What::Began | &What::BuildFailed);
                let last = notes.iter().rfind(|note| note.key == row.key && is_tick(&note.what));
                let state = mail.state();
                let is_served = fleet.w.db.waiting_mail(row.id).iter().all(|id| {
                    last.map(|note| note.at) >= state.told_at.get(id).copied()
                        || state.taken.get(id) == Some(&fleet.w.app.restores())
                });
                ensure(is_served, || format!("the mail of {row:?} had no tick"))
            })
        };
        self.within(self.ttl + secs(5), has_had_ticks).await;

        let mut rows = self.mailboxes();
        rows.retain(|row| !self.w.db.waiting_mail(row.id).is_empty());
        rows.iter().for_each(|row| mail.tell(row, 1, 0, true));
        let all_empty = async |fleet: &Self| {
            rows.iter().try_for_each(|row| {
                let waiting = fleet.w.db.waiting_mail(row.id);
                ensure(waiting.is_empty(), || format!("{waiting:?} still wait for {row:?}"))
            })
        };
        self.within(self.ttl + secs(5), all_empty).await;

        for (body, sent) in mail.state().sent.iter().enumerate().filter(|(_, sent)| sent.has_key) {
            mail.require(
                !sent.is_stored || sent.id.is_some() || self.w.app.restores() > 0,
                "was lost",
                body,
            );
        }
        // What no pass has taken is still there, as for a row that is suspended or retired.
        for row in self.lives.ids().filter(|_| self.w.app.restores() == 0) {
            let is_owed = |sent: &&Sent| {
                sent.row == Some(row) && sent.is_stored && !sent.is_ended && sent.id.is_none()
            };
            let owed = mail.state().sent.iter().filter(is_owed).count();
            assert!(
                owed <= self.w.db.waiting_mail(row).len(),
                "{row:?} has lost some of {owed} mails"
            );
        }
    }
}
