//! Who may see and do what.

use actix_web::HttpRequest;
use axum::Router;
use pgfleet::ui::{Access, Dashboard};
use pgfleet::{Declare, Error, Fleet, Tell};
use tokio::net::TcpListener;

use super::{everything, in_actix_web, in_axum, launch, serve};
use crate::support::cli::{command, fails};
use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::http::{get, post, request};

const SUSPEND: &str = "/suspend?kind=sync&key=x";
const ROW: &str = "/row?kind=sync&key=x";

async fn one_row() -> (TestDb, Fleet) {
    let db = TestDb::new().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet
        .send(Declare::new("sync", "x").config(serde_json::json!({ "follow": "secret-config" })))
        .await
        .unwrap();
    (db, fleet)
}

async fn is_suspended(db: &TestDb) -> bool {
    value(&db.client().await, "SELECT suspended FROM pgfleet.worker WHERE key = 'x'").await
}

fn access_of(role: Option<&[u8]>) -> Access {
    match role {
        Some(b"admin") => everything(),
        Some(_) => Access::read_only(),
        None => Access::denied().allow_actions(true),
    }
}

#[tokio::test]
async fn mounted_it_is_read_only_until_the_apps_callback_allows_more() {
    let (db, fleet) = one_row().await;
    let dashboard = Dashboard::new(&fleet);
    let guarded = dashboard.axum_0_8_with(|request| async move {
        access_of(request.headers.get("role").map(|role| role.as_bytes()))
    });
    let app = Router::new()
        .nest_service("/tools/a/open", dashboard.axum_0_8())
        .nest_service("/tools/a/guarded", guarded);
    let callback = |request: HttpRequest| async move {
        access_of(request.headers().get("role").map(|role| role.as_bytes()))
    };
    let mount = move || {
        actix_web::web::scope("/a")
            .service(dashboard.actix_web("/open/"))
            .service(dashboard.actix_web_with("/guarded", callback))
    };

    for app in [in_axum(app).await, in_actix_web(mount).await] {
        let entry = get(app, "/tools/a/open").await;
        assert_eq!((entry.status, entry.header("location")), (303, "/tools/a/open/overview"));
        get(app, "/tools/a/open/overview").await.assert(200, "1 of 1 row");
        let row = get(app, &format!("/tools/a/open{ROW}")).await;
        assert!(row.status == 200 && !row.body.contains("Suspend"), "{row:?}");
        get(app, &format!("/tools/a/open{SUSPEND}")).await.assert(403, "read-only");
        post(app, &format!("/tools/a/open{SUSPEND}"), "").await.assert(403, "read-only");

        let suspend = format!("POST /tools/a/guarded{SUSPEND}");
        let own_page = "Sec-Fetch-Site: same-origin";
        get(app, "/tools/a/guarded/overview").await.assert(403, "may not see");
        assert_eq!(request(app, &suspend, &[own_page], "").await.status, 403);
        assert_eq!(request(app, &suspend, &[own_page, "Role: guest"], "").await.status, 403);
        assert_eq!(
            request(app, &suspend, &["Sec-Fetch-Site: cross-site", "Role: admin"], "").await.status,
            403
        );
        assert!(!is_suspended(&db).await);
        assert_eq!(request(app, &suspend, &[own_page, "Role: admin"], "").await.status, 303);
        assert!(is_suspended(&db).await);
        fleet.send(pgfleet::Resume::new("sync", "x")).await.unwrap();
    }
}

#[tokio::test]
async fn secrets_are_hidden_even_just_after_someone_else_has_seen_them() {
    let (db, fleet) = one_row().await;
    fleet.send(Tell::new("sync", "x", "secret-body")).await.unwrap();
    let store = "UPDATE pgfleet.worker SET suspended = true;
                 SELECT pgfleet.set_checkpoint('sync', 'x', '\"secret-checkpoint\"');
                 UPDATE pgfleet.stored_mail SET state = 'set_aside', set_aside_at = now(), refusal = 'secret-reason'";
    db.client().await.batch_execute(store).await.unwrap();
    let dashboard = Dashboard::new(&fleet);
    let app = Router::new()
        .nest_service("/all", dashboard.axum_0_8_with(|_| async { everything() }))
        .fallback_service(dashboard.axum_0_8());
    let app = in_axum(app).await;
    let shown = get(app, &format!("/all{ROW}")).await;
    for secret in ["config", "checkpoint", "body", "reason"] {
        shown.assert(200, &format!("secret-{secret}"));
    }
    get(app, ROW).await.assert(200, "Hidden, as it may hold secrets");
    for page in [ROW, "/", "/rows"] {
        let hidden = get(app, page).await;
        assert!(hidden.status == 200 && !hidden.body.contains("secret-"), "{hidden:?}");
    }
}

#[tokio::test]
async fn only_a_post_from_its_own_page_changes_anything() {
    let (db, fleet) = one_row().await;
    let app = serve(&fleet, everything()).await;
    let (suspend, own_origin) = (format!("POST {SUSPEND}"), format!("Origin: http://{app}"));
    get(app, SUSPEND).await.assert(200, "does no work until");
    assert_eq!(request(app, &format!("PUT {SUSPEND}"), &[&own_origin], "").await.status, 405);
    for headers in [
        &[][..],
        &["Origin: null"],
        &["Origin: http://other.example"],
        &[&format!("Origin: http://{app}.other.example")],
        &["Origin: http://127.0.0.1:1"],
        &["Sec-Fetch-Site: same-site", &own_origin],
    ] {
        request(app, &suspend, headers, "").await.assert(403, "own page");
    }
    post(app, SUSPEND, &format!("reason={}", "x".repeat(17_000))).await.assert(400, "too long");
    assert!(!is_suspended(&db).await);
    assert_eq!(request(app, &suspend, &[&own_origin], "").await.status, 303);
    assert!(is_suspended(&db).await);
}

#[tokio::test]
async fn with_no_password_it_answers_only_on_loopback_and_by_that_name() {
    let (db, fleet) = one_row().await;
    let (_running, app) = launch(&mut command(db.url(), &["ui"])).await;
    for (host, status) in [
        ("localhost:9000", 200),
        ("[::1]:7447", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example:7447", 403),
    ] {
        assert_eq!(
            request(app, "GET /", &[&format!("Host: {host}")], "").await.status,
            status,
            "{host}"
        );
    }
    assert!(!get(app, ROW).await.body.contains("secret-config"));
    fails(db.url(), "ui --listen 0.0.0.0:0", 2, "PGFLEET_UI_PASSWORD").await;
    let open = TcpListener::bind("0.0.0.0:0").await.unwrap();
    let dashboard = Dashboard::new(&fleet);
    let served = crate::support::wait::within(
        "a refusal",
        dashboard.serve(open, Some(String::new()), everything()),
    );
    assert!(matches!(served.await, Err(Error::Invalid(why)) if why.contains("needs a password")));
}

#[tokio::test]
async fn with_a_password_every_request_needs_it() {
    let (db, _fleet) = one_row().await;
    let mut ui = command(db.url(), &["ui", "--read-only", "--show-secrets"]);
    let (_running, app) = launch(ui.env("PGFLEET_UI_PASSWORD", "open:sesame")).await;
    assert!(get(app, "/").await.header("www-authenticate").starts_with("Basic"));
    // kim:open, kim: and no Base64
    for wrong in ["Basic a2ltOm9wZW4=", "Basic a2ltOg==", "Basic !"] {
        assert_eq!(
            request(app, "GET /", &[&format!("Authorization: {wrong}")], "").await.status,
            401
        );
    }
    let right = [
        "Authorization: Basic a2ltOm9wZW46c2VzYW1l",
        "Host: fleet.example",
        "Origin: https://fleet.example",
    ];
    request(app, &format!("GET {ROW}"), &right, "").await.assert(200, "secret-config");
    request(app, &format!("POST {SUSPEND}"), &right, "").await.assert(403, "read-only");
}
