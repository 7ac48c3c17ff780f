//! Taking the fleet's database back in time.

use std::collections::BTreeMap;

use pgfleet_actors::ReplicaState;
use pgfleet_actors::messages::GetStatus;
use pgfleet_actors::row::{MANAGER_KIND, RowId};
use pgfleet_actors::sim::Backup;
use tokio::time::Instant;

use super::chaos::Fleet;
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
        let age = self.dice.pick(&[1, 2, 3, 6, usize::MAX]).min(self.snapshots.len());
        let snapshot = self.snapshots[self.snapshots.len() - 1 - self.dice.below(age)].clone();
        let longest = self.dice.pick(&[millis(50), self.ttl / 4, self.ttl]);
        let lasts = self.dice.up_to(longest);
        let (name, disrupt): (_, fn(&mut Self, usize)) = match self.dice.below(6) {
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

    /// Ends every fault, and checks that each replica has put its lease right when its grace ends.
    async fn catch_up(&mut self) {
        self.note("restores that the fleet is left to catch up with", ());
        let mut revived = self.w.db.claims();
        revived.retain(|claim| self.w.app.was_released(claim.token));
        let mut draining = Vec::new();
        for seat in &mut self.seats {
            seat.mend();
            let state = seat.replica.send(GetStatus).await;
            draining.push(state.is_ok_and(|status| status.state == ReplicaState::Draining));
        }
        while self.seats.iter().any(|seat| seat.replica.is_in_grace() && !seat.has_gone()) {
            sleep(millis(100)).await;
            self.assert_sound();
        }
        // A claim that is still locked takes a second release.
        sleep(millis(250)).await;
        for (seat, draining) in self.seats.iter().zip(draining).filter(|(seat, _)| !seat.has_gone())
        {
            let lease = seat.replica.link.lease().filter(|&lease| self.w.db.is_live(lease));
            for claim in self.w.db.claims().iter().filter(|claim| Some(claim.lease) == lease) {
                assert!(!revived.contains(claim), "{claim:?} was revived, and still stands");
                assert!(!(draining && &*claim.kind == MANAGER_KIND), "{claim:?} does not drain");
            }
        }
    }
}
