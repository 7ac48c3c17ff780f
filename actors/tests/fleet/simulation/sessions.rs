//! Quick takeover in the simulation: who has a `crash_grace`, and sessions that close.

use std::time::Duration;

use pgfleet_actors::sim::Step;
use tokio::time::Instant;

use super::chaos::{Fleet, Seat};
use crate::support::{Fate, Side, millis, secs, sleep};

impl Fleet<'_> {
    /// In a fleet that uses the option, the replicas' graces differ, and a few have none.
    pub fn random_crash_grace(&mut self) -> Option<Duration> {
        let graces = [Some(self.ttl / 30), Some(self.ttl / 10), Some(self.ttl / 3), None];
        self.uses_crash_grace.then(|| self.dice.pick(&graces)).flatten()
    }

    /// Now and then resets the connections of one replica, or of all.
    pub fn close_sessions(&mut self) {
        let seats = match self.dice.below(12) {
            _ if !self.uses_crash_grace => return,
            0 => 0..self.seats.len(),
            1..=3 => {
                let seat = self.dice.below(self.seats.len());
                seat..seat + 1
            }
            _ => return,
        };
        let (name, side) = self.dice.pick(&[
            ("sessions closed", Side::Both),
            ("sessions closed", Side::Both),
            ("sessions closed at the server only", Side::Server),
            ("sessions closed at the replica only", Side::Replica),
        ]);
        for seat in seats {
            let fate = self.dice.pick(&[None, None, Some(Fate::Refused), Some(Fate::Swallowed)]);
            let lasts = self.dice.up_to(self.ttl);
            self.note(name, (self.seats[seat].replica.name().to_owned(), fate, lasts));
            let seat = &mut self.seats[seat];
            seat.replica.link.reset(side);
            fate.into_iter().for_each(|fate| seat.replica.link.cut(fate));
            seat.mends_at.get_or_insert(Instant::now() + lasts);
        }
    }

    /// A proxy that all share restarts, and the replicas come back one by one. No lease may end.
    pub async fn restart_the_proxy(&mut self) {
        if !self.uses_crash_grace {
            return;
        }
        self.note("restarts of a shared proxy", ());
        let began = Instant::now();
        for seat in &self.seats {
            seat.replica.link.reset(Side::Both);
            seat.replica.link.cut(Fate::Refused);
        }
        for seat in 0..self.seats.len() {
            sleep(self.dice.up_to(self.ttl / 3 / self.seats.len() as u32)).await;
            self.seats[seat].mend();
        }
        sleep(self.ttl / 3 + secs(3)).await;
        let history = self.w.history(began);
        let ended = history.iter().find(|e| matches!(e.step, Step::Expired | Step::SessionClosed));
        assert_eq!(ended, None);
    }

    /// How long the rows of a replica that has crashed may wait, in a fleet that is otherwise well.
    pub fn takeover_limit(&self, crashed: &Seat) -> Duration {
        let has_witness = self.seats.iter().any(|seat| seat.crash_grace.is_some());
        match crashed.crash_grace.filter(|_| has_witness) {
            Some(grace) => grace + millis(1500),
            None => self.ttl + secs(2),
        }
    }
}
