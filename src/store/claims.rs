//! The statements that look at slots, claim them, offer them and free them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use pgfleet_actors::model::{Details, LeaseId, MoveTo, RowId, StopReason, Token};
use pgfleet_actors::store::{
    Arrival, Attempt, Claim, ClaimStore, Mark, Offered, Offers, Past, Slots, TakenSlot,
};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::listing::{loads, members};
use super::spans::Spans;
use super::{PAGE, PgStore, duration, ids, list};
use crate::Error;
use crate::pg::lane::Lane;
use crate::pg::{Fields, first};

/// A page of claims ends once its configs fill this, so that large ones cannot run it past its deadline.
const PAGE_BYTES: usize = 8 << 20;

#[async_trait(?Send)]
impl ClaimStore for PgStore {
    async fn read_slots(&self, rows: &[RowId], kinds: &[Arc<str>]) -> Result<Slots, Error> {
        let spans = Spans::covering(rows);
        let kinds: Vec<_> = kinds.iter().map(|kind| &**kind).collect();
        let params = [
            (&spans.firsts as _, Type::INT8_ARRAY),
            (&spans.lasts as _, Type::INT8_ARRAY),
            (&kinds as _, Type::TEXT_ARRAY),
        ];
        let found = self.claims.query(&self.call("_read_slots($1, $2, $3)"), &params).await?;
        let found = first(&found)?;
        let leases = |column| list::<Option<i64>>(found, column);
        let slots = list(found, "ids")?.into_iter().zip(list::<i64>(found, "slots")?);
        let leases = leases("holders")?.into_iter().zip(leases("recipients")?);
        let taken = slots.zip(leases).map(|((row, slot), (holder, recipient))| TakenSlot {
            row: RowId(row),
            slot: slot.try_into().ok(),
            holder: holder.map(LeaseId),
            offered_to: recipient.map(LeaseId),
        });
        let blocked = list(found, "blocked")?.into_iter().map(RowId);
        Ok(Slots::new(taken, blocked, loads(found)?))
    }

    /// The statement that holds the lock must not return the claims itself, or a frozen client
    /// could keep it from committing. So a second one reads them.
    async fn claim(&self, attempt: &Attempt) -> Result<Vec<Claim>, Error> {
        let numbered = (1..).zip(&attempt.picks);
        let (picks, rows): (Vec<i32>, Vec<RowId>) = numbered
            .flat_map(|(number, pick)| pick.rows.iter().map(move |&row| (number, row)))
            .unzip();
        let counts = attempt.picks.iter().map(|pick| pick.count.min(pick.rows.len()) as i32);
        let spans = Spans::covering(&rows);
        let params = [
            (&attempt.lease.0 as _, Type::INT8),
            (&i64::from(attempt.epoch) as _, Type::INT8),
            (&&*attempt.mark.0 as _, Type::TEXT),
            (&spans.firsts as _, Type::INT8_ARRAY),
            (&spans.lasts as _, Type::INT8_ARRAY),
            (&ids(&rows) as _, Type::INT8_ARRAY),
            (&picks as _, Type::INT4_ARRAY),
            (&counts.collect::<Vec<_>>() as _, Type::INT4_ARRAY),
        ];
        let sql = self.call("_claim_picks($1, $2, $3, $4, $5, $6, $7, $8)");
        match first(&self.claims.query(&sql, &params).await?)?.field(0)? {
            Some(from) => self.read_claims(&self.claims, attempt.lease, rows, from, None).await,
            None => Ok(Vec::new()),
        }
    }

    async fn resync(
        &self,
        lease: LeaseId,
        epoch: u32,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error> {
        let params = [(&lease.0 as _, Type::INT8), (&i64::from(epoch) as _, Type::INT8)];
        self.claims.query(&self.call("_raise_epoch($1, $2)"), &params).await?;
        let (mut held, mut next) = (Vec::new(), Some(RowId(i64::MIN)));
        while let Some(after) = next {
            let page = self.audit_page(lease, after, false).await?;
            held.extend(page.claims.iter().map(|&(row, _)| row));
            next = page.goes_on_after;
        }
        self.read_claims(&self.claims, lease, held, 0, known).await
    }

    async fn reweigh(&self, lease: LeaseId, rows: &[RowId]) -> Result<(), Error> {
        let params = [(&lease.0 as _, Type::INT8), (&ids(rows) as _, Type::INT8_ARRAY)];
        self.claims.query(&self.call("_reweigh($1, $2)"), &params).await.map(drop)
    }

    /// As with a claim, the statement that holds the lock returns little, and a second reads the rest.
    async fn offer(&self, batch: &Offers) -> Result<Offered, Error> {
        let Offers { lease, epoch, seen, offers } = batch;
        let (leases, changes): (Vec<_>, Vec<_>) =
            seen.iter().map(|(lease, changes)| (lease.0, changes.cast_signed())).unzip();
        let (rows, recipients): (Vec<_>, Vec<_>) =
            offers.iter().map(|offer| (offer.row.0, offer.to.0)).unzip();
        let reasons: Vec<_> = offers.iter().map(|offer| offer.reason.to_string()).collect();
        let params = [
            (&lease.0 as _, Type::INT8),
            (&i64::from(*epoch) as _, Type::INT8),
            (&leases as _, Type::INT8_ARRAY),
            (&changes as _, Type::INT8_ARRAY),
            (&rows as _, Type::INT8_ARRAY),
            (&recipients as _, Type::INT8_ARRAY),
            (&reasons as _, Type::TEXT_ARRAY),
        ];
        let sql = self.call("_offer($1, $2, $3, $4, $5, $6, $7)");
        let refused: Option<Vec<i64>> =
            first(&self.claims.query(&sql, &params).await?)?.field(0)?;
        let accepted = refused.map(HashSet::<i64>::from_iter).map(|refused| {
            rows.into_iter().filter(|row| !refused.contains(row)).map(RowId).collect()
        });
        let afterwards = self.claims.query(&self.call("_members()"), &[]).await?;
        Ok(Offered { accepted, members: members(first(&afterwards)?)?.unwrap_or_default() })
    }

    async fn retire_idle(&self, claims: &[Token]) -> Result<(), Error> {
        let tokens: Vec<_> = claims.iter().map(|token| token.0).collect();
        let params = [(&tokens as _, Type::INT8_ARRAY)];
        self.claims.query(&self.call("_retire_idle($1)"), &params).await.map(drop)
    }

    /// It sends one statement for each reason.
    async fn release(&self, claims: &[(Token, StopReason)]) -> Result<Vec<Token>, Error> {
        let mut by_reason = HashMap::<StopReason, Vec<i64>>::new();
        for &(token, reason) in claims {
            by_reason.entry(reason).or_default().push(token.0);
        }
        let mut standing = Vec::new();
        for (reason, tokens) in by_reason {
            let params = [(&tokens as _, Type::INT8_ARRAY), (&reason.to_string() as _, Type::TEXT)];
            let rows = self.claims.query(&self.call("_release($1, $2)"), &params).await?;
            standing.extend(first(&rows)?.field::<Vec<i64>>(0)?.into_iter().map(Token));
        }
        Ok(standing)
    }
}

impl PgStore {
    /// The lease's claims on `rows` whose tokens are at least `first_token`, by ascending row. Those
    /// above `known` come with their details.
    pub(super) async fn read_claims(
        &self,
        lane: &Lane,
        lease: LeaseId,
        mut rows: Vec<RowId>,
        first_token: i64,
        known: Option<Token>,
    ) -> Result<Vec<Claim>, Error> {
        rows.sort_unstable();
        let sql = self.call("_read_claims($1, $2, $3, $4, $5, $6)");
        let (mut claims, mut rest) = (Vec::<Claim>::new(), &rows[..]);
        while !rest.is_empty() {
            let asked = &rest[..rest.len().min(PAGE)];
            let spans = Spans::covering(asked);
            let params = [
                (&lease.0 as _, Type::INT8),
                (&spans.firsts as _, Type::INT8_ARRAY),
                (&spans.lasts as _, Type::INT8_ARRAY),
                (&first_token as _, Type::INT8),
                (&known.map_or(0, |token| token.0) as _, Type::INT8),
                (&(PAGE_BYTES as i64) as _, Type::INT8),
            ];
            let mut bytes = 0;
            for row in lane.query(&sql, &params).await? {
                let claim = claim(&row)?;
                bytes += claim.details.as_ref().map_or(0, |details| details.config.len());
                claims.push(claim);
            }
            // The server counts bytes in its own encoding.
            let cut_at = claims.last().filter(|_| bytes >= PAGE_BYTES / 4);
            let done =
                cut_at.map_or(asked.len(), |last| asked.partition_point(|&id| id <= last.row));
            rest = &rest[done..];
        }
        Ok(claims)
    }
}

/// Reads the columns of `_read_claims` by their places, as finding each by its name would cost more
/// than all the rest.
fn claim(row: &Row) -> Result<Claim, Error> {
    let is_offered: bool = row.field(4)?;
    let move_reason = match row.field(5)? {
        Some("moved") => StopReason::Moved,
        Some("failing") => StopReason::Failing,
        _ => StopReason::Rebalance,
    };
    let details = |config: &str| {
        let move_to = row.field::<Option<i64>>(15)?.map(|lease| match lease {
            0 => MoveTo::LeastLoaded,
            _ => MoveTo::Lease(LeaseId(lease)),
        });
        Ok(Details { poll_rate: duration(row.field(13)?), config: config.into(), move_to })
    };
    Ok(Claim {
        row: RowId(row.field(0)?),
        slot: row.field::<i64>(1)?.try_into().ok(),
        token: Token(row.field(2)?),
        weight: row.field::<i32>(3)?.unsigned_abs(),
        offered: is_offered.then_some(move_reason),
        arrival: match move_reason {
            StopReason::Moved if !is_offered => Arrival::Moved,
            StopReason::Failing if !is_offered => Arrival::Failing,
            _ => Arrival::Ordinary,
        },
        past: Past {
            failures: row.field::<i64>(6)?.try_into().unwrap_or(u32::MAX),
            only_builds_failed: row.field(7)?,
            since_run: row.field::<Option<i64>>(9)?.map(duration),
            retry_in: row.field::<Option<i64>>(10)?.filter(|&micros| micros > 0).map(duration),
        },
        failed_on: list(row, 8)?.into_iter().map(LeaseId).collect(),
        woken: row.field::<Option<&str>>(11)?.map(|mark| Mark(mark.into())),
        has_mail: row.field(12)?,
        details: row.field::<Option<&str>>(14)?.map(details).transpose()?,
    })
}
