//! The app's HTTP routes.

use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use pgfleet::{BoxError, Declare, Fire, Fleet, Health, Remove};
use sqlx::PgPool;

const MOST_TENANTS: i64 = 2;

#[derive(Clone)]
pub struct App {
    pub fleet: Fleet,
    pub pool: PgPool,
}

pub fn router(app: App) -> Router {
    Router::new()
        .route("/tenants/{name}", post(create_tenant).delete(delete_tenant))
        .route("/balances", get(balances))
        .route("/reports", get(reports).post(run_report_now))
        .route("/health", get(health))
        .with_state(app)
}

/// The tenant and its poller are created in one transaction, so neither exists without the other.
async fn create_tenant(State(app): State<App>, Path(name): Path<String>) -> Answer {
    let mut tx = app.pool.begin().await?;
    sqlx::query("INSERT INTO tenant VALUES ($1)").bind(&name).execute(&mut *tx).await?;
    let poller = Declare::new("poll", name).poll_rate(Duration::from_millis(200));
    app.fleet.send_in_sqlx(&mut tx, poller).await?;

    let tenants: i64 =
        sqlx::query_scalar("SELECT count(*) FROM tenant").fetch_one(&mut *tx).await?;
    if tenants > MOST_TENANTS {
        return Ok((StatusCode::PAYMENT_REQUIRED, "too many tenants".into())); // rolls back both
    }
    tx.commit().await?;
    Ok((StatusCode::CREATED, "created".into()))
}

async fn delete_tenant(State(app): State<App>, Path(name): Path<String>) -> Answer {
    let mut tx = app.pool.begin().await?;
    // The row goes first: from here on, no pass for this tenant can commit.
    app.fleet.send_in_sqlx(&mut tx, Remove::new("poll", &name).if_exists()).await?;
    sqlx::query("DELETE FROM tenant WHERE name = $1").bind(name).execute(&mut *tx).await?;
    tx.commit().await?;
    Ok((StatusCode::OK, "deleted".into()))
}

async fn balances(State(app): State<App>) -> Answer {
    let summary =
        "SELECT format('%s cents in %s accounts', coalesce(sum(cents), 0), count(*)) FROM balance";
    Ok((StatusCode::OK, sqlx::query_scalar(summary).fetch_one(&app.pool).await?))
}

/// Whichever replica holds the schedule runs it, and tonight's firing stays as it is.
async fn run_report_now(State(app): State<App>) -> Answer {
    app.fleet.send(Fire::new("report", "nightly")).await?;
    Ok((StatusCode::ACCEPTED, "requested".into()))
}

async fn reports(State(app): State<App>) -> Answer {
    let asked_for =
        "SELECT large_accounts || ' large accounts' FROM report WHERE requested ORDER BY day";
    let lines: Vec<String> = sqlx::query_scalar(asked_for).fetch_all(&app.pool).await?;
    Ok((StatusCode::OK, lines.join("\n")))
}

/// A restart does not mend an unreachable database, so reconnecting passes.
async fn health(State(app): State<App>) -> (StatusCode, String) {
    let health = app.fleet.health();
    let is_alive = matches!(health, Health::Healthy | Health::Reconnecting);
    let status = if is_alive { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, format!("{health:?}"))
}

type Answer = Result<(StatusCode, String), Failure>;

struct Failure(BoxError);

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        eprintln!("a request failed: {}", self.0);
        (StatusCode::INTERNAL_SERVER_ERROR, "failed").into_response()
    }
}
