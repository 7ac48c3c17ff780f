//! The tables that the replica's passes write, and the audit that each effect happened once.

use crate::database::Database;
use crate::wait::eventually;

/// No table of effects has a unique constraint, so only pgfleet can keep them right.
pub const TABLES: &str = "
    CREATE TABLE step (kind text, key text, slot oid, n bigint, token bigint, at timestamptz DEFAULT now());
    CREATE TABLE firing (key text, due timestamptz, token bigint, at timestamptz DEFAULT now());
    CREATE TABLE delivery (key text, id bigint, token bigint, at timestamptz DEFAULT now());
    CREATE TABLE letter (place serial, n bigint);
    CREATE VIEW effect AS
        SELECT kind, key, token, at FROM step
        UNION ALL SELECT 'schedule', key, token, at FROM firing
        UNION ALL SELECT 'cursor', key, token, at FROM delivery;

    CREATE TABLE outbox (
        id    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        xid   xid8 NOT NULL DEFAULT pg_current_xact_id(),
        topic text NOT NULL
    ) PARTITION BY RANGE (id);
    CREATE TABLE outbox_part PARTITION OF outbox DEFAULT;
    CREATE INDEX ON outbox (xid);
    GRANT INSERT ON step, firing, delivery, letter TO fleet_replica;
    GRANT USAGE ON letter_place_seq TO fleet_replica;
    GRANT SELECT ON outbox, outbox_id_seq TO fleet_replica;";

/// Adds one message that the cursors deliver, and one that their filter leaves out.
pub const PUBLISH: &str = "INSERT INTO outbox (topic) VALUES ('wanted'), ('other')";

const UNDELIVERED: &str = "
    SELECT split_part(w.key, '/', 1), o.id FROM pgfleet.worker w, outbox o WHERE w.kind = 'cursor' AND o.topic = 'wanted'
    EXCEPT SELECT key, id FROM delivery";

/// Each fault, with the query that finds it.
const FAULTS: [(&str, &str); 7] = [
    (
        "steps were lost or doubled",
        "SELECT kind, key, slot, count(*), max(n) FROM step GROUP BY kind, key, slot
         HAVING count(*) <> max(n) OR count(DISTINCT n) <> max(n)",
    ),
    (
        "checkpoints are not at the last step",
        "SELECT * FROM (SELECT kind, key, slot::integer, max(n) FROM step GROUP BY 1, 2, 3) steps
         FULL JOIN pgfleet.checkpoint USING (kind, key, slot)
         WHERE kind IN ('step', 'sql') AND value IS DISTINCT FROM to_jsonb(max)",
    ),
    (
        "tokens went back",
        "SELECT * FROM (SELECT *, lag(token) OVER (PARTITION BY kind, key, slot ORDER BY n) FROM step) steps
         WHERE token < lag",
    ),
    (
        // A schedule fires at each whole second after it was declared.
        "firings were lost or doubled",
        "SELECT * FROM (
             SELECT key, due, lag(due, 1, date_trunc('second', configured_at)) OVER (PARTITION BY key ORDER BY due)
             FROM firing JOIN pgfleet.worker USING (key) WHERE kind = 'schedule' AND poll_rate < '1 second'
         ) firings WHERE due - lag <> '1 second'",
    ),
    ("messages were skipped", UNDELIVERED),
    (
        "messages were delivered twice",
        "SELECT key, id FROM delivery GROUP BY key, id HAVING count(*) > 1",
    ),
    (
        "messages passed a filter that they do not match",
        "SELECT key, id FROM delivery JOIN outbox USING (id) WHERE topic <> 'wanted'",
    ),
];

/// Waits until a query for what is still wrong finds nothing.
pub async fn until_none(db: &Database, what: &str, sql: &str) {
    eventually(what, async || db.rows(sql).await, Vec::is_empty).await;
}

/// The database's time, as a literal for a query.
pub async fn now(db: &Database) -> String {
    db.value("SELECT quote_literal(now()) || '::timestamptz'").await
}

/// Waits until each row that a replica declared has committed a pass that began after this call.
/// It publishes a message, so that the cursors have something to commit.
pub async fn every_row_goes_on(db: &Database) {
    let now = now(db).await;
    db.execute(PUBLISH).await;
    let stalled = format!(
        "SELECT kind, key, state, last_error FROM pgfleet.worker_state w
         WHERE kind IN ('step', 'sql', 'schedule', 'cursor') AND poll_rate < '1 second'
           AND (kind, split_part(key, '/', 1)) NOT IN (SELECT kind, key FROM effect WHERE at > {now})"
    );
    until_none(db, "every row to commit", &stalled).await;
}

pub async fn cursors_catch_up(db: &Database) {
    until_none(db, "the cursors to deliver every message", UNDELIVERED).await;
}

pub async fn assert_exactly_once(db: &Database) {
    for (fault, sql) in FAULTS {
        let found = db.rows(sql).await;
        assert!(found.is_empty(), "{fault}: {found:#?}");
    }
}
