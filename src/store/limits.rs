//! The statement that borrows from shared limits.

use async_trait::async_trait;
use pgfleet_actors::store::{Borrowing, Lent, LimitStore};
use tokio_postgres::types::{Json, Type};

use super::{PgStore, column};
use crate::Error;
use crate::pg::{Fields, first};

#[async_trait(?Send)]
impl LimitStore for PgStore {
    async fn borrow(&self, call: &Borrowing) -> Result<Vec<Option<Lent>>, Error> {
        let params = [
            (&call.borrower as _, Type::INT8),
            (&call.number as _, Type::INT8),
            (&call.lease.map(|lease| lease.0) as _, Type::INT8),
            (&column(&call.requests, |(name, _)| &*name.limit) as _, Type::TEXT_ARRAY),
            (&column(&call.requests, |(name, _)| &*name.key) as _, Type::TEXT_ARRAY),
            (&Json(column(&call.requests, |(_, demand)| demand)) as _, Type::JSONB),
        ];
        let rows =
            self.limits.query(&self.call("_borrow($1, $2, $3, $4, $5, $6)"), &params).await?;
        let answers: Vec<Option<Json<Lent>>> = first(&rows)?.field(0)?;
        Ok(answers.into_iter().map(|lent| Some(lent?.0)).collect())
    }
}
