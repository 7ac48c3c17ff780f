//! The messages that change shared limits.

use std::time::Duration;

use actix::Message;

use super::RowMessage;
use crate::Error;
use crate::model::Terms;
use crate::store::command::Command;

/// Creates a limit that the whole fleet shares, or replaces all its terms, also while the fleet runs. It needs a
/// rate, an `at_once`, or both. The answer is 1, or 0 if the limit was so already.
///
/// A limit holds however many replicas and rows there are, as in "20 calls a second to this API" or "five exports at
/// once". A worker gets a [`Permit`](crate::worker::limits::Permit) from `Tick::acquire` before each call.
///
/// An operator sees the limits with `pgfleet limits` or the view `limit_use`, and changes single terms with
/// `pgfleet limit set`. An app that sends this message at its start puts its own terms back then. In SQL, write the
/// table `shared_limit`, whose columns are `name`, `rate`, `per`, `burst` and `at_once`:
///
/// ```sql
/// INSERT INTO pgfleet.shared_limit (name, rate, per) VALUES ('vendor', 20, '1 second');
/// ```
///
/// Limits work behind PgBouncer. With no notifications, a pause takes up to 75 ms and a round trip to reach the other
/// replicas, a freed permit of an `at_once` up to a second, and a change of terms up to 10 s to reach callers that
/// wait.
///
/// A restore, or a failover that loses commits, forgets the permits and pauses of the lost time. The limit holds
/// again within a few seconds.
#[derive(Clone, Debug)]
#[must_use]
pub struct SetLimit {
    name: String,
    terms: Terms,
}

impl SetLimit {
    /// For the limit with this name, of up to 128 bytes.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), terms: Terms::default() }
    }

    /// Allows at most this many permits, from 1 to 1,000,000,000, in any period of this length, from 10 ms to 31
    /// days. They are evenly spaced: 100 an hour is about one every 37 s.
    ///
    /// A little of the rate is kept back, to cover the time from a permit to its call: 5% of a period of up to a
    /// second, and 2% of one from 2.5 s. A call that is held up for longer than that may arrive too close to later
    /// ones.
    ///
    /// Less of the rate is used if the database is far. With a period of a second, that begins at a round trip of
    /// about 10 ms. A longer period, such as 1,200 a minute, leaves more room.
    pub fn rate(mut self, permits: u32, per: Duration) -> Self {
        self.terms.rate = Some((permits, per));
        self
    }

    /// Lets up to this many permits be saved up in a quiet time, and then be given at once. A period may then have
    /// that many more than the rate. It is 0 by default, and at most 1,000,000 or 10 years of the rate.
    ///
    /// For an API that allows 100 calls an hour and does not mind when they come, `rate(80, hour).burst(20)` lets 20
    /// go at once. A burst also allows a few requests in quick succession, such as tries at a login.
    pub fn burst(mut self, permits: u32) -> Self {
        self.terms.burst = permits;
        self
    }

    /// Allows at most this many permits to be out at one time, from 1 to 1,000,000.
    ///
    /// A permit comes back when it is dropped, or when its replica's lease ends. So a crashed replica's permits count
    /// until its lease expires. A web handler, or a task that outlives its pass, is not stopped when the lease is
    /// lost, and may go on with a permit that no longer counts.
    pub fn at_once(mut self, permits: u32) -> Self {
        self.terms.at_once = Some(permits);
        self
    }
}

/// Deletes a limit, so that asking for its permits is an error. The answer is 1, or 0 if there was none.
#[derive(Clone, Debug)]
#[must_use]
pub struct RemoveLimit(String);

impl RemoveLimit {
    /// For the limit with this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self(name.into())
    }
}

impl Message for SetLimit {
    type Result = Result<u64, Error>;
}

impl Message for RemoveLimit {
    type Result = Result<u64, Error>;
}

impl RowMessage for SetLimit {}
impl RowMessage for RemoveLimit {}

impl From<SetLimit> for Command {
    fn from(SetLimit { name, terms }: SetLimit) -> Self {
        Self::Limit { name, terms: Some(terms) }
    }
}

impl From<RemoveLimit> for Command {
    fn from(RemoveLimit(name): RemoveLimit) -> Self {
        Self::Limit { name, terms: None }
    }
}
