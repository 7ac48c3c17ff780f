//! What one row costs a fleet that runs many kinds.

use pgfleet::testing::TempPostgres;
use serde_json::Value;
use tokio_postgres::Client;

use crate::support::cli::ok;
use crate::support::db::TestDb;
use crate::support::fleet::value;

/// The pages that a statement reads.
async fn pages(sql: &Client, statement: &str) -> u64 {
    let explain = format!("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}");
    let plan = &value::<Value>(sql, &explain).await[0]["Plan"];
    ["Shared Hit Blocks", "Shared Read Blocks"]
        .map(|name| plan[name].as_u64().unwrap())
        .iter()
        .sum()
}

/// Ten replicas each hold a row of every kind. Returns the pages of what one of them sends when a
/// row is declared: its look, its claim and its listing.
async fn pages_for_one_row(kinds: u32) -> u64 {
    // Other tests' DDL can make a busy backend drop its caches, and ANALYZE its plans. Making them again reads pages.
    let db = TestDb::private_with(TempPostgres::builder().setting("autovacuum", "off")).await;
    let sql = db.client().await;
    ok(db.url(), "migrate").await;
    let fleet = format!(
        "SET search_path = pgfleet;
         INSERT INTO worker (kind, key, target) SELECT n, 'x', 10 FROM generate_series(1, {kinds}) n;
         SELECT _claim_manager((_join(n::text, '', ARRAY(SELECT kind FROM worker WHERE key = 'x'), '{{}}', 300000000, NULL, '', '{{}}', 1, '{{}}', 3)).new_id)
         FROM generate_series(1, 10) n;
         SELECT _claim_picks(l.id, 0, NULL, ids, ids, ids, picks, '{{{kinds}}}')
         FROM lease l, (SELECT array_agg(id) AS ids, array_agg(1) AS picks FROM worker) declared"
    );
    sql.batch_execute(&fleet).await.unwrap();
    let lease: i64 = value(&sql, "SELECT min(id) FROM lease").await;
    let mut total = 0;
    // The first rounds make the plans.
    for key in ["a", "b", "c"] {
        let listing = |since| {
            format!("SELECT mark FROM _listing({lease}, '{since}', false, 86400000000, false)")
        };
        let mark: String = value(&sql, &listing(String::new())).await;
        let declare = format!("INSERT INTO worker (kind, key) VALUES ('1', '{key}') RETURNING id");
        let ids = format!("'{{{}}}'", value::<i64>(&sql, &declare).await);
        total = pages(&sql, &format!("SELECT _read_slots({ids}, {ids}, '{{1}}')")).await;
        let claim =
            format!("SELECT _claim_picks({lease}, 0, NULL, {ids}, {ids}, {ids}, '{{1}}', '{{1}}')");
        total += pages(&sql, &claim).await + pages(&sql, &listing(mark)).await;
    }
    assert_eq!(
        value::<i64>(&sql, "SELECT count(*) FROM instance").await,
        i64::from(kinds) * 10 + 3
    );
    total
}

#[tokio::test]
async fn a_new_row_costs_about_the_same_beside_500_kinds_as_beside_50() {
    let (few, many) = (pages_for_one_row(50).await, pages_for_one_row(500).await);
    assert!(many < few * 3 / 2, "{few} pages beside 50 kinds, and {many} beside 500");
}
