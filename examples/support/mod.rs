//! Gives an example a database. An app has its own, and needs none of this.

use pgfleet::testing::TempPostgres;
use pgfleet::{BoxError, Fleet};

/// The server that `PGFLEET_DATABASE_URL` names, or else a throwaway one.
///
/// The example keeps everything in [`schema`](Self::schema), its own tables too, and dropping this
/// removes that schema.
pub struct Database {
    pub url: String,
    /// It needs no quotes.
    pub schema: String,
    throwaway: Option<TempPostgres>,
}

impl Database {
    pub fn open(example: &str) -> Result<Self, BoxError> {
        let schema = format!("pgfleet_{example}_{}", std::process::id());
        if let Ok(url) = std::env::var("PGFLEET_DATABASE_URL") {
            return Ok(Self { url, schema, throwaway: None });
        }
        let server = TempPostgres::start()?;
        Ok(Self { url: server.url().to_owned(), schema, throwaway: Some(server) })
    }

    async fn drop_schema(&self) -> Result<(), BoxError> {
        let fleet = Fleet::builder(&self.url).schema(&self.schema).migrate(false).start().await?;
        let sql = format!("DROP SCHEMA {} CASCADE", self.schema);
        fleet.pool().get().await?.batch_execute(&sql).await?;
        Ok(fleet.shutdown().await?)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if self.throwaway.is_some() {
            return;
        }
        let remove = || tokio::runtime::Runtime::new()?.block_on(self.drop_schema());
        if let Ok(Err(error)) = std::thread::scope(|scope| scope.spawn(remove).join()) {
            eprintln!("schema {} was not removed: {error}", self.schema);
        }
    }
}
