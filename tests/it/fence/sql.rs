//! The fence as SQL functions, for apps that write through another driver.

use pgfleet::{Drain, Tick};
use tokio_postgres::{Client, Error};

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, entries, ledger, until, until_blocked};
use crate::support::proxy::Proxy;

#[track_caller]
fn sqlstate(outcome: Result<(), Error>) -> String {
    outcome.unwrap_err().code().expect("the server's refusal").code().to_owned()
}

fn fence(tick: &Tick) -> String {
    format!("SELECT pgfleet.fence({})", tick.token())
}

/// A connection that has run these statements.
async fn after(db: &TestDb, statements: &str) -> Client {
    let app = db.client().await;
    app.batch_execute(statements).await.unwrap();
    app
}

const WRITE: &str = "INSERT INTO ledger (n) VALUES (1)";

#[tokio::test]
async fn a_lost_claim_raises_pf001_at_the_call_and_at_the_commit() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let (fence, token) = (fence(&tick), tick.token());
    let mut open = Vec::new();
    for statements in [
        format!("BEGIN; {fence}; {WRITE}"),
        format!("BEGIN; {WRITE}; SELECT pgfleet.save_checkpoint({token}, '1')"),
        format!("BEGIN; SAVEPOINT s; {fence}; RELEASE s; {WRITE}"),
        format!("BEGIN; {fence}; SAVEPOINT s; {fence}; ROLLBACK TO s; {WRITE}"),
        format!(
            "BEGIN; {fence}; SAVEPOINT s; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO s; {WRITE}"
        ),
        format!("BEGIN; SET LOCAL session_replication_role = replica; {fence}; {WRITE}"),
    ] {
        open.push((after(&db, &statements).await, statements));
    }
    a.fleet.send(Drain).await.unwrap();

    for (app, statements) in open {
        assert_eq!(sqlstate(app.batch_execute("COMMIT").await), "PF001", "{statements}");
    }
    for call in [
        format!("fence({token})"),
        format!("save_checkpoint({token}, '1')"),
        format!("load_checkpoint({token})"),
        "fence(NULL)".into(),
        "fence(-1)".into(),
    ] {
        let outcome = sql.batch_execute(&format!("BEGIN; SELECT pgfleet.{call}")).await;
        assert_eq!(sqlstate(outcome), "PF001", "{call}");
        sql.batch_execute("ROLLBACK").await.unwrap();
    }
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn above_read_committed_the_commit_fails_to_serialize_and_the_retry_raises_pf001() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let mut open = Vec::new();
    for level in ["REPEATABLE READ", "SERIALIZABLE"] {
        let statements = format!("BEGIN ISOLATION LEVEL {level}; {}; {WRITE}", fence(&tick));
        open.push((after(&db, &statements).await, statements));
    }
    a.fleet.send(Drain).await.unwrap();
    for (app, statements) in open {
        assert_eq!(sqlstate(app.batch_execute("COMMIT").await), "40001");
        assert_eq!(sqlstate(app.batch_execute(&statements).await), "PF001");
    }
    assert_eq!(entries(&sql).await, [0; 0]);
}

#[tokio::test]
async fn serializable_transactions_of_different_rows_do_not_conflict_over_the_fence() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let (mut a, x) = Holder::of_x(db.url()).await;
    let ticks = [x, a.run("y").await, a.run("z").await];
    let apps = [db.client().await, db.client().await, db.client().await];
    sql.batch_execute("ANALYZE").await.unwrap();
    for round in 1..=8 {
        for (app, tick) in apps.iter().zip(&ticks) {
            let begin = format!("BEGIN ISOLATION LEVEL SERIALIZABLE; {}", fence(tick));
            app.batch_execute(&begin).await.unwrap();
            // A read of a checkpoint that does not exist yet locks a page of its index.
            if round > 1 {
                let load = format!("SELECT pgfleet.load_checkpoint({})::integer", tick.token());
                assert_eq!(value::<i32>(app, &load).await, round - 1);
            }
        }
        for (app, tick) in apps.iter().zip(&ticks) {
            let save = format!("SELECT pgfleet.save_checkpoint({}, '{round}')", tick.token());
            app.batch_execute(&format!("{WRITE}; {save}")).await.unwrap();
        }
        for app in &apps {
            app.batch_execute("COMMIT").await.unwrap();
        }
    }
    assert_eq!(entries(&sql).await.len(), 24);
    assert_eq!(ticks[0].checkpoint().await.unwrap(), Some(8));
}

#[tokio::test]
async fn loading_a_checkpoint_waits_for_a_commit_that_is_still_on_its_way() {
    let db = TestDb::new().await;
    let (sql, retry) = (db.client().await, db.client().await);
    let (_a, tick) = Holder::of_x(db.url()).await;
    let token = tick.token();
    let given_up =
        after(&db, &format!("BEGIN; SELECT pgfleet.save_checkpoint({token}, '1')")).await;

    let load = format!("SELECT pgfleet.load_checkpoint({token})::integer");
    let (loaded, ()) = tokio::join!(value::<Option<i32>>(&retry, &load), async {
        until_blocked(&sql).await;
        given_up.batch_execute("COMMIT").await.unwrap();
    });
    assert_eq!(loaded, Some(1));
}

#[tokio::test]
async fn a_sweep_ends_the_fenced_transactions_of_an_expired_lease() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let (_a, tick) = Holder::of_x(&db.url_via(proxy.port())).await;
    // Otherwise the holder would end the transaction itself.
    proxy.all().refuse();
    // Checking early takes the fence's locks, and this client then sits on them.
    let stuck = format!("BEGIN; {}; {WRITE}; SET CONSTRAINTS ALL IMMEDIATE", fence(&tick));
    let stuck = after(&db, &stuck).await;
    let bystander = after(&db, "BEGIN; INSERT INTO ledger (n) VALUES (2)").await;
    let _b = Holder::start(replica(db.url(), "b", LONG)).await;

    let expire = "UPDATE pgfleet.lease SET expires_at = now() WHERE name = 'a'";
    sql.batch_execute(expire).await.unwrap();
    until(&sql, &format!("SELECT token > {} FROM pgfleet.instance", tick.token())).await;
    stuck.batch_execute("COMMIT").await.unwrap_err();
    bystander.batch_execute("COMMIT").await.unwrap();
    assert_eq!(entries(&sql).await, [2]);
}
