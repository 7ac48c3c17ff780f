//! When this replica looks through its rows for some to give up.
//!
//! That takes time in proportion to the rows, so it first checks the loads alone, and does not look
//! again until something has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::give::Terms;
use super::load_table::LoadTable;
use super::settle::Settle;
use super::{Census, View};
use crate::ManagerConfig;
use crate::model::LeaseId;
use crate::store::{KindHealth, Member};

/// How long more loaded members have to give their rows first.
const HEAD_START: Duration = Duration::from_secs(3);

/// The least time from a search that found nothing to the next.
const SEARCH_GAP: Duration = Duration::from_millis(500);

/// Everything about one kind but its weights: each peer's lease, its count of changes, its slots
/// and whether it is healthy. An offer that lapses shows only in the slots.
type Fingerprint = Vec<(LeaseId, u64, u64, bool)>;

#[derive(Default)]
pub(crate) struct Balancer {
    /// The latest members, by ascending lease.
    members: Vec<Member>,
    /// This replica, and the members that are eligible for any of its rows. `None` when that must
    /// be worked out again.
    peers: Option<Vec<LeaseId>>,
    /// Whether the members' renewals were read along with their latest loads.
    knows_renewals: bool,
    settle: Settle,
    /// Each kind as it was when this replica last had none of its rows to give.
    even_at: BTreeMap<String, Fingerprint>,
    search: Search,
}

/// Where the search for rows to give up stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Search {
    /// There was nothing to give at this time, and nothing has changed since.
    Done(Instant),
    /// Something has changed. The last search that found nothing was at this time.
    Due(Option<Instant>),
    /// There is a move to make once the fleet has been steady for long enough.
    TooSoon,
    /// Since this time there has been a move to make, but other members should give first.
    HeldBack(Instant),
    /// There have been no members yet.
    #[default]
    NotBegun,
}

impl Balancer {
    pub(crate) fn members(&self) -> &[Member] {
        &self.members
    }

    /// Returns whether the members or their loads are others than before.
    pub(crate) fn set_members(&mut self, members: Vec<Member>) -> bool {
        let same_leases =
            self.members.iter().map(|old| old.lease).eq(members.iter().map(|new| new.lease));
        let is_same = |(old, new): (&Member, &Member)| {
            old.loads == new.loads
                && old.health.sick_in == new.health.sick_in
                && old.health.trial_due_at_changes == new.health.trial_due_at_changes
        };
        let same = same_leases && self.members.iter().zip(&members).all(is_same);
        if !same_leases {
            self.peers = None;
        }
        if !same {
            self.search_again();
        }
        (self.members, self.knows_renewals) = (members, true);
        !same
    }

    /// The latest members had only their loads read. Counting from their old renewals, one that has
    /// died since would seem to have renewed.
    pub(crate) fn renewals_are_old(&mut self) {
        self.knows_renewals = false;
    }

    /// Rows have come to have a profile that none had, or a profile has lost its last row.
    pub(crate) fn profiles_changed(&mut self) {
        self.peers = None;
    }

    /// One of this replica's rows may now go where it could not before, or has another weight.
    pub(crate) fn own_row_changed(&mut self, kind: &str, only_its_weight: bool) {
        if !only_its_weight {
            self.even_at.remove(kind);
        }
        self.search_again();
    }

    fn search_again(&mut self) {
        self.search = match self.search {
            Search::Done(at) => Search::Due(Some(at)),
            Search::NotBegun => Search::Due(None),
            unfinished => unfinished,
        };
    }

    /// Whether every listing should bring the members. Renewals and the lapse of an offer are no
    /// news by themselves.
    pub(crate) fn wants_members(&self) -> bool {
        !matches!(self.search, Search::Done(_) | Search::NotBegun)
            || self.members.iter().any(|member| member.open_offers() > 0)
    }

    /// Notes who the peers are, and returns whether they are others than before.
    pub(crate) fn observe_peers(&mut self, me: LeaseId, census: &Census, now: Instant) -> bool {
        let is_peer = |member: &&Member| {
            member.lease == me || census.keys().any(|profile| profile.suits(member))
        };
        let members = &self.members;
        let peers = self.peers.get_or_insert_with(|| {
            members.iter().filter(is_peer).map(|member| member.lease).collect()
        });
        let changed = self.settle.observe(peers, now);
        if changed {
            self.search_again();
        }
        changed
    }

    fn peers(&self) -> impl Iterator<Item = (usize, &Member)> {
        let peers = self.peers.as_deref().unwrap_or_default();
        self.members.iter().enumerate().filter(|(_, member)| peers.contains(&member.lease))
    }

    fn fingerprint(&self, kind: &str) -> Fingerprint {
        let describe = |(_, member): (usize, &Member)| {
            let load = member.load(kind);
            (member.lease, load.changes, load.slots, member.health_in(kind) == KindHealth::Healthy)
        };
        self.peers().filter(|(_, member)| member.runs(kind)).map(describe).collect()
    }

    /// The kinds in which nothing but weights has changed since they were even.
    pub(crate) fn only_reweighed(&self) -> BTreeSet<String> {
        let unchanged = self.even_at.iter().filter(|(kind, was)| self.fingerprint(kind) == **was);
        unchanged.map(|(kind, _)| kind.clone()).collect()
    }

    /// Whether to search the rows now. The peers must have been observed.
    pub(crate) fn should_search(
        &mut self,
        me: LeaseId,
        census: &Census,
        config: &ManagerConfig,
        now: Instant,
    ) -> bool {
        match self.search {
            Search::Done(_) | Search::NotBegun => return false,
            Search::Due(Some(last)) if now < last + SEARCH_GAP => return false,
            Search::Due(_) | Search::TooSoon | Search::HeldBack(_) => {}
        }
        let Some(table) = LoadTable::new(View { me, members: &self.members, census }) else {
            return false;
        };
        if !self.may_be_above_a_peer(&table) {
            self.found_nothing(me, now);
            return false;
        }
        self.search != Search::TooSoon || self.is_steady(config, now)
    }

    /// Whether rows may move for balance now.
    pub(crate) fn is_steady(&mut self, config: &ManagerConfig, now: Instant) -> bool {
        let renewals: Vec<_> = self.peers().map(|(_, member)| member.renewals).collect();
        self.knows_renewals
            && self.settle.allows(&renewals, now, config.rebalance_delay, config.instance_ttl)
    }

    /// Whether the loads alone leave room for a move, even of a row of weight 1.
    fn may_be_above_a_peer(&self, table: &LoadTable<'_>) -> bool {
        let (me, only_reweighed) = (table.me, self.only_reweighed());
        let ties_count = table.kinds().any(|(kind, _)| !only_reweighed.contains(kind));
        let mut movable = table
            .kinds()
            .filter(|(kind, _)| !self.members[me].pinned.iter().any(|own| own == kind));
        movable.any(|(kind, column)| {
            let own = table.load(column, me);
            self.peers().filter(|(_, peer)| peer.runs(kind)).any(|(peer, _)| {
                let other = table.cell(column, peer);
                let lower = other.load.plus(1) < own
                    && (!only_reweighed.contains(kind) || own.is_well_above(other.load));
                let tied = ties_count
                    && other.load.plus(1) <= own
                    && table.total(peer).plus(1) < table.total(me);
                other.health != KindHealth::Sick && other.room > 0 && (lower || tied)
            })
        })
    }

    pub(crate) fn terms<'a>(
        &self,
        only_reweighed: &'a BTreeSet<String>,
        now: Instant,
    ) -> Terms<'a> {
        let has_waited =
            matches!(self.search, Search::HeldBack(since) if since + HEAD_START <= now);
        Terms { only_reweighed, has_waited }
    }

    /// Notes what a search came to.
    pub(crate) fn searched(&mut self, me: LeaseId, finding: Finding, now: Instant) {
        match (finding, self.search) {
            (Finding::Nothing, _) => self.found_nothing(me, now),
            (Finding::TooSoon, _) => self.search = Search::TooSoon,
            (Finding::HeldBack, Search::HeldBack(_)) => {}
            (Finding::HeldBack, _) => self.search = Search::HeldBack(now),
            (Finding::Offers, _) => self.search = Search::Due(None),
        }
    }

    fn found_nothing(&mut self, me: LeaseId, now: Instant) {
        let kinds =
            self.members.iter().filter(|member| member.lease == me).flat_map(|me| &me.kinds);
        self.even_at = kinds.map(|kind| (kind.clone(), self.fingerprint(kind))).collect();
        self.search = Search::Done(now);
        self.settle.rest();
    }

    /// A row was released for another member to take.
    pub(crate) fn gave(&mut self, now: Instant) {
        self.settle.gave(now);
    }

    /// A free row was not taken by the member that it was left to.
    pub(crate) fn row_was_not_taken(&mut self, now: Instant) {
        self.settle.row_was_not_taken(now);
    }
}

/// What a search came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    /// No move is worth making.
    Nothing,
    /// A move is, but the fleet has not been steady for long enough.
    TooSoon,
    /// A move is, but a more loaded member should give first.
    HeldBack,
    Offers,
}
