//! What a replica keeps in memory of one of its claims.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use compact_str::CompactString;

use crate::Lease;
use crate::model::Token;
use crate::store::{Claim, Timings};
use crate::worker::limits::LimitClient;
use crate::worker::mail::{MailClient, Mailbox};

/// A claim that this replica holds, shared by the pool, the instance and its passes.
#[derive(Debug)]
pub struct HeldClaim {
    /// The row's kind.
    pub kind: Arc<str>,
    /// The row's key. One of up to 24 bytes needs no allocation.
    pub key: CompactString,
    /// The slot, unless the row has no limit.
    pub slot: Option<u32>,
    /// The claim's token.
    pub token: Token,
    /// The lease that keeps the claim.
    pub lease: Arc<Lease>,
    /// What is known of the row's mail. It stays empty on any slot but 0.
    pub mailbox: Mailbox,
    /// The way to the replica's permits.
    pub limits: LimitClient,
    // The instance writes the next three and the pool reads them, which saves a message per tick.
    pub(crate) ticks: AtomicU64,
    pub(crate) failures: AtomicU32,
    /// Whether a pass is running, or a worker is being built for a tick that is due.
    pub(crate) busy: AtomicBool,
    /// The instance sets this as each tick begins.
    pub(crate) is_regular_tick: AtomicBool,
    /// The pool sets this when the instance has stopped.
    pub(crate) given_up: AtomicBool,
    /// Whether the replica was sick in the kind, so that the first success must be reported.
    pub(crate) made_while_sick: bool,
    pub(crate) timings: Timings,
}

impl HeldClaim {
    /// Creates one for `claim`, which is on the row of this kind and key.
    pub fn new(
        kind: Arc<str>,
        key: &str,
        claim: &Claim,
        lease: Arc<Lease>,
        mail: MailClient,
        limits: LimitClient,
    ) -> Self {
        Self {
            kind,
            key: key.into(),
            slot: claim.slot,
            token: claim.token,
            lease,
            mailbox: Mailbox::new(mail),
            limits,
            ticks: AtomicU64::new(0),
            failures: AtomicU32::new(claim.past.failures),
            busy: AtomicBool::new(false),
            is_regular_tick: AtomicBool::new(false),
            given_up: AtomicBool::new(false),
            made_while_sick: false,
            timings: Timings::default(),
        }
    }

    /// Whether the running tick came from the `poll_rate` or a schedule's due time, and so answers no
    /// wake or mail. A tick that a test runs by hand is never such a one.
    pub fn is_regular_tick(&self) -> bool {
        self.is_regular_tick.load(Ordering::Relaxed)
    }

    /// Whether its instance has stopped, so that the claim is released or about to be.
    pub fn is_given_up(&self) -> bool {
        self.given_up.load(Ordering::Relaxed)
    }
}
