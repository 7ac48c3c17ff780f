//! What a slot hands to its next holder: its checkpoint, its failures and its retry time.

use std::time::Duration;

use pgfleet::{Drain, Remove, RetryAfter, Target, Tick, TransactionError, Wake};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, timeout};

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, value};
use crate::support::holder::{
    Holder, declined_again, entries, impatient, job, ledger, step, stepping, steps_go_on, until,
    writing,
};
use crate::support::proxy::{Loss, Proxy};
use crate::support::wait::within;

async fn save<T: serde::Serialize>(tick: &Tick, value: T) -> Result<(), TransactionError> {
    let tx = tick.transaction().await?;
    tx.save_checkpoint(&value).await?;
    tx.commit().await
}

#[tokio::test]
async fn each_slot_hands_its_own_checkpoint_on() {
    let db = TestDb::new().await;
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    a.fleet.send(job("x").target(2)).await.unwrap();
    let (on_a, on_b) = (a.tick().await, b.tick().await);
    save(&on_a, ("a's", u64::MAX)).await.unwrap();
    assert_eq!(on_b.checkpoint::<(String, u64)>().await.unwrap(), None);
    save(&on_b, ("b's", 0)).await.unwrap();
    let tx = on_a.transaction().await.unwrap();
    tx.save_checkpoint(&("rolled back", 0)).await.unwrap();
    tx.rollback().await;

    let mut c = Holder::start(replica(db.url(), "c", LONG)).await;
    a.fleet.send(Drain).await.unwrap();
    let on_c = c.tick().await;
    assert_eq!(on_c.slot(), on_a.slot());
    assert_eq!(on_c.checkpoint().await.unwrap(), Some(("a's".to_owned(), u64::MAX)));
    assert!(matches!(on_a.checkpoint::<()>().await, Err(TransactionError::ClaimLost)));
    assert!(matches!(save(&on_a, 1).await, Err(TransactionError::ClaimLost)));
}

#[tokio::test]
async fn a_checkpoint_that_does_not_deserialize_fails_visibly_and_stays() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (a, tick) = Holder::of_x(db.url()).await;
    save(&tick, "from an older version").await.unwrap();
    a.fleet.shutdown().await.unwrap();

    let _b = stepping(replica(db.url(), "b", LONG)).await;
    until(&sql, "SELECT state = 'failing' AND failures > 1 FROM pgfleet.worker_state").await;
    let error: String = value(&sql, "SELECT last_error FROM pgfleet.worker_state").await;
    assert!(error.starts_with("the checkpoint is not valid: invalid type: string"), "{error}");
    let stored = "SELECT value #>> '{}' FROM pgfleet.checkpoint";
    assert_eq!(value::<String>(&sql, stored).await, "from an older version");
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn a_checkpoint_that_cannot_be_stored_is_refused_and_the_old_one_stays() {
    let db = TestDb::new().await;
    let (mut a, tick) = Holder::of_x(db.url()).await;
    save(&tick, 1).await.unwrap();
    let too_large = save(&tick, "x".repeat(1 << 20)).await.unwrap_err().to_string();
    assert!(too_large.contains("the limit is 1 MiB"), "{too_large}");
    let nul = save(&tick, "\0").await.unwrap_err();
    assert!(matches!(nul, TransactionError::Checkpoint(_)));
    assert!(nul.to_string().contains("a NUL character"), "{nul}");
    let not_json = std::collections::BTreeMap::from([((1, 2), 3)]);
    assert!(matches!(save(&tick, not_json).await, Err(TransactionError::Checkpoint(_))));
    assert_eq!(tick.checkpoint().await.unwrap(), Some(1));

    a.fleet.send(job("everywhere").target(Target::NoLimit)).await.unwrap();
    let no_slot = save(&a.tick().await, 1).await.unwrap_err().to_string();
    assert!(no_slot.contains("no limit has no checkpoint"), "{no_slot}");
}

#[tokio::test]
async fn a_row_declared_again_starts_afresh_and_after_the_old_instance() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let (began, mut begins) = unbounded_channel();
    let (end, ends) = tokio::sync::watch::channel(false);
    let a = replica(db.url(), "a", LONG).worker_fn(impatient(), move |tick: Tick| {
        let (began, mut ends) = (began.clone(), ends.clone());
        async move {
            if tick.checkpoint::<i64>().await?.is_none() {
                save(&tick, 7).await?;
                return Err("the first pass fails".into());
            }
            began.send(tick)?;
            ends.wait_for(|&end| end).await?;
            Ok(())
        }
    });
    let a = a.start().await.unwrap();
    a.send(job("x")).await.unwrap();
    let old = within("the second pass", begins.recv()).await.unwrap();
    until(&sql, "SELECT failures = 1 FROM pgfleet.worker_state").await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;

    a.send(Remove::new("job", "x")).await.unwrap();
    a.send(job("x").target(2)).await.unwrap();
    let drained = tokio::spawn(async move { a.send(Drain).await });
    declined_again(&b.fleet).await;
    assert!(b.is_quiet());
    assert!(matches!(save(&old, 8).await, Err(TransactionError::ClaimLost)));

    end.send_replace(true);
    drained.await.unwrap().unwrap();
    let new = b.tick().await;
    assert_eq!(new.checkpoint::<i64>().await.unwrap(), None);
    assert_eq!(holds(&b.fleet, &["x"]).await.instances[0].failures, 0);
    let fresh = "SELECT failures = 0 AND last_error IS NULL FROM pgfleet.worker_state";
    assert!(value::<bool>(&sql, fresh).await);
}

#[tokio::test]
async fn a_commit_that_arrives_late_does_not_double_its_step() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let (_a, tick) = Holder::of_x(&db.url_via(proxy.port())).await;
    let tx = writing(&tick, 1).await;
    tx.save_checkpoint(&1).await.unwrap();
    proxy.matching("_commit(").stall();
    timeout(Duration::from_millis(100), tx.commit()).await.unwrap_err();

    // The retry reads its checkpoint, and only then does the first commit reach the server.
    let next = tick.checkpoint::<i64>().await.unwrap().unwrap_or(0) + 1;
    proxy.heal();
    let tx = writing(&tick, next).await;
    tx.save_checkpoint(&next).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn the_checkpoint_tells_that_a_commit_of_unknown_outcome_took_effect() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let (_a, tick) = Holder::of_x(&db.url_via(proxy.port())).await;
    proxy.lose_reply("_commit(", Loss::Cut);
    step(tick.clone()).await.unwrap_err();
    step(tick).await.unwrap();
    assert_eq!(entries(&sql).await, [1, 2]);
}

#[tokio::test]
async fn failures_and_a_named_retry_time_survive_a_handoff() {
    const DELAY: Duration = Duration::from_secs(2);
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (failed, mut failures) = unbounded_channel();
    let a = replica(db.url(), "a", LONG).worker_fn("job", move |_| {
        let _ = failed.send(Instant::now());
        async { Err(RetryAfter::new(DELAY, "429 from\nhttps://me:secret@api").into()) }
    });
    let a = a.start().await.unwrap();
    a.send(job("x")).await.unwrap();
    let failed_at = within("the failure", failures.recv()).await.unwrap();
    until(&sql, "SELECT failures = 1 AND retry_at IS NOT NULL FROM pgfleet.worker_state").await;
    a.shutdown().await.unwrap();

    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    assert!(holds(&b.fleet, &["x"]).await.instances[0].failures > 0);
    let error: String = value(&sql, "SELECT last_error FROM pgfleet.worker_state").await;
    assert_eq!(error, "retry after 2s: 429 from\\nhttps://***@api");
    b.fleet.send(Wake::new("job", "x")).await.unwrap();
    b.tick().await;
    assert!(failed_at.elapsed() >= DELAY, "{:?}", failed_at.elapsed());
    b.fleet.shutdown().await.unwrap();

    let _c = stepping(replica(db.url(), "c", LONG)).await;
    steps_go_on(&sql, 1).await;
    until(&sql, "SELECT failures = 0 AND retry_at IS NULL FROM pgfleet.worker_state").await;
}

#[tokio::test]
async fn a_row_that_is_copied_back_with_its_old_id_is_a_new_row() {
    let db = TestDb::new().await;
    let (_holder, tick) = Holder::of_x(db.url()).await;
    let copy_back = "CREATE TABLE saved AS SELECT * FROM pgfleet.worker WHERE kind = 'job';
                     DELETE FROM pgfleet.worker WHERE kind = 'job';
                     INSERT INTO pgfleet.worker SELECT * FROM saved";
    db.client().await.batch_execute(copy_back).await.unwrap();
    assert!(matches!(save(&tick, 1).await, Err(TransactionError::ClaimLost)));
}

#[tokio::test]
async fn a_transaction_reads_the_checkpoint_on_its_own_connection() {
    let db = TestDb::new().await;
    let mut holder = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let tx = holder.run("x").await.transaction().await.unwrap();
    assert_eq!(tx.checkpoint::<i64>().await.unwrap(), None);
    tx.save_checkpoint(&7).await.unwrap();
    assert_eq!(tx.checkpoint().await.unwrap(), Some(7));
}

#[tokio::test]
async fn a_stopped_pass_does_not_give_a_dirty_connection_back() {
    let db = TestDb::new().await;
    let mut holder = Holder::start(replica(db.url(), "a", LONG).pool_size(1)).await;
    let connection = holder.run("x").await.connection().await.unwrap();
    connection.batch_execute("BEGIN").await.unwrap();
    holder.fleet.send(Drain).await.unwrap();
    drop(connection);
    let next = holder.fleet.pool().get().await.unwrap();
    assert!(next.batch_execute("SAVEPOINT only_in_a_transaction").await.is_err());
}

#[tokio::test]
async fn a_checkpoint_that_an_open_transaction_has_set_holds_up_only_its_own_row() {
    let db = TestDb::new().await;
    let (sql, app) = (db.client().await, db.client().await);
    crate::support::cli::ok(db.url(), "migrate").await;
    let claim = "
        SELECT pgfleet._claim_picks(l.id, 0, NULL, ids, ids, ids, '{1, 1}', '{2}')
        FROM pgfleet.lease l, (SELECT array_agg(id) AS ids FROM pgfleet.worker) declared";
    let held_once = format!(
        "INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x'), ('job', 'y');
         SELECT pgfleet._join('a', '', '{{job}}', '{{}}', 300000000, NULL, '', '{{}}', 1, '{{}}', 3); {claim};
         SELECT pgfleet._release(array_agg(token), 'drain') FROM pgfleet.instance"
    );
    sql.batch_execute(&held_once).await.unwrap();
    let set = "BEGIN; UPDATE pgfleet.worker SET suspended = true WHERE key = 'x';
               SELECT pgfleet.set_checkpoint('job', 'x', '1')";
    app.batch_execute(set).await.unwrap();
    sql.batch_execute(claim).await.unwrap();
    let held = "SELECT array_agg(key::text) FROM pgfleet.instance";
    assert_eq!(value::<Vec<String>>(&sql, held).await, ["y"]);
}
