//! When mail is delivered, and in what order.

use pgfleet::testing::TestInstance;
use pgfleet::{Ask, StopReason};

use super::*;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, quick, replica};
use crate::support::holder::Holder;
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually, eventually_eq};

#[tokio::test]
async fn mail_comes_in_the_order_sent_once_it_commits_and_a_late_commit_is_not_skipped() {
    let db = TestDb::new().await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let (mut late, mut rolled_back) = (db.client().await, db.client().await);
    let (late, rolled_back) =
        (late.transaction().await.unwrap(), rolled_back.transaction().await.unwrap());
    for body in 100..150 {
        a.fleet.send_in(&late, Tell::new("job", "x", body)).await.unwrap();
    }
    a.fleet.send_in(&rolled_back, Tell::new("job", "x", -1)).await.unwrap();
    for body in 0..3 {
        within("a sender that waits for no other", tell(&a.fleet, body)).await;
    }
    let expect = async |bodies: std::ops::Range<i64>| {
        for body in bodies {
            let mail = next(&tick).await;
            assert_eq!(*mail.body(), body);
            mail.done().await.unwrap();
        }
    };
    expect(0..3).await;
    rolled_back.rollback().await.unwrap();
    late.commit().await.unwrap();
    expect(100..150).await;
    assert_eq!(listed(&db.client().await).await, "");
}

#[tokio::test]
async fn a_transaction_that_commits_between_other_mails_news_and_its_read_keeps_its_order() {
    let db = TestDb::new().await;
    let (sql, late) = (db.client().await, db.client().await);
    let never_polls = quick(LONG).reconcile_interval(HOUR);
    let mut a = Holder::start(replica(db.url(), "a", LONG).config(never_polls).listen(false)).await;
    let tick = a.run("x").await;
    late.batch_execute("BEGIN").await.unwrap();
    for (sender, body) in [(&late, 1), (&late, 2), (&sql, 3), (&late, 4), (&sql, 5)] {
        sender.batch_execute(&format!("SELECT pgfleet.tell('job', 'x', '{body}')")).await.unwrap();
    }
    a.fleet.send(pgfleet::Reconcile).await.unwrap();
    late.batch_execute("COMMIT").await.unwrap();
    for body in 1..=5 {
        assert_eq!(*next(&tick).await.body(), body);
    }
}

#[tokio::test]
async fn the_order_holds_when_the_clock_goes_back_or_the_counter_wraps() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::new("job", "x")).await.unwrap();
    let steps = "
        SELECT pgfleet.tell('job', 'x', '1');
        CREATE OR REPLACE FUNCTION pgfleet._clock_micros() RETURNS bigint LANGUAGE sql RETURN 1000000000000000;
        SELECT setval('pgfleet.mail_id', 1048574);
        SELECT pgfleet.tell('job', 'x', to_jsonb(n)) FROM generate_series(2, 4) n";
    sql.batch_execute(steps).await.unwrap();
    assert_eq!(listed(&sql).await, "waiting 1, waiting 2, waiting 3, waiting 4");
}

#[tokio::test]
async fn mail_brings_a_tick_by_notification_and_an_empty_mailbox_sends_no_statement() {
    let db = TestDb::new().await;
    let (sql, proxy) = (db.client().await, Proxy::start(db.port()));
    let never_polls = quick(LONG).reconcile_interval(HOUR);
    let fleet = doubling(replica(&db.url_via(proxy.port()), "a", LONG).config(never_polls)).await;
    let ticks = async || holds(&fleet, &["x"]).await.instances[0].ticks;
    eventually_eq("the first tick", ticks, 1).await;
    let id: i64 = value(&sql, "SELECT pgfleet.tell('job', 'x', '1')").await;
    assert!(id > 0);
    eventually_eq("the mailbox", async || listed(&sql).await, "").await;
    assert_eq!(ticks().await, 2);

    fleet.send(pgfleet::SetPollRate::new("job", "x", Duration::from_millis(5))).await.unwrap();
    eventually("many ticks", ticks, |&ticks| ticks > 20).await;
    assert_eq!(proxy.requests("_read_mail($1"), 1);
}

#[tokio::test]
async fn mail_and_wakes_make_no_other_replica_look() {
    let db = TestDb::new().await;
    let never_polls =
        |name| replica(db.url(), name, LONG).config(quick(LONG).reconcile_interval(HOUR));
    let holder = doubling(never_polls("a")).await;
    holds(&holder, &["x"]).await;
    let bystander = never_polls("b").worker_fn("job", double).start().await.unwrap();
    let (sql, caller) = (db.client().await, Fleet::builder(db.url()).start().await.unwrap());
    let looks = async || crate::support::fleet::status(&bystander).await.reconciles;
    let before = looks().await;
    for body in 0..30 {
        sql.batch_execute("SELECT pgfleet.wake('job', 'x'), pgfleet.tell('job', 'x', '1')")
            .await
            .unwrap();
        assert_eq!(caller.ask(Ask::new("job", "x", body)).await, Ok(2 * body));
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    // Its own arrival is news too, which it may not have read by then.
    assert!(looks().await <= before + 4);
}

#[tokio::test]
async fn a_batch_is_answered_in_one_transaction_and_each_asker_gets_its_own_reply() {
    let db = TestDb::new().await;
    let builder = Fleet::builder(db.url()).worker_fn("job", async |tick: Tick| {
        assert!(tick.try_receive_many::<i64>(0).await?.is_empty());
        let (mails, mut sum) = (tick.try_receive_many::<i64>(4).await?, 0);
        let tx = tick.transaction().await?;
        for mail in &mails {
            sum += mail.body();
            mail.reply_in(&tx, sum).await?;
        }
        Ok(tx.commit().await?)
    });
    let mut instance = TestInstance::claim(builder, Declare::new("job", "x")).await.unwrap();
    instance.tell(1).await.unwrap();
    let first = instance.ask::<i64>(2).await.unwrap();
    instance.tell(4).await.unwrap();
    let second = instance.ask::<i64>(8).await.unwrap();
    instance.tell(16).await.unwrap();
    instance.tick().await.unwrap();
    assert_eq!((first.await, second.await), (Ok(3), Ok(15)));
    assert_eq!(listed(&db.client().await).await, "waiting 16");
}

#[tokio::test]
async fn a_test_instance_delivers_mail_and_gives_the_reply() {
    let db = TestDb::new().await;
    let builder = Fleet::builder(db.url()).worker_fn("job", double);
    let mut instance = TestInstance::claim(builder, Declare::new("job", "x")).await.unwrap();
    instance.tell(-1).await.unwrap();
    let reply = instance.ask::<i64>(21).await.unwrap();
    instance.tick().await.unwrap();
    assert_eq!((reply.await, &*listed(&db.client().await).await), (Ok(42), "set_aside -1"));

    let builder = Fleet::builder(db.url()).worker_fn("socket", async |tick: Tick| {
        loop {
            let mail = tick.receive::<String>().await?;
            mail.reply(mail.body().len()).await?;
        }
    });
    let mut instance = TestInstance::claim(builder, Declare::new("socket", "x")).await.unwrap();
    let caller = Fleet::builder(db.url()).start().await.unwrap();
    let ended = instance.tick_until(async {
        assert_eq!(caller.ask(Ask::new("socket", "x", "four")).await, Ok(4));
        StopReason::Drain
    });
    let ended = ended.await.unwrap_err();
    assert_eq!(ended.downcast_ref(), Some(&pgfleet::Error::Cancelled(StopReason::Drain)));
}
