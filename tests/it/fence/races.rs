//! Commits that race with takeovers and removals.

use pgfleet::{BoxError, Declare, Remove, Resume, Suspend, Tick, TransactionError};

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{
    Holder, entries, job, ledger, report_failures, until, until_blocked, write, writing,
};

/// Stretches the time between the fence and the commit, and notes when it ended. Triggers fire in
/// the order of their events, so this one comes after the SQL fence's.
const SLOW_COMMITS: &str = "
    CREATE TABLE committed (key text, token bigint, at timestamptz);
    CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(random() * 0.15);
        INSERT INTO committed VALUES (NEW.key, NEW.token, clock_timestamp());
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON ledger INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION linger()";

/// Commits again and again, heedless of the signal to stop, until the fence refuses. It takes
/// turns between the two fences and the isolation levels.
async fn hammer(tick: Tick) -> Result<(), BoxError> {
    let token = tick.token();
    let mut turn = token as usize;
    loop {
        turn += 1;
        let level = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"][turn % 3];
        let isolate = format!("SET TRANSACTION ISOLATION LEVEL {level}");
        if turn.is_multiple_of(2) {
            let tx = tick.transaction().await?;
            tx.batch_execute(&isolate).await?;
            write(&tx, &tick, 0).await?;
            tx.commit().await?;
        } else {
            let fenced = format!(
                "{isolate}; SELECT pgfleet.fence({token}); INSERT INTO ledger VALUES ('{}', 0, {token})",
                tick.key()
            );
            tick.connection().await?.batch_execute(&fenced).await?;
        }
    }
}

#[tokio::test]
async fn no_commit_comes_after_the_next_claim() {
    const ROWS: usize = 8;
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    sql.batch_execute(SLOW_COMMITS).await.unwrap();
    let a = replica(db.url(), "a", LONG).pool_size(ROWS * 2);
    let a = a.worker_fn("job", |tick: Tick| async move {
        let hammered = tick.clone();
        tokio::spawn(async move {
            while hammered.stop_reason().is_none() {
                let _ = hammer(hammered.clone()).await;
            }
        });
        Err(tick.cancelled().await.into())
    });
    let a = a.start().await.unwrap();
    a.send(Declare::many((0..ROWS).map(|key| job(&key.to_string())))).await.unwrap();

    let reporter = db.client().await;
    let reporting = tokio::spawn(async move {
        loop {
            report_failures(&reporter, "%", 0).await;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    });
    let mut newest = 0;
    for _ in 0..6 {
        let all_commit =
            format!("SELECT count(DISTINCT key) = {ROWS} FROM committed WHERE token > {newest}");
        until(&sql, &all_commit).await;
        newest = value::<i64>(&sql, "SELECT max(token) FROM committed").await;
        a.send(Suspend::kind("job")).await.unwrap();
        a.send(pgfleet::Reconcile).await.unwrap();
        a.send(Resume::kind("job")).await.unwrap();
    }
    assert!(!reporting.is_finished());
    reporting.abort();
    a.shutdown().await.unwrap();

    let late = "SELECT count(*) FROM committed c JOIN pgfleet.history h USING (key)
                WHERE h.event = 'claimed' AND h.token > c.token AND h.at < c.at";
    assert_eq!(value::<i64>(&sql, late).await, 0);
}

#[tokio::test]
async fn a_pass_in_flight_does_not_commit_after_a_removal_and_purge() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    // So each claim stays in its table, and only the removal can stop the commit.
    let _lingering = a.linger().await;
    let removals = [
        ("removed", "DELETE FROM pgfleet.worker WHERE key = 'removed'"),
        ("renamed", "UPDATE pgfleet.worker SET kind = 'other' WHERE key = 'renamed'"),
        ("truncated", "TRUNCATE pgfleet.worker"),
    ];
    for (key, removal) in removals {
        let tick = a.run(key).await;
        let tx = writing(&tick, 1).await;
        sql.batch_execute(removal).await.unwrap();
        sql.batch_execute("DELETE FROM ledger").await.unwrap();
        assert!(matches!(tx.commit().await, Err(TransactionError::ClaimLost)), "{key}");
    }
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn a_purge_in_the_removing_transaction_wins_without_a_deadlock() {
    let db = TestDb::new().await;
    let (sql, app) = (ledger(&db).await, db.client().await);
    let (_a, tick) = Holder::of_x(db.url()).await;
    writing(&tick, 1).await.commit().await.unwrap();
    let tx = writing(&tick, 2).await;
    tx.batch_execute("UPDATE ledger SET n = n + 10").await.unwrap();

    let purge = "BEGIN; DELETE FROM pgfleet.worker WHERE kind = 'job'; DELETE FROM ledger; COMMIT";
    let (purged, committed) = tokio::join!(app.batch_execute(purge), async {
        until_blocked(&sql).await;
        tx.commit().await
    });
    purged.unwrap();
    let refusal = committed.unwrap_err().to_string();
    assert!(refusal.contains("another transaction is removing the row"), "{refusal}");
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn a_removal_waits_for_a_commit_that_has_passed_the_fence() {
    let db = TestDb::new().await;
    let (sql, app) = (ledger(&db).await, db.client().await);
    let (a, tick) = Holder::of_x(db.url()).await;
    let fenced = format!(
        "BEGIN; SELECT pgfleet.fence({}); INSERT INTO ledger (n) VALUES (1); SET CONSTRAINTS ALL IMMEDIATE",
        tick.token()
    );
    app.batch_execute(&fenced).await.unwrap();
    let purge = async {
        a.fleet.send(Remove::new("job", "x")).await.unwrap();
        entries(&db.client().await).await
    };
    let (to_purge, ()) = tokio::join!(purge, async {
        until_blocked(&sql).await;
        app.batch_execute("COMMIT").await.unwrap();
    });
    assert_eq!(to_purge, [1]);
}

#[tokio::test]
async fn a_row_that_is_declared_again_waits_for_its_old_claim_however_it_was_removed() {
    for mode in ["origin", "replica"] {
        for removal in ["DELETE FROM pgfleet.worker", "TRUNCATE pgfleet.worker"] {
            let db = TestDb::new().await;
            let sql = db.client().await;
            crate::support::cli::ok(db.url(), "migrate").await;
            let claim = |name| {
                format!(
                    "INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x');
                     SELECT pgfleet._claim_picks(new_id, 0, NULL, ARRAY[id], ARRAY[id], ARRAY[id], '{{1}}', '{{1}}')
                     FROM pgfleet.worker, pgfleet._join('{name}', '', '{{job}}', '{{}}', 300000000, NULL, '', '{{}}', 1, '{{}}', 3)"
                )
            };
            let removal = format!(
                "SET session_replication_role = {mode}; {removal}; RESET session_replication_role"
            );
            sql.batch_execute(&[claim("a"), removal.clone(), claim("b")].join(";")).await.unwrap();
            let holders = "SELECT array_agg(replica) FROM pgfleet.instance";
            assert_eq!(value::<Vec<String>>(&sql, holders).await, ["a"], "{removal}");
        }
    }
}
