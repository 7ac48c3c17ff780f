//! Reads a connection string as libpq would, without touching the network.
//!
//! `syntax` and `url` split the string, `params` adds the service file and the variables, and
//! `settings` checks the result.

pub(super) mod keys;
pub(super) mod params;
pub(super) mod settings;
mod syntax;
mod url;

/// A connection string, a `PG*` variable or a file that they name cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("invalid connection settings: {0}")]
pub(crate) struct ConnStringError(pub(crate) String);

/// Returns early with a [`ConnStringError`].
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::pg::conninfo::ConnStringError(format!($($message)*)))
    };
}
pub(super) use refuse;
