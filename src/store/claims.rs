//! The statements that claim and report.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use pgfleet_actors::row::{RowId, Token};
use pgfleet_actors::store::{Attempt, Claim, Granted, LeaseId, Mark, Past, Report};
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::{Fields, PAGE, PgStore, duration, first, micros};
use crate::Error;

impl PgStore {
    /// A declined attempt is one read. Winning takes two more statements: the one that holds the
    /// lock must not return the claims itself, or a frozen client could keep it from committing.
    pub(super) async fn attempt(&self, attempt: &Attempt) -> Result<Granted, Error> {
        let ids: Vec<_> = attempt.rows.iter().map(|row| row.0).collect();
        let found = self.ask("_find_free($1, $2, $3, $4, $5)", attempt, &ids).await?;
        let free: Vec<i64> = first(&found)?.field("free")?;
        let mut claims = Vec::new();
        if first(&found)?.field("worth_locking")? {
            let won = self.ask("_claim($1, $2, $3, $4, $5)", attempt, &free).await?;
            let (Some(from), Some(to)) = (first(&won)?.field(0)?, first(&won)?.field(1)?) else {
                return Ok(Granted::default());
            };
            claims = self.claims_of(attempt.lease, from..=to).await?;
        }
        // A row that another replica took in between counts as left; the next attempt declines it.
        let won: HashSet<_> = claims.iter().map(|claim| claim.row).collect();
        let left = free.into_iter().map(RowId).filter(|row| !won.contains(row)).collect();
        Ok(Granted { claims, left })
    }

    async fn ask(&self, function: &str, attempt: &Attempt, ids: &[i64]) -> Result<Vec<Row>, Error> {
        let overdue: HashSet<_> = attempt.overdue.iter().map(|row| row.0).collect();
        let overdue: Vec<_> = ids.iter().map(|id| overdue.contains(id)).collect();
        let room: Value = attempt.room.iter().map(|(kind, room)| (&**kind, *room)).collect();
        let params = [
            (&attempt.lease.0 as _, Type::INT8),
            (&i64::from(attempt.epoch) as _, Type::INT8),
            (&ids as _, Type::INT8_ARRAY),
            (&overdue as _, Type::BOOL_ARRAY),
            (&room as _, Type::JSONB),
        ];
        self.claims.query(&self.call(function), &params).await
    }

    pub(super) async fn claims_of(
        &self,
        lease: LeaseId,
        tokens: RangeInclusive<i64>,
    ) -> Result<Vec<Claim>, Error> {
        let mut claims: Vec<Claim> = Vec::new();
        loop {
            let from = claims.last().map_or(*tokens.start(), |claim| claim.token.0 + 1);
            let params = [lease.0, from, *tokens.end(), PAGE as i64];
            let params = params.each_ref().map(|number| (number as _, Type::INT8));
            let page = self.claims.query(&self.call("_claims($1, $2, $3, $4)"), &params).await?;
            for row in &page {
                claims.push(claim(row)?);
            }
            if page.len() < PAGE {
                return Ok(claims);
            }
        }
    }
}

fn claim(row: &Row) -> Result<Claim, Error> {
    Ok(Claim {
        token: Token(row.field(0)?),
        row: RowId(row.field(1)?),
        slot: u32::try_from(row.field::<i64>(2)?).ok(),
        past: Past {
            failures: u32::try_from(row.field::<i64>(3)?).unwrap_or(u32::MAX),
            since_run: row.field::<Option<i64>>(4)?.map(duration),
            retry_in: row.field::<Option<i64>>(5)?.filter(|&micros| micros > 0).map(duration),
        },
        woken: row.field::<Option<&str>>(6)?.map(|mark| Mark(mark.into())),
    })
}

/// Times travel as distances from now, since the two clocks need not agree.
pub(super) fn encode(reports: &[Report], text: fn(&str) -> String) -> Value {
    let now = Instant::now();
    let encode = |report: &Report| {
        let record = report.record.as_ref();
        json!({
            "token": report.token.0,
            "sequence": report.sequence,
            "failures": record.map(|record| record.failures),
            "error": record.and_then(|record| record.error.as_deref()).map(text),
            "since_run": record.and_then(|record| record.last_run).map(|at| micros(now - at)),
            "retry_in": record.and_then(|record| record.retry_at).map(|at| micros(at - now)),
            "woken": report.woken.as_ref().map(|mark| &*mark.0),
        })
    };
    reports.iter().map(encode).collect()
}
