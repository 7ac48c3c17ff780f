//! What each action does to the database, and what the log says of it.

use std::time::Duration;

use pgfleet::{Declare, Fleet, MANAGER_KIND, Remove, SetPollRate, Suspend};
use serde_json::json;
use tracing::Level;

use super::{everything, serve};
use crate::support::db::TestDb;
use crate::support::fleet::{holds, value};
use crate::support::holder::until;
use crate::support::http::{get, post};
use crate::support::incident::Upstream;
use crate::support::logs::Logs;

#[tokio::test]
async fn each_action_takes_effect_and_is_logged_with_its_user() {
    let (db, logs, upstream) = (TestDb::new().await, Logs::capture(), Upstream::broken());
    let (sql, first) = (db.client().await, upstream.replica(db.url(), "a").start().await.unwrap());
    first.send(Declare::new("sync", "x").poll_rate(Duration::from_secs(3600))).await.unwrap();
    first.send(Declare::new("report", "r").config(json!({ "cron": "@daily" }))).await.unwrap();
    until(&sql, "SELECT count(*) = 1 FROM pgfleet.run").await;
    let second = upstream.replica(db.url(), "b").start().await.unwrap();
    until(&sql, "SELECT bool_and(state = 'active') FROM pgfleet.replica").await;
    let app = serve(&first, everything().user("kim")).await;
    let act = async |path: &str, form: &str, done: &str| {
        let reply = post(app, path, form).await;
        assert!(
            reply.status == 303 && reply.header("location").ends_with(&format!("done={done}")),
            "{reply:?}"
        );
    };

    act("/wake?kind=sync&key=x", "", "woken").await;
    until(&sql, "SELECT count(*) = 2 FROM pgfleet.run").await;
    act("/fire?kind=report&key=r", "", "fired").await;
    get(app, "/move?kind=sync&key=x")
        .await
        .assert(200, r#"replica</option><option value="b">b</option></select>"#);
    assert!(!get(app, "/drain?name=a").await.body.contains("No other active replica"));
    post(app, "/move?kind=sync&key=x", "to=nobody").await.assert(409, "nobody");
    act("/move?kind=sync&key=x", "to=b", "moving").await;
    holds(&second, &["x"]).await;
    act("/drain?name=b", "", "draining").await;
    holds(&first, &["x"]).await;
    post(app, "/drain?name=c", "").await.assert(404, "No live replica");
    act("/suspend?kind=sync&key=x", "reason=a%0Ab", "suspended").await;
    holds(&first, &[]).await;
    act("/resume?kind=sync&key=x", "", "resumed").await;
    act("/resume?kind=sync&key=x", "", "nothing").await;
    holds(&first, &["x"]).await;

    let logged = logs.containing("dashboard action: ");
    assert!(
        logged.iter().all(|event| event.level == Level::INFO && event.field("user") == Some("kim"))
    );
    assert_eq!(logged.len(), 9);
    assert_eq!(
        logged[6].message,
        r#"dashboard action: suspend kind "sync", key "x", reason "a\nb""#
    );
    assert_eq!(logs.containing("dashboard action failed").len(), 2);

    first.send(Suspend::new(MANAGER_KIND, "")).await.unwrap();
    get(app, "/").await.assert(200, "resume?kind=pgfleet.manager&amp;key=");
    act("/resume?kind=pgfleet.manager&key=", "", "resumed").await;
}

#[tokio::test]
async fn a_change_sets_only_what_was_changed_and_asks_before_it_lowers_the_target() {
    let db = TestDb::new().await;
    let (sql, fleet) = (db.client().await, Fleet::builder(db.url()).start().await.unwrap());
    fleet.send(Declare::new("sync", "x")).await.unwrap();
    let app = serve(&fleet, everything()).await;
    let change = async |fields: &str| {
        post(
            app,
            "/change?kind=sync&key=x",
            &format!("old_poll_rate=1s&old_target=1&old_weight=1&{fields}"),
        )
        .await
    };
    let settings = async || {
        value::<String>(&sql, "SELECT concat(poll_rate, ' ', target, ' ', weight) FROM pgfleet.worker WHERE key = 'x'").await
    };

    fleet.send(SetPollRate::new("sync", "x", Duration::from_secs(7))).await.unwrap();
    assert_eq!(change("poll_rate=1s&target=no-limit&weight=5").await.status, 303);
    assert_eq!(settings().await, "00:00:07  5");
    for (fields, why) in [
        ("poll_rate=soon&target=2&weight=1", "is no poll rate"),
        ("poll_rate=1%2C000ms&target=1&weight=1", "ambiguous"),
        ("poll_rate=1s&target=10001&weight=1", "0 to 10000"),
        ("poll_rate=2s&target=1&weight=0", "1 to 1000000"),
    ] {
        change(fields).await.assert(400, why);
    }
    change("poll_rate=250ms&target=0&weight=1").await.assert(200, "stops the row everywhere");
    assert_eq!(settings().await, "00:00:07  5");
    assert_eq!(change("poll_rate=250ms&target=0&weight=1&confirmed_target=0").await.status, 303);
    assert_eq!(settings().await, "00:00:00.25 0 5");

    fleet.send(Declare::new("sync", "x").config(json!({"cron": "@daily"}))).await.unwrap();
    change("poll_rate=1s&target=2&weight=1").await.assert(400, "one replica at a time");

    fleet.send(Remove::new("sync", "x")).await.unwrap();
    change("poll_rate=2s&target=1&weight=1").await.assert(404, "There is no row");
}
