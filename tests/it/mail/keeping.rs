//! What is kept and for how long: set-aside mail, a removed row's mail, and mail in a backup.

use pgfleet::{Ask, Remove, Resume, Suspend};
use tracing::Level;

use super::*;
use crate::support::backup::Dump;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, until};
use crate::support::logs::Logs;
use crate::support::wait::eventually_eq;

#[tokio::test]
async fn refused_mail_is_set_aside_and_can_be_sent_again_or_dropped() {
    let logs = Logs::capture();
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    a.fleet.send(Tell::new("job", "x", "hunter2")).await.unwrap();
    tell(&a.fleet, 1).await;
    tell(&a.fleet, 2).await;
    within("mail", tick.receive::<String>())
        .await
        .unwrap()
        .refuse("hunter2 is no number")
        .await
        .unwrap();
    let refused = next(&tick).await;
    refused.refuse("not\0now").await.unwrap();
    let waiting = next(&tick).await;
    assert_eq!(listed(&sql).await, r#"set_aside "hunter2", set_aside 1, waiting 2"#);
    let reasons = "SELECT ARRAY(SELECT reason FROM pgfleet.mail WHERE set_aside_at >= sent_at AND age > '0' ORDER BY id)";
    let reasons: Vec<String> = value(&sql, reasons).await;
    assert!(reasons[0].contains("no number") && reasons[1] == r"not\u{0}now", "{reasons:?}");
    let warnings = logs.at_least(Level::WARN);
    assert_eq!(warnings.len(), 2, "{warnings:#?}");
    let debug = format!(
        "{:?} {:?}",
        Tell::new("job", "x", "hunter2"),
        Ask::<()>::new("job", "x", "hunter2")
    );
    assert!(!format!("{warnings:?} {debug}").contains("hunter2"));

    let call = async |call: String| value::<i64>(&sql, &format!("SELECT pgfleet.{call}")).await;
    assert_eq!(call(format!("resend_mail('job', 'x', {})", waiting.id())).await, 0);
    assert_eq!(call(format!("resend_mail('job', 'x', {})", refused.id())).await, 1);
    assert_eq!(next(&tick).await.id(), refused.id());
    assert_eq!(call("drop_mail('job', 'x')".into()).await, 1);
    assert_eq!(call(format!("drop_mail('job', 'x', {})", waiting.id())).await, 1);
    assert_eq!(waiting.done().await, Err(pgfleet::Error::AlreadyAnswered));
    assert_eq!(listed(&sql).await, "waiting 1");
}

#[tokio::test]
async fn dropping_mail_on_which_every_pass_fails_lets_the_rest_through() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let builder = replica(db.url(), "a", LONG).worker_fn("job", async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<i64>().await? {
            if *mail.body() == 1 {
                return Err("poison".into());
            }
            mail.done().await?;
        }
        Ok(())
    });
    let fleet = builder.start().await.unwrap();
    let both = "INSERT INTO pgfleet.worker (kind, key, poll_rate) VALUES ('job', 'x', '1 hour');
                SELECT pgfleet.tell('job', 'x', to_jsonb(n)) FROM generate_series(1, 2) n";
    sql.batch_execute(both).await.unwrap();
    until(&sql, "SELECT failures > 0 FROM pgfleet.worker_state").await;
    sql.batch_execute("SELECT pgfleet.drop_mail('job', 'x', min(id)) FROM pgfleet.mail")
        .await
        .unwrap();
    eventually_eq("the mailbox", async || listed(&sql).await, "").await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_removed_rows_mail_is_never_delivered_and_is_swept_even_if_it_commits_late() {
    let db = TestDb::new().await;
    let (sql, late) = (db.client().await, db.client().await);
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    let stored = async || value::<i64>(&sql, "SELECT count(*) FROM pgfleet.stored_mail").await;
    for removal in [
        "DELETE FROM pgfleet.worker",
        "TRUNCATE pgfleet.worker",
        "UPDATE pgfleet.worker SET key = 'renamed'",
        // Even a row that comes back with its own id is a new one.
        "CREATE TEMP TABLE copy AS TABLE pgfleet.worker; DELETE FROM pgfleet.worker; INSERT INTO pgfleet.worker TABLE copy",
    ] {
        fleet.send(Remove::kind("job")).await.unwrap();
        fleet.send(Declare::new("job", "x")).await.unwrap();
        tell(&fleet, 1).await;
        sql.batch_execute(removal).await.unwrap();
        fleet.send(Declare::new("job", "x")).await.unwrap();
        assert_eq!((&*listed(&sql).await, stored().await), ("", 1), "{removal}");
        tidy(&sql).await;
        assert_eq!(stored().await, 0, "{removal}");
    }

    late.batch_execute("BEGIN; SELECT pgfleet.tell('job', 'x', '2')").await.unwrap();
    within("a removal that waits for no sender", fleet.send(Remove::kind("job"))).await.unwrap();
    tidy(&sql).await;
    late.batch_execute("COMMIT").await.unwrap();
    assert_eq!(stored().await, 1);
    for _ in 0..3 {
        tidy(&sql).await;
    }
    assert_eq!(stored().await, 0);
}

#[tokio::test]
async fn mail_waits_through_a_suspension_and_a_dump() {
    let (db, copy) = (TestDb::new().await, TestDb::new().await);
    let fleet = doubling(replica(db.url(), "a", LONG)).await;
    fleet.send(Suspend::new("job", "x")).await.unwrap();
    fleet.shutdown().await.unwrap();
    db.client().await.batch_execute("SELECT pgfleet.tell('job', 'x', '-1')").await.unwrap();
    Dump::of(&db, &[]).await.restore(&copy, &[]).await;

    let sql = copy.client().await;
    let fleet = doubling(replica(copy.url(), "b", LONG)).await;
    tell(&fleet, -2).await;
    assert_eq!(listed(&sql).await, "waiting -1, waiting -2");
    fleet.send(Resume::new("job", "x")).await.unwrap();
    eventually_eq("the mail", async || listed(&sql).await, "set_aside -1, set_aside -2").await;
}
