//! Policies that hide rows from the cursor's role.

use super::*;

const HIDDEN: &str = "row security may hide rows of public.event";
const BY_TENANT: &str =
    "CREATE POLICY by_tenant ON event USING (tenant = current_setting('app.tenant', true))";
const ENABLE: &str = "ALTER TABLE event ENABLE ROW LEVEL SECURITY";

/// A database with an ordinary role of the same name, and that role's URL.
async fn with_role() -> (TestDb, Client, String) {
    let (db, sql) = database().await;
    let role = db.name();
    let create = format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'pw'; GRANT CREATE ON DATABASE {role} TO {role};
         GRANT SELECT ON event TO {role}; GRANT ALL ON projection, projection_n_seq TO {role}"
    );
    sql.batch_execute(&create).await.unwrap();
    let url = db.url_as(role, "pw");
    (db, sql, url)
}

#[tokio::test]
async fn a_policy_stops_the_cursor_until_its_role_may_see_every_row() {
    let (_db, sql, url) = with_role().await;
    sql.batch_execute(&format!("{ENABLE}; {BY_TENANT}")).await.unwrap();
    insert(&sql, 2).await;
    let fleet = following(&url).await;
    let error = refuses(&connect(&url).await, HIDDEN).await;
    sql.batch_execute(statement_in(&error)).await.unwrap();
    delivers(&sql, "x", 1..=2).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn row_security_that_starts_to_apply_under_a_running_cursor_loses_no_row() {
    let open = "CREATE POLICY open ON event USING (true)";
    let cases = [
        (BY_TENANT.to_owned(), ENABLE, "ALTER ROLE {role} BYPASSRLS"),
        (
            format!("{ENABLE}; ALTER TABLE event OWNER TO {{role}}"),
            "ALTER TABLE event FORCE ROW LEVEL SECURITY",
            "ALTER TABLE event NO FORCE ROW LEVEL SECURITY",
        ),
        (
            format!("{ENABLE}; {open}"),
            "CREATE POLICY narrow ON event AS RESTRICTIVE USING (id > 2)",
            "DROP POLICY narrow ON event",
        ),
        (
            format!("{ENABLE}; {open}"),
            "ALTER POLICY open ON event TO postgres",
            "ALTER POLICY open ON event TO {role}",
        ),
        (
            format!("{ENABLE}; ALTER ROLE {{role}} BYPASSRLS"),
            "ALTER ROLE {role} NOBYPASSRLS",
            "ALTER TABLE event DISABLE ROW LEVEL SECURITY",
        ),
    ];
    for (before, hide, show) in cases {
        let (db, sql, url) = with_role().await;
        let run = async |statement: &str| {
            sql.batch_execute(&statement.replace("{role}", db.name())).await.unwrap();
        };
        run(&before).await;
        insert(&sql, 1).await;
        let fleet = following(&url).await;
        delivers(&sql, "x", [1]).await;
        run(hide).await;
        insert(&sql, 2).await;
        refuses(&connect(&url).await, HIDDEN).await;
        run(show).await;
        delivers(&sql, "x", 1..=3).await;
        fleet.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn rows_that_are_hidden_after_they_were_listed_do_not_count_as_deleted() {
    let (_db, sql, url) = with_role().await;
    insert(&sql, 3).await;
    sql.batch_execute("ALTER TABLE projection ADD CONSTRAINT closed CHECK (id < 2)").await.unwrap();
    let fleet = start(replica(&url, "a", LONG)).await;
    declare(&fleet, "x", Cursor::new("event").batch_size(1)).await;
    fails_with(&sql, "x", "closed").await;
    sql.batch_execute(ENABLE).await.unwrap();
    fails_with(&sql, "x", HIDDEN).await;
    let mend = "ALTER TABLE projection DROP CONSTRAINT closed;
                ALTER TABLE event DISABLE ROW LEVEL SECURITY";
    sql.batch_execute(mend).await.unwrap();
    delivers(&sql, "x", 1..=3).await;
    fleet.shutdown().await.unwrap();
}
