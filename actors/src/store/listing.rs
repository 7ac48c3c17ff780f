//! Hearing of changes, listing them, and checking that none was missed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::LocalBoxStream;
use tokio::time::Instant;

use super::{Incoming, KindLoad, MailId, Member, SessionStates, Standing};
use crate::Error;
use crate::model::{LeaseId, Row, RowId, RowVersion, Token};

/// The calls that tell a replica what there is to run.
#[async_trait(?Send)]
pub trait ListingStore {
    /// Sweeps expired leases and old history, and delivers mail that is due. Then it lists what changed in the lease's chain.
    ///
    /// A sweep frees a bounded number of claims and skips those that are locked, so it can take
    /// several. Fails with [`Error::Schema`] if the schema is missing or has gone back to an older
    /// version.
    async fn reconcile(&self, request: &Request) -> Result<Listing, Error>;

    /// The next page of what the lease should know, beginning above the row `after`.
    async fn audit(&self, lease: LeaseId, after: RowId) -> Result<AuditPage, Error>;

    /// Yields [`Notification::Change`] when it begins to listen, and then every notification, whoever
    /// it is for. It ends when the connection does. `None` if this replica only polls.
    fn listen(&self) -> Option<LocalBoxStream<'static, Notification>>;
}

/// Says who has something to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notification {
    /// Any replica's reconcile may find something. Changes in the next moment send no notification.
    Change,
    /// The same, after a quiet time. The next change sends a notification, however soon it comes.
    LoneChange,
    /// A row that this lease holds was woken, or was told something. For the next moment, more of
    /// the same sends no notification.
    ForLease(LeaseId),
    /// A row that this lease holds was asked something.
    Ask(LeaseId),
    /// An on-demand row that nobody holds was asked something.
    AskUnheld,
    /// The asker with this [address](crate::store::AskerId::address) has a reply.
    Reply(u32),
    /// Something has happened to a shared limit.
    Limit(super::LimitNews),
}

/// A point in the order of commits. Only the store that made it can read it, and it means nothing
/// once the server has been restarted, replaced or restored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark(pub Arc<str>);

/// What a reconcile asks for.
#[derive(Clone, Debug)]
pub struct Request {
    /// Whose chain and kinds to list.
    pub lease: LeaseId,
    /// The mark of the last listing that was taken in.
    pub since: Option<Mark>,
    /// Rows to list as if they had changed.
    pub again: Vec<RowId>,
    /// Read the [total](FreedCount::total) of freed claims.
    pub count_freed: bool,
    /// List the members, changed or not.
    pub members: bool,
    /// Look at the leases' sessions.
    pub sessions: bool,
    /// History older than this is swept, unless another replica has asked for longer within a day.
    pub history_retention: Duration,
}

/// What a reconcile found. The lists of ids may name rows outside the chain.
#[derive(Clone, Debug)]
pub struct Listing {
    /// Where the next reconcile goes on from.
    pub mark: Mark,
    /// Where the lease stands.
    pub standing: Standing,
    /// The store cannot tell what happened since the request's mark, or there was none. So it is
    /// whenever the database may have gone back in time. `rows` is then the whole chain.
    pub missed: bool,
    /// The rows among `changed` that are in the chain and of the lease's kinds, whatever they require.
    pub rows: Vec<Row>,
    /// Rows that were declared, changed or removed, or that a `Move` named.
    pub changed: Vec<RowId>,
    /// Rows that had a claim freed, or a claim on an earlier life.
    pub freed: Vec<RowId>,
    /// How many claims that was.
    pub freed_count: FreedCount,
    /// Rows that were claimed by an attempt on that row alone. Such a claim sends no notification.
    pub claimed: Vec<RowId>,
    /// Rows that were woken.
    pub woken: Vec<RowId>,
    /// Rows that got mail, with its id, in ascending order. Mail that was sent again comes without.
    pub mailed: Vec<(RowId, Option<MailId>)>,
    /// Some of that mail, which saves its holder a read.
    pub asks: ListedAsks,
    /// How soon to reconcile again, if this replica is the one to deliver the next delayed mail.
    pub due_in: Option<Duration>,
    /// The members of every scope, by ascending lease: if asked for, if something was missed,
    /// or if they changed in more than their loads.
    pub members: Option<Vec<Member>>,
    /// If there are no `members`: all loads in those kinds in which any has changed.
    pub loads: Vec<KindLoad>,
    /// The leases' sessions, if they were asked for and the store is not behind a pooler.
    pub sessions: Option<SessionStates>,
}

/// Small asks that wait for the lease's own rows.
#[derive(Clone, Debug)]
pub struct ListedAsks {
    /// The asks.
    pub by_id: BTreeMap<(RowId, MailId), Incoming>,
    /// They were waiting at this time or later.
    pub read_at: Instant,
}

/// How many claims have been freed, counted in two ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FreedCount {
    /// Those that the change feed has named since the request's mark.
    pub listed: u64,
    /// A number that is kept apart from the feed, and rises by one with each freed claim. It may
    /// change in any way when a lease begins or ends.
    /// It is present if it was asked for, or if the listing missed something.
    pub total: Option<u64>,
}

/// What a replica compares with its memory, for one range of row ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditPage {
    /// The rows that the lease is eligible for, by ascending id. There may be none, even if more pages follow.
    pub rows: Vec<(RowId, RowVersion)>,
    /// The lease's claims, by ascending row.
    pub claims: Vec<(RowId, Token)>,
    /// Whether a wake, a requested firing or mail may be waiting for one of those claims' rows.
    pub has_requests: bool,
    /// The last id that the page covers. `None` if it reaches the end of the table.
    pub goes_on_after: Option<RowId>,
}
