//! Messages and statements that meet a row as it retires or comes back.

use pgfleet::{Fire, Suspend};

use super::*;
use crate::support::cli::ok;

/// A fleet that runs no rows, with the row `x` declared.
async fn declared(db: &TestDb) -> (Fleet, Client) {
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::new("job", "x")).await.unwrap();
    (fleet, db.client().await)
}

/// Gives the answer to a message that has waited for `statements` to commit.
async fn after_waiting_for<T>(db: &TestDb, statements: &str, answer: impl Future<Output = T>) -> T {
    let (first, watcher) = (db.client().await, db.client().await);
    run(&first, &format!("BEGIN; {statements}")).await;
    let commit = async {
        until_blocked(&watcher).await;
        run(&first, "COMMIT").await;
    };
    tokio::join!(answer, commit).0
}

const RETIRE: &str = "SELECT pgfleet.retire('job', 'x')";
const COME_BACK: &str = "INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x')";

#[tokio::test]
async fn a_message_that_waits_for_a_retirement_is_not_lost() {
    let db = TestDb::new().await;
    let (fleet, sql) = declared(&db).await;
    let declare = fleet.send_in(&sql, Declare::new("job", "x").weight(7));
    assert_eq!(after_waiting_for(&db, RETIRE, declare).await, Ok(1));
    assert_eq!(value::<i32>(&sql, "SELECT weight FROM pgfleet.worker WHERE key = 'x'").await, 7);

    let suspend = || fleet.send_in(&sql, Suspend::new("job", "x"));
    let answer = after_waiting_for(&db, RETIRE, suspend()).await;
    assert!(matches!(answer, Err(Error::UnknownRow { .. })), "{answer:?}");

    let there_and_back = format!("{RETIRE}; {COME_BACK}");
    run(&sql, COME_BACK).await;
    assert_eq!(after_waiting_for(&db, &there_and_back, suspend()).await, Ok(1));
    let remove = fleet.send_in(&sql, Remove::new("job", "x"));
    assert_eq!(after_waiting_for(&db, &there_and_back, remove).await, Ok(1));
    assert_eq!([keys_in(&sql, "worker").await, keys_in(&sql, "retired").await], [[""; 0]; 2]);
}

#[tokio::test]
async fn a_statement_that_brings_a_row_back_may_replace_its_timer_and_repeat_its_key() {
    let db = TestDb::new().await;
    let (_fleet, sql) = declared(&db).await;
    let send = |body| {
        format!(
            "SELECT pgfleet.tell('job', 'x', '{body}', now() + '1 h', 'trial'),
                    pgfleet.tell('job', 'x', '0', idempotency_key => 'welcome')"
        )
    };
    run(&sql, &format!("{}; {RETIRE}", send(1))).await;
    run(&sql, &format!("WITH back AS ({COME_BACK} RETURNING key) {} FROM back", send(2))).await;
    let bodies = "SELECT string_agg(body::text, ' ' ORDER BY body) FROM pgfleet.mail";
    assert_eq!(value::<String>(&sql, bodies).await, "0 2");
}

#[tokio::test]
async fn a_retired_schedule_knows_its_keys_and_comes_back_though_its_year_is_over() {
    let db = TestDb::new().await;
    let (fleet, sql) = declared(&db).await;
    let once = serde_json::json!({"cron": "0 0 0 1 1 * 2020"});
    let as_declared_in_2019 = format!(
        "UPDATE pgfleet.worker SET config = '{{\"cron\": \"@daily\"}}' WHERE key = 'x';
         SELECT pgfleet.fire('job', 'x', 'first'); {RETIRE}; UPDATE pgfleet.retired_worker SET config = '{once}'"
    );
    run(&sql, &as_declared_in_2019).await;
    let fire = |key| fleet.send(Fire::new("job", "x").idempotency_key(key));
    assert_eq!(fire("first").await, Ok(1));
    assert!(matches!(fire("second").await, Err(Error::UnknownRow { .. })));
    ok(db.url(), "fire job x --idempotency-key first").await;
    assert_eq!(fleet.send(Declare::new("job", "x").config(once)).await, Ok(1));
}

#[tokio::test]
async fn a_session_that_skips_triggers_still_keeps_what_it_retires() {
    let db = TestDb::new().await;
    let (_fleet, sql) = declared(&db).await;
    run(&sql, &format!("SET session_replication_role = replica; {RETIRE}")).await;
    assert_eq!(keys_in(&sql, "retired").await, ["x"]);
}
