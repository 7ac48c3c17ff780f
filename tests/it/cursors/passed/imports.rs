//! Rows that come with an old transaction id, under cursors that each have only some of the ids.

use super::*;

const TENANTS: i64 = 8;
const ROWS: i64 = 1600;

/// Stopped cursors that have delivered their tenants' rows, which have the even ids in turn.
async fn tenants_in_turn() -> (TestDb, Client) {
    let (db, sql) = database().await;
    let fill = format!(
        "INSERT INTO event (id, tenant) SELECT n * 2, n % {TENANTS} FROM generate_series(1, {ROWS}) n;
         SELECT setval('event_id_seq', {ROWS} * 2)"
    );
    sql.batch_execute(&fill).await.unwrap();
    let fleet = start(replica(db.url(), "a", LONG)).await;
    for tenant in 0..TENANTS {
        declare(&fleet, &tenant.to_string(), Cursor::new("event").filter("tenant", tenant)).await;
    }
    let deliveries = async || value::<i64>(&sql, "SELECT count(*) FROM projection").await;
    eventually_eq("the deliveries", deliveries, ROWS).await;
    fleet.shutdown().await.unwrap();
    (db, sql)
}

/// Copies each row of the tenant 3 under the odd id before it.
const IMPORT: &str = "INSERT INTO event SELECT id - 1, xid, tenant FROM event WHERE tenant = '3'";

#[tokio::test]
async fn rows_that_are_imported_after_passed_has_looked_are_not_deleted() {
    for began_earlier in [false, true] {
        let (db, sql) = tenants_in_turn().await;
        let importer = db.client().await;
        let import = format!("BEGIN; SAVEPOINT nested; {IMPORT}");
        if began_earlier {
            importer.batch_execute(&import).await.unwrap();
            use_transaction_ids(&sql, 1).await;
        }
        let earlier = cursor::passed(&sql, "pgfleet", "event").await.unwrap();
        if !began_earlier {
            importer.batch_execute(&import).await.unwrap();
        }
        importer.batch_execute("COMMIT").await.unwrap();

        let error = prune(&sql, "event").await.unwrap_err().to_string();
        assert!(error.contains("row \"3\"") && error.contains("has not delivered"), "{error}");
        assert_eq!(earlier.delete(&sql).await.unwrap(), ROWS as u64);
        let left = "SELECT count(*) FROM event WHERE id % 2 = 1";
        assert_eq!(value::<i64>(&sql, left).await, ROWS / TENANTS);
    }
}

#[tokio::test]
async fn passed_reads_the_table_once_however_many_cursors_there_are() {
    let (db, _sql) = tenants_in_turn().await;
    let sql = db.client().await;
    sql.batch_execute("BEGIN").await.unwrap();
    cursor::passed(&sql, "pgfleet", "event").await.unwrap();
    let reads =
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'event'";
    let reads = value::<i64>(&sql, reads).await;
    assert!((1..2 * ROWS).contains(&reads), "{reads} reads");
}

#[tokio::test]
async fn an_imported_row_counts_in_the_lag_of_a_filtered_cursor() {
    let (_db, sql) = tenants_in_turn().await;
    // A row that waits in the ordinary way, and one that no snapshot will show as new.
    let rows =
        format!("INSERT INTO event (tenant) VALUES ('3'); {IMPORT} AND id BETWEEN 3180 AND 3200");
    sql.batch_execute(&rows).await.unwrap();
    assert_eq!((lag(&sql, "3").await, lag(&sql, "4").await), (2, 0));
}
