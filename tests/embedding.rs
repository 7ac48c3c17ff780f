//! The library inside each kind of app. This is a binary of its own, with one test, because it
//! counts the threads of its process.

use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use pgfleet::testing::TempPostgres;
use pgfleet::{Declare, Error, Fleet, Health, Tick};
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
        assert_ne!(thread.as_deref(), Some("pgfleet"), "a pass ran on the library's thread");
        fleets.push((fleet, ticks));
    }
    assert!(own_threads().is_none_or(|threads| threads >= 2));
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
        let left = (client.query(others, &[]).await.unwrap().len(), own_threads().unwrap_or(0));
        if left == (0, 0) {
            return;
        }
        assert!(began.elapsed() < DEADLINE, "connections and threads left: {left:?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Known only on Linux.
fn own_threads() -> Option<usize> {
    let names = std::fs::read_dir("/proc/self/task").ok()?.flatten();
    let names = names.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    Some(names.filter(|name| name.trim() == "pgfleet").count())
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

#[test]
fn it_runs_under_every_runtime_and_leaves_nothing_behind() {
    let server = TempPostgres::start().unwrap();
    under_many_threads(server.url());
    under_one_thread(server.url());
    under_actix_web(server.url());
    on_a_given_runtime(server.url());
}
