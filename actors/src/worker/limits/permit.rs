//! A permit, and a caller's place in the queue for one.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::budget::Answer;
use super::{LONGEST_PAUSE, LimitClient, Outcome};
use crate::Error;
use crate::observe::metrics::LimitMetrics;
use crate::store::BudgetName;

/// The right to make one call under a [shared limit](crate::messages::SetLimit). Make the call at
/// once, and keep this until it has ended: dropping it makes room under the limit's `at_once`.
#[must_use = "keep it with `let _permit =`; after `let _ =` it no longer counts against `at_once`"]
pub struct Permit {
    client: LimitClient,
    name: BudgetName,
    is_scripted: bool,
}

impl Permit {
    /// Has every replica wait this long before its next permit, as after a 429. With a key, that goes for this key
    /// alone. Afterwards the callers go on at the rate, with no burst.
    ///
    /// A pause under way is never shortened, and a longer time than an hour is cut to that. For a longer wait, also
    /// return [`RetryAfter`](crate::RetryAfter) from the pass.
    ///
    /// This replica stops as soon as the future is polled. If the database cannot be told, that is the error, and the
    /// replica keeps trying.
    ///
    /// An operator can pause all of a limit's keys with `pgfleet limit pause` or in SQL, and can take that pause
    /// back:
    ///
    /// ```sql
    /// SELECT pgfleet.pause_limit('vendor', '5 minutes');
    /// UPDATE pgfleet.shared_limit SET paused_until = NULL WHERE name = 'vendor';
    /// ```
    pub async fn pause(&self, duration: Duration) -> Result<(), Error> {
        LimitMetrics::count_pause(&self.name.limit);
        let stored = {
            let mut budgets = self.client.budgets();
            if let Some(script) = budgets.scripts.get_mut(&self.name.limit) {
                script.pauses.push(duration);
                return Ok(());
            }
            budgets.check_open()?;
            let until = Instant::now() + duration.min(LONGEST_PAUSE);
            budgets.change(&self.name, |budget| budget.pause(until))
        };
        stored.await.unwrap_or(Err(Error::Stopped))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.is_scripted {
            self.client.budgets().change(&self.name, |budget| budget.take_back());
        }
    }
}

// The key may be a customer's secret.
impl std::fmt::Debug for Permit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Permit").field("limit", &self.name.limit).finish_non_exhaustive()
    }
}

/// Dropping it leaves the queue, and gives back a permit that was on its way.
pub(super) struct Request<'a> {
    client: &'a LimitClient,
    name: &'a BudgetName,
    pub(super) number: u64,
    state: State,
}

enum State {
    Queued(oneshot::Receiver<Answer>),
    Scripted { gives: bool },
    Ended,
}

impl<'a> Request<'a> {
    /// One that has an earlier request's number goes back to that place in the queue.
    pub(super) fn new(
        client: &'a LimitClient,
        name: &'a BudgetName,
        may_wait: bool,
        number: Option<u64>,
    ) -> Result<Self, Error> {
        let mut budgets = client.budgets();
        budgets.check_open()?;
        let number = number.unwrap_or_else(|| budgets.next_number());
        let state = match budgets.scripts.get(&name.limit) {
            Some(script) => State::Scripted { gives: script.gives },
            None => State::Queued(budgets.change(name, |budget| budget.enter(number, may_wait))),
        };
        Ok(Self { client, name, number, state })
    }

    pub(super) async fn outcome(&mut self) -> Result<Outcome, Error> {
        let (client, name) = (self.client, self.name);
        let permit = |is_scripted| {
            Outcome::Permit(Permit { client: client.clone(), name: name.clone(), is_scripted })
        };
        let answer = match &mut self.state {
            State::Queued(answer) => answer.await.unwrap_or(Err(Error::Stopped)),
            State::Scripted { gives: true } => return Ok(permit(true)),
            State::Scripted { gives: false } | State::Ended => return Ok(Outcome::Refused),
        };
        self.state = State::Ended;
        let Some(deadline) = answer? else { return Ok(Outcome::Refused) };
        let is_in_time = client.budgets().change(name, |budget| budget.receive(deadline));
        Ok(if is_in_time { permit(false) } else { Outcome::TooLate })
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        if let State::Queued(answer) = &mut self.state {
            self.client.budgets().change(self.name, |budget| match answer.try_recv() {
                Ok(Ok(Some(_))) => budget.take_back(),
                _ => budget.leave(self.number),
            });
        }
    }
}
