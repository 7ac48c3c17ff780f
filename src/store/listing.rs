//! A reconcile's statements. An idle one is a single read.

use std::time::Duration;

use pgfleet_actors::model::{LeaseId, Row, RowId};
use pgfleet_actors::store::{FreedCount, Listing, MailId, Mark, Request, Standing};
use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::audit::Xmin;
use super::page::{PAGE, PAGE_BYTES, details, is_cut_short};
use super::{Fields, PgStore, first, micros, parse};
use crate::Error;

/// How long a replica leaves tidying alone after it failed.
const TIDY_PAUSE: Duration = Duration::from_secs(60);

/// How long a reconcile goes on freeing expired claims before it lists. The next one frees more.
pub(super) const SWEEP_TIME: Duration = Duration::from_millis(500);

pub(super) fn standing(word: &str) -> Standing {
    match word {
        "managing" => Standing::Managing,
        "unclaimed" => Standing::Unclaimed,
        "draining" => Standing::Draining,
        _ => Standing::Expired,
    }
}

fn mailed(look: &tokio_postgres::Row) -> Result<Vec<(RowId, Option<MailId>)>, Error> {
    let rows = look.field::<Option<Vec<i64>>>("mailed_rows")?.unwrap_or_default();
    let ids = look.field::<Option<Vec<Option<i64>>>>("mail_ids")?.unwrap_or_default();
    let mut mailed: Vec<_> =
        rows.into_iter().zip(ids).map(|(row, id)| (RowId(row), id.map(MailId))).collect();
    mailed.sort_unstable();
    Ok(mailed)
}

fn row(row: &tokio_postgres::Row) -> Result<Row, Error> {
    let text = |column| {
        let bytes = row.field::<Option<&[u8]>>(column)?;
        Ok::<_, Error>(bytes.map(String::from_utf8_lossy))
    };
    Ok(Row {
        id: RowId(row.field("id")?),
        version: row.field::<Xmin>("version")?.0,
        kind: row.field::<&str>("kind")?.into(),
        key: text("key")?.unwrap_or_default().into(),
        scope: text("scope")?.map(Into::into).unwrap_or_default(),
        requires: text("requires")?.as_deref().map(parse).transpose()?.unwrap_or_default(),
        weight: row.field::<i32>("weight")?.unsigned_abs(),
        target: row.field::<Option<i32>>("target")?.map(i32::unsigned_abs),
        suspended: row.field("suspended")?,
        details: details(row)?,
    })
}

fn server_run(mark: &str) -> &str {
    mark.split_once('@').map_or("", |(_, run)| run)
}

impl PgStore {
    pub(super) async fn list(&self, request: &Request) -> Result<Listing, Error> {
        let mut looked = self.look(request).await?;
        if first(&looked)?.field("leases_due")? {
            self.sweep_leases().await?;
            looked = self.look(request).await?;
        }
        let sessions = match request.sessions {
            true => {
                self.session_states(first(&looked)?, server_run(first(&looked)?.field("mark")?))?
            }
            false => None,
        };
        if first(&looked)?.field("tidying_due")? {
            self.tidy(request.history_retention).await;
        }
        let look = first(&looked)?;
        let ids = |column: &str| {
            let mut ids = look.field::<Option<Vec<i64>>>(column)?.unwrap_or_default();
            ids.sort_unstable();
            ids.dedup();
            Ok::<_, Error>(ids)
        };
        let row_ids = |ids: Vec<i64>| ids.into_iter().map(RowId).collect();
        let (missed, mut changed): (bool, _) = (look.field("missed")?, ids("changed")?);
        changed.extend(request.again.iter().map(|row| row.0));
        changed.sort_unstable();
        changed.dedup();
        let count = |column| look.field::<Option<i64>>(column).map(|n| n.map(i64::cast_unsigned));
        let members = look.field::<Option<&str>>("members")?.map(parse).transpose()?;
        let mark = Mark(look.field::<&str>("mark")?.into());
        self.note_server_run(&mark);
        let standing = standing(look.field("standing")?);
        self.managing
            .replace((standing == Standing::Managing).then(|| (request.lease, mark.clone())));
        // The rows are read after the mark was taken. What changes in between is listed again.
        Ok(Listing {
            mark,
            standing,
            missed,
            rows: match missed {
                true => self.all_rows(request.lease).await?,
                false if look.field("has_row")? && changed.len() == 1 => {
                    Vec::from_iter(look.field::<Option<i64>>("id")?.map(|_| row(look)).transpose()?)
                }
                false => self.some_rows(request.lease, &changed).await?,
            },
            changed: row_ids(changed),
            freed: row_ids(ids("freed")?),
            freed_count: FreedCount {
                listed: count("freed_listed")?.unwrap_or(0),
                total: count("freed_total")?,
            },
            claimed: row_ids(ids("claimed")?),
            woken: row_ids(ids("woken")?),
            mailed: mailed(look)?,
            members,
            sessions,
        })
    }

    /// After a failover, the other lanes' connections may still lead to the old server.
    fn note_server_run(&self, mark: &Mark) {
        let run = server_run(&mark.0);
        if self.server_run.replace(Some(run.to_owned())).is_some_and(|earlier| earlier != run) {
            self.source.retire();
        }
    }

    /// No row waits for tidying, so a failure does not fail the reconcile.
    async fn tidy(&self, retention: Duration) {
        if self.tidy_paused_until.get().is_some_and(|until| Instant::now() < until) {
            return;
        }
        let params = [(&micros(retention) as _, Type::INT8)];
        if let Err(error) = self.reconciles.query(&self.call("_tidy($1)"), &params).await {
            self.tidy_paused_until.set(Some(Instant::now() + TIDY_PAUSE));
            // An outage has a warning of its own.
            if !matches!(error, Error::Unavailable(_)) {
                tracing::warn!(%error, "could not sweep the history and the change log");
            }
        }
    }

    pub(super) async fn sweep_leases(&self) -> Result<(), Error> {
        let (sql, until) = (self.call("_sweep()"), Instant::now() + SWEEP_TIME);
        while first(&self.reconciles.query(&sql, &[]).await?)?.field(0)? && Instant::now() < until {
        }
        Ok(())
    }

    async fn look(&self, request: &Request) -> Result<Vec<tokio_postgres::Row>, Error> {
        let was_managing = self.managing.borrow().as_ref().is_some_and(|(lease, mark)| {
            *lease == request.lease && request.since.as_ref() == Some(mark)
        });
        let params = [
            (&request.lease.0 as _, Type::INT8),
            (&request.since.as_ref().map(|mark| &*mark.0) as _, Type::TEXT),
            (&was_managing as _, Type::BOOL),
            (&request.members as _, Type::BOOL),
            (&micros(request.history_retention) as _, Type::INT8),
            (&request.count_freed as _, Type::BOOL),
        ];
        let sql = self.call_with_sessions("_listing($1, $2, $3, $4, $5, $6)", request.sessions);
        self.reconciles.query(&sql, &params).await
    }

    async fn all_rows(&self, lease: LeaseId) -> Result<Vec<Row>, Error> {
        let (mut rows, mut next) = (Vec::new(), Some(i64::MIN));
        while let Some(after) = next {
            let page = self.scan(&self.reconciles, "_row_ids($1, $2, $3)", lease, after).await?;
            let mut ids: Vec<i64> = first(&page)?.field("ids")?;
            ids.sort_unstable();
            rows.extend(self.some_rows(lease, &ids).await?);
            next = first(&page)?.field("last_seen")?;
        }
        Ok(rows)
    }

    /// `ids` must be sorted.
    async fn some_rows(&self, lease: LeaseId, mut ids: &[i64]) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        while !ids.is_empty() {
            let asked = &ids[..ids.len().min(PAGE)];
            let page = self.rows(lease, asked).await?;
            let cut_at = page.last().filter(|_| is_cut_short(page.iter().map(|row| &row.details)));
            ids =
                &ids[cut_at.map_or(asked.len(), |row| ids.partition_point(|&id| id <= row.id.0))..];
            rows.extend(page);
        }
        Ok(rows)
    }

    async fn rows(&self, lease: LeaseId, ids: &[i64]) -> Result<Vec<Row>, Error> {
        let params = [
            (&lease.0 as _, Type::INT8),
            (&ids as _, Type::INT8_ARRAY),
            (&(PAGE_BYTES as i64) as _, Type::INT8),
        ];
        let found = self.reconciles.query(&self.call("_rows_by_id($1, $2, $3)"), &params).await?;
        found.iter().map(row).collect()
    }
}
