//! Sending mail, seeing it, and dealing with what was set aside.

use pgfleet::Tick;
use serde_json::Value;

use super::migrated;
use crate::support::cli::{fails, json, ok, run};
use crate::support::fleet::{LONG, replica};
use crate::support::wait::eventually;

#[tokio::test]
async fn ask_prints_only_the_reply_and_each_failure_has_its_exit_code() {
    let db = migrated().await;
    let url = db.url();
    ok(url, "declare echo x").await;
    fails(url, "ask echo x 1", 1, "nobody serves").await;
    let echo = replica(url, "a", LONG).worker_fn("echo", async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<Value>().await? {
            match mail.body().as_str() {
                Some("refuse") => mail.refuse("not \u{1b}[31mtoday").await?,
                Some("ignore") => {}
                _ => mail.reply(mail.body()).await?,
            }
        }
        Ok(())
    });
    let _fleet = echo.start().await.unwrap();

    let ran = run(url, r#"ask echo x {"a":[-1,"\u001b\u009b"]}"#).await;
    assert_eq!((ran.code, &*ran.out, &*ran.err), (0, "{\"a\": [-1, \"\\u001b\\u009b\"]}\n", ""));
    assert_eq!(ok(url, "ask echo x -5").await, "-5\n");
    fails(url, r#"ask echo x "refuse""#, 1, r"refused: not \u{1b}[31mtoday").await;
    fails(url, r#"ask echo x "ignore" --timeout 3s"#, 3, "may have taken effect").await;
    for command in ["ask", "tell"] {
        fails(url, &format!("{command} echo absent 1"), 1, "there is no row").await;
        fails(url, &format!("{command} echo x not-json"), 2, "not valid JSON").await;
    }
}

#[tokio::test]
async fn told_mail_is_listed_and_what_was_set_aside_is_sent_again_or_dropped() {
    let db = migrated().await;
    let url = db.url();
    ok(url, "declare job x").await;
    let told = run(url, r#"tell job x "hunter2""#).await;
    assert!(told.code == 0 && told.err.contains("unserved"), "{told:?}");
    let id = told.out.trim();
    let listed = json(url, "mail list --state waiting").await;
    assert!(listed[0]["id"] == id && listed[0]["age"].is_number(), "{listed}");
    assert!(!format!("{listed}{}", ok(url, "mail list").await).contains("hunter2"));
    assert_eq!(json(url, "mail list --bodies").await[0]["body"], "hunter2");
    ok(url, "tell job x null").await;

    let refusing = replica(url, "a", LONG).worker_fn("job", async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<Value>().await? {
            mail.refuse("no such device").await?;
        }
        Ok(())
    });
    let fleet = refusing.start().await.unwrap();
    let set_aside = async || ok(url, "mail list --kind job --state set_aside --bodies").await;
    let table = eventually("the refusals", set_aside, |table| table.lines().count() == 3).await;
    assert!(table.contains("no such device  \"hunter2\"") && table.contains("null"), "{table}");
    fleet.shutdown().await.unwrap();

    fails(url, "mail drop job x", 2, "required").await;
    assert_eq!(ok(url, &format!("mail resend job x {id}")).await, "sent again: 1 message\n");
    fails(url, &format!("mail resend job x {id}"), 1, "has no mail").await;
    assert_eq!(ok(url, "mail drop job x --all").await, "dropped: 1 message\n");
    assert_eq!(ok(url, &format!("mail drop job x {id}")).await, "dropped: 1 message\n");
    assert_eq!(ok(url, "mail list --json").await, "[]\n");
}

#[tokio::test]
async fn mail_is_delayed_named_cancelled_and_sent_once() {
    let db = migrated().await;
    let url = db.url();
    ok(url, "declare job x").await;
    let once = "tell job x 1 --at 2099-01-02T03:04:05+01:00 --idempotency-key k";
    assert_eq!(ok(url, once).await, ok(url, once).await);
    fails(url, "tell job x 2 --idempotency-key k", 1, "with another message").await;
    for body in [2, 3] {
        ok(url, &format!("tell job x {body} --after 14d --timer trial")).await;
    }
    let listed = json(url, "mail list --state delayed --bodies").await;
    assert_eq!(listed[0]["deliver_at"], "2099-01-02T02:04:05+00:00");
    assert!(
        listed[1]["timer"] == "trial" && listed[1]["body"] == 3 && listed[2].is_null(),
        "{listed}"
    );
    assert!(ok(url, "mail list").await.contains("in 13d"));

    fails(url, "tell job x 1 --at 2099-01-02T03:04:05", 2, "offset").await;
    fails(url, "tell job x 1 --at 2999-01-02T03:04:05Z", 2, "100 years").await;
    assert_eq!(ok(url, "cancel-timer job x trial").await, "cancelled 1 timer\n");
    fails(url, "cancel-timer job x trial", 1, "has no timer").await;

    ok(url, r#"declare report x --config {"cron":"@daily"}"#).await;
    for _ in 0..2 {
        ok(url, "fire report x --idempotency-key k").await;
    }
    assert_eq!(ok(url, "withdraw-firings report x").await, "withdrew 1 requested firing\n");
}
