//! Makes the pool's next call, and takes in its answer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::NextAttempt;
use super::call_order::CallKind;
use super::calls::{Answer, BATCH, Call, Chosen};
use super::outbox::Releases;
use super::state::{Action, Meanwhile, Mode, Moment, Pool};
use crate::Lease;
use crate::instance::Order;
use crate::model::{LeaseId, RowId, StopReason, Token};
use crate::planner::View;
use crate::planner::take::{FreeRow, choose};
use crate::store::{Attempt, Claim, Free, Pick, Vacancy};

impl Pool {
    /// The most urgent call, unless one is under way or there is none to make.
    pub(super) fn next_call(&mut self, moment: Moment<'_>) -> Option<Call> {
        let call = self.calls.tasks(moment.now).into_iter().find_map(|task| {
            let call = self.call_for(task, moment)?;
            self.calls.begin(task);
            Some(call)
        });
        self.tell_if_members_are_wanted();
        call
    }

    fn call_for(&mut self, task: CallKind, moment: Moment<'_>) -> Option<Call> {
        let (lease, epoch) = (self.mode.lease().cloned(), self.calls.epoch());
        let mark = match &self.mode {
            Mode::Active { lease, mark } => Some(mark).filter(|_| moment.now < lease.deadline()),
            Mode::Paused { .. } => None,
        };
        match task {
            CallKind::Release => {
                let (releases, reports) = self.outbox.releases(moment.now, BATCH);
                let patience = self.release_patience();
                (!releases.is_empty()).then_some(Call::Release { releases, reports, patience })
            }
            CallKind::Drain => Some(Call::Drain(lease?.id)),
            CallKind::Resync | CallKind::ResyncAfterMiss => Some(Call::Resync {
                lease: lease?,
                epoch: epoch.saturating_add(1),
                known: self.claims.highest_token,
                after_miss: task == CallKind::ResyncAfterMiss,
            }),
            CallKind::Reweigh => {
                let (lease, owed) = (lease?, &mut self.claims.to_reweigh);
                let rows: Vec<_> = std::iter::from_fn(|| owed.pop_first()).take(BATCH).collect();
                (!rows.is_empty()).then_some(Call::Reweigh(lease.id, rows))
            }
            CallKind::Claim => {
                let (lease, mark) = (lease?, mark?.clone());
                let Chosen { picks, overdue } = self.claims.chosen.take()?;
                let attempt = Attempt { lease: lease.id, epoch, mark, picks };
                Some(Call::Claim { lease, attempt, overdue })
            }
            CallKind::PublishHealth => {
                let lease = lease.filter(|_| mark.is_some())?.id;
                Some(Call::PublishHealth(lease, self.next_note(lease, moment.now)?))
            }
            CallKind::FindFree => {
                let lease = lease.filter(|_| mark.is_some() && self.backoff.has_due())?.id;
                let rows = self.backoff.take(&mut self.rows, BATCH, moment);
                Some(Call::FindFree { lease, epoch, rows })
            }
            CallKind::Offer => self.plan_offers(lease.filter(|_| mark.is_some())?.id, moment.now),
            CallKind::FirstSlots => {
                self.first_slot_call(lease.filter(|_| mark.is_some())?.id, moment.now)
            }
            CallKind::Audit => self.audit_call(lease.filter(|_| mark.is_some())?.id),
        }
    }

    /// `answer` is `None` if the call failed, and so has an unknown outcome.
    pub(super) fn take_answer(&mut self, call: Call, answer: Option<Answer>, moment: Moment<'_>) {
        let now = moment.now;
        match answer {
            Some(_) => self.calls.succeeded(),
            None => self.calls.failed(now, |failures| self.rules.database_wait(failures, moment)),
        }
        match (call, answer) {
            (call, None) => self.call_failed(call, now),
            (Call::Release { releases, .. }, Some(Answer::Released { reported, locked })) => {
                match reported {
                    Some(Ok(())) => self.reports_stored(),
                    Some(Err(error)) => self.reports_failed(error, Some(Duration::ZERO), moment),
                    None => {}
                }
                self.released(&releases, &locked, moment);
            }
            (Call::Resync { lease, after_miss, .. }, Some(Answer::Claims(claims))) => {
                self.adopt(claims, after_miss, &lease, now);
            }
            (Call::FindFree { lease, rows, .. }, Some(Answer::Free(free))) => {
                self.found(lease, &rows, &free, moment);
            }
            (Call::Claim { lease, attempt, overdue }, Some(Answer::Claims(claims))) => {
                self.claimed(&attempt.picks, &overdue, claims, &lease, moment);
            }
            (Call::Holders(_), Some(Answer::Holders(holders))) => self.take_holders(holders),
            (Call::Offer(offers), Some(Answer::Offered(offered))) => {
                self.offered(&offers, offered, now);
            }
            (Call::FirstSlots(..), Some(Answer::Rows(rows))) => self.move_to_first_slots(rows, now),
            (Call::Versions { after, .. }, Some(Answer::Versions(versions))) => {
                self.compare_versions(after, versions);
            }
            (Call::ClaimsChecksum(_), Some(Answer::ClaimsChecksum(sum))) => {
                self.compare_claims(sum);
                self.check_all_first_slots_later(now);
            }
            _ => {}
        }
        self.meanwhile = Meanwhile::default();
    }

    /// Notes what is still to be done.
    fn call_failed(&mut self, call: Call, now: Instant) {
        if self.mode.lease().is_none() {
            return;
        }
        self.calls.owe_resync();
        match call {
            Call::Drain(lease) if self.mode.has_lease(lease) => self.calls.owe_drain(),
            Call::Resync { after_miss: true, .. } => self.calls.resync_after_miss_failed(),
            Call::Reweigh(_, rows) => self.claims.to_reweigh.extend(rows),
            Call::Holders(_) | Call::Offer(_) => self.giving.plan_again(),
            Call::FirstSlots(_, rows) => {
                rows.into_iter().for_each(|id| self.check_first_slot_later(id, now));
            }
            Call::FindFree { rows, .. } => self.try_again(rows),
            Call::Claim { attempt, .. } => {
                self.try_again(attempt.picks.into_iter().flat_map(|pick| pick.rows));
            }
            _ => {}
        }
    }

    fn try_again(&mut self, rows: impl IntoIterator<Item = RowId>) {
        rows.into_iter().for_each(|id| self.backoff.hasten(&self.rows, id));
    }

    fn released(&mut self, releases: &Releases, locked: &[Token], moment: Moment<'_>) {
        self.outbox.released(releases, locked, moment.now);
        for &((id, _), reason) in releases {
            self.wait_for_if_wanted(id);
            if self.claims.refused.remove(&id) {
                self.backoff.withdraw(id);
                self.decline(id, NextAttempt::LookUp, moment);
            }
            if reason == StopReason::Rebalance {
                self.giving.balancer.gave(moment.now);
            }
        }
    }

    /// Chooses among the rows that turned out to be free. The rest of `asked` are declined.
    fn found(&mut self, me: LeaseId, asked: &[RowId], free: &Free, moment: Moment<'_>) {
        let free_row = |vacancy| {
            let &Vacancy { row: id, .. } = vacancy;
            let row = self.rows.get(id).filter(|row| row.profile.is_wanted())?;
            let overdue = vacancy.open > 0 && self.backoff.is_overdue(id, moment.now);
            Some(FreeRow { vacancy, profile: row.profile, weight: row.weight, overdue })
        };
        let rows: Vec<_> = free.vacancies.iter().filter_map(free_row).collect();
        let view = View { me, members: &free.members, census: self.rows.census() };
        let choice = choose(view, &rows, self.backoff.has_due() && asked.len() == BATCH);

        let overdue = rows.iter().filter(|row| row.overdue).map(|row| row.vacancy.row);
        let overdue: Vec<_> = overdue.collect();
        let vacant: BTreeSet<_> = rows.iter().map(|row| row.vacancy.row).collect();
        let picked: BTreeSet<_> = choice.picks.iter().flat_map(|pick| &pick.rows).collect();
        let too_heavy: BTreeSet<_> = choice.too_heavy.iter().collect();
        let blocked: BTreeSet<_> = free.blocked.iter().collect();
        let may_count = free.may_claim && !self.meanwhile.counts_disagreed;
        for id in asked.iter().filter(|id| !picked.contains(id)) {
            match (vacant.contains(id), too_heavy.contains(id)) {
                (false, _) if may_count && !blocked.contains(id) => {
                    self.decline(*id, NextAttempt::ByCounts, moment);
                }
                (false, _) => _ = self.decline(*id, NextAttempt::LookUp, moment),
                (true, true) => self.decline_as_too_heavy(*id, moment),
                (true, false) => self.leave_to_others(*id, moment.now),
            }
        }
        if !overdue.is_empty() {
            self.giving.balancer.row_was_not_taken(moment.now);
        }
        if !choice.picks.is_empty() {
            self.claims.chosen = Some(Chosen { picks: choice.picks, overdue });
        }
    }

    fn claimed(
        &mut self,
        picks: &[Pick],
        overdue: &[RowId],
        claims: Vec<Claim>,
        lease: &Arc<Lease>,
        moment: Moment<'_>,
    ) {
        let won_any = !claims.is_empty();
        claims.into_iter().for_each(|claim| self.start(claim, lease, moment.now));
        let overdue: BTreeSet<_> = overdue.iter().collect();
        for id in picks.iter().flat_map(|pick| &pick.rows) {
            match overdue.contains(id) {
                true => self.decline_as_too_heavy(*id, moment),
                false => self.leave_to_others(*id, moment.now),
            }
        }
        // The room that a heavier row was refused may do for lighter ones behind it.
        self.try_again(overdue.into_iter().copied().filter(|_| won_any));
    }

    /// Makes the attempts whose time has come. Those that the counts cannot answer need a call.
    pub(super) fn retry_claims(&mut self, moment: Moment<'_>) {
        if !self.counts.are_recent(moment.now) {
            self.backoff.look_all_up();
        }
        for id in self.backoff.advance(&mut self.rows, moment.now, BATCH) {
            self.decline(id, NextAttempt::ByCounts, moment);
        }
    }

    /// Returns whether the row waits. One that has just started does not.
    pub(super) fn decline(&mut self, id: RowId, next: NextAttempt, moment: Moment<'_>) -> bool {
        let retry = (&self.rules.config.claim_retry, self.rules.config.jitter_fraction);
        let Some((streak, retry_in)) =
            self.backoff.declined(&mut self.rows, id, next, retry, moment)
        else {
            return false;
        };
        self.claims.declined += 1;
        self.actions.push(Action::Declined { row: id, streak, retry_in });
        true
    }

    fn decline_as_too_heavy(&mut self, id: RowId, moment: Moment<'_>) {
        if self.decline(id, NextAttempt::LookUp, moment) {
            self.backoff.too_heavy(id);
        }
    }

    fn leave_to_others(&mut self, id: RowId, now: Instant) {
        if self.backoff.left(&mut self.rows, id, now) {
            self.actions.push(Action::Left(id));
        }
    }

    /// Believes the database about which claims the lease has, but never takes up a claim for the
    /// second time: one that was released, and that a restore has revived, is released again.
    fn adopt(&mut self, claims: Vec<Claim>, after_miss: bool, lease: &Arc<Lease>, now: Instant) {
        let tokens: BTreeSet<_> = claims.iter().map(|claim| claim.token).collect();
        let lost = self.claims.running.iter().filter(|(_, running)| {
            running.held.lease.id == lease.id && !tokens.contains(&running.held.token)
        });
        for id in lost.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.stop(id, StopReason::ClaimLost, Some(now));
        }
        // Tokens rise, and no attempt is made between a failed one and its resync. So a claim
        // whose answer was lost is above every token that the pool has seen.
        let highest_seen = self.claims.highest_token;
        for claim in claims {
            let (id, token, offered) = (claim.row, claim.token, claim.offered);
            match self.claims.running.get(&id).filter(|running| running.held.token == token) {
                Some(running) => self.confirm(running.held.busy.load(Relaxed), claim, after_miss),
                None if Some(token) > highest_seen => self.start(claim, lease, now),
                None => {
                    self.backoff.forget(&mut self.rows, id);
                    self.outbox.release(id, token, StopReason::ClaimLost);
                    continue;
                }
            }
            // The answer to its offer was lost.
            offered.into_iter().for_each(|reason| self.stop_for_offer(id, reason, now));
        }
    }

    /// Catches up with what the database says of a claim that runs.
    fn confirm(&mut self, is_busy: bool, claim: Claim, after_miss: bool) {
        if self.rows.get(claim.row).is_some_and(|row| row.weight != claim.weight) {
            self.claims.to_reweigh.insert(claim.row);
        }
        // Unless news was missed, this mail has had its tick.
        if claim.has_mail {
            let order = if after_miss { Order::Mail(vec![None]) } else { Order::MailWaits };
            self.actions.push(Action::Order(claim.row, order));
        }
        // A wake request stays in the database until its tick has been reported. Skip it if that
        // tick is running or its report was not stored in time, or the row would tick twice.
        let is_answered = is_busy
            || self.outbox.has_report(claim.token)
            || self.meanwhile.reported.contains(&claim.token);
        if let Some(mark) = claim.woken.filter(|_| after_miss || !is_answered) {
            self.actions.push(Action::Order(claim.row, Order::Wake(mark)));
        }
    }
}
