//! Which actions are offered, what each does to the database, and what the log says of it.

use std::time::Duration;

use pgfleet::{
    Declare, Fleet, Kind, MANAGER_KIND, Remove, SetPollRate, SetTarget, Suspend, Target,
};
use serde_json::json;
use tracing::Level;

use super::{CHANGE, everything, fresh, reporting, serve};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::until;
use crate::support::http::{get, hidden_fields, post, submit};
use crate::support::incident::{Upstream, declare};
use crate::support::logs::Logs;

#[tokio::test]
async fn each_action_takes_effect_and_is_logged_with_its_user() {
    let (db, logs, upstream) = (TestDb::new().await, Logs::capture(), Upstream::broken());
    let (sql, first) = (db.client().await, reporting(&upstream, &db, "a").start().await.unwrap());
    first.send(Declare::new("sync", "x").poll_rate(Duration::from_secs(3600))).await.unwrap();
    first.send(Declare::new("report", "r").config(json!({ "cron": "@daily" }))).await.unwrap();
    until(&sql, "SELECT count(*) = 1 FROM pgfleet.run").await;
    let second = upstream.replica(db.url(), "b").start().await.unwrap();
    until(&sql, "SELECT bool_and(state = 'active') FROM pgfleet.replica").await;
    let app = serve(&first, everything().user("kim")).await;
    let act = async |path: &str, typed: &str, done: &str| {
        submit(app, path, typed).await.assert_done(done)
    };

    act("/wake?kind=sync&key=x", "", "woken").await;
    until(&sql, "SELECT count(*) = 2 FROM pgfleet.run WHERE kind = 'sync'").await;
    until(&sql, "SELECT next_run_at IS NOT NULL FROM pgfleet.worker_state WHERE kind = 'report'")
        .await;
    act("/fire?kind=report&key=r", "", "fired").await;
    get(app, "/move?kind=sync&key=x")
        .await
        .assert(200, r#"replica</option><option value="b">b</option></select>"#);
    submit(app, "/move?kind=sync&key=x", "to=nobody").await.assert(409, "nobody");
    act("/move?kind=sync&key=x", "to=b", "moving").await;
    holds(&second, &["x"]).await;
    act("/drain?name=b", "", "draining").await;
    holds(&first, &["r", "x"]).await;
    get(app, "/drain?name=c").await.assert(200, "no live replica has this name");
    act("/suspend?kind=sync&key=x", "reason=a%0Ab", "suspended").await;
    holds(&first, &["r"]).await;
    act("/resume?kind=sync&key=x", "", "resumed").await;
    holds(&first, &["r", "x"]).await;

    let logged = logs.containing("dashboard action: ");
    assert!(
        logged.iter().all(|event| event.level == Level::INFO && event.field("user") == Some("kim"))
    );
    assert_eq!(logged.len(), 7);
    assert_eq!(
        logged[5].message,
        r#"dashboard action: suspend kind "sync", key "x", reason "a\nb""#
    );
    assert_eq!(logs.containing("dashboard action failed").len(), 1);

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
    let change = async |typed: &str| submit(app, CHANGE, typed).await;
    let settings = async || {
        value::<String>(&sql, "SELECT concat(poll_rate, ' ', target, ' ', weight) FROM pgfleet.worker WHERE key = 'x'").await
    };

    fleet.send(SetPollRate::new("sync", "x", Duration::from_secs(7))).await.unwrap();
    assert_eq!(change("poll_rate=7s&target=no-limit&weight=5").await.status, 303);
    assert_eq!(settings().await, "00:00:07  5");
    for (fields, why) in [
        ("poll_rate=soon&target=no-limit&weight=1", "is no poll rate"),
        ("poll_rate=1%2C000ms&target=no-limit&weight=1", "ambiguous"),
        ("poll_rate=1s&target=10001&weight=1", "0 to 10000"),
        ("poll_rate=2s&target=no-limit&weight=0", "1 to 1000000"),
    ] {
        change(fields).await.assert(400, why);
    }
    change("poll_rate=250ms&target=0&weight=5").await.assert(200, "stops the row everywhere");
    assert_eq!(settings().await, "00:00:07  5");
    assert_eq!(change("poll_rate=250ms&target=0&weight=5&confirmed_target=0").await.status, 303);
    assert_eq!(settings().await, "00:00:00.25 0 5");

    fleet.send(Declare::new("sync", "x").config(json!({"cron": "@daily"}))).await.unwrap();
    change("poll_rate=1s&target=2&weight=1").await.assert(400, "one replica at a time");

    let form = hidden_fields(&get(app, CHANGE).await);
    fleet.send(Remove::new("sync", "x")).await.unwrap();
    post(app, CHANGE, &format!("{form}&poll_rate=2s&target=1&weight=1"))
        .await
        .assert(404, "There is no row");
}

#[tokio::test]
async fn a_row_offers_only_what_can_work() {
    let (db, upstream) = (TestDb::new().await, Upstream::broken());
    let (sql, fleet) = (db.client().await, reporting(&upstream, &db, "a").start().await.unwrap());
    let rows = [
        Declare::new("sync", "plain").config(json!({ "cron": "@daily" })),
        Declare::new("sync", "follower").config(json!({ "follow": "a-user" })),
        Declare::new("report", "r").config(json!({ "cron": "@daily" })),
        Declare::new("unserved", "u"),
    ];
    fleet.send(Declare::many(rows)).await.unwrap();
    holds(&fleet, &["follower", "plain", "r"]).await;
    until(&sql, "SELECT count(*) = 1 FROM pgfleet.checkpoint").await;
    let offered = async |kind: &str, key: &str| {
        let page = fresh(&fleet, &format!("/row?kind={kind}&key={key}")).await;
        let verbs = ["wake", "resume", "fire", "move", "rewind", "change", "suspend", "bring_back"];
        Vec::from_iter(verbs.into_iter().filter(|verb| page.body.contains(&format!("\"{verb}?"))))
            .join(" ")
    };
    assert_eq!(offered("sync", "plain").await, "wake change suspend");
    assert_eq!(offered("sync", "follower").await, "wake change suspend");
    assert_eq!(offered("report", "r").await, "wake fire change suspend");
    assert_eq!(offered("unserved", "u").await, "change suspend");

    let _other = upstream.replica(db.url(), "b").start().await.unwrap();
    until(&sql, "SELECT bool_and(state = 'active') FROM pgfleet.replica").await;
    assert_eq!(offered("sync", "plain").await, "wake move change suspend");
    assert_eq!(offered("report", "r").await, "wake fire change suspend");
    fleet.send(Suspend::new("sync", "plain")).await.unwrap();
    assert_eq!(offered("sync", "plain").await, "resume change");
}

#[tokio::test]
async fn a_drain_names_the_rows_that_would_stop_and_no_others() {
    let (db, upstream) = (TestDb::new().await, Upstream::broken());
    let sql = db.client().await;
    let fleet = upstream.replica(db.url(), "a").label("gpu", "1").start().await.unwrap();
    declare(&fleet, &["anywhere", "render"]).await;
    fleet.send(Declare::new("sync", "render").requires([("gpu", "1")])).await.unwrap();
    holds(&fleet, &["anywhere", "render"]).await;
    let named = async || {
        let form = fresh(&fleet, "/drain?name=a").await;
        Vec::from_iter(
            ["anywhere", "render", "too little room"]
                .into_iter()
                .filter(|text| form.body.contains(text)),
        )
    };
    assert_eq!(named().await, ["anywhere", "render"]);

    fleet.send(SetTarget::new(MANAGER_KIND, "", Target::Replicas(1))).await.unwrap();
    let standby = upstream.replica(db.url(), "b").start().await.unwrap();
    until(&sql, "SELECT bool_or(state = 'standby') FROM pgfleet.replica").await;
    assert_eq!(named().await, ["render"]);
    standby.shutdown().await.unwrap();

    fleet.send(Declare::new("sync", "anywhere").weight(5)).await.unwrap();
    let small = replica(db.url(), "c", LONG).label("gpu", "1");
    let _small = small
        .worker_fn(Kind::new("sync").max_weight(3), |_| async { Ok(()) })
        .start()
        .await
        .unwrap();
    assert_eq!(named().await, ["anywhere", "too little room"]);
}

#[tokio::test]
async fn a_drain_counts_the_rows_that_a_draining_replica_has_yet_to_hand_over() {
    let db = TestDb::new().await;
    let (sql, (entered, mut has_entered)) = (db.client().await, tokio::sync::watch::channel(false));
    let slow = replica(db.url(), "slow", LONG).worker_fn("sync", move |_| {
        entered.send_replace(true);
        std::future::pending()
    });
    let slow = slow.start().await.unwrap();
    slow.send(Declare::new("sync", "lingering")).await.unwrap();
    has_entered.wait_for(|has| *has).await.unwrap();
    let idle = async |name, kind| {
        replica(db.url(), name, LONG).worker_fn(kind, |_| async { Ok(()) }).start().await.unwrap()
    };
    let (last, _other) = (idle("last", "sync").await, idle("other", "report").await);
    sql.batch_execute("SELECT pgfleet.drain('slow')").await.unwrap();
    fresh(&last, "/drain?name=last").await.assert(200, "lingering");
    assert!(!fresh(&last, "/drain?name=other").await.body.contains("lingering"));

    sql.batch_execute("SELECT pgfleet.drain('last'); INSERT INTO pgfleet.worker (kind, key) VALUES ('sync', 'new')")
        .await
        .unwrap();
    fresh(&last, "/").await.assert(200, "A drained replica claims nothing until it is restarted: ");
}
