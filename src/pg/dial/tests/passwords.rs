use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;

use super::logs::Logs;
use super::*;
use crate::pg::pool_cause;

/// A server on which the user `app` needs the password `first`, and a trusted superuser's client.
async fn server() -> (TempPostgres, Client) {
    let rules = format!("host all app 127.0.0.1/32 scram-sha-256\n{TRUST}");
    let server = TempPostgres::builder().file("pg_hba.conf", rules).start().unwrap();
    let admin = open(&connector(&local(&[server.port()], ""))).await.unwrap();
    admin.batch_execute("CREATE USER app PASSWORD 'first'").await.unwrap();
    (server, admin)
}

fn as_app(server: &TempPostgres, extra: &str) -> Connector {
    connector(&local(&[server.port()], &format!("user=app dbname=postgres {extra}")))
}

#[tokio::test]
async fn the_callback_supplies_the_password_at_each_connect() {
    let (server, admin) = server().await;
    let token = Arc::new(Mutex::new("first"));
    let current = token.clone();
    let connector = as_app(&server, "password=stale").password_source(Arc::new(move || {
        std::future::ready(Ok(current.lock().unwrap().to_string())).boxed()
    }));
    open(&connector).await.unwrap();

    admin.batch_execute("ALTER USER app PASSWORD 'second'").await.unwrap();
    let error = open(&connector).await.unwrap_err();
    assert_says(&error, "password authentication failed for user \"app\"");
    assert!(!format!("{error} {connector:?}").contains("first"));

    *token.lock().unwrap() = "second";
    open(&connector).await.unwrap();
}

/// A connector whose callback answers `first` once, and then does `later`.
fn answering_once<F>(server: &TempPostgres, later: fn() -> F) -> Connector
where
    F: Future<Output = Result<String, crate::BoxError>> + Send + 'static,
{
    let first = Mutex::new(Some("first".to_owned()));
    as_app(server, "").password_source(Arc::new(move || match first.lock().unwrap().take() {
        Some(password) => std::future::ready(Ok(password)).boxed(),
        None => later().boxed(),
    }))
}

#[tokio::test]
async fn the_last_password_serves_every_clone_while_the_callback_hangs() {
    let (server, _admin) = server().await;
    let connector = answering_once(&server, std::future::pending);
    open(&connector).await.unwrap();
    let reconnect = tokio::time::timeout(Duration::from_secs(30), async {
        open(&connector.clone()).await.unwrap();
    });
    reconnect.await.expect("the reconnect waited for the callback");
}

#[tokio::test]
async fn the_last_password_serves_while_the_callback_fails_until_the_server_refuses_it() {
    let ((server, admin), logs) = (server().await, Logs::capture());
    let connector = answering_once(&server, || async { Err("no token".into()) });
    for _ in 0..3 {
        open(&connector).await.unwrap();
    }
    let warnings = warnings(&logs).await;
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert_says(warnings[0].field("error").unwrap(), "no token");

    admin.batch_execute("ALTER USER app PASSWORD 'second'").await.unwrap();
    assert_eq!(open(&connector).await.unwrap_err(), "the password callback failed: no token");
}

#[tokio::test]
async fn a_slow_callback_is_waited_for_when_the_last_password_has_expired() {
    let (server, admin) = server().await;
    let connector = answering_once(&server, || async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok("second".to_owned())
    });
    open(&connector).await.unwrap();
    admin.batch_execute("ALTER USER app PASSWORD 'second'").await.unwrap();
    open(&connector).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_callback_that_fails_or_hangs_is_the_pools_error() {
    let dir = tempfile::tempdir().unwrap();
    let connector = connector(&format!("host='{}' user=u", dir.path().display()));
    let fails = Arc::new(|| std::future::ready(Err("no token".into())).boxed());
    let error = connector.clone().password_source(fails).pool("test", 1).get().await.unwrap_err();
    assert_eq!(&*pool_cause(error), "the password callback failed: no token");

    let hangs = Arc::new(|| std::future::pending().boxed());
    let error = connector.password_source(hangs).pool("test", 1).get().await.unwrap_err();
    assert_eq!(&*pool_cause(error), "the password callback gave no answer within 5s");
}

#[tokio::test]
async fn a_pool_connects_under_its_role_or_tells_why_not() {
    let (server, _admin) = server().await;
    let client = as_app(&server, "password=first").pool("pooled", 1).get().await.unwrap();
    let row = client.query_one("SHOW application_name", &[]).await.unwrap();
    assert_eq!(row.get::<_, &str>(0), "pooled");

    let error = as_app(&server, "password=wrong").pool("pooled", 1).get().await.unwrap_err();
    assert_says(&pool_cause(error), "password authentication failed");
}

#[tokio::test]
async fn the_password_file_is_read_at_each_connect_if_it_is_private() {
    let (server, _admin) = server().await;
    let dir = tempfile::tempdir().unwrap();
    let path = write(dir.path(), "pgpass", "*:*:*:app:wrong");
    let connector = as_app(&server, &format!("passfile='{path}'"));
    assert_says(&open(&connector).await.unwrap_err(), "authentication failed");
    open(&as_app(&server, &format!("passfile='{path}' password=first"))).await.unwrap();

    write(dir.path(), "pgpass", &format!("127.0.0.1:{}:postgres:app:first", server.port()));
    open(&connector).await.unwrap();

    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    assert_says(&open(&connector).await.unwrap_err(), "password missing");
}
