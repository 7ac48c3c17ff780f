//! The errors that older formats stored.

use pgfleet::Fleet;

use crate::support::backup::{FORMAT_1, FORMAT_2};
use crate::support::db::TestDb;
use crate::support::logs::Logs;

/// What was stored, and what is left of it.
const ERRORS: [(&str, &str); 10] = [
    ("url (https://api.test/v1?api_key=hunter2): timed out", "url (https://*** timed out"),
    ("cannot reach host=db.test password='hunter2 b'", "cannot reach host=db.test password=***"),
    (r#"panicked: {"apiKey": "hunter2"}"#, r#"panicked: {"apiKey":***"#),
    ("sent Bearer hunter2", "sent Bearer ***"),
    ("bad key sk_live_hunter2hunter2", "bad key ***"),
    (r"ERROR: no\nDETAIL: Failing row contains (hunter2)", r"ERROR: no\nDETAIL: ***"),
    (r#"the row's config is not valid: "hunter2" is no URL"#, "the row's config is not valid: ***"),
    (
        "the checkpoint is not valid: missing field `a`",
        "the checkpoint is not valid: missing field `a`",
    ),
    (
        r#"DbError { message: "no", detail: Some("Key (a)=(hunter2)") }"#,
        r#"DbError { message: "no", detail: ***"#,
    ),
    ("the API said no", "the API said no"),
];

#[tokio::test]
async fn the_migration_masks_the_errors_that_were_stored() {
    let failures =
        "INSERT INTO pgfleet.track_record (worker_id, slot, token, sequence, failures, last_error)
                    SELECT id, 0, 1, 1, 1, key FROM pgfleet.worker";
    let runs_and_mail = "
        INSERT INTO pgfleet.incident (worker_id, token, number, sequence, slot, count, first_at, at, outcome, error)
        SELECT id, 1, 1, 1, 0, 1, now(), now(), 'failed', key FROM pgfleet.worker;
        INSERT INTO pgfleet.stored_mail (worker_id, id, state, set_aside_at, refusal, body)
        SELECT id, id, 'set_aside', now(), key, '1' FROM pgfleet.worker";
    let views = [
        "last_error FROM pgfleet.worker_state",
        "error FROM pgfleet.run",
        "reason FROM pgfleet.mail",
    ];
    for (format, more, views) in
        [(FORMAT_1, "", &views[..1]), (FORMAT_2, runs_and_mail, &views[..])]
    {
        let db = TestDb::new().await;
        let sql = db.client().await;
        sql.batch_execute(format).await.unwrap();
        let declare = "INSERT INTO pgfleet.worker (kind, key) SELECT 'job', unnest($1::text[])";
        sql.execute(declare, &[&ERRORS.map(|(stored, _)| stored).as_slice()]).await.unwrap();
        sql.batch_execute(&format!("{failures}; {more}")).await.unwrap();

        Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
        for view in views {
            for (stored, left) in ERRORS {
                let shown =
                    sql.query_one(&format!("SELECT {view} WHERE key = $1"), &[&stored]).await;
                assert_eq!(shown.unwrap().get::<_, &str>(0), left, "{view}");
            }
        }
    }
}

/// A migration that says nothing for long is taken for a lost connection.
#[tokio::test]
async fn a_migration_that_is_slow_to_mask_many_errors_says_that_it_is_at_work() {
    let (db, logs) = (TestDb::new().await, Logs::capture());
    let sql = db.client().await;
    let stored = "
        INSERT INTO pgfleet.worker (kind, key, id, switched_at) SELECT 'k', n, n, '2000-01-01' FROM generate_series(1, 3000) AS n;
        INSERT INTO pgfleet.track_record (worker_id, slot, token, sequence, failures, last_error)
        SELECT n, 0, 1, 1, 1, 'token=' || repeat(n || ' hunter2', 100) FROM generate_series(1, 3000) AS n;
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1.1); RETURN NULL; END';
        CREATE TRIGGER slow AFTER UPDATE ON pgfleet.track_record
            FOR EACH ROW WHEN (NEW.worker_id = 1) EXECUTE FUNCTION slow()";
    sql.batch_execute(&[FORMAT_2, stored].concat()).await.unwrap();
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    assert!(!logs.containing("is masking the errors").is_empty());
    let left = "SELECT DISTINCT last_error FROM pgfleet.slot";
    assert_eq!(sql.query_one(left, &[]).await.unwrap().get::<_, &str>(0), "token=***");
}
