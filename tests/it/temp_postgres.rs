//! The throwaway server, as a test uses it.

use std::io::ErrorKind;
use std::net::TcpListener;

use pgfleet::testing::TempPostgres;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, NoTls};

use crate::support::db::{TestDb, connect};

async fn text(client: &Client, query: &str) -> String {
    client.query_one(query, &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn the_defaults_are_utf8_roomy_and_fast() {
    let db = TestDb::new().await;
    let client = db.client().await;
    assert_eq!(text(&client, "SHOW server_encoding").await, "UTF8");
    assert_eq!(text(&client, "SHOW max_connections").await, "300");
    assert_eq!(text(&client, "SHOW fsync").await, "off");
    assert_eq!(text(&client, "SHOW listen_addresses").await, "127.0.0.1");
}

#[tokio::test]
async fn both_tcp_and_the_socket_need_the_password() {
    let db = TestDb::new().await;
    for host in ["127.0.0.1", db.server().socket_dir().to_str().unwrap()] {
        let mut config = Config::new();
        config.host(host).port(db.port()).user("postgres");
        let refused = config.password("wrong").connect(NoTls).await.err().unwrap();
        assert_eq!(refused.code(), Some(&SqlState::INVALID_PASSWORD));
        assert!(config.password(db.password()).connect(NoTls).await.is_ok());
    }
    assert!(!format!("{:?}", db.server()).contains(db.password()));
}

#[tokio::test]
async fn settings_and_files_reach_the_server_as_given() {
    let awkward = "it's a \\ and\na # line";
    let builder = TempPostgres::builder()
        .durable()
        .setting("app.note", awkward)
        .file("note.txt", "hello")
        .file("pg_hba.conf", "host postgres postgres 127.0.0.1/32 scram-sha-256");
    let db = TestDb::private_with(builder).await;
    let client = db.client().await;
    assert_eq!(text(&client, "SHOW fsync").await, "on");
    assert_eq!(text(&client, "SHOW app.note").await, awkward);
    assert_eq!(text(&client, "SELECT pg_read_file('note.txt')").await, "hello");
    let method = text(&client, "SELECT auth_method FROM pg_hba_file_rules").await;
    assert_eq!(method, "scram-sha-256");
}

#[test]
fn bad_input_is_an_error_that_names_it() {
    let builder = TempPostgres::builder;
    for (builder, named) in [
        (builder().setting("work mem", "1MB"), "work mem"),
        (builder().setting("port", "1"), "port"),
        (builder().file("../note", ""), "../note"),
        (builder().file("postgresql.conf", ""), "postgresql.conf"),
        (builder().setting("no_such_thing", "1"), "no_such_thing"),
    ] {
        let error = builder.start().unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

#[tokio::test]
async fn commits_survive_a_crash_and_a_restart_at_the_same_url() {
    const RECOVERY: &str = "automatic recovery in progress";
    let mut db = TestDb::private().await;
    let client = db.client().await;
    let create = "CREATE TABLE kept AS SELECT 'yes' AS answer";
    client.batch_execute(create).await.unwrap();

    db.server_mut().crash().unwrap();
    assert_eq!(db.server().pid(), None);
    assert!(client.simple_query("SELECT 1").await.is_err());

    // The first restart follows the crash; the second shuts down cleanly.
    for _ in 0..2 {
        db.server_mut().restart().unwrap();
        assert_eq!(text(&db.client().await, "TABLE kept").await, "yes");
        assert_eq!(db.server().log().unwrap().matches(RECOVERY).count(), 1);
    }
}

#[tokio::test]
async fn a_restart_on_a_taken_port_fails_and_can_be_tried_again() {
    let mut server = TempPostgres::start().unwrap();
    server.crash().unwrap();
    let squatter = TcpListener::bind(("127.0.0.1", server.port())).unwrap();
    assert_eq!(server.restart().unwrap_err().kind(), ErrorKind::AddrInUse);
    drop(squatter);
    server.restart().unwrap();
    assert_eq!(text(&connect(server.url()).await, "SELECT 'up'").await, "up");
}
