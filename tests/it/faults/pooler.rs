//! A pooler that drops the settings of the connection string.

use pgfleet::Fleet;

use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::pgbouncer::PgBouncer;

fn with(url: &str, parameter: &str) -> String {
    format!("{url}{}{parameter}", if url.contains('?') { '&' } else { '?' })
}

#[tokio::test]
async fn a_setting_that_a_pooler_drops_is_an_error_unless_the_session_has_it_anyway() {
    let db = TestDb::new().await;
    let default = format!("ALTER DATABASE {} SET lock_timeout = '1min'", db.name());
    db.client().await.batch_execute(&default).await.unwrap();
    let bouncer = PgBouncer::start_with(db.url(), "ignore_startup_parameters = options").await;
    for parameter in ["schema=My%20App", r#"options=--search-path%3D"My\%20App""#] {
        let dropped = Fleet::builder(with(bouncer.url(), parameter)).start().await;
        let error = dropped.expect_err(parameter).to_string();
        assert!(error.contains("search_path") && error.contains("ALTER ROLE"), "{error}");

        let direct = Fleet::builder(with(db.url(), parameter)).start().await.unwrap();
        let client = direct.pool().get().await.unwrap();
        assert_eq!(value::<String>(&client, "SHOW search_path").await, "\"My App\"");
    }
    for parameter in [
        "lock_timeout=60000",
        // Hosts route by options that are no settings.
        "options=endpoint%3Dep-1%20--cluster%3Da",
        "options=-ctransaction_isolation%3Dserializable",
    ] {
        Fleet::builder(with(bouncer.url(), parameter)).start().await.unwrap();
    }
}
