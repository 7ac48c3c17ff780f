//! The checkpoint and the answers that wait for the commit behave as writes do.

use std::collections::BTreeSet;

use pgfleet::{Ask, Error, Mail, Remove, Tell, Tick};
use tokio::sync::mpsc::unbounded_channel;
use tokio_postgres::Client;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{
    Holder, entries, impatient, job, ledger, step, until_blocked, writing,
};
use crate::support::logs::Logs;
use crate::support::proxy::Proxy;
use crate::support::wait::within;

/// Tells the row `x` the numbers from 1, and takes them.
pub async fn mails<const N: usize>(a: &Holder, tick: &Tick) -> [Mail<usize>; N] {
    let mut mails = Vec::new();
    for n in 1..=N {
        a.fleet.send(Tell::new("job", "x", n)).await.unwrap();
        mails.push(within("mail", tick.receive()).await.unwrap());
    }
    mails.try_into().unwrap()
}

pub async fn unanswered(sql: &Client) -> Vec<i32> {
    value(sql, "SELECT ARRAY(SELECT body::integer FROM pgfleet.mail ORDER BY id)").await
}

#[tokio::test]
async fn a_rollback_to_a_savepoint_undoes_what_came_after_it_and_no_more() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let [before, undone, again, released] = mails(&a, &tick).await;
    let tx = tick.transaction().await.unwrap();
    tx.save_checkpoint("before").await.unwrap();
    before.done_in(&tx).await.unwrap();

    // The transaction does not see the statements on a client that the pass has kept.
    let client = tx.client();
    client.batch_execute("SAVEPOINT s").await.unwrap();
    tx.save_checkpoint("undone").await.unwrap();
    undone.done_in(&tx).await.unwrap();
    again.done_in(&tx).await.unwrap();
    assert_eq!(tx.checkpoint::<String>().await.unwrap().unwrap(), "undone");
    client.batch_execute("SELECT 1 / 0").await.unwrap_err();
    client.batch_execute("ROLLBACK TO s").await.unwrap();

    again.done_in(&tx).await.unwrap();
    released.done_in(&tx).await.unwrap();
    client.batch_execute("RELEASE s").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(tick.checkpoint::<String>().await.unwrap().unwrap(), "before");
    assert_eq!(unanswered(&sql).await, [2]);

    let tx = tick.transaction().await.unwrap();
    tx.execute("SAVEPOINT s", &[]).await.unwrap();
    undone.done_in(&tx).await.unwrap();
    tx.execute("ROLLBACK TO s", &[]).await.unwrap();
    tx.commit().await.unwrap();
    undone.done().await.unwrap();
}

#[tokio::test]
async fn a_second_answer_is_refused_at_once_and_its_transaction_does_not_commit() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    let [mail, other] = mails(&a, &tick).await;
    let twice = writing(&tick, 1).await;
    mail.done_in(&twice).await.unwrap();
    assert_eq!(mail.done_in(&twice).await, Err(Error::AlreadyAnswered));
    twice.commit().await.unwrap_err();

    let once = writing(&tick, 2).await;
    mail.done_in(&once).await.unwrap();
    once.commit().await.unwrap();
    let late = writing(&tick, 3).await;
    assert_eq!(mail.done_in(&late).await, Err(Error::AlreadyAnswered));
    late.commit().await.unwrap_err();

    other.done().await.unwrap();
    let after_an_undone_one = writing(&tick, 4).await;
    after_an_undone_one.batch_execute("SAVEPOINT s").await.unwrap();
    mail.done_in(&after_an_undone_one).await.unwrap_err();
    after_an_undone_one.batch_execute("ROLLBACK TO s").await.unwrap();
    other.done_in(&after_an_undone_one).await.unwrap_err();
    after_an_undone_one.commit().await.unwrap_err();
    assert_eq!(entries(&sql).await, [2]);
}

#[tokio::test]
async fn a_pass_may_save_answer_and_remove_its_own_row() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (ledger(&db).await, Holder::of_x(db.url()).await);
    let [mail] = mails(&a, &tick).await;
    let tx = writing(&tick, 1).await;
    tx.save_checkpoint(&1).await.unwrap();
    mail.done_in(&tx).await.unwrap();
    tx.send(Remove::new("job", "x")).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(entries(&sql).await, [1]);
}

#[tokio::test]
async fn a_commit_that_waits_to_save_its_checkpoint_holds_no_removal_up() {
    let db = TestDb::new().await;
    let (sql, other, (_a, tick)) =
        (ledger(&db).await, db.client().await, Holder::of_x(db.url()).await);
    step(tick.clone()).await.unwrap();
    other.batch_execute("BEGIN; SELECT FROM pgfleet.saved_checkpoint FOR UPDATE").await.unwrap();
    let (outcome, ()) = tokio::join!(step(tick.clone()), async {
        until_blocked(&sql).await;
        other.batch_execute("DELETE FROM pgfleet.worker WHERE key = 'x'; COMMIT").await.unwrap();
    });
    assert!(outcome.unwrap_err().to_string().contains("claim is lost"));
}

#[tokio::test]
async fn strings_arrive_whole_and_are_in_no_statement_that_the_server_logs() {
    const SECRET: &str = r#"hunter2 it's \ "quoted" {a,b}"#;
    let db = TestDb::private().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let asked = a.fleet.addr().send(Ask::<String>::new("job", "x", 1));
    let mail = within("the ask", tick.receive::<i64>()).await.unwrap();
    let commit = async || {
        let tx = tick.transaction().await.unwrap();
        tx.checkpoint::<String>().await.unwrap();
        tx.save_checkpoint(SECRET).await.unwrap();
        let _ = mail.reply_in(&tx, SECRET).await;
        tx.commit().await
    };
    commit().await.unwrap();
    assert_eq!(asked.await.unwrap().unwrap(), SECRET);
    assert_eq!(
        value::<String>(&sql, "SELECT value #>> '{}' FROM pgfleet.checkpoint").await,
        SECRET
    );

    commit().await.unwrap_err();
    let log = db.server().log().unwrap();
    assert!(log.contains("_commit(") && !log.contains("hunter2"), "{log}");
}

#[tokio::test]
async fn an_answer_sends_nothing_between_statements_with_parameters() {
    let db = TestDb::new().await;
    let (sql, proxy) = (ledger(&db).await, Proxy::start(db.port()));
    let (a, tick) = Holder::of_x(&db.url_via(proxy.port())).await;
    let (mails, tx) = (mails::<3>(&a, &tick).await, tick.transaction().await.unwrap());
    let insert = tx.prepare_cached("INSERT INTO ledger (n) VALUES ($1)").await.unwrap();
    for mail in &mails {
        tx.execute(&insert, &[&mail.id()]).await.unwrap();
        mail.done_in(&tx).await.unwrap();
    }
    tx.commit().await.unwrap();
    assert_eq!(proxy.requests("pgfleet.markers"), 0);
    assert_eq!(unanswered(&sql).await, [0; 0]);
}

#[tokio::test]
async fn a_pass_that_drops_its_checkpoint_and_returns_ok_is_warned_of() {
    let (db, logs) = (TestDb::new().await, Logs::capture());
    let pass = async |tick: Tick| {
        let tx = tick.transaction().await?;
        if tick.key() != "reads" {
            tx.save_checkpoint(&1).await?;
        }
        match tick.key() {
            "fails" => return Err("on purpose".into()),
            "rolls back" => tx.rollback().await,
            "retries" => {
                drop(tx);
                let tx = tick.transaction().await?;
                tx.save_checkpoint(&1).await?;
                tx.commit().await?;
            }
            _ => {}
        }
        Ok(())
    };
    let (begin, mut begun) = unbounded_channel();
    let pass = move |tick: Tick| {
        let _ = begin.send(tick.key().to_owned());
        pass(tick)
    };
    let fleet = replica(db.url(), "a", LONG).worker_fn(impatient(), pass).start().await.unwrap();
    for key in ["reads", "fails", "rolls back", "retries", "forgets"] {
        fleet.send(job(key)).await.unwrap();
        // The first pass has been judged when the second begins.
        for _ in 0..2 {
            while within("a pass", begun.recv()).await.unwrap() != key {}
        }
    }
    let warnings = logs.containing("without committing");
    let keys: BTreeSet<_> = warnings.iter().map(|warning| &*warning.fields["key"]).collect();
    assert_eq!(keys, ["forgets"].into());
}
