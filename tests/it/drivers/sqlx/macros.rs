//! sqlx's checked macros. Their description of the statement is in tests/fixtures/sqlx.

use super::pool::pool;
use crate::support::db::TestDb;
use crate::support::holder::{Holder, entries, ledger};

#[tokio::test]
async fn a_checked_query_runs_in_the_fenced_transaction() {
    let db = TestDb::new().await;
    let (sql, pool) = (ledger(&db).await, pool(db.url(), 1));
    let (_a, tick) = Holder::of_x(db.url()).await;
    for n in [1, 2] {
        let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
        let insert = sqlx::query!("INSERT INTO ledger (n) VALUES ($1) RETURNING n", n);
        assert_eq!(insert.fetch_one(&mut *tx).await.unwrap().n, Some(n));
        if n == 2 { tx.commit().await.unwrap() } else { tx.rollback().await }
    }
    assert_eq!(entries(&sql).await, [2]);
}
