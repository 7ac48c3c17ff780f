//! The messages that change shared limits.

use std::time::Duration;

use actix::Message;

use super::RowMessage;
use crate::Error;
use crate::model::Terms;
use crate::store::command::Command;

/// Creates a limit that the whole fleet shares, or replaces all its terms. It needs a rate, an
/// `at_once`, or both. The answer is 1, or 0 if the limit was so already.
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

    /// Allows at most this many permits in any period of this length, and spaces them evenly. The
    /// period is from 10 ms to 31 days.
    pub fn rate(mut self, permits: u32, per: Duration) -> Self {
        self.terms.rate = Some((permits, per));
        self
    }

    /// Lets up to this many permits be saved up in a quiet time, and then be given at once. A period
    /// may then have that many more than the rate.
    pub fn burst(mut self, permits: u32) -> Self {
        self.terms.burst = permits;
        self
    }

    /// Allows at most this many permits to be out at one time.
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
