//! One slow thing, or one backlog, must not hold up the rest.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use pgfleet::deadpool_postgres::{Manager, Pool, Runtime};
use pgfleet::{Builder, Declare, Fleet, Resume, Suspend, Tick, TransactionError};
use tokio_postgres::NoTls;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, job, until, until_blocked};
use crate::support::wait::{eventually_eq, within};

const BACKLOG: usize = 60;

/// Counts the borrows of a backlog.
#[derive(Default)]
struct Borrows {
    asked: AtomicUsize,
    granted: AtomicUsize,
}

impl Borrows {
    async fn borrow(self: Arc<Self>, tick: Tick) -> Result<(), TransactionError> {
        self.asked.fetch_add(1, SeqCst);
        let tx = tick.transaction().await?;
        self.granted.fetch_add(1, SeqCst);
        tx.commit().await
    }

    async fn all_wait(&self) {
        eventually_eq("the borrows", async || self.asked.load(SeqCst), BACKLOG).await;
    }
}

fn app_pool(db: &TestDb, wait: Option<Duration>) -> Pool {
    let manager = Manager::new(db.url().parse().unwrap(), NoTls);
    Pool::builder(manager).max_size(1).wait_timeout(wait).runtime(Runtime::Tokio1).build().unwrap()
}

/// How many of another kind's backlog get the pool's one connection before `borrow` does.
async fn served_before(builder: Builder, borrow: impl AsyncFnOnce(&Tick)) -> usize {
    let borrows = Arc::new(Borrows::default());
    let shared = borrows.clone();
    let pass = move |tick| shared.clone().borrow(tick).map(|done| Ok(done?));
    let mut a = Holder::start(builder.worker_fn("burst", pass)).await;
    let tick = a.run("x").await;
    let hog = a.fleet.pool().get().await.unwrap();
    let rows = (0..BACKLOG).map(|n| Declare::new("burst", n.to_string()).poll_rate(LONG));
    a.fleet.send(Declare::many(rows)).await.unwrap();
    borrows.all_wait().await;

    tokio::join!(within("the borrow", borrow(&tick)), async { drop(hog) });
    let served = borrows.granted.load(SeqCst);
    eventually_eq("the backlog", async || borrows.granted.load(SeqCst), BACKLOG).await;
    a.fleet.shutdown().await.unwrap();
    served
}

#[tokio::test]
async fn kinds_take_turns_at_the_pool() {
    let db = TestDb::new().await;
    let own = |schema| replica(db.url(), "a", LONG).schema(schema).pool_size(1);
    let served = tokio::join!(
        served_before(own("one"), async |tick| drop(tick.transaction().await.unwrap())),
        served_before(own("two"), async |tick| drop(tick.connection().await.unwrap())),
        served_before(own("three").pool(app_pool(&db, None)), async |tick| {
            assert_eq!(tick.checkpoint::<i64>().await.unwrap(), None);
        }),
    );
    assert!(<[_; 3]>::from(served).iter().all(|&served| served <= 2), "{served:?}");
}

#[tokio::test]
async fn a_pass_that_holds_a_connection_gets_a_second_ahead_of_its_kind() {
    let db = TestDb::new().await;
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool_size(2)).await;
    let (tick, other) = (a.run("x").await, a.run("y").await);
    let (first, hog) = (tick.transaction().await.unwrap(), a.fleet.pool().get().await.unwrap());
    let borrows = Arc::new(Borrows::default());
    for _ in 0..BACKLOG {
        tokio::spawn(borrows.clone().borrow(other.clone()));
    }
    borrows.all_wait().await;

    let (second, ()) = tokio::join!(within("the second", tick.connection()), async { drop(hog) });
    assert!(borrows.granted.load(SeqCst) <= 3, "{:?}", borrows.granted);
    drop((first, second.unwrap()));
}

#[tokio::test]
async fn the_time_out_of_the_apps_pool_holds_for_a_whole_backlog() {
    let db = TestDb::new().await;
    let pool = app_pool(&db, Some(Duration::from_secs(1)));
    let mut a = Holder::start(replica(db.url(), "a", LONG).pool(pool.clone())).await;
    let (tick, _hog) = (a.run("x").await, pool.get().await.unwrap());
    let borrows = join_all((0..BACKLOG).map(|_| tick.connection()));
    let answers = tokio::time::timeout(Duration::from_secs(20), borrows).await.unwrap();
    assert!(answers.iter().all(|got| matches!(got, Err(TransactionError::Unavailable(_)))));
}

#[tokio::test]
async fn a_message_for_many_rows_that_waits_for_a_lock_holds_up_none_for_other_rows() {
    let db = TestDb::new().await;
    let (sql, locker) = (db.client().await, db.client().await);
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::many([job("x"), Declare::new("other", "x")])).await.unwrap();
    let lock = "BEGIN; SELECT FROM pgfleet.worker WHERE kind = 'job' FOR UPDATE";
    locker.batch_execute(lock).await.unwrap();

    let waiting = fleet.addr().send(Suspend::kind("job"));
    let has_the_turn = "EXISTS (SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database
                                WHERE locktype = 'advisory' AND datname = current_database())";
    until(&sql, has_the_turn).await;
    assert_eq!(within("the answer", fleet.send(Suspend::kind("other"))).await, Ok(1));
    locker.batch_execute("COMMIT").await.unwrap();
    assert_eq!(waiting.await.unwrap(), Ok(1));
}

#[tokio::test]
async fn messages_that_wait_for_locked_rows_keep_their_order_and_hold_up_no_other() {
    let db = TestDb::new().await;
    let (sql, locker) = (db.client().await, db.client().await);
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    // More locked rows than there are connections for messages.
    let locked = ["a", "b", "c", "d", "e", "f"];
    fleet.send(Declare::many(locked.into_iter().chain(["free"]).map(job))).await.unwrap();
    let lock = "BEGIN; SELECT FROM pgfleet.worker WHERE key <> 'free' FOR UPDATE";
    locker.batch_execute(lock).await.unwrap();

    let addr = fleet.addr();
    let mut suspends = pin!(join_all(locked.map(|key| addr.send(Suspend::new("job", key)))));
    let resumes = join_all(locked.map(|key| addr.send(Resume::new("job", key))));
    until_blocked(&sql).await;
    assert_eq!(within("the answer", fleet.send(Suspend::new("job", "free"))).await, Ok(1));
    assert!(suspends.as_mut().now_or_never().is_none(), "the locks were waited out");

    locker.batch_execute("COMMIT").await.unwrap();
    for answer in suspends.await.into_iter().chain(resumes.await) {
        assert_eq!(answer.unwrap(), Ok(1));
    }
    let suspended = "SELECT ARRAY(SELECT key FROM pgfleet.worker WHERE suspended)";
    assert_eq!(value::<Vec<String>>(&sql, suspended).await, ["free"]);
}

#[tokio::test]
async fn messages_that_wait_hold_up_no_claim_on_the_connections_that_they_share() {
    let db = TestDb::new().await;
    let (sql, locker) = (db.client().await, db.client().await);
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    a.run("x").await;
    let keys = || (0..BACKLOG).map(|n| n.to_string());
    a.fleet.send(Declare::many(keys().map(|key| Declare::new("other", key)))).await.unwrap();
    let lock = "BEGIN; SELECT FROM pgfleet.worker WHERE kind = 'other' FOR UPDATE";
    locker.batch_execute(lock).await.unwrap();
    let addr = a.fleet.addr();
    let suspends = join_all(keys().map(|key| addr.send(Suspend::new("other", key))));
    until_blocked(&sql).await;

    sql.batch_execute("INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'y')").await.unwrap();
    until(&sql, "EXISTS (SELECT FROM pgfleet.instance WHERE key = 'y')").await;
    locker.batch_execute("COMMIT").await.unwrap();
    assert!(suspends.await.into_iter().all(|answer| answer.unwrap() == Ok(1)));
    let open = "SELECT count(*) FROM pg_stat_activity
                WHERE datname = current_database() AND application_name = 'pgfleet store'";
    assert!((1..=6).contains(&value::<i64>(&sql, open).await));
}
