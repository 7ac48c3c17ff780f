//! What the timings are of, and which time they cover.

use std::time::Duration;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::inspect::{Top, TopQuery};
use pgfleet::{BoxError, Declare, schedule};
use serde_json::{Value, json};

use super::observer;
use crate::support::fleet::replica;
use crate::support::wait::eventually;

#[tokio::test]
async fn a_schedule_and_a_cursor_are_timed_by_their_work_and_not_by_their_idle_ticks() {
    const WORK: Duration = Duration::from_millis(300);
    async fn work() -> Result<(), BoxError> {
        tokio::time::sleep(WORK).await;
        Ok(())
    }
    let (db, fleet) = observer().await;
    let table = "CREATE TABLE event (id bigserial PRIMARY KEY, xid xid8 NOT NULL DEFAULT pg_current_xact_id());
                 CREATE INDEX ON event (xid); INSERT INTO event DEFAULT VALUES";
    db.client().await.batch_execute(table).await.unwrap();
    let rows = [
        Declare::new("relay", "x").config(Cursor::new("event")),
        Declare::new("report", "x").config(json!({ "cron": "*/2 * * * * *" })),
    ];
    fleet
        .send(Declare::many(rows.map(|row| row.poll_rate(Duration::from_millis(20)))))
        .await
        .unwrap();
    let holder = replica(db.url(), "a", Duration::from_secs(12))
        .worker("relay", cursor::worker(|_: Batch<Value>| work()))
        .worker("report", schedule::worker(|_| work()));
    let _holder = holder.start().await.unwrap();

    let have_idled = |top: &Top| {
        top.slowest.len() == 2 && top.slowest.iter().all(|row| row.passes > 3 * row.timed)
    };
    let top = eventually(
        "the summaries",
        async || fleet.inspect().top(&TopQuery::new()).await.unwrap(),
        have_idled,
    )
    .await;
    let means = top
        .slowest
        .iter()
        .map(|row| row.mean_duration)
        .chain(top.kinds.iter().map(|kind| kind.timings.mean_duration));
    assert!(means.into_iter().all(|mean| mean >= WORK), "{top:#?}");
}

#[tokio::test]
async fn a_rate_covers_the_time_up_to_now_once_the_replicas_have_stopped() {
    let (db, fleet) = observer().await;
    let sql = db.client().await;
    // Two replicas make ten passes a second each, and store their summaries five seconds apart.
    let summaries = "INSERT INTO pgfleet.kind_summary
                     SELECT now() - interval '5 s' * n, n % 2, 10000000, 1, 0, 100, 0, 100, 1, 0, 0, 0, 'sync', 'a', '{}', '{}', '{}', '{}', '{}'
                     FROM generate_series(0, 59) n";
    sql.batch_execute(summaries).await.unwrap();
    for (dead_for, expected) in [(0, 19.9..20.1), (30, 6.0..10.0), (31, 0.0..0.1)] {
        sql.batch_execute(&format!(
            "UPDATE pgfleet.kind_summary SET at = at - interval '{dead_for} s'"
        ))
        .await
        .unwrap();
        let top =
            fleet.inspect().top(&TopQuery::new().since(Duration::from_secs(60))).await.unwrap();
        let rate = top.kinds.first().map_or(0.0, |kind| kind.timings.passes_per_second);
        assert!(expected.contains(&rate), "{rate} after {dead_for} s more");
    }
}
