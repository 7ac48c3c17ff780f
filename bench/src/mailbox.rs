//! The pass of a replica that takes mail.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use pgfleet::{BoxError, Tick, Transaction};
use serde::{Deserialize, Serialize};

use crate::cases::fence::INSERT;

/// How many echoes and writes the passes have made.
pub static HANDLED: AtomicU64 = AtomicU64::new(0);

/// Whether the passes look in their mailboxes.
pub static READS: AtomicBool = AtomicBool::new(true);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Command {
    /// Reply with this number.
    Echo(u64),
    /// Insert a row, in the fenced transaction that answers this mail.
    Write,
    /// Insert so many rows, each in a fenced transaction that answers nothing.
    WriteMany(u64),
}

pub async fn pass(tick: Tick) -> Result<(), BoxError> {
    while READS.load(Relaxed)
        && let Some(mail) = tick.try_receive().await?
    {
        match *mail.body() {
            Command::Echo(number) => mail.reply(number).await?,
            Command::Write => {
                let tx = writing(&tick).await?;
                mail.done_in(&tx).await?;
                tx.commit().await?;
            }
            Command::WriteMany(count) => {
                mail.done().await?;
                for _ in 0..count {
                    writing(&tick).await?.commit().await?;
                    HANDLED.fetch_add(1, Relaxed);
                }
                continue;
            }
        }
        HANDLED.fetch_add(1, Relaxed);
    }
    Ok(())
}

async fn writing(tick: &Tick) -> Result<Transaction, BoxError> {
    let tx = tick.transaction().await?;
    tx.execute(&tx.prepare_cached(INSERT).await?, &[&1i64]).await?;
    Ok(tx)
}
