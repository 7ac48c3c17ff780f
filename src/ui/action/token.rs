//! Whether the dashboard's database role can take actions, and the token that its forms then carry.

use serde::Deserialize;
use subtle::ConstantTimeEq;

use crate::Error;
use crate::admin::Filter;
use crate::inspect::Inspector;

/// It shows that a form came from the dashboard, as no other site can read its pages. It is kept in
/// the database, so every replica of the app accepts it, and changes daily.
#[derive(Clone, Deserialize)]
pub struct FormToken {
    today: String,
    yesterday: String,
}

impl FormToken {
    /// It is `None` if the role lacks a replica's grants, or the session is read-only.
    pub async fn read(inspector: &Inspector) -> Result<Option<Self>, Error> {
        let db = inspector.database();
        let sql = format!(
            "SELECT tokens[1] AS today, tokens[2] AS yesterday FROM {}._form_tokens() tokens WHERE tokens IS NOT NULL",
            db.schema
        );
        Ok(db.select(&sql, &Filter::default()).await?.parse()?.pop())
    }

    pub fn current(&self) -> &str {
        &self.today
    }

    pub fn accepts(&self, given: &str) -> bool {
        [&self.today, &self.yesterday]
            .iter()
            .any(|token| token.as_bytes().ct_eq(given.as_bytes()).into())
    }
}
