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
