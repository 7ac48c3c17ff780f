//! Fleets whose replicas and rows differ in scopes, labels, sizes, ceilings and weights.

use std::collections::BTreeMap;
use std::time::Duration;

use pgfleet_actors::messages::{Declare, Move};
use pgfleet_actors::model::{Labels, Row};
use pgfleet_actors::sim::Holding;
use pgfleet_actors::store::{Arrival, Member};
use pgfleet_actors::{Error, Kind};
use tokio::time::Instant;

use super::chaos::{Fleet, KINDS, Seat};
use crate::support::{Options, Slack, is_eligible, sleep};

const SCOPES: [&str; 7] = ["", "", "", "eu", "eu", "eu/orders", "us"];

/// Whether a fleet's replicas, and its rows, are all alike to placement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variety {
    Alike,
    Unlike,
}

/// What a replica tells placement about itself.
#[derive(Clone, Debug)]
pub struct Place {
    scope: &'static str,
    labels: Labels,
    size: u32,
    ceilings: BTreeMap<&'static str, u64>,
}

impl Place {
    pub fn options(&self, kinds: impl Iterator<Item = Kind>) -> Options {
        let limited = |kind: Kind| match self.ceilings.get(kind.name()) {
            Some(&weight) => kind.max_weight(weight),
            None => kind,
        };
        let Self { scope, labels, size, .. } = self.clone();
        Options { scope, labels, size, ..Options::kinds(kinds.map(limited)) }
    }
}

impl Seat {
    pub fn is_eligible(&self, row: &Row) -> bool {
        let kinds: Vec<_> = self.kinds.iter().map(|&kind| kind.to_owned()).collect();
        is_eligible(row, &kinds, self.place.scope, &self.place.labels)
    }

    /// Whether it is eligible for the row, does not hold it, and has room for it.
    pub fn could_take(&self, row: &Row, claims: &[Holding], rows: &[Row]) -> bool {
        let is_own =
            |claim: &&Holding| *claim.holder == *self.replica.name() && claim.kind == row.kind;
        let holds = |row: &Row| claims.iter().filter(is_own).any(|claim| claim.row == row.id);
        let held = || rows.iter().filter(|row| holds(row)).map(|row| u64::from(row.weight));
        let has_room = |&ceiling: &u64| held().sum::<u64>() + u64::from(row.weight) <= ceiling;
        self.is_eligible(row)
            && !holds(row)
            && self.place.ceilings.get(&*row.kind).is_none_or(has_room)
    }
}

impl Fleet<'_> {
    pub fn random_place(&mut self) -> Place {
        if self.variety == Variety::Alike {
            return Place { scope: "", labels: Labels::new(), size: 1, ceilings: BTreeMap::new() };
        }
        let mut ceiling =
            |kind| Some((kind, self.dice.pick(&[2, 10, 30]))).filter(|_| self.dice.one_in(4));
        let ceilings = KINDS.into_iter().filter_map(&mut ceiling).collect();
        let (scope, size) = (self.dice.pick(&SCOPES), self.dice.pick(&[1, 1, 1, 2, 3]));
        Place { scope, labels: self.random_labels(1), size, ceilings }
    }

    /// Each of two names is there with a chance of one in `odds`.
    fn random_labels(&mut self, odds: usize) -> Labels {
        let mut labels = Labels::new();
        for name in ["zone", "disk"] {
            if self.dice.one_in(odds) {
                labels.insert(name.into(), self.dice.pick(&["a", "a", "b"]).into());
            }
        }
        labels
    }

    fn weight(&mut self, n: usize) -> u32 {
        const WEIGHTS: [u32; 7] = [1, 1, 20, 2, 1, 7, 3];
        if self.reweighs { self.dice.pick(&WEIGHTS) } else { WEIGHTS[n % WEIGHTS.len()] }
    }

    /// Gives row `n` a scope, a weight and labels to require.
    pub fn placed(&mut self, row: Declare, n: usize) -> Declare {
        if self.variety == Variety::Alike {
            return row;
        }
        row.scope(self.dice.pick(&SCOPES)).weight(self.weight(n)).requires(self.random_labels(5))
    }

    /// Does something that may send a row elsewhere.
    pub fn displace(&mut self) {
        let n = self.dice.below(self.rows);
        let (kind, key) = (KINDS[n % KINDS.len()], n.to_string());
        let seat = self.dice.below(self.seats.len());
        let name = self.seats[seat].replica.name().to_owned();
        let row = Declare::new(kind, &key).weight(self.weight(n));
        match self.dice.below(16) {
            0..=2 => {
                let row = row.requires(self.random_labels(2));
                self.note("changes of requires", &row);
                self.w.apply(row);
            }
            3..=6 if self.reweighs => {
                self.note("changes of weight", &row);
                self.w.apply(row);
            }
            7..=9 => {
                let request = Move::new(kind, key);
                let request = if self.dice.one_in(2) { request.to(name) } else { request };
                match self.w.db.apply(request.clone()) {
                    Ok(_) => self.note("moves", request),
                    Err(Error::Invalid(_) | Error::UnknownRow { .. }) => {}
                    Err(error) => panic!("{request:?}: {error}"),
                }
            }
            10 => {
                self.passes.break_kind(&name, kind);
                self.note("kinds broken on one replica", (name, kind));
            }
            _ => {}
        }
    }

    /// Whether the loads are even, but for the rows that balance leaves alone by design.
    pub fn is_settled(&self) -> Result<(), String> {
        let counts = |holding: &Holding| {
            let claim = self.w.db.read_claim(holding.token).expect("it stands");
            claim.arrival != Arrival::Moved && claim.failed_on.is_empty()
        };
        self.w.check_settled(if self.reweighs { Slack::Tenth } else { Slack::None }, counts)
    }

    /// The claims on rows that left a replica because they failed there, and have not succeeded since.
    pub fn tried_elsewhere(&self) -> impl Iterator<Item = Holding> {
        self.w.claims().into_iter().filter(|own| {
            self.w.db.read_claim(own.token).is_some_and(|claim| !claim.failed_on.is_empty())
        })
    }

    /// Nothing moves for this long. A sick replica's trial is a move by design, and so is that of a
    /// row that has just had its first success since it was tried elsewhere. That success may
    /// have come just before the rest, if a row `awaited_success` when the faults ended.
    pub async fn stays_settled(&mut self, rest: Duration, awaited_success: bool) {
        let is_sick = |member: &Member| !member.health.sick_in.is_empty();
        let may_move = awaited_success
            || self.w.db.members().iter().any(is_sick)
            || self.tried_elsewhere().next().is_some();
        let began = Instant::now();
        sleep(rest).await;
        let history = self.w.history(began);
        if may_move && !history.is_empty() {
            self.note("rests in which trials moved rows", history.len());
            return self.within(self.ttl * 6, async |fleet| fleet.is_settled()).await;
        }
        self.note(if rest.as_secs() < 3600 { "short rests" } else { "rests of an hour" }, ());
        assert!(history.is_empty(), "a settled fleet moved: {:?}", history[0]);
    }
}
