//! A transactional outbox. A trigger wakes the relay, a late commit is not skipped, and the rows
//! that were relayed are deleted.

mod support;

use std::time::Duration;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::{BoxError, Declare, Fleet};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::support::Database;

const PATIENCE: Duration = Duration::from_secs(5);

/// The columns that the relay needs.
#[derive(Clone, serde::Deserialize)]
struct Message {
    id: i64,
    body: String,
}

fn tables(schema: &str) -> String {
    format!(
        "CREATE TABLE {schema}.outbox (
             id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
             xid  xid8 NOT NULL DEFAULT pg_current_xact_id(),
             body text NOT NULL
         );
         CREATE INDEX ON {schema}.outbox (xid);

         CREATE FUNCTION {schema}.wake_relay() RETURNS trigger LANGUAGE plpgsql AS $$
         BEGIN
             PERFORM {schema}.wake('relay', 'orders');
             RETURN NULL;
         END $$;
         CREATE TRIGGER wake_relay AFTER INSERT ON {schema}.outbox
             FOR EACH STATEMENT EXECUTE FUNCTION {schema}.wake_relay();"
    )
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let db = Database::open("outbox")?;
    // A channel stands in for the broker. It is outside Postgres, so it gets each row at least once.
    let (broker, mut published) = mpsc::channel(16);
    let relay = cursor::worker(move |batch: Batch<Message>| {
        let broker = broker.clone();
        async move {
            for message in batch.rows() {
                broker.send(message.clone()).await?;
            }
            Ok(())
        }
    });
    let fleet = Fleet::builder(&db.url).schema(&db.schema).worker("relay", relay).start().await?;
    let (app, slow_app) = (fleet.pool().get().await?, fleet.pool().get().await?);
    app.batch_execute(&tables(&db.schema)).await?;

    // It polls only every 30 s. The trigger does the rest.
    let outbox = (db.schema.as_str(), "outbox");
    let row = Declare::new("relay", "orders").poll_rate(Duration::from_secs(30));
    fleet.send(row.config(Cursor::new(outbox))).await?;

    let mut expect = async |id: i64| -> Result<(), BoxError> {
        let message = timeout(PATIENCE, published.recv()).await?.ok_or("the relay has gone")?;
        println!("published {}: {}", message.id, message.body);
        if message.id == id { Ok(()) } else { Err(format!("expected message {id}").into()) }
    };
    let insert = format!("INSERT INTO {}.outbox (body) VALUES ($1)", db.schema);
    app.execute(&insert, &[&"order placed"]).await?;
    expect(1).await?;

    slow_app.batch_execute("BEGIN").await?;
    slow_app.execute(&insert, &[&"order paid, in a transaction that commits late"]).await?;
    app.execute(&insert, &[&"another order placed"]).await?;
    expect(3).await?;
    slow_app.batch_execute("COMMIT").await?;
    expect(2).await?;

    let caught_up = async {
        while cursor::lag(&app, &db.schema, "relay", "orders").await? > 0 {
            sleep(Duration::from_millis(20)).await;
        }
        Ok::<_, BoxError>(())
    };
    timeout(PATIENCE, caught_up).await??;
    let deleted = cursor::passed(&app, &db.schema, outbox).await?.delete(&app).await?;
    println!("deleted the {deleted} rows that every cursor has passed");
    fleet.shutdown().await?;
    if deleted == 3 { Ok(()) } else { Err("expected to delete 3 rows".into()) }
}
