//! Control messages and plain SQL, from a process that does not hold the row.

use std::time::Duration;

use pgfleet::{
    Claimed, Declare, Drain, Error, Fleet, Reconcile, Remove, ReplicaState, Resume, SetPollRate,
    SetTarget, StopReason, Suspend, Target, Wake,
};
use serde_json::json;
use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, status, value};
use crate::support::recorder::{Call, Recorder};

const HOUR: Duration = Duration::from_secs(3600);

/// A replica that runs kind `k`, and a fleet with no kinds that steers it.
async fn pair() -> (TestDb, Client, Fleet, Recorder, Fleet) {
    let db = TestDb::new().await;
    let (builder, calls) = Recorder::register(replica(db.url(), "holder", LONG), "k");
    let holder = builder.start().await.unwrap();
    let remote = Fleet::builder(db.url()).start().await.unwrap();
    let sql = db.client().await;
    (db, sql, holder, calls, remote)
}

async fn table(sql: &Client) -> String {
    let line = "concat_ws(' ', key, nullif(scope, ''), poll_rate, coalesce(target::text, 'all'), \
                config, CASE WHEN suspended THEN 'suspended' END, suspended_reason)";
    let all = format!(
        "SELECT coalesce(string_agg({line}, '; ' ORDER BY key), '') FROM pgfleet.worker WHERE kind = 'k'"
    );
    value(sql, &all).await
}

#[tokio::test]
async fn every_message_reaches_the_holder() {
    let (_db, sql, holder, mut calls, remote) = pair().await;
    let row = || Declare::new("k", "x").poll_rate(HOUR);

    remote.send(row().config(json!({"v": 1}))).await.unwrap();
    calls.expect([Call::Build(json!({"v": 1})), Call::Tick]).await;
    remote.send(Wake::new("k", "x")).await.unwrap();
    calls.expect([Call::Tick]).await;
    remote.send(row().config(json!({"v": 2}))).await.unwrap();
    calls.expect([Call::Stop(StopReason::ConfigChanged), Call::Build(json!({"v": 2}))]).await;
    remote.send(Suspend::new("k", "x")).await.unwrap();
    calls.expect([Call::Stop(StopReason::Suspended)]).await;
    remote.send(Resume::new("k", "x")).await.unwrap();
    calls.expect([Call::Build(json!({"v": 2}))]).await;
    remote.send(SetTarget::new("k", "x", 0)).await.unwrap();
    calls.expect([Call::Stop(StopReason::Surplus)]).await;
    remote.send(SetTarget::new("k", "x", Target::NoLimit)).await.unwrap();
    calls.expect([Call::Build(json!({"v": 2})), Call::Tick]).await;
    remote.send(SetPollRate::new("k", "x", Duration::from_millis(10))).await.unwrap();
    calls.expect([Call::Tick, Call::Tick, Call::Tick]).await;
    remote.send(Remove::new("k", "x")).await.unwrap();
    calls.skip_to(Call::Stop(StopReason::Removed)).await;

    assert_eq!(status(&remote).await.state, ReplicaState::ControlOnly);
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.replica").await, 1);
    holder.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_change_made_in_sql_is_seen_by_the_next_reconcile() {
    let (_db, sql, holder, _calls, _) = pair().await;
    let listed_after = async |statement: &str| {
        sql.batch_execute(statement).await.unwrap();
        holder.send(Reconcile).await.unwrap();
        status(&holder).await.rows_listed
    };
    assert_eq!(
        listed_after(
            "INSERT INTO pgfleet.worker (kind, key) VALUES ('k', 'a'), ('k', 'b'), ('other', 'c')"
        )
        .await,
        2
    );
    holds(&holder, &["a", "b"]).await;
    assert_eq!(listed_after("UPDATE pgfleet.worker SET key = 'renamed' WHERE key = 'a'").await, 2);
    holds(&holder, &["b", "renamed"]).await;
    assert_eq!(listed_after("DELETE FROM pgfleet.worker WHERE key = 'b'").await, 1);
    holds(&holder, &["renamed"]).await;
    assert_eq!(listed_after("TRUNCATE pgfleet.worker RESTART IDENTITY").await, 0);
    holds(&holder, &[]).await;

    assert_eq!(status(&holder).await.state, ReplicaState::Active);
    assert_eq!(
        value::<String>(&sql, "SELECT kind FROM pgfleet.worker").await,
        pgfleet::MANAGER_KIND
    );
}

#[tokio::test]
async fn a_truncate_that_could_remove_rows_unseen_is_refused() {
    let (db, sql, holder, _calls, _) = pair().await;
    for (level, key) in [("REPEATABLE READ", "a"), ("SERIALIZABLE", "b")] {
        let app = db.client().await;
        app.batch_execute(&format!("BEGIN ISOLATION LEVEL {level}; SELECT 1")).await.unwrap();
        holder.send(Declare::new("k", key)).await.unwrap();
        let refusal = app.batch_execute("TRUNCATE pgfleet.worker").await.unwrap_err();
        assert!(refusal.as_db_error().unwrap().message().contains("use DELETE"), "{refusal:?}");
    }
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.worker_state").await, 2);
}

#[tokio::test]
async fn declare_sets_only_what_it_names_and_writes_nothing_if_nothing_differs() {
    let (_db, sql, _holder, _calls, remote) = pair().await;
    let send = async |message: Declare| remote.send(message).await.unwrap();
    let row = || Declare::new("k", "x");

    assert_eq!(send(row()).await, 1);
    assert_eq!(table(&sql).await, "x 00:00:01 1 {}");
    assert_eq!(
        send(row().scope("eu").poll_rate(HOUR * 36).target(Target::NoLimit).config([1])).await,
        1
    );
    remote.send(Suspend::new("k", "x").reason("unpaid")).await.unwrap();
    assert_eq!(send(row().config([2])).await, 1);
    assert_eq!(table(&sql).await, "x eu 1 day 12:00:00 all [2] suspended unpaid");

    let version = "SELECT xmin::text FROM pgfleet.worker WHERE kind = 'k'";
    let before: String = value(&sql, version).await;
    assert_eq!(send(row()).await, 0);
    assert_eq!(send(row().poll_rate(HOUR * 36).target(Target::NoLimit).config([2])).await, 0);
    assert_eq!(send(row().target(5).if_absent()).await, 0);
    assert_eq!(value::<String>(&sql, version).await, before);
}

#[tokio::test]
async fn exactly_these_keys_removes_the_others_of_that_kind_alone() {
    let (_db, sql, _holder, _calls, remote) = pair().await;
    let rows = |keys: &[&str]| keys.iter().map(|key| Declare::new("k", *key)).collect::<Vec<_>>();
    remote.send(Declare::new("other", "a")).await.unwrap();

    assert_eq!(remote.send(Declare::many(rows(&["a", "b"]))).await, Ok(2));
    assert_eq!(remote.send(Declare::exactly("k", rows(&["b", "c"]))).await, Ok(2));
    assert_eq!(table(&sql).await, "b 00:00:01 1 {}; c 00:00:01 1 {}");
    assert_eq!(remote.send(Declare::exactly("k", [])).await, Ok(2));
    assert_eq!(remote.send(Remove::kind("other")).await, Ok(1));
}

#[tokio::test]
async fn resuming_a_kind_by_reason_leaves_other_suspensions() {
    let (_db, sql, _holder, _calls, remote) = pair().await;
    remote.send(Declare::many(["a", "b"].map(|key| Declare::new("k", key)))).await.unwrap();
    remote.send(Suspend::new("k", "a").reason("revoked")).await.unwrap();

    assert_eq!(remote.send(Suspend::kind("k").reason("maintenance")).await, Ok(1));
    assert_eq!(remote.send(Resume::kind("k").reason("maintenance")).await, Ok(1));
    assert_eq!(table(&sql).await, "a 00:00:01 1 {} suspended revoked; b 00:00:01 1 {}");
}

#[tokio::test]
async fn an_unknown_row_is_an_error_that_names_it_unless_allowed_for() {
    let (_db, _sql, _holder, _calls, remote) = pair().await;
    let unknown = Err(Error::UnknownRow { kind: "k".into(), key: "x".into() });
    assert_eq!(remote.send(Remove::new("k", "x")).await, unknown);
    assert_eq!(remote.send(Suspend::new("k", "x")).await, unknown);
    assert_eq!(remote.send(Resume::new("k", "x")).await, unknown);
    assert_eq!(remote.send(SetPollRate::new("k", "x", HOUR)).await, unknown);
    assert_eq!(remote.send(SetTarget::new("k", "x", 2)).await, unknown);
    assert_eq!(remote.send(Wake::new("k", "x")).await, unknown);
    assert_eq!(remote.send(Remove::new("k", "x").if_exists()).await, Ok(0));
    assert_eq!(remote.send(Suspend::kind("k")).await, Ok(0));
}

#[tokio::test]
async fn a_message_in_the_apps_transaction_shares_its_fate() {
    let (_db, mut sql, holder, _calls, remote) = pair().await;
    let tx = sql.transaction().await.unwrap();
    remote.send_in(&tx, Declare::new("k", "rolled back")).await.unwrap();
    tx.rollback().await.unwrap();

    let tx = sql.transaction().await.unwrap();
    assert!(remote.send_in(&tx, Declare::new("", "refused")).await.is_err());
    remote.send_in(&tx, Declare::new("k", "committed")).await.unwrap();
    holder.send(Reconcile).await.unwrap();
    assert_eq!(status(&holder).await.rows_listed, 0);
    tx.commit().await.unwrap();
    holds(&holder, &["committed"]).await;
}

#[tokio::test]
async fn a_drained_replica_claims_no_more_and_still_answers() {
    let (db, _sql, holder, mut calls, _) = pair().await;
    holder.send(Declare::new("k", "x")).await.unwrap();
    calls.skip_to(Call::Tick).await;
    holder.send(Drain).await.unwrap();
    calls.skip_to(Call::Stop(StopReason::Drain)).await;

    holder.send(Declare::new("k", "y")).await.unwrap();
    let heir = Recorder::register(replica(db.url(), "heir", LONG), "k").0.start().await.unwrap();
    holds(&heir, &["x", "y"]).await;
    let drained = status(&holder).await;
    assert_eq!((drained.state, drained.claims_won), (ReplicaState::Draining, 1));
}

#[tokio::test]
async fn users_text_stays_text() {
    let db = TestDb::new().await;
    let (kind, key) = ("k'; DROP TABLE worker; --", "\"$$ \\ %s {é}\n'");
    let (seen, mut rows) = tokio::sync::mpsc::unbounded_channel();
    let fleet = (replica(db.url(), "o'name", LONG).schema("we\"ird $$ 'schema'").scope("a%/_b"))
        .worker(kind, move |row: Claimed<String>| {
            seen.send((row.kind, row.key, row.config)).unwrap();
            async { Ok(Recorder::unobserved()) }
        })
        .start()
        .await
        .unwrap();
    fleet.send(Declare::new(kind, key).config(key)).await.unwrap();
    let row = crate::support::wait::within("the worker", rows.recv()).await.unwrap();
    assert_eq!(row, (kind.into(), key.into(), key.into()));
}
