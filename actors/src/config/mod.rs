//! A replica's timings.

pub(crate) mod kind;
pub(crate) mod retry;

use std::time::Duration;

use crate::RetryPolicy;
use crate::model::{check_duration, check_period};

/// The timings of a replica, for `Builder::config`. Each method says what its default is. No duration may exceed 366
/// days.
///
/// These deadlines are fixed. [`RowMessage`](crate::messages::RowMessage) has those of control messages.
///
/// | What | Deadline |
/// | --- | --- |
/// | One of the library's statements | 10 s |
/// | A lease renewal | A sixth of the TTL, and at most 10 s |
/// | `commit`, and each other call of a fenced transaction that sends a statement | 30 s each |
/// | Borrowing a connection for a pass | 30 s in which no pass got one, or the time-out of the app's own pool |
/// | `Fleet::locate` | 5 s for a connection and 5 s for the answer. A connection that is broken or silent is replaced once. |
/// | A pass's own statements | None, unless its kind has a [`timeout`](crate::Kind::timeout) |
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct ManagerConfig {
    pub(crate) instance_ttl: Duration,
    pub(crate) crash_grace: Option<Duration>,
    pub(crate) reconcile_interval: Duration,
    pub(crate) claim_retry: RetryPolicy,
    pub(crate) tick_retry: RetryPolicy,
    pub(crate) database_retry: RetryPolicy,
    pub(crate) jitter_fraction: f64,
    pub(crate) rebalance_delay: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) history_retention: Duration,
}

impl Default for ManagerConfig {
    fn default() -> Self {
        let secs = Duration::from_secs;
        Self {
            instance_ttl: secs(30),
            crash_grace: None,
            reconcile_interval: secs(1),
            claim_retry: RetryPolicy::new(secs(1), secs(30)),
            tick_retry: RetryPolicy::new(secs(1), secs(300)),
            database_retry: RetryPolicy::new(Duration::from_millis(100), secs(5)),
            jitter_fraction: 0.1,
            rebalance_delay: secs(10),
            drain_timeout: secs(25),
            history_retention: secs(24 * 3600),
        }
    }
}

impl ManagerConfig {
    /// How long the replica's lease lasts without a renewal, and so how long its rows wait after
    /// a crash, unless it has a [`crash_grace`](Self::crash_grace). 30 s by default, and at least 100 ms.
    pub fn instance_ttl(mut self, ttl: Duration) -> Self {
        self.instance_ttl = ttl;
        self
    }

    /// Lets other replicas end this one's lease once its session has been closed for `grace`, so that after a crash
    /// its rows do not wait for the TTL. The *session* is the connection on which it renews its lease. It is off by
    /// default, and must be at least 100 ms and shorter than `instance_ttl`.
    ///
    /// Set it on every replica. One without it keeps its lease for the whole TTL, and ends no other's early. The
    /// grace that applies is that of the replica whose session closed.
    ///
    /// | Event | Result |
    /// | --- | --- |
    /// | The process dies | Its rows move within the grace, plus one `reconcile_interval` and 0.5 s. The history has them as `expired`, with the reason `session closed`. |
    /// | It reconnects within the grace | Its passes pause until then. No row moves, and no worker is rebuilt. |
    /// | It does not | Its passes stay paused, and its rows move. Once it reaches the database, it drops its workers and joins again. |
    /// | Postgres restarts, or a proxy that all share does | All passes pause, and no lease ends early. But if the proxy's machine dies and its sessions linger, a replica that is slow to come back can lose its lease when they end. |
    /// | It is frozen, or its network goes silent | Its rows wait for the TTL. Its passes pause once two renewals in a row get no answer, or TCP gives up after about 20 s. |
    /// | It connects through a pooler | It logs one warning, and the setting has no effect. |
    ///
    /// A paused pass is not polled, and gets no signal. It keeps its connections and its open transaction. The time
    /// does not count towards its kind's `timeout`, but its own timers keep running.
    ///
    /// A replica ends another's lease only if it saw that session open, and has kept its own ever since. If none
    /// has, as when a process dies within one `reconcile_interval` of its start, the rows wait for the TTL. A standby
    /// ends leases too, but takes over only at its next attempt, so lower [`RunnerConfig::retry_delay`] as well.
    ///
    /// For a takeover in under a second, set this and `reconcile_interval` to 250 ms, which costs about 4 statements
    /// a second. Where a session can be closed on the server's side only, make the grace three times that interval:
    /// the holder notices at its next reconcile, and until then its passes may run beside the next holder's. Their
    /// fenced writes still cannot commit.
    ///
    /// It costs each replica one advisory lock, and a standby one statement each `reconcile_interval`.
    pub fn crash_grace(mut self, grace: Duration) -> Self {
        self.crash_grace = Some(grace);
        self
    }

    /// The time between two reconciles when no notification comes. 1 s by default.
    pub fn reconcile_interval(mut self, interval: Duration) -> Self {
        self.reconcile_interval = interval;
        self
    }

    /// The wait before trying again to claim a row that other replicas hold. From 1 s to 30 s by default.
    pub fn claim_retry(mut self, policy: RetryPolicy) -> Self {
        self.claim_retry = policy;
        self
    }

    /// The wait after a failed pass, unless the row's `poll_rate` is longer or its kind has a
    /// policy of its own. From 1 s to 5 min by default.
    /// A constructor that fails while no tick is due is tried again after this wait, however long the `poll_rate` is.
    pub fn tick_retry(mut self, policy: RetryPolicy) -> Self {
        self.tick_retry = policy;
        self
    }

    /// The wait after a reconcile or another of the library's statements failed. From 100 ms to
    /// 5 s by default.
    pub fn database_retry(mut self, policy: RetryPolicy) -> Self {
        self.database_retry = policy;
        self
    }

    /// How far waits vary to either side, so that replicas do not act in step. At least 0 and
    /// below 1; 0.1 by default.
    pub fn jitter_fraction(mut self, fraction: f64) -> Self {
        self.jitter_fraction = fraction;
        self
    }

    /// How long no replica may have joined or left before running rows move to even the load. 10 s by default.
    ///
    /// Every replica must also have renewed its lease after that wait, and at least twice since it joined. With the
    /// defaults, rows move 20 to 25 s after a replica joins. So a replica that keeps crashing takes no running rows
    /// from the healthy ones, though no rows move for balance while it keeps restarting. It can claim rows that have
    /// no holder, and each crash leaves those waiting until its lease expires.
    ///
    /// A row moves, also between replicas of different scopes, if that lowers the higher of the two replicas' loads
    /// in its kind. Its pass ends first, and a long-running one is cancelled. Each move must help by itself, so two
    /// rows are never swapped, and with a few heavy rows the result may not be the most even one. If a kind cannot be
    /// spread more evenly, its rows are placed so as to even out the replicas' total numbers of rows.
    ///
    /// A row with no holder does not wait for this delay. It goes to the eligible replica that would then have the
    /// lowest load, and if that one has not claimed it within 2 s, any with room may. Heavy rows are assigned first.
    /// Rows that were declared together, such as a cursor's shards, go to the replicas in turn, unless more than
    /// 1,000 rows of the kind are being shared out at once.
    pub fn rebalance_delay(mut self, delay: Duration) -> Self {
        self.rebalance_delay = delay;
        self
    }

    /// How long a pass may go on after it is told to stop, or a constructor after its config has changed, before it
    /// is dropped. 25 s by default, which is inside Kubernetes' grace period. A worker with the new config is then
    /// built, and gets the tick that was due.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.drain_timeout = timeout;
        self
    }

    /// How long the history of claims is kept. 24 hours by default. Among replicas that differ,
    /// the longest applies, until a day after its last replica was active.
    pub fn history_retention(mut self, retention: Duration) -> Self {
        self.history_retention = retention;
        self
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        check_duration("instance_ttl", self.instance_ttl, Duration::from_millis(100))?;
        if let Some(grace) = self.crash_grace {
            check_duration("crash_grace", grace, Duration::from_millis(100))?;
            let ttl = self.instance_ttl;
            if grace >= ttl {
                return Err(format!(
                    "crash_grace is {grace:?}; it must be shorter than instance_ttl, which is {ttl:?}"
                ));
            }
        }
        check_period("reconcile_interval", self.reconcile_interval)?;
        self.claim_retry.check("claim_retry")?;
        self.tick_retry.check("tick_retry")?;
        self.database_retry.check("database_retry")?;
        check_duration("rebalance_delay", self.rebalance_delay, Duration::ZERO)?;
        check_duration("drain_timeout", self.drain_timeout, Duration::ZERO)?;
        check_duration("history_retention", self.history_retention, Duration::ZERO)?;
        let jitter = self.jitter_fraction;
        if !(0.0..1.0).contains(&jitter) {
            return Err(format!("jitter_fraction is {jitter}; it must be at least 0 and below 1"));
        }
        Ok(())
    }
}

/// How a replica runs under its scope's manager row.
///
/// That row has no limit until someone gives it a target. Replicas beyond the target stand by.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct RunnerConfig {
    pub(crate) retry_delay: Duration,
}

impl Default for RunnerConfig {
    fn default() -> Self {
        Self { retry_delay: Duration::from_secs(30) }
    }
}

impl RunnerConfig {
    /// The longest that a standby waits between two attempts on the manager row. 30 s by default.
    pub fn retry_delay(mut self, delay: Duration) -> Self {
        self.retry_delay = delay;
        self
    }

    pub(crate) fn policy(&self) -> RetryPolicy {
        RetryPolicy::new(self.retry_delay, self.retry_delay)
    }
}
