//! A reconcile's statements. An idle one is a single read.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::stream::LocalBoxStream;
use pgfleet_actors::model::{LeaseId, RowId};
use pgfleet_actors::store::{
    AuditPage, FreedCount, Incoming, KindLoad, ListedAsks, Listing, ListingStore, MailId, Mark,
    Member, Notification, Request, set_loads,
};
use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::leases::standing;
use super::{PgStore, duration, list, listen, micros};
use crate::Error;
use crate::pg::{Fields, first, parse};

/// How long a replica leaves tidying alone after it failed.
const TIDY_PAUSE: Duration = Duration::from_secs(60);

/// The wait before another try to deliver mail that is due, when the last one delivered none.
const DELIVERY_PAUSE: Duration = Duration::from_millis(50);

#[async_trait(?Send)]
impl ListingStore for PgStore {
    async fn reconcile(&self, request: &Request) -> Result<Listing, Error> {
        self.explained(self.list(request).await).await
    }

    async fn audit(&self, lease: LeaseId, after: RowId) -> Result<AuditPage, Error> {
        self.audit_page(lease, after, true).await
    }

    fn listen(&self) -> Option<LocalBoxStream<'static, Notification>> {
        self.listen.then(|| listen::notifications(self.source.clone(), self.schema.clone()))
    }
}

/// Reads the column `loads`.
pub(super) fn loads(row: &Row) -> Result<Vec<KindLoad>, Error> {
    row.field::<Option<&str>>("loads")?.map_or(Ok(Vec::new()), parse)
}

/// Reads the column `members`, and gives them their loads.
pub(super) fn members(row: &Row) -> Result<Option<Vec<Member>>, Error> {
    let Some(json) = row.field("members")? else { return Ok(None) };
    let mut members: Vec<Member> = parse(json)?;
    set_loads(&mut members, &loads(row)?);
    Ok(Some(members))
}

fn sorted_ids(ids: impl IntoIterator<Item = i64>) -> Vec<RowId> {
    let mut ids: Vec<_> = ids.into_iter().map(RowId).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

type Mailed = Vec<(RowId, Option<MailId>)>;

/// The mail that is news, and those of its asks that came along.
fn mail(look: &Row, read_at: Instant) -> Result<(Mailed, ListedAsks), Error> {
    let ids = list(look, "mailed_rows")?.into_iter().zip(list::<Option<i64>>(look, "mail_ids")?);
    let mut mailed: Mailed = ids.map(|(row, id)| (RowId(row), id.map(MailId))).collect();
    let bodies = list::<Option<Vec<u8>>>(look, "ask_bodies")?;
    let times = list::<Option<i64>>(look, "ask_ages")?
        .into_iter()
        .zip(list::<Option<i64>>(look, "ask_times_left")?);
    let contents = bodies.into_iter().zip(list::<Option<&str>>(look, "ask_traceparents")?);
    let asks = mailed.iter().zip(contents).zip(times).filter_map(
        |((&(row, id), (body, trace)), (age, left))| {
            let ask = Incoming {
                id: id?,
                sent_as: None,
                timer: None,
                traceparent: trace.map(Into::into),
                body: body?,
                age: duration(age?),
                time_left: left.map(duration),
                tries: Default::default(),
                is_copy: false,
            };
            Some(((row, ask.id), ask))
        },
    );
    let asks = ListedAsks { by_id: asks.collect(), read_at };
    mailed.sort_unstable();
    Ok((mailed, asks))
}

fn server_run(mark: &str) -> &str {
    mark.split_once('@').map_or("", |(_, run)| run)
}

impl PgStore {
    async fn list(&self, request: &Request) -> Result<Listing, Error> {
        let began = Instant::now();
        let mut looked = self.look(request).await?;
        if first(&looked)?.field("leases_due")? {
            self.sweep_leases().await?;
            looked = self.look(request).await?;
        }
        let mut least_wait = Duration::ZERO;
        if first(&looked)?.field::<Option<i64>>("due_in")?.is_some_and(|micros| micros <= 0) {
            match self.deliver_due(self.next_due.get()).await {
                Ok(1..) => looked = self.look(request).await?,
                Ok(_) => least_wait = DELIVERY_PAUSE,
                Err(error @ Error::Unavailable(_)) => return Err(error),
                // The rows go on, whatever becomes of the delayed mail.
                Err(error) => {
                    tracing::warn!(%error, "could not deliver the mail that is due");
                    least_wait = Duration::from_secs(1);
                }
            }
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
        let again = request.again.iter().map(|row| row.0);
        let changed = sorted_ids(list(look, "changed")?.into_iter().chain(again));
        let (missed, freed) = (look.field("missed")?, list(look, "freed")?);
        let mark = Mark(look.field::<&str>("mark")?.into());
        self.note_server_run(&mark);
        let (members, (mailed, asks)) = (members(look)?, mail(look, began)?);
        // The rows are read after the mark was taken. What changes in between is listed again.
        Ok(Listing {
            mark,
            standing: standing(look.field("standing")?),
            missed,
            rows: match look.field("changed_rows")? {
                _ if missed => self.all_rows(request.lease).await?,
                Some(json) if request.again.is_empty() => {
                    self.with_details(request.lease, json).await?
                }
                _ => self.some_rows(request.lease, &changed).await?,
            },
            changed,
            freed_count: FreedCount {
                listed: freed.len() as u64,
                total: look.field::<Option<i64>>("freed_total")?.map(i64::cast_unsigned),
            },
            freed: sorted_ids(freed),
            claimed: sorted_ids(list(look, "claimed")?),
            woken: sorted_ids(list(look, "woken")?),
            mailed,
            asks,
            due_in: look.field::<Option<i64>>("due_in")?.map(|wait| duration(wait).max(least_wait)),
            loads: if members.is_some() { Vec::new() } else { loads(look)? },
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

    async fn look(&self, request: &Request) -> Result<Vec<Row>, Error> {
        let params = [
            (&request.lease.0 as _, Type::INT8),
            (&request.since.as_ref().map(|mark| &*mark.0) as _, Type::TEXT),
            (&request.members as _, Type::BOOL),
            (&micros(request.history_retention) as _, Type::INT8),
            (&request.count_freed as _, Type::BOOL),
            (&self.next_due.get() as _, Type::TIMESTAMPTZ),
        ];
        let sql = self.call_with_sessions("_listing($1, $2, $3, $4, $5, $6)", request.sessions);
        let looked = self.reconciles.query(&sql, &params).await?;
        self.next_due.set(first(&looked)?.field::<Option<SystemTime>>("next_due")?);
        Ok(looked)
    }

    /// Delivers a batch of the mail that is due, and returns how many. None is due before `since`.
    pub(crate) async fn deliver_due(&self, since: Option<SystemTime>) -> Result<i64, Error> {
        let params = [(&since as _, Type::TIMESTAMPTZ)];
        first(&self.reconciles.query(&self.call("_deliver_due($1)"), &params).await?)?.field(0)
    }
}
