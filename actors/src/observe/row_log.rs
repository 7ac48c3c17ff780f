//! Bounds the log lines about single rows, so that thousands of rows that fail at once neither bury
//! the log nor block the actors on it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// How many lines on each topic are written in one period.
const LINES: u32 = 20;

/// A period begins with the first line on a topic.
const PERIOD: Duration = Duration::from_secs(10);

/// What a line is about. Each topic is counted apart, so that a flood of one hides no other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Topic {
    PassFailed,
    Recovered,
    Overlong,
    PassDropped,
    TransactionDropped,
    HookDropped,
    HookFailed,
    MailSetAside,
}

impl Topic {
    pub(crate) fn message(self) -> &'static str {
        match self {
            Self::PassFailed => "a pass failed",
            Self::Recovered => "a failing row has recovered",
            Self::Overlong => "a pass is running far too long",
            Self::PassDropped => "dropping a pass that did not end in time",
            Self::TransactionDropped => {
                "a pass returned Ok without committing the transaction that had its checkpoint or its \
                 answers, so they were rolled back; end it with commit() or rollback()"
            }
            Self::HookDropped => "dropping a stop hook that did not end in time",
            Self::HookFailed => "the stop hook failed",
            Self::MailSetAside => "mail was set aside; see `pgfleet mail list`",
        }
    }
}

/// Logs a line about one row: at `$level` if the topic has lines left, and otherwise at DEBUG.
macro_rules! log_row {
    ($level:ident, $replica:expr, $topic:expr, $($fields:tt)+) => {{
        let topic: $crate::observe::row_log::Topic = $topic;
        if $replica.row_log.admits(topic) {
            tracing::$level!($($fields)+, "{}", topic.message());
        } else {
            tracing::debug!($($fields)+, "{}", topic.message());
        }
    }};
}

pub(crate) use log_row;

/// Counts one replica's lines about single rows.
pub(crate) struct RowLog {
    replica: String,
    /// At most one for each topic.
    periods: RefCell<Vec<Period>>,
}

struct Period {
    topic: Topic,
    ends: Instant,
    lines: u32,
}

impl RowLog {
    pub(crate) fn new(replica: String) -> Rc<Self> {
        Rc::new(Self { replica, periods: RefCell::default() })
    }

    /// Counts a line, and returns whether to write it.
    pub(crate) fn admits(self: &Rc<Self>, topic: Topic) -> bool {
        let now = Instant::now();
        self.close_periods(now);
        let mut periods = self.periods.borrow_mut();
        let Some(period) = periods.iter_mut().find(|period| period.topic == topic) else {
            periods.push(Period { topic, ends: now + PERIOD, lines: 1 });
            return true;
        };
        period.lines = period.lines.saturating_add(1);
        // The count of what was left out must be written even if no other line follows.
        if period.lines == LINES + 1 {
            let (this, ends) = (self.clone(), period.ends);
            tokio::task::spawn_local(async move {
                sleep_until(ends).await;
                this.close_periods(ends);
            });
        }
        period.lines <= LINES
    }

    /// Writes the counts that are still owed, for a replica that ends.
    pub(crate) fn flush(&self) {
        self.close_periods(Instant::now() + PERIOD);
    }

    /// Ends the periods that are over by `now`, and says how many lines each left out.
    fn close_periods(&self, now: Instant) {
        let over: Vec<_> =
            self.periods.borrow_mut().extract_if(.., |period| period.ends <= now).collect();
        for Period { topic, lines, .. } in over.into_iter().filter(|period| period.lines > LINES) {
            let (replica, left_out, like) = (&*self.replica, lines - LINES, topic.message());
            if topic == Topic::Recovered {
                tracing::info!(
                    replica,
                    left_out,
                    like,
                    "left lines about more rows out of the log"
                );
            } else {
                tracing::warn!(
                    replica,
                    left_out,
                    like,
                    "left lines about more rows out of the log"
                );
            }
        }
    }
}
