//! An actix-web app with one worker for each tenant, a health probe and metrics.
//!
//! The worker is declared in the transaction that creates the tenant, so neither can exist without
//! the other. The example tries its own routes and ends; with `--serve` it stays up for yours.

#[path = "support/client.rs"]
mod client;
mod support;

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use actix_web::error::{ErrorInternalServerError, ErrorPaymentRequired};
use actix_web::web::{Data, Path};
use actix_web::{App, HttpResponse, HttpServer, delete, get, post};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use pgfleet::{BoxError, Declare, Fleet, Health, Remove, Tick};

use self::client::{expect, request};

const MOST_TENANTS: i64 = 2;

/// The pass: stands in for fetching a tenant's orders from somewhere.
async fn sync(tick: Tick, table: String) -> Result<(), BoxError> {
    let tx = tick.transaction().await?;
    tx.execute(&format!("UPDATE {table} SET syncs = syncs + 1 WHERE name = $1"), &[&tick.key()])
        .await?;
    Ok(tx.commit().await?)
}

fn table(schema: &str) -> String {
    format!("{schema}.tenant")
}

/// Returns whether the plan allows another tenant.
async fn create_tenant(fleet: &Fleet, name: &str) -> Result<bool, BoxError> {
    let table = table(fleet.schema());
    let mut client = fleet.pool().get().await?;
    let tx = client.transaction().await?;
    tx.execute(&format!("INSERT INTO {table} (name) VALUES ($1)"), &[&name]).await?;
    fleet.send_in(&*tx, Declare::new("sync", name).poll_rate(Duration::from_millis(200))).await?;
    let tenants: i64 = tx.query_one(&format!("SELECT count(*) FROM {table}"), &[]).await?.get(0);
    if tenants > MOST_TENANTS {
        return Ok(false); // rolls back the tenant and its worker together
    }
    tx.commit().await?;
    Ok(true)
}

async fn delete_tenant(fleet: &Fleet, name: &str) -> Result<(), BoxError> {
    let mut client = fleet.pool().get().await?;
    let tx = client.transaction().await?;
    // The row goes first: from here on, no pass for this tenant can commit.
    fleet.send_in(&*tx, Remove::new("sync", name).if_exists()).await?;
    tx.execute(&format!("DELETE FROM {} WHERE name = $1", table(fleet.schema())), &[&name]).await?;
    Ok(tx.commit().await?)
}

/// One line for each worker, with how often its tenant was synced.
async fn list_tenants(fleet: &Fleet) -> Result<String, BoxError> {
    let sql = format!(
        "SELECT coalesce(string_agg(format('%s: %s, %s', w.key, w.state,
                    CASE WHEN t.syncs > 0 THEN 'synced' ELSE 'not synced' END), E'\\n' ORDER BY w.key), '')
         FROM {}.worker_state w LEFT JOIN {} t ON t.name = w.key",
        fleet.schema(),
        table(fleet.schema())
    );
    Ok(fleet.pool().get().await?.query_one(&sql, &[]).await?.get(0))
}

#[post("/tenants/{name}")]
async fn create(fleet: Data<Fleet>, name: Path<String>) -> actix_web::Result<&'static str> {
    let allowed = create_tenant(&fleet, &name).await.map_err(ErrorInternalServerError)?;
    allowed.then_some("created").ok_or_else(|| ErrorPaymentRequired("too many tenants"))
}

#[delete("/tenants/{name}")]
async fn remove(fleet: Data<Fleet>, name: Path<String>) -> actix_web::Result<&'static str> {
    delete_tenant(&fleet, &name).await.map(|()| "deleted").map_err(ErrorInternalServerError)
}

#[get("/tenants")]
async fn list(fleet: Data<Fleet>) -> actix_web::Result<String> {
    list_tenants(&fleet).await.map_err(ErrorInternalServerError)
}

/// Serves as the liveness and the readiness probe, since the server listens only once the fleet has
/// started. A restart does not mend an unreachable database, so reconnecting passes.
#[get("/health")]
async fn health(fleet: Data<Fleet>) -> HttpResponse {
    match fleet.health() {
        alive @ (Health::Healthy | Health::Reconnecting) => {
            HttpResponse::Ok().body(format!("{alive:?}"))
        }
        gone => HttpResponse::ServiceUnavailable().body(format!("{gone:?}")),
    }
}

#[get("/metrics")]
async fn metrics(prometheus: Data<PrometheusHandle>) -> String {
    prometheus.render()
}

/// The recorder keeps every sample until it is scraped or its upkeep runs. Without this task it
/// would grow for as long as nobody scrapes it.
fn install_recorder(builder: PrometheusBuilder) -> Result<PrometheusHandle, BoxError> {
    let prometheus = builder.install_recorder()?;
    let recorder = prometheus.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            recorder.run_upkeep();
        }
    });
    Ok(prometheus)
}

#[actix_web::main]
async fn main() -> Result<(), BoxError> {
    // The recorder must be in place before the fleet starts.
    let prometheus = Data::new(install_recorder(PrometheusBuilder::new())?);
    let db = support::Database::open("web")?;
    let tenants = table(&db.schema);
    let ddl =
        format!("CREATE TABLE {tenants} (name text PRIMARY KEY, syncs bigint NOT NULL DEFAULT 0)");
    let builder = Fleet::builder(&db.url).schema(&db.schema);
    let fleet = builder.worker_fn("sync", move |tick| sync(tick, tenants.clone())).start().await?;
    fleet.pool().get().await?.batch_execute(&ddl).await?;

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let handle = Data::new(fleet.clone());
    let app = move || {
        let app = App::new().app_data(handle.clone()).app_data(prometheus.clone());
        app.service((create, remove, list, health, metrics))
    };
    let server = HttpServer::new(app).workers(1).disable_signals().listen(listener)?.run();
    let stop = server.handle();
    actix_web::rt::spawn(server);
    println!("listening on http://{address}");

    if std::env::args().any(|argument| argument == "--serve") {
        fleet.wait_for_signal().await?;
    } else {
        tour(address).await?;
    }
    // The last requests may still need the fleet and its pool.
    stop.stop(true).await;
    Ok(fleet.shutdown().await?)
}

/// Uses the app as a client would.
async fn tour(app: SocketAddr) -> Result<(), BoxError> {
    expect(app, "POST /tenants/acme", "created").await?;
    expect(app, "POST /tenants/globex", "created").await?;
    expect(app, "POST /tenants/initech", "too many tenants").await?;
    expect(app, "GET /tenants", "acme: running, synced\nglobex: running, synced").await?;
    expect(app, "DELETE /tenants/acme", "deleted").await?;
    expect(app, "GET /tenants", "globex: running, synced").await?;
    expect(app, "GET /health", "Healthy").await?;

    let all = request(app, "GET /metrics").await?;
    let won = r#"pgfleet_claims_total{kind="sync",outcome="won"} 2"#;
    println!("GET /metrics");
    all.lines()
        .filter(|line| line.starts_with("pgfleet_claims"))
        .for_each(|line| println!("    {line}"));
    if all.contains(won) { Ok(()) } else { Err(format!("the metrics lack {won}").into()) }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn resident_kib() -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn the_recorder_does_not_grow_while_nobody_scrapes_it() {
        // Buckets are quicker to fill than the default summaries, and keep samples in the same way.
        let _prometheus = install_recorder(PrometheusBuilder::new().set_buckets(&[1.0]).unwrap());
        let (histogram, before) = (::metrics::histogram!("seconds"), resident_kib());
        for _ in 0..200 {
            (0..10_000).for_each(|_| histogram.record(0.5));
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
        // All the samples together take 32 MB.
        let grown = resident_kib().saturating_sub(before);
        assert!(grown < 16_000, "the process grew by {grown} KiB");
    }
}
