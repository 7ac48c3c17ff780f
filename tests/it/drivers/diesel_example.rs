use diesel::pg::PgConnection;
use diesel::prelude::*;
use diesel::r2d2::{ConnectionManager, Pool};
use diesel::sql_types::{BigInt, Text};
use pgfleet::cursor::Batch;
use pgfleet::{BoxError, Tick};
use tokio::task::spawn_blocking;

diesel::table! { shipment (order_id) { order_id -> BigInt } }
diesel::table! { sync_log (tenant) { tenant -> Text } }

pub type Db = Pool<ConnectionManager<PgConnection>>;

#[derive(serde::Deserialize)]
pub struct Order {
    id: i64,
}

/// A plain pass, which commits only while its claim stands.
pub async fn sync(tick: Tick, db: Db) -> Result<(), BoxError> {
    spawn_blocking(move || {
        db.get()?.transaction(|tx| {
            diesel::sql_query("SELECT pgfleet.fence($1)")
                .bind::<BigInt, _>(tick.token())
                .execute(tx)?;
            let entry = sync_log::tenant.eq(tick.key());
            diesel::insert_into(sync_log::table).values(entry).execute(tx)?;
            Ok(())
        })
    })
    .await?
}

/// A cursor's handler, which ships each order exactly once.
pub async fn ship(batch: Batch<Order>, db: Db) -> Result<(), BoxError> {
    let receipt = batch.receipt()?;
    let rows: Vec<_> = batch.rows().iter().map(|order| shipment::order_id.eq(order.id)).collect();
    spawn_blocking(move || {
        db.get()?.transaction(|tx| {
            diesel::sql_query("SELECT pgfleet.record_progress($1)")
                .bind::<Text, _>(receipt)
                .execute(tx)?;
            diesel::insert_into(shipment::table).values(rows).execute(tx)?;
            Ok(())
        })
    })
    .await?
}
