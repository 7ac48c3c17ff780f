//! The pages over plain HTTP: their states, their headers and their cost.

use futures_util::future::join_all;
use pgfleet::ui::Access;
use pgfleet::{Declare, Fleet};
use serde_json::json;

use super::serve;
use crate::support::db::TestDb;
use crate::support::http::get;
use crate::support::proxy::Proxy;

#[tokio::test]
async fn an_empty_fleet_and_a_wrong_address_each_say_what_to_do() {
    let db = TestDb::new().await;
    let app = serve(&Fleet::builder(db.url()).start().await.unwrap(), Access::read_only()).await;
    for (path, status, text) in [
        ("/", 200, "pgfleet declare"),
        ("/rows", 200, "No rows yet"),
        ("/rows?q=x&state=stuck", 200, "No row matches"),
        ("/replicas", 200, "No replica is up"),
        ("/row?kind=a&key=b", 404, "There is no row"),
        ("/replica?name=a", 404, "No replica is named"),
        ("/nowhere", 404, "no such page"),
        ("/row?kind=a", 400, "`key`"),
        ("/row?kind=a&key=%00", 400, "not valid"),
        ("/rows?state=sleepy", 400, "running, failing"),
        ("/rows?after=zz", 400, "page token"),
    ] {
        let reply = get(app, path).await;
        reply.assert(status, text);
        let policy = reply.header("content-security-policy");
        assert!(
            policy.contains("default-src 'none'; script-src 'self';") && !policy.contains("unsafe"),
            "{policy}"
        );
        assert!(!reply.body.contains("//"), "a page names no other host: {reply:?}");
    }
}

#[tokio::test]
async fn a_row_shows_its_lag_and_any_time_that_postgres_can_hold() {
    let db = TestDb::new().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let setup = "CREATE TABLE outbox (id bigserial PRIMARY KEY, xid xid8 NOT NULL DEFAULT pg_current_xact_id());
                 CREATE INDEX ON outbox (xid); INSERT INTO outbox SELECT FROM generate_series(1, 3);
                 INSERT INTO pgfleet.worker (kind, key, switched_at, configured_at) VALUES ('odd', '', '-infinity', 'infinity')";
    db.client().await.batch_execute(setup).await.unwrap();
    for table in ["outbox", "missing"] {
        fleet.send(Declare::new("relay", table).config(json!({ "follow": table }))).await.unwrap();
    }
    let app = serve(&fleet, Access::read_only()).await;
    get(app, "/row?kind=relay&key=outbox").await.assert(200, "<dd>3 rows</dd>");
    get(app, "/row?kind=relay&key=missing").await.assert(200, "<dd>unknown");
    get(app, "/row?kind=odd&key=").await.assert(200, "No live replica runs its kind");
    get(app, "/").await.assert(200, "3 of 3 rows");
}

#[tokio::test]
async fn ten_browsers_at_once_cause_one_survey() {
    let db = TestDb::new().await;
    Fleet::builder(db.url()).start().await.unwrap();
    let proxy = Proxy::start(db.port());
    let app = serve(
        &Fleet::builder(db.url_via(proxy.port())).start().await.unwrap(),
        Access::read_only(),
    )
    .await;
    let replies = join_all((0..10).map(|_| get(app, "/"))).await;
    assert!(replies.iter().all(|reply| reply.status == 200));
    assert_eq!(proxy.requests("_count_rows_as_owner"), 1);
}
