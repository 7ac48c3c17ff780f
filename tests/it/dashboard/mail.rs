//! Mail, timers and a cursor's bad rows, and what can be done with them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::{Declare, Fleet, Kind, RetryPolicy, Tell};
use serde_json::Value;
use tokio_postgres::Client;

use super::{ROW, everything, fresh, one_row, serve};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::until;
use crate::support::http::{Reply, get, hidden_fields, post, submit};
use crate::support::wait::{eventually, eventually_eq};

const SET_ASIDE: &str = "UPDATE pgfleet.stored_mail SET state = 'set_aside', set_aside_at = clock_timestamp(), refusal = repeat('long ', 300) || 'end'";

async fn bodies(sql: &Client, state: &str) -> String {
    value(sql, &format!("SELECT coalesce(string_agg(body::text, ' ' ORDER BY id), '') FROM pgfleet.mail WHERE state = '{state}'")).await
}

#[tokio::test]
async fn a_row_counts_its_mail_by_state_and_lists_its_timers_by_due_time() {
    let (db, fleet) = one_row().await;
    let send = format!(
        "SELECT pgfleet.tell('sync', 'x', to_jsonb(n)) FROM generate_series(1, 40) n; {SET_ASIDE} WHERE body <= '3'"
    );
    db.client().await.batch_execute(&send).await.unwrap();
    for hours in (1..=30).rev() {
        fleet
            .send(
                Tell::new("sync", "x", 0)
                    .after(Duration::from_secs(hours * 3600))
                    .timer(format!("in-{hours}h")),
            )
            .await
            .unwrap();
    }
    let page = fresh(&fleet, ROW).await;
    for text in [
        r#"Set aside <span class="badge warn">3<"#,
        r#"Waiting mail <span class="badge">37<"#,
        ">30<",
        "long end",
        "in-1h",
        "in-5h",
    ] {
        page.assert(200, text);
    }
    assert!(!page.body.contains("in-6h"), "{page:?}");

    let first = fresh(&fleet, "/mail?kind=sync&key=x&state=delayed").await;
    let next = first
        .body
        .split(r#"rel="next" href=""#)
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .replace("&amp;", "&");
    let second = fresh(&fleet, &format!("/{next}")).await;
    first.assert(200, "in-25h");
    second.assert(200, "5 messages on this page");
    second.assert(200, "in-26h");
}

#[tokio::test]
async fn only_the_mail_that_was_seen_is_dropped() {
    let (db, fleet) = one_row().await;
    let (sql, app) = (db.client().await, serve(&fleet, everything()).await);
    let send = format!(
        "SELECT pgfleet.tell('sync', 'x', to_jsonb(n)) FROM generate_series(1, 4) n; {SET_ASIDE} WHERE body <= '3'"
    );
    sql.batch_execute(&send).await.unwrap();
    let id: i64 = value(&sql, "SELECT id FROM pgfleet.mail WHERE body = '1'").await;
    let [resend, drop] = ["resend", "drop"].map(|verb| format!("/{verb}?kind=sync&key=x&id={id}"));

    let form = get(app, &drop).await;
    form.assert(200, "long end</p><pre>1</pre>");
    let without_secrets = serve(&fleet, everything().show_secrets(false)).await;
    assert!(!get(without_secrets, &drop).await.body.contains("long end"));
    let form = hidden_fields(&form);
    submit(app, &resend, "").await.assert_done("resent");
    post(app, &drop, &form).await.assert(409, "is now “waiting in the mailbox”");
    assert_eq!(bodies(&sql, "waiting").await, "1 4");
    submit(app, &drop, "").await.assert_done("dropped");
    get(app, &resend).await.assert(200, "has been answered or dropped");

    let all = "/drop?kind=sync&key=x";
    let form = hidden_fields(&get(app, all).await);
    sql.batch_execute(&format!("{SET_ASIDE} WHERE body = '4'")).await.unwrap();
    let asked = post(app, all, &form).await;
    asked.assert(409, "is now “3 messages");
    assert_eq!(bodies(&sql, "set_aside").await, "2 3 4");
    post(app, all, &hidden_fields(&asked)).await.assert_done("dropped");
    assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.mail").await, 0);
}

#[tokio::test]
async fn a_flood_of_set_aside_mail_hides_no_row_and_a_count_that_stopped_says_so() {
    let (db, fleet) = one_row().await;
    let sql = db.client().await;
    let flood = |keys: &str, each: u32| {
        format!(
            "INSERT INTO pgfleet.stored_mail (worker_id, id, state, body, set_aside_at, refusal)
             SELECT id, {each} * 100 + n, 'set_aside', '0', now(), 'no' FROM pgfleet.worker, generate_series(1, {each}) n WHERE key LIKE '{keys}'"
        )
    };
    fleet
        .send(Declare::many((1..=5).map(|n| Declare::new("inbox", format!("box-{n}")))))
        .await
        .unwrap();
    sql.batch_execute(&flood("box-_", 2100)).await.unwrap();
    let overview = fresh(&fleet, "/overview").await;
    overview.assert(200, "10,500 messages were set aside");
    assert_eq!(overview.body.matches("2,100 messages").count(), 5);

    sql.batch_execute(&flood("box-1", 9000)).await.unwrap();
    fresh(&fleet, "/overview").await.assert(200, "At least 18,400 messages");
    fresh(&fleet, "/row?kind=inbox&key=box-1").await.assert(200, "at least 10,000");
}

/// A cursor of two shards on the rows 1 to 3, which all have one shard value. It fails on row 2 until it is mended.
async fn failing_cursor(db: &TestDb, is_mended: Arc<AtomicBool>) -> Fleet {
    let tables = "CREATE TABLE event (id bigserial PRIMARY KEY, xid xid8 NOT NULL DEFAULT pg_current_xact_id(), account integer NOT NULL DEFAULT 1);
                  CREATE INDEX ON event (xid); INSERT INTO event SELECT FROM generate_series(1, 3);
                  CREATE TABLE handled (turn serial, id bigint)";
    db.client().await.batch_execute(tables).await.unwrap();
    let handle = move |batch: Batch<Value>| {
        let is_mended = is_mended.load(Relaxed);
        async move {
            for id in batch.rows().iter().filter_map(|row| row["id"].as_i64()) {
                if id == 2 && !is_mended {
                    return Err("no such account".into());
                }
                batch
                    .transaction()
                    .await?
                    .execute("INSERT INTO handled (id) VALUES ($1)", &[&id])
                    .await?;
            }
            Ok(())
        }
    };
    let soon = Duration::from_millis(200);
    let kind =
        Kind::new("project").tick_retry(RetryPolicy::new(soon, soon)).start_window(Duration::ZERO);
    let fleet =
        replica(db.url(), "a", LONG).worker(kind, cursor::worker(handle)).start().await.unwrap();
    let shard = |index| {
        Declare::new("project", format!("sums/{index}"))
            .config(Cursor::new("event").shard("account", index, 2))
    };
    fleet.send(Declare::many((0..2).map(shard))).await.unwrap();
    fleet
}

#[tokio::test]
async fn a_cursors_bad_row_is_set_aside_and_sent_again_and_the_cursor_is_rewound_once() {
    let (db, is_mended) = (TestDb::new().await, Arc::<AtomicBool>::default());
    let (sql, fleet) = (db.client().await, failing_cursor(&db, is_mended.clone()).await);
    let app = serve(&fleet, everything()).await;
    let handled = async || {
        value::<String>(
            &sql,
            "SELECT coalesce(string_agg(id::text, ' ' ORDER BY turn), '') FROM handled",
        )
        .await
    };
    until(&sql, "SELECT bool_or(last_error LIKE '%set-aside%') FROM pgfleet.worker_state").await;
    let key: String =
        value(&sql, "SELECT key FROM pgfleet.worker_state WHERE state = 'failing'").await;
    let at = |verb: &str| format!("/{verb}?kind=project&key={key}");

    fresh(&fleet, &at("row")).await.assert(200, "Table row 2 blocks this row");
    get(app, &(at("set_aside") + "&id=3")).await.assert(200, "does not fail on that");
    submit(app, &(at("set_aside") + "&id=2"), "").await.assert_done("set_aside");
    let both = |page: &Reply| page.body.contains("it waits behind an earlier row");
    let page = eventually("both copies", async || fresh(&fleet, &at("row")).await, both).await;
    page.assert(200, "no such account");
    page.assert(200, "&quot;account&quot;:1");
    assert_eq!(
        (page.body.matches(">Resend…").count(), page.body.matches(">Drop…").count()),
        (1, 2)
    );

    is_mended.store(true, Relaxed);
    submit(app, &at("resend"), "").await.assert_done("resent");
    eventually_eq("the rows", &handled, "1 2 3").await;

    submit(app, &at("rewind"), "after_id=1%2C000").await.assert(400, "is no id");
    let (own, colleagues) = (
        hidden_fields(&get(app, &at("rewind")).await),
        hidden_fields(&get(app, &at("rewind")).await),
    );
    post(app, &at("rewind"), &format!("{own}&after_id=1")).await.assert_done("rewound");
    eventually_eq("the rows", &handled, "1 2 3 2 3").await;
    assert_eq!(post(app, &at("rewind"), &format!("{own}&after_id=1")).await.status, 303);
    post(app, &at("rewind"), &colleagues).await.assert(409, "Last rewound");

    sql.batch_execute("DELETE FROM event WHERE id < 3").await.unwrap();
    let refused = submit(app, &at("rewind"), "").await;
    refused.assert(409, "tick the box");
    post(app, &at("rewind"), &(hidden_fields(&refused) + "&despite_pruning=on"))
        .await
        .assert_done("rewound");
    eventually_eq("the rows", &handled, "1 2 3 2 3 3").await;
}
