//! A kind's name and options.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::RetryPolicy;
use crate::model::{MANAGER_KIND, check_duration, check_kind, check_period};

/// A kind's name with its options. A plain name converts into one with the defaults, so `Builder::worker` and
/// `Builder::worker_fn` take either. No duration may exceed 366 days.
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

    /// Drops a pass or a constructor that takes longer than this, counts a failure and rebuilds the worker. There is
    /// no time-out by default, and then nothing limits a pass's own statements.
    ///
    /// A wait for a permit does not count, nor does time for which the pass is paused under
    /// [`crash_grace`](crate::ManagerConfig::crash_grace).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The wait after a failed pass, in place of the fleet's `tick_retry`.
    pub fn tick_retry(mut self, policy: RetryPolicy) -> Self {
        self.tick_retry = Some(policy);
        self
    }

    /// Spreads the first ticks of newly claimed rows over this long, or over `poll_rate` if that is shorter. 1 s by
    /// default. On a replica with thousands of the kind's rows, up to 16 tick together.
    pub fn start_window(mut self, window: Duration) -> Self {
        self.start_window = window;
        self
    }

    /// Runs at most this many passes of the kind at once on one replica. The others wait their
    /// turn, in order. There is no limit by default, and a long-running kind can have none.
    ///
    /// A pass that waits for a permit keeps its place. To bound calls across the fleet, use
    /// [`SetLimit::at_once`](crate::messages::SetLimit::at_once) instead.
    pub fn concurrency(mut self, passes: usize) -> Self {
        self.concurrency = Some(passes);
        self
    }

    /// Logs a warning and marks the row as stuck once a pass or a constructor has run this long, and lets it go on.
    /// By default that is ten times `poll_rate`, but at least a minute and at most an hour.
    pub fn overlong_after(mut self, duration: Duration) -> Self {
        self.overlong_after = Some(duration);
        self
    }

    /// The replica's ceiling: the most weight of this kind that it will claim, whatever happens to the others. It is
    /// at least 1, and is not divided by the replica's size. There is no ceiling by default.
    ///
    /// Rows that fit nowhere wait. No row is moved to make room for one, so a heavy row can wait although the
    /// replicas together have room for it.
    ///
    /// A row weighs 1 unless it is declared with more. Raising the weight of a row that runs here can take the
    /// replica over its ceiling. That stops nothing, but the replica claims no more until it is under again.
    pub fn max_weight(mut self, weight: u64) -> Self {
        self.max_weight = Some(weight);
        self
    }

    /// Never moves a running row to even the spread, nor to try it elsewhere when it fails. So the first replica to
    /// start keeps the rows until it stops. Free rows still go where there is room.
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

    /// Runs a row only while it is in use. Mail to any key of the kind declares that row. Once its mailbox has been
    /// empty for `idle`, from 1 ms to 366 days, the row is [retired](crate::messages::Retire). Mail or a due timer
    /// brings it back, with its checkpoint. A kind of schedules cannot be on demand, nor can one with `rows_from`.
    ///
    /// A kind stops being on demand once live replicas run it and none of them has it so. Its retired rows then stay
    /// retired until they are declared.
    ///
    /// # Starting
    ///
    /// - Any sender can declare a row, also from SQL and while every replica is down, once one replica with the kind
    ///   has started. Each key that gets mail leaves a retired row, so check keys that come from outside.
    /// - A new row has the root scope, a `poll_rate` of 1 s and the config `{}`. To give it other fields, declare it.
    ///   It keeps them through its retirements.
    /// - If a constraint or a trigger of yours keeps a row from coming back, its senders get that error, and its
    ///   timers are set aside as they fall due.
    /// - A message for the whole kind, such as `Suspend::kind`, reaches only the rows that are not retired, and mail
    ///   still starts others.
    /// - `pgfleet check` gives a row 5 s to start, and does not mind a kind whose rows are all retired.
    ///
    /// # Retiring
    ///
    /// - Only the mailbox decides. While a row is held, it ticks at its `poll_rate` like any other, and a pass that
    ///   is running when the time is up is told to stop. The time starts again after a handoff.
    /// - A row with waiting mail is not retired, by hand either. Timers that are not due, and set-aside mail, do not
    ///   keep a row.
    /// - A row that nobody runs, such as a suspended one, is not retired, nor is one with no limit.
    /// - A timer that falls due during a retirement waits for the next reconcile, up to a second.
    ///
    /// # Sending in a transaction
    ///
    /// A sender locks the row until it commits. That holds up a removal or a retirement, and if it brought the row
    /// back, other senders to that row. Two transactions that each send to several rows that are not running should
    /// do so in the same order, or they may deadlock.
    ///
    /// Above `READ COMMITTED`, mail that meets a retirement waits for the next reconcile. A sender gets a
    /// serialization failure if another transaction has declared the row, or brought it back, since its snapshot.
    pub fn on_demand(mut self, idle: Duration) -> Self {
        self.on_demand = Some(idle);
        self
    }

    /// Sets a message, which is mail or a cursor's row, aside once this many tries at it have failed, so that the
    /// rest goes on. An ask is refused instead. By default nothing overtakes such a message, so in a rolling deploy,
    /// a command that only the later version can read waits for a holder of that version. `docs/mail.md` shows how to
    /// send a message again.
    ///
    /// Once a row has 100 that were set aside in this way, the next one blocks it until you have dealt with some. So
    /// a bug that fails on everything does not set a whole table aside.
    ///
    /// # What counts as a try
    ///
    /// A try counts if the pass returns an error, panics or times out, or the body cannot be read. These do not
    /// count:
    ///
    /// - an outage of the database, a deadlock, a serialization failure or a statement's time-out;
    /// - a handoff, or a time-out of a pass that had handled other messages first;
    /// - an ask to another row that is suspended, unserved or does not answer;
    /// - an error that is, or wraps, a [`RetryAfter`](crate::RetryAfter).
    ///
    /// pgfleet knows the errors of tokio-postgres and sqlx, also through anyhow, and inside your own error if its
    /// `source` leads to them.
    ///
    /// # Finding the message in a batch
    ///
    /// With or without this option, a batch that fails is followed by smaller ones, so the messages before the bad
    /// one are handled. A mailbox gives the batch again one mail at a time: the next comes once the pass has answered
    /// one, or has kept it for a minute with no transaction open. A cursor halves the batch, which takes 15 calls for
    /// 10,000 rows.
    ///
    /// # A cursor's rows
    ///
    /// A cursor sets a copy of its row aside, in the transaction that moves past it. If an operator asks for that, it
    /// does so at its next tick. Pruning cannot take the copy, and a later change to the table's row does not reach
    /// it. The copy is mail, whose body has the row's `id`, and the `row` as JSON text. The `pgfleet mail` commands
    /// take either id, and the handler gets a copy that is sent again as a batch of one. A cursor refuses any other
    /// mail.
    ///
    /// On a sharded cursor, later rows with the same shard value are set aside behind it. They follow by themselves,
    /// in order, once it has been replayed or dropped, and `--all` leaves them to do so. If 10,000 wait in this way,
    /// the shard fails until you have dealt with them. `reshard` refuses to run while a shard has copies.
    ///
    /// # A message that kills the process
    ///
    /// A handler may abort its process or use up its memory, and the next holder would die too. So pgfleet looks for
    /// that message, at no cost to messages that no crash has held up.
    ///
    /// | After crash | The messages that were waiting |
    /// | --- | --- |
    /// | 1 | Each try at them is recorded before it begins. |
    /// | 2 | Those that were recorded, up to 100 mails of a row or a cursor's batch, are tried one at a time, while their replica makes no other recorded try. |
    /// | 3 | The one that was under way gets no further try. With this option it is set aside, and without it the row fails. |
    ///
    /// `pgfleet mail resend KIND KEY ID` asks for one more try. `pgfleet check` fails while replicas keep dying, and
    /// names the rows that they all held.
    ///
    /// Any loss of a lease counts as a crash. So a good message can be blamed, if its holders are killed or cut off
    /// three times running, the last time during its try alone. Such a try keeps the others waiting for at most five
    /// minutes, and a crash after that is not put down to it.
    pub fn set_aside_after(mut self, tries: u32) -> Self {
        self.set_aside_after = Some(tries);
        self
    }

    /// Whether the kind is [on demand](Self::on_demand).
    #[doc(hidden)]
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
