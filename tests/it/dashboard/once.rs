//! An action takes effect once, and only on the facts that its user saw.

use std::time::Duration;

use futures_util::future::join_all;
use pgfleet::{Declare, Resume, SetPollRate, Suspend};
use serde_json::json;

use super::{CHANGE, SUSPEND, everything, is_suspended, one_row, reporting, serve};
use crate::support::db::TestDb;
use crate::support::fleet::{holds, value};
use crate::support::holder::until;
use crate::support::http::{get, hidden_fields, post, submit};
use crate::support::incident::{Upstream, declare};
use crate::support::proxy::{Loss, Proxy};

const FIRE: &str = "/fire?kind=report&key=r";
const FIRINGS: &str =
    "SELECT (SELECT count(*) FROM pgfleet.run) + (SELECT count(*) FROM pgfleet.fire_request)";

#[tokio::test]
async fn a_form_that_reaches_two_replicas_at_once_and_comes_again_later_fires_once() {
    let db = TestDb::new().await;
    let (sql, fleet) =
        (db.client().await, reporting(&Upstream::broken(), &db, "a").start().await.unwrap());
    fleet.send(Declare::new("report", "r").config(json!({ "cron": "@yearly" }))).await.unwrap();
    until(&sql, "SELECT count(*) = 1 FROM pgfleet.checkpoint").await;
    let apps = [serve(&fleet, everything()).await, serve(&fleet, everything()).await];
    let (own, colleagues) =
        (hidden_fields(&get(apps[0], FIRE).await), hidden_fields(&get(apps[1], FIRE).await));

    for reply in join_all(apps.repeat(3).into_iter().map(|app| post(app, FIRE, &own))).await {
        assert_eq!(reply.status, 303, "{reply:?}");
    }
    until(&sql, "SELECT count(*) > 0 FROM pgfleet.run").await;
    sql.batch_execute("UPDATE pgfleet.stored_mail SET sent_at = sent_at - interval '1 minute'")
        .await
        .unwrap();
    post(apps[1], FIRE, &own).await.assert_done("repeated");
    let asked = post(apps[1], FIRE, &colleagues).await;
    asked.assert(409, "Last fired from the dashboard: it was “not in the last day”");
    assert_eq!(value::<i64>(&sql, FIRINGS).await, 1);

    post(apps[1], FIRE, &hidden_fields(&asked)).await.assert_done("fired");
    until(&sql, "SELECT count(*) = 2 FROM pgfleet.run").await;
}

#[tokio::test]
async fn a_move_that_is_sent_again_after_the_row_has_arrived_leaves_it_there() {
    let (db, upstream) = (TestDb::new().await, Upstream::broken());
    let (sql, first) = (db.client().await, upstream.replica(db.url(), "a").start().await.unwrap());
    declare(&first, &["x"]).await;
    holds(&first, &["x"]).await;
    let second = upstream.replica(db.url(), "b").start().await.unwrap();
    until(&sql, "SELECT bool_and(state = 'active') FROM pgfleet.replica").await;
    let (app, path) = (serve(&first, everything()).await, "/move?kind=sync&key=x");
    let (own, colleagues) =
        (hidden_fields(&get(app, path).await), hidden_fields(&get(app, path).await));

    post(app, path, &own).await.assert_done("moving");
    holds(&second, &["x"]).await;
    assert_eq!(post(app, path, &own).await.status, 303);
    post(app, path, &colleagues).await.assert(409, "Held by: it was “a”, and is now “b”");
    let stays = "SELECT holders = '{b}' AND NOT EXISTS (SELECT FROM pgfleet.move_request) FROM pgfleet.worker_state";
    assert!(value::<bool>(&sql, stays).await);
}

#[tokio::test]
async fn a_colleagues_suspension_is_neither_overwritten_nor_undone_unseen() {
    let (db, fleet) = one_row().await;
    let (sql, app) = (db.client().await, serve(&fleet, everything()).await);
    let reason = async || {
        value::<Option<String>>(&sql, "SELECT suspended_reason FROM pgfleet.worker WHERE key = 'x'")
            .await
    };
    let form = hidden_fields(&get(app, SUSPEND).await) + "&reason=mine";
    fleet.send(Suspend::new("sync", "x").reason("theirs")).await.unwrap();
    let asked = post(app, SUSPEND, &form).await;
    asked.assert(409, "it was “not suspended”");
    asked.assert(409, "UTC: theirs”");
    asked.assert(409, r#"value="mine""#);
    assert_eq!(reason().await.as_deref(), Some("theirs"));

    let resume = "/resume?kind=sync&key=x";
    let button = hidden_fields(&get(app, resume).await);
    fleet.send(Suspend::new("sync", "x").reason("x".repeat(20_000))).await.unwrap();
    post(app, resume, &button).await.assert(409, "Nothing was done");
    post(app, resume, "").await.assert(409, "Resume");
    assert!(is_suspended(&db).await);
    submit(app, resume, "").await.assert_done("resumed");

    let form = hidden_fields(&get(app, SUSPEND).await);
    post(app, SUSPEND, &form).await.assert_done("suspended");
    fleet.send(Resume::new("sync", "x")).await.unwrap();
    assert_eq!(post(app, SUSPEND, &form).await.status, 303);
    assert!(!is_suspended(&db).await, "the same form suspended it again");
}

#[tokio::test]
async fn a_change_asks_again_with_a_colleagues_settings_and_keeps_what_was_typed() {
    let (db, fleet) = one_row().await;
    let (sql, app) = (db.client().await, serve(&fleet, everything()).await);
    fleet.send(Declare::new("sync", "x").config(json!({}))).await.unwrap();
    let form = hidden_fields(&get(app, CHANGE).await) + "&poll_rate=1s&target=3&weight=1";
    fleet.send(SetPollRate::new("sync", "x", Duration::from_secs(7))).await.unwrap();
    sql.batch_execute("UPDATE pgfleet.worker SET target = 2 WHERE key = 'x'").await.unwrap();

    let asked = post(app, CHANGE, &form).await;
    for text in [
        "Target: it was “1”, and is now “2”",
        r#"name="poll_rate" value="7s""#,
        r#"name="target" value="3""#,
    ] {
        asked.assert(409, text);
    }
    assert_eq!(value::<i32>(&sql, "SELECT target FROM pgfleet.worker WHERE key = 'x'").await, 2);
}

#[tokio::test]
async fn a_form_whose_commit_got_no_answer_can_safely_be_sent_again() {
    let db = TestDb::new().await;
    let (sql, fleet) =
        (db.client().await, reporting(&Upstream::broken(), &db, "a").start().await.unwrap());
    fleet.send(Declare::new("report", "r").config(json!({ "cron": "@yearly" }))).await.unwrap();
    until(&sql, "SELECT count(*) = 1 FROM pgfleet.checkpoint").await;
    let proxy = Proxy::start(db.port());
    let app = serve(
        &pgfleet::Fleet::builder(db.url_via(proxy.port())).start().await.unwrap(),
        everything(),
    )
    .await;
    let form = hidden_fields(&get(app, FIRE).await);

    // The action waits here, so that the next commit is its own.
    sql.batch_execute("BEGIN; LOCK TABLE pgfleet.fire_request").await.unwrap();
    let lose_the_commit = async {
        let other = db.client().await;
        until(&other, "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%._act(%' AND datname = current_database()").await;
        let trap = proxy.lose_reply("COMMIT", Loss::Cut);
        sql.batch_execute("COMMIT").await.unwrap();
        trap
    };
    let (unsure, trap) = tokio::join!(post(app, FIRE, &form), lose_the_commit);
    assert!(trap.sprung());
    unsure.assert(503, "will not do it twice");
    assert_eq!(post(app, FIRE, &hidden_fields(&unsure)).await.status, 303);
    until(&sql, "SELECT count(*) > 0 FROM pgfleet.run").await;
    assert_eq!(value::<i64>(&sql, FIRINGS).await, 1);
}
