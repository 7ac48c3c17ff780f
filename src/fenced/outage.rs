//! Tells the errors of an outage from those that a pass's own work has caused.
//!
//! anyhow hides the type of the error that it wraps, and leaves only its text and its source. So this
//! goes by the server's error, which is a source, and by the text of the errors that have none.

use std::error::Error;

use deadpool_postgres::PoolError;
use pgfleet_actors::is_retryable_sqlstate;
use tokio_postgres::error::DbError;

use super::error::NOT_PREPARED;

/// How such errors begin: ours, those of tokio-postgres, and those of sqlx.
const OUTAGES: [&str; 9] = [
    "the database is unavailable",
    "the commit may or may not have taken effect",
    "the claim is lost",
    "error communicating with the server",
    "error connecting to server",
    "connection closed",
    "error communicating with database",
    "pool timed out while waiting",
    "attempted to acquire a connection on a closed pool",
];

/// Whether this one error, whatever its sources are, comes from an outage or from another transaction.
pub(crate) fn is_outage(error: &(dyn Error + 'static)) -> bool {
    match sqlstate(error) {
        // The claim, the checkpoint or the mail was changed from elsewhere.
        Some("PF001" | "PF002" | "PF003" | NOT_PREPARED) => true,
        Some(sqlstate) => is_retryable_sqlstate(sqlstate),
        None => {
            let text = error.to_string();
            error.is::<PoolError>() || OUTAGES.iter().any(|start| text.starts_with(start))
        }
    }
}

fn sqlstate<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a str> {
    #[cfg(any(feature = "sqlx-0_8", feature = "sqlx-0_9"))]
    macro_rules! of_sqlx {
        ($sqlx:ident) => {
            let boxed = error.downcast_ref::<Box<dyn ::$sqlx::error::DatabaseError>>();
            let refusal = boxed.map_or(error, |boxed| boxed.as_error());
            if let Some(refusal) = refusal.downcast_ref::<::$sqlx::postgres::PgDatabaseError>() {
                return Some(refusal.code());
            }
        };
    }
    #[cfg(feature = "sqlx-0_8")]
    of_sqlx!(sqlx_0_8);
    #[cfg(feature = "sqlx-0_9")]
    of_sqlx!(sqlx);
    error.downcast_ref::<DbError>().map(|refusal| refusal.code().code())
}
