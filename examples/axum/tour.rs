//! Uses the app as a client would, and fails if an answer is wrong. An app needs none of this.

#[path = "../support/client.rs"]
mod client;

use std::net::SocketAddr;

use pgfleet::BoxError;

use self::client::expect;
use crate::routes::App;

pub async fn run(address: SocketAddr, app: &App) -> Result<(), BoxError> {
    expect(address, "POST /tenants/acme", "created").await?;
    expect(address, "POST /tenants/globex", "created").await?;
    expect(address, "POST /tenants/initech", "too many tenants").await?;
    // Each tenant has three pages of 1,500 cents. A payment that was applied twice would show here.
    expect(address, "GET /balances", "9000 cents in 10 accounts").await?;
    expect(address, "POST /reports", "requested").await?;
    expect(address, "GET /reports", "4 large accounts").await?;
    expect(address, "DELETE /tenants/acme", "deleted").await?;
    expect(address, "GET /health", "Healthy").await?;
    expect(address, "GET /balances", "9000 cents in 10 accounts").await?;

    let (pollers, projectors, is_scheduled): (Vec<String>, i64, bool) = sqlx::query_as(
        "SELECT ARRAY(SELECT key FROM worker WHERE kind = 'poll'),
                (SELECT count(DISTINCT projector) FROM balance),
                EXISTS (SELECT FROM worker_state WHERE kind = 'report' AND next_run_at IS NOT NULL)",
    )
    .fetch_one(&app.pool)
    .await?;
    println!(
        "pollers: {pollers:?}; projectors that had work: {projectors}; report scheduled: {is_scheduled}"
    );
    if pollers != ["globex"] || projectors < 2 || !is_scheduled {
        return Err("expected one poller, several projectors and a next report".into());
    }
    match crate::vendor::REFUSED.load(std::sync::atomic::Ordering::Relaxed) {
        0 => Ok(()),
        refused => Err(format!("the vendor answered {refused} calls with 429").into()),
    }
}
