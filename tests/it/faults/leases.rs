//! Faults around leases and claims.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use pgfleet::{
    BoxError, Builder, Claimed, Drain, Error, Fleet, Health, SetTarget, StopReason, Tick, Worker,
};
use tokio::time::{Instant, sleep};

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, quick, replica, status, value};
use crate::support::holder::{
    Holder, SHORT, declined_again, entries, history, job, ledger, until, until_blocked, writing,
};
use crate::support::proxy::{Loss, Proxy};
use crate::support::wait::{eventually, eventually_eq, within};

/// For tests that wait out several TTLs.
const SHORTEST: Duration = Duration::from_secs(2);

#[tokio::test]
async fn a_renewal_or_release_that_arrives_after_the_takeover_changes_nothing() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let mut a = Holder::start(replica(&db.url_via(proxy.port()), "a", SHORT)).await;
    a.run("x").await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    proxy.matching("._release(").stall();
    proxy.matching("._renew(").stall();
    let draining = a.fleet.clone();
    let drained = tokio::spawn(async move { draining.send(Drain).await });

    let tick = b.tick().await;
    assert!(proxy.requests("._release(") > 0 && proxy.requests("._renew(") > 0);
    proxy.heal();
    drained.await.unwrap().unwrap();
    a.fleet.shutdown().await.unwrap();

    writing(&tick, 1).await.commit().await.unwrap();
    assert_eq!(history(&sql).await, "a claimed, a expired, b claimed");
    until(&sql, "SELECT array_agg(name) = '{b}' FROM pgfleet.replica").await;
}

/// What became of a worker whose pass takes no notice of the signal to stop.
#[derive(Clone, Default)]
struct Heedless(Arc<Mutex<Seen>>);

#[derive(Clone, Debug, Default)]
struct Seen {
    /// When the first claim's pass was last polled. The server shares this clock.
    polled_at: Option<SystemTime>,
    stopped_for: Option<StopReason>,
}

impl Heedless {
    async fn start(builder: Builder) -> (Fleet, Self) {
        let this = Self::default();
        let worker = this.clone();
        let builder =
            builder.worker("job", move |_: Claimed| std::future::ready(Ok(worker.clone())));
        let fleet = builder.start().await.unwrap();
        fleet.send(job("x")).await.unwrap();
        eventually("a pass", async || this.seen(), |seen| seen.polled_at.is_some()).await;
        (fleet, this)
    }

    fn seen(&self) -> Seen {
        self.0.lock().unwrap().clone()
    }

    async fn assert_stopped_before(&self, expiry: SystemTime) {
        let hook = async || self.seen().stopped_for;
        eventually_eq("the stop hook's reason", hook, Some(StopReason::LeaseLost)).await;
        assert!(self.seen().polled_at < Some(expiry), "{:?}, {expiry:?}", self.seen());
    }
}

impl Worker for Heedless {
    async fn tick(&mut self, _: Tick) -> Result<(), BoxError> {
        while self.seen().stopped_for.is_none() {
            self.0.lock().unwrap().polled_at = Some(SystemTime::now());
            sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    async fn stop(&mut self, reason: StopReason) {
        self.0.lock().unwrap().stopped_for.get_or_insert(reason);
    }
}

#[tokio::test]
async fn a_renewal_that_waits_on_a_lock_stops_the_pass_before_expiry_and_the_replica_rejoins() {
    let db = TestDb::new().await;
    let (sql, locker) = (db.client().await, db.client().await);
    let (a, worker) = Heedless::start(replica(db.url(), "a", SHORT)).await;
    let first: i64 = value(&sql, "SELECT id FROM pgfleet.replica").await;
    locker.batch_execute("BEGIN").await.unwrap();
    let expiry = value(&locker, "SELECT expires_at FROM pgfleet.lease FOR NO KEY UPDATE").await;
    until_blocked(&sql).await;
    until(&sql, &format!("SELECT state = 'expired' FROM pgfleet.replica WHERE id = {first}")).await;
    worker.assert_stopped_before(expiry).await;

    let renew = format!("SELECT pgfleet._renew({first})");
    assert!(!value::<bool>(&locker, &renew).await, "an expired lease revived");
    locker.batch_execute("COMMIT").await.unwrap();
    until(&sql, &format!("SELECT replica_id > {first} FROM pgfleet.instance")).await;
    holds(&a, &["x"]).await;
}

#[tokio::test]
async fn a_slow_reply_does_not_stretch_the_lease() {
    let db = TestDb::new().await;
    let (sql, proxy) = (db.client().await, Proxy::start(db.port()));
    let (_a, worker) = Heedless::start(replica(&db.url_via(proxy.port()), "a", SHORT)).await;
    // More than the holder's margin of a tenth, and less than the sixth that it waits for a reply.
    let delay = SHORT * 3 / 20;
    proxy.matching("._renew(").delay_replies(delay);
    let renewals: i64 = value(&sql, "SELECT renewals FROM pgfleet.lease").await;
    until(&sql, &format!("SELECT max(renewals) > {renewals} FROM pgfleet.lease")).await;
    sleep(delay + SHORT / 30).await;
    proxy.all().stall();

    let first = "FROM pgfleet.replica ORDER BY id LIMIT 1";
    until(&sql, &format!("SELECT state = 'expired' {first}")).await;
    let expiry = value(&sql, &format!("SELECT expires_at {first}")).await;
    worker.assert_stopped_before(expiry).await;
}

#[tokio::test]
async fn a_falling_target_admits_no_claim_while_the_surplus_still_runs() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let mut holders = Vec::new();
    for (slot, name) in (0..).zip(["a", "b", "c"]) {
        let mut holder = Holder::start(replica(db.url(), name, LONG)).await;
        holder.fleet.send(job("x").target(slot + 1)).await.unwrap();
        assert_eq!(holder.tick().await.slot(), Some(slot));
        holders.push(holder);
    }
    let mut d = Holder::start(replica(db.url(), "d", LONG)).await;
    let surplus = holders[2].linger().await;
    d.fleet.send(SetTarget::new("job", "x", 2)).await.unwrap();
    holders[0].fleet.send(Drain).await.unwrap();

    declined_again(&d.fleet).await;
    let slots = "SELECT ARRAY(SELECT slot FROM pgfleet.instance ORDER BY slot)";
    assert_eq!(value::<Vec<i32>>(&sql, slots).await, [1, 2]);
    drop(surplus);
    holders[2].fleet.send(Drain).await.unwrap();
    assert_eq!(d.tick().await.slot(), Some(0));
    assert_eq!(value::<Vec<i32>>(&sql, slots).await, [0, 1]);
}

#[tokio::test]
async fn a_pool_exhausted_for_three_ttls_costs_no_claim() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", SHORTEST).pool_size(1)).await;
    let tick = a.run("x").await;
    let _b = Holder::start(replica(db.url(), "b", LONG)).await;
    let hog = a.fleet.pool().get().await.unwrap();
    let (waited, ()) = tokio::join!(writing(&tick, 1), async {
        sleep(SHORTEST * 3).await;
        assert_eq!(a.fleet.pool().status().waiting, 1);
        drop(hog);
    });
    waited.commit().await.unwrap();
    assert_eq!(history(&sql).await, "a claimed");
}

#[tokio::test]
async fn a_pass_that_blocks_its_thread_for_two_ttls_keeps_the_lease() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", SHORTEST)).await;
    let tick = a.run("x").await;
    let _b = Holder::start(replica(db.url(), "b", LONG)).await;
    let tx = writing(&tick, 1).await;
    // This is the only thread of the runtime that the passes run on.
    std::thread::sleep(SHORTEST * 2);
    tx.commit().await.unwrap();
    assert_eq!(tick.stop_reason(), None);
    assert_eq!(history(&sql).await, "a claimed");
}

#[tokio::test]
async fn a_claim_whose_reply_is_lost_still_runs() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let (mut a, _) = Holder::of_x(&db.url_via(proxy.port())).await;
    for (n, statement) in (1..).zip(["._claim_picks(", "._read_claims("]) {
        let trap = proxy.lose_reply(statement, Loss::Cut);
        let tick = a.run(statement.trim_matches(['.', '('])).await;
        assert!(trap.sprung(), "{statement}");
        writing(&tick, n).await.commit().await.unwrap();
    }
    assert_eq!(entries(&sql).await, [1, 2]);
    assert_eq!(history(&sql).await, "a claimed, a claimed, a claimed");
}

#[tokio::test]
async fn a_shutdown_renews_the_lease_while_a_long_pass_ends() {
    let db = TestDb::new().await;
    let sql = ledger(&db).await;
    let mut a = Holder::start(replica(db.url(), "a", SHORTEST)).await;
    let tick = a.run("x").await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    let long_pass = a.linger().await;
    let (stopped, ()) = tokio::join!(a.fleet.shutdown(), async {
        assert_eq!(tick.cancelled().await, StopReason::Shutdown);
        sleep(SHORTEST * 5 / 4).await;
        writing(&tick, 1).await.commit().await.unwrap();
        drop(long_pass);
    });
    stopped.unwrap();
    b.tick().await;
    assert_eq!(history(&sql).await, "a claimed, a released, b claimed");
}

#[tokio::test]
async fn a_shutdown_with_the_database_gone_ends_by_its_deadline() {
    let db = TestDb::new().await;
    let proxy = Proxy::start(db.port());
    let config = quick(LONG).drain_timeout(Duration::from_millis(200));
    let (a, worker) =
        Heedless::start(Fleet::builder(db.url_via(proxy.port())).config(config)).await;
    assert!(status(&a).await.instances[0].busy);
    proxy.all().silence();

    let began = Instant::now();
    assert_eq!(within("the shutdown", a.shutdown()).await, Err(Error::Unreleased(1)));
    // Its deadline is 2.2 s. Waiting for any one statement to time out would take 10 s.
    assert!(began.elapsed() < Duration::from_secs(8), "{:?}", began.elapsed());
    assert_eq!(worker.seen().stopped_for, Some(StopReason::Shutdown));
    assert_eq!(a.health(), Health::Stopped);
}

#[tokio::test]
async fn a_fleet_that_dies_says_so_and_lets_its_lease_expire() {
    let db = TestDb::new().await;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.unwrap();
    let mut a =
        Holder::start(replica(db.url(), "a", SHORTEST).runtime(runtime.handle().clone())).await;
    a.run("x").await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    runtime.shutdown_background();

    let outcome = within("the end", a.fleet.stopped()).await;
    assert!(matches!(&outcome, Err(Error::Died(why)) if why.contains("runtime")), "{outcome:?}");
    assert_eq!(a.fleet.health(), Health::Dead);
    assert_eq!(b.tick().await.key(), "x");
}
