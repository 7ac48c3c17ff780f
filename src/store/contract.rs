//! Postgres keeps the contract that the actors are tested against in memory.

use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use pgfleet_actors::model::Token;
use pgfleet_actors::sim::contract::{Backend, Reach};
use pgfleet_actors::store::Store;
use tokio_postgres::{Client, NoTls};

use super::PgStore;
use crate::pg::Connector;
use crate::schema::Schema;
use crate::testing::TempPostgres;

static SERVER: LazyLock<TempPostgres> = LazyLock::new(|| {
    let server = TempPostgres::builder().setting("max_connections", "500").start();
    server.unwrap_or_else(|error| panic!("{error}"))
});

/// A schema of the test's own, which also shows that fleets in one database do not meet.
struct Postgres(Schema);

/// Runs `sql` on a connection of its own, and returns that.
async fn session(sql: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(SERVER.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(sql).await.unwrap();
    client
}

#[async_trait(?Send)]
impl Backend for Postgres {
    type Fence = Client;

    async fn fresh() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self(Schema::new(&format!("fleet_{}", NEXT.fetch_add(1, Ordering::Relaxed))).unwrap())
    }

    async fn connect(&self) -> Rc<dyn Store> {
        let connector = Connector::new(SERVER.url()).unwrap();
        Rc::new(PgStore::open(connector, self.0.clone(), true, true).await.unwrap())
    }

    /// The fence takes its locks in a deferred trigger, and a sweep finds it by its name.
    async fn fence(&self, Token(token): Token, reach: Reach) -> Client {
        let rename = if reach == Reach::Beyond { "SET LOCAL application_name = 'app'" } else { "" };
        let schema = &self.0;
        session(&format!(
            "BEGIN; SELECT {schema}.fence({token}); SET CONSTRAINTS ALL IMMEDIATE; {rename}"
        ))
        .await
    }

    async fn commit(&self, fence: Client) -> bool {
        fence.batch_execute("COMMIT").await.is_ok()
    }

    async fn ask_to_drain(&self, name: &str) {
        let sql = format!("SELECT {}.drain($1)", self.0);
        session("").await.execute(&sql, &[&name]).await.unwrap();
    }
}

pgfleet_actors::store_contract!(
    #[tokio::test]
    Postgres
);
