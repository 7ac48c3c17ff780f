//! The test support itself: a fault test proves nothing if its fault does not happen.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio_postgres::{Client, NoTls};
use tracing::Level;

use crate::support::db::{TestDb, connect};
use crate::support::logs::Logs;
use crate::support::pgbouncer::PgBouncer;
use crate::support::proxy::{Loss, Proxy};
use crate::support::wait::{eventually_eq, within};

const INSERT: &str = "INSERT INTO mark DEFAULT VALUES";

/// A database with an empty table, a direct connection to it, and a proxy.
struct Rig {
    direct: Client,
    proxy: Proxy,
    db: TestDb,
}

impl Rig {
    async fn new() -> Self {
        let db = TestDb::new().await;
        let direct = db.client().await;
        direct.batch_execute("CREATE TABLE mark ()").await.unwrap();
        Self { direct, proxy: Proxy::start(db.port()), db }
    }

    fn url(&self, name: &str) -> String {
        format!("{}?application_name={name}", self.db.url_via(self.proxy.port()))
    }

    async fn client(&self, name: &str) -> Client {
        connect(&self.url(name)).await
    }

    async fn marks(&self) -> u64 {
        self.direct.execute("TABLE mark", &[]).await.unwrap()
    }

    async fn backends(&self, name: &str) -> u64 {
        let query = "SELECT FROM pg_stat_activity \
                     WHERE datname = current_database() AND application_name = $1";
        self.direct.execute(query, &[&name]).await.unwrap()
    }

    async fn saw(&self, pattern: &str) {
        eventually_eq(pattern, async || self.proxy.requests(pattern), 1).await;
    }
}

async fn works(client: &Client) -> bool {
    within("a reply or an error", client.simple_query("SELECT 1")).await.is_ok()
}

#[tokio::test]
async fn a_cut_closes_only_the_open_connections_that_match() {
    let rig = Rig::new().await;
    let (listener, other) = (rig.client("a").await, rig.client("b").await);
    listener.batch_execute("LISTEN news").await.unwrap();
    assert_eq!(rig.proxy.all().open(), 2);

    rig.proxy.matching("LISTEN").cut_open();
    assert!(!works(&listener).await);
    assert!(works(&other).await);
    assert_eq!(rig.proxy.all().open(), 1);
    rig.client("a").await.batch_execute("LISTEN news").await.unwrap();
    assert_eq!(rig.proxy.requests("LISTEN"), 2);
}

#[tokio::test]
async fn a_silenced_connection_hides_requests_and_its_close_while_new_ones_work() {
    let rig = Rig::new().await;
    let (old, connection) = tokio_postgres::connect(&rig.url("old"), NoTls).await.unwrap();
    let connection = tokio::spawn(connection);
    rig.proxy.all().silence_open();

    let mut insert = Box::pin(old.batch_execute(INSERT));
    assert!(insert.as_mut().now_or_never().is_none());
    rig.saw(INSERT).await;
    assert!(works(&rig.client("new").await).await);
    assert!(insert.as_mut().now_or_never().is_none());

    connection.abort();
    eventually_eq("open connections", async || rig.proxy.all().open(), 0).await;
    assert_eq!(rig.backends("old").await, 1);
    rig.proxy.heal();
    eventually_eq("backends", async || rig.backends("old").await, 0).await;
    assert_eq!(rig.marks().await, 0);
}

#[tokio::test]
async fn a_refusal_lasts_until_healed_and_spares_other_clients() {
    let rig = Rig::new().await;
    let open = rig.client("victim").await;
    rig.proxy.matching("victim").refuse();
    assert!(!works(&open).await);
    assert!(tokio_postgres::connect(&rig.url("victim"), NoTls).await.is_err());
    assert!(works(&rig.client("other").await).await);
    rig.proxy.heal();
    assert!(works(&rig.client("victim").await).await);
}

#[tokio::test]
async fn a_lasting_silence_hangs_new_connections_until_healed() {
    let rig = Rig::new().await;
    rig.proxy.all().silence();
    let url = rig.url("late");
    let connecting =
        tokio::spawn(async move { tokio_postgres::connect(&url, NoTls).await.is_ok() });
    rig.saw("late").await;
    assert!(!connecting.is_finished());
    rig.proxy.heal();
    assert!(!within("the cut", connecting).await.unwrap());
    assert!(works(&rig.client("next").await).await);
}

#[tokio::test]
async fn a_stalled_request_arrives_after_healing() {
    let rig = Rig::new().await;
    let client = rig.client("a").await;
    rig.proxy.matching(INSERT).stall();
    let insert = tokio::spawn(async move { client.batch_execute(INSERT).await });
    rig.saw(INSERT).await;
    assert_eq!(rig.marks().await, 0);
    rig.proxy.heal();
    within("the insert", insert).await.unwrap().unwrap();
    assert_eq!(rig.marks().await, 1);
}

#[tokio::test]
async fn a_delay_holds_back_the_reply_and_not_the_request() {
    let rig = Rig::new().await;
    let client = rig.client("a").await;
    let delay = Duration::from_millis(200);
    rig.proxy.all().delay_replies(delay);
    let began = Instant::now();
    assert!(works(&client).await);
    assert!(began.elapsed() >= delay);

    rig.proxy.all().delay_replies(Duration::from_secs(3600));
    let insert = tokio::spawn(async move { client.batch_execute(INSERT).await });
    eventually_eq("marks", async || rig.marks().await, 1).await;
    assert!(!insert.is_finished());
    rig.proxy.heal();
    within("the reply", insert).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_request_whose_reply_is_lost_commits_and_the_next_is_spared() {
    for loss in [Loss::Cut, Loss::Silence] {
        let rig = Rig::new().await;
        let client = rig.client("a").await;
        let trap = rig.proxy.lose_reply(INSERT, loss);
        assert!(works(&client).await && !trap.sprung());

        // Both the request and the reply take many reads.
        let large = format!("{INSERT} RETURNING '{}'", "x".repeat(200_000));
        let insert = tokio::spawn(async move { client.batch_execute(&large).await });
        eventually_eq("the trap", async || trap.sprung(), true).await;
        assert_eq!(rig.marks().await, 1);
        rig.client("b").await.batch_execute(INSERT).await.unwrap();
        match loss {
            Loss::Cut => assert!(within("the cut", insert).await.unwrap().is_err()),
            Loss::Silence => assert!(!insert.is_finished()),
        }
    }
}

#[tokio::test]
async fn test_databases_are_apart_and_go_when_dropped() {
    let (rig, other) = (Rig::new().await, TestDb::new().await);
    let client = other.client().await;
    assert!(client.batch_execute(INSERT).await.is_err());

    let name = rig.db.name().to_owned();
    drop(rig);
    let query = "SELECT FROM pg_database WHERE datname = $1";
    eventually_eq("databases", async || client.execute(query, &[&name]).await.unwrap(), 0).await;
}

#[tokio::test]
async fn a_role_connects_with_an_awkward_password() {
    let db = TestDb::new().await;
    let role = format!("{}_role", db.name());
    let create = format!("CREATE ROLE {role} LOGIN PASSWORD 'p@ss/%: é'");
    db.client().await.batch_execute(&create).await.unwrap();
    let client = connect(&db.url_as(&role, "p@ss/%: é")).await;
    let row = client.query_one("SELECT current_user::text", &[]).await.unwrap();
    assert_eq!(row.get::<_, &str>(0), role);
}

#[tokio::test]
async fn pgbouncer_shares_a_server_connection_between_clients_and_stops_when_dropped() {
    let db = TestDb::new().await;
    let bouncer = PgBouncer::start(db.url()).await;
    let (first, second) = (connect(bouncer.url()).await, connect(bouncer.url()).await);
    first.batch_execute("CREATE TEMP TABLE leaked ()").await.unwrap();
    let leaked = async || second.batch_execute("TABLE leaked").await.is_ok();
    eventually_eq("the session's state to leak", leaked, true).await;

    drop(bouncer);
    assert!(!works(&first).await);
}

#[test]
fn logs_hold_this_threads_events_with_their_spans_fields() {
    let log = || tracing::warn!(attempt = 2, "it {}", "failed");
    let logs = Logs::capture();
    std::thread::spawn(log).join().unwrap();
    let span = tracing::info_span!("pass", key = "a", token = tracing::field::Empty);
    span.record("token", 7).in_scope(log);
    tracing::debug!("detail");

    assert_eq!(logs.events().len(), 2);
    assert_eq!(logs.containing("detail")[0].target, module_path!());
    let [event] = &logs.at_least(Level::INFO)[..] else {
        panic!("{:?}", logs.events());
    };
    assert_eq!((event.level, &*event.message), (Level::WARN, "it failed"));
    let fields = ["attempt", "key", "token"].map(|name| event.field(name));
    assert_eq!(fields, [Some("2"), Some("a"), Some("7")]);
}
