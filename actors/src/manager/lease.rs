//! The Manager's side of the lease: it has the keeper take and renew one, and logs what comes of it.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::Lease;
use crate::lease::{KeeperHandle, Notice, Renewals};
use crate::model::LeaseId;
use crate::replica::Replica;
use crate::replica::outage::Lane;

/// Takes a lease in place of a lost one, however long that takes.
pub(super) async fn replace(
    replica: Rc<Replica>,
    keeper: KeeperHandle,
    lost: LeaseId,
) -> Arc<Lease> {
    let mut failures = 0_u32;
    loop {
        // Waiting even at first spreads out replicas that lost their leases together.
        sleep(replica.backoff(&replica.config.database_retry, failures)).await;
        match replica.observe(Lane::Lease, keeper.take(replica.candidate(Some(lost))).await) {
            Ok(lease) => return lease,
            Err(_) => failures = failures.saturating_add(1),
        }
    }
}

/// Has a lease renewed until this future is dropped, and returns when the lease is lost.
pub(super) fn keep(
    replica: Rc<Replica>,
    keeper: KeeperHandle,
    lease: Arc<Lease>,
) -> impl Future<Output = ()> {
    let (sender, mut notices) = mpsc::unbounded_channel();
    let (config, health) = (replica.config.clone(), replica.health.clone());
    let renewals = Renewals::new(lease.clone(), config, health, replica.draw().to_bits(), sender);
    // The renewals begin here and not at the first poll, as the actors may block before that.
    let lost = keeper.keep(renewals);
    async move {
        while let Some(notice) = notices.recv().await {
            lease.attend();
            replica.end_stall();
            match notice {
                Notice::Renewal(outcome) => match replica.observe(Lane::Lease, outcome) {
                    Ok(renewed) => replica.metrics.renewed.increment(renewed.into()),
                    Err(_) => replica.metrics.renewal_failed.increment(1),
                },
                Notice::BehindPooler => replica.warn_once_of_pooler(),
                Notice::SessionClosed => tracing::info!(
                    replica = replica.name,
                    "the lease's session closed; passes are paused until the lease is renewed"
                ),
                // Dropping the job would close the session while passes may still be ending.
                Notice::GivenUp => return drop(tokio::task::spawn_local(lost)),
            }
        }
        lost.await;
    }
}
