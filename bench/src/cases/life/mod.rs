//! Timers, idempotency keys, and rows that come and go by themselves.

pub mod dormant;
pub mod keys;
pub mod on_demand;
pub mod rows_from;
pub mod timers;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use crate::process::{Process, total, until};
use crate::server::Server;

const CALLERS: usize = 64;

/// Sends mail for each number below `mails`, from so many callers at once. Returns how many a second
/// were sent and answered, and checks that each was answered once.
async fn answered_rate(
    server: &Server,
    replicas: &mut [Process],
    mails: u64,
    callers: usize,
    send: impl AsyncFn(usize, u64) -> Result<()>,
) -> Result<f64> {
    let (before, next) = (handled(replicas).await?, AtomicU64::new(0));
    let call = async |caller| {
        for number in std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|&number| number < mails)
        {
            send(caller, number).await?;
        }
        anyhow::Ok(())
    };
    let began = Instant::now();
    try_join_all((0..callers).map(call)).await?;
    until_handled(replicas, before + mails).await?;
    let rate = mails as f64 / began.elapsed().as_secs_f64();
    ensure_handled(server, replicas, before + mails).await?;
    Ok(rate)
}

async fn handled(replicas: &mut [Process]) -> Result<u64> {
    total(replicas, |counts| counts.handled).await
}

async fn until_handled(replicas: &mut [Process], mails: u64) -> Result<()> {
    until("the mail is answered", async || Ok(handled(replicas).await? >= mails)).await
}

/// Fails unless the replicas have answered exactly so many mails, and none is left.
async fn ensure_handled(server: &Server, replicas: &mut [Process], mails: u64) -> Result<()> {
    let left: i64 = server.value("SELECT count(*) FROM mail").await?;
    let handled = handled(replicas).await?;
    ensure!(
        (handled, left) == (mails, 0),
        "of {mails} mails, {handled} were answered and {left} are left"
    );
    Ok(())
}
