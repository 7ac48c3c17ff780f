//! No error, log line or event has a value or a secret in it.

use std::collections::BTreeMap;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::{Ask, BoxError, Claimed, Declare, Event, Events, Subscribe, Tick, Worker};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use crate::support::cli;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::holder::{Holder, until};
use crate::support::logs::Logs;
use crate::support::wait::within;

const SECRET: &str = "hunter2";

#[derive(Debug, Deserialize)]
#[expect(dead_code, reason = "it is only read to fail")]
struct Account {
    port: Option<u16>,
    plan: Option<Plan>,
    hooks: Option<Vec<Hook>>,
}

#[derive(Debug, Deserialize)]
enum Plan {
    Free,
}

/// Its error quotes what it was given, as those of many crates do.
#[derive(Debug)]
struct Hook;

impl<'de> Deserialize<'de> for Hook {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Err(serde::de::Error::custom(format!("{} has no scheme", String::deserialize(input)?)))
    }
}

impl Worker for Account {
    async fn tick(&mut self, _: Tick) -> Result<(), BoxError> {
        Ok(())
    }
}

#[track_caller]
fn assert_hides(text: &str, and_says: &str) {
    assert!(!text.contains(SECRET) && text.contains(and_says), "wanted {and_says:?} in {text}");
}

/// The first error of each of this many rows, by key.
async fn failures(events: &mut Events, rows: usize) -> BTreeMap<String, String> {
    let mut errors = BTreeMap::new();
    while errors.len() < rows {
        if let Event::Failed { key, error, .. } = within("a failure", events.recv()).await.unwrap()
        {
            errors.entry(key).or_insert(error);
        }
    }
    errors
}

#[tokio::test]
async fn a_value_of_the_wrong_type_is_named_by_its_field_and_never_quoted() {
    let db = TestDb::new().await;
    let build = |row: Claimed<Account>| async { Ok(row.config) };
    let mut holder = Holder::start(replica(db.url(), "a", LONG).worker("account", build)).await;
    let (tick, fleet) = (holder.run("x").await, &holder.fleet);
    let mut events = fleet.send(Subscribe).await.unwrap();
    for (wrong, says) in [
        (json!({"port": SECRET}), "`port`: invalid type: string, expected u16"),
        (json!({"plan": SECRET}), "`plan`: unknown variant, expected `Free`"),
        (json!({"hooks": [SECRET]}), "`hooks[0]`: *** has no scheme"),
        (json!(SECRET), "invalid type: string, expected struct Account"),
    ] {
        fleet.send(Declare::new("account", says).config(&wrong)).await.unwrap();
        let mut failed = BTreeMap::new();
        while !failed.contains_key(says) {
            failed = failures(&mut events, 1).await;
        }
        assert_hides(&failed[says], says);

        let tx = tick.transaction().await.unwrap();
        tx.save_checkpoint(&wrong).await.unwrap();
        let error = tx.checkpoint::<Account>().await.unwrap_err();
        assert_hides(&format!("{error} {error:?}"), says);
        drop(tx);

        let unreadable = fleet.addr().send(Ask::<()>::new("job", "x", &wrong));
        let answer = async {
            within("mail", tick.receive::<Account>()).await.unwrap().reply(&wrong).await.unwrap();
        };
        let (reply, ()) =
            tokio::join!(fleet.ask(Ask::<Account>::new("job", "x", json!({}))), answer);
        let error = reply.unwrap_err();
        assert_hides(&format!("{error} {error:?}"), says);
        let error = unreadable.await.unwrap().unwrap_err();
        assert_hides(&format!("{error} {error:?}"), says);
    }
}

#[tokio::test]
async fn a_cursor_quotes_neither_its_filter_nor_a_row() {
    let db = TestDb::new().await;
    let table = "CREATE TABLE event (id bigserial PRIMARY KEY, xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
                                     port text, tenant integer);
                 CREATE INDEX ON event (xid, id); INSERT INTO event (port) VALUES ('hunter2')";
    db.client().await.batch_execute(table).await.unwrap();
    let builder = replica(db.url(), "a", LONG)
        .worker("follow", cursor::worker(|_: Batch<Account>| async { Ok(()) }));
    let fleet = builder.start().await.unwrap();
    let mut events = fleet.send(Subscribe).await.unwrap();
    let filtered = Cursor::new("event").filter("tenant", SECRET);
    fleet.send(Declare::new("follow", "row").config(Cursor::new("event"))).await.unwrap();
    fleet.send(Declare::new("follow", "filter").config(&filtered)).await.unwrap();
    let errors = failures(&mut events, 2).await;
    assert_hides(&errors["row"], "`port`: invalid type: string, expected u16");
    assert_hides(&errors["filter"], "integer");
    assert_hides(&format!("{filtered:?}"), "tenant");
    fleet.shutdown().await.unwrap();
}

async fn leak(tick: Tick) -> Result<(), BoxError> {
    let tx = tick.transaction().await?;
    match tick.key() {
        "query" => {
            Err(format!("error sending request for url (https://api.test/v1?api_key={SECRET})"))?
        }
        "userinfo" => Err(format!("cannot clone https://{SECRET}@git.test/repo"))?,
        "password" => Err(format!("cannot reach host=db.test password={SECRET}"))?,
        "panic" => panic!("refused Authorization: Bearer {SECRET}"),
        "input" => tx.batch_execute(&format!("SELECT '{SECRET}'::integer")).await?,
        "detail" => {
            tx.batch_execute(&format!("INSERT INTO login VALUES ('{SECRET}', NULL)")).await?
        }
        "unwrap" => {
            tx.batch_execute(&format!("INSERT INTO login VALUES ('{SECRET}', NULL)")).await.unwrap()
        }
        _ => {
            tx.batch_execute(&format!("INSERT INTO login VALUES ('{SECRET}', 1), ('{SECRET}', 2)"))
                .await?;
            let error = tx.commit().await.unwrap_err();
            assert_hides(&format!("{error} {error:?}"), "duplicate key");
            Err(error)?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_secret_in_a_failure_is_masked_before_it_is_sent_logged_stored_or_shown() {
    let logs = Logs::capture();
    let db = TestDb::new().await;
    let sql = db.client().await;
    let table = "CREATE TABLE login (word text UNIQUE INITIALLY DEFERRED, n integer NOT NULL)";
    sql.batch_execute(table).await.unwrap();
    let fleet = replica(db.url(), "a", LONG).worker_fn("job", leak).start().await.unwrap();
    let mut events = fleet.send(Subscribe).await.unwrap();
    let rows = [
        ("query", "url (https://api.test/v1?api_key=***)"),
        ("userinfo", "https://***@git.test/repo"),
        ("password", "host=db.test password=***"),
        ("panic", "panicked: refused Authorization: ***"),
        ("input", "invalid input syntax for type integer"),
        ("detail", "violates not-null constraint"),
        ("unwrap", "detail: Some(***)"),
        ("commit", "the transaction was aborted: duplicate key"),
    ];
    fleet.send(Declare::many(rows.map(|(key, _)| Declare::new("job", key)))).await.unwrap();
    let errors = failures(&mut events, rows.len()).await;
    until(&sql, "(SELECT count(DISTINCT key) FROM pgfleet.run WHERE error IS NOT NULL) = 8").await;
    let stored = "SELECT string_agg(last_error, ' ') FROM pgfleet.worker_state";
    let stored: String = value(&sql, stored).await;
    let shown = cli::ok(db.url(), "runs --json").await;
    let logged = format!("{:?}", logs.containing("a pass failed"));
    for (key, says) in rows {
        for text in [&errors[key], &stored, &shown, &logged] {
            assert_hides(text, says);
        }
    }
    fleet.shutdown().await.unwrap();
}
