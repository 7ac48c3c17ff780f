//! A claim, together with the connections on which its transactions run.

use std::sync::Arc;

use pgfleet_actors::worker::WorkerContext;

use super::Connections;
use crate::pg::{Lender, Lent, close_idle};
use crate::{Cause, FencedError, TransactionError};

#[derive(Clone)]
pub(crate) struct FencedClaim {
    pub(crate) context: WorkerContext,
    pub(crate) connections: Arc<Connections>,
    /// Whether the handler of a firing or a batch is using it.
    pub(crate) is_in_handler: bool,
}

impl FencedClaim {
    pub(crate) fn token(&self) -> i64 {
        self.context.claim().token.0
    }

    pub(crate) fn describe(&self, name: &str, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let held = self.context.claim();
        let mut fields = f.debug_struct(name);
        fields.field("kind", &held.kind).field("key", &held.key).field("token", &self.token());
        fields.finish_non_exhaustive()
    }
}

impl Lender for FencedClaim {
    type Connection = Lent;
    type Error = TransactionError;

    async fn lend(&self) -> Result<Lent, TransactionError> {
        self.connections.lend(self).await
    }

    fn discard(&self, why: Cause) -> TransactionError {
        close_idle(&self.connections.pool);
        FencedError::Unavailable(why)
    }
}
