//! Idempotency keys.

use futures_util::future::join_all;
use pgfleet::{Ask, CancelTimer, Error, Fire, WithdrawFirings};

use super::*;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, until, until_blocked};

const TELL: &str = "SELECT pgfleet.tell('job', 'x', '1', idempotency_key => 'k')";

fn keyed(body: i64, key: &str) -> Tell {
    Tell::new("job", "x", body).idempotency_key(key)
}

fn ask(body: i64) -> Ask<i64> {
    Ask::new("job", "x", body).idempotency_key("k")
}

/// Tidies as if so many hours had passed.
async fn pass_hours(sql: &Client, hours: f64) {
    let pass =
        format!("UPDATE pgfleet.stored_mail SET deadline = deadline - '{hours} h'::interval");
    sql.batch_execute(&pass).await.unwrap();
    tidy(sql).await;
}

#[tokio::test]
async fn a_repeat_gets_the_first_id_until_24_hours_after_the_answer_also_from_a_retired_row() {
    let db = TestDb::new().await;
    let (sql, (mut a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let id: i64 = value(&sql, TELL).await;
    let repeats = join_all((0..3).map(|_| a.fleet.send(keyed(1, "k")))).await;
    assert_eq!((repeats, &*listed(&sql).await), (vec![Ok(1); 3], "waiting 1"));
    pass_hours(&sql, 100.0).await;
    let (mail, tx) = (next(&tick).await, tick.transaction().await.unwrap());
    mail.done_in(&tx).await.unwrap();
    tx.commit().await.unwrap();

    retire(&db).await;
    pass_hours(&sql, 23.9).await;
    assert_eq!((value::<i64>(&sql, TELL).await, a.fleet.send(keyed(1, "k")).await), (id, Ok(1)));
    a.run("x").await;
    assert_eq!((value::<i64>(&sql, TELL).await, &*listed(&sql).await), (id, ""));
    pass_hours(&sql, 0.2).await;
    assert_ne!(value::<i64>(&sql, TELL).await, id);
}

#[tokio::test]
async fn a_key_belongs_to_its_row_and_to_one_message() {
    let db = TestDb::new().await;
    let (sql, (mut a, _)) = (db.client().await, Holder::of_x(db.url()).await);
    a.run("y").await;
    let other_row = Tell::new("job", "y", 4).idempotency_key("k");
    let batch = [keyed(1, "k"), keyed(1, "k"), keyed(2, "k"), keyed(3, "l"), other_row];
    let reused = Err(Error::IdempotencyKeyReused { kind: "job".into(), key: "x".into() });
    let answers = join_all(batch.map(|tell| a.fleet.send(tell))).await;
    assert_eq!(answers, [Ok(1), Ok(1), reused.clone(), Ok(1), Ok(1)]);
    assert_eq!(a.fleet.send_in(&sql, keyed(1, "k").timer("t")).await, reused);
    assert_eq!(a.fleet.ask(ask(1)).await.err(), reused.err());
    assert!(matches!(a.fleet.send(keyed(1, "")).await, Err(Error::Invalid(_))));
    assert_eq!(listed(&sql).await, "waiting 1, waiting 3, waiting 4");
}

#[tokio::test]
async fn of_two_open_transactions_with_one_key_only_one_stores_its_mail() {
    let db = TestDb::new().await;
    let (sql, first, second) = (db.client().await, db.client().await, db.client().await);
    let _a = Holder::of_x(db.url()).await;
    for (key, end) in [("a", "COMMIT"), ("b", "ROLLBACK")] {
        let send = format!("SELECT pgfleet.tell('job', 'x', '1', now() + '1 h', '{key}', '{key}')");
        first.batch_execute("BEGIN").await.unwrap();
        let id: i64 = value(&first, &send).await;
        let (repeat, ()) = tokio::join!(value::<i64>(&second, &send), async {
            until_blocked(&sql).await;
            first.batch_execute(end).await.unwrap();
        });
        assert_eq!(repeat == id, end == "COMMIT");
    }
    assert_eq!(listed(&sql).await, "delayed 1, delayed 1");
}

#[tokio::test]
async fn a_repeat_does_not_bring_back_mail_that_was_replaced_cancelled_or_dropped() {
    let db = TestDb::new().await;
    let (sql, (a, _)) = (db.client().await, Holder::of_x(db.url()).await);
    let sent = [keyed(1, "a").timer("t").after(HOUR), keyed(2, "b").timer("t"), keyed(3, "c")];
    for tell in sent.clone() {
        a.fleet.send(tell).await.unwrap();
    }
    assert_eq!(a.fleet.send(CancelTimer::new("job", "x", "t")).await, Ok(1));
    sql.batch_execute("SELECT pgfleet.drop_mail(kind, key, id) FROM pgfleet.mail").await.unwrap();
    assert_eq!(join_all(sent.map(|tell| a.fleet.send(tell))).await, [Ok(1), Ok(1), Ok(1)]);
    assert_eq!(listed(&sql).await, "");
}

#[tokio::test]
async fn every_repeat_of_an_ask_gets_the_first_answer_even_after_the_first_asker_has_gone() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let other = Fleet::builder(db.url()).start().await.unwrap();
    let timed_out = other.ask(ask(1).timeout(Duration::from_millis(300))).await;
    assert!(matches!(timed_out, Err(Error::NoAnswer { .. })), "{timed_out:?}");
    until(&sql, "EXISTS (SELECT FROM pgfleet.stored_mail WHERE state = 'lapsed')").await;

    let repeats = join_all([&other, &other, &a.fleet].map(|fleet| fleet.ask(ask(1))));
    let (replies, ()) = tokio::join!(repeats, async {
        until(&sql, "SELECT max(cardinality(repeat_ids)) = 3 FROM pgfleet.stored_mail").await;
        let mail = next(&tick).await;
        mail.reply(mail.body() + 6).await.unwrap();
    });
    assert_eq!(replies, [Ok(7), Ok(7), Ok(7)]);
    assert_eq!((other.ask(ask(1)).await, &*listed(&sql).await), (Ok(7), ""));
}

#[tokio::test]
async fn a_refusal_is_remembered_as_a_reply_is() {
    let db = TestDb::new().await;
    let fleet = doubling(replica(db.url(), "a", LONG)).await;
    let refused = Err(Error::Refused("it's negative".into()));
    assert_eq!(fleet.ask(ask(-1)).await, refused);
    retire(&db).await;
    assert_eq!(fleet.ask(ask(-1)).await, refused);
}

#[tokio::test]
async fn a_firing_is_requested_once_for_its_key_until_24_hours_after_the_request_has_ended() {
    let db = TestDb::new().await;
    let (sql, fleet) = (db.client().await, Fleet::builder(db.url()).start().await.unwrap());
    let config = serde_json::json!({"cron": "0 2 * * *"});
    fleet.send(Declare::new("report", "x").config(config)).await.unwrap();
    let fire = "SELECT pgfleet.fire('report', 'x', 'k')::text";
    let time: String = value(&sql, fire).await;
    for message in [Fire::new("report", "x"), Fire::kind("report")] {
        pass_hours(&sql, 100.0).await;
        assert_eq!(fleet.send(message.idempotency_key("k")).await, Ok(1));
    }
    assert_eq!(fleet.send(WithdrawFirings::new("report", "x")).await, Ok(1));
    for hours in [0.0, 23.9] {
        pass_hours(&sql, hours).await;
        assert_eq!(value::<String>(&sql, fire).await, time);
    }
    pass_hours(&sql, 0.2).await;
    assert_ne!(value::<String>(&sql, fire).await, time);
}
