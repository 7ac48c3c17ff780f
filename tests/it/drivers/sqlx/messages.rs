//! Row messages inside a transaction of sqlx.

use std::time::Duration;

use pgfleet::{
    Ask, CancelTimer, Declare, Drain, Error, Fire, Fleet, Move, Remove, Resume, Retire,
    SetPollRate, SetTarget, Suspend, Target, Tell, Wake,
};

use super::pool::pool;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::Holder;
use crate::support::wait::within;

const ROWS: &str = "
    SELECT coalesce(string_agg(concat_ws(' ', key, scope, poll_rate, target, suspended_reason, config, requires, weight),
                               '; ' ORDER BY key), '')
    FROM pgfleet.worker WHERE kind = 'sync'";

#[tokio::test]
async fn every_message_commits_or_rolls_back_with_the_apps_transaction() {
    let db = TestDb::new().await;
    let (sql, pool) = (db.client().await, pool(db.url(), 1));
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    for commits in [false, true] {
        let mut tx = pool.begin().await.unwrap();
        let full = Declare::new("sync", "it's").scope("eu").target(Target::NoLimit).weight(3);
        let full = full.poll_rate(Duration::from_secs(7)).requires([("a", "b")]).config([1]);
        let rows = [full, Declare::new("sync", "plain"), Declare::new("sync", "gone")];
        let answers = [
            fleet.send_in_sqlx(&mut tx, Declare::exactly("sync", rows)).await,
            fleet.send_in_sqlx(&mut *tx, Declare::new("sync", "plain").if_absent()).await,
            fleet.send_in_sqlx(&mut tx, Retire::new("sync", "gone")).await,
            fleet.send_in_sqlx(&mut tx, Remove::new("sync", "gone")).await,
            fleet.send_in_sqlx(&mut tx, Wake::kind("sync")).await,
            fleet.send_in_sqlx(&mut tx, Suspend::kind("sync").reason("why")).await,
            fleet.send_in_sqlx(&mut tx, Resume::new("sync", "it's")).await,
            fleet.send_in_sqlx(&mut tx, SetTarget::new("sync", "plain", 2)).await,
            fleet.send_in_sqlx(&mut tx, SetPollRate::new("sync", "plain", LONG)).await,
        ];
        assert_eq!(answers.map(Result::unwrap), [3, 0, 1, 1, 2, 2, 1, 1, 1]);
        assert_eq!(value::<String>(&sql, ROWS).await, "");
        if commits { tx.commit().await.unwrap() } else { tx.rollback().await.unwrap() }
    }
    let stored = r#"it's eu 00:00:07 [1] {"a": "b"} 3; plain  00:05:00 2 why {} {} 1"#;
    assert_eq!(value::<String>(&sql, ROWS).await, stored);
}

#[tokio::test]
async fn a_refusal_is_the_same_as_from_send() {
    let db = TestDb::new().await;
    let pool = pool(db.url(), 1);
    let (a, _tick) = Holder::of_x(db.url()).await;
    let mut connection = pool.acquire().await.unwrap();
    macro_rules! same {
        ($message:expr, $error:pat) => {
            let answer = a.fleet.send_in_sqlx(&mut connection, $message).await;
            assert!(matches!(answer, Err($error)), "{answer:?}");
            assert_eq!(answer, a.fleet.send($message).await);
        };
    }
    same!(Wake::new("job", "absent"), Error::UnknownRow { .. });
    same!(Move::new("job", "absent"), Error::UnknownRow { .. });
    same!(Tell::new("job", "absent", 1), Error::UnknownRow { .. });
    same!(Fire::new("job", "x"), Error::Invalid(_));
    same!(Move::new("job", "x"), Error::Invalid(_));
    same!(Declare::new("job", "nul\0"), Error::Invalid(_));
    same!(Declare::new("job", "y").config("nul\0"), Error::Invalid(_));
}

#[tokio::test]
async fn a_passes_message_is_fenced() {
    let db = TestDb::new().await;
    let (sql, pool) = (db.client().await, pool(db.url(), 1));
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    let tick = a.run("x").await;
    let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
    assert_eq!(tx.send(Declare::new("sync", "in time")).await, Ok(1));
    tx.commit().await.unwrap();

    let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
    assert_eq!(tx.send(Declare::new("sync", "late")).await, Ok(1));
    a.fleet.send(Drain).await.unwrap();
    tx.commit().await.unwrap_err();
    assert_eq!(value::<String>(&sql, ROWS).await, "in time  00:00:01 1 {} {} 1");
}

#[tokio::test]
async fn mail_is_told_and_answered_in_transactions_of_sqlx() {
    let db = TestDb::new().await;
    let pool = pool(db.url(), 1);
    let (a, tick) = Holder::of_x(db.url()).await;
    for (body, commits) in [(1, false), (2, true)] {
        let mut tx = pool.begin().await.unwrap();
        assert_eq!(a.fleet.send_in_sqlx(&mut tx, Tell::new("job", "x", body)).await, Ok(1));
        if commits { tx.commit().await.unwrap() } else { tx.rollback().await.unwrap() }
    }
    let asked = a.fleet.addr().send(Ask::<String>::new("job", "x", 3));
    let next = async || within("mail", tick.receive::<i64>()).await.unwrap();
    let (told, ask) = (next().await, next().await);
    assert_eq!((told.body(), ask.body()), (&2, &3));

    for reply in ["rolled back", "committed"] {
        let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
        told.done_in(&mut tx).await.unwrap();
        ask.reply_in(&mut tx, reply).await.unwrap();
        if reply == "committed" { tx.commit().await.unwrap() } else { tx.rollback().await }
    }
    assert_eq!(asked.await.unwrap().unwrap(), "committed");
    let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
    assert_eq!(told.done_in(&mut tx).await, Err(Error::AlreadyAnswered));
    tx.commit().await.unwrap_err();
}

#[tokio::test]
async fn timers_and_keys_work_in_transactions_of_sqlx() {
    let db = TestDb::new().await;
    let pool = pool(db.url(), 1);
    let (a, tick) = Holder::of_x(db.url()).await;
    let timer = |body: i64| Tell::new("job", "x", body).timer("t");
    let mut tx = pool.begin().await.unwrap();
    for _ in 0..2 {
        let first = timer(1).after(Duration::from_millis(50)).idempotency_key("k");
        assert_eq!(a.fleet.send_in_sqlx(&mut tx, first).await, Ok(1));
    }
    tx.commit().await.unwrap();

    let mail = within("the timer", tick.receive::<i64>()).await.unwrap();
    let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
    tx.send(timer(2).at(std::time::SystemTime::now() + LONG)).await.unwrap();
    mail.done_in(&mut tx).await.unwrap();
    tx.commit().await.unwrap();

    let mut tx = pool.begin().await.unwrap();
    assert_eq!(a.fleet.send_in_sqlx(&mut tx, CancelTimer::new("job", "x", "t")).await, Ok(1));
    let reused = a.fleet.send_in_sqlx(&mut tx, timer(3).idempotency_key("k")).await;
    assert!(matches!(reused, Err(Error::IdempotencyKeyReused { .. })), "{reused:?}");
}
