//! A failed pass, boiled down to what can be logged and stored.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::BoxError;
use super::cause::{chain, describe_chain};
use super::secrets::mask;
use crate::model::LONGEST;
use crate::trace::TraceId;

/// The most bytes of an error's text that are kept.
const MOST_BYTES: usize = 2000;

/// An error that names its own earliest retry, as after an HTTP 429.
///
/// Return it from a pass, or as the source of another error. The row does not tick before that
/// time, even if it is woken or changes hands. With a target above 1 this binds one slot, and
/// with no limit, one claim.
#[derive(Debug)]
pub struct RetryAfter(Delayed);

/// The source of a [`RetryAfter`]. anyhow hides the type of the error that it wraps, but not its source.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
struct Delayed {
    delay: Duration,
    #[source]
    cause: BoxError,
}

impl RetryAfter {
    /// Fails with `cause`, and asks for no tick within `delay`.
    pub fn new(delay: Duration, cause: impl Into<BoxError>) -> Self {
        Self(Delayed { delay, cause: cause.into() })
    }

    /// How long the row waits at least.
    pub fn delay(&self) -> Duration {
        self.0.delay
    }
}

impl fmt::Display for RetryAfter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "retry after {:?}", self.delay())
    }
}

impl Error for RetryAfter {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

/// What a pass has failed of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An error or a panic, which what it was handling may have caused.
    Own,
    /// An outage, or an error that names its retry time.
    Passing,
    /// The kind's time-out.
    TimeOut,
}

impl Fault {
    /// `is_outage` judges each error in the chain that is not of this crate, such as a driver's.
    pub fn of(
        error: &(dyn Error + 'static),
        is_outage: impl Fn(&(dyn Error + 'static)) -> bool,
    ) -> Self {
        use crate::Error::*;
        let passes = |error: &(dyn Error + 'static)| match error.downcast_ref::<crate::Error>() {
            Some(own) if own.is_retryable() => true,
            Some(Stopped | ClaimLost | Cancelled(_) | AlreadyAnswered) => true,
            // Another row is down or behind.
            Some(NoAnswer { .. } | NoAnswerPoolHeld { .. } | Unserved { .. }) => true,
            Some(Suspended { .. } | MailboxFull { .. }) => true,
            Some(_) => false,
            None => error.is::<Delayed>() || is_outage(error),
        };
        if chain(error).any(passes) { Self::Passing } else { Self::Own }
    }
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) message: Arc<str>,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) fault: Fault,
    /// The trace of the job that failed.
    pub(crate) trace_id: Option<TraceId>,
}

impl Failure {
    pub(crate) fn new(message: &str) -> Self {
        Self {
            message: clean(message).into(),
            retry_after: None,
            fault: Fault::Own,
            trace_id: None,
        }
    }

    pub(crate) fn from_error(error: &(dyn Error + 'static)) -> Self {
        let delay =
            chain(error).find_map(|error| error.downcast_ref().map(|found: &Delayed| found.delay));
        let retry_after = delay.map(|delay| delay.min(LONGEST));
        Self { retry_after, ..Self::new(&describe_chain(error)) }
    }
}

/// One bounded line, without control characters or secrets.
pub(crate) fn clean(text: &str) -> String {
    let mut line = String::new();
    for c in mask(text).chars() {
        if line.len() >= MOST_BYTES {
            line.push('…');
            break;
        }
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("sync failed")]
    struct Outer(#[source] RetryAfter);

    #[test]
    fn a_retry_time_and_the_cause_are_found_down_the_chain() {
        let failure = Failure::from_error(&Outer(RetryAfter::new(Duration::from_secs(9), "429")));
        assert_eq!(&*failure.message, "sync failed: retry after 9s: 429");
        assert_eq!(failure.retry_after, Some(Duration::from_secs(9)));
    }

    #[test]
    fn an_endless_retry_time_is_cut_to_the_longest_wait() {
        let failure = Failure::from_error(&RetryAfter::new(Duration::MAX, "never"));
        assert_eq!(failure.retry_after, Some(LONGEST));
    }

    #[test]
    fn the_text_is_one_bounded_line_without_passwords() {
        assert_eq!(clean("a\0\n\x1b[0m"), "a\\u{0}\\n\\u{1b}[0m");
        assert_eq!(clean("at amqp://me:s@cret@host/q now"), "at amqp://***@host/q now");
        assert!(clean(&"é".repeat(100_000)).len() < MOST_BYTES + 16);
    }
}
