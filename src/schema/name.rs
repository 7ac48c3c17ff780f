//! The name of the schema that everything lives in.

use std::fmt;
use std::sync::Arc;

use postgres_protocol::escape::escape_identifier;

use crate::Error;

/// A valid schema name. It displays as a quoted identifier.
#[derive(Clone, Debug)]
pub(crate) struct Schema(Arc<str>);

impl Schema {
    pub(crate) fn new(name: &str) -> Result<Self, Error> {
        let problem = if name.is_empty() || name.len() > 63 {
            "it must be 1 to 63 bytes long"
        } else if name.chars().any(char::is_control) {
            "it holds a control character"
        } else if name.starts_with("pg_") || name == "$user" {
            "Postgres reserves that name"
        } else {
            return Ok(Self(name.into()));
        };
        Err(Error::Invalid(format!("{name:?} cannot be the schema's name: {problem}")))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&escape_identifier(&self.0))
    }
}
