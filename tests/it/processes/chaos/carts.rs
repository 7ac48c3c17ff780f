//! The on-demand rows of a chaos run, with their timers and idempotency keys. Every replica sends to
//! them from transactions that also record what was sent, and the server's commit timestamps judge it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pgfleet::{Ask, BoxError, Builder, CancelTimer, Fleet, Kind, Retire, Tell, Tick};
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use super::TTL;
use super::mail::pause;
use crate::support::fleet::value;
use crate::support::holder::token_of;

const KIND: &str = "cart";

/// `what` is the name of a [`Deed`]. `count` is its answer, and `saw` is when the last earlier
/// deed to the same timer that it could see had committed.
pub const TABLES: &str = "
    CREATE TABLE cart_deed (what text, key text, id bigint, timer text, due timestamptz, count bigint, saw timestamptz);
    CREATE TABLE cart_answer (key text, id bigint, place bigint, taken_at timestamptz);
    CREATE TABLE cart_reply (key text, id bigint, place bigint);
    CREATE TABLE cart_stranded (key text);
    CREATE TABLE cart_move (operation text);
    CREATE FUNCTION note_move() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO public.cart_move VALUES (TG_OP); RETURN NULL; END $$;
    CREATE TRIGGER note_move AFTER INSERT OR DELETE ON pgfleet.retired_worker FOR EACH ROW EXECUTE FUNCTION note_move();
    GRANT EXECUTE ON FUNCTION pgfleet.cancel_timer TO PUBLIC;

    CREATE VIEW deed AS SELECT *, pg_xact_commit_timestamp(xmin) AS at FROM cart_deed;
    CREATE VIEW answer AS SELECT *, pg_xact_commit_timestamp(xmin) AS at FROM cart_answer;
    CREATE VIEW sent_once AS SELECT DISTINCT key, id FROM deed WHERE what IN ('Tell', 'TellWithKey', 'SetTimer');
    -- A cancellation that found nothing ends only the timers that it could see.
    CREATE VIEW ended_timer AS
    SELECT timer.key, timer.id, later.what, later.count, later.at FROM deed timer JOIN deed later USING (key, timer)
    WHERE timer.what = 'SetTimer' AND CASE later.count WHEN 0 THEN timer.at <= later.saw ELSE timer.at < later.at END;
    CREATE VIEW first_end AS SELECT DISTINCT ON (key, id) * FROM ended_timer WHERE count > 0 ORDER BY key, id, at";

/// Later mail would bring such a row back, so each sender looks first. One in `summons` is being looked for.
const NOTE_STRANDED: &str = "
    SET LOCAL idle_in_transaction_session_timeout = '2s';
    INSERT INTO cart_stranded SELECT key FROM pgfleet.retired_worker r
    WHERE EXISTS (SELECT FROM pgfleet.stored_mail WHERE worker_id = r.id AND state = 'waiting' AND asker IS NULL)
      AND id NOT IN (TABLE pgfleet.summons)";

const RECORD_ANSWER: &str = "
    WITH entry AS (INSERT INTO ledger (key, n, token) VALUES ($1, $2, $3))
    INSERT INTO cart_answer VALUES ($1, $4, $2, $5)";

/// What must never happen, each with a query for the times that it did.
const WRONGS: [(&str, &str); 8] = [
    (
        "lost",
        "TABLE sent_once EXCEPT SELECT key, id FROM answer EXCEPT SELECT key, id FROM first_end
         EXCEPT SELECT key, body::bigint FROM pgfleet.mail WHERE kind = 'cart' AND state IN ('waiting', 'delayed')",
    ),
    ("doubled", "SELECT FROM answer GROUP BY key, id HAVING count(*) > 1"),
    // Asks are sent from no transaction, and only they have ids below 0.
    ("never sent", "SELECT key, id FROM answer WHERE id > 0 EXCEPT TABLE sent_once"),
    ("early", "SELECT FROM answer JOIN deed USING (key, id) WHERE taken_at < due"),
    ("answered after their end", "SELECT FROM answer JOIN ended_timer USING (key, id) WHERE answer.at > ended_timer.at"),
    (
        "cancelled after their answer",
        "SELECT FROM answer JOIN first_end USING (key, id) WHERE what = 'CancelTimer'",
    ),
    ("wrong replies", "TABLE cart_reply EXCEPT SELECT key, id, place FROM answer"),
    ("stranded", "TABLE cart_stranded"),
];

/// What a run must have had, in the same way.
const EVENTS: [(&str, &str); 8] = [
    ("timers answered", "SELECT FROM answer JOIN deed USING (key, id) WHERE what = 'SetTimer'"),
    (
        "timers replaced",
        "SELECT key, id FROM first_end WHERE what = 'SetTimer' EXCEPT SELECT key, id FROM answer",
    ),
    ("timers cancelled", "SELECT FROM first_end WHERE what = 'CancelTimer'"),
    (
        "tells repeated",
        "SELECT FROM deed WHERE what = 'TellWithKey' GROUP BY key, id HAVING count(*) > 1",
    ),
    ("asks repeated", "SELECT FROM cart_reply GROUP BY key, id HAVING count(*) > 1"),
    ("rows retired by hand", "SELECT FROM deed WHERE what = 'Retire' AND count > 0"),
    (
        "rows retired when idle",
        "SELECT FROM cart_move WHERE operation = 'INSERT' OFFSET (SELECT count(*) FROM deed WHERE what = 'Retire' AND count > 0)",
    ),
    ("rows brought back", "SELECT FROM cart_move WHERE operation = 'DELETE'"),
];

pub fn register(builder: Builder) -> Builder {
    builder.worker_fn(Kind::new(KIND).on_demand(Duration::from_millis(200)), take)
}

/// The ledger's audit shows that a row goes on from its checkpoint after each retirement.
async fn take(tick: Tick) -> Result<(), BoxError> {
    while let Some(mail) = tick.try_receive::<i64>().await? {
        let taken_at = SystemTime::now();
        let tx = tick.transaction().await?;
        let place = tx.checkpoint::<i64>().await?.unwrap_or(0) + 1;
        tx.execute(RECORD_ANSWER, &[&tick.key(), &place, &token_of(&tick), mail.body(), &taken_at])
            .await?;
        tx.save_checkpoint(&place).await?;
        mail.reply_in(&tx, place).await?;
        pause().await;
        tx.commit().await?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Deed {
    Tell,
    TellWithKey,
    AskWithKey,
    SetTimer,
    CancelTimer,
    Retire,
}

/// Goes on for as long as the process lives. Any deed may fail, as the server may be down.
pub async fn send(fleet: Fleet) {
    use Deed::*;
    let deeds = [Tell, TellWithKey, AskWithKey, SetTimer, SetTimer, CancelTimer, Retire];
    loop {
        sleep(Duration::from_millis(rand::random_range(0..400))).await;
        let _ = timeout(2 * TTL, act(&fleet, deeds[rand::random_range(0..deeds.len())])).await;
    }
}

async fn act(fleet: &Fleet, deed: Deed) -> Result<(), BoxError> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() as i64;
    // Each cart is busy for four seconds, and then left alone for six.
    let key = format!("cart-{}", (now / 2 + rand::random_range(0..2)) % 5);
    // Many senders pick the same one, also once its cart has been retired and has come back.
    let shared_id = now / 15 * 2 + rand::random_range(0..2);
    let mut client = fleet.pool().get().await?;
    let tx = client.transaction().await?;
    tx.batch_execute(NOTE_STRANDED).await?;

    let (mut id, mut timer, mut due) = (rand::random_range(1..i64::MAX), None, None);
    let mut saw = None::<SystemTime>;
    let count = match deed {
        Deed::Tell => fleet.send_in(&*tx, Tell::new(KIND, &key, id)).await?,
        Deed::TellWithKey => {
            id = shared_id;
            fleet.send_in(&*tx, Tell::new(KIND, &key, id).idempotency_key(id.to_string())).await?
        }
        Deed::AskWithKey => {
            tx.commit().await?;
            id = -shared_id;
            let ask = Ask::new(KIND, &key, id).idempotency_key(id.to_string()).timeout(TTL / 2);
            let place: i64 = fleet.ask(ask).await?;
            client
                .execute("INSERT INTO cart_reply VALUES ($1, $2, $3)", &[&key, &id, &place])
                .await?;
            return Ok(());
        }
        Deed::SetTimer => {
            // Some come due amid the other deeds, and some when the cart has been retired.
            let longest = if rand::random_ratio(1, 3) { 6000 } else { 500 };
            let at = *due
                .insert(SystemTime::now() + Duration::from_millis(rand::random_range(0..longest)));
            fleet
                .send_in(&*tx, Tell::new(KIND, &key, id).at(at).timer(*timer.insert("expire")))
                .await?
        }
        Deed::CancelTimer => {
            let last = "SELECT max(at) FROM deed WHERE key = $1 AND what = 'SetTimer'";
            saw = tx.query_one(last, &[&key]).await?.get(0);
            fleet.send_in(&*tx, CancelTimer::new(KIND, &key, *timer.insert("expire"))).await?
        }
        Deed::Retire => fleet.send_in(&*tx, Retire::new(KIND, &key).if_exists()).await?,
    };
    let (record, what) =
        ("INSERT INTO cart_deed VALUES ($1, $2, $3, $4, $5, $6, $7)", format!("{deed:?}"));
    tx.execute(record, &[&what, &key, &id, &timer, &due, &i64::try_from(count)?, &saw]).await?;
    pause().await;
    if rand::random_ratio(1, 6) { Ok(tx.rollback().await?) } else { Ok(tx.commit().await?) }
}

/// How often each thing happened, by name.
#[derive(Debug)]
pub struct Counts(Vec<(&'static str, i64)>);

impl Counts {
    pub async fn of_wrongs(sql: &Client) -> Self {
        Self::of(sql, &WRONGS).await
    }

    pub async fn of_events(sql: &Client) -> Self {
        Self::of(sql, &EVENTS).await
    }

    async fn of(sql: &Client, queries: &[(&'static str, &str)]) -> Self {
        let mut counts = Vec::new();
        for (name, rows) in queries {
            counts.push((*name, value(sql, &format!("SELECT count(*) FROM ({rows}) found")).await));
        }
        Self(counts)
    }

    pub fn has_none(&self) -> bool {
        self.0.iter().all(|(_, count)| *count == 0)
    }

    pub fn has_each(&self) -> bool {
        self.0.iter().all(|(_, count)| *count > 0)
    }
}
