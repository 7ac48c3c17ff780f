//! The statements that claim.

use std::ops::RangeInclusive;

use pgfleet_actors::model::{LeaseId, RowId, StopReason, Token};
use pgfleet_actors::store::{Arrival, Attempt, Claim, Free, Mark, Past, Vacancy};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::page::{PAGE, PAGE_BYTES, details, is_cut_short};
use super::{Fields, PgStore, duration, first, ids, parse};
use crate::Error;

impl PgStore {
    /// One read, which is all that a declined attempt costs.
    pub(super) async fn vacancies(
        &self,
        lease: LeaseId,
        epoch: u32,
        rows: &[RowId],
    ) -> Result<Free, Error> {
        let params = [
            (&lease.0 as _, Type::INT8),
            (&i64::from(epoch) as _, Type::INT8),
            (&ids(rows) as _, Type::INT8_ARRAY),
        ];
        let found = self.claims.query(&self.call("_vacancies($1, $2, $3)"), &params).await?;
        let may_claim = first(&found)?.field("may_claim")?;
        let blocked = first(&found)?.field::<Vec<i64>>("blocked")?.into_iter().map(RowId).collect();
        let Some(vacancies) = first(&found)?.field("vacancies")? else {
            return Ok(Free { may_claim, blocked, ..Free::default() });
        };
        let vacancy =
            |(row, holders, open, offered)| Vacancy { row: RowId(row), holders, open, offered };
        Ok(Free {
            may_claim,
            blocked,
            vacancies: parse::<Vec<_>>(vacancies)?.into_iter().map(vacancy).collect(),
            members: parse(first(&found)?.field("members")?)?,
        })
    }

    /// The statement that holds the lock must not return the claims itself, or a frozen client
    /// could keep it from committing. So a second one reads them.
    pub(super) async fn make_claims(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error> {
        let numbered = (1..).zip(&attempt.picks);
        let (picks, ids): (Vec<i32>, Vec<i64>) = numbered
            .flat_map(|(number, pick)| pick.rows.iter().map(move |row| (number, row.0)))
            .unzip();
        let counts = attempt.picks.iter().map(|pick| pick.count.try_into().unwrap_or(i32::MAX));
        let params = [
            (&attempt.lease.0 as _, Type::INT8),
            (&i64::from(attempt.epoch) as _, Type::INT8),
            (&&*attempt.mark.0 as _, Type::TEXT),
            (&ids as _, Type::INT8_ARRAY),
            (&picks as _, Type::INT4_ARRAY),
            (&counts.collect::<Vec<_>>() as _, Type::INT4_ARRAY),
        ];
        let sql = self.call("_claim_picks($1, $2, $3, $4, $5, $6)");
        let won = self.claims.query(&sql, &params).await?;
        match (first(&won)?.field(0)?, first(&won)?.field(1)?) {
            (Some(from @ 1..), Some(to)) => self.claims_of(attempt.lease, from..=to, None).await,
            _ => Ok(Vec::new()),
        }
    }

    /// Those above `known` come with their details.
    pub(super) async fn claims_of(
        &self,
        lease: LeaseId,
        tokens: RangeInclusive<i64>,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error> {
        let sql = self.call("_claims_page($1, $2, $3, $4, $5, $6)");
        let known = known.map_or(0, |token| token.0);
        let mut claims: Vec<Claim> = Vec::new();
        loop {
            let from = claims.last().map_or(*tokens.start(), |claim| claim.token.0 + 1);
            let params = [lease.0, from, *tokens.end(), known, PAGE as i64, PAGE_BYTES as i64];
            let params = params.each_ref().map(|number| (number as _, Type::INT8));
            let page = self.claims.query(&sql, &params).await?;
            let page = page.iter().map(claim).collect::<Result<Vec<_>, _>>()?;
            let is_last =
                page.len() < PAGE && !is_cut_short(page.iter().map(|claim| &claim.details));
            claims.extend(page);
            if is_last {
                return Ok(claims);
            }
        }
    }
}

fn claim(row: &Row) -> Result<Claim, Error> {
    Ok(Claim {
        token: Token(row.field("token")?),
        row: RowId(row.field("worker_id")?),
        slot: u32::try_from(row.field::<i64>("slot")?).ok(),
        weight: row.field::<i32>("weight")?.unsigned_abs(),
        details: details(row)?,
        arrival: match row.field("arrival")? {
            Some("moved") => Arrival::Moved,
            Some("failing") => Arrival::Failing,
            _ => Arrival::Ordinary,
        },
        failed_on: row.field::<Vec<i64>>("failed_on")?.into_iter().map(LeaseId).collect(),
        offered: row.field::<Option<&str>>("offered")?.map(|reason| match reason {
            "moved" => StopReason::Moved,
            "failing" => StopReason::Failing,
            _ => StopReason::Rebalance,
        }),
        past: Past {
            failures: u32::try_from(row.field::<i64>("failures")?).unwrap_or(u32::MAX),
            only_builds_failed: row.field("only_builds")?,
            since_run: row.field::<Option<i64>>("since_run")?.map(duration),
            retry_in: row
                .field::<Option<i64>>("retry_in")?
                .filter(|&micros| micros > 0)
                .map(duration),
        },
        woken: row.field::<Option<&str>>("woken")?.map(|mark| Mark(mark.into())),
        has_mail: row.field("has_mail")?,
    })
}
