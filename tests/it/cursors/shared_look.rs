//! The one look for news that a table's idle cursors share.

use super::*;
use crate::support::fleet::status;
use crate::support::proxy::Proxy;

/// Values that an array's text must quote.
const TENANTS: [&str; 4] = ["a", "NULL", r#"say "hi", {x}"#, r"back\slash"];

/// Only a cursor's own listing has this in its statement.
const OWN_LISTING: &str = "GROUP BY block";

/// One replica, whose passes go through a proxy, with a cursor for each tenant.
struct Stage {
    sql: Client,
    proxy: Proxy,
    fleet: Fleet,
    through: Fleet,
    db: TestDb,
}

impl Stage {
    async fn start(setup: &str) -> Self {
        let (db, sql) = database().await;
        sql.batch_execute(setup).await.unwrap();
        let proxy = Proxy::start(db.port());
        let through = Fleet::builder(db.url_via(proxy.port())).listen(false).start().await.unwrap();
        let fleet = start(replica(db.url(), "a", LONG).pool(through.pool().clone())).await;
        for (key, tenant) in TENANTS.into_iter().enumerate() {
            declare(&fleet, &key.to_string(), Cursor::new("event").filter("tenant", tenant)).await;
        }
        let stage = Self { sql, proxy, fleet, through, db };
        stage.until_only_the_shared_look_is_sent().await;
        stage
    }

    async fn until_only_the_shared_look_is_sent(&self) {
        let fewest_ticks = async || {
            let instances = status(&self.fleet).await.instances;
            instances.iter().map(|row| row.ticks).min().filter(|_| instances.len() == TENANTS.len())
        };
        let listings_in_five_ticks = async || {
            let ticks = eventually("every cursor to run", fewest_ticks, Option::is_some).await;
            let before = self.proxy.requests(OWN_LISTING);
            eventually("five ticks", fewest_ticks, |now| *now >= ticks.map(|n| n + 5)).await;
            self.proxy.requests(OWN_LISTING) - before
        };
        eventually_eq("the cursors' own listings", listings_in_five_ticks, 0).await;
        assert!(self.proxy.requests(OWN_LISTING) >= TENANTS.len());
    }

    async fn end(self) {
        self.fleet.shutdown().await.unwrap();
        self.through.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn idle_cursors_list_nothing_and_miss_no_row_however_late_it_commits() {
    for setup in ["", "DROP INDEX event_xid_idx; CREATE INDEX ON event (tenant, xid)"] {
        let stage = Stage::start(setup).await;
        let (sql, slow) = (&stage.sql, stage.db.client().await);
        let insert = "INSERT INTO event (tenant) VALUES ($1)";
        slow.batch_execute("BEGIN").await.unwrap();
        slow.execute(insert, &[&TENANTS[0]]).await.unwrap();
        for (key, id) in [(1, 2), (2, 3), (3, 4)] {
            sql.execute(insert, &[&TENANTS[key]]).await.unwrap();
            delivers(sql, &key.to_string(), [id]).await;
            stage.until_only_the_shared_look_is_sent().await;
        }
        slow.batch_execute("COMMIT").await.unwrap();
        delivers(sql, "0", [1]).await;
        stage.end().await;
    }
}

#[tokio::test]
async fn a_woken_cursor_lists_for_itself() {
    let stage = Stage::start("").await;
    let before = stage.proxy.requests(OWN_LISTING);
    stage.sql.batch_execute("SELECT pgfleet.wake('follow', '1')").await.unwrap();
    eventually("a listing", async || stage.proxy.requests(OWN_LISTING), |now| *now > before).await;
    stage.end().await;
}

#[tokio::test]
async fn idle_cursors_notice_a_change_of_their_table_that_adds_no_row() {
    let stage = Stage::start("").await;
    stage.sql.batch_execute("ALTER TABLE event RENAME TO elsewhere").await.unwrap();
    fails_with(&stage.sql, "2", "event").await;
    stage.sql.batch_execute("ALTER TABLE elsewhere RENAME TO event").await.unwrap();
    stage.until_only_the_shared_look_is_sent().await;
    stage.sql.batch_execute("DROP INDEX event_xid_idx; TRUNCATE event").await.unwrap();
    fails_with(&stage.sql, "3", "CREATE INDEX").await;
    stage.end().await;
}
