//! What must become true once the faults end.

use std::collections::BTreeSet;
use std::time::Duration;

use pgfleet_actors::messages::Declare;
use pgfleet_actors::model::{MANAGER_KIND, Target};
use pgfleet_actors::{Health, ReplicaState};
use tokio::time::{Instant, sleep_until};

use super::chaos::{Fleet, PINNED, Seat};
use super::passes::ENDLESS;
use super::placement::Variety;
use crate::support::{Call, Fate, HOUR, Note, What, millis, secs, sleep};

pub fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl Fleet<'_> {
    /// A long rest lasts an hour.
    pub async fn recover(&mut self, long_rest: bool) {
        self.note("calms", ());
        self.passes.behave();
        self.w.db.limit_sweeps(None);
        self.w.apply(Declare::new(MANAGER_KIND, "").target(Target::NoLimit));
        self.leaving.iter().for_each(|replica| replica.link.heal());
        self.seats.iter_mut().for_each(Seat::mend);
        // Every row must come to run even if no report can be stored.
        if self.dice.one_in(4) {
            self.note("calms in which reports still fail", ());
            self.seats
                .iter()
                .for_each(|seat| seat.replica.link.always(Call::Report, Fate::Refused));
        }
        // A replica whose first calls met a fault ends, once the last of them has.
        let began = Instant::now();
        sleep(secs(10) + self.ttl).await;
        for seat in 0..self.seats.len() {
            if self.seats[seat].spent || self.seats[seat].replica.outcome().is_some() {
                self.restart(seat).crash();
            }
        }
        self.within(self.ttl * 3 + secs(5), async |fleet| fleet.all_run().await).await;
        self.seats.iter_mut().for_each(Seat::mend);
        self.retires_all_carts().await;
        let settled = async |fleet: &Self| {
            fleet
                .all_run()
                .await
                .and_then(|()| fleet.is_even())
                .and_then(|()| fleet.all_tick(began))
        };
        // A row that was tried elsewhere moves for balance only after a success, which takes a
        // long-running pass a minute.
        let awaits_success = self.tried_elsewhere().any(|claim| &*claim.kind == ENDLESS);
        self.within(self.ttl * 6 + secs(if awaits_success { 80 } else { 20 }), settled).await;
        assert!(self.leaving.iter().all(|replica| replica.outcome().is_some()), "a shutdown hangs");
        self.delivers_all_mail().await;
        self.stays_still().await;
        if self.variety == Variety::Unlike {
            let rest = if long_rest { HOUR } else { secs(30) + self.ttl };
            self.stays_settled(rest, awaits_success).await;
        }
        if self.dice.one_in(4) {
            self.stays_even_on_a_flaky_service().await;
        }
        self.restart_the_proxy().await;
        self.lose_one().await;
    }

    pub async fn within(&self, limit: Duration, check: impl AsyncFn(&Self) -> Result<(), String>) {
        let began = Instant::now();
        while let Err(why) = check(self).await {
            self.assert_sound();
            assert!(began.elapsed() < limit, "after {limit:?}, {why}");
            sleep(secs(1)).await;
        }
    }

    fn runners(&self, kind: &str) -> impl Iterator<Item = &Seat> {
        self.seats.iter().filter(move |seat| seat.kinds.contains(&kind))
    }

    /// Every row has the claims that it should, and no more.
    fn all_held(&self) -> Result<(), String> {
        let (claims, rows) = (self.w.claims(), self.w.db.rows());
        for claim in &claims {
            let row = rows.iter().find(|row| row.id == claim.row);
            let fits = row.is_some_and(|row| match (claim.slot, row.target) {
                (Some(slot), Some(target)) => slot < target,
                (slot, target) => slot == target,
            });
            let seat = self.seats.iter().find(|seat| *seat.replica.name() == *claim.holder);
            let suits = seat.zip(row).is_some_and(|(seat, row)| seat.is_eligible(row));
            ensure(fits && suits, || format!("{claim:?} still stands"))?;
        }
        rows.iter().try_for_each(|row| {
            let held = claims.iter().filter(|claim| claim.row == row.id).count();
            let target = if row.suspended { 0 } else { row.target.unwrap_or(u32::MAX) } as usize;
            let could_take = |seat: &Seat| seat.could_take(row, &claims, &rows);
            ensure(held == target || (held < target && !self.seats.iter().any(could_take)), || {
                format!("{row:?} has {held} holders")
            })
        })
    }

    /// Behind each of those claims is an instance, on a healthy replica.
    async fn all_run(&self) -> Result<(), String> {
        self.all_held()?;
        let claims: BTreeSet<_> = self.w.claims().iter().map(|claim| claim.token.0).collect();
        let mut instances = BTreeSet::new();
        for seat in &self.seats {
            let status = seat.replica.status().await;
            let well = (status.state, status.health) == (ReplicaState::Active, Health::Healthy);
            ensure(well && status.instances.iter().all(|own| !own.stopping), || {
                format!("{status:?}")
            })?;
            instances.extend(status.instances.iter().map(|instance| instance.token));
        }
        ensure(claims == instances, || format!("the claims are {claims:?}, but {instances:?} run"))
    }

    /// For each kind, and for the totals if every replica runs every kind and none is pinned.
    fn is_even(&self) -> Result<(), String> {
        if self.variety == Variety::Unlike {
            return self.is_settled();
        }
        let claims: Vec<_> = self.w.claims().into_iter().filter(|c| c.slot.is_some()).collect();
        let is_even = |kind: &str, counted: &dyn Fn(&str) -> bool| {
            let held = |seat: &Seat| {
                claims
                    .iter()
                    .filter(|c| counted(&c.kind) && *c.holder == *seat.replica.name())
                    .count()
            };
            let counts: Vec<_> = self.runners(kind).map(held).collect();
            let even = counts.iter().all(|a| counts.iter().all(|b| a.abs_diff(*b) <= 1));
            ensure(even, || format!("the spread is {counts:?}"))
        };
        let kinds: BTreeSet<_> = claims.iter().map(|claim| &*claim.kind).collect();
        // A sick replica gets no share until its trial.
        let members = self.w.db.members();
        let is_sick =
            |kind: &str| members.iter().any(|member| member.health.sick_in.contains(kind));
        for &kind in kinds.iter().filter(|&&kind| kind != PINNED && !is_sick(kind)) {
            is_even(kind, &|own| own == kind).map_err(|why| format!("{why} for {kind}"))?;
        }
        let alike = self.seats.iter().all(|seat| seat.kinds == self.seats[0].kinds);
        match kinds.first() {
            Some(kind)
                if alike && !kinds.contains(PINNED) && !kinds.iter().any(|kind| is_sick(kind)) =>
            {
                is_even(kind, &|_| true)
            }
            _ => Ok(()),
        }
    }

    /// Each instance has a worker of the current config, fast rows tick, and no wake was lost.
    fn all_tick(&self, since: Instant) -> Result<(), String> {
        let (notes, rows) = (self.w.app.notes(), self.w.db.rows());
        let last = |wanted: &dyn Fn(&Note) -> bool| notes.iter().rfind(|note| wanted(note));
        for claim in self.w.claims() {
            let row = rows.iter().find(|row| row.id == claim.row).expect("all are held");
            let is_endless = &*row.kind == ENDLESS;
            let built = last(&|n| n.token == claim.token && matches!(n.what, What::Built(_)));
            let details = row.details.as_ref().expect("the database gives the details");
            let current = What::Built(details.config.to_string());
            let ticked = last(&|note| note.token == claim.token && note.what == What::Began);
            // A slow row that has failed waits for its `poll_rate`, and so does its worker.
            if details.poll_rate < secs(3600) {
                ensure(built.is_some_and(|note| note.what == current), || {
                    format!("{built:?} runs {row:?}")
                })?;
                let ticks = ticked.is_some_and(|note| is_endless || note.at >= since);
                ensure(ticks, || format!("{claim:?} does not tick"))?;
            }
            if let Some(&woken) = self.wakes.get(&row.id).filter(|_| !is_endless) {
                // A tick whose worker cannot be built is a failed pass like any other.
                let ticked = last(&|note| {
                    note.key == row.key && matches!(note.what, What::Began | What::BuildFailed)
                });
                let answered = ticked.is_some_and(|note| note.at >= woken);
                ensure(answered, || format!("the wake of {row:?} had no tick"))?;
                ensure(!self.w.db.is_woken(row.id), || format!("the wake of {row:?} stands"))?;
            }
        }
        Ok(())
    }

    /// Promise 5, and no row moves for nothing. A pinned kind hides whether the totals were even
    /// yet, so the fleet has a few tries at being still.
    async fn stays_still(&mut self) {
        self.note("rests", ());
        // Among unlike replicas, a giver may also wait for a more loaded one that cannot give.
        let window = self.ttl + secs(if self.variety == Variety::Alike { 2 } else { 8 });
        let still = async |fleet: &Self| {
            let began = Instant::now();
            sleep(window).await;
            ensure(fleet.w.history(began).is_empty(), || "rows still move".into())?;
            fleet.seats.iter().try_for_each(|seat| {
                let calls = seat.replica.link.calls_since(began);
                ensure(calls.len() as u64 <= 5 * window.as_secs(), || {
                    format!("idling costs {calls:?}")
                })
            })?;
            fleet.all_run().await.and_then(|()| fleet.is_even())
        };
        self.within(window * 5, still).await;
    }

    /// Faults that every replica shares make nobody sick, and move next to nothing. A replica that
    /// is still sick from before has trials, which are moves by design.
    async fn stays_even_on_a_flaky_service(&mut self) {
        let sick = |fleet: &Self| {
            let members = fleet.w.db.members().into_iter();
            members.flat_map(|member| member.health.sick_in).collect::<Vec<_>>()
        };
        if !sick(self).is_empty() || self.tried_elsewhere().next().is_some() {
            return;
        }
        self.note("calms on a flaky service", ());
        let began = Instant::now();
        self.passes.set_flaky(true);
        for _ in 0..40 {
            sleep(secs(1)).await;
            assert_eq!(sick(self), [""; 0], "a fault that all share made a replica sick");
        }
        self.passes.set_flaky(false);
        // Until the replicas have learnt how often passes fail, a row may leave by bad luck. Another
        // then moves back for balance.
        let moves = self.w.moves(began).len();
        assert!(moves <= 4, "a fault that all share moved {moves} rows");
        self.stays_still().await;
    }

    /// Promise 4, for a shutdown or a crash.
    async fn lose_one(&mut self) {
        let seat = self.seats.swap_remove(self.dice.below(self.seats.len()));
        let gone = &seat.replica;
        let mut limit = if self.dice.one_in(2) {
            self.note("last shutdowns", gone.name());
            assert_eq!(gone.shut_down().await, Ok(()));
            secs(1)
        } else {
            self.note("last crashes", gone.name());
            gone.crash();
            self.takeover_limit(&seat)
        };
        if !self.listens {
            limit += millis(1100);
        }
        // The replica whose share a slot is cannot take it if it holds another of the same row.
        if self.w.db.rows().iter().any(|row| row.target > Some(1)) {
            limit += secs(2);
        }
        let end = Instant::now() + limit;
        while let Err(why) = self.all_held() {
            assert!(Instant::now() < end, "{limit:?} after losing {}, {why}", gone.name());
            sleep_until(end.min(Instant::now() + millis(250))).await;
        }
        self.assert_sound();
    }
}
