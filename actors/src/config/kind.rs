//! A kind's name and options.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::RetryPolicy;
use crate::model::{MANAGER_KIND, check_duration, check_kind, check_period};

/// A kind's name with its options. A plain name converts into one with the defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Kind {
    pub(crate) name: Arc<str>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) tick_retry: Option<RetryPolicy>,
    pub(crate) start_window: Duration,
    pub(crate) concurrency: Option<usize>,
    pub(crate) overlong_after: Option<Duration>,
    pub(crate) max_weight: Option<u64>,
    pub(crate) on_demand: Option<Duration>,
    pub(crate) set_aside_after: Option<u32>,
    pub(crate) pinned: bool,
    pub(crate) long_running: bool,
}

impl Kind {
    /// The kind of this name, with the default options.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self {
            name: name.as_ref().into(),
            timeout: None,
            tick_retry: None,
            start_window: Duration::from_secs(1),
            concurrency: None,
            overlong_after: None,
            max_weight: None,
            on_demand: None,
            set_aside_after: None,
            pinned: false,
            long_running: false,
        }
    }

    /// The kind's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Drops a pass that takes longer than this, counts a failure and rebuilds the worker. There
    /// is no time-out by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The wait after a failed pass, in place of the fleet's `tick_retry`.
    pub fn tick_retry(mut self, policy: RetryPolicy) -> Self {
        self.tick_retry = Some(policy);
        self
    }

    /// Spreads first ticks over this long, or over `poll_rate` if that is shorter. 1 s by default.
    pub fn start_window(mut self, window: Duration) -> Self {
        self.start_window = window;
        self
    }

    /// Runs at most this many passes of the kind at once on one replica. The others wait their
    /// turn, in order. There is no limit by default, and a long-running kind can have none.
    pub fn concurrency(mut self, passes: usize) -> Self {
        self.concurrency = Some(passes);
        self
    }

    /// Reports a pass that has run this long, and lets it go on. By default that is ten times
    /// `poll_rate`, but at least a minute and at most an hour.
    pub fn overlong_after(mut self, duration: Duration) -> Self {
        self.overlong_after = Some(duration);
        self
    }

    /// The most weight of this kind that the replica will claim, whatever happens to the others.
    /// Rows that fit nowhere wait. There is no ceiling by default.
    ///
    /// A row weighs 1 unless it is declared with more. Raising the weight of a row that runs here
    /// can take the replica over its ceiling, and stops nothing.
    pub fn max_weight(mut self, weight: u64) -> Self {
        self.max_weight = Some(weight);
        self
    }

    /// Never moves a running row to even the spread, nor to try it elsewhere when it fails. Free
    /// rows still go where there is room.
    pub fn pinned(mut self) -> Self {
        self.pinned = true;
        self
    }

    /// Says that a pass ends only on an error or when told to, as one that holds a websocket.
    ///
    /// Such a pass is told to stop when its row's config changes, too. It is never reported as
    /// overlong. A minute of running resets its failure streak, and `Tick::healthy` does so at once.
    pub fn long_running(mut self) -> Self {
        self.long_running = true;
        self
    }

    /// Runs a row only while it is in use. Mail to any key of the kind declares that row, also from SQL
    /// and while every replica is down. Once its mailbox has been empty for `idle`, the row is retired.
    /// Mail or a due timer brings it back, with its checkpoint.
    ///
    /// Only the mailbox decides this. While a row is held, it ticks at its `poll_rate` like any other.
    /// A row that mail declares has the default fields, so its config is `{}`.
    pub fn on_demand(mut self, idle: Duration) -> Self {
        self.on_demand = Some(idle);
        self
    }

    /// Sets mail or a cursor's row aside once this many tries at it have failed, or it has killed its
    /// holders, so that the rest goes on. An ask is refused instead. By default nothing overtakes it.
    ///
    /// A try counts if the pass returns an error, panics or times out, or the body cannot be read. An outage
    /// of the database, a handoff and a [`RetryAfter`](crate::RetryAfter) do not count. Once a row has
    /// 100 that were set aside in this way, the next one blocks it.
    pub fn set_aside_after(mut self, tries: u32) -> Self {
        self.set_aside_after = Some(tries);
        self
    }

    /// Whether the kind is [on demand](Self::on_demand).
    pub fn is_on_demand(&self) -> bool {
        self.on_demand.is_some()
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        check_kind(&self.name)?;
        if &*self.name == MANAGER_KIND {
            return Err("that kind is reserved".into());
        }
        check_duration("start_window", self.start_window, Duration::ZERO)?;
        self.timeout.map_or(Ok(()), |timeout| check_period("timeout", timeout))?;
        self.overlong_after.map_or(Ok(()), |after| check_period("overlong_after", after))?;
        self.on_demand.map_or(Ok(()), |idle| check_period("on_demand", idle))?;
        self.tick_retry.map_or(Ok(()), |policy| policy.check("tick_retry"))?;
        if self.max_weight == Some(0) {
            return Err("max_weight is 0, so no row would ever be claimed".into());
        }
        if self.set_aside_after == Some(0) {
            return Err("set_aside_after is 0; it must allow at least one try".into());
        }
        match self.concurrency {
            Some(0) => Err("concurrency is 0, so no pass would ever run".into()),
            Some(_) if self.long_running => {
                Err("it is long-running, so rows beyond its concurrency would never run".into())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn permits(&self) -> Option<Arc<Semaphore>> {
        self.concurrency.map(|n| Arc::new(Semaphore::new(n.min(Semaphore::MAX_PERMITS))))
    }
}

impl From<&str> for Kind {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<&String> for Kind {
    fn from(name: &String) -> Self {
        Self::new(name)
    }
}

impl From<String> for Kind {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}
