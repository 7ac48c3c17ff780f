//! The limits on a body, a reply and a mailbox, and mail that the database cannot store.

use futures_util::future::join_all;
use pgfleet::{Ask, Error, Target};
use pgfleet_actors::worker::mail::reply_json;
use serde_json::value::RawValue;

use super::*;
use crate::support::db::{TestDb, connect};
use crate::support::fleet::{LONG, replica};
use crate::support::holder::Holder;

const MIB: usize = 1 << 20;

fn assert_invalid<T: std::fmt::Debug>(outcome: Result<T, Error>, why: &str) {
    assert!(matches!(&outcome, Err(Error::Invalid(text)) if text.contains(why)), "{outcome:?}");
}

#[tokio::test]
async fn a_body_and_a_reply_have_at_most_1_mib() {
    let db = TestDb::new().await;
    let (a, tick) = Holder::of_x(db.url()).await;
    let (largest, too_long) = ("a".repeat(MIB - 2), "a".repeat(MIB - 1));
    // Postgres writes a space after each comma.
    let grows = vec![0; MIB / 2 - 1];
    assert_invalid(a.fleet.send(Tell::new("job", "x", &too_long)).await, "1 MiB");
    assert_invalid(a.fleet.send(Tell::new("job", "x", &grows)).await, "1 MiB");
    assert_invalid(a.fleet.ask(Ask::<()>::new("job", "x", &grows)).await, "1 MiB");
    assert_invalid(a.fleet.send(Tell::new("job", "x", "nul\0")).await, "NUL");

    let asks = (0..8).map(|_| a.fleet.ask(Ask::<String>::new("job", "x", &largest).timeout(HOUR)));
    let (replies, ()) = tokio::join!(within("the replies", join_all(asks)), async {
        let next_ask = async || within("mail", tick.receive::<String>()).await.unwrap();
        assert_invalid(next_ask().await.reply(&too_long).await, "1 MiB");
        assert_invalid(next_ask().await.reply(&grows).await, "1 MiB");
        for _ in 2..8 {
            let mail = next_ask().await;
            mail.reply(mail.body()).await.unwrap();
        }
    });
    assert_eq!(replies.iter().filter(|reply| reply.as_ref() == Ok(&largest)).count(), 6);
}

#[tokio::test]
async fn a_reply_is_measured_as_postgres_writes_it_before_it_is_sent() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let raw = |json: String| RawValue::from_string(json).unwrap();
    for value in [
        r#"{"a,b:":[1,-2.50,true,false,null],"":{}}"#,
        "[ 1e-300 ,\n1.5E+3, -12.345e1, 12e-1 ]",
        r#""\u0001\n\/\"\\u0000\u00e9é\ud83d\ude00""#,
    ] {
        let length = "SELECT octet_length(jsonb_build_array($1::text::jsonb, '')::text)";
        let length: i32 = sql.query_one(length, &[&value]).await.unwrap().get(0);
        let padded =
            |to: usize| raw(format!(r#"[{value},"{}"]"#, "a".repeat(to - length as usize)));
        assert!(reply_json(&padded(MIB)).is_ok(), "{value}");
        assert_invalid(reply_json(&padded(MIB + 1)).map(drop), "1 MiB");
    }
    for value in [r#"{"\u0000":1}"#, r#""\ud800""#, r#""\udc00""#, "1e131072", "1e-16384"] {
        sql.query_one("SELECT $1::text::jsonb", &[&value]).await.unwrap_err();
        assert_invalid(reply_json(&raw(value.into())), "Postgres cannot store");
    }
}

#[tokio::test]
async fn a_full_mailbox_and_a_row_with_no_limit_refuse_mail() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let fill = "SELECT count(pgfleet.tell('job', 'x', '0')) FROM generate_series(1, 9999)";
    sql.batch_execute(fill).await.unwrap();
    tell(&a.fleet, 1).await;
    let full = Error::MailboxFull { kind: "job".into(), key: "x".into() };
    assert_eq!(a.fleet.send(Tell::new("job", "x", 2)).await, Err(full.clone()));
    assert_eq!(a.fleet.ask(Ask::<()>::new("job", "x", 2)).await, Err(full));
    for _ in 0..3 {
        next(&tick).await.refuse("it makes room").await.unwrap();
    }
    tell(&a.fleet, 3).await;
    assert_eq!(value::<i64>(&sql, "SELECT pgfleet.resend_mail('job', 'x')").await, 2);

    a.fleet.send(Declare::new("other", "all").target(Target::NoLimit)).await.unwrap();
    for (call, sqlstate) in [
        ("tell('job', 'x', '4')", "PF004"),
        ("resend_mail('job', 'x')", "PF004"),
        ("tell('job', 'absent', '4')", "P0002"),
        ("drop_mail('job', 'absent')", "P0002"),
        ("drop_mail('job', 'x', NULL)", "22004"),
        ("resend_mail('job', 'x', NULL)", "22004"),
        ("tell('other', 'all', '4')", "55000"),
        ("tell('job', 'x', NULL)", "22004"),
    ] {
        let refusal = sql.batch_execute(&format!("SELECT pgfleet.{call}")).await.unwrap_err();
        assert_eq!(refusal.code().unwrap().code(), sqlstate, "{call}");
    }
}

#[tokio::test]
async fn a_long_mailbox_is_not_scanned_by_plans_that_were_made_for_a_short_one() {
    let db = TestDb::new().await;
    let (sql, (_a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let token = tick.token();
    let pages_of_a_round = async || {
        let pages = "SELECT pg_stat_get_xact_blocks_fetched('pgfleet.stored_mail_pkey'::regclass)";
        sql.batch_execute("BEGIN").await.unwrap();
        let before: i64 = value(&sql, pages).await;
        let id: i64 = value(&sql, "SELECT pgfleet.tell('job', 'x', '0')").await;
        let fenced: i64 = value(&sql, "SELECT pgfleet.tell('job', 'x', '0')").await;
        let rest = format!(
            "SELECT FROM pgfleet._read_mail('{{{token}}}', '{{0}}', '{{{id}}}', '{{8}}', '{{{id}}}');
             SELECT pgfleet._answer_mails({token}, '{{{fenced}}}', NULL);
             SELECT pgfleet._answer_batch('{{{token},{token}}}', '{{{id},{id}}}', '{{1,1}}', '{{NULL,NULL}}')"
        );
        sql.batch_execute(&rest).await.unwrap();
        let after: i64 = value(&sql, pages).await;
        sql.batch_execute("COMMIT").await.unwrap();
        after - before
    };
    sql.batch_execute("SELECT pgfleet.tell('job', 'x', '0'); ANALYZE pgfleet.stored_mail")
        .await
        .unwrap();
    pages_of_a_round().await;
    sql.batch_execute("SELECT count(pgfleet.tell('job', 'x', '0')) FROM generate_series(1, 6000)")
        .await
        .unwrap();
    // The mailbox takes about 40 pages of the index.
    let pages = pages_of_a_round().await;
    assert!((1..45).contains(&pages), "{pages}");
}

#[tokio::test]
async fn mail_that_the_databases_encoding_lacks_fails_no_other_in_its_batch() {
    let db = TestDb::new().await;
    let name = format!("{}_latin", db.name());
    let create = format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'");
    db.client().await.batch_execute(&create).await.unwrap();
    let url = format!("{}_latin", db.url());
    let echo = replica(&url, "a", LONG).worker_fn("job", async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<String>().await? {
            match &**mail.body() {
                "snow" => assert_invalid(mail.reply("雪").await, "LATIN1"),
                body => mail.reply(body).await?,
            }
        }
        Ok(())
    });
    let fleet = echo.start().await.unwrap();
    let keys = ["a", "b", "c"];
    fleet.send(Declare::many(keys.map(|key| Declare::new("job", key)))).await.unwrap();

    // The first ask is held up, so that the others go as one batch.
    let sql = connect(&url).await;
    sql.batch_execute("BEGIN; LOCK pgfleet.stored_mail IN SHARE MODE").await.unwrap();
    let ask = |key, body| fleet.addr().send(Ask::<String>::new("job", key, body));
    let first = ask("a", "first");
    crate::support::holder::until_blocked(&connect(&url).await).await;
    let (bad, good) = (ask("b", "雪"), ask("c", "é"));
    crate::support::fleet::status(&fleet).await;
    sql.batch_execute("COMMIT").await.unwrap();
    assert_invalid(bad.await.unwrap(), "LATIN1");
    assert_eq!([first.await.unwrap().unwrap(), good.await.unwrap().unwrap()], ["first", "é"]);
    let refused = ask("a", "snow").await.unwrap();
    assert!(matches!(&refused, Err(Error::Refused(why)) if why.contains("LATIN1")), "{refused:?}");
    fleet.shutdown().await.unwrap();
}
