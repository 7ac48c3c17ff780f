//! What a retired row keeps, and every way for it to come back or be forgotten.

use pgfleet::{Suspend, Wake};

use super::*;
use crate::support::backup::Dump;
use crate::support::cli::{fails, json, ok};
use crate::support::holder::{step, steps_go_on};

const INSERT_X: &str = "INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x')";
const RETIRE_X: &str = "SELECT pgfleet.retire('job', 'x')";

/// A replica whose row `x` has saved the checkpoint 7.
async fn saved(db: &TestDb) -> (Holder, Client) {
    let (a, tick) = Holder::of_x(db.url()).await;
    save(&tick, 7).await;
    (a, db.client().await)
}

async fn retire_x(a: &Holder) {
    assert_eq!(a.fleet.send(Retire::new("job", "x")).await, Ok(1));
    holds(&a.fleet, &[]).await;
}

#[tokio::test]
async fn rows_that_exactly_leaves_out_go_on_from_their_checkpoints_mail_and_runs() {
    let db = TestDb::new().await;
    let (mut a, sql) = saved(&db).await;
    let incident =
        "INSERT INTO pgfleet.incident SELECT id, 1, 1, 1, 0, 1, now(), now(), '1 s', 'failed'
                    FROM pgfleet.worker WHERE key = 'x'";
    run(&sql, incident).await;
    for (round, others) in [(1, vec![]), (2, vec![job("eu").scope("eu").target(0)])] {
        a.fleet.send(Tell::new("job", "x", round)).await.unwrap();
        a.fleet.send(Declare::exactly("job", others)).await.unwrap();
        assert_eq!(holds(&a.fleet, &[]).await.rows_listed, round - 1);
        sweep(&sql).await;
        assert_eq!(keys_in(&sql, "retired").await, ["x"]);
        assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.slot").await, 0);

        let tick = a.run("x").await;
        assert_eq!(checkpoint(&tick).await, Some(7));
        let mail = within("mail", tick.receive::<usize>()).await.unwrap();
        assert_eq!(*mail.body(), round);
        mail.reply(()).await.unwrap();
        assert_eq!(keys_in(&sql, "run").await, ["x"]);
        assert_eq!(keys_in(&sql, "retired").await, [""; 0]);
    }
    let reasons = "SELECT array_agg(reason) FROM pgfleet.history WHERE event = 'released'";
    assert_eq!(value::<Vec<String>>(&sql, reasons).await, ["retired"; 2]);
}

#[tokio::test]
async fn a_poller_that_follows_a_deleted_and_inserted_tenant_imports_nothing_twice() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let fleet = replica(db.url(), "a", LONG).worker_fn("job", step).start().await.unwrap();
    // The row is back before the replica has heard, while it stops, and after the sweep.
    for pause in [0, 1, 10, 300] {
        fleet.send(Declare::exactly("job", [job("acme")])).await.unwrap();
        steps_go_on(&sql, 1).await;
        fleet.send(Declare::exactly("job", [])).await.unwrap();
        tokio::time::sleep(Duration::from_millis(pause)).await;
    }
    sweep(&sql).await;
    fleet.send(job("acme")).await.unwrap();
    steps_go_on(&sql, 1).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_retired_row_commits_nothing_and_keeps_its_slot_until_its_instance_has_stopped() {
    let db = TestDb::new().await;
    let ((a, tick), sql) = (Holder::of_x(db.url()).await, db.client().await);
    save(&tick, 7).await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    let (lingering, tx) = (a.linger().await, tick.transaction().await.unwrap());
    tx.save_checkpoint(&8).await.unwrap();
    run(&sql, RETIRE_X).await;
    tx.commit().await.unwrap_err();

    run(&sql, &format!("{INSERT_X}; SELECT pgfleet.drain('a')")).await;
    crate::support::holder::declined_again(&b.fleet).await;
    assert!(b.is_quiet());
    drop(lingering);
    assert_eq!(checkpoint(&b.tick().await).await, Some(7));
}

#[tokio::test]
async fn a_pass_that_retires_its_own_row_commits_its_checkpoint_and_its_answers() {
    let db = TestDb::new().await;
    let (mut a, sql) = (Holder::start(replica(db.url(), "a", LONG)).await, db.client().await);
    // The first checkpoint is inserted, and the second updated.
    for round in [1, 2] {
        let tick = a.run("x").await;
        a.fleet.send(Tell::new("job", "x", ())).await.unwrap();
        let mail = within("mail", tick.receive::<()>()).await.unwrap();
        let tx = tick.transaction().await.unwrap();
        assert_eq!(tx.send(Retire::new("job", "x")).await, Ok(1));
        mail.reply_in(&tx, ()).await.unwrap();
        tx.save_checkpoint(&round).await.unwrap();
        tx.commit().await.unwrap();
        sweep(&sql).await;
        assert_eq!(
            value::<i32>(&sql, "SELECT value::integer FROM pgfleet.checkpoint").await,
            round
        );
        assert_eq!(
            value::<i64>(&sql, "SELECT count(*) FROM pgfleet.stored_mail WHERE state = 'waiting'")
                .await,
            0
        );
    }
}

#[tokio::test]
async fn each_sort_of_insert_takes_a_row_back_and_one_that_rolls_back_does_not() {
    let db = TestDb::new().await;
    let (mut a, sql) = saved(&db).await;
    let renamed = "INSERT INTO pgfleet.worker (kind, key) VALUES ('other', 'y');
                   UPDATE pgfleet.worker SET kind = 'job', key = 'x' WHERE key = 'y'";
    for insert in [
        INSERT_X,
        &format!("{INSERT_X} ON CONFLICT DO NOTHING"),
        &format!("{INSERT_X} ON CONFLICT (kind, key) DO UPDATE SET weight = 2"),
        &format!("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; {INSERT_X}"),
        &format!("{INSERT_X}; {RETIRE_X}; {INSERT_X}"),
        renamed,
    ] {
        retire_x(&a).await;
        run(&sql, &format!("BEGIN; {insert}; ROLLBACK")).await;
        sweep(&sql).await;
        assert_eq!(keys_in(&sql, "retired").await, ["x"], "{insert}");
        run(&sql, &format!("BEGIN; {insert}; COMMIT")).await;
        sweep(&sql).await;
        assert_eq!(checkpoint(&a.tick().await).await, Some(7), "{insert}");
    }
}

#[tokio::test]
async fn an_insert_that_races_with_the_retirement_takes_the_row_back_or_fails() {
    let db = TestDb::new().await;
    let (_a, sql) = saved(&db).await;
    let (retiring, inserting) = (db.client().await, db.client().await);
    run(&retiring, &format!("BEGIN; {RETIRE_X}")).await;
    tokio::join!(run(&inserting, INSERT_X), async {
        until_blocked(&sql).await;
        run(&retiring, "COMMIT").await;
    });
    assert_eq!(keys_in(&sql, "retired").await, [""; 0]);
    assert_eq!(keys_in(&sql, "checkpoint").await, ["x"]);

    run(&inserting, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    run(&retiring, RETIRE_X).await;
    let refusal = inserting.batch_execute(INSERT_X).await.unwrap_err();
    assert_eq!(refusal.code(), Some(&SqlState::T_R_SERIALIZATION_FAILURE));
}

#[tokio::test]
async fn a_plain_insert_sets_the_fields_and_a_suspension_stands() {
    let db = TestDb::new().await;
    let (a, sql) = saved(&db).await;
    a.fleet.send(job("x").weight(5).config([1])).await.unwrap();
    a.fleet.send(Suspend::new("job", "x").reason("unpaid")).await.unwrap();
    retire_x(&a).await;
    let insert = "WITH new AS (INSERT INTO pgfleet.worker (kind, key, weight) VALUES ('job', 'x', 2) RETURNING *)
                  SELECT pgfleet.tell(kind, key, '1') FROM new";
    run(&sql, insert).await;
    let fields =
        "SELECT concat_ws(' ', weight, config, state, suspended_reason) FROM pgfleet.worker_state";
    assert_eq!(value::<String>(&sql, fields).await, "2 {} suspended unpaid");
    assert_eq!(keys_in(&sql, "mail").await, ["x"]);
}

#[tokio::test]
async fn a_retired_row_that_is_removed_starts_afresh() {
    let db = TestDb::new().await;
    let (mut a, sql) = saved(&db).await;
    for removal in [
        "SELECT pgfleet._act('remove', 'job', 'x', NULL, NULL)",
        "DELETE FROM pgfleet.retired WHERE retired_at < now()",
        "TRUNCATE pgfleet.worker",
    ] {
        retire_x(&a).await;
        sweep(&sql).await;
        run(&sql, removal).await;
        let tick = a.run("x").await;
        assert_eq!(checkpoint(&tick).await, None, "{removal}");
        sweep(&sql).await;
        assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.saved_checkpoint").await, 0);
        save(&tick, 7).await;
    }
}

#[tokio::test]
async fn a_dump_keeps_retired_rows_whether_or_not_its_data_is_loaded_apart() {
    let source = TestDb::new().await;
    let (a, _) = saved(&source).await;
    retire_x(&a).await;
    a.fleet.shutdown().await.unwrap();
    let dump = Dump::of(&source, &[]).await;
    for steps in [&["--single-transaction"][..], &["--schema-only", "--data-only"]] {
        let db = TestDb::new().await;
        for step in steps {
            dump.restore(&db, &[step]).await;
        }
        let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
        sweep(&db.client().await).await;
        assert_eq!(checkpoint(&b.run("x").await).await, Some(7), "{steps:?}");
    }
}

#[tokio::test]
async fn a_retirement_takes_effect_with_the_apps_transaction() {
    let db = TestDb::new().await;
    let (a, sql) = saved(&db).await;
    let mut client = db.client().await;
    let tx = client.transaction().await.unwrap();
    assert_eq!(a.fleet.send_in(&tx, Retire::kind("job")).await, Ok(1));
    assert_eq!(keys_in(&sql, "worker").await, ["x"]);
    tx.commit().await.unwrap();
    holds(&a.fleet, &[]).await;
    let woken = a.fleet.send(Wake::new("job", "x")).await;
    assert!(matches!(woken, Err(Error::UnknownRow { .. })), "{woken:?}");
}

#[tokio::test]
async fn the_command_retires_lists_brings_back_and_removes() {
    let db = TestDb::new().await;
    let url = db.url();
    for line in [
        "migrate",
        "declare job x",
        "declare job y",
        "declare job z",
        "suspend job y --reason unpaid",
    ] {
        ok(url, line).await;
    }
    assert_eq!(ok(url, "retire job x").await, "retired 1 row\n");
    for line in ["retire job x", "wake job x", "tell job x 1"] {
        fails(url, line, 1, "is retired").await;
    }
    assert_eq!(ok(url, "retire job --all").await, "retired 2 rows\n");
    assert!(ok(url, "retired --kind job").await.contains("unpaid"));
    assert_eq!(json(url, "retired --key y").await[0]["suspended"], true);
    assert!(ok(url, "declare job x").await.starts_with("brought back"));
    assert_eq!(ok(url, "remove job y").await, "removed 1 row\n");
    fails(url, "remove job --all", 2, "--confirm 2").await;
    ok(url, "remove job --all --confirm 2").await;
    assert_eq!(json(url, "retired").await, serde_json::json!([]));
}

#[tokio::test]
async fn retired_rows_are_not_read_by_an_idle_fleet_a_new_replica_or_status() {
    let db = TestDb::new().await;
    ok(db.url(), "migrate").await;
    let sql = db.client().await;
    let rows = "INSERT INTO pgfleet.worker (kind, key) SELECT 'job', generate_series(1, 5000);
                INSERT INTO pgfleet.slot (worker_id, slot, kind) SELECT id, 0, kind FROM pgfleet.worker;
                INSERT INTO pgfleet.saved_checkpoint SELECT id, 0, now(), '1' FROM pgfleet.worker;
                SELECT pgfleet._act('retire', 'job', NULL, NULL, NULL)";
    run(&sql, rows).await;
    sweep(&sql).await;
    let mail = "INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'live');
                SELECT pgfleet.tell('job', 'live', '1') FROM generate_series(1, 10)";
    run(&sql, mail).await;
    run(&sql, "VACUUM ANALYZE").await;
    let work = "BEGIN; SET LOCAL search_path = pgfleet; UPDATE horizon SET marked_at = '2000-01-01';
                SELECT _claim_manager(new_id), _listing(new_id, NULL, true, 0, true), _audit(new_id, 0, 1000, true),
                       _list_rows(new_id, '{0}', '{9223372036854775807}'), _tidy(0), _give_back(new_id)
                FROM _join('a', '', '{job}', '{}', 300000000, NULL, '', '{}', 1, '{}', 3, '{other}');
                INSERT INTO worker (kind, key) VALUES ('job', 'new');
                TABLE worker_state; TABLE instance; TABLE history; TABLE run; TABLE mail";
    let fresh = db.client().await;
    run(&fresh, work).await;
    let read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
                WHERE relnamespace = 'pgfleet'::regnamespace";
    let tuples: i64 = value(&fresh, read).await;
    assert!((1..500).contains(&tuples), "{tuples} tuples were read");
}
