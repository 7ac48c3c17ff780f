//! `target_session_attrs`: whether a server is of the kind that is wanted.

use tokio_postgres::{Client, SimpleQueryMessage};

use super::ConnectionTask;
use super::error::HostError;
use crate::pg::conninfo::settings::Wanted;

impl Wanted {
    /// What to look for in each pass over the hosts.
    pub fn passes(&self) -> &[Self] {
        match self {
            Self::PreferStandby => &[Self::Standby, Self::Any],
            _ => std::slice::from_ref(self),
        }
    }

    fn judge(self, standby: bool, read_only: bool) -> Result<(), HostError> {
        match self {
            Self::ReadWrite | Self::Primary if standby => Err(HostError::Standby),
            Self::ReadWrite if read_only => Err(HostError::ReadOnly),
            Self::ReadOnly if !standby && !read_only => Err(HostError::Not("read-only")),
            Self::Standby if !standby => Err(HostError::Not("a standby")),
            _ => Ok(()),
        }
    }

    /// Costs no statement when the server's start-up report fits. A pooler may withhold that
    /// report or replay one from before a promotion, so a server is asked before it is refused.
    pub async fn check(
        self,
        client: &Client,
        connection: &mut ConnectionTask,
    ) -> Result<(), HostError> {
        let report = {
            let reported = |name| connection.parameter(name).map(|value| value == "on");
            reported("in_hot_standby").zip(reported("default_transaction_read_only"))
        };
        let fits = |(standby, read_only)| self.judge(standby, read_only).is_ok();
        if self == Self::Any || report.is_some_and(fits) {
            return Ok(());
        }
        let sql = "SELECT pg_catalog.pg_is_in_recovery(), \
                   pg_catalog.current_setting('transaction_read_only')";
        let row = first_row(client, connection, sql).await?;
        let says = |column: usize, value| row.get(column).and_then(Option::as_deref) == Some(value);
        self.judge(says(0, "t"), says(1, "on"))
    }
}

/// Runs a statement on a connection that nothing drives yet.
pub(crate) async fn first_row(
    client: &Client,
    connection: &mut ConnectionTask,
    sql: &str,
) -> Result<Vec<Option<String>>, HostError> {
    let messages = tokio::select! {
        biased;
        messages = client.simple_query(sql) => messages.map_err(HostError::Postgres)?,
        ended = connection => Err(ended.err().map_or(HostError::Closed, HostError::Postgres))?,
    };
    let row = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|column| Some(row.try_get(column).ok()??.into())).collect())
        }
        _ => None,
    });
    Ok(row.unwrap_or_default())
}
