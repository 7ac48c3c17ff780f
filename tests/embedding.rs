//! The library inside each kind of app. This is a binary of its own, with one test, because it
//! counts the threads of its process and sets the global subscriber.

use std::sync::Mutex;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use pgfleet::testing::TempPostgres;
use pgfleet::{Declare, Error, Fleet, Health, ManagerConfig, Tick};
use tokio_postgres::NoTls;

const DEADLINE: Duration = Duration::from_secs(60);

/// Runs two fleets side by side, each until a pass has committed, and shuts them down.
async fn use_and_stop(url: &str) {
    let mut fleets = Vec::new();
    for schema in ["one", "two"] {
        let (ticked, mut ticks) = tokio::sync::mpsc::unbounded_channel();
        let pass = move |tick: Tick| {
            let ticked = ticked.clone();
            async move {
                tick.transaction().await?.commit().await?;
                Ok(ticked.send(std::thread::current().name().map(str::to_owned))?)
            }
        };
        let fleet = Fleet::builder(url).schema(schema).worker_fn("k", pass).start().await.unwrap();
        fleet.send(Declare::new("k", "x").poll_rate(Duration::from_millis(10))).await.unwrap();
        let thread = tokio::time::timeout(DEADLINE, ticks.recv()).await.unwrap().unwrap();
        assert!(!thread.is_some_and(|name| name.starts_with("pgfleet")), "a pass ran on ours");
        fleets.push((fleet, ticks));
    }
    assert!(threads_named("pgfleet").is_none_or(|threads| threads >= 2));
    for (fleet, _) in &fleets {
        fleet.shutdown().await.unwrap();
    }
    nothing_is_left(url).await;
}

async fn nothing_is_left(url: &str) {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    let others =
        "SELECT application_name FROM pg_stat_activity WHERE application_name LIKE 'pgfleet%'";
    let began = Instant::now();
    loop {
        let connections = client.query(others, &[]).await.unwrap().len();
        let left = (connections, threads_named("pgfleet").unwrap_or(0));
        if left == (0, 0) {
            return;
        }
        assert!(began.elapsed() < DEADLINE, "connections and threads left: {left:?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// How many threads have a name that begins so. Known only on Linux.
fn threads_named(prefix: &str) -> Option<usize> {
    let names = std::fs::read_dir("/proc/self/task").ok()?.flatten();
    let names = names.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    Some(names.filter(|name| name.starts_with(prefix)).count())
}

#[tokio::main]
async fn under_many_threads(url: &str) {
    use_and_stop(url).await;
}

#[tokio::main(flavor = "current_thread")]
async fn under_one_thread(url: &str) {
    use_and_stop(url).await;
}

#[actix_web::main]
async fn under_actix_web(url: &str) {
    use_and_stop(url).await;
}

/// Passes run on the runtime given to the builder, and the fleet dies with it.
#[tokio::main(flavor = "current_thread")]
async fn on_a_given_runtime(url: &str) {
    let given = tokio::runtime::Builder::new_multi_thread()
        .thread_name("given")
        .enable_all()
        .build()
        .unwrap();
    let (ticked, ticks) = channel();
    let pass = move |_| {
        let _ = ticked.send(std::thread::current().name().map(str::to_owned));
        async { Ok(()) }
    };
    let fleet = Fleet::builder(url)
        .runtime(given.handle().clone())
        .worker_fn("k", pass)
        .start()
        .await
        .unwrap();
    fleet.send(Declare::new("k", "x")).await.unwrap();
    assert_eq!(ticks.recv_timeout(DEADLINE).unwrap().as_deref(), Some("given"));

    given.shutdown_background();
    let outcome = tokio::time::timeout(DEADLINE, fleet.stopped()).await.unwrap();
    assert!(matches!(&outcome, Err(Error::Died(why)) if why.contains("runtime")), "{outcome:?}");
    assert_eq!(fleet.health(), Health::Dead);
    nothing_is_left(url).await;
}

#[tokio::main(flavor = "current_thread")]
async fn with_no_kinds(url: &str) {
    let fleet = Fleet::builder(url).start().await.unwrap();
    assert_eq!(threads_named("pgfleet-lease").unwrap_or(0), 0);
    fleet.shutdown().await.unwrap();
}

/// Every line of every level waits for a lock, also those that the driver writes through `log`.
#[tokio::main(flavor = "current_thread")]
async fn under_a_log_that_blocks(url: &str) {
    const TTL: Duration = Duration::from_secs(4);
    static LOG: Mutex<()> = Mutex::new(());

    // Once any subscriber has been set, tracing stops passing its events on to `log`.
    assert!(!tracing::dispatcher::has_been_set(), "the library set a subscriber of its own");
    let config = ManagerConfig::default().instance_ttl(TTL).reconcile_interval(TTL / 20);
    let builder = Fleet::builder(url).schema("blocked").config(config);
    let fleet = builder.worker_fn("k", |_| async { Ok(()) }).start().await.unwrap();
    let writer = || {
        drop(LOG.lock());
        std::io::sink()
    };
    tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(writer).init();

    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    let cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE application_name = 'pgfleet lease'";
    assert_eq!(client.execute(cut, &[]).await.unwrap(), 1);
    {
        let _blocked = LOG.lock();
        std::thread::sleep(TTL * 5 / 4);
    }
    let kept = "SELECT count(*) = 1 AND bool_and(expires_at > now()) FROM blocked.replica";
    assert!(client.query_one(kept, &[]).await.unwrap().get::<_, bool>(0), "the lease was lost");
    fleet.shutdown().await.unwrap();
    nothing_is_left(url).await;
}

#[test]
fn it_runs_under_every_runtime_and_leaves_nothing_behind() {
    let server = TempPostgres::start().unwrap();
    under_many_threads(server.url());
    under_one_thread(server.url());
    under_actix_web(server.url());
    on_a_given_runtime(server.url());
    with_no_kinds(server.url());
    under_a_log_that_blocks(server.url());
}
