//! A model of how a replica of version 0.1.0 places the rows of one kind. It runs no workers.
//!
//! It goes by count, among the members of its own scope that have no ceiling on the kind. It takes
//! free rows up to its share, and any that have been free for two seconds. Once the members have
//! been the same for a while, it releases what it has beyond its share, without an offer.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use pgfleet_actors::Error;
use pgfleet_actors::pass::StopReason;
use pgfleet_actors::row::{Row, RowId};
use pgfleet_actors::sim::Database;
use pgfleet_actors::store::{Attempt, Candidate, LeaseId, Listing, Pick, Request, Store};
use tokio::time::Instant;

use super::{HOUR, KIND, World, millis, secs, sleep};

struct OldReplica {
    db: Database,
    store: Rc<dyn Store>,
    lease: LeaseId,
    scope: &'static str,
    /// The members that it shares with, and since when.
    peers: (Vec<LeaseId>, Instant),
    free_since: BTreeMap<RowId, Instant>,
    /// Since when it has held more than its share.
    surplus_since: Option<Instant>,
}

impl World {
    /// Starts a replica of version 0.1.0 that runs [`KIND`], and returns what shuts it down.
    pub async fn start_old(&self, name: &str, scope: &'static str) -> impl AsyncFnOnce() + use<> {
        let candidate = Candidate {
            name: name.into(),
            scope: scope.into(),
            kinds: vec![KIND.into()],
            pinned: Vec::new(),
            labels: BTreeMap::new(),
            size: 1,
            ceilings: BTreeMap::new(),
            ttl: secs(30),
            replaces: None,
        };
        let (db, store) = (self.db.clone(), self.db.store());
        let lease = store.join(&candidate).await.unwrap().id;
        db.make_old(lease);
        store.claim_manager(lease).await.unwrap();
        let (peers, free_since) = ((Vec::new(), Instant::now()), BTreeMap::new());
        let mut replica = OldReplica {
            db,
            store: store.clone(),
            lease,
            scope,
            peers,
            free_since,
            surplus_since: None,
        };
        let task = self.tasks.spawn_local(async move {
            for turn in 1.. {
                replica.take_turn().await.unwrap();
                sleep(millis(500)).await;
                assert!(turn % 20 > 0 || replica.store.renew(lease).await.unwrap());
            }
        });
        sleep(millis(10)).await;
        async move || {
            task.abort();
            store.leave(lease).await.unwrap();
        }
    }
}

impl OldReplica {
    async fn take_turn(&mut self) -> Result<(), Error> {
        let (lease, now) = (self.lease, Instant::now());
        let request = Request {
            lease,
            since: None,
            again: Vec::new(),
            count_freed: false,
            members: true,
            sessions: false,
            history_retention: HOUR,
        };
        let Listing { rows, members, mark, .. } = self.store.reconcile(&request).await?;
        let peers = members.into_iter().flatten().filter(|member| {
            member.scope == self.scope
                && member.kinds.iter().any(|kind| kind == KIND)
                && !member.ceilings.contains_key(KIND)
        });
        let peers: Vec<_> = peers.map(|member| member.lease).collect();
        if peers != self.peers.0 {
            self.peers = (peers, now);
        }

        let ids: Vec<_> = rows.iter().map(|row| row.id).collect();
        let claims = self.store.resync(lease, 0, None).await?;
        let (held, gone): (Vec<_>, Vec<_>) =
            claims.iter().partition(|claim| ids.contains(&claim.row));
        let mut releases: Vec<_> =
            gone.iter().map(|claim| (claim.token, StopReason::Removed)).collect();
        let share = self.share(&rows);
        self.surplus_since = (held.len() > share).then(|| self.surplus_since.unwrap_or(now));
        // It waits for `rebalance_delay`, and then until every member has renewed.
        let waits_from = self.surplus_since.map(|since| since.max(self.peers.1 + secs(10)));
        if waits_from.is_some_and(|since| since + secs(10) <= now) {
            releases.extend(held[share..].iter().map(|claim| (claim.token, StopReason::Rebalance)));
        }
        self.store.release(&releases).await?;

        let free = self.store.find_free(lease, 0, &ids).await?.vacancies.into_iter();
        let since = |row| (row, self.free_since.get(&row).copied().unwrap_or(now));
        self.free_since =
            free.filter(|free| free.offered || free.open > 0).map(|free| since(free.row)).collect();
        let (overdue, rest): (Vec<_>, Vec<_>) =
            self.free_since.keys().partition(|row| self.free_since[row] + secs(2) <= now);
        let room = share.saturating_sub(held.len() + overdue.len());
        let picks =
            vec![Pick { count: overdue.len(), rows: overdue }, Pick { rows: rest, count: room }];
        self.store.claim(&Attempt { lease, epoch: 0, mark, picks }).await.map(drop)
    }

    /// A remainder stays with a member that has it, and otherwise goes by lease.
    fn share(&self, listed: &[Row]) -> usize {
        let peers = &self.peers.0;
        let slots: usize =
            listed.iter().map(|row| peers.len().min(row.target.unwrap_or(0) as usize)).sum();
        let plain =
            self.db.rows().into_iter().filter(|row| &*row.kind == KIND && row.requires.is_empty());
        let (plain, claims) = (BTreeSet::from_iter(plain.map(|row| row.id)), self.db.claims());
        let held = |lease| {
            claims.iter().filter(|own| own.lease == lease && plain.contains(&own.row)).count()
        };
        let (base, mut order) = (slots / peers.len(), peers.clone());
        order.sort_by_cached_key(|&lease| held(lease) <= base);
        base + usize::from(order[..slots % peers.len()].contains(&self.lease))
    }
}
