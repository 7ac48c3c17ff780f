//! Writing through other drivers than tokio-postgres.

mod diesel_example;
mod handlers;
mod receipts;

// The same cases run on each version of sqlx.
#[path = "sqlx"]
mod sqlx_0_8 {
    use ::sqlx_0_8 as sqlx;

    mod escapes;
    mod messages;
    mod pending;
    mod pool;
    mod steps;
    mod transactions;
}

#[path = "sqlx"]
#[allow(clippy::duplicate_mod)]
mod sqlx_0_9 {
    use ::sqlx;

    mod escapes;
    mod macros;
    mod messages;
    mod pending;
    mod pool;
    mod steps;
    mod transactions;
}

use pgfleet::cursor::Cursor;
use pgfleet::schedule::{Missed, Schedule};
use pgfleet::testing::TestInstance;
use pgfleet::{Builder, Declare};
use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::holder::ledger;

#[derive(serde::Deserialize)]
struct Event {
    id: i64,
}

/// Creates the ledger, and a table `event` with the ids 1 to 5.
async fn five_events(db: &TestDb) -> Client {
    let sql = ledger(db).await;
    let create = "CREATE TABLE event (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                                      xid xid8 NOT NULL DEFAULT pg_current_xact_id());
                  CREATE INDEX ON event (xid);
                  INSERT INTO event SELECT FROM generate_series(1, 5)";
    sql.batch_execute(create).await.unwrap();
    sql
}

/// Claims a cursor of the kind `job`, which takes the events two at a time.
async fn cursor_on_events(builder: Builder) -> TestInstance {
    let row = Declare::new("job", "x").config(Cursor::new("event").batch_size(2));
    TestInstance::claim(builder, row).await.unwrap()
}

/// Claims a schedule of the kind `job`, which owes the firings of 1 January 2001, 2002 and 2003.
async fn schedule_three_years_behind(builder: Builder) -> TestInstance {
    let yearly = Schedule::new("0 0 0 1 1 * 2001-2003,2999").unwrap().missed(Missed::All);
    let instance = TestInstance::claim(builder, Declare::new("job", "x").config(yearly)).await;
    let instance = instance.unwrap();
    instance.set_checkpoint(&serde_json::json!({"after": "2000-06-01T00:00:00Z"})).await.unwrap();
    instance
}
