//! An attempt on the rows that are due: a look at their slots, and a claim of this replica's part.
//!
//! The look also returns the members' loads in those rows' kinds, from which the planner works out that part. The
//! rest is left to the others, but any row that is still free 2 s later is claimed too. The store enforces
//! labels, ceilings and offers, so a replica with outdated news obeys them as well.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::backoff::NextAttempt;
use super::calls::{BATCH, Call};
use super::state::{Action, Mode, Moment, Pool};
use crate::Lease;
use crate::model::{LeaseId, RowId};
use crate::planner::View;
use crate::planner::take::{Choice, FreeRow, choose};
use crate::planner::vacancy::Vacancy;
use crate::store::{Attempt, Claim, Pick, Slots, set_loads};

/// The rows that were found free and chosen, until the call that claims them.
pub(super) struct Chosen {
    picks: Vec<Pick>,
    overdue: Vec<RowId>,
    spare: Vec<RowId>,
}

impl Pool {
    /// The first half of an attempt, and all of one that is declined.
    pub(super) fn find_free_call(&mut self, me: LeaseId, moment: Moment<'_>) -> Option<Call> {
        if !self.backoff.has_due() {
            return None;
        }
        let rows = self.backoff.take(&mut self.rows, BATCH, moment);
        let kinds = rows.iter().filter_map(|&id| Some(&self.rows.get(id)?.profile.kind));
        let kinds: Vec<_> = kinds.collect::<BTreeSet<_>>().into_iter().cloned().collect();
        Some(Call::new(
            rows,
            async move |store, rows| store.read_slots(rows, &kinds).await,
            move |pool, rows, answer, moment| match answer {
                Some(slots) => pool.found(me, &rows, &slots, moment),
                None => pool.try_again(rows),
            },
        ))
    }

    /// The second half.
    pub(super) fn claim_call(&mut self, lease: Arc<Lease>) -> Option<Call> {
        let Mode::Active { mark, .. } = &self.mode else { return None };
        let Chosen { picks, overdue, spare } = self.claims.chosen.take()?;
        Some(Call::new(
            Attempt { lease: lease.id, epoch: self.calls.epoch(), mark: mark.clone(), picks },
            async |store, attempt| store.claim(attempt).await,
            move |pool, Attempt { picks, .. }, answer, moment| match answer {
                Some(claims) => {
                    let fell_short = claims.len() < picks.iter().map(|pick| pick.count).sum();
                    pool.claimed(&picks, &overdue, claims, &lease, moment);
                    pool.try_again(spare.into_iter().filter(|_| fell_short));
                }
                None => pool.try_again(picks.into_iter().flat_map(|pick| pick.rows)),
            },
        ))
    }

    /// Brings the lease's load in line with its rows' weights, by which its ceiling is judged.
    pub(super) fn reweigh_call(&mut self, lease: LeaseId) -> Option<Call> {
        let owed = &mut self.claims.to_reweigh;
        let rows: Vec<_> = std::iter::from_fn(|| owed.pop_first()).take(BATCH).collect();
        (!rows.is_empty()).then(|| {
            Call::new(
                rows,
                async move |store, rows| store.reweigh(lease, rows).await,
                |pool, rows, answer, _| {
                    if answer.is_none() {
                        pool.claims.to_reweigh.extend(rows);
                    }
                },
            )
        })
    }

    fn try_again(&mut self, rows: impl IntoIterator<Item = RowId>) {
        rows.into_iter().for_each(|id| self.backoff.hasten(&self.rows, id));
    }

    /// Chooses among the rows that turned out to be free. The rest of `asked` are declined.
    fn found(&mut self, me: LeaseId, asked: &[RowId], slots: &Slots, moment: Moment<'_>) {
        let free_row = |&id: &RowId| {
            let row = self.rows.get(id).filter(|row| row.profile.is_wanted())?;
            let vacancy = Vacancy::of(id, row.profile.target, slots, me)?;
            let overdue = vacancy.open > 0 && self.backoff.is_overdue(id, moment.now);
            Some(FreeRow { vacancy, profile: row.profile, weight: row.weight, overdue })
        };
        let rows: Vec<_> = asked.iter().filter_map(free_row).collect();
        let mut choice = Choice::default();
        if !rows.is_empty() {
            // The balancer's own copy waits for the listing, which acts on a change.
            let mut members = self.giving.balancer.members().to_vec();
            set_loads(&mut members, &slots.loads);
            let view = View { me, members: &members, census: self.rows.census() };
            choice = choose(view, &rows, self.backoff.has_due() && asked.len() == BATCH);
        }

        let overdue = rows.iter().filter(|row| row.overdue).map(|row| row.vacancy.row);
        let overdue: Vec<_> = overdue.collect();
        let vacant: BTreeSet<_> = rows.iter().map(|row| row.vacancy.row).collect();
        let picked: BTreeSet<_> = choice.picks.iter().flat_map(|pick| &pick.rows).collect();
        let too_heavy: BTreeSet<_> = choice.too_heavy.iter().collect();
        let may_count = !self.meanwhile.counts_disagreed;
        let were_taken =
            asked.iter().any(|id| !vacant.contains(id) && self.backoff.is_too_heavy(*id));
        for id in asked.iter().filter(|id| !picked.contains(id)) {
            match (vacant.contains(id), too_heavy.contains(id)) {
                (false, _) if may_count && !slots.is_blocked(*id) => {
                    self.decline(*id, NextAttempt::ByCounts, moment);
                }
                (false, _) => _ = self.decline(*id, NextAttempt::LookUp, moment),
                (true, true) => self.decline_as_too_heavy(*id, moment),
                (true, false) => self.leave_to_others(*id, moment.now),
            }
        }
        // Others have taken the rows that were to fill this replica's room, so it looks at more.
        if were_taken && choice.picks.is_empty() {
            for (kind, room) in self.rooms() {
                self.backoff.hasten_too_heavy(&self.rows, &kind, room, BATCH);
            }
        }
        if !overdue.is_empty() {
            self.giving.balancer.row_was_not_taken(moment.now);
        }
        if !choice.picks.is_empty() {
            self.claims.chosen = Some(Chosen { picks: choice.picks, overdue, spare: choice.spare });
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
}
