//! Shared limits on Postgres: from Rust, SQL and the command, behind a pooler, and in an app's tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::try_join_all;
use pgfleet::testing::TestInstance;
use pgfleet::{BoxError, Declare, Error, Fleet, RemoveLimit, SetLimit, Target, Tick};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::grants::documented;
use crate::support::cli::{fails, json, ok};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::pgbouncer::PgBouncer;
use crate::support::wait::{eventually, eventually_eq, within};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

async fn with_lease(url: &str) -> Fleet {
    replica(url, "a", LONG).worker_fn("idle", async |_: Tick| Ok(())).start().await.unwrap()
}

async fn has_permit(fleet: &Fleet, limit: &str, key: &str) -> bool {
    fleet.try_acquire_for(limit, key).await.unwrap().is_some()
}

#[tokio::test]
async fn replicas_keep_a_limit_and_a_pause_with_and_without_a_pooler() {
    #[derive(Default)]
    struct Api {
        open: AtomicUsize,
        peak: AtomicUsize,
        calls: [AtomicUsize; 3],
    }
    let db = TestDb::new().await;
    let (bouncer, api) = (PgBouncer::start(db.url()).await, Arc::new(Api::default()));
    let start = |(number, url): (usize, &str)| {
        let api = api.clone();
        let poll = move |tick: Tick| {
            let api = api.clone();
            async move {
                let _permit = tick.acquire("api").await?;
                api.peak.fetch_max(api.open.fetch_add(1, SeqCst) + 1, SeqCst);
                api.calls[number].fetch_add(1, SeqCst);
                sleep(Duration::from_millis(60)).await;
                api.open.fetch_sub(1, SeqCst);
                Ok(())
            }
        };
        replica(url, &number.to_string(), LONG).worker_fn("poll", poll).start()
    };
    let fleet =
        try_join_all([db.url(), bouncer.url(), bouncer.url()].into_iter().enumerate().map(start))
            .await
            .unwrap();
    fleet[1].send(SetLimit::new("api").rate(20, SECOND).at_once(2)).await.unwrap();
    let began = Instant::now();
    for key in ["a", "b", "c"] {
        let row =
            Declare::new("poll", key).target(Target::NoLimit).poll_rate(Duration::from_millis(1));
        fleet[0].send(row).await.unwrap();
    }
    let calls = async || api.calls.each_ref().map(|calls| calls.load(SeqCst));
    let made = eventually("calls from each", calls, |calls| calls.iter().all(|&n| n >= 15)).await;
    assert!(
        made.iter().sum::<usize>() as f64 <= began.elapsed().as_secs_f64() * 20.0 + 2.0,
        "{made:?}"
    );
    assert!(api.peak.load(SeqCst) <= 2);

    within("a permit", fleet[1].acquire("api")).await.unwrap().pause(HOUR).await.unwrap();
    let is_still = async || {
        let before = calls().await;
        sleep(SECOND).await;
        before == calls().await
    };
    eventually_eq("the calls to stop", is_still, true).await;
    let seen = async || json(db.url(), "limits").await[0].clone();
    let shown =
        eventually("the waiters", seen, |limit| limit["waiting"] == 9 && limit["in_use"] == 0)
            .await;
    assert!(shown["paused_until"].is_string(), "{shown}");
    within("the shutdown", try_join_all(fleet.iter().map(Fleet::shutdown))).await.unwrap();
}

#[tokio::test]
async fn a_place_comes_back_when_it_is_dropped_or_its_lease_ends() {
    let db = TestDb::new().await;
    let (a, b) = (with_lease(db.url()).await, with_lease(db.url()).await);
    a.send(SetLimit::new("export").at_once(1)).await.unwrap();
    let held = a.acquire("export").await.unwrap();
    assert!(!has_permit(&b, "export", "").await && has_permit(&b, "export", "other").await);
    a.send(RemoveLimit::new("export")).await.unwrap();
    let is_unknown = async || a.try_acquire("export").await.is_err();
    eventually_eq("the removal to be known", is_unknown, true).await;
    drop(held);
    a.send(SetLimit::new("export").at_once(1)).await.unwrap();
    drop(within("the removed limit's place", b.acquire("export")).await.unwrap());
    drop(within("the place", a.acquire("export")).await.unwrap());
    let _held = within("the dropped place", b.acquire("export")).await.unwrap();
    assert!(!has_permit(&a, "export", "").await);
    b.shutdown().await.unwrap();
    let _held = within("the ended lease's place", a.acquire("export")).await.unwrap();
    assert_eq!(b.acquire("export").await.unwrap_err(), Error::Stopped);
}

#[tokio::test]
async fn a_limit_is_set_in_a_transaction_which_holds_no_caller_up() {
    let db = TestDb::new().await;
    let (fleet, mut client) = (Fleet::builder(db.url()).start().await.unwrap(), db.client().await);
    let limit = SetLimit::new("it's \"odd\"").rate(1, HOUR).burst(1);
    let tx = client.transaction().await.unwrap();
    assert_eq!(fleet.send_in(&tx, limit.clone()).await, Ok(1));
    assert!(matches!(fleet.acquire("it's \"odd\"").await, Err(Error::UnknownLimit(_))));
    tx.commit().await.unwrap();

    let tx = client.transaction().await.unwrap();
    tx.batch_execute("SELECT pgfleet.pause_limit(name, '1 year') FROM pgfleet.shared_limit")
        .await
        .unwrap();
    let mut given = Vec::new();
    for key in ["x", "x", "x", "y"] {
        given.push(has_permit(&fleet, "it's \"odd\"", key).await);
    }
    assert_eq!(given, [true, true, false, true]);
    tx.commit().await.unwrap();
    assert!(!has_permit(&fleet, "it's \"odd\"", "z").await);
    let is_capped = "SELECT paused_until <= now() + '1 hour' FROM pgfleet.shared_limit";
    assert!(value::<bool>(&client, is_capped).await);
    client.batch_execute("UPDATE pgfleet.shared_limit SET paused_until = NULL").await.unwrap();
    eventually_eq(
        "the pause to be taken back",
        async || has_permit(&fleet, "it's \"odd\"", "z").await,
        true,
    )
    .await;
    for rate in ["0", "0.5", "1.5"] {
        let refusal = client
            .batch_execute(&format!("UPDATE pgfleet.shared_limit SET rate = {rate}"))
            .await
            .unwrap_err();
        assert!(refusal.as_db_error().unwrap().message().contains("whole_number"), "{refusal:?}");
    }
    for expected in [1, 0] {
        assert_eq!(fleet.send(RemoveLimit::new("it's \"odd\"")).await, Ok(expected));
    }
}

#[tokio::test]
async fn bad_terms_are_refused_and_the_extreme_ones_work() {
    let db = TestDb::new().await;
    let (fleet, limit) = (with_lease(db.url()).await, || SetLimit::new("api"));
    for (bad, why) in [
        (limit(), "needs a rate"),
        (limit().rate(0, SECOND), "the rate is 0"),
        (limit().rate(1, Duration::ZERO), "period"),
        (limit().rate(1, HOUR).burst(100_000), "10 years"),
        (SetLimit::new("api ").at_once(1), "space"),
        (limit().at_once(0), "at_once is 0"),
        (limit().at_once(1).burst(1), "burst needs"),
        (SetLimit::new("a\0").at_once(1), "NUL"),
    ] {
        assert!(
            matches!(fleet.send(bad).await, Err(Error::Invalid(text)) if text.contains(why)),
            "{why}"
        );
    }
    assert!(matches!(fleet.acquire_for("api", &"k".repeat(513)).await, Err(Error::Invalid(_))));
    let (shortest, longest) = (Duration::from_millis(10), HOUR * 24 * 31);
    for (key, (rate, per)) in
        [(1, shortest), (1, longest), (1_000_000_000, shortest), (1_000_000_000, longest)]
            .into_iter()
            .enumerate()
    {
        for burst in [0, if (rate, per) == (1, longest) { 117 } else { 1_000_000 }] {
            fleet
                .send(
                    SetLimit::new(format!("{key}/{burst}"))
                        .rate(rate, per)
                        .burst(burst)
                        .at_once(1_000_000),
                )
                .await
                .unwrap();
            drop(within("a permit", fleet.acquire(&format!("{key}/{burst}"))).await.unwrap());
        }
    }
    assert_eq!(json(db.url(), "limits").await.as_array().unwrap().len(), 8);
}

#[tokio::test]
async fn idle_budgets_are_swept_and_those_in_use_stay() {
    let db = TestDb::new().await;
    let (fleet, client) = (with_lease(db.url()).await, db.client().await);
    fleet.send(SetLimit::new("api").at_once(1)).await.unwrap();
    fleet.send(SetLimit::new("daily").rate(1, HOUR * 24)).await.unwrap();
    let _held = fleet.acquire_for("api", "held").await.unwrap();
    drop(fleet.acquire_for("api", "idle").await.unwrap());
    drop(fleet.acquire_for("daily", "spent").await.unwrap());
    let out = async || value::<i64>(&client, "SELECT sum(places) FROM pgfleet.limit_share").await;
    eventually_eq("the places", out, 1).await;
    let later = "UPDATE pgfleet.limit_budget SET needed_until = needed_until - interval '3 minutes';
                 INSERT INTO pgfleet.limit_budget (name, key, rate_set_at) SELECT 'api', n, now() FROM generate_series(1, 25000) n;
                 UPDATE pgfleet.horizon SET marked_at = '2000-01-01'";
    client.batch_execute(later).await.unwrap();
    let keys = async |table| {
        value::<String>(
            &client,
            &format!("SELECT left(string_agg(key, ' ' ORDER BY key), 30) FROM pgfleet.{table}"),
        )
        .await
    };
    eventually_eq("the budgets", async || keys("limit_budget").await, "held spent").await;
    assert_eq!(keys("limit_share").await, "held");

    let gone = "INSERT INTO pgfleet.limit_share SELECT 'api', 'held', n, 1, n, n, 0, NULL, 0, now() FROM generate_series(0, 1) n;
                UPDATE pgfleet.limit_share SET waiting_until = now() - interval '1 hour'";
    client.batch_execute(gone).await.unwrap();
    assert!(!has_permit(&with_lease(db.url()).await, "api", "held").await);
    assert_eq!(keys("limit_share").await, "held held");
}

#[tokio::test]
async fn a_clock_that_is_set_back_holds_nothing_up() {
    let db = TestDb::new().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(SetLimit::new("api").rate(10, SECOND)).await.unwrap();
    drop(fleet.acquire("api").await.unwrap());
    let ahead = "UPDATE pgfleet.limit_budget SET seen_at = seen_at + '1 day', next_turn_at = next_turn_at + '1 day'";
    db.client().await.batch_execute(ahead).await.unwrap();
    drop(within("a permit", fleet.acquire("api")).await.unwrap());
}

#[tokio::test]
async fn the_command_sets_shows_pauses_and_removes() {
    let db = TestDb::new().await;
    let (url, fleet) = (db.url(), with_lease(db.url()).await);
    assert_eq!(ok(url, "limit set api --at-once 5").await, "set: limit \"api\" allows 5 at once\n");
    let both = "limit \"api\" allows 100 per 1h, burst 9, and 5 at once\n";
    assert_eq!(ok(url, "limit set api --rate 100/hour --burst 9").await, format!("set: {both}"));
    assert_eq!(ok(url, "limit set api --rate 100/60min").await, format!("unchanged: {both}"));
    let _held = try_join_all([fleet.acquire_for("api", "acme"), fleet.acquire_for("api", "acme")])
        .await
        .unwrap();
    let shown = json(url, "limits api --key acme").await;
    assert_eq!(
        (&shown[0]["used"], &shown[0]["in_use"], &shown[0]["per"]),
        (&json!(2), &json!(2), &json!(3600))
    );
    assert!(ok(url, "limit pause api 10min").await.contains("for 10m"));
    let table = ok(url, "limits").await;
    assert!(
        table.contains("2 of 100 per 1h") && table.contains("2 of 5") && table.contains("PAUSED"),
        "{table}"
    );
    assert!(timeout(SECOND, fleet.acquire("api")).await.is_err());

    fails(url, "limit pause api 2h", 2, "an hour at most").await;
    fails(url, "limit set api --rate 20", 2, "20/s").await;
    fails(url, "limit set api --rate 0/s", 2, "the rate is 0").await;
    fails(url, "limit set api --rate none --at-once none", 2, "needs a rate").await;
    assert!(ok(url, "limit set api --rate none").await.ends_with("allows 5 at once\n"));
    ok(url, "limit remove api").await;
    for line in ["limit remove api", "limit pause api 1s"] {
        fails(url, line, 1, "there is no limit \"api\"").await;
    }
}

#[tokio::test]
async fn each_role_needs_only_its_documented_grants() {
    let db = TestDb::private().await;
    let admin = db.client().await;
    ok(db.url(), "migrate").await;
    let roles = ["fleet_replica", "fleet_app", "fleet_monitor"];
    for role in roles {
        admin.batch_execute(&format!("CREATE ROLE {role} LOGIN PASSWORD 'pw'")).await.unwrap();
    }
    for heading in ["### A replica", "### An app that declares", "### A read-only monitor"] {
        admin.batch_execute(documented(heading)).await.unwrap();
    }
    let [runner, app, monitor] = roles.map(|role| db.url_as(role, "pw"));
    ok(&runner, "limit set api --rate 10/s").await;
    ok(&runner, "limit set export --at-once 1").await;
    drop(with_lease(&runner).await.acquire("export").await.unwrap());
    let web = Fleet::builder(&app).start().await.unwrap();
    assert!(
        matches!(web.acquire("api").await, Err(Error::Database { sqlstate, .. }) if sqlstate == "42501")
    );

    admin.batch_execute(documented("### An app that acquires")).await.unwrap();
    web.acquire("api").await.unwrap().pause(HOUR).await.unwrap();
    assert!(
        matches!(web.acquire("export").await, Err(Error::Invalid(why)) if why.contains("lease"))
    );
    assert!(ok(&monitor, "limits").await.contains("PAUSED"));
    for url in [&app, &monitor] {
        fails(url, "limit pause api 1s", 3, "permission denied").await;
    }
}

#[tokio::test]
async fn a_test_instance_grants_refuses_or_uses_the_real_limit() {
    async fn poll(tick: Tick) -> Result<(), BoxError> {
        let tried = tick.try_acquire("api").await?.is_some();
        let permit = tick
            .acquire_for("api", tick.key())
            .await
            .map_err(|error| format!("{tried}, {error}"))?;
        Ok(permit.pause(HOUR).await?)
    }
    let db = TestDb::new().await;
    let builder = Fleet::builder(db.url()).worker_fn("poll", poll);
    let mut instance = TestInstance::claim(builder, Declare::new("poll", "acme")).await.unwrap();
    assert!(instance.tick().await.unwrap_err().to_string().contains("there is no limit"));
    ok(db.url(), "limit set api --at-once 1").await;
    instance.tick().await.unwrap();
    assert!(json(db.url(), "limits --key acme").await[0]["paused_until"].is_string());

    instance.grant_permits("api");
    instance.tick().await.unwrap();
    assert_eq!(instance.pauses("api"), [HOUR]);
    instance.refuse_permits("api");
    assert!(
        instance
            .tick()
            .await
            .unwrap_err()
            .to_string()
            .starts_with("false, the pass was told to stop")
    );
}
