//! Tells the errors of an outage from those that a pass's own work has caused.

use std::error::Error;

use deadpool_postgres::PoolError;
use pgfleet_actors::is_retryable_sqlstate;

use super::FencedError;
use super::error::NOT_PREPARED;
use crate::pg::DriverError;

/// Whether this one error, whatever its sources are, comes from an outage or from another transaction.
pub(crate) fn is_outage(error: &(dyn Error + 'static)) -> bool {
    #[cfg(feature = "sqlx-0_8")]
    if is_outage_of::<::sqlx_0_8::Error>(error) {
        return true;
    }
    #[cfg(feature = "sqlx-0_9")]
    if is_outage_of::<::sqlx::Error>(error) {
        return true;
    }
    is_outage_of::<tokio_postgres::Error>(error) || error.is::<PoolError>()
}

fn is_outage_of<E: DriverError>(error: &(dyn Error + 'static)) -> bool {
    if let Some(fenced) = error.downcast_ref::<FencedError<E>>() {
        use FencedError::{ClaimLost, OutcomeUnknown, Unavailable};
        return matches!(fenced, ClaimLost | OutcomeUnknown(_) | Unavailable(_));
    }
    error.downcast_ref::<E>().is_some_and(|error| match error.sqlstate() {
        // The claim, the checkpoint or the mail was changed from elsewhere.
        Some("PF001" | "PF002" | "PF003" | NOT_PREPARED) => true,
        Some(sqlstate) => is_retryable_sqlstate(sqlstate),
        None => error.is_unreachable(),
    })
}
