use std::{collections::BTreeSet, net::TcpListener};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::pg::describe;

/// A port that takes connections and never answers.
fn silent() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn callers(listener: &TcpListener) -> usize {
    listener.incoming().map_while(Result::ok).count()
}

async fn port_reached(connector: &Connector) -> Result<u16, String> {
    Ok(ask(connector, "SHOW port").await?.parse().unwrap())
}

/// Forwards one plain connection as a pooler might: it renames or rewrites what the server reports.
async fn misreporting(server: u16, from: &'static str, to: &'static str) -> u16 {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        let (mut asked, mut answer) = listener.accept().await.unwrap().0.into_split();
        let server = tokio::net::TcpStream::connect(("127.0.0.1", server)).await.unwrap();
        let (mut answered, mut ask) = server.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut asked, &mut ask).await });
        while let Ok(tag) = answered.read_u8().await {
            let mut body = vec![0; answered.read_u32().await.unwrap() as usize - 4];
            answered.read_exact(&mut body).await.unwrap();
            if tag == b'S' && body.starts_with(from.as_bytes()) {
                body = to.into();
            }
            let length = (body.len() as u32 + 4).to_be_bytes();
            let _ = answer.write_all(&[&[tag][..], &length, &body].concat()).await;
        }
    });
    port
}

#[tokio::test]
async fn a_silent_host_hides_no_other_and_is_waited_for_once() {
    let server = trusting().start().unwrap();
    let (listener, port) = silent();
    let connector = connector(&local(&[port, server.port()], "connect_timeout=4"));
    for _ in 0..3 {
        assert_eq!(port_reached(&connector.clone()).await, Ok(server.port()));
    }
    assert_eq!(callers(&listener), 1);
}

#[tokio::test]
async fn a_caller_that_gives_up_on_a_silent_host_reaches_the_next() {
    let server = trusting().start().unwrap();
    let (listener, port) = silent();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    let connector = connector(&local(&[port, server.port()], "connect_timeout=0"));
    for expected in [None, Some(Ok(server.port()))] {
        let reached = tokio::select! {
            reached = port_reached(&connector) => Some(reached),
            _ = listener.accept() => None,
        };
        assert_eq!(reached, expected);
    }
}

#[tokio::test]
async fn the_error_tells_why_each_host_failed() {
    let server = trusting().start().unwrap();
    let (_listener, port) = silent();
    let string = local(&[port, server.port()], "connect_timeout=4 dbname=absent");
    let error = open(&connector(&string)).await.unwrap_err();
    assert_says(&error, &format!("127.0.0.1:{port}: no answer within 4s"));
    assert_says(&error, &format!("{}: database \"absent\" does not exist", server.port()));
}

#[tokio::test]
async fn target_session_attrs_picks_the_host() {
    let servers = [
        trusting().file("standby.signal", "").start().unwrap(),
        trusting().setting("default_transaction_read_only", "on").start().unwrap(),
        trusting().start().unwrap(),
    ];
    let [standby, frozen, writable] = servers.each_ref().map(TempPostgres::port);
    for (wanted, ports, expected) in [
        ("", [standby, frozen, writable], writable),
        ("read-write", [standby, frozen, writable], writable),
        ("any", [standby, frozen, writable], standby),
        ("primary", [standby, frozen, writable], frozen),
        ("read-only", [writable, frozen, standby], frozen),
        ("standby", [writable, frozen, standby], standby),
        ("prefer-standby", [writable, frozen, standby], standby),
        ("prefer-standby", [writable, frozen, frozen], writable),
    ] {
        let vars = env(&[("PGTARGETSESSIONATTRS", wanted)]);
        let connector = Connector::with_env(&local(&ports, ""), &vars).unwrap();
        assert_eq!(port_reached(&connector).await, Ok(expected), "{wanted}");
    }

    let error = open(&connector(&local(&[standby, frozen], ""))).await.unwrap_err();
    for part in ["every host is read-only", "standby", "default_transaction_read_only"] {
        assert_says(&error, part);
    }

    let withheld = misreporting(standby, "in_hot_standby", "other\0on\0").await;
    let stale = misreporting(writable, "in_hot_standby", "in_hot_standby\0on\0").await;
    let connector = connector(&local(&[withheld, stale], "sslmode=disable"));
    assert_eq!(port_reached(&connector).await, Ok(writable));
}

#[tokio::test]
async fn connecting_runs_no_statement() {
    let server = trusting().setting("log_statement", "all").start().unwrap();
    let before = server.log().unwrap().matches("statement:").count();
    ask(&connector(&local(&[server.port()], "")), "SELECT 1").await.unwrap();
    assert_eq!(server.log().unwrap().matches("statement:").count(), before + 1);
}

#[tokio::test]
async fn random_load_balancing_reaches_every_host() {
    let servers = [trusting().start().unwrap(), trusting().start().unwrap()];
    let ports = servers.each_ref().map(TempPostgres::port);
    let connector = connector(&local(&ports, "load_balance_hosts=random"));
    let mut reached = BTreeSet::new();
    for _ in 0..40 {
        reached.insert(port_reached(&connector).await.unwrap());
    }
    assert_eq!(reached, ports.into());
}

#[tokio::test]
async fn a_socket_ignores_sslmode() {
    let server = trusting().start().unwrap();
    let host = format!("host='{}' sslmode=verify-ca", server.socket_dir().display());
    let connector = connector(&local(&[server.port()], &host));
    assert_eq!(ask(&connector, "SELECT inet_client_addr() IS NULL").await.unwrap(), "t");
}

#[tokio::test]
async fn the_session_has_the_settings_that_were_given() {
    let server = trusting().start().unwrap();
    for (extra, name, expected) in [
        ("", "application_name", "pgfleet test"),
        ("application_name=mine", "application_name", "mine"),
        ("options='-c work_mem=7MB'", "work_mem", "7MB"),
        ("schema='My App'", "search_path", "\"My App\""),
    ] {
        let connector = connector(&local(&[server.port()], extra));
        assert_eq!(ask(&connector, &format!("SHOW {name}")).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn a_server_error_is_described_with_its_hint_and_without_its_detail() {
    let server = trusting().start().unwrap();
    let client = open(&connector(&local(&[server.port()], ""))).await.unwrap();
    let raise = "DO $$ BEGIN RAISE 'no' USING DETAIL = 'why', HINT = 'how'; END $$";
    let error = client.batch_execute(raise).await.unwrap_err();
    assert_eq!(describe(&error), "no (hint: how)");
}
