//! Replicas whose passes a test can act for, and passes that keep a ledger.

use std::sync::Arc;
use std::time::Duration;

use pgfleet::{BoxError, Builder, Declare, Fleet, Kind, Reconcile, RetryPolicy, Tick, Transaction};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_postgres::Client;

use super::db::TestDb;
use super::fleet::{LONG, replica, status, value};
use super::wait::{eventually, within};

/// Short enough to wait out, and long enough for a loaded machine to renew in time.
pub const SHORT: Duration = Duration::from_secs(3);

/// A replica of the kind `job`. Its passes hand their tick to the test, and last until they are
/// told to stop. The test may use the tick for longer, as a task that a pass spawned could.
pub struct Holder {
    pub fleet: Fleet,
    ticks: UnboundedReceiver<Tick>,
    exit: Arc<Mutex<()>>,
}

impl Holder {
    pub async fn start(builder: Builder) -> Self {
        let (hand_over, ticks) = unbounded_channel();
        let exit = Arc::new(Mutex::new(()));
        let shared = exit.clone();
        let builder = builder.worker_fn("job", move |tick: Tick| {
            let _ = hand_over.send(tick.clone());
            let exit = shared.clone();
            async move {
                let reason = tick.cancelled().await;
                drop(exit.lock().await);
                Err(reason.into())
            }
        });
        Self { fleet: builder.start().await.unwrap(), ticks, exit }
    }

    /// While the guard lives, passes go on although they were told to stop.
    pub async fn linger(&self) -> OwnedMutexGuard<()> {
        self.exit.clone().lock_owned().await
    }

    /// The replica `a`, once it runs the row `x`.
    pub async fn of_x(url: &str) -> (Self, Tick) {
        let mut holder = Self::start(replica(url, "a", LONG)).await;
        let tick = holder.run("x").await;
        (holder, tick)
    }

    /// Declares a row, and waits for the next pass.
    pub async fn run(&mut self, key: &str) -> Tick {
        self.fleet.send(job(key)).await.unwrap();
        self.tick().await
    }

    pub async fn tick(&mut self) -> Tick {
        within("a pass to begin", self.ticks.recv()).await.unwrap()
    }

    /// Whether no pass has begun since the last that the test took.
    pub fn is_quiet(&self) -> bool {
        self.ticks.is_empty()
    }
}

pub fn job(key: &str) -> Declare {
    Declare::new("job", key).poll_rate(Duration::from_millis(20))
}

/// Creates the table `ledger`, and returns a connection to check it with.
pub async fn ledger(db: &TestDb) -> Client {
    let sql = db.client().await;
    sql.batch_execute("CREATE TABLE ledger (key text, n bigint, token bigint)").await.unwrap();
    sql
}

pub async fn entries(sql: &Client) -> Vec<i64> {
    value(sql, "SELECT ARRAY(SELECT n FROM public.ledger ORDER BY n)").await
}

/// The tick's token. Calling `token()` would stop the pass from keeping its checkpoint in memory.
pub fn token_of(tick: &Tick) -> i64 {
    let fields = format!("{tick:?}");
    fields.rsplit("token: ").next().unwrap().split(',').next().unwrap().parse().unwrap()
}

pub async fn write(tx: &Transaction, tick: &Tick, n: i64) -> Result<(), BoxError> {
    let insert = "INSERT INTO public.ledger VALUES ($1, $2, $3)";
    tx.execute(insert, &[&tick.key(), &n, &token_of(tick)]).await?;
    Ok(())
}

/// An open transaction that has written `n` to the ledger.
pub async fn writing(tick: &Tick, n: i64) -> Transaction {
    let tx = tick.transaction().await.unwrap();
    write(&tx, tick, n).await.unwrap();
    tx
}

/// Adds the number after the checkpoint to the ledger, and saves it as the checkpoint.
pub async fn step(tick: Tick) -> Result<(), BoxError> {
    let next = tick.checkpoint::<i64>().await?.unwrap_or(0) + 1;
    let tx = tick.transaction().await?;
    write(&tx, &tick, next).await?;
    tx.save_checkpoint(&next).await?;
    Ok(tx.commit().await?)
}

/// The kind `job`, tried again soon after a failure.
pub fn impatient() -> Kind {
    let soon = Duration::from_millis(100);
    Kind::new("job").tick_retry(RetryPolicy::new(soon, soon))
}

/// Starts a replica whose passes each take a [`step`].
pub async fn stepping(builder: Builder) -> Fleet {
    builder.worker_fn(impatient(), step).start().await.unwrap()
}

/// Waits until the replica is declined, having seen every change so far.
pub async fn declined_again(fleet: &Fleet) {
    fleet.send(Reconcile).await.unwrap();
    let declines = async || status(fleet).await.claims_declined;
    let before = declines().await;
    eventually("a decline", declines, |&count| count > before).await;
}

/// Waits until so many rows have each taken a further step, and checks that no step so far was
/// skipped or taken twice.
pub async fn steps_go_on(sql: &Client, rows: i64) {
    let by_key = "SELECT key, max(n) AS n FROM public.ledger GROUP BY key";
    let before: serde_json::Value =
        value(sql, &format!("SELECT coalesce(jsonb_object_agg(key, n), '{{}}') FROM ({by_key}) l"))
            .await;
    let further = format!(
        "SELECT count(*) FROM ({by_key}) l WHERE n > coalesce(($1::jsonb ->> key)::bigint, 0)"
    );
    let look = async || sql.query_one(&further, &[&before]).await.unwrap().get::<_, i64>(0);
    eventually("rows to take a step", look, |&moved| moved >= rows).await;
    let broken = "SELECT ARRAY(SELECT key FROM public.ledger GROUP BY key
                               HAVING count(*) <> max(n) OR count(DISTINCT n) <> max(n))";
    assert_eq!(value::<Vec<String>>(sql, broken).await, [""; 0], "rows with a gap or a duplicate");
}

/// Waits until `condition` is true in SQL.
pub async fn until(sql: &Client, condition: &str) {
    let query = format!("SELECT coalesce(({condition}), false)");
    eventually(condition, async || value::<bool>(sql, &query).await, |&met| met).await;
}

/// Waits until a statement in this database waits for a lock.
pub async fn until_blocked(sql: &Client) {
    let waiting = "EXISTS (SELECT FROM pg_stat_activity
                           WHERE datname = current_database() AND wait_event_type = 'Lock')";
    until(sql, waiting).await;
}

/// Every claim and release so far, as in `a claimed, a expired`.
pub async fn history(sql: &Client) -> String {
    let events =
        "SELECT string_agg(replica || ' ' || event, ', ' ORDER BY at) FROM pgfleet.history";
    value(sql, events).await
}

/// Stores a report of so many failures under each claim on the rows whose keys are LIKE `key`.
pub async fn report_failures(sql: &Client, key: &str, failures: i64) {
    let report = "
        SELECT pgfleet._report(ARRAY[token], ARRAY[pgfleet._clock_micros()], ARRAY[$2::bigint], '{false}', '{disk full}',
                               '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '[]')
        FROM pgfleet.instance WHERE key LIKE $1";
    sql.execute(report, &[&key, &failures]).await.unwrap();
}
