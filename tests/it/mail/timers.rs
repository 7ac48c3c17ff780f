//! Delayed mail, and timers.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use pgfleet::testing::TestInstance;
use pgfleet::{Ask, CancelTimer, Error, Event, Reconcile, Subscribe};

use super::*;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, entries, ledger, until, until_blocked, writing};
use crate::support::wait::eventually;

const MAIL_THEN_TIMER: &str =
    "SELECT pgfleet.tell('job', 'x', '1'), pgfleet.tell('job', 'x', '2', timer => 'trial')";

fn timer(name: &str, body: i64) -> Tell {
    Tell::new("job", "x", body).timer(name)
}

fn cancel(name: &str) -> CancelTimer {
    CancelTimer::new("job", "x", name)
}

/// A fleet that runs no rows, once the row `x` is declared.
async fn sender(db: &TestDb) -> Fleet {
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::new("job", "x").poll_rate(HOUR)).await.unwrap();
    fleet
}

#[tokio::test]
async fn delayed_mail_is_never_early_blocks_nothing_and_keeps_its_id() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    a.fleet.send(Tell::new("job", "x", 9).at(SystemTime::now() + HOUR)).await.unwrap();
    let undone = "BEGIN; SELECT pgfleet.tell('job', 'x', '8', now() + '1 ms'); ROLLBACK";
    sql.batch_execute(undone).await.unwrap();
    tell(&a.fleet, 1).await;
    let send = "SELECT pgfleet.tell('job', 'x', '2', deliver_at => now() + '0.7 s')";
    let id: i64 = value(&sql, send).await;
    next(&tick).await.done().await.unwrap();

    let mail = next(&tick).await;
    assert_eq!((*mail.body(), mail.id(), mail.timer()), (2, id, None));
    let is_due = format!("SELECT deliver_at <= now() FROM pgfleet.mail WHERE id = {id}");
    assert!(value::<bool>(&sql, &is_due).await);
    mail.refuse("not today").await.unwrap();
    assert_eq!(
        value::<i64>(&sql, &format!("SELECT pgfleet.resend_mail('job', 'x', {id})")).await,
        1
    );
    assert_eq!(next(&tick).await.id(), id);
    assert_eq!(value::<i64>(&sql, &format!("SELECT pgfleet.drop_mail('job', 'x', {id})")).await, 1);
    assert_eq!(listed(&sql).await, "delayed 9");
}

#[tokio::test]
async fn mail_that_came_due_while_no_replica_ran_has_its_place_by_that_time() {
    let db = TestDb::new().await;
    let (sql, fleet) = (db.client().await, sender(&db).await);
    tell(&fleet, 1).await;
    let send = "SELECT pgfleet.tell('job', 'x', to_jsonb(body), now() + wait::interval)
                FROM (VALUES (3, '0.4 s'), (4, '0.4 s'), (2, '0.3 s')) AS mail (body, wait)";
    sql.batch_execute(send).await.unwrap();
    until(&sql, "SELECT max(deliver_at) < now() - interval '1 s' FROM pgfleet.mail").await;
    tell(&fleet, 5).await;

    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    let tick = a.tick().await;
    for body in 1..=5 {
        assert_eq!(*next(&tick).await.body(), body);
    }
}

#[tokio::test]
async fn mail_whose_transaction_commits_after_later_mail_came_due_is_still_delivered() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let late = "BEGIN; SELECT pgfleet.tell('job', 'x', '1', clock_timestamp() + '50 ms')";
    sql.batch_execute(late).await.unwrap();
    a.fleet.send(Tell::new("job", "x", 2).after(Duration::from_millis(100))).await.unwrap();
    assert_eq!(*next(&tick).await.body(), 2);
    sql.batch_execute("COMMIT").await.unwrap();
    assert_eq!(*next(&tick).await.body(), 1);
}

#[tokio::test]
async fn a_timer_that_was_replaced_or_cancelled_cannot_be_answered_by_the_pass_that_has_it() {
    let db = TestDb::new().await;
    let (sql, (mut a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    let neighbour = a.run("y").await;
    a.fleet.send(timer("trial", 1).after(HOUR)).await.unwrap();
    a.fleet.send(timer("trial", 2).after(Duration::from_millis(1))).await.unwrap();
    let mail = next(&tick).await;
    assert_eq!((*mail.body(), mail.timer()), (2, Some("trial")));
    let tx = writing(&tick, 2).await;
    mail.done_in(&tx).await.unwrap();
    a.fleet.send(timer("trial", 3)).await.unwrap();
    assert!(tx.commit().await.unwrap_err().to_string().contains("replaced or cancelled"));

    let mail = next(&tick).await;
    assert_eq!((*mail.body(), neighbour.send(cancel("trial")).await), (3, Ok(1)));
    assert_eq!(mail.done().await, Err(Error::AlreadyAnswered));
    assert_eq!(a.fleet.send(cancel("trial")).await, Ok(0));
    assert_eq!((entries(&sql).await, &*listed(&sql).await), (vec![], ""));
}

#[tokio::test]
async fn answering_a_timer_leaves_the_one_that_its_handler_has_just_set() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    a.fleet.send(timer("poll", 1)).await.unwrap();
    let (mail, tx) = (next(&tick).await, tick.transaction().await.unwrap());
    tx.send(timer("poll", 2)).await.unwrap();
    mail.done_in(&tx).await.unwrap();
    tx.commit().await.unwrap();

    let (mail, tx) = (next(&tick).await, tick.transaction().await.unwrap());
    mail.done_in(&tx).await.unwrap();
    tx.batch_execute("SELECT pgfleet.tell('job', 'x', '3', timer => 'poll')").await.unwrap();
    tx.commit().await.unwrap();

    let mail = next(&tick).await;
    tick.send(timer("poll", 4).after(HOUR)).await.unwrap();
    assert_eq!((*mail.body(), mail.done().await), (3, Ok(())));
    assert_eq!(listed(&sql).await, "delayed 4");
    assert_eq!(a.fleet.send(cancel("poll")).await, Ok(1));
}

#[tokio::test]
async fn a_timer_is_not_taken_while_the_mail_before_it_may_still_replace_it() {
    let db = TestDb::new().await;
    let (sql, (_a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    sql.batch_execute(MAIL_THEN_TIMER).await.unwrap();
    let take = async || tick.try_receive_many::<i64>(10).await.unwrap();
    let batch = eventually("a batch", take, |batch| !batch.is_empty()).await;
    assert_eq!(Vec::from_iter(batch.iter().map(Mail::body)), [&1]);

    let tx = tick.transaction().await.unwrap();
    tx.send(timer("trial", 3)).await.unwrap();
    batch[0].done_in(&tx).await.unwrap();
    assert!(tick.try_receive::<i64>().await.unwrap().is_none());
    tx.commit().await.unwrap();
    assert_eq!(*next(&tick).await.body(), 3);
}

#[tokio::test]
async fn a_pass_that_collects_its_mail_first_does_not_get_a_timer_that_the_mail_before_cancels() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    sql.batch_execute(MAIL_THEN_TIMER).await.unwrap();
    let paid = next(&tick).await;
    assert!(tick.try_receive::<i64>().await.unwrap().is_none());

    let tx = tick.transaction().await.unwrap();
    tx.batch_execute("SELECT pgfleet.cancel_timer('job', 'x', 'trial')").await.unwrap();
    paid.done_in(&tx).await.unwrap();
    tx.commit().await.unwrap();
    tell(&a.fleet, 3).await;
    assert_eq!(*next(&tick).await.body(), 3);
}

#[tokio::test]
async fn a_timer_that_is_moved_during_its_pass_is_no_failure_unless_that_happens_again() {
    let db = TestDb::new().await;
    let (sql, other) = (db.client().await, Arc::new(db.client().await));
    let pass = move |tick: Tick| {
        let other = other.clone();
        async move {
            let Some(mail) = tick.try_receive::<i64>().await? else { return Ok(()) };
            let moved = "SELECT pgfleet.tell('job', 'x', to_jsonb($1::bigint - 1), timer => 't') WHERE $1 > 0";
            other.execute(moved, &[mail.body()]).await?;
            let tx = tick.transaction().await?;
            mail.done_in(&tx).await?;
            Ok(tx.commit().await?)
        }
    };
    let fleet = replica(db.url(), "a", LONG).worker_fn("job", pass).start().await.unwrap();
    let mut events = fleet.send(Subscribe).await.unwrap();
    fleet.send(Declare::new("job", "x").poll_rate(HOUR)).await.unwrap();
    for (moves, expected) in [(1, 0), (2, 1)] {
        fleet.send(timer("t", moves)).await.unwrap();
        until(&sql, "NOT EXISTS (SELECT FROM pgfleet.mail)").await;
        let so_far = std::iter::from_fn(|| events.recv().now_or_never().flatten());
        assert_eq!(so_far.filter(|event| matches!(event, Event::Failed { .. })).count(), expected);
    }
}

#[tokio::test]
async fn cancelling_a_timer_of_an_unknown_row_is_refused() {
    let db = TestDb::new().await;
    let answer = sender(&db).await.send(CancelTimer::new("job", "typo", "trial")).await;
    assert!(matches!(answer, Err(Error::UnknownRow { .. })), "{answer:?}");
}

#[tokio::test]
async fn the_handler_of_a_cancelled_timer_cannot_set_it_again() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    a.fleet.send(timer("poll", 1)).await.unwrap();
    let mail = next(&tick).await;
    a.fleet.send(cancel("poll")).await.unwrap();
    assert_eq!(tick.send(timer("poll", 2).after(HOUR)).await, Err(Error::AlreadyAnswered));
    assert_eq!(listed(&sql).await, "");
    drop(mail);
    assert_eq!(tick.send(timer("other", 3).after(HOUR)).await, Ok(1));
}

#[tokio::test]
async fn a_timer_that_was_read_ahead_is_not_taken_once_the_pass_has_replaced_it() {
    let db = TestDb::new().await;
    let (a, tick) = Holder::of_x(db.url()).await;
    tell(&a.fleet, 0).await;
    let first = next(&tick).await;
    a.fleet.send(timer("silence", 1)).await.unwrap();
    a.fleet.send(Reconcile).await.unwrap();
    first.done().await.unwrap();
    // As in a `select!` whose other branch wins while the read is under way.
    assert!(tick.receive::<i64>().now_or_never().is_none());
    tokio::time::sleep(Duration::from_millis(100)).await;
    tick.send(timer("silence", 2)).await.unwrap();
    assert_eq!(*next(&tick).await.body(), 2);
}

#[tokio::test]
async fn transactions_that_race_for_one_timer_leave_what_the_last_one_meant() {
    let db = TestDb::new().await;
    let (sql, first, second) = (db.client().await, db.client().await, db.client().await);
    let _fleet = sender(&db).await;
    let set = |body| format!("SELECT pgfleet.tell('job', 'x', '{body}', now() + '1 h', 'trial')");
    let cancel = "SELECT pgfleet.cancel_timer('job', 'x', 'trial')".to_owned();
    for (later, left) in [(set(2), "delayed 2"), (set(3), "delayed 3"), (cancel, "")] {
        first.batch_execute(&format!("BEGIN; {}", set(1))).await.unwrap();
        let (done, ()) = tokio::join!(second.batch_execute(&later), async {
            until_blocked(&sql).await;
            first.batch_execute("COMMIT").await.unwrap();
        });
        done.unwrap();
        assert_eq!(listed(&sql).await, left);
    }
}

#[tokio::test]
async fn a_timer_that_an_open_transaction_has_locked_holds_up_no_other_row() {
    let db = TestDb::new().await;
    let (sql, open) = (db.client().await, db.client().await);
    let fleet = doubling(replica(db.url(), "a", LONG)).await;
    fleet.send(Declare::new("job", "y").poll_rate(HOUR)).await.unwrap();
    fleet.send(timer("trial", 1).after(HOUR)).await.unwrap();
    let overdue = "UPDATE pgfleet.stored_mail SET deliver_at = now() + '1 s' WHERE timer = 'trial';
                   INSERT INTO pgfleet.change (what, ids) VALUES ('delayed', '{0}');
                   COMMIT; BEGIN; SELECT pgfleet.cancel_timer('job', 'x', 'trial')";
    open.batch_execute(overdue).await.unwrap();

    let replaced = fleet.addr().send(timer("trial", -2));
    let behind = fleet.addr().send(Tell::new("job", "x", -3));
    fleet.send(Tell::new("job", "y", -4).after(Duration::from_millis(1100))).await.unwrap();
    assert_eq!(fleet.ask(Ask::new("job", "y", 5)).await, Ok(10));
    until(&sql, "EXISTS (SELECT FROM pgfleet.mail WHERE key = 'y' AND state = 'set_aside')").await;
    let Err(Error::Unavailable(why)) =
        fleet.ask::<i64>(Ask::new("job", "x", 6).timeout(Duration::from_secs(1))).await
    else {
        panic!("an ask overtook the mail before it")
    };
    assert!(why.to_string().contains("open transaction"), "{why}");

    open.batch_execute("COMMIT").await.unwrap();
    assert_eq!((replaced.await.unwrap(), behind.await.unwrap()), (Ok(1), Ok(1)));
    until(&sql, "SELECT bool_and(state = 'set_aside') FROM pgfleet.mail").await;
    assert_eq!(listed(&sql).await, "set_aside -4, set_aside -2, set_aside -3");
}

#[tokio::test]
async fn a_retired_row_keeps_its_timers_which_can_still_be_cancelled() {
    let db = TestDb::new().await;
    let (sql, (mut a, _)) = (db.client().await, Holder::of_x(db.url()).await);
    a.fleet.send(timer("kept", 1).after(Duration::from_millis(300))).await.unwrap();
    a.fleet.send(timer("cancelled", 2).after(Duration::from_millis(200))).await.unwrap();
    retire(&db).await;
    assert!(matches!(a.fleet.send(timer("new", 3)).await, Err(Error::UnknownRow { .. })));
    until(&sql, "SELECT bool_and(state = 'waiting') FROM pgfleet.mail").await;
    assert_eq!(a.fleet.send(cancel("cancelled")).await, Ok(1));
    assert_eq!(*next(&a.run("x").await).await.body(), 1);
}

#[tokio::test]
async fn each_limit_is_refused_alike_through_the_fleet_and_in_a_transaction() {
    let db = TestDb::new().await;
    let (sql, fleet) = (db.client().await, sender(&db).await);
    let fill = "SELECT pgfleet.tell('job', 'x', '1', now() + '1 h', n::text) FROM generate_series(1, 10000) n";
    sql.batch_execute(fill).await.unwrap();
    let far = SystemTime::now() + HOUR * 24 * 366 * 101;
    for (tell, why) in [
        (timer("one more", 1).after(HOUR), "10000 delayed messages"),
        (timer("", 1), "name is empty"),
        (timer(&"n".repeat(513), 1), "513 bytes"),
        (timer("a", 1).at(far), "100 years"),
        (timer("a", 1).after(Duration::MAX), "100 years"),
    ] {
        for answer in [fleet.send(tell.clone()).await, fleet.send_in(&sql, tell).await] {
            assert!(
                matches!(&answer, Err(Error::Invalid(text)) if text.contains(why)),
                "{answer:?}"
            );
        }
    }
    for (arguments, why) in [("'infinity'", "100 years"), ("timer => ''", "0 bytes")] {
        let refused =
            sql.batch_execute(&format!("SELECT pgfleet.tell('job', 'x', '1', {arguments})")).await;
        assert!(refused.unwrap_err().as_db_error().unwrap().message().contains(why));
    }
    assert_eq!(fleet.send(timer("7", 2).after(HOUR)).await, Ok(1));
    assert_eq!(fleet.send(timer("due", 3)).await, Ok(1));
    assert_eq!(fleet.send(timer("due", 4).after(HOUR)).await, Ok(1));
}

#[tokio::test]
async fn a_test_instance_sees_the_timers_that_a_pass_set_and_delivers_them() {
    let db = TestDb::new().await;
    let builder = Fleet::builder(db.url()).worker_fn("job", async |tick: Tick| {
        let Some(mail) = tick.try_receive::<i64>().await? else { return Ok(()) };
        let tx = tick.transaction().await?;
        tx.save_checkpoint(mail.body()).await?;
        if *mail.body() == 0 {
            tx.send(Tell::new("job", "x", 3).after(3 * HOUR)).await?;
            tx.send(timer("second", 2).after(2 * HOUR)).await?;
            tx.send(timer("first", 1).after(HOUR)).await?;
        }
        mail.done_in(&tx).await?;
        Ok(tx.commit().await?)
    });
    let mut instance = TestInstance::claim(builder, Declare::new("job", "x")).await.unwrap();
    instance.tell(0).await.unwrap();
    instance.tick().await.unwrap();
    let timers = instance.timers::<i64>().await.unwrap();
    let seen = timers
        .iter()
        .map(|timer| (timer.name.as_deref(), timer.after.as_secs() / 3600, timer.body));
    assert_eq!(Vec::from_iter(seen), [(Some("first"), 1, 1), (Some("second"), 2, 2), (None, 3, 3)]);

    assert!(instance.deliver_timer("third").await.is_err());
    instance.deliver_timer("second").await.unwrap();
    assert_eq!(instance.deliver_timers().await.unwrap(), 2);
    for body in [2, 1, 3] {
        instance.tick().await.unwrap();
        assert_eq!(instance.checkpoint().await.unwrap(), Some(body));
    }
}
