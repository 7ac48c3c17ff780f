//! What the fenced flow asks of a driver. These items cannot be named outside the crate, so they are no promise.

use super::FencedError;
use crate::pg::{DriverError, Params};

/// Why a connection is closed, and another tried.
pub(super) const READ_ONLY: &str = "the server is read-only";

/// One message to the server. Without parameters, it may hold several statements.
pub struct Message {
    pub(super) sql: String,
    pub(super) params: Params,
}

impl From<String> for Message {
    fn from(sql: String) -> Self {
        Self { sql, params: Params::default() }
    }
}

/// The first column of a message's last row. Both are `None` if there is no row.
#[derive(Default)]
pub struct Selected {
    pub(super) text: Option<String>,
    pub(super) bigint: Option<i64>,
}

/// The connection of an open transaction.
pub trait Wire: Send {
    type Error: DriverError;

    /// Sends `first`, if there is one, and then `last`, whose answer it gives. If `first` fails in a
    /// transaction, `last` does nothing.
    fn send(
        &mut self,
        first: Option<Message>,
        last: Message,
    ) -> impl Future<Output = Result<Selected, Self::Error>> + Send;

    /// Fails if no further statement may be sent.
    fn check_usable(&self) -> Result<(), FencedError<Self::Error>> {
        Ok(())
    }
}

/// A connection that is borrowed for one transaction. Dropping it closes it.
pub trait Borrowed: Send + 'static {
    type Error: DriverError;

    /// The statements that come before and after the commit's own, in its message.
    const AROUND_COMMIT: (&str, &str);

    fn wire(&mut self) -> impl Wire<Error = Self::Error>;

    /// Whether it has the statements of the SQL function `_prepare_session`.
    fn is_prepared(&self) -> bool;

    /// Whether it is known to be closed, so that nothing would be sent.
    fn is_closed(&self) -> bool;

    /// Rolls back, and then runs `take_mark`. Gives what that selects, if the server has answered.
    fn roll_back(&mut self, take_mark: &str) -> impl Future<Output = Option<String>> + Send;

    /// Returns it to its pool, once the transaction has ended.
    fn give_back(self);
}
