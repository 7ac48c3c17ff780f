//! How large and how long the cases are.

use std::time::Duration;

pub struct Size {
    pub repetitions: usize,
    /// Whether to measure the figures that take minutes of waiting each.
    pub has_slow_figures: bool,
    /// Saves starting a server for each fleet, but mixes up their CPU times.
    pub shares_server: bool,
    /// The rows of the three idle fleets. The last is also the size of the other cases.
    pub rows: [u64; 3],
    /// The replicas of the fleet that is compared with three.
    pub many_replicas: usize,
    pub poll_rate: Duration,
    /// A backoff that reaches its cap sooner than the shipped one.
    pub claim_retry: Option<(Duration, Duration)>,
    /// Three idle windows span five minutes, so that they hold each replica's audit of its rows.
    pub idle_window: Duration,
    /// The peer has no cycle longer than its claims'.
    pub peer_window: Duration,
    /// The window of the cases that measure speed.
    pub busy_window: Duration,
    /// A whole number of the runs of a `rows_from` query.
    pub query_window: Duration,
    /// How many turns the kinds of writer take in such a window, so that all meet the same disk.
    pub turns: u32,
    /// How often each statement runs on a table. Postgres caches a plan after five runs.
    pub plan_rounds: usize,
    /// The rows that get mail, and the cursors.
    pub mailboxes: u64,
    /// The schedules' expression, and the time between its firings.
    pub schedule: (&'static str, Duration),
    /// The rows of the fleets in `scenarios`.
    pub scenario_rows: u32,
    pub churn: Duration,
    pub churn_rows: u64,
}

impl Size {
    pub const FULL: Self = Self {
        repetitions: 3,
        has_slow_figures: true,
        shares_server: false,
        rows: [990, 9_630, 100_000],
        many_replicas: 30,
        poll_rate: Duration::from_secs(1),
        claim_retry: None,
        idle_window: Duration::from_secs(100),
        peer_window: Duration::from_secs(30),
        busy_window: Duration::from_secs(5),
        query_window: Duration::from_secs(12),
        turns: 5,
        plan_rounds: 8,
        mailboxes: 1_000,
        schedule: ("* * * * *", Duration::from_secs(60)),
        scenario_rows: 1_000,
        churn: Duration::from_secs(20 * 60),
        churn_rows: 2_000,
    };

    pub const SHORT: Self = Self {
        has_slow_figures: false,
        idle_window: Duration::from_secs(30),
        schedule: ("*/15 * * * * *", Duration::from_secs(15)),
        ..Self::FULL
    };

    pub const QUICK: Self = Self {
        repetitions: 1,
        has_slow_figures: true,
        shares_server: true,
        rows: [9, 30, 90],
        many_replicas: 5,
        poll_rate: Duration::from_millis(50),
        claim_retry: Some((Duration::from_millis(5), Duration::from_millis(150))),
        // An idle fleet sends no statement between its reconciles.
        idle_window: Duration::from_secs(2),
        peer_window: Duration::from_millis(400),
        busy_window: Duration::from_millis(150),
        query_window: Duration::from_millis(400),
        turns: 1,
        plan_rounds: 1,
        mailboxes: 5,
        schedule: ("* * * * * *", Duration::from_secs(1)),
        scenario_rows: 100,
        churn: Duration::from_secs(1),
        churn_rows: 30,
    };

    pub fn most_rows(&self) -> u64 {
        self.rows[2]
    }

    pub fn schedules(&self) -> u64 {
        self.mailboxes * 10
    }

    /// The share of the ticks due in `elapsed` that were delivered, in percent.
    pub fn delivered(&self, ticks: u64, rows: u64, elapsed: Duration) -> f64 {
        100.0 * ticks as f64 / (rows as f64 * elapsed.div_duration_f64(self.poll_rate))
    }
}
