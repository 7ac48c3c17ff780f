//! A failed pass, boiled down to what can be logged and stored.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::BoxError;
use crate::row::LONGEST;

/// The most bytes of an error's text that are kept.
const MOST_BYTES: usize = 2000;

/// An error that names its own earliest retry, as after an HTTP 429.
///
/// Return it from a pass, or as the source of another error. The row does not tick before that
/// time, even if it is woken or changes hands. With a target above 1 this binds one slot, and
/// with no limit, one claim.
#[derive(Debug)]
pub struct RetryAfter {
    delay: Duration,
    cause: BoxError,
}

impl RetryAfter {
    /// Fails with `cause`, and asks for no tick within `delay`.
    pub fn new(delay: Duration, cause: impl Into<BoxError>) -> Self {
        Self { delay, cause: cause.into() }
    }

    /// How long the row waits at least.
    pub fn delay(&self) -> Duration {
        self.delay
    }
}

impl fmt::Display for RetryAfter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "retry after {:?}", self.delay)
    }
}

impl Error for RetryAfter {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.cause)
    }
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) message: Arc<str>,
    pub(crate) retry_after: Option<Duration>,
}

impl Failure {
    pub(crate) fn new(message: &str) -> Self {
        Self { message: clean(message).into(), retry_after: None }
    }

    /// Reads the whole chain of sources: a driver's error often says nothing by itself.
    ///
    /// A cause is left out if the error before it has quoted it, either as it displays itself or as
    /// `describe` words it. The latter covers that cause's own sources too.
    pub(crate) fn from_error(
        error: &(dyn Error + 'static),
        describe: impl Fn(&(dyn Error + 'static)) -> Option<String>,
    ) -> Self {
        let mut text = String::new();
        let mut retry_after = None;
        for error in std::iter::successors(Some(error), |&error| error.source()).take(16) {
            retry_after = retry_after.or(error.downcast_ref().map(RetryAfter::delay));
            if describe(error).is_some_and(|quoted| text.contains(&quoted)) {
                break;
            }
            let part = error.to_string();
            if !text.ends_with(&part) {
                text += if text.is_empty() { "" } else { ": " };
                text += &part;
            }
        }
        Self { retry_after: retry_after.map(|delay| delay.min(LONGEST)), ..Self::new(&text) }
    }
}

/// One bounded line, without control characters or the passwords in URLs.
pub(crate) fn clean(text: &str) -> String {
    let mut line = String::new();
    for c in
        text.split_inclusive(char::is_whitespace).map(hide_password).collect::<String>().chars()
    {
        if line.len() >= MOST_BYTES {
            line.push('…');
            break;
        }
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

fn hide_password(word: &str) -> String {
    let hidden = || {
        let (scheme, rest) = word.split_once("://")?;
        let (credentials, place) = rest.rsplit_once('@')?;
        let (user, _) = credentials.split_once(':')?;
        Some(format!("{scheme}://{user}:***@{place}"))
    };
    hidden().unwrap_or_else(|| word.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("sync failed")]
    struct Outer(#[source] RetryAfter);

    #[test]
    fn a_retry_time_and_the_cause_are_found_down_the_chain() {
        let failure =
            Failure::from_error(&Outer(RetryAfter::new(Duration::from_secs(9), "429")), |_| None);
        assert_eq!(&*failure.message, "sync failed: retry after 9s: 429");
        assert_eq!(failure.retry_after, Some(Duration::from_secs(9)));
    }

    #[test]
    fn an_endless_retry_time_is_cut_to_the_longest_wait() {
        let failure = Failure::from_error(&RetryAfter::new(Duration::MAX, "never"), |_| None);
        assert_eq!(failure.retry_after, Some(LONGEST));
    }

    #[test]
    fn the_text_is_one_bounded_line_without_passwords() {
        assert_eq!(clean("a\0\n\x1b[0m"), "a\\u{0}\\n\\u{1b}[0m");
        assert_eq!(clean("at amqp://me:s@cret@host/q now"), "at amqp://me:***@host/q now");
        assert!(clean(&"é".repeat(100_000)).len() < MOST_BYTES + 16);
    }
}
