//! An app on axum and sqlx: a poller for each tenant under one rate limit, sharded projectors, and a
//! nightly report with "run it now".
//!
//! The example tries its own routes and ends; with `--serve` it stays up for yours.

mod routes;
#[path = "../support/mod.rs"]
mod support;
mod tour;
mod vendor;
mod workers;

use pgfleet::cursor::Cursor;
use pgfleet::{BoxError, Fleet};
use sqlx::PgPool;
use sqlx::postgres::PgConnectOptions;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use self::routes::App;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // An app would use its own URL and tables, and leave pgfleet its default schema.
    let db = support::Database::open("axum")?;
    let server: PgConnectOptions = db.url.parse()?;
    let pool = PgPool::connect_with(server.options([("search_path", &db.schema)])).await?;

    let builder = Fleet::builder(&db.url).schema(&db.schema);
    let fleet = workers::register(builder, &pool).start().await?;
    sqlx::raw_sql(include_str!("tables.sql")).execute(&pool).await?;
    workers::declare(&fleet, Cursor::new((&*db.schema, "payment"))).await?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let app = App { fleet: fleet.clone(), pool: pool.clone() };
    let (stop, stopping) = oneshot::channel::<()>();
    let server = axum::serve(listener, routes::router(app.clone()));
    let server =
        tokio::spawn(server.with_graceful_shutdown(async { drop(stopping.await) }).into_future());
    println!("listening on http://{address}");

    if std::env::args().any(|argument| argument == "--serve") {
        fleet.wait_for_signal().await?;
    } else {
        tour::run(address, &app).await?;
    }
    // The last requests may still need the fleet, and the last passes the pool.
    drop(stop);
    server.await??;
    fleet.shutdown().await?;
    pool.close().await;
    Ok(())
}
