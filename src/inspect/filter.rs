//! The conditions of a statement, with their values as parameters.

use crate::pg::{Params, Value};

/// Conditions that must all hold. It displays as SQL.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    conditions: Vec<String>,
    pub(super) params: Params,
}

impl Filter {
    /// Adds a condition if there is a value. Each `?` in it stands for the value, as text.
    pub fn and(mut self, condition: &str, value: Option<impl Into<String>>) -> Self {
        if value.is_some() {
            let parameter = self.parameter(value);
            self.conditions.push(condition.replace('?', &parameter));
        }
        self
    }

    /// Adds a condition that has no value.
    pub fn and_always(mut self, condition: &str) -> Self {
        self.conditions.push(condition.into());
        self
    }

    /// The rows of this kind and key, where `None` is any.
    pub fn row(kind: Option<&String>, key: Option<&String>) -> Self {
        Self::default().and("kind = ?", kind).and("key = ?", key)
    }

    /// Adds a value of type text that no condition uses, and returns its placeholder.
    pub(crate) fn parameter(&mut self, value: Option<impl Into<String>>) -> String {
        self.params.push(Value::Text(value.map(Into::into)))
    }
}

impl std::fmt::Display for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("true")?;
        self.conditions.iter().try_for_each(|condition| write!(f, " AND {condition}"))
    }
}
