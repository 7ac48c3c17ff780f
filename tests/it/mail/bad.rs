//! Mail that cannot be handled.

use futures_util::FutureExt;
use pgfleet::testing::TestInstance;
use pgfleet::{Ask, Error, Kind};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::*;
use crate::support::cli::{self, fails, ok};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, until};
use crate::support::passes::{eager, fails_with};
use crate::support::wait::eventually_eq;

const HANDLED: &str = "CREATE TABLE handled (place serial, body text CHECK (body <> '13'))";

async fn handled(sql: &Client) -> String {
    value(sql, "SELECT coalesce(string_agg(body, ' ' ORDER BY place), '') FROM handled").await
}

/// The manual's batch, on mail of this type.
async fn record<T: DeserializeOwned + std::fmt::Debug>(tick: Tick) -> Result<(), BoxError> {
    let mails = tick.try_receive_many::<T>(100).await?;
    let tx = tick.transaction().await?;
    for mail in &mails {
        tx.execute("INSERT INTO handled (body) VALUES ($1)", &[&format!("{:?}", mail.body())])
            .await?;
        mail.done_in(&tx).await?;
    }
    Ok(tx.commit().await?)
}

/// An hourly row with the mails from 11 to 15, of which the table refuses 13.
async fn with_a_bad_one(db: &TestDb, kind: Kind, key: &str) -> (Client, Fleet) {
    let sql = db.client().await;
    sql.batch_execute(HANDLED).await.unwrap();
    let fleet = replica(db.url(), "a", LONG).worker_fn(kind, record::<i64>).start().await.unwrap();
    fleet.send(Declare::new("job", key).poll_rate(HOUR)).await.unwrap();
    let send = "SELECT pgfleet.tell('job', $1, to_jsonb(n)) FROM generate_series(11, 15) n";
    sql.execute(send, &[&key]).await.unwrap();
    (sql, fleet)
}

#[tokio::test]
async fn in_a_rolling_deploy_every_message_is_handled_in_order_with_no_operator() {
    #[derive(Debug, Deserialize)]
    enum Old {
        Pay,
    }
    #[derive(Debug, Deserialize)]
    enum New {
        Pay,
        Freeze,
    }
    let db = TestDb::new().await;
    let sql = db.client().await;
    sql.batch_execute(HANDLED).await.unwrap();
    let old = replica(db.url(), "old", LONG).worker_fn("job", record::<Old>).start().await.unwrap();
    old.send(Declare::new("job", "x").poll_rate(HOUR)).await.unwrap();
    let send = "SELECT pgfleet.tell('job', 'x', to_jsonb(body)) FROM unnest('{Pay,Freeze,Pay}'::text[]) body";
    let freeze: i64 = sql.query(send, &[]).await.unwrap()[1].get(0);
    let error = fails_with(&sql, "x", &format!("at mail {freeze};")).await;
    assert!(error.starts_with("the worker cannot read the body"), "{error}");
    assert_eq!(handled(&sql).await, "Pay");

    let _new =
        replica(db.url(), "new", LONG).worker_fn("job", record::<New>).start().await.unwrap();
    old.shutdown().await.unwrap();
    eventually_eq("the handled", async || handled(&sql).await, "Pay Freeze Pay").await;
}

#[tokio::test]
async fn the_error_names_the_mail_its_tries_and_the_command_that_sets_it_aside() {
    let db = TestDb::new().await;
    let (sql, _fleet) = with_a_bad_one(&db, eager("job"), "-a b").await;
    let error = fails_with(&sql, "-a b", "; that was try 3 at mail").await;
    assert_eq!(handled(&sql).await, "11 12");
    let entries = "SELECT count(*) FROM pgfleet.run WHERE error LIKE '%that was try%'";
    assert_eq!(value::<i64>(&sql, entries).await, 1);

    let (_, line) = error.split_once("run: pgfleet").unwrap();
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", &format!("\"$0\" {line}"), env!("CARGO_BIN_EXE_pgfleet")]);
    let ran = cli::finish(shell.env_clear().env("PGFLEET_DATABASE_URL", db.url())).await;
    assert_eq!(ran.out, "set aside: 1 message\n", "{ran:?}");
    eventually_eq("the handled", async || handled(&sql).await, "11 12 14 15").await;
    let reason: String = value(&sql, "SELECT reason FROM pgfleet.mail").await;
    assert!(
        reason.starts_with("an operator set it aside: ") && reason.ends_with("_check\""),
        "{reason}"
    );
    assert_eq!(cli::finish(&mut shell).await.code, 1);
    fails(db.url(), "mail set-aside job nobody 1", 1, "no row").await;
}

#[tokio::test]
async fn mail_whose_statement_aborts_the_batch_is_set_aside_and_check_fails_until_it_is_replayed() {
    let db = TestDb::new().await;
    let (sql, _fleet) = with_a_bad_one(&db, eager("job").set_aside_after(2), "x").await;
    eventually_eq("the handled", async || handled(&sql).await, "11 12 14 15").await;
    until(&sql, "SELECT state = 'running' FROM pgfleet.worker_state").await;
    let why = "SELECT tries || ' ' || reason FROM pgfleet.mail WHERE state = 'set_aside'";
    let why: String = value(&sql, why).await;
    assert!(why.starts_with("2 ") && why.contains("handled_body_check"), "{why}");
    let checked = cli::run(db.url(), "check").await;
    assert!(checked.code == 1 && checked.out.contains("1 message was set aside"), "{checked:?}");
    ok(db.url(), "check --grace 1h").await;

    sql.batch_execute("ALTER TABLE handled DROP CONSTRAINT handled_body_check").await.unwrap();
    ok(db.url(), "mail resend job x --all").await;
    eventually_eq("the handled", async || handled(&sql).await, "11 12 14 15 13").await;
    ok(db.url(), "check").await;
}

#[tokio::test]
async fn a_reply_that_cannot_be_stored_refuses_an_ask_at_once_and_does_not_block_told_mail() {
    let db = TestDb::new().await;
    let (a, tick) = Holder::of_x(db.url()).await;
    for (reply, cause) in [("x".repeat(1_100_000), "1 MiB"), ("a\0".into(), "NUL")] {
        let (asked, ()) = tokio::join!(a.fleet.ask::<String>(Ask::new("job", "x", 1)), async {
            let (mail, tx) = (next(&tick).await, tick.transaction().await.unwrap());
            assert!(matches!(mail.reply_in(&tx, &reply).await, Err(Error::Invalid(_))));
        });
        assert!(matches!(&asked, Err(Error::Refused(why)) if why.contains(cause)), "{asked:?}");

        tell(&a.fleet, 2).await;
        let (mail, tx) = (next(&tick).await, tick.transaction().await.unwrap());
        mail.reply_in(&tx, &reply).await.unwrap();
        tx.commit().await.unwrap();
    }
    assert_eq!(listed(&db.client().await).await, "");
}

#[tokio::test]
async fn a_test_instance_counts_tries_and_an_ask_that_has_had_them_all_is_refused() {
    let db = TestDb::new().await;
    db.client().await.batch_execute(HANDLED).await.unwrap();
    let builder =
        Fleet::builder(db.url()).worker_fn(Kind::new("job").set_aside_after(2), record::<i64>);
    let mut instance = TestInstance::claim(builder, Declare::new("job", "x")).await.unwrap();
    let reply = instance.ask::<()>(13).await.unwrap();
    for _ in 0..2 {
        instance.tick().await.unwrap_err();
    }
    assert!(matches!(reply.await, Err(Error::Refused(why)) if why.contains("handled_body_check")));
    instance.tick().await.unwrap();
}

/// Fails as its mail says, on the driver that its key names.
async fn fail_as_told(tick: Tick, pool: sqlx::PgPool) -> anyhow::Result<()> {
    let mail = tick.receive::<String>().await?;
    let sql = match &**mail.body() {
        "429" => return Err(pgfleet::RetryAfter::new(HOUR, "429").into()),
        "closed" => "SELECT pg_terminate_backend(pg_backend_pid())".into(),
        sqlstate => format!("DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$"),
    };
    // After `closed`, the second try meets the broken connection.
    if tick.key() == "sqlx" {
        let mut connection = pool.acquire().await?;
        let _ = sqlx::raw_sql(sqlx::AssertSqlSafe(&*sql)).execute(&mut *connection).await;
        sqlx::raw_sql(sqlx::AssertSqlSafe(&*sql)).execute(&mut *connection).await?;
    } else {
        let connection = tick.connection().await?;
        let _ = connection.batch_execute(&sql).await;
        connection.batch_execute(&sql).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_error_counts_as_a_try_unless_it_comes_from_an_outage_or_a_conflict_even_through_anyhow()
{
    let db = TestDb::new().await;
    let (sql, pool) = (db.client().await, sqlx::PgPool::connect(db.url()).await.unwrap());
    let pass = move |tick| fail_as_told(tick, pool.clone()).map(|outcome| Ok(outcome?));
    for key in ["tokio-postgres", "sqlx"] {
        for (how, state) in [
            ("40P01", "waiting"),
            ("closed", "waiting"),
            ("429", "waiting"),
            ("22012", "set_aside"),
        ] {
            let kind = Kind::new("job").set_aside_after(1);
            let builder = Fleet::builder(db.url()).worker_fn(kind, pass.clone());
            let mut instance =
                TestInstance::claim(builder, Declare::new("job", key)).await.unwrap();
            instance.tell(how).await.unwrap();
            let error = instance.tick().await.unwrap_err();
            assert_eq!(listed(&sql).await, format!("{state} \"{how}\""), "{error} on {key}");
            sql.batch_execute("DELETE FROM pgfleet.stored_mail").await.unwrap();
        }
    }
}
