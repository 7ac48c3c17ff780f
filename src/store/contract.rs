//! Postgres keeps the contract that the actors are tested against in memory.

use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use pgfleet_actors::sim::contract::Backend;
use pgfleet_actors::store::Store;

use super::{PgStore, Schema};
use crate::connect::Connector;
use crate::testing::TempPostgres;

static SERVER: LazyLock<TempPostgres> = LazyLock::new(|| {
    let server = TempPostgres::builder().setting("max_connections", "500").start();
    server.unwrap_or_else(|error| panic!("{error}"))
});

/// A schema of the test's own, which also shows that fleets in one database do not meet.
struct Postgres(Schema);

#[async_trait(?Send)]
impl Backend for Postgres {
    async fn fresh() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self(Schema::new(&format!("fleet_{}", NEXT.fetch_add(1, Ordering::Relaxed))).unwrap())
    }

    async fn connect(&self) -> Rc<dyn Store> {
        let connector = Connector::new(SERVER.url()).unwrap();
        Rc::new(PgStore::open(connector, self.0.clone(), true, true).await.unwrap())
    }
}

pgfleet_actors::store_contract!(
    #[tokio::test]
    Postgres
);
