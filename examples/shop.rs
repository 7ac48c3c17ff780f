//! A shop whose rows come and go by themselves. Each tenant in a table has a poller. A cart runs
//! only while it has mail, and a timer reminds the customer who has left one.

mod support;

use std::time::Duration;

use pgfleet::{Ask, BoxError, CancelTimer, Fleet, Kind, Tell, Tick};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::support::Database;

/// A real shop would keep a cart running for a minute, and remind its customer after a day.
const IDLE: Duration = Duration::from_millis(200);
const ABANDONED_AFTER: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
enum Command {
    Add(String),
    CheckOut,
    Remind,
}

/// Imports the tenant's next event. The checkpoint outlives the tenant's row in the table.
async fn poll(tick: Tick) -> Result<(), BoxError> {
    let event = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1; // stands in for a call to its API
    let tx = tick.transaction().await?;
    let insert = format!("INSERT INTO {}.imported VALUES ($1, $2)", tick.schema());
    tx.execute(&insert, &[&tick.key(), &event]).await?;
    tx.save_checkpoint(&event).await?;
    Ok(tx.commit().await?)
}

/// Each command, its timer and its effects commit together, exactly once.
async fn cart(tick: Tick) -> Result<(), BoxError> {
    let customer = tick.key();
    let email = format!("INSERT INTO {}.email VALUES ($1, $2, $3)", tick.schema());
    while let Some(mail) = tick.try_receive::<Command>().await? {
        let mut items: Vec<String> = tick.checkpoint().await?.unwrap_or_default();
        let tx = tick.transaction().await?;
        match mail.body() {
            Command::Add(item) => {
                items.push(item.clone());
                // This replaces the timer that the last item set.
                let remind = Tell::new("cart", customer, Command::Remind);
                tx.send(remind.after(ABANDONED_AFTER).timer("abandoned")).await?;
            }
            Command::CheckOut => {
                tx.send(CancelTimer::new("cart", customer, "abandoned")).await?;
                tx.execute(&email, &[&customer, &"receipt", &std::mem::take(&mut items)]).await?;
            }
            Command::Remind => {
                tx.execute(&email, &[&customer, &"reminder", &items]).await?;
            }
        }
        tx.save_checkpoint(&items).await?;
        mail.reply_in(&tx, &items).await?;
        tx.commit().await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let db = Database::open("shop")?;
    let schema = &db.schema;
    // A fleet with no kinds only sends, as a web server would.
    let web = Fleet::builder(&db.url).schema(schema).start().await?;
    let sql = web.pool().get().await?;
    sql.batch_execute(&format!(
        "SET search_path = {schema};
         CREATE TABLE tenant (name text PRIMARY KEY, poll_rate interval DEFAULT '200 ms');
         CREATE TABLE imported (tenant text, event bigint);
         CREATE TABLE email (customer text, subject text, items text[]);
         INSERT INTO tenant VALUES ('acme'), ('globex')"
    ))
    .await?;

    let replica = Fleet::builder(&db.url)
        .schema(schema)
        .worker_fn("poller", poll)
        .rows_from("poller", format!("SELECT name AS key, poll_rate FROM {schema}.tenant"))
        .worker_fn(Kind::new("cart").on_demand(IDLE), cart)
        .start()
        .await?;

    // The rest plays the tenants and the customers, and waits to see each result.
    let see = async |what: &str, condition: &str| -> Result<(), BoxError> {
        let deadline = Instant::now() + Duration::from_secs(30);
        while sql.query_opt(&format!("SELECT WHERE {condition}"), &[]).await?.is_none() {
            if Instant::now() > deadline {
                return Err(format!("this did not happen: {what}").into());
            }
            sleep(Duration::from_millis(20)).await;
        }
        println!("{what}");
        Ok(())
    };
    see("both tenants are polled", "(SELECT count(DISTINCT tenant) FROM imported) = 2").await?;
    sql.batch_execute("DELETE FROM tenant WHERE name = 'acme'").await?;

    // Nobody declares a cart. Ann's request is sent twice, as after a lost response.
    web.send(Tell::new("cart", "bob", Command::Add("coffee".into()))).await?;
    web.send(Tell::new("cart", "bob", Command::CheckOut)).await?;
    for _ in 0..2 {
        let add = Ask::new("cart", "ann", Command::Add("tea".into())).idempotency_key("request-1");
        let items: Vec<String> = web.ask(add).await?;
        println!("Ann's cart has {items:?}");
    }
    see("both idle carts are retired", "(SELECT count(*) FROM retired WHERE kind = 'cart') = 2")
        .await?;

    see("acme has left, and its poller is retired", "'acme' IN (SELECT key FROM retired)").await?;
    let of_acme = "FROM imported WHERE tenant = 'acme'";
    let before: i64 = sql.query_one(&format!("SELECT count(*) {of_acme}"), &[]).await?.get(0);
    sql.batch_execute("INSERT INTO tenant VALUES ('acme')").await?;
    let goes_on = format!("(SELECT count(*) > {before} AND count(*) = max(event) {of_acme})");
    see("acme is back, and no event was imported twice", &goes_on).await?;

    // Ann's timer has brought her cart back meanwhile.
    let emails = "ARRAY(SELECT concat_ws(' ', customer, subject, items) FROM email ORDER BY 1)";
    let expected = format!("{emails} = ARRAY['ann reminder {{tea}}', 'bob receipt {{coffee}}']");
    see("Ann is reminded of one tea, and Bob only gets his receipt", &expected).await?;

    replica.shutdown().await?;
    Ok(web.shutdown().await?)
}
