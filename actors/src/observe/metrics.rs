//! The metrics, labelled by kind and never by key. Without the feature they cost nothing.

use std::time::Duration;

#[cfg(feature = "metrics")]
use ::metrics::{Counter, Gauge, Histogram};
#[cfg(not(feature = "metrics"))]
use off::{Off as Counter, Off as Gauge, Off as Histogram};

use crate::Error;

/// Registers a metric with its description.
#[cfg(feature = "metrics")]
macro_rules! register {
    ($macro:ident, $describe:ident, $name:literal, $help:literal $(, $label:literal => $value:expr)*) => {{
        ::metrics::$describe!($name, $help);
        ::metrics::$macro!($name $(, $label => $value.to_owned())*)
    }};
}

#[cfg(not(feature = "metrics"))]
macro_rules! register {
    ($macro:ident, $describe:ident, $name:literal, $help:literal $(, $label:literal => $value:expr)*) => {{
        $(let _: &str = $value;)*
        off::Off
    }};
}

#[cfg(not(feature = "metrics"))]
mod off {
    pub(crate) struct Off;

    impl Off {
        pub(crate) fn increment(&self, _: u64) {}
        pub(crate) fn set(&self, _: f64) {}
        pub(crate) fn record(&self, _: std::time::Duration) {}
    }
}

pub(crate) struct ReplicaMetrics {
    pub(crate) renewed: Counter,
    pub(crate) renewal_failed: Counter,
    pub(crate) lease_lost: Counter,
    pub(crate) reconcile_duration: Histogram,
}

impl ReplicaMetrics {
    pub(crate) fn register() -> Self {
        let renewals = |outcome: &str| {
            register!(counter, describe_counter, "pgfleet_lease_renewals_total",
                "Attempts to renew the lease", "outcome" => outcome)
        };
        Self {
            renewed: renewals("renewed"),
            renewal_failed: renewals("failed"),
            lease_lost: register!(
                counter,
                describe_counter,
                "pgfleet_leases_lost_total",
                "Leases that expired or were given up"
            ),
            reconcile_duration: register!(
                histogram,
                describe_histogram,
                "pgfleet_reconcile_duration_seconds",
                "How long a reconcile took"
            ),
        }
    }
}

pub(crate) struct KindMetrics {
    pub(crate) instances: Gauge,
    pub(crate) backing_off: Gauge,
    pub(crate) won: Counter,
    pub(crate) declined: Counter,
    pub(crate) left: Counter,
    pub(crate) tick_duration: Histogram,
    pub(crate) tick_lateness: Histogram,
    pub(crate) tick_failures: Counter,
}

impl KindMetrics {
    pub(crate) fn register(kind: &str) -> Self {
        let claims = |outcome: &str| {
            register!(counter, describe_counter, "pgfleet_claims_total",
                "Claim attempts, one for each row", "kind" => kind, "outcome" => outcome)
        };
        Self {
            instances: register!(gauge, describe_gauge, "pgfleet_instances",
                "Rows that this replica holds", "kind" => kind),
            backing_off: register!(gauge, describe_gauge, "pgfleet_rows_backing_off",
                "Rows that this replica could run and does not hold", "kind" => kind),
            won: claims("won"),
            declined: claims("declined"),
            left: claims("left"),
            tick_duration: register!(histogram, describe_histogram,
                "pgfleet_tick_duration_seconds", "How long a pass took", "kind" => kind),
            tick_lateness: register!(histogram, describe_histogram,
                "pgfleet_tick_lateness_seconds", "How long after its time a pass began",
                "kind" => kind),
            tick_failures: register!(counter, describe_counter, "pgfleet_tick_failures_total",
                "Passes that failed, panicked or timed out", "kind" => kind),
        }
    }
}

/// The mail that one kind's workers get here.
pub(crate) struct MailMetrics {
    pub(crate) answered: Counter,
    pub(crate) refused: Counter,
    pub(crate) wait: Histogram,
}

impl MailMetrics {
    pub(crate) fn register(kind: &str) -> Self {
        let mail = |outcome: &str| {
            register!(counter, describe_counter, "pgfleet_mail_total",
                "Mail that workers have dealt with", "kind" => kind, "outcome" => outcome)
        };
        Self {
            answered: mail("answered"),
            refused: mail("refused"),
            wait: register!(histogram, describe_histogram, "pgfleet_mail_wait_seconds",
                "How long after it was sent a pass took mail", "kind" => kind),
        }
    }
}

/// The permits of shared limits. Each is looked up when it is used, as limits come and go.
pub(crate) struct LimitMetrics;

impl LimitMetrics {
    pub(crate) fn count(limit: &str, outcome: &str) {
        register!(counter, describe_counter, "pgfleet_permits_total",
            "Permits that were asked for here", "limit" => limit, "outcome" => outcome)
        .increment(1);
    }

    pub(crate) fn record_wait(limit: &str, waited: Duration) {
        register!(histogram, describe_histogram, "pgfleet_permit_wait_seconds",
            "How long a caller waited for its permit", "limit" => limit)
        .record(waited);
    }

    pub(crate) fn count_pause(limit: &str) {
        register!(counter, describe_counter, "pgfleet_limit_pauses_total",
            "Pauses that were asked for here", "limit" => limit)
        .increment(1);
    }
}

/// The asks that are sent from here. They have no label for the kind, as a caller may name any.
pub(crate) struct AskMetrics {
    answered: Counter,
    refused: Counter,
    no_answer: Counter,
    failed: Counter,
    duration: Histogram,
}

impl AskMetrics {
    pub(crate) fn register() -> Self {
        let asks = |outcome: &str| {
            register!(counter, describe_counter, "pgfleet_asks_total",
                "Asks that were sent from here", "outcome" => outcome)
        };
        Self {
            answered: asks("answered"),
            refused: asks("refused"),
            no_answer: asks("no_answer"),
            failed: asks("failed"),
            duration: register!(
                histogram,
                describe_histogram,
                "pgfleet_ask_duration_seconds",
                "How long an ask took, whatever its outcome"
            ),
        }
    }

    pub(crate) fn record(&self, error: Option<&Error>, took: Duration) {
        let outcome = match error {
            None | Some(Error::UnreadableReply(_)) => &self.answered,
            Some(Error::Refused(_)) => &self.refused,
            Some(Error::NoAnswer { .. }) => &self.no_answer,
            Some(_) => &self.failed,
        };
        outcome.increment(1);
        self.duration.record(took);
    }
}
