//! Claims and releases.

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::{Backend, Client, KIND, OTHER, sorted};
use crate::messages::{Declare, Remove, SetTarget, Suspend};
use crate::row::{RowId, Target};
use crate::store::{Attempt, Granted};

async fn clients<const N: usize>(backend: &impl Backend) -> [Client; N] {
    let mut clients = Vec::new();
    for _ in 0..N {
        clients.push(Client::new(backend).await);
    }
    clients.try_into().ok().expect("there are N")
}

fn won(granted: &Granted) -> Vec<RowId> {
    sorted(granted.claims.iter().map(|claim| claim.row))
}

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
        let claims = join_all(race).await.into_iter().flat_map(|granted| granted.claims);
        slots.extend(claims.map(|claim| (claim.row, claim.slot)));
    }
    let all = rows.iter().flat_map(|row| (0..row.target.unwrap()).map(|slot| (row.id, Some(slot))));
    assert_eq!(sorted(slots), sorted(all));
}

/// Removed, suspended, or with a target of 0; overdue or not.
pub async fn rows_that_should_not_run_are_declined(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let mut rows = Vec::new();
    for (key, target) in [("removed", 1), ("suspended", 1), ("zero", 0)] {
        rows.push(client.declare(key, target).await);
    }
    client.apply(Remove::new(KIND, "removed")).await;
    client.apply(Suspend::new(KIND, "suspended")).await;
    for overdue in [Vec::new(), rows.clone()] {
        let granted = client.send(Attempt { overdue, ..client.attempt(&rows, 3) }).await;
        assert_eq!((granted.claims, granted.left), (vec![], vec![]));
    }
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

/// It needs no room.
pub async fn a_row_with_no_limit_has_a_claim_for_each_lease(backend: &impl Backend) {
    let clients: [_; 3] = clients(backend).await;
    let row = clients[0].declare("a", Target::NoLimit).await;
    for client in &clients {
        let granted = client.send(client.attempt(&[row], 0)).await;
        assert_eq!(granted.claims.iter().map(|claim| claim.slot).collect::<Vec<_>>(), [None]);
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

/// Each kind has its own. A row that is held is declined, not left.
pub async fn room_limits_the_slots_that_are_taken(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let mut rows = Vec::new();
    for key in ["held", "a", "b", "c"] {
        rows.push(client.declare(key, 1).await);
    }
    peer.claim(rows[0]).await;
    client.apply(Declare::new(OTHER, "other")).await;
    let other = client.row("other").await.id;
    rows.push(other);
    let granted = client.send(client.attempt(&rows, 2)).await;
    assert!(granted.claims.len() == 2 && granted.left.contains(&other), "{granted:?}");
    assert_eq!(sorted(won(&granted).into_iter().chain(granted.left)), rows[1..]);
}

/// They use room up, but a row with no limit does not.
pub async fn overdue_rows_come_first_and_need_no_room(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let mut rows = vec![client.declare("all", Target::NoLimit).await];
    for key in ["a", "b", "c"] {
        rows.push(client.declare(key, 1).await);
    }
    let granted =
        client.send(Attempt { overdue: rows[2..].into(), ..client.attempt(&rows, 1) }).await;
    assert_eq!((won(&granted), &granted.left), (vec![rows[0], rows[2], rows[3]], &vec![rows[1]]));
    for claim in &granted.claims {
        client.release(claim).await;
    }
    assert_eq!(won(&client.send(client.attempt(&rows[..2], 1)).await), rows[..2]);
}

/// A row that nobody runs matters more than a second instance of another.
pub async fn rows_with_fewer_holders_come_first(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let rows = [client.declare("a", 2).await, client.declare("b", 2).await];
    peer.claim(rows[0]).await;
    let granted = client.send(client.attempt(&rows, 1)).await;
    assert_eq!((won(&granted), granted.left), (vec![rows[1]], vec![rows[0]]));
}

/// A claim on a removed row is among them. A resync that comes late lowers no epoch.
pub async fn a_resync_reads_the_claims_and_voids_earlier_attempts(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let mut rows = Vec::new();
    for key in ["held", "removed", "theirs", "free"] {
        rows.push(client.declare(key, 1).await);
    }
    let claims = [client.claim(rows[0]).await, client.claim(rows[1]).await];
    peer.claim(rows[2]).await;
    assert_eq!(client.held().await, rows[..2]);
    client.apply(Remove::new(KIND, "removed")).await;
    for epoch in [2, 1] {
        let mut read = client.store.resync(client.lease, epoch).await.unwrap();
        read.sort_by_key(|claim| claim.token);
        assert_eq!(read, claims);
    }
    let stale = client.send(Attempt { epoch: 1, ..client.attempt(&rows[3..], 1) }).await;
    assert_eq!((stale.claims, stale.left), (vec![], vec![]));
    let current = client.send(Attempt { epoch: 2, ..client.attempt(&rows[3..], 1) }).await;
    assert_eq!(won(&current), rows[3..]);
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

/// The loser found the row free, so it counts as left, and its next attempt is declined.
pub async fn a_row_that_is_taken_during_an_attempt_counts_as_left(backend: &impl Backend) {
    let clients: [_; 2] = clients(backend).await;
    let row = clients[0].declare("a", 1).await;
    let attempts =
        clients.iter().map(|client| client.send(client.attempt(&[row], 1)).boxed_local());
    let granted = backend.interrupt(attempts.collect(), async {}.boxed_local()).await;
    let outcomes = sorted(granted.iter().map(|granted| (won(granted), granted.left.clone())));
    assert_eq!(outcomes, [(vec![], vec![row]), (vec![row], vec![])]);
}

/// The statement that claims looks at the rows again.
pub async fn a_row_that_is_suspended_during_an_attempt_is_not_claimed(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let rows = [client.declare("a", 1).await, client.declare("b", 1).await];
    let attempt = client.send(client.attempt(&rows, 2)).boxed_local();
    let suspend = client.apply(Suspend::new(KIND, "a")).map(drop).boxed_local();
    let granted = backend.interrupt(vec![attempt], suspend).await.remove(0);
    assert_eq!((won(&granted), granted.left), (vec![rows[1]], vec![rows[0]]));
}

/// It looks at the lease again too.
pub async fn a_lease_that_ends_during_an_attempt_gets_nothing(backend: &impl Backend) {
    let [client, peer] = clients(backend).await;
    let row = client.declare("a", 1).await;
    let attempt = client.send(client.attempt(&[row], 1)).boxed_local();
    let leave = client.store.leave(client.lease).map(Result::unwrap).boxed_local();
    let granted = backend.interrupt(vec![attempt], leave).await.remove(0);
    assert_eq!((granted.claims, granted.left), (vec![], vec![]));
    peer.claim(row).await;
}
