//! Kinds whose rows come with their mail, and go when there is none.

use futures_util::future::join_all;
use pgfleet::Ask;

use super::*;
use crate::support::cli::{json, ok};

const BRIEF: Duration = Duration::from_millis(1);
const TELL_X: &str = "SELECT pgfleet.tell('job', 'x', '1')";
const TOTAL: &str = "SELECT coalesce(sum(value::bigint), 0)::bigint FROM pgfleet.checkpoint";

/// Adds each body to the checkpoint, and replies with the sum.
async fn add_up(tick: Tick) -> Result<(), BoxError> {
    while let Some(mail) = tick.try_receive::<i64>().await? {
        let sum = tick.checkpoint::<i64>().await?.unwrap_or(0) + mail.body();
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&sum).await?;
        mail.reply_in(&tx, sum).await?;
        tx.commit().await?;
    }
    Ok(())
}

async fn adding(builder: Builder, idle: Duration) -> Fleet {
    builder.worker_fn(Kind::new("job").on_demand(idle), add_up).start().await.unwrap()
}

async fn start(db: &TestDb, idle: Duration) -> Fleet {
    adding(replica(db.url(), "a", LONG), idle).await
}

async fn until_retired(sql: &Client, total: i64) {
    let all_gone = "NOT EXISTS (SELECT FROM pgfleet.worker WHERE kind = 'job')";
    until(sql, &format!("({TOTAL}) = {total} AND {all_gone}")).await;
}

/// The kind is on demand, its row `x` exists, and no replica is up.
async fn with_every_replica_down(db: &TestDb) -> Client {
    start(db, LONG).await.shutdown().await.unwrap();
    let sql = db.client().await;
    run(&sql, "INSERT INTO pgfleet.worker (kind, key, weight) VALUES ('job', 'x', 3)").await;
    sql
}

#[tokio::test]
async fn mail_declares_a_row_which_is_retired_when_idle_and_comes_back_as_it_was() {
    let db = TestDb::new().await;
    let (fleet, sql) = (start(&db, Duration::from_millis(200)).await, db.client().await);
    assert_eq!(fleet.ask(Ask::new("job", "x", 2)).await, Ok(2));
    fleet.send(Declare::new("job", "x").weight(3).config([1])).await.unwrap();
    until_retired(&sql, 2).await;
    assert_eq!(holds(&fleet, &[]).await.rows_listed, 0);
    sweep(&sql).await;

    assert_eq!(fleet.ask(Ask::new("job", "x", 3)).await, Ok(5));
    until_retired(&sql, 5).await;
    fleet.send(Tell::new("job", "x", 4).after(Duration::from_secs(2))).await.unwrap();
    until_retired(&sql, 9).await;
    let fields = "SELECT weight || ' ' || config FROM pgfleet.retired";
    assert_eq!(value::<String>(&sql, fields).await, "3 [1]");
}

#[tokio::test]
async fn sql_declares_and_brings_back_rows_while_every_replica_is_down() {
    let db = TestDb::new().await;
    let sql = with_every_replica_down(&db).await;
    assert!(value::<bool>(&sql, "SELECT pgfleet.retire('job', 'x')").await);
    run(&sql, &format!("BEGIN; {TELL_X}; ROLLBACK")).await;
    assert_eq!(keys_in(&sql, "worker").await, [""; 0]);
    run(&sql, &format!("{TELL_X}; SELECT pgfleet.tell('job', 'new', '1')")).await;
    assert_eq!(keys_in(&sql, "worker").await, ["new", "x"]);
    assert!(!value::<bool>(&sql, "SELECT pgfleet.retire('job', 'x')").await, "it has mail");
    for name in ["'job', NULL", "'job', repeat('k', 513)", "'other', 'x'"] {
        let refusal = sql.batch_execute(&format!("SELECT pgfleet.tell({name}, '1')")).await;
        assert_eq!(refusal.unwrap_err().code(), Some(&SqlState::NO_DATA_FOUND), "{name}");
    }
    let _fleet = start(&db, BRIEF).await;
    until_retired(&sql, 2).await;
}

#[tokio::test]
async fn mail_that_races_with_a_retirement_is_answered_at_every_isolation_level() {
    let db = TestDb::new().await;
    let sql = with_every_replica_down(&db).await;
    let (sender, retirer) = (db.client().await, db.client().await);
    let (tell, retire) = ((&sender, TELL_X), (&retirer, "SELECT pgfleet.retire('job', 'x')"));
    let mut total = 0;
    for level in ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"] {
        // One side has this level and the older snapshot. It acts first, or once the other has committed.
        for ((old, own), (other, others)) in [(tell, retire), (retire, tell)] {
            for acts_first in [false, true] {
                run(&sql, "INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x') ON CONFLICT DO NOTHING").await;
                run(old, &format!("BEGIN ISOLATION LEVEL {level}; SELECT 1")).await;
                let (first, last) = if acts_first { (own, "") } else { ("", own) };
                run(old, first).await;
                let mut overtaking = std::pin::pin!(run(other, others));
                let has_ended = tokio::select! {
                    () = &mut overtaking => true,
                    () = until_blocked(&sql) => false,
                };
                run(old, &format!("{last}; COMMIT")).await;
                if !has_ended {
                    overtaking.await;
                }
                total += 1;
                let fleet = start(&db, LONG).await;
                until(&sql, &format!("({TOTAL}) = {total}")).await;
                fleet.shutdown().await.unwrap();
            }
        }
    }
}

#[tokio::test]
async fn no_accepted_command_is_lost_or_refused_while_rows_keep_retiring() {
    const EACH: i64 = 40;
    let db = TestDb::new().await;
    let (a, _b) = (start(&db, BRIEF).await, adding(replica(db.url(), "b", LONG), BRIEF).await);
    let send = async |sender: u64| {
        let sql = db.client().await;
        for n in 0..EACH as u64 {
            let key = ((sender + n) % 12).to_string();
            match sender % 3 {
                0 => run(&sql, &format!("SELECT pgfleet.tell('job', '{key}', '1')")).await,
                1 => drop(a.send(Tell::new("job", key, 1)).await.unwrap()),
                _ => {
                    a.send(Declare::new("job", &key).if_absent()).await.unwrap();
                    a.send_in(&sql, Tell::new("job", key, 1)).await.unwrap();
                }
            }
            run(&sql, &format!("SELECT pgfleet.retire('job', '{}')", (n * 5) % 12)).await;
            tokio::time::sleep(Duration::from_millis(n % 5 * 10)).await;
        }
    };
    join_all((0..6).map(send)).await;
    let sql = db.client().await;
    until_retired(&sql, 6 * EACH).await;
    let retirements = "SELECT count(*) FROM pgfleet.history WHERE reason = 'retired'";
    assert!(value::<i64>(&sql, retirements).await > 12);
}

#[tokio::test]
async fn a_sender_that_stays_open_holds_up_no_other_row() {
    let db = TestDb::new().await;
    let sql = with_every_replica_down(&db).await;
    let slow = db.client().await;
    run(
        &sql,
        "SELECT pgfleet.tell('job', 'timed', '1', now() + '1 s'), pgfleet.retire('job', 'timed')",
    )
    .await;
    run(&slow, &format!("BEGIN; {TELL_X}; SELECT pgfleet.tell('job', 'timed', '1')")).await;
    run(&sql, "SELECT pgfleet.tell('job', 'y', '1', now() + '1.5 s')").await;
    let _fleet = start(&db, BRIEF).await;
    until(&sql, &format!("({TOTAL}) = 1 AND EXISTS (SELECT FROM pgfleet.retired WHERE key = 'y')"))
        .await;
    assert_eq!(keys_in(&sql, "worker").await, ["x"]);
    run(&slow, "COMMIT").await;
    until_retired(&sql, 4).await;
}

#[tokio::test]
async fn a_row_that_the_app_keeps_from_coming_back_has_its_mail_set_aside_and_harms_no_other() {
    let db = TestDb::new().await;
    let sql = with_every_replica_down(&db).await;
    let rules = "
        SELECT pgfleet.tell('job', key, '1', now() + '0.2 s'), pgfleet.retire('job', key) FROM unnest('{dropped,good,refused}'::text[]) AS key;
        ALTER TABLE pgfleet.worker ADD CONSTRAINT no_refused_key CHECK (key <> 'refused');
        CREATE FUNCTION drop_it() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER drop_it BEFORE INSERT ON pgfleet.worker FOR EACH ROW WHEN (NEW.key = 'dropped') EXECUTE FUNCTION drop_it()";
    run(&sql, rules).await;
    let fleet = start(&db, LONG).await;
    until(&sql, &format!("({TOTAL}) = 1")).await;
    let reasons =
        "SELECT ARRAY(SELECT reason FROM pgfleet.mail WHERE state = 'set_aside' ORDER BY key)";
    let reasons: Vec<String> = value(&sql, reasons).await;
    assert!(reasons[0].contains("trigger") && reasons[1].contains("no_refused_key"), "{reasons:?}");

    let told =
        join_all(["dropped", "refused", "new"].map(|key| fleet.send(Tell::new("job", key, 1))));
    assert_eq!(Vec::from_iter(told.await.iter().map(Result::is_ok)), [false, false, true]);
    let repair = "ALTER TABLE pgfleet.worker DROP CONSTRAINT no_refused_key; SELECT pgfleet.resend_mail('job', 'refused')";
    run(&sql, repair).await;
    until(&sql, &format!("({TOTAL}) = 3")).await;
}

#[tokio::test]
async fn mail_that_was_sent_before_its_kind_was_on_demand_is_not_stranded() {
    let db = TestDb::new().await;
    ok(db.url(), "migrate").await;
    ok(db.url(), "declare job x").await;
    let (sql, slow) = (db.client().await, db.client().await);
    run(&slow, &format!("BEGIN; {TELL_X}")).await;
    let _fleet = start(&db, BRIEF).await;
    until_retired(&sql, 0).await;
    run(&slow, "COMMIT").await;
    let round =
        "UPDATE pgfleet.horizon SET marked_at = '2000-01-01'; SELECT pgfleet._tidy(3600000000)";
    let total = async || {
        run(&sql, round).await;
        value::<i64>(&sql, TOTAL).await
    };
    crate::support::wait::eventually_eq("the mail", total, 1).await;
}

#[tokio::test]
async fn a_role_that_may_only_tell_starts_a_row_and_so_does_the_command() {
    let db = TestDb::private().await;
    let (_fleet, sql) = (start(&db, BRIEF).await, db.client().await);
    let role = "CREATE ROLE web; GRANT USAGE ON SCHEMA pgfleet TO web; GRANT EXECUTE ON FUNCTION pgfleet.tell TO web";
    run(&sql, role).await;
    for total in 1..=2 {
        run(&sql, &format!("BEGIN; SET LOCAL ROLE web; {TELL_X}; COMMIT")).await;
        until_retired(&sql, total).await;
    }
    assert_eq!(ok(db.url(), "ask job x 3").await, "5\n");
    ok(db.url(), "tell job new 4").await;
    until_retired(&sql, 9).await;
}

#[tokio::test]
async fn a_pass_may_retire_its_row_with_its_answer_and_mail_that_is_left_brings_it_back() {
    let db = TestDb::new().await;
    let sql = with_every_replica_down(&db).await;
    run(&sql, &format!("{TELL_X}; {TELL_X}")).await;
    let check_out = async |tick: Tick| {
        let Some(mail) = tick.try_receive::<i64>().await? else { return Ok(()) };
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&(tx.checkpoint::<i64>().await?.unwrap_or(0) + 1)).await?;
        mail.reply_in(&tx, ()).await?;
        tx.send(Retire::new("job", "x")).await?;
        Ok(tx.commit().await?)
    };
    let builder =
        replica(db.url(), "a", LONG).worker_fn(Kind::new("job").on_demand(LONG), check_out);
    let _fleet = builder.start().await.unwrap();
    until_retired(&sql, 2).await;
}

#[tokio::test]
async fn a_kind_stays_on_demand_until_no_live_replica_has_it_so() {
    let db = TestDb::new().await;
    let (old, sql) = (start(&db, LONG).await, db.client().await);
    let new = replica(db.url(), "new", LONG).worker_fn("job", add_up).start().await.unwrap();
    assert_eq!(new.ask(Ask::new("job", "x", 1)).await, Ok(1));
    old.shutdown().await.unwrap();
    let told = new.send(Tell::new("job", "y", 1)).await;
    assert!(matches!(told, Err(Error::UnknownRow { .. })), "{told:?}");

    // Its timer then falls due without bringing the row back, until the kind is on demand again.
    run(&sql, "SELECT pgfleet.tell('job', 'x', '1', now() + '0.2 s'), pgfleet.retire('job', 'x')")
        .await;
    until(&sql, "EXISTS (SELECT FROM pgfleet.mail WHERE state = 'waiting')").await;
    assert_eq!(keys_in(&sql, "retired").await, ["x"]);
    let _again = start(&db, LONG).await;
    until(&sql, &format!("({TOTAL}) = 2")).await;
}

#[tokio::test]
async fn a_replica_in_a_scope_runs_the_rows_that_mail_declares() {
    let db = TestDb::new().await;
    let fleet = adding(replica(db.url(), "a", LONG).scope("eu/orders"), BRIEF).await;
    assert_eq!(fleet.ask(Ask::new("job", "x", 1)).await, Ok(1));
    until_retired(&db.client().await, 1).await;
    assert_eq!(fleet.send(Remove::new("job", "x")).await, Ok(1));
    assert_eq!(fleet.ask(Ask::new("job", "x", 5)).await, Ok(5));
}

#[tokio::test]
async fn check_minds_neither_a_row_that_is_starting_nor_a_kind_with_none_but_counts_set_aside_mail()
{
    let db = TestDb::new().await;
    let sql = with_every_replica_down(&db).await;
    let long_ago = "UPDATE pgfleet.worker SET switched_at = '2020-01-01' WHERE kind = 'job'";
    let set_aside = "UPDATE pgfleet.stored_mail SET state = 'set_aside', set_aside_at = now() WHERE state = 'waiting'";
    run(&sql, &format!("{long_ago}; {TELL_X}; {set_aside}; SELECT pgfleet.retire('job', 'x')"))
        .await;
    assert_eq!(json(db.url(), "status").await["set_aside_mail"], 1);
    run(&sql, "SELECT pgfleet.drop_mail('job', 'x')").await;
    ok(db.url(), "check --kind job").await;

    // This replica never claims anything.
    run(&sql, "SELECT pgfleet._join('a', '', '{job}', '{}', 300000000, NULL, '', '{}', 1, '{}', 3, '{job}')").await;
    let problems =
        "SELECT (pgfleet._count_rows(NULL, NULL, '0', false, 1) -> 'problem_rows')::integer";
    run(&sql, &format!("BEGIN; {TELL_X}")).await;
    assert_eq!(value::<i32>(&sql, problems).await, 0);
    run(&sql, long_ago).await;
    assert_eq!(value::<i32>(&sql, problems).await, 1);
}
