//! Beside a replica of version 0.1.0, which these tests play by calling the functions that it calls.

use tokio::time::Instant;

use super::*;

struct OldReplica<'a> {
    sql: &'a Client,
    lease: i64,
}

impl<'a> OldReplica<'a> {
    async fn join(sql: &'a Client) -> Self {
        let join = "SELECT new_id FROM pgfleet._join('old', '', '{sync}', '{}', 300000000, NULL)";
        let lease: i64 = value(sql, join).await;
        sql.execute("SELECT pgfleet._claim_manager($1)", &[&lease]).await.unwrap();
        Self { sql, lease }
    }

    /// The keys in its listing of these ids, or of every row for `NULL`.
    async fn lists(&self, ids: &str) -> String {
        let rows = format!("pgfleet._rows({}, {ids}, 0, 100, 1000000)", self.lease);
        lines(self.sql, &format!("SELECT key AS line FROM {rows}")).await
    }

    /// Calls `_find_free` or `_claim` for every row, listed or not, as if all were overdue.
    fn asking(&self, function: &str) -> String {
        let overdue = "ARRAY(SELECT true FROM pgfleet.worker WHERE kind = 'sync')";
        format!("pgfleet.{function}({}, 0, {EVERY_ID}, {overdue}, '{{}}')", self.lease)
    }

    async fn renew_and_claim(&self) {
        let calls =
            format!("SELECT pgfleet._renew({}); SELECT {}", self.lease, self.asking("_claim"));
        self.sql.batch_execute(&calls).await.unwrap();
    }
}

const EVERY_ID: &str = "ARRAY(SELECT id FROM pgfleet.worker WHERE kind = 'sync' ORDER BY id)";

const COUNTS: &str = "SELECT name || ' ' || instances AS line FROM pgfleet.replica";

#[tokio::test]
async fn an_old_replica_neither_sees_nor_gets_a_row_that_requires_labels() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let control = Fleet::builder(db.url()).start().await.unwrap();
    let in_eu = |key| Declare::new("sync", key).requires([("region", "eu")]);
    let rows = [
        in_eu("each").target(pgfleet::Target::NoLimit),
        in_eu("eu"),
        Declare::new("sync", "plain").weight(7),
    ];
    control.send(Declare::many(rows)).await.unwrap();
    let old = OldReplica::join(&sql).await;
    assert_eq!(old.lists("NULL").await, "plain");
    assert_eq!(old.lists(EVERY_ID).await, "plain");
    let free = old.asking("_find_free");
    let free = format!("SELECT key AS line FROM pgfleet.worker, {free} WHERE id = ANY (free)");
    assert_eq!(lines(&sql, &free).await, "plain");
    old.renew_and_claim().await;
    assert_eq!(lines(&sql, PLACES).await, "each missing_labels, eu missing_labels, plain old");
    assert_eq!(lines(&sql, WEIGHTS).await, "old 7");

    // It stops a row that has left its listing.
    control.send(in_eu("plain")).await.unwrap();
    assert_eq!(old.lists(EVERY_ID).await, "");
    shut_down([control]).await;
}

#[tokio::test]
async fn balance_goes_by_count_until_the_old_replica_has_gone() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let a = idling(balancing(&db, "a"), "sync").await;
    a.send(Declare::new("sync", "heavy").weight(100)).await.unwrap();
    a.send(rows("", 9, |row| row)).await.unwrap();
    until(&sql, COUNTS, "a 10").await;
    let old = OldReplica::join(&sql).await;
    let counts = async || {
        old.renew_and_claim().await;
        lines(&sql, COUNTS).await
    };
    eventually_eq("the counts", &counts, "a 5, old 5").await;
    let end = Instant::now() + TTL;
    while Instant::now() < end {
        assert_eq!(counts().await, "a 5, old 5");
        sleep(Duration::from_millis(200)).await;
    }
    assert_eq!(claims(&sql).await, 15);

    let b = idling(balancing(&db, "b"), "sync").await;
    sql.execute("SELECT pgfleet._leave($1)", &[&old.lease]).await.unwrap();
    until(&sql, "SELECT weight ->> 'sync' AS line FROM pgfleet.replica", "100, 9").await;
    shut_down([a, b]).await;
}

#[tokio::test]
async fn labels_and_ceilings_hold_beside_an_old_replica() {
    let db = TestDb::new().await;
    let sql = db.client().await;
    let eu = steady(&db, "eu").label("region", "eu");
    let eu = idling(eu, Kind::new("sync").max_weight(3)).await;
    let old = OldReplica::join(&sql).await;
    eu.send(rows("eu", 4, |row| row.requires([("region", "eu")]))).await.unwrap();
    until(&sql, COUNTS, "eu 3, old 0").await;
    eu.send(rows("plain", 4, |row| row)).await.unwrap();
    stays_still(&sql).await;
    old.renew_and_claim().await;
    assert_eq!(lines(&sql, COUNTS).await, "eu 3, old 4");
    let waiting = "SELECT wait_reason AS line FROM pgfleet.worker_state";
    assert_eq!(lines(&sql, waiting).await, "no_room");
    shut_down([eu]).await;
}
