//! `crash_grace`: a killed replica's rows move long before its TTL, and a live one's stay.

use std::time::{Duration, SystemTime};

use pgfleet::{BoxError, Claimed, Declare, Fleet, Kind, Tick, Worker};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use super::{Process, Role, Signal, TTL, command, say, serve};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, quick, value};
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually_eq, within};

const ROWS: usize = 3;
const GRACE: Duration = Duration::from_millis(500);

/// Long enough for a witness to have ended a lease, if it were going to.
const AFTERMATH: Duration = Duration::from_millis(1500);

#[derive(Clone, Serialize, Deserialize)]
pub struct Replica {
    name: String,
    url: String,
    ttl: Duration,
    grace: Option<Duration>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Told {
    Ready,
    Built,
    Polled(SystemTime),
}

/// Its one pass never ends, and ignores the signal to stop.
struct Spinner;

impl Worker for Spinner {
    async fn tick(&mut self, _: Tick) -> Result<(), BoxError> {
        loop {
            say(&Told::Polled(SystemTime::now()));
            sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Replica {
    fn new(url: &str) -> Self {
        Self { name: String::new(), url: url.into(), ttl: LONG, grace: Some(GRACE) }
    }

    pub async fn run(self) -> Result<(), BoxError> {
        let config =
            self.grace.into_iter().fold(quick(self.ttl), |own, grace| own.crash_grace(grace));
        let kind = Kind::new("spin").pinned().start_window(Duration::from_millis(1));
        let builder = Fleet::builder(self.url).name(self.name).config(config);
        let builder = builder.worker(kind, |_: Claimed| async {
            say(&Told::Built);
            Ok(Spinner)
        });
        serve(builder.start().await?, Told::Ready).await
    }
}

struct Child {
    process: Process<Told>,
    told: Vec<Told>,
}

impl Child {
    async fn start(name: &str, replica: Replica) -> Self {
        let role = Role::Takeover(Replica { name: name.into(), ..replica });
        let mut child = Self { process: Process::spawn(command(&role)).unwrap(), told: Vec::new() };
        child.until("a replica to start", |told| *told == Told::Ready).await;
        child
    }

    async fn until(&mut self, what: &str, wanted: impl Fn(&Told) -> bool) {
        let hearing = async {
            while !self.told.iter().any(&wanted) {
                self.told.push(self.process.hear().await.expect("the replica runs"));
            }
        };
        within(what, hearing).await;
    }

    async fn until_it_polls_again(&mut self) {
        let now = SystemTime::now();
        self.until("a poll", |told| matches!(told, Told::Polled(at) if *at > now)).await;
    }

    async fn polls(&mut self) -> Vec<SystemTime> {
        while let Ok(Some(told)) = timeout(Duration::from_millis(5), self.process.hear()).await {
            self.told.push(told);
        }
        let time = |told: &Told| if let Told::Polled(at) = told { Some(*at) } else { None };
        self.told.iter().filter_map(time).collect()
    }

    /// It still runs the workers that it built first.
    async fn assert_undisturbed(&mut self, sql: &Client) {
        self.until_it_polls_again().await;
        assert_eq!(self.told.iter().filter(|told| **told == Told::Built).count(), ROWS);
        assert_eq!(value::<i64>(sql, "SELECT count(*) FROM pgfleet.history").await, ROWS as i64);
    }
}

/// `a` holds every row. `b` has made a reconcile since `a` first renewed, if `a` has a grace.
async fn holder_and_peer(db: &TestDb, a: Replica, b: Replica) -> (Child, Child, Client) {
    let (sql, has_grace) = (db.client().await, a.grace.is_some());
    let mut a = Child::start("a", a).await;
    let rows = Declare::many((0..ROWS).map(|n| Declare::new("spin", n.to_string())));
    let control = Fleet::builder(db.url()).start().await.unwrap();
    control.send(rows).await.unwrap();
    control.shutdown().await.unwrap();
    until_held_by(&sql, "a").await;
    until_session(&sql, has_grace.into()).await;
    a.until_it_polls_again().await;
    (a, Child::start("b", b).await, sql)
}

async fn until_session(sql: &Client, number: i64) {
    let has = format!("SELECT session >= {number} FROM pgfleet.lease WHERE name = 'a'");
    eventually_eq("a's session", async || value::<bool>(sql, &has).await, true).await;
}

async fn until_held_by(sql: &Client, name: &str) {
    let held = format!("SELECT count(*) FROM pgfleet.instance WHERE replica = '{name}'");
    eventually_eq(&held, async || value::<i64>(sql, &held).await, ROWS as i64).await;
}

/// Waits until `b` holds every row, and returns the history's reason for the end of `a`'s claims.
async fn reason_for_takeover(sql: &Client) -> Option<String> {
    until_held_by(sql, "b").await;
    let reason =
        "SELECT DISTINCT reason FROM pgfleet.history WHERE replica = 'a' AND event = 'expired'";
    value(sql, reason).await
}

#[tokio::test]
async fn a_killed_replicas_rows_move_after_its_own_grace_and_the_history_says_why() {
    let db = TestDb::new().await;
    let hasty = Replica { grace: Some(Duration::from_millis(100)), ..Replica::new(db.url()) };
    let (a, mut b, sql) = holder_and_peer(&db, Replica::new(db.url()), hasty).await;
    let shown = "SELECT crash_grace::text FROM pgfleet.replica WHERE name = 'a'";
    assert_eq!(value::<String>(&sql, shown).await, "00:00:00.5");

    let killed = SystemTime::now();
    a.process.signal(Signal::KILL).unwrap();
    assert_eq!(reason_for_takeover(&sql).await.as_deref(), Some("session closed"));
    let ended = "SELECT min(at) FROM pgfleet.history WHERE event = 'expired'";
    assert!(value::<SystemTime>(&sql, ended).await >= killed + GRACE);
    b.until_it_polls_again().await;
}

#[tokio::test]
async fn a_holder_whose_connections_are_reset_keeps_its_rows_and_its_workers() {
    let (db, grace) = (TestDb::new().await, Duration::from_secs(3));
    let proxy = Proxy::start(db.port());
    let a = Replica { grace: Some(grace), ..Replica::new(&db.url_via(proxy.port())) };
    let (mut a, _b, sql) = holder_and_peer(&db, a, Replica::new(db.url())).await;
    proxy.all().cut_open();
    sleep(grace + AFTERMATH).await;
    until_session(&sql, 2).await;
    a.assert_undisturbed(&sql).await;
}

/// Its next renewal is minutes away, and no reconcile gets through, so it must notice by itself.
#[tokio::test]
async fn a_holder_that_cannot_reconnect_stops_its_passes_before_any_peers_begin() {
    let db = TestDb::new().await;
    let proxy = Proxy::start(db.port());
    let a = Replica { grace: Some(GRACE * 2), ..Replica::new(&db.url_via(proxy.port())) };
    let (mut a, mut b, sql) = holder_and_peer(&db, a, Replica::new(db.url())).await;
    proxy.all().refuse();
    assert_eq!(reason_for_takeover(&sql).await.as_deref(), Some("session closed"));
    b.until_it_polls_again().await;

    proxy.heal();
    let rejoined = "SELECT count(*) FROM pgfleet.replica WHERE name = 'a' AND state = 'active'";
    eventually_eq("a to rejoin", async || value::<i64>(&sql, rejoined).await, 1).await;
    let ended = "SELECT min(at) FROM pgfleet.history WHERE event = 'expired'";
    let ended: SystemTime = value(&sql, ended).await;
    assert!(*a.polls().await.last().unwrap() < ended && ended < b.polls().await[0]);
}

/// Waits until `b` has a new session and has had time to judge `a`'s, and then lets `a` come back.
async fn the_holder_comes_back_last(db: &TestDb, a: &mut Child, own_proxy: &Proxy) {
    let sql = db.client().await;
    let back = "SELECT session > 1 AND EXISTS (
                    SELECT FROM pg_stat_activity WHERE datname = current_database() AND query LIKE '%_listing(%'
                                                   AND application_name = 'pgfleet reconcile')
                FROM pgfleet.lease WHERE name = 'b'";
    eventually_eq("b to be back", async || value::<bool>(&sql, back).await, true).await;
    sleep(AFTERMATH).await;
    own_proxy.heal();
    until_session(&sql, 2).await;
    a.assert_undisturbed(&sql).await;
}

#[tokio::test]
async fn a_restart_of_the_server_ends_no_lease() {
    let mut db = TestDb::private().await;
    let own = Proxy::start(db.port());
    let (a, b) = (Replica::new(&db.url_via(own.port())), Replica::new(db.url()));
    let (mut a, _b, _) = holder_and_peer(&db, a, b).await;
    let restart = move || {
        db.server_mut().crash().unwrap();
        own.all().refuse();
        db.server_mut().restart().unwrap();
        (db, own)
    };
    let (db, own) = tokio::task::spawn_blocking(restart).await.unwrap();
    the_holder_comes_back_last(&db, &mut a, &own).await;
}

#[tokio::test]
async fn a_restart_of_a_proxy_that_all_share_ends_no_lease() {
    let db = TestDb::new().await;
    let shared = Proxy::start(db.port());
    let own = Proxy::start(shared.port());
    let [a, b] = [&own, &shared].map(|proxy| Replica::new(&db.url_via(proxy.port())));
    let (mut a, _b, _) = holder_and_peer(&db, a, b).await;
    shared.all().refuse();
    own.all().refuse();
    shared.heal();
    the_holder_comes_back_last(&db, &mut a, &own).await;
}

#[tokio::test]
async fn the_ttl_decides_for_a_holder_that_is_stopped_or_silent() {
    let case = async |is_stopped: bool| {
        let db = TestDb::new().await;
        let proxy = Proxy::start(db.port());
        let a = Replica { ttl: TTL, ..Replica::new(&db.url_via(proxy.port())) };
        let (a, _b, sql) = holder_and_peer(&db, a, Replica::new(db.url())).await;
        match is_stopped {
            true => a.process.signal(Signal::STOP).unwrap(),
            false => proxy.all().silence(),
        }
        assert_eq!(reason_for_takeover(&sql).await, None);
    };
    tokio::join!(case(true), case(false));
}

#[tokio::test]
async fn the_ttl_decides_if_the_holder_or_the_witness_has_no_grace_or_is_behind_a_pooler() {
    let case = async |holder_differs: bool, is_pooled: bool| {
        let db = TestDb::new().await;
        let usual = Replica { ttl: TTL, ..Replica::new(db.url()) };
        let bouncer = if is_pooled { Some(PgBouncer::start(db.url()).await) } else { None };
        let other = match &bouncer {
            Some(bouncer) => Replica { url: bouncer.url().into(), ..usual.clone() },
            None => Replica { grace: None, ..usual.clone() },
        };
        let (a, b) = if holder_differs { (other, usual) } else { (usual, other) };
        let (a, _b, sql) = holder_and_peer(&db, a, b).await;
        let watched = "SELECT crash_grace IS NOT NULL FROM pgfleet.replica WHERE name = 'a'";
        assert_eq!(value::<bool>(&sql, watched).await, !holder_differs);
        a.process.signal(Signal::KILL).unwrap();
        assert_eq!(reason_for_takeover(&sql).await, None);
    };
    tokio::join!(case(true, true), case(true, false), case(false, true), case(false, false));
}
