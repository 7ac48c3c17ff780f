//! `Fire`: extra firings that are asked for.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use pgfleet::{Error, Fire, Remove, Resume, Suspend, WithdrawFirings};
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::support::wait::within;

const HOUR: Duration = Duration::from_secs(3600);

const FIRE: &str = "SELECT pgfleet.fire('job', 'x')";

/// A schedule that has no regular firing, and hardly a regular tick.
fn quiet() -> Declare {
    row("x", NEVER, Missed::All).poll_rate(HOUR)
}

async fn requested(sql: &Client) -> Vec<SystemTime> {
    value(sql, "SELECT ARRAY(SELECT due FROM fired WHERE requested ORDER BY n)").await
}

async fn waiting(sql: &Client) -> i64 {
    value(sql, "SELECT count(*) FROM pgfleet.fire_request").await
}

async fn checkpoint(sql: &Client) -> String {
    value(sql, "SELECT (value - 'request')::text FROM pgfleet.checkpoint").await
}

/// A running firing: whether it was requested, and the way to let it end.
type Running = (bool, oneshot::Sender<()>);

/// A replica whose firings each wait for the test.
async fn gated(db: &TestDb) -> (Fleet, mpsc::UnboundedReceiver<Running>) {
    let (began, running) = mpsc::unbounded_channel();
    let worker = schedule::worker(move |firing| {
        let (finish, finished) = oneshot::channel();
        let _ = began.send((firing.is_requested(), finish));
        async move {
            finished.await?;
            record(&firing).await
        }
    });
    (replica(db.url(), "a", LONG).worker(eager("job"), worker).start().await.unwrap(), running)
}

#[tokio::test]
async fn each_request_fires_once_at_once_and_moves_the_checkpoint_no_further() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(quiet()).await.unwrap();
    until(&sql, "EXISTS (SELECT FROM pgfleet.worker_state WHERE last_run_at IS NOT NULL)").await;
    let before = checkpoint(&sql).await;

    let first: SystemTime = value(&sql, FIRE).await;
    eventually_eq("the firing", async || requested(&sql).await, [first]).await;
    assert_eq!(fleet.send(Fire::new("job", "x")).await, Ok(1));
    assert_eq!(fleet.send(Fire::kind("job")).await, Ok(1));
    let mut app = db.client().await;
    for commits in [false, true] {
        let tx = app.transaction().await.unwrap();
        for _ in 0..2 {
            assert_eq!(fleet.send_in(&tx, Fire::new("job", "x")).await, Ok(1));
        }
        if commits {
            tx.commit().await.unwrap();
        }
    }
    eventually_eq("the waiting requests", async || waiting(&sql).await, 0).await;
    fleet.shutdown().await.unwrap();
    let times = requested(&sql).await;
    assert!(times.len() == 5 && times.is_sorted_by(|a, b| a < b), "{times:?}");
    assert_eq!(checkpoint(&sql).await, before);
}

#[tokio::test]
async fn requested_firings_overlap_no_regular_one_and_move_none() {
    let (db, sql) = database().await;
    let (fleet, mut running) = gated(&db).await;
    fleet.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    let (_, regular) = within("a regular firing", running.recv()).await.unwrap();
    sql.batch_execute(&[FIRE; 3].join(";")).await.unwrap();
    let mut open = regular;
    let mut order = Vec::new();
    while order.iter().filter(|&&is_requested| is_requested).count() < 3
        || order.last() == Some(&true)
    {
        // The first request lasts until a regular firing is due.
        let is_first_request =
            order.iter().position(|&r| r).is_some_and(|at| at + 1 == order.len());
        let pause = if is_first_request { 1200 } else { 100 };
        tokio::time::sleep(Duration::from_millis(pause)).await;
        assert!(running.is_empty(), "two firings ran at once");
        open.send(()).unwrap();
        let is_requested;
        (is_requested, open) = within("a firing", running.recv()).await.unwrap();
        order.push(is_requested);
    }
    drop((open, running));
    fleet.shutdown().await.unwrap();
    let first_request = order.iter().position(|&is_requested| is_requested).unwrap();
    assert!(!order[first_request + 1], "a due firing waited for a request: {order:?}");
    assert_eq!(requested(&sql).await.len(), 3);
    assert_each_second_once(&sql).await;
}

#[tokio::test]
async fn a_regular_firing_is_not_skipped_for_having_waited_behind_a_requested_one() {
    let (db, sql) = database().await;
    let (fleet, mut running) = gated(&db).await;
    let soon =
        "SELECT to_char(now() AT TIME ZONE 'UTC' + interval '6 s', 'FMSS FMMI') || ' * * * *'";
    let strict = Schedule::new(&value::<String>(&sql, soon).await).unwrap().missed(Missed::Skip);
    let strict = strict.grace(Duration::from_secs(1));
    fleet.send(Declare::new("job", "x").poll_rate(FAST).config(strict)).await.unwrap();
    fleet.send(Fire::new("job", "x")).await.unwrap();
    let (is_requested, finish) = within("the request", running.recv()).await.unwrap();
    assert!(is_requested);
    until(&sql, "(SELECT next_run_at < now() - interval '2 s' FROM pgfleet.worker_state)").await;
    finish.send(()).unwrap();
    let (is_requested, finish) = within("the regular firing", running.recv()).await.unwrap();
    assert!(!is_requested);
    finish.send(()).unwrap();
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_failing_request_keeps_its_time_through_a_handoff_and_blocks_no_regular_firing() {
    let (db, sql) = database().await;
    let tried = Arc::new(Mutex::new(Vec::new()));
    let log = tried.clone();
    let failing = schedule::worker(move |firing| {
        log.lock().unwrap().extend(firing.is_requested().then(|| firing.system_time()));
        async move {
            record(&firing).await?;
            if firing.is_requested() { Err("not on demand".into()) } else { Ok(()) }
        }
    });
    let a = replica(db.url(), "a", LONG).worker(eager("job"), failing).start().await.unwrap();
    a.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    let asked: SystemTime = value(&sql, FIRE).await;
    fails_with(&sql, "x", "not on demand").await;
    fires(&sql, value::<i64>(&sql, "SELECT count(*) + 2 FROM fired").await).await;
    a.shutdown().await.unwrap();
    let tried = tried.lock().unwrap().clone();
    assert!(tried.len() > 1 && tried.iter().all(|&time| time == asked), "{tried:?}");

    let b = start(replica(db.url(), "b", LONG)).await;
    eventually_eq("the firing", async || requested(&sql).await, [asked]).await;
    b.shutdown().await.unwrap();
    assert_each_second_once(&sql).await;
}

#[tokio::test]
async fn a_request_that_commits_after_a_later_one_has_fired_is_not_skipped() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(quiet()).await.unwrap();
    let slow = db.client().await;
    slow.batch_execute("BEGIN").await.unwrap();
    let early: SystemTime = value(&slow, FIRE).await;
    let late: SystemTime = within("a request beside an open one", value(&sql, FIRE)).await;
    eventually_eq("the firings", async || requested(&sql).await, [late]).await;
    slow.batch_execute("COMMIT").await.unwrap();
    eventually_eq("the firings", async || requested(&sql).await, [late, early]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_request_outlasts_a_suspension() {
    let (db, sql) = database().await;
    let fleet = start(replica(db.url(), "a", LONG)).await;
    fleet.send(quiet()).await.unwrap();
    fleet.send(Suspend::new("job", "x")).await.unwrap();
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.instance)").await;
    let asked: SystemTime = value(&sql, FIRE).await;
    fleet.send(Resume::new("job", "x")).await.unwrap();
    eventually_eq("the firings", async || requested(&sql).await, [asked]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_holder_that_has_lost_its_claim_leaves_the_request_to_the_next() {
    let (db, sql) = database().await;
    let (fleet, mut running) = gated(&db).await;
    fleet.send(quiet()).await.unwrap();
    let asked: SystemTime = value(&sql, FIRE).await;
    let (_, stale) = within("the firing", running.recv()).await.unwrap();
    let heir = start(replica(db.url(), "b", LONG)).await;
    drop(running);
    sql.batch_execute("UPDATE pgfleet.lease SET expires_at = now() WHERE name = 'a'")
        .await
        .unwrap();
    eventually_eq("the firing", async || requested(&sql).await, [asked]).await;
    let _ = stale.send(());
    let _ = fleet.shutdown().await;
    heir.shutdown().await.unwrap();
    assert_eq!(requested(&sql).await, [asked]);
}

#[tokio::test]
async fn the_receipt_of_a_requested_firing_must_be_recorded_and_can_be_only_once() {
    let (db, sql) = database().await;
    let receipts = Arc::new(Mutex::new(Vec::new()));
    let keep = receipts.clone();
    let forgetful = schedule::worker(move |firing| {
        keep.lock().unwrap().push(firing.receipt().unwrap());
        async { Ok(()) }
    });
    let builder = Fleet::builder(db.url()).worker("job", forgetful);
    let mut instance = TestInstance::claim(builder, quiet()).await.unwrap();
    sql.batch_execute(FIRE).await.unwrap();
    for _ in 0..2 {
        let error = instance.tick().await.unwrap_err().to_string();
        assert!(error.contains("took a receipt"), "{error}");
    }

    let [first, second] = <[String; 2]>::try_from(receipts.lock().unwrap().clone()).unwrap();
    let twice = "SELECT pgfleet.record_progress($1), pgfleet.record_progress($1)";
    sql.batch_execute("BEGIN").await.unwrap();
    sql.execute(twice, &[&second]).await.unwrap();
    sql.batch_execute("COMMIT").await.unwrap();
    let refusal = sql.execute("SELECT pgfleet.record_progress($1)", &[&first]).await.unwrap_err();
    assert_eq!(refusal.code().unwrap().code(), "PF002");
    instance.tick().await.unwrap();
    assert_eq!(receipts.lock().unwrap().len(), 2);
}

#[tokio::test]
async fn refusals_name_the_row_and_requests_outlast_setting_the_checkpoint() {
    let (db, sql) = database().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::many([quiet(), Declare::new("job", "plain")])).await.unwrap();
    let Err(Error::Invalid(why)) = fleet.send_in(&sql, Fire::new("job", "plain")).await else {
        panic!("a plain row was fired")
    };
    assert!(why.contains(r#"key "plain" is not a schedule"#), "{why}");
    let unknown = sql.batch_execute("SELECT pgfleet.fire('job', 'typo')").await.unwrap_err();
    assert_eq!(unknown.code().unwrap().code(), "P0002");

    sql.batch_execute(&format!("{FIRE} FROM generate_series(1, 100)")).await.unwrap();
    let full = fleet.send(Fire::new("job", "x")).await.unwrap_err().to_string();
    assert!(full.contains(r#"key "x" already has 100"#), "{full}");
    set_checkpoint(&sql, "x", "jsonb_build_object('after', now())").await;
    assert_eq!(waiting(&sql).await, 100);
}

#[tokio::test]
async fn a_removed_rows_requests_never_fire_and_are_swept_even_if_they_commit_late() {
    let (db, sql) = database().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let tidy = async || {
        let round =
            "UPDATE pgfleet.horizon SET marked_at = '2000-01-01'; SELECT pgfleet._tidy(1000000000)";
        sql.batch_execute(round).await.unwrap();
        waiting(&sql).await
    };
    fleet.send(quiet()).await.unwrap();
    sql.batch_execute(FIRE).await.unwrap();
    let slow = db.client().await;
    slow.batch_execute(&format!("BEGIN; {FIRE}")).await.unwrap();
    fleet.send(Remove::new("job", "x")).await.unwrap();
    fleet.send(quiet()).await.unwrap();
    assert_eq!(tidy().await, 0);
    slow.batch_execute("COMMIT").await.unwrap();

    let mut instance =
        TestInstance::claim(recording(Fleet::builder(db.url())), quiet()).await.unwrap();
    instance.tick().await.unwrap();
    assert_eq!((requested(&sql).await.len(), waiting(&sql).await), (0, 1));
    let kept: SystemTime = value(&sql, FIRE).await;
    eventually_eq("the requests after tidying", tidy, 1).await;
    instance.tick().await.unwrap();
    assert_eq!(requested(&sql).await, [kept]);
}

#[tokio::test]
async fn a_withdrawn_request_does_not_begin_and_one_that_has_begun_commits_nothing() {
    let (db, sql) = database().await;
    let (fleet, mut running) = gated(&db).await;
    fleet.send(quiet()).await.unwrap();
    sql.batch_execute(&[FIRE; 3].join(";")).await.unwrap();
    let (_, finish) = within("the first request", running.recv()).await.unwrap();
    assert_eq!(fleet.send(WithdrawFirings::new("job", "x")).await, Ok(3));
    let kept: SystemTime = value(&sql, FIRE).await;
    finish.send(()).unwrap();
    within("the last request", running.recv()).await.unwrap().1.send(()).unwrap();
    eventually_eq("the firings", async || requested(&sql).await, [kept]).await;

    assert_eq!(value::<i64>(&sql, "SELECT pgfleet.withdraw_firings('job', 'x')").await, 0);
    let unknown = fleet.send(WithdrawFirings::new("job", "typo")).await;
    assert!(matches!(unknown, Err(Error::UnknownRow { .. })), "{unknown:?}");
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_request_that_is_withdrawn_between_two_firings_of_a_pass_does_not_reach_the_handler() {
    let (db, sql) = database().await;
    let calls = Arc::new(Mutex::new(0));
    let count = calls.clone();
    let withdrawing = schedule::worker(move |firing| {
        *count.lock().unwrap() += 1;
        async move {
            let others = "DELETE FROM pgfleet.fire_request WHERE asked_at > $1";
            firing.transaction().await?.execute(others, &[&firing.system_time()]).await?;
            Ok(())
        }
    });
    let builder = Fleet::builder(db.url()).worker("job", withdrawing);
    let mut instance = TestInstance::claim(builder, quiet()).await.unwrap();
    sql.batch_execute(&[FIRE; 2].join(";")).await.unwrap();
    instance.tick().await.unwrap();
    assert_eq!(*calls.lock().unwrap(), 1);
}

#[tokio::test]
async fn a_role_that_may_not_fire_may_not_withdraw() {
    let (db, sql) = database().await;
    declare_earlier(&db, "0", [quiet()]).await;
    let role = format!("{}_reader", db.name());
    let setup = format!(
        "{FIRE}; CREATE ROLE {role}; GRANT USAGE ON SCHEMA pgfleet TO {role}; SET ROLE {role}"
    );
    sql.batch_execute(&setup).await.unwrap();
    let refusal =
        sql.batch_execute("SELECT pgfleet.withdraw_firings('job', 'x')").await.unwrap_err();
    assert_eq!(refusal.code().unwrap().code(), "42501");
}
