//! Polling for a state that should come.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

/// Long enough for a loaded machine. Only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Polls `look` until `wanted` accepts what it sees, and returns that. On a time-out it panics with
/// the last state seen.
pub async fn eventually<T: Debug>(
    what: &str,
    mut look: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> T {
    let deadline = Instant::now() + DEADLINE;
    let mut last = None;
    while Instant::now() < deadline {
        match timeout_at(deadline, look()).await {
            Ok(state) if wanted(&state) => return state,
            Ok(state) => last = Some(state),
            Err(_) => break,
        }
        sleep(Duration::from_millis(20)).await;
    }
    match last {
        Some(state) => panic!("waited {DEADLINE:?} for {what}; last saw {state:#?}"),
        None => panic!("waited {DEADLINE:?} for {what}; the first look never returned"),
    }
}

/// Polls `look` until it sees `expected`.
pub async fn eventually_eq<T: Debug + PartialEq<E>, E: Debug>(
    what: &str,
    look: impl AsyncFnMut() -> T,
    expected: E,
) {
    let what = format!("{what} to be {expected:?}");
    eventually(&what, look, |state| *state == expected).await;
}

/// Awaits something that should finish, and panics instead of hanging.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(DEADLINE, future).await;
    outcome.unwrap_or_else(|_| panic!("waited {DEADLINE:?} for {what}"))
}
