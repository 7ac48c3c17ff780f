//! The history's latest events in groups, for the dashboard's overview.

use jiff::Timestamp;
use serde::Deserialize;

use super::filter::Filter;
use super::{ClaimChange, Inspector, json};
use crate::Error;

/// Claims of one replica that began, or ended for one reason, within the same ten seconds.
#[derive(Deserialize)]
pub(crate) struct Handoff {
    /// When the last of them did.
    #[serde(with = "json")]
    pub(crate) at: Timestamp,
    /// What happened to them.
    pub(crate) event: ClaimChange,
    /// The replica's name.
    pub(crate) replica: Option<String>,
    /// Why they ended.
    pub(crate) reason: Option<String>,
    /// How many there were.
    pub(crate) rows: u64,
    /// Whether there may have been more, which were too far back to be counted.
    pub(crate) rows_is_capped: bool,
    /// The kind of one of the rows.
    pub(crate) kind: String,
    /// That row's key.
    pub(crate) key: String,
}

impl Inspector {
    /// The latest changes of hands, latest first: up to `most` groups among the history's last
    /// 20,000 events.
    pub(crate) async fn handoffs(&self, most: u32) -> Result<Vec<Handoff>, Error> {
        const EVENTS: u32 = 20_000;
        let sql = format!(
            "WITH latest AS MATERIALIZED (
                 SELECT *, date_bin('10 seconds', at, 'epoch') AS bin FROM {}.history ORDER BY at DESC LIMIT {EVENTS}
             )
             SELECT max(at) AS at, event, replica, reason, count(*) AS rows,
                    bin = (SELECT min(bin) FROM latest) AND (SELECT count(*) FROM latest) = {EVENTS} AS rows_is_capped,
                    (array_agg(kind))[1] AS kind, (array_agg(key))[1] AS key
             FROM latest GROUP BY bin, event, replica, reason ORDER BY 1 DESC LIMIT {most}",
            self.db.schema
        );
        self.db.select(&sql, &Filter::default()).await?.parse()
    }
}
