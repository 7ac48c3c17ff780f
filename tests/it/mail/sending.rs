//! Sending under load and in faults: what it costs, and what the sender is told.

use futures_util::future::join_all;
use pgfleet::{Ask, Error, Health, Wake};
use tokio::time::Instant;

use super::*;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::until;
use crate::support::proxy::Proxy;
use crate::support::wait::eventually_eq;

/// Pages of `stored_mail` and its indexes that one statement reads.
async fn pages_of(sql: &Client, statement: &str) -> i64 {
    let pages = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid))::bigint FROM pg_class WHERE relname LIKE 'stored_mail%'";
    sql.batch_execute("BEGIN").await.unwrap();
    let before: i64 = value(sql, pages).await;
    sql.batch_execute(statement).await.unwrap();
    let after: i64 = value(sql, pages).await;
    sql.batch_execute("COMMIT").await.unwrap();
    after - before
}

fn asks(count: usize, micros: u64) -> String {
    let all = |value: &str| format!("array_fill({value}, '{{{count}}}')");
    let arrays = ["'job'::text", "'x'::text", "'0'::jsonb", &format!("{micros}::bigint")].map(all);
    format!(
        "SELECT cardinality(array_remove(problems, NULL))::bigint FROM pgfleet._send_mail(9, {})",
        arrays.join(", ")
    )
}

/// A replica that holds `x` and takes no mail.
async fn deaf(url: &str) -> Fleet {
    let fleet = replica(url, "a", LONG).worker_fn("job", async |_| Ok(())).start().await.unwrap();
    fleet.send(Declare::new("job", "x").poll_rate(HOUR)).await.unwrap();
    fleet
}

#[tokio::test]
async fn a_full_mailbox_is_counted_once_for_many_asks_and_without_those_that_have_expired() {
    let db = TestDb::new().await;
    let (sql, _fleet) = (db.client().await, deaf(db.url()).await);
    assert_eq!(value::<i64>(&sql, &asks(200, 1)).await, 0);
    assert_eq!(value::<i64>(&sql, &asks(10_001, 3_600_000_000)).await, 1);
    sql.batch_execute("DELETE FROM pgfleet.stored_mail WHERE state = 'counted'").await.unwrap();
    let one = pages_of(&sql, &asks(1, 1_000_000)).await;
    // However slow the machine is, the count is a recent one.
    let recent = "UPDATE pgfleet.stored_mail SET sent_at = now() WHERE state = 'counted'";
    let again = pages_of(&sql, &format!("{recent}; {}", asks(1, 1_000_000))).await
        - pages_of(&sql, recent).await;
    assert!(again < one / 4, "{again} pages against {one}");
    sql.batch_execute("DELETE FROM pgfleet.stored_mail WHERE state = 'counted'").await.unwrap();
    let many = pages_of(&sql, &asks(200, 1_000_000)).await;
    assert!(many < one + 200 * 10, "{many} pages against {one}");
}

#[tokio::test]
async fn the_limit_on_a_body_holds_whatever_the_bounds_of_its_array() {
    let db = TestDb::new().await;
    let (sql, _fleet) = (db.client().await, deaf(db.url()).await);
    let from_0 = "SELECT problems[1] FROM pgfleet._send_mail(
        9, '{job}', '{x}', array_fill(to_jsonb(repeat('a', 3000000)), '{1}', '{0}'), '{NULL}')";
    assert_eq!(value::<String>(&sql, from_0).await, "too_long");
}

#[tokio::test]
async fn tells_to_one_row_share_their_statements_and_keep_their_order() {
    let db = TestDb::new().await;
    let (sql, proxy) = (db.client().await, Proxy::start(db.port()));
    let fleet = Fleet::builder(db.url_via(proxy.port())).start().await.unwrap();
    fleet.send(Declare::new("job", "x")).await.unwrap();
    proxy.all().delay_replies(Duration::from_millis(20));
    let statements = || proxy.requests("\"pgfleet\".");
    let before = statements();
    (0..1000).for_each(|body| fleet.addr().do_send(Tell::new("job", "x", body)));
    assert_eq!(fleet.shutdown().await, Ok(()));
    let statements = statements() - before;
    assert!((1..100).contains(&statements), "{statements}");
    let bodies = "SELECT array_agg(body::integer ORDER BY id) FROM pgfleet.mail";
    assert_eq!(value::<Vec<i32>>(&sql, bodies).await, Vec::from_iter(0..1000));
}

#[tokio::test]
async fn on_a_silent_network_every_message_fails_in_time_and_the_shutdown_says_so() {
    let db = TestDb::new().await;
    let proxy = Proxy::start(db.port());
    let start = async || Fleet::builder(db.url_via(proxy.port())).start().await.unwrap();
    let (fleet, leaving) = (start().await, start().await);
    proxy.all().silence();
    let began = Instant::now();
    let tells = join_all((0..40).map(|body| fleet.send(Tell::new("job", "x", body))));
    let wakes = join_all((0..40).map(|key| fleet.send(Wake::new("job", key.to_string()))));
    (0..251).for_each(|body| leaving.addr().do_send(Tell::new("job", "x", body)));
    let (tells, wakes, left) = tokio::join!(tells, wakes, leaving.shutdown());
    for outcome in tells.into_iter().chain(wakes) {
        assert!(matches!(outcome, Err(Error::Unavailable(_))), "{outcome:?}");
    }
    assert!(began.elapsed() < Duration::from_secs(25), "{:?}", began.elapsed());
    assert_eq!(left, Err(Error::Unconfirmed(251)));
}

#[tokio::test]
async fn health_says_when_the_passes_have_used_up_the_roles_connections() {
    let db = TestDb::new().await;
    let (sql, role) = (db.client().await, format!("{}_few", db.name()));
    let create = format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'secret' CONNECTION LIMIT 8; GRANT CREATE ON DATABASE {} TO {role}",
        db.name()
    );
    sql.batch_execute(&create).await.unwrap();
    let holding = async |tick: Tick| {
        let _tx = tick.transaction().await?;
        tick.cancelled().await;
        Ok(())
    };
    let builder = replica(&db.url_as(&role, "secret"), "a", LONG).worker_fn("holder", holding);
    let fleet = doubling(builder).await;
    assert_eq!(fleet.ask(Ask::new("job", "x", 1)).await, Ok(2));
    fleet
        .send(Declare::many((0..10).map(|key| Declare::new("holder", key.to_string()))))
        .await
        .unwrap();
    until(&sql, &format!("(SELECT count(*) >= 8 FROM pg_stat_activity WHERE usename = '{role}')"))
        .await;
    eventually_eq("the health", async || fleet.health(), Health::Reconnecting).await;

    sql.batch_execute(&format!("ALTER ROLE {role} CONNECTION LIMIT -1")).await.unwrap();
    eventually_eq("the health", async || fleet.health(), Health::Healthy).await;
}

#[tokio::test]
async fn a_tell_and_an_ask_are_on_disk_though_the_server_commits_asynchronously() {
    let server = pgfleet::testing::TempPostgres::builder().setting("synchronous_commit", "off");
    let db = TestDb::private_with(server.setting("wal_writer_delay", "10s")).await;
    let (sql, _fleet) = (db.client().await, deaf(db.url()).await);
    let is_on_disk = async |send: &str| {
        let send =
            format!("SELECT pg_current_wal_insert_lsn()::text FROM pgfleet._send_mail({send})");
        let written: String = value(&sql, &send).await;
        value::<bool>(&sql, &format!("SELECT pg_current_wal_flush_lsn() > '{written}'")).await
    };
    for _ in 0..3 {
        assert!(is_on_disk("9, '{job,job}', '{x,x}', '{1,2}', '{1000000,NULL}'").await);
        assert!(is_on_disk("9, '{job}', '{x}', '{3}', '{1000000}'").await);
    }
}

#[tokio::test]
async fn passes_that_ask_while_they_hold_the_whole_pool_are_told_so() {
    let db = TestDb::new().await;
    let (report, mut reports) = tokio::sync::mpsc::unbounded_channel();
    let both_hold = std::sync::Arc::new(tokio::sync::Barrier::new(2));
    let asking = move |tick: Tick| {
        let (report, both_hold) = (report.clone(), both_hold.clone());
        async move {
            let _tx = tick.transaction().await?;
            both_hold.wait().await;
            let ask = Ask::<()>::new("job", "x", 1).timeout(Duration::from_secs(3));
            let outcome = tick.ask(ask).await;
            both_hold.wait().await;
            Ok(report.send(outcome)?)
        }
    };
    let answering = async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<i64>().await? {
            let tx = tick.transaction().await?;
            mail.done_in(&tx).await?;
            tx.commit().await?;
        }
        Ok(())
    };
    let builder = replica(db.url(), "a", LONG).pool_size(2);
    let fleet =
        builder.worker_fn("asker", asking).worker_fn("job", answering).start().await.unwrap();
    fleet.send(Declare::new("job", "x").poll_rate(HOUR)).await.unwrap();
    assert_eq!(fleet.ask(Ask::new("job", "x", 0)).await, Ok(()));
    let askers = ["a", "b"].map(|key| Declare::new("asker", key).poll_rate(HOUR));
    fleet.send(Declare::many(askers)).await.unwrap();
    for _ in 0..2 {
        let error = within("an ask", reports.recv()).await.unwrap().unwrap_err();
        assert!(matches!(error, Error::NoAnswerPoolHeld { .. }), "{error}");
    }
}
