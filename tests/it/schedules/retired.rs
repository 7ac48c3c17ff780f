//! Schedules that are retired, and come back.

use pgfleet::{Error, Kind, Retire};

use super::*;

#[tokio::test]
async fn a_firing_that_retires_its_row_is_recorded_and_later_ones_are_owed_when_it_is_back() {
    let (db, sql) = database().await;
    let retiring = schedule::worker(|firing: Firing| async move {
        record(&firing).await?;
        firing.transaction().await?.send(Retire::new("job", "x")).await?;
        Ok(())
    });
    let fleet = replica(db.url(), "a", LONG).worker(eager("job"), retiring).start().await.unwrap();
    for _ in 0..3 {
        fleet.send(row("x", EVERY_SECOND, Missed::All)).await.unwrap();
        until(
            &sql,
            "EXISTS (SELECT FROM pgfleet.retired WHERE retired_at < now() - interval '1.2 s')",
        )
        .await;
    }
    let seconds = "SELECT array_agg(extract(epoch FROM due - (SELECT min(due) FROM fired))::integer ORDER BY n) FROM fired";
    assert_eq!(value::<Vec<i32>>(&sql, seconds).await, [0, 1, 2]);
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_kind_of_schedules_cannot_be_on_demand() {
    let worker = schedule::worker(|_| async { Ok(()) });
    let db = TestDb::new().await;
    let builder = Fleet::builder(db.url()).worker(Kind::new("job").on_demand(LONG), worker);
    let refusal = builder.start().await.map(drop);
    assert!(
        matches!(&refusal, Err(Error::Invalid(why)) if why.contains("on demand")),
        "{refusal:?}"
    );
}
