//! Claims and releases.

use futures_util::future::join_all;

use super::{Backend, Client, KIND, clients, sorted};
use crate::messages::{Declare, Remove, SetTarget, Suspend};
use crate::model::Target;
use crate::planner::vacancy::next_for_first_slot;
use crate::store::{Attempt, Claim, Pick};

/// A lease takes at most one slot of a row.
pub async fn the_lowest_free_slot_is_taken_with_a_higher_token(backend: &impl Backend) {
    let [a, b, c] = clients(backend).await;
    let row = a.declare("a", 2).await;
    let first = a.claim(row).await;
    assert_eq!(a.try_claim(row).await, None);
    let second = b.claim(row).await;
    assert_eq!(c.try_claim(row).await, None);
    a.release(&first).await;
    let third = c.claim(row).await;
    assert_eq!([first.slot, second.slot, third.slot], [Some(0), Some(1), Some(0)]);
    assert!(first.token < second.token && second.token < third.token);
}

/// So only one of the holders moves.
pub async fn the_holder_of_the_highest_slot_is_told_of_a_free_slot_0(backend: &impl Backend) {
    let [a, b, c] = clients(backend).await;
    let row = a.declare("a", 3).await;
    let (first, _, third) = (a.claim(row).await, b.claim(row).await, c.claim(row).await);
    let told = async || {
        let ask = [&a, &b, &c].map(async |client| {
            next_for_first_slot(client.slots(&[row]).await.taken(row)) == Some(client.lease)
        });
        join_all(ask).await
    };
    assert_eq!(told().await, [false; 3]);
    a.release(&first).await;
    assert_eq!(told().await, [false, false, true]);
    c.release(&third).await;
    assert_eq!(told().await, [false, true, false]);
    c.claim(row).await;
    assert_eq!(told().await, [false; 3]);
}

/// A claimant that loses a race for one slot may need another attempt for the next.
pub async fn racing_claimants_never_exceed_a_target(backend: &impl Backend) {
    let clients: [_; 6] = clients(backend).await;
    let declared = (0..60).map(|n| Declare::new(KIND, n.to_string()).target(1 + n % 3));
    clients[0].apply(Declare::many(declared)).await;
    let rows = clients[0].look().await.rows;
    let ids: Vec<_> = rows.iter().map(|row| row.id).collect();
    let mut slots = Vec::new();
    for _ in 0..3 {
        let race = clients.iter().map(|client| client.send(client.attempt(&ids, 60)));
        let claims = join_all(race).await.into_iter().flatten();
        slots.extend(claims.map(|claim| (claim.row, claim.slot)));
    }
    let all = rows.iter().flat_map(|row| (0..row.target.unwrap()).map(|slot| (row.id, Some(slot))));
    assert_eq!(sorted(slots), sorted(all));
}

/// Removed, suspended, or with a target of 0.
pub async fn rows_that_should_not_run_are_declined(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let mut rows = Vec::new();
    for (key, target) in [("removed", 1), ("suspended", 1), ("zero", 0)] {
        rows.push(client.declare(key, target).await);
    }
    client.apply(Remove::new(KIND, "removed")).await;
    client.apply(Suspend::new(KIND, "suspended")).await;
    assert_eq!(client.find_free(&rows).await, []);
    assert_eq!(client.take(&rows, 3).await, []);
}

/// The target falls from 3 to 2 while slot 0 changes hands.
pub async fn surplus_claims_count_against_a_lower_target(backend: &impl Backend) {
    let [a, b, c, d] = clients(backend).await;
    let row = a.declare("a", 3).await;
    let (first, _, surplus) = (a.claim(row).await, b.claim(row).await, c.claim(row).await);
    a.apply(SetTarget::new(KIND, "a", 2)).await;
    a.release(&first).await;
    assert_eq!(d.try_claim(row).await, None);
    c.release(&surplus).await;
    assert_eq!(d.claim(row).await.slot, Some(0));
}

/// None of them is on a slot.
pub async fn a_row_with_no_limit_has_a_claim_for_each_lease(backend: &impl Backend) {
    let clients: [_; 3] = clients(backend).await;
    let row = clients[0].declare("a", Target::NoLimit).await;
    for client in &clients {
        assert_eq!(client.claim(row).await.slot, None);
        assert_eq!(client.try_claim(row).await, None);
    }
}

/// And a lease that holds a slot gets no slotless claim beside it.
pub async fn slotless_claims_count_against_a_new_target(backend: &impl Backend) {
    let [a, b] = clients(backend).await;
    let row = a.declare("a", Target::NoLimit).await;
    let slotless = a.claim(row).await;
    a.apply(SetTarget::new(KIND, "a", 1)).await;
    assert_eq!(b.try_claim(row).await, None);
    a.release(&slotless).await;
    assert_eq!(b.claim(row).await.slot, Some(0));
    a.apply(SetTarget::new(KIND, "a", Target::NoLimit)).await;
    assert_eq!(b.try_claim(row).await, None);
    assert_eq!(a.claim(row).await.slot, None);
}

/// Whatever the new target. The news of that release names the new life.
pub async fn an_earlier_life_blocks_a_row_until_it_is_freed(backend: &impl Backend) {
    let [holder, mut heir] = clients(backend).await;
    for (key, target) in [("one", 1.into()), ("three", 3.into()), ("all", Target::NoLimit)] {
        let old = holder.claim(holder.declare(key, 1).await).await;
        holder.apply(Remove::new(KIND, key)).await;
        let row = holder.declare(key, target).await;
        assert_ne!(row, old.row);
        assert_eq!(heir.try_claim(row).await, None);
        heir.list().await;
        holder.release(&old).await;
        assert!(heir.list().await.freed.contains(&row));
        heir.claim(row).await;
    }
}

/// Each pick has its own count, and its rows are taken in order. A row that is held does not count.
pub async fn a_pick_limits_the_rows_that_are_taken(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let mut rows = Vec::new();
    for key in ["a", "b", "c", "held", "d", "e"] {
        rows.push(client.declare(key, 1).await);
    }
    peer.claim(rows[3]).await;
    let picks = vec![
        Pick { rows: vec![rows[3], rows[2], rows[1], rows[0]], count: 2 },
        Pick { rows: rows[4..].into(), count: 1 },
    ];
    let claims = client.send(Attempt { picks, ..client.attempt(&[], 0) }).await;
    assert_eq!(sorted(claims.iter().map(|claim| claim.row)), [rows[1], rows[2], rows[4]]);
}

/// A row that nobody runs matters more than a second instance of another.
pub async fn rows_with_fewer_holders_come_first(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let rows = [client.declare("a", 2).await, client.declare("b", 2).await];
    peer.claim(rows[0]).await;
    assert_eq!(client.take(&rows, 1).await, [rows[1]]);
}

/// A claim on a removed row is among them. A resync that comes late lowers no epoch.
pub async fn a_resync_reads_the_claims_and_voids_earlier_attempts(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let mut rows = Vec::new();
    for key in ["held", "removed", "theirs", "free"] {
        rows.push(client.declare(key, 1).await);
    }
    let claims =
        [client.claim(rows[0]).await, Claim { details: None, ..client.claim(rows[1]).await }];
    peer.claim(rows[2]).await;
    assert_eq!(client.held().await, rows[..2]);
    client.apply(Remove::new(KIND, "removed")).await;
    for epoch in [2, 1] {
        let mut read = client.store.resync(client.lease, epoch, None).await.unwrap();
        read.sort_by_key(|claim| claim.token);
        assert_eq!(read, claims);
    }
    let known = client.store.resync(client.lease, 2, Some(claims[0].token)).await.unwrap();
    assert!(claims[0].details.is_some() && known.iter().all(|claim| claim.details.is_none()));
    for (epoch, count) in [(1, 0), (2, 1)] {
        let claims = client.send(Attempt { epoch, ..client.attempt(&rows, 4) }).await;
        assert_eq!(claims.len(), count);
    }
}

/// It arrives again after the slot has changed hands.
pub async fn a_late_release_changes_nothing(backend: &impl Backend) {
    let [old, new] = clients(backend).await;
    let row = old.declare("a", 1).await;
    let claim = old.claim(row).await;
    old.release(&claim).await;
    new.claim(row).await;
    old.release(&claim).await;
    assert_eq!((old.held().await, new.held().await), (vec![], vec![row]));
}

/// Both found both rows free, and pick the same one first.
pub async fn a_row_that_is_taken_during_an_attempt_gives_way_to_the_next(backend: &impl Backend) {
    let clients: [_; 2] = clients(backend).await;
    let rows = [clients[0].declare("a", 1).await, clients[0].declare("b", 1).await];
    for client in &clients {
        assert_eq!(client.find_free(&rows).await.len(), 2);
    }
    for (client, row) in clients.iter().zip(rows) {
        assert_eq!(client.take(&rows, 1).await, [row]);
    }
}

/// The call that claims looks at the rows again.
pub async fn a_row_that_is_suspended_during_an_attempt_is_not_claimed(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let rows = [client.declare("a", 1).await, client.declare("b", 1).await];
    assert_eq!(client.find_free(&rows).await.len(), 2);
    client.apply(Suspend::new(KIND, "a")).await;
    assert_eq!(client.take(&rows, 2).await, [rows[1]]);
}

/// It looks at the lease again too.
pub async fn a_lease_that_ends_during_an_attempt_gets_nothing(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let row = client.declare("a", 1).await;
    assert_eq!(client.find_free(&[row]).await.len(), 1);
    client.store.leave(client.lease).await.unwrap();
    assert_eq!(client.take(&[row], 1).await, []);
    peer.claim(row).await;
}
