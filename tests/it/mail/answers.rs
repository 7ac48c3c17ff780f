//! Answering: once, and only under a claim that stands.

use pgfleet::{Ask, Drain, Error, Remove, StopReason};

use super::*;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, entries, ledger, until_blocked, writing};

#[tokio::test]
async fn a_fenced_answer_counts_only_if_it_commits_and_a_second_aborts_its_transaction() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    let asked = a.fleet.addr().send(Ask::<String>::new("job", "x", 1));
    let mail = next(&tick).await;
    assert!(mail.is_ask());

    let tx = writing(&tick, 1).await;
    mail.reply_in(&tx, "rolled back").await.unwrap();
    tx.rollback().await;

    let (first, second) = (writing(&tick, 2).await, writing(&tick, 3).await);
    first.batch_execute("SET LOCAL ROLE pg_monitor").await.unwrap();
    mail.reply_in(&first, "committed").await.unwrap();
    mail.done_in(&second).await.unwrap();
    first.commit().await.unwrap();
    let refusal = second.commit().await.unwrap_err().to_string();
    assert!(refusal.contains("replaced or cancelled already"), "{refusal}");

    assert_eq!(mail.done().await, Err(Error::AlreadyAnswered));
    assert_eq!(mail.refuse("too late").await, Err(Error::AlreadyAnswered));
    assert_eq!((asked.await.unwrap().unwrap(), entries(&sql).await), ("committed".into(), vec![2]));
}

#[tokio::test]
async fn mail_that_is_locked_in_an_open_transaction_holds_up_no_other_answer() {
    let db = TestDb::new().await;
    let (a, tick) = Holder::of_x(db.url()).await;
    tell(&a.fleet, 1).await;
    tell(&a.fleet, 2).await;
    let (locked, other) = (next(&tick).await, next(&tick).await);
    let tx = tick.transaction().await.unwrap();
    tx.execute("SELECT FROM pgfleet.stored_mail WHERE id = $1 FOR UPDATE", &[&locked.id()])
        .await
        .unwrap();
    let (answered, ()) = tokio::join!(locked.done(), async {
        other.done().await.unwrap();
        tx.rollback().await;
    });
    assert_eq!((answered, &*listed(&db.client().await).await), (Ok(()), ""));
}

#[tokio::test]
async fn a_holder_that_has_lost_its_claim_cannot_answer_and_the_next_gets_the_same_mail() {
    let db = TestDb::new().await;
    let (sql, (a, stale)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    tell(&a.fleet, 1).await;
    tell(&a.fleet, 2).await;
    let (first, second) = (next(&stale).await, next(&stale).await);
    let tx = writing(&stale, 1).await;
    second.done_in(&tx).await.unwrap();

    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    a.fleet.send(Drain).await.unwrap();
    let tick = b.tick().await;
    assert_eq!(first.done().await, Err(Error::ClaimLost));
    assert_eq!(first.refuse("no").await, Err(Error::ClaimLost));
    tx.commit().await.unwrap_err();
    assert_eq!(stale.receive::<i64>().await.unwrap_err(), Error::Cancelled(StopReason::Drain));

    let again = [next(&tick).await, next(&tick).await];
    assert_eq!(again.each_ref().map(Mail::id), [first.id(), second.id()]);
    assert_eq!(entries(&sql).await, [0; 0]);

    let _lingering = b.linger().await;
    let tx = tick.transaction().await.unwrap();
    b.fleet.send(Remove::new("job", "x")).await.unwrap();
    assert_eq!(again[0].done().await, Err(Error::ClaimLost));
    again[1].done_in(&tx).await.unwrap();
    assert!(matches!(tx.commit().await, Err(pgfleet::TransactionError::ClaimLost)));
}

#[tokio::test]
async fn an_answer_that_is_rolled_back_to_a_savepoint_leaves_the_mail_for_the_next_pass() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let builder = replica(db.url(), "a", LONG).worker_fn("job", async |tick: Tick| {
        let is_first_try = tick.checkpoint::<bool>().await?.is_none();
        let Some(mail) = tick.try_receive::<i64>().await? else { return Ok(()) };
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&true).await?;
        tx.batch_execute("SAVEPOINT answer").await?;
        mail.done_in(&tx).await?;
        if is_first_try {
            tx.batch_execute("ROLLBACK TO answer").await?;
        }
        Ok(tx.commit().await?)
    });
    let fleet = builder.start().await.unwrap();
    fleet.send(crate::support::holder::job("x")).await.unwrap();
    tell(&fleet, 1).await;
    crate::support::wait::eventually_eq("the mailbox", async || listed(&sql).await, "").await;
}

#[tokio::test]
async fn one_commit_answers_mail_in_any_order_and_an_ask_that_is_withdrawn_meanwhile() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    for body in 1..=4 {
        tell(&a.fleet, body).await;
    }
    let _asked = a.fleet.addr().send(Ask::<()>::new("job", "x", 5));
    let mut mails = Vec::new();
    for _ in 1..=5 {
        mails.push(next(&tick).await);
    }
    let tx = tick.transaction().await.unwrap();
    let withdrawing = db.client().await;
    let withdraw = "BEGIN; UPDATE pgfleet.stored_mail SET state = 'lapsed' WHERE body = '5'";
    withdrawing.batch_execute(withdraw).await.unwrap();
    for place in [1, 4, 0, 3] {
        mails[place].done_in(&tx).await.unwrap();
    }
    let (committed, ()) = tokio::join!(tx.commit(), async {
        until_blocked(&sql).await;
        withdrawing.batch_execute("COMMIT").await.unwrap();
    });
    committed.unwrap();
    assert_eq!(listed(&sql).await, "waiting 3");
    let of_the_ask = "SELECT (SELECT count(*) FROM pgfleet.stored_mail WHERE body = '5') + count(*) FROM pgfleet.ask_reply";
    assert_eq!(value::<i64>(&sql, of_the_ask).await, 0);
}
