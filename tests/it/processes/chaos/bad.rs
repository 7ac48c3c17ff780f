//! The bad mail and bad rows of a chaos run. Each event goes to a sharded cursor, and some are also mail. Both fail
//! on every seventh until an operator, who finds it set aside, mends it and sends it again.

use std::time::Duration;

use pgfleet::cursor::{self, Batch, Cursor};
use pgfleet::{BoxError, Builder, Declare, Kind, Tick, Transaction};
use tokio_postgres::{Client, NoTls};

use super::mail::pause;
use crate::support::fleet::value;
use crate::support::wait::eventually;

pub const TABLES: &str = "
    ALTER TABLE event ADD account bigint GENERATED ALWAYS AS (n % 5) STORED;
    CREATE TABLE mended (kind text, n bigint, reason text, PRIMARY KEY (kind, n));
    CREATE TABLE retried (count bigint);
    CREATE TABLE taken (place bigint, kind text, n bigint);
    CREATE FUNCTION tell_event() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pgfleet.tell('bad-mail', 'bad', to_jsonb(NEW.n)); RETURN NULL; END $$;
    CREATE TRIGGER tell_event AFTER INSERT ON event FOR EACH ROW WHEN (NEW.n % 5 = 0) EXECUTE FUNCTION tell_event()";

/// It divides by zero, and so aborts the transaction.
const TAKE: &str = "
    INSERT INTO taken SELECT (SELECT coalesce(max(place), 0) + 1 FROM taken WHERE kind = $1 AND n % 5 = $2::bigint % 5), $1::text,
        $2 / ($2 % 7 <> 0 OR EXISTS (SELECT FROM mended WHERE kind = $1 AND n = $2))::integer";

/// It also asks for another try at whatever is taken to have killed its holders, as the faults kill many.
const MEND: &str = "
    INSERT INTO mended SELECT kind, coalesce((body ->> 'row')::jsonb -> 'n', body)::bigint, reason FROM pgfleet.mail
    WHERE state = 'set_aside' AND tries > 0 ON CONFLICT DO NOTHING;
    SELECT pgfleet.resend_mail(kind, key) FROM pgfleet.worker_state WHERE kind LIKE 'bad-%';
    INSERT INTO retried SELECT pgfleet.resend_mail(kind, key, m.id)
    FROM pgfleet.stored_mail m JOIN pgfleet.worker w ON w.id = worker_id WHERE crashes > 1 AND state <> 'set_aside'";

#[derive(serde::Deserialize)]
struct Event {
    n: i64,
}

pub fn rows() -> impl Iterator<Item = Declare> {
    let shards = Cursor::new("event").batch_size(10).shards("bad-cursor", "bad", "account", 2);
    shards.chain([Declare::new("bad-mail", "bad")])
}

pub fn register(builder: Builder) -> Builder {
    let kind = |name| Kind::new(name).set_aside_after(1);
    builder.worker_fn(kind("bad-mail"), receive).worker(kind("bad-cursor"), cursor::worker(project))
}

async fn take(tx: &Transaction, tick: &Tick, n: i64) -> Result<(), BoxError> {
    tx.execute(TAKE, &[&tick.kind(), &n]).await?;
    pause().await;
    Ok(())
}

async fn receive(tick: Tick) -> Result<(), BoxError> {
    let (mails, tx) = (tick.try_receive_many::<i64>(4).await?, tick.transaction().await?);
    for mail in &mails {
        take(&tx, &tick, *mail.body()).await?;
        mail.done_in(&tx).await?;
    }
    Ok(tx.commit().await?)
}

async fn project(batch: Batch<Event>) -> Result<(), BoxError> {
    for event in batch.rows() {
        take(batch.transaction().await?, batch.tick(), event.n).await?;
    }
    Ok(())
}

/// Plays the operator, whenever the server is up.
pub async fn operate(url: String) {
    loop {
        tokio::time::sleep(Duration::from_millis(700)).await;
        if let Ok((client, connection)) = tokio_postgres::connect(&url, NoTls).await {
            tokio::spawn(connection);
            let _ = client.batch_execute(MEND).await;
        }
    }
}

/// Waits until all is taken, and checks it.
pub async fn audit(sql: &Client) {
    let count =
        async |rows: &str| value::<i64>(sql, &format!("SELECT count(*) FROM ({rows}) found")).await;
    let all = "SELECT kind, n FROM event, unnest('{bad-mail,bad-cursor}'::text[]) kind WHERE kind = 'bad-cursor' OR n % 5 = 0";
    let (owed_rows, mut owed) = (format!("{all} EXCEPT SELECT kind, n FROM taken"), i64::MAX);
    while owed > 0 {
        owed = eventually(
            "fewer bad rows and mails",
            async || count(&owed_rows).await,
            |now| *now < owed,
        )
        .await;
    }
    let doubled = count(&format!("SELECT kind, n FROM taken EXCEPT ALL {all}")).await;
    let out_of_order = "SELECT FROM (SELECT n, lag(n) OVER (PARTITION BY n % 5 ORDER BY place) AS earlier
                                     FROM taken WHERE kind = 'bad-cursor') pairs WHERE n <= earlier";
    let replayed = [
        count("SELECT FROM mended WHERE kind = 'bad-mail'").await,
        count("SELECT FROM mended WHERE kind = 'bad-cursor'").await,
    ];
    let good = "SELECT ARRAY(SELECT reason FROM mended WHERE n % 7 <> 0)";
    let good: Vec<String> = value(sql, good).await;
    println!(
        "{replayed:?} mails and rows were set aside and replayed, and of those were good: {good:?}"
    );
    println!("{} others were taken to have killed their holders", count("TABLE retried").await);
    assert_eq!((doubled, count(out_of_order).await), (0, 0));
    assert!(good.iter().all(|why| why.contains("replicas have died")) && !replayed.contains(&0));
}
