//! The way to Postgres: connections, parameters, answers and errors. It knows nothing of the schema.

mod answer;
mod borrow;
mod conninfo;
mod dial;
mod error;
pub(crate) mod handshake;
pub(crate) mod lane;
mod lent;
mod params;
#[cfg(feature = "inspect")]
mod transaction;

pub(crate) use postgres_protocol::escape::escape_identifier as quote;

pub(crate) use self::answer::{Fields, first, parse};
pub(crate) use self::borrow::{Lender, TimedPool, answered, borrow, close_idle};
pub(crate) use self::dial::error::{cause, describe, pool_cause};
pub(crate) use self::dial::{Connector, PasswordSource};
pub(crate) use self::error::{DriverError, silence, translate};
pub(crate) use self::lent::Lent;
pub(crate) use self::params::{Params, TypedParams, Value};
