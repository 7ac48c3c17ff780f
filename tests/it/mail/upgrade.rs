//! What an app had built on the released `tell`.

use super::*;
use crate::support::backup::FORMAT_2;
use crate::support::cli::ok;
use crate::support::db::TestDb;

#[tokio::test]
async fn the_grants_on_tell_and_the_functions_that_are_bound_to_it_outlast_the_upgrade() {
    let db = TestDb::new().await;
    let (sql, name) = (db.client().await, db.name());
    sql.batch_execute(FORMAT_2).await.unwrap();
    let app = format!(
        "CREATE ROLE {name}_sender; CREATE ROLE {name}_other;
         GRANT EXECUTE ON FUNCTION pgfleet.tell TO {name}_sender;
         ALTER DEFAULT PRIVILEGES IN SCHEMA pgfleet GRANT EXECUTE ON FUNCTIONS TO {name}_other;
         INSERT INTO pgfleet.worker (kind, key) VALUES ('job', 'x');
         CREATE FUNCTION public.send(n integer) RETURNS bigint RETURN pgfleet.tell('job', 'x', to_jsonb(n));
         SELECT public.send(1)"
    );
    sql.batch_execute(&app).await.unwrap();
    ok(db.url(), "migrate").await;

    sql.batch_execute("SELECT public.send(2)").await.unwrap();
    assert_eq!(listed(&sql).await, "waiting 1, waiting 2");
    for (role, may) in [("sender", true), ("other", false)] {
        let right = format!(
            "SELECT has_function_privilege('{name}_{role}', 'pgfleet.tell'::regproc, 'EXECUTE')"
        );
        assert_eq!(value::<bool>(&sql, &right).await, may, "{role}");
    }
}
