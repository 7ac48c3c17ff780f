//! Taking the fleet's database back in time.

use std::collections::BTreeMap;

use pgfleet_actors::ReplicaState;
use pgfleet_actors::messages::{Declare, GetStatus};
use pgfleet_actors::model::{MANAGER_KIND, RowId};
use pgfleet_actors::sim::Backup;
use tokio::time::Instant;

use super::chaos::Fleet;
use super::life::Lives;
use super::passes::Ledger;
use crate::support::{Call, FINE, Fate, millis, sleep};

/// Everything that goes back with the database.
#[derive(Clone)]
pub struct Snapshot {
    at: Instant,
    tables: Backup,
    ledger: Ledger,
    wakes: BTreeMap<RowId, Instant>,
}

impl Fleet<'_> {
    pub fn take_snapshot(&mut self) {
        let (tables, ledger) = (self.w.db.back_up(), self.passes.ledger());
        self.snapshots.push(Snapshot {
            at: Instant::now(),
            tables,
            ledger,
            wakes: self.wakes.clone(),
        });
    }

    /// Restores a snapshot, amid the faults that are under way and perhaps some of its own. Most
    /// snapshots are recent, so that leases survive in them.
    pub async fn go_back(&mut self) {
        if self.dice.one_in(6) {
            self.note("restores soon after everyone went on standby", ());
            self.w.apply(Declare::new(MANAGER_KIND, "").target(0));
            sleep(self.dice.up_to(self.ttl / 2)).await;
        }
        let age = self.dice.pick(&[1, 2, 3, 6, usize::MAX]).min(self.snapshots.len());
        let snapshot = self.snapshots[self.snapshots.len() - 1 - self.dice.below(age)].clone();
        let longest = self.dice.pick(&[millis(50), self.ttl / 4, self.ttl]);
        let lasts = self.dice.up_to(longest);
        let (name, disrupt): (_, fn(&mut Self, usize)) = match self.dice.below(8) {
            0 => ("restores in an outage", |fleet, seat| {
                let fate = fleet.dice.pick(&[Fate::Refused, Fate::Refused, Fate::Swallowed]);
                fleet.seats[seat].replica.link.cut(fate);
            }),
            1 => {
                ("restores under a frozen fleet", |fleet, seat| fleet.seats[seat].replica.freeze())
            }
            2 => ("restores that break connections", Self::break_connections),
            3 => ("restores that drop the schema", |fleet, seat| {
                fleet.seats[seat].replica.link.cut(Fate::WrongSchema);
            }),
            4 | 5 => ("restores after failed claims and releases", Self::fail_the_pool),
            _ => ("restores with no fault of their own", |_, _| {}),
        };
        self.note(name, lasts);
        for seat in 0..self.seats.len() {
            disrupt(self, seat);
            self.seats[seat].mends_at.get_or_insert(Instant::now() + lasts);
        }
        sleep(self.dice.up_to(lasts)).await;

        self.note("restores", snapshot.at.elapsed());
        self.w.app.restore(&snapshot.tables);
        self.passes.restore(snapshot.ledger);
        self.wakes = snapshot.wakes;
        self.lives = Lives::default();
        if self.dice.one_in(2) {
            self.catch_up().await;
        }
    }

    /// The next call of each sort fails, as does the connection that listens.
    fn break_connections(&mut self, seat: usize) {
        let (mut dice, mut broken) = (self.dice.fork(), Vec::new());
        self.seats[seat].replica.link.plan(move |call| {
            if broken.contains(&call) {
                return FINE;
            }
            broken.push(call);
            match call {
                Call::Notify => Fate::Refused,
                _ => dice.pick(&[Fate::Refused, Fate::ReplyLost, Fate::Swallowed]),
            }
        });
    }

    /// Reconciles and renewals go through, and the pool's calls fail until the restore.
    fn fail_the_pool(&mut self, seat: usize) {
        let (app, restores) = (self.w.app.clone(), self.w.app.restores());
        let fate = self.dice.pick(&[Fate::Refused, Fate::Swallowed]);
        self.seats[seat].replica.link.plan(move |call| match call {
            Call::FindFree | Call::Claim | Call::Resync | Call::Release
                if app.restores() == restores =>
            {
                fate
            }
            _ => FINE,
        });
    }

    /// Ends every fault, and checks that each replica has put its lease right when its grace ends.
    async fn catch_up(&mut self) {
        self.note("restores that the fleet is left to catch up with", ());
        let mut revived = self.w.db.claims();
        revived.retain(|claim| self.w.app.was_released(claim.token));
        let mut states = Vec::new();
        for seat in &mut self.seats {
            seat.mend();
            states.push(seat.replica.send(GetStatus).await.map(|status| status.state));
        }
        while self.seats.iter().any(|seat| seat.replica.is_in_grace() && !seat.has_gone()) {
            sleep(millis(100)).await;
            self.assert_sound();
        }
        // A claim that is still locked takes a second release.
        sleep(millis(250)).await;
        for (seat, state) in self.seats.iter().zip(states).filter(|(seat, _)| !seat.has_gone()) {
            let Some((lease, renewed)) = seat.replica.link.lease() else { continue };
            let Some(expiry) = self.w.db.expiry(lease) else { continue };
            let is_trusted_too_long =
                state == Ok(ReplicaState::Active) && expiry < renewed + self.ttl;
            assert!(!is_trusted_too_long, "{lease:?} still lacks a renewal that was confirmed");
            for claim in self.w.db.claims().iter().filter(|claim| claim.lease == lease) {
                assert!(!revived.contains(claim), "{claim:?} was revived, and still stands");
            }
            let is_member = self.w.db.members().iter().any(|member| member.lease == lease);
            assert!(
                !(is_member && state == Ok(ReplicaState::Draining)),
                "{lease:?} does not drain"
            );
        }
    }
}
