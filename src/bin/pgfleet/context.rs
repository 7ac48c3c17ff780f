//! The way to the database that the command line names.

use std::time::Duration;

use pgfleet::Fleet;
use pgfleet::admin;
use pgfleet::inspect::Inspector;
use pgfleet::tokio_postgres::Client;
use postgres_protocol::escape::escape_identifier;
use tokio::time::timeout;

pub use self::admin::Filter;
use crate::args::{Command, ConnectionArgs};
use crate::failure::Failure;
use crate::text;

pub struct Context {
    pub fleet: Fleet,
    pub inspector: Inspector,
    /// For what a command that changes things must look up, with no more than its own grants.
    pub sql: admin::Views,
    /// The schema as a quoted identifier.
    pub schema: String,
    pub timeout: Duration,
    /// Whether the schema had to be migrated, which only `migrate` does.
    pub was_behind: bool,
}

impl Context {
    pub async fn open(connection: &ConnectionArgs, command: &Command) -> Result<Self, Failure> {
        let variable = |name| std::env::var(name).ok().filter(|url| !url.is_empty());
        let url = (connection.database_url.clone())
            .or_else(|| variable("PGFLEET_DATABASE_URL"))
            .or_else(|| variable("DATABASE_URL"))
            // An unset shell variable must not lead to whichever server is the local default.
            .filter(|url| !url.trim().is_empty())
            .ok_or_else(|| {
                let ways = "give --database-url, or set PGFLEET_DATABASE_URL or DATABASE_URL";
                Failure::Usage(format!("no database was named: {ways}"))
            })?;
        let builder = || Fleet::builder(&url).schema(&connection.schema).listen(false);
        let checked = timeout(connection.timeout, builder().migrate(false).start()).await;
        let checked = checked.map_err(|_| silence(connection.timeout))?;
        let was_behind = checked.is_err();
        let fleet = match (checked, command) {
            // A migration waits for as long as it must, and says what for.
            (Err(pgfleet::Error::Schema(_)), Command::Migrate { drain, .. }) => {
                if *drain {
                    admin::drain_and_migrate(builder()).await?;
                }
                builder().start().await?
            }
            (checked, _) => checked?,
        };
        Ok(Self {
            inspector: fleet.inspect().timeout(connection.timeout),
            sql: admin::Views::new(&fleet, connection.timeout),
            fleet,
            schema: escape_identifier(&connection.schema),
            timeout: connection.timeout,
            was_behind,
        })
    }

    pub async fn close(self) {
        // It holds no lease, so this only says goodbye to the server.
        let _ = self.fleet.shutdown().await;
    }

    pub fn actions(&self) -> admin::Actions<'_> {
        admin::Actions::new(&self.inspector)
    }

    pub async fn transaction<T>(
        &self,
        body: impl AsyncFnOnce(&Client) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.actions().transaction(body).await
    }
}

pub fn silence(waited: Duration) -> Failure {
    Failure::CouldNot(format!("the database gave no answer in {}", text::exact(waited)))
}
