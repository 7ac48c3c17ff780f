//! The password of `pgfleet ui`.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{ROW, SUSPEND, is_suspended, launch, one_row};
use crate::support::cli::{command, finish};
use crate::support::http::{Reply, get, hidden_fields, post, request};
use crate::support::wait::within;

const PASSWORD: &str = "open:sesame seed";

fn basic(user: &str, password: &str) -> String {
    format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// The header with which a browser sends back the cookie of a reply.
fn cookie(reply: &Reply) -> String {
    format!("Cookie: theme=dark; {}", reply.header("set-cookie").split(';').next().unwrap())
}

async fn status(app: SocketAddr, headers: &[&str]) -> u16 {
    request(app, "GET /", headers, "").await.status
}

#[tokio::test]
async fn with_no_password_only_the_printed_link_logs_in() {
    let (db, _fleet) = one_row().await;
    let ui = launch(&mut command(db.url(), &["ui"])).await;
    let other = launch(command(db.url(), &["ui"]).env("PGFLEET_UI_PASSWORD", "")).await;
    let app = ui.address;
    post(app, SUSPEND, "").await.assert(401, "link");
    get(other.address, ROW).await.assert(401, "link");
    get(app, &other.path).await.assert(401, "link");
    assert_eq!(status(app, &[&basic("kim", "")]).await, 401);
    assert_eq!(status(app, &[&cookie(&get(other.address, &other.path).await)]).await, 401);
    assert!(!is_suspended(&db).await);

    let entry = get(app, &ui.path).await;
    assert_eq!((entry.status, entry.header("location")), (303, "overview"));
    assert!(entry.header("set-cookie").contains("HttpOnly"), "{entry:?}");
    let (cookie, suspend) = (cookie(&entry), format!("POST {SUSPEND}"));
    let row = request(app, &format!("GET {ROW}"), &[&cookie], "").await;
    assert!(row.status == 200 && !row.body.contains("secret-config"), "{row:?}");
    // A proxy's cache must not keep a reply that has the cookie in it.
    let styles = row.body.split('"').find(|link| link.starts_with("app.css?")).unwrap();
    let styles = request(app, &format!("GET /{styles}"), &[&cookie], "").await;
    assert!(
        styles.header("cache-control").starts_with("private"),
        "{}",
        styles.header("cache-control")
    );
    request(app, &suspend, &[&cookie, "Sec-Fetch-Site: same-site"], "")
        .await
        .assert(403, "own page");
    let form = hidden_fields(&request(app, &format!("GET {SUSPEND}"), &[&cookie], "").await);
    request(app, &suspend, &[&cookie, "Sec-Fetch-Site: same-origin"], &form).await.assert(303, "");
    assert!(is_suspended(&db).await);
}

#[tokio::test]
async fn with_a_password_every_request_needs_it() {
    let (db, _fleet) = one_row().await;
    let mut ui = command(db.url(), &["ui", "--read-only", "--show-secrets"]);
    // As a file of secrets often ends.
    let ui = launch(ui.env("PGFLEET_UI_PASSWORD", format!("{PASSWORD}\n"))).await;
    let app = ui.address;
    assert_eq!(ui.path, "/");
    assert!(get(app, "/").await.header("www-authenticate").starts_with("Basic"));
    for wrong in [&basic("kim", "open"), &basic("kim", ""), "Authorization: Basic !"] {
        assert_eq!(status(app, &[wrong]).await, 401);
    }
    let right = [&basic("kim", PASSWORD), "Host: fleet.example", "Origin: https://fleet.example"];
    let row = request(app, &format!("GET {ROW}"), &right, "").await;
    row.assert(200, "secret-config");
    request(app, &format!("POST {SUSPEND}"), &right, "").await.assert(403, "read-only");
    assert_eq!(status(app, &[&cookie(&row)]).await, 401);
}

#[tokio::test]
async fn a_short_password_is_refused() {
    let (db, _fleet) = one_row().await;
    let mut ui = command(db.url(), &["ui", "--listen", "127.0.0.1:0"]);
    let ran = finish(ui.env("PGFLEET_UI_PASSWORD", "ééééééééééé")).await;
    assert!(ran.code == 2 && ran.err.contains("12 characters") && ran.out.is_empty(), "{ran:?}");
}

#[tokio::test]
async fn wrong_passwords_sent_at_once_are_slowed_and_logged() {
    let (db, _fleet) = one_row().await;
    let mut ui = launch(command(db.url(), &["ui"]).env("PGFLEET_UI_PASSWORD", PASSWORD)).await;
    let (app, began) = (ui.address, Instant::now());
    let guess = async |n| status(app, &[&basic(&format!("guess-{n}"), "guess")]).await;
    assert_eq!(join_all((0..10).map(guess)).await, [401; 10]);
    assert!(began.elapsed() >= Duration::from_secs(1), "{:?}", began.elapsed());
    let mut log = BufReader::new(ui.process.stderr.take().unwrap()).lines();
    let line = within("the log", log.next_line()).await.unwrap().unwrap();
    assert!(line.contains("wrong password") && line.contains("127.0.0.1"), "{line}");
    assert!(!line.contains("guess"), "{line}");
}
