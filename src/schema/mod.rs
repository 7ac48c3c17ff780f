//! The schema: its name, its SQL, and bringing a database up to date.

pub(crate) mod migrate;
mod name;
pub(crate) mod script;

pub(crate) use self::name::Schema;
