//! The app's password callback, and the last password that it gave.
//!
//! The callback runs on the app's runtime, which a pass may block, and it may depend on a service
//! that is down. Neither may cost the lease. So a connect waits only briefly for a fresh password,
//! and then tries the last one.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    task::JoinError,
    time::{Instant, timeout_at},
};

use super::log::BackgroundLog;
use super::{ConnectError, within};
use crate::pg::PasswordSource;

/// How long the callback may stay silent before connects go on with the last password.
const PATIENCE: Duration = Duration::from_millis(250);

pub(crate) struct Callback {
    source: PasswordSource,
    log: BackgroundLog,
    state: Mutex<CallbackState>,
}

#[derive(Default)]
struct CallbackState {
    last_password: Option<String>,
    /// When the first call since the last answer began. [`PATIENCE`] counts from here, so that a
    /// caller with a shorter deadline than that gets through when it tries again.
    unanswered_since: Option<Instant>,
    /// Whether the present run of failures has been logged.
    has_warned: bool,
}

impl Callback {
    pub fn new(source: PasswordSource, log: BackgroundLog) -> Arc<Self> {
        Arc::new(Self { source, log, state: Mutex::default() })
    }

    /// Runs `connect` with a fresh password if one comes promptly, or else with the last one. If
    /// the server refuses the last one, this waits up to `limit` for the fresh one after all.
    pub async fn connect<T, F: Future<Output = Result<T, ConnectError>>>(
        self: &Arc<Self>,
        limit: Option<Duration>,
        connect: impl Fn(String) -> F,
    ) -> Result<T, ConnectError> {
        let (last_password, since) = {
            let mut state = self.state();
            (state.last_password.clone(), *state.unanswered_since.get_or_insert_with(Instant::now))
        };
        // The call is a task of its own, so that a late answer still serves the next connect.
        let mut call = tokio::spawn(self.clone().call(limit));
        let Some(last_password) = last_password else {
            return connect(flatten(call.await)?).await;
        };
        let failure = match timeout_at(since + PATIENCE, &mut call).await.map(flatten) {
            Ok(Ok(fresh)) => return connect(fresh).await,
            Ok(Err(failure)) => Some(failure),
            Err(_) => None,
        };
        match connect(last_password).await {
            Err(error) if error.is_refused_login() => match failure {
                Some(failure) => Err(failure),
                None => connect(flatten(call.await)?).await,
            },
            outcome => outcome,
        }
    }

    async fn call(self: Arc<Self>, limit: Option<Duration>) -> Result<String, ConnectError> {
        let answer = within(limit, (self.source)()).await;
        let mut state = self.state();
        if answer.is_ok() {
            state.unanswered_since = None;
        }
        let answer = answer
            .map_err(ConnectError::PasswordTimeout)
            .and_then(|answer| answer.map_err(ConnectError::Password));
        match &answer {
            Ok(password) => {
                state.last_password = Some(password.clone());
                state.has_warned = false;
            }
            Err(error) if state.last_password.is_some() && !state.has_warned => {
                state.has_warned = true;
                let error = error.to_string();
                self.log.write(move || {
                    tracing::warn!(
                        error,
                        "the password callback gives no password, so connections use its last one"
                    );
                });
            }
            Err(_) => {}
        }
        answer
    }

    fn state(&self) -> MutexGuard<'_, CallbackState> {
        self.state.lock()
    }
}

fn flatten(ended: Result<Result<String, ConnectError>, JoinError>) -> Result<String, ConnectError> {
    ended.unwrap_or_else(|_| Err(ConnectError::Password("it did not run to its end".into())))
}
