//! A row that the handler fails on: finding it, setting it aside, and replaying it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pgfleet::{Kind, Tell};

use super::*;
use crate::support::cli::{self, fails, ok};
use crate::support::holder::until;

/// The projection refuses the ids in the table `bad`, which aborts the handler's transaction.
const BAD: &str = "
    CREATE TABLE bad (id bigint);
    CREATE FUNCTION is_good(bigint) RETURNS boolean RETURN NOT EXISTS (SELECT FROM bad WHERE id = $1);
    ALTER TABLE projection ADD CONSTRAINT is_good CHECK (is_good(id))";

async fn with_bad(ids: &str) -> (TestDb, Client) {
    let (db, sql) = database().await;
    sql.batch_execute(&format!("{BAD}; INSERT INTO bad SELECT {ids}")).await.unwrap();
    (db, sql)
}

/// A replica whose kind `follow` projects its rows, and the number of its handler's calls.
async fn counting(url: &str, kind: Kind) -> (Fleet, Arc<AtomicUsize>) {
    let calls = Arc::<AtomicUsize>::default();
    let own = calls.clone();
    let worker = cursor::worker(move |batch| {
        own.fetch_add(1, Relaxed);
        async move { project(&batch).await }
    });
    (replica(url, "a", LONG).worker(kind, worker).start().await.unwrap(), calls)
}

/// The ids of the rows whose copies are set aside.
async fn set_aside(sql: &Client) -> Vec<i64> {
    let ids =
        "SELECT (body ->> 'id')::bigint FROM pgfleet.mail WHERE state = 'set_aside' ORDER BY 1";
    value(sql, &format!("SELECT ARRAY({ids})")).await
}

#[tokio::test]
async fn one_row_in_ten_thousand_is_found_in_few_calls_set_aside_by_hand_and_replayed_once() {
    let (db, sql) = with_bad("7777").await;
    insert(&sql, 10_000).await;
    let (fleet, calls) = counting(db.url(), Kind::new("follow")).await;
    let cursor = Cursor::new("event").batch_size(10_000);
    let hourly = Declare::new("follow", "x").poll_rate(Duration::from_secs(3600));
    fleet.send(hourly.config(cursor)).await.unwrap();
    let error = fails_with(&sql, "x", "try 1 at row 7777 of public.event;").await;
    assert!(calls.load(Relaxed) <= 1 + 20, "{calls:?}");
    delivers(&sql, "x", 1..=7776).await;

    assert_eq!(
        ok(db.url(), error.split_once("run: pgfleet ").unwrap().1).await,
        "set aside: 1 message\n"
    );
    delivers(&sql, "x", (1..=7776).chain(7778..=10_000)).await;
    assert_eq!((set_aside(&sql).await, cli::run(db.url(), "check").await.code), (vec![7777], 1));
    let passed = cursor::passed(&sql, "pgfleet", "event").await.unwrap();
    assert_eq!(passed.delete(&sql).await, Ok(10_000));

    ok(db.url(), "mail resend follow x --all").await;
    fails_with(&sql, "x", "try 1 at mail").await;
    sql.batch_execute("DELETE FROM bad").await.unwrap();
    delivers(&sql, "x", (1..=7776).chain(7778..=10_000).chain([7777])).await;
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.stored_mail WHERE state <> 'counted')").await;
}

#[tokio::test]
async fn a_row_that_panics_hangs_or_cannot_be_read_is_set_aside_with_its_exact_json() {
    #[derive(Deserialize)]
    struct Row {
        id: i64,
        #[expect(dead_code, reason = "a row without it cannot be read")]
        detail: std::collections::BTreeMap<String, u8>,
    }
    let (db, sql) = database().await;
    let rows = r#"ALTER TABLE event ADD detail json DEFAULT '{}';
                  INSERT INTO event SELECT FROM generate_series(1, 8);
                  UPDATE event SET detail = '{"b": "\u0000", "a": 1e2}' WHERE id = 6"#;
    sql.batch_execute(rows).await.unwrap();
    let worker = cursor::worker(async |batch: Batch<Row>| {
        let tx = batch.transaction().await?;
        for Row { id, .. } in batch.rows() {
            assert_ne!(*id, 2);
            if *id == 4 {
                std::future::pending::<()>().await;
            }
            tx.execute("INSERT INTO projection (key, id) VALUES ('x', $1)", &[id]).await?;
        }
        Ok(())
    });
    let kind = eager("follow").set_aside_after(2).timeout(Duration::from_secs(2));
    let fleet = replica(db.url(), "a", LONG).worker(kind, worker).start().await.unwrap();
    declare(&fleet, "x", Cursor::new("event")).await;
    delivers(&sql, "x", [1, 3, 5, 7, 8]).await;
    let reasons: Vec<String> =
        value(&sql, "SELECT ARRAY(SELECT reason FROM pgfleet.mail ORDER BY id)").await;
    let causes = ["row 2 of public.event: panicked", "timed out", "does not fit"];
    assert!(
        reasons.len() == 3 && reasons.iter().zip(causes).all(|(why, cause)| why.contains(cause)),
        "{reasons:?}"
    );
    let is_exact = "SELECT EXISTS (SELECT FROM pgfleet.mail, event WHERE event.id = 6 AND body ->> 'row' = row_to_json(event)::text)";
    assert!(value::<bool>(&sql, is_exact).await);
}

#[tokio::test]
async fn when_every_row_fails_a_hundred_are_set_aside_and_then_the_cursor_fails() {
    let (db, sql) = with_bad("generate_series(1, 150)").await;
    insert(&sql, 150).await;
    let (fleet, _) = counting(db.url(), eager("follow").set_aside_after(1)).await;
    declare(&fleet, "x", Cursor::new("event").batch_size(2)).await;
    fails_with(&sql, "x", "at row 101 of public.event; a row sets at most 100 aside").await;
    assert_eq!(set_aside(&sql).await, Vec::from_iter(1..=100));
}

/// `PGFLEET_OUTAGE_SECONDS` makes it longer.
#[tokio::test]
async fn an_outage_of_the_database_sets_nothing_aside() {
    let (mut db, sql) = with_tables(TestDb::private().await).await;
    let worker = cursor::worker(async |batch: Batch<Event>| {
        project(&batch).await?;
        Ok(batch.transaction().await?.batch_execute("SELECT pg_sleep(0.1)").await?)
    });
    let builder = replica(db.url(), "a", Duration::from_secs(3));
    let fleet = builder.worker(eager("follow").set_aside_after(1), worker).start().await.unwrap();
    insert(&sql, 20).await;
    declare(&fleet, "x", Cursor::new("event").batch_size(1)).await;
    let seconds = std::env::var("PGFLEET_OUTAGE_SECONDS").map_or(4, |text| text.parse().unwrap());
    for outage in [0, seconds] {
        let sleeping = "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')";
        until(&db.client().await, sleeping).await;
        db.server_mut().crash().unwrap();
        tokio::time::sleep(Duration::from_secs(outage)).await;
        db.server_mut().restart().unwrap();
    }
    let sql = db.client().await;
    delivers(&sql, "x", 1..=20).await;
    assert_eq!(set_aside(&sql).await, [0; 0]);
}

#[tokio::test]
async fn on_a_shard_later_rows_with_the_same_value_wait_behind_it_and_follow_in_order() {
    let (db, sql) = with_bad("unnest('{3,4,9}'::bigint[])").await;
    let three_tenants = |count| {
        format!("INSERT INTO event (tenant) SELECT n % 3 FROM generate_series(1, {count}) n")
    };
    sql.batch_execute(&three_tenants(12)).await.unwrap();
    let (fleet, _) = counting(db.url(), eager("follow").set_aside_after(1)).await;
    declare(&fleet, "x/0", Cursor::new("event").shard("tenant", 0, 1)).await;
    delivers(&sql, "x/0", [1, 2, 5, 8, 11]).await;
    eventually_eq("the copies", async || set_aside(&sql).await, [3, 4, 6, 7, 9, 10, 12]).await;
    fails(db.url(), "reshard follow x --of 2", 1, "set aside").await;

    let act = async |function, id| {
        value::<i64>(&sql, &format!("SELECT pgfleet.{function}('follow', 'x/0', {id})")).await
    };
    assert_eq!((act("resend_mail", 6).await, act("drop_mail", 4).await), (0, 1));
    delivers(&sql, "x/0", [1, 2, 5, 8, 11, 7, 10]).await;
    sql.batch_execute("DELETE FROM bad WHERE id = 3").await.unwrap();
    assert_eq!(act("resend_mail", 3).await, 1);
    sql.batch_execute(&three_tenants(3)).await.unwrap();
    eventually_eq("the copies", async || set_aside(&sql).await, [9, 12, 15]).await;

    sql.batch_execute("DELETE FROM bad; SELECT pgfleet.resend_mail('follow', 'x/0')")
        .await
        .unwrap();
    eventually("the rest", async || delivered(&sql, "x/0").await, |ids| ids.len() == 14).await;
    let of_tenant_0 = delivered(&sql, "x/0").await.into_iter().filter(|id| id % 3 == 0);
    assert_eq!(Vec::from_iter(of_tenant_0), [3, 6, 9, 12, 15]);
}

#[tokio::test]
async fn a_sender_cannot_slip_a_row_into_a_cursor() {
    let (db, sql) = database().await;
    let fleet = following(db.url()).await;
    let forged = serde_json::json!({"id": 7, "row": r#"{"id": 7}"#});
    fleet.send(Tell::new("follow", "x", forged)).await.unwrap();
    until(&sql, "SELECT reason IS NOT DISTINCT FROM 'a cursor takes no mail' FROM pgfleet.mail")
        .await;
    insert(&sql, 1).await;
    delivers(&sql, "x", [1]).await;
}

#[tokio::test]
async fn dropping_all_spares_the_good_rows_that_wait_behind_a_bad_one() {
    let (db, sql) = with_bad("1").await;
    insert(&sql, 3).await;
    let (fleet, _) = counting(db.url(), eager("follow").set_aside_after(1)).await;
    declare(&fleet, "x/0", Cursor::new("event").shard("tenant", 0, 1)).await;
    eventually_eq("the copies", async || set_aside(&sql).await, [1, 2, 3]).await;
    assert_eq!(value::<i64>(&sql, "SELECT pgfleet.drop_mail('follow', 'x/0')").await, 1);
    delivers(&sql, "x/0", [2, 3]).await;
}

#[tokio::test]
async fn a_row_whose_error_counts_as_no_try_is_named_and_can_be_set_aside_by_hand() {
    let (db, sql) = database().await;
    let worker = cursor::worker(async |batch: Batch<Event>| {
        if batch.rows().iter().any(|event| event.id == 3) {
            return Err(pgfleet::RetryAfter::new(FAST, "429").into());
        }
        project(&batch).await
    });
    let builder = replica(db.url(), "a", LONG).worker(eager("follow").set_aside_after(1), worker);
    let fleet = builder.start().await.unwrap();
    insert(&sql, 5).await;
    declare(&fleet, "x", Cursor::new("event")).await;
    fails_with(&sql, "x", "that was at row 3 of").await;
    ok(db.url(), "mail set-aside follow x 3").await;
    delivers(&sql, "x", [1, 2, 4, 5]).await;
}

#[tokio::test]
async fn a_failing_cursor_that_is_set_back_takes_full_batches_again() {
    let (db, sql) = with_bad("1000").await;
    insert(&sql, 1000).await;
    let (fleet, calls) = counting(db.url(), eager("follow")).await;
    declare(&fleet, "x", Cursor::new("event")).await;
    fails_with(&sql, "x", "at row 1000").await;
    set_checkpoint(&sql, "x", "NULL").await;
    calls.store(0, Relaxed);
    delivers(&sql, "x", (1..1000).chain(1..1000)).await;
    assert!(calls.load(Relaxed) < 200, "{calls:?}");
}
