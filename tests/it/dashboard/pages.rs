//! The pages over plain HTTP: their states, their headers and their cost.

use std::time::Duration;

use futures_util::future::join_all;
use pgfleet::ui::Access;
use pgfleet::{Declare, Fleet, Resume, Retire, SetLimit, SetTarget, Suspend, Target};
use serde_json::json;

use super::{ROW, everything, fresh, one_row, serve};
use crate::support::db::TestDb;
use crate::support::holder::until;
use crate::support::http::{get, submit};
use crate::support::incident::{Upstream, declare};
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
        ("/retired", 200, "No row is retired"),
        ("/mail", 200, "Nothing is set aside"),
        ("/limits", 200, "pgfleet limit set"),
        ("/limits?name=a", 404, "There is no limit"),
        ("/mail?state=waiting", 400, "Give both"),
        ("/replicas?sort=height", 400, "`load`"),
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
            policy.contains("default-src 'none'; script-src 'self' 'sha256-")
                && !policy.contains("unsafe"),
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

#[tokio::test]
async fn a_resume_or_a_new_target_does_not_restart_the_time_of_a_state() {
    let db = TestDb::new().await;
    let (sql, fleet) =
        (db.client().await, Upstream::broken().replica(db.url(), "a").start().await.unwrap());
    declare(&fleet, &["failing"]).await;
    until(&sql, "SELECT failures > 1 FROM pgfleet.worker_state").await;
    fleet.send(Suspend::new("sync", "failing")).await.unwrap();
    until(&sql, "SELECT holders = '{}' FROM pgfleet.worker_state").await;
    let age = "UPDATE pgfleet.slot SET failing_since = now() - interval '3 hours';
               UPDATE pgfleet.worker SET switched_at = now() - interval '2 hours' WHERE kind = 'sync'";
    sql.batch_execute(age).await.unwrap();

    fleet.send(SetTarget::new("sync", "failing", Target::Replicas(2))).await.unwrap();
    fresh(&fleet, "/row?kind=sync&key=failing").await.assert(200, "suspended for 2h");
    fleet.send(Resume::new("sync", "failing")).await.unwrap();
    until(&sql, "SELECT state = 'failing' FROM pgfleet.worker_state").await;
    fresh(&fleet, "/row?kind=sync&key=failing")
        .await
        .assert(200, "times in a row, the first 3h ago");
}

#[tokio::test]
async fn of_many_replicas_the_overview_shows_the_hottest_and_their_page_sorts() {
    let (db, fleet) = one_row().await;
    let replicas = "SELECT pgfleet._join('web-' || n, '', '{sync}', '{}', 300000000, NULL, '', '{}', 1, '{}', 3) FROM generate_series(10, 41) n;
                    INSERT INTO pgfleet.lease_load (lease_id, kind, weight, slots, changes)
                    SELECT id, 'sync', CASE name WHEN 'web-41' THEN 100 WHEN 'web-40' THEN 1 ELSE 50 END, 0, 0 FROM pgfleet.lease;
                    SELECT pgfleet._store_summary(id, 10000000, jsonb_build_array('{\"kind\": \"sync\", \"instances\": 1, \"claims\": 0,
                        \"passes\": 9, \"failures\": 0, \"duration\": 9, \"max_duration\": 1, \"polling\": 9000000, \"lateness\": 0, \"max_lateness\": 0,
                        \"row_ids\": [], \"row_passes\": [], \"row_duration\": [], \"row_max_duration\": [], \"row_polling\": []}'::jsonb))
                    FROM pgfleet.lease WHERE name = 'web-40'";
    db.client().await.batch_execute(replicas).await.unwrap();
    let names = async |page| {
        let body = fresh(&fleet, page).await.body;
        Vec::from_iter(body.split("replica?name=").skip(1).map(|rest| rest[..6].to_owned()))
    };
    let shown = names("/overview").await;
    assert_eq!((shown.len(), &*shown[0], &*shown[9]), (10, "web-41", "web-40"));
    assert_eq!(fresh(&fleet, "/overview").await.body.matches(r#"<meter value="1.000""#).count(), 1);
    for (page, first) in [
        ("/replicas", "web-10"),
        ("/replicas?sort=load", "web-41"),
        ("/replicas?sort=threads", "web-40"),
    ] {
        let all = names(page).await;
        assert_eq!((all.len(), &*all[0]), (32, first), "{page}");
    }
}

#[tokio::test]
async fn a_retired_row_is_listed_keeps_its_page_and_is_brought_back() {
    let (_db, fleet) = one_row().await;
    fleet
        .send(pgfleet::Tell::new("sync", "x", 1).after(Duration::from_secs(7230)).timer("trial"))
        .await
        .unwrap();
    fleet.send(Retire::new("sync", "x")).await.unwrap();
    let app = serve(&fleet, everything()).await;
    get(app, "/overview").await.assert(200, "All rows are retired");
    get(app, "/rows?q=X").await.assert(200, r#"href="retired?q=X""#);
    get(app, "/retired?q=X").await.assert(200, "row?kind=sync&amp;key=x");
    get(app, "/retired?q=y").await.assert(200, "No retired row matches");
    let page = get(app, ROW).await;
    for text in ["It was retired", "trial", "due in 2h"] {
        page.assert(200, text);
    }
    assert!(!page.body.contains("Suspend"), "{page:?}");
    submit(app, "/bring_back?kind=sync&key=x", "").await.assert_done("brought_back");
    let page = get(app, ROW).await;
    for text in ["unserved", "secret-config", "trial"] {
        page.assert(200, text);
    }
}

#[tokio::test]
async fn the_limits_show_their_use_their_keys_and_their_pauses() {
    let (db, fleet) = one_row().await;
    fleet
        .send(SetLimit::new("vendor").rate(1000, Duration::from_secs(3600)).at_once(5))
        .await
        .unwrap();
    fleet.send(SetLimit::new("<mailer>").rate(10, Duration::from_secs(1))).await.unwrap();
    let used = "INSERT INTO pgfleet.limit_budget (name, key, rate_set_at, period, lent, paused_until, needed_until)
                SELECT 'vendor', 'tenant-' || n, now(), floor(pgfleet._periods(now(), '1 hour')), n,
                       CASE n WHEN 7 THEN now() + interval '10 min' END, now() + interval '1 hour' FROM generate_series(1, 300) n;
                SELECT pgfleet.pause_limit('<mailer>', '10 min')";
    db.client().await.batch_execute(used).await.unwrap();
    let all = fresh(&fleet, "/limits").await;
    for text in
        ["&lt;mailer&gt;", "paused for 9m", "of 1000 per 1h", "300 keys", "1 of them paused"]
    {
        all.assert(200, text);
    }
    let keys = fresh(&fleet, "/limits?name=vendor").await;
    let at = |text| keys.body.find(text).unwrap_or_else(|| panic!("no {text} in {keys:?}"));
    assert!(
        at("tenant-7<") < at("tenant-290<")
            && at("tenant-290<") < at("tenant-200<")
            && at("tenant-200<") < at("There are more")
    );
    fresh(&fleet, "/limits?name=vendor&q=NT-3").await.assert(200, "tenant-3<");
    let overview = fresh(&fleet, "/overview").await;
    overview.assert(200, "The limit &lt;mailer&gt; is paused for 9m");
    assert!(!overview.body.contains("vendor"), "one key's pause is routine");
}
