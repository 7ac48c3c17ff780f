//! Firings that fail, and holders that die.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::*;
use crate::processes::process::{self, Process, Signal, say};
use crate::support::proxy::Loss;
use crate::support::wait::within;

async fn first_firing(sql: &Client) -> SystemTime {
    fires(sql, 1).await;
    value(sql, "SELECT due FROM fired ORDER BY n LIMIT 1").await
}

#[tokio::test]
async fn a_failed_firing_is_retried_for_the_same_time_while_later_ones_fall_due() {
    let (db, sql) = database().await;
    let tried = Arc::new(Mutex::new(Vec::new()));
    let log = tried.clone();
    let failing = schedule::worker(move |firing| {
        log.lock().unwrap().push(firing.system_time());
        async move { record(&firing).await.and(Err("the printer is on fire".into())) }
    });
    let a = replica(db.url(), "a", LONG).worker(eager("job"), failing).start().await.unwrap();
    a.send(row("x", EVERY_SECOND, Missed::Latest)).await.unwrap();
    fails_with(&sql, "x", "the printer is on fire").await;
    let due = tried.lock().unwrap()[0];
    let overtaken = async || due.elapsed().is_ok_and(|age| age > Duration::from_millis(1200));
    eventually_eq("a later firing to be due", overtaken, true).await;
    ticks_pass(&a, 1).await;
    a.shutdown().await.unwrap();
    assert!(tried.lock().unwrap().iter().all(|&time| time == due));
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM fired").await, 0);

    let b = start(replica(db.url(), "b", LONG)).await;
    assert_eq!(first_firing(&sql).await, due);
    b.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_firing_whose_commit_is_not_answered_does_not_run_again() {
    let (db, sql) = database().await;
    let proxy = Arc::new(Proxy::start(db.port()));
    let (url, armed) = (db.url_via(proxy.port()), AtomicBool::new(false));
    let trap = Arc::new(Mutex::new(None));
    let (faults, set) = (proxy.clone(), trap.clone());
    let worker = schedule::worker(move |firing| {
        if !armed.swap(true, Ordering::SeqCst) {
            *set.lock().unwrap() = Some(faults.lose_reply("_commit(", Loss::Cut));
        }
        async move { record(&firing).await }
    });
    let fleet = replica(&url, "a", LONG).worker(eager("job"), worker).start().await.unwrap();
    fleet.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    fires(&sql, 2).await;
    fleet.shutdown().await.unwrap();
    assert!(trap.lock().unwrap().as_ref().unwrap().sprung());
    assert_each_second_once(&sql).await;
}

#[tokio::test]
async fn a_handler_that_never_opens_the_transaction_holds_none() {
    let (db, sql) = database().await;
    let (began, mut running) = tokio::sync::mpsc::unbounded_channel();
    let worker = schedule::worker(move |firing| {
        let (finish, finished) = tokio::sync::oneshot::channel::<()>();
        let _ = began.send((firing.system_time(), finish));
        async move { Ok(finished.await?) }
    });
    let fleet = replica(db.url(), "a", LONG).worker(eager("job"), worker).start().await.unwrap();
    fleet.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
    let (first, finish) = within("a firing", running.recv()).await.unwrap();
    let pool = fleet.pool().status();
    assert_eq!(pool.available, pool.size);
    finish.send(()).unwrap();
    let (second, finish) = within("the next firing", running.recv()).await.unwrap();
    assert_eq!(second, first + Duration::from_secs(1));
    let pending = "SELECT (value ->> 'pending')::timestamptz FROM pgfleet.checkpoint";
    assert_eq!(value::<SystemTime>(&sql, pending).await, second);
    drop((running, finish));
    fleet.shutdown().await.unwrap();
}

/// A child that says when it has written a firing of the row `during`, and then hangs in it.
async fn hang_in_a_firing(url: String) -> ! {
    let worker = schedule::worker(|firing| async move {
        record(&firing).await?;
        if firing.key() == "during" {
            say(&firing.system_time());
        }
        std::future::pending().await
    });
    let builder = replica(&url, "doomed", Duration::from_secs(3)).worker(eager("job"), worker);
    builder.start().await.unwrap().stopped().await.unwrap();
    std::process::exit(1)
}

#[tokio::test]
async fn a_firing_commits_once_when_its_holder_is_killed_during_it_or_just_before() {
    if let Some(url) = process::role().unwrap() {
        hang_in_a_firing(url).await;
    }
    let (db, sql) = database().await;
    let mut command = process::again(&db.url()).unwrap();
    let entry = "schedules::faults::a_firing_commits_once_when_its_holder_is_killed_during_it_or_just_before";
    command.args(["--exact", entry, "--nocapture"]);
    declare_earlier(&db, "0", [row("during", EVERY_SECOND, Missed::Latest)]).await;
    let mut doomed = Process::<SystemTime>::spawn(command).unwrap();
    let interrupted = within("the child's firing", doomed.hear()).await.unwrap();

    let control = Fleet::builder(db.url()).start().await.unwrap();
    let soon =
        "SELECT to_char(now() AT TIME ZONE 'UTC' + interval '3 s', 'FMSS FMMI') || ' * * * *'";
    let soon = value::<String>(&sql, soon).await;
    control.send(row("before", &soon, Missed::Skip)).await.unwrap();
    let held = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.instance").await;
    eventually_eq("the child's claims", held, 2).await;
    doomed.signal(Signal::KILL).unwrap();

    let heir = start(replica(db.url(), "heir", LONG)).await;
    eventually_eq("the firing just after the kill", async || hours_ago(&sql, "before").await, [0])
        .await;
    ticks_pass(&heir, 3).await;
    heir.shutdown().await.unwrap();
    control.shutdown().await.unwrap();
    let times = "SELECT count(*) FROM fired WHERE key = 'during' AND due = $1";
    assert_eq!(sql.query_one(times, &[&interrupted]).await.unwrap().get::<_, i64>(0), 1);
    assert_eq!(hours_ago(&sql, "before").await, [0]);
}

#[tokio::test]
async fn firings_that_are_due_together_queue_at_the_pool_for_as_long_as_it_moves() {
    // The last one waits for longer than the 30 s after which a pool counts as stalled.
    const ROWS: i64 = 30;
    let (db, sql) = database().await;
    let rows = (0..ROWS).map(|n| Declare::new("job", n.to_string()));
    let schedule = Schedule::new(&hourly(&sql).await).unwrap();
    declare_earlier(&db, "1 hour", rows.map(|row| row.config(&schedule))).await;
    let worker = schedule::worker(|firing: Firing| async move {
        record(&firing).await?;
        tokio::time::sleep(Duration::from_millis(1200)).await;
        Ok(())
    });
    let builder = replica(db.url(), "a", LONG).pool_size(1);
    let fleet = builder.worker(eager("job"), worker).start().await.unwrap();
    for fired in 1..=ROWS {
        fires(&sql, fired).await;
    }
    fleet.shutdown().await.unwrap();
    let errors = "SELECT ARRAY(SELECT error FROM pgfleet.run WHERE outcome = 'failed')";
    assert_eq!(value::<Vec<String>>(&sql, errors).await, [""; 0]);
}
