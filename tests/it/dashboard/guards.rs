//! Who may see and do what.

use actix_web::HttpRequest;
use axum::Router;
use pgfleet::ui::{Access, Dashboard};
use pgfleet::{Declare, Fleet, Tell};

use super::{ROW, SUSPEND, everything, in_actix_web, in_axum, is_suspended, one_row, serve};
use crate::support::db::TestDb;
use crate::support::http::{get, hidden_fields, post, request};

fn access_of(role: Option<&[u8]>) -> Access {
    match role {
        Some(b"admin") => everything(),
        Some(_) => Access::read_only(),
        None => Access::denied().allow_actions(true),
    }
}

#[tokio::test]
async fn mounted_it_shows_only_how_to_open_it_until_the_app_says_who_may_see_it() {
    let (_db, fleet) = one_row().await;
    let dashboard = Dashboard::new(&fleet);
    let app = Router::new().nest_service("/tools/fleet", dashboard.axum_0_8());
    for app in [in_axum(app).await, in_actix_web(move || dashboard.actix_web("/fleet")).await] {
        for page in ["/overview", "/rows", ROW, "/replicas"] {
            let closed = get(app, &format!("/tools/fleet{page}")).await;
            closed.assert(403, ".allow_anyone(Access::read_only())");
            assert!(!closed.body.contains("sync"), "{closed:?}");
        }
    }
}

#[tokio::test]
async fn anyone_gets_what_the_app_allows_unless_its_callback_decides() {
    let (db, fleet) = one_row().await;
    let dashboard = Dashboard::new(&fleet).allow_anyone(Access::read_only());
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
        get(app, "/tools/a/open").await.assert(200, "url=./open/overview");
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
        let form =
            request(app, &format!("GET /tools/a/guarded{SUSPEND}"), &["Role: admin"], "").await;
        let sent = request(app, &suspend, &[own_page, "Role: admin"], &hidden_fields(&form)).await;
        sent.assert_done("suspended");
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
        .fallback_service(dashboard.allow_anyone(Access::read_only()).axum_0_8());
    let app = in_axum(app).await;
    let shown = get(app, &format!("/all{ROW}")).await;
    for secret in ["config", "checkpoint", "body", "reason"] {
        shown.assert(200, &format!("secret-{secret}"));
    }
    get(app, ROW).await.assert(200, "Hidden, as it may hold secrets");
    get(app, "/all/mail").await.assert(200, "secret-body");
    for page in [ROW, "/", "/rows", "/mail"] {
        let hidden = get(app, page).await;
        assert!(hidden.status == 200 && !hidden.body.contains("secret-"), "{hidden:?}");
    }
}

#[tokio::test]
async fn only_a_post_from_its_own_page_changes_anything() {
    let (db, fleet) = one_row().await;
    let app = serve(&fleet, everything()).await;
    let (suspend, own_origin) = (format!("POST {SUSPEND}"), format!("Origin: http://{app}"));
    let form = hidden_fields(&get(app, SUSPEND).await);
    let (without_token, _) = form.split_once("&token=").unwrap();
    assert_eq!(request(app, &format!("PUT {SUSPEND}"), &[&own_origin], "").await.status, 405);
    for headers in [
        &[][..],
        &["Origin: null"],
        &["Origin: http://other.example"],
        &[&format!("Origin: http://{app}.other.example")],
        &["Origin: http://127.0.0.1:1"],
        &["Sec-Fetch-Site: same-site", &own_origin],
    ] {
        request(app, &suspend, headers, without_token).await.assert(403, "own page");
    }
    request(app, &suspend, &["Sec-Fetch-Site: cross-site"], &form).await.assert(403, "own page");
    let guessed = format!("{without_token}&token={}", "0".repeat(64));
    request(app, &suspend, &["Origin: http://other.example"], &guessed)
        .await
        .assert(403, "proxy_set_header Host");
    post(app, SUSPEND, &format!("reason={}", "x".repeat(17_000))).await.assert(400, "too long");
    assert!(!is_suspended(&db).await);
    assert_eq!(request(app, &suspend, &[&own_origin], without_token).await.status, 303);
    assert!(is_suspended(&db).await);
}

#[tokio::test]
async fn a_monitors_role_and_a_read_only_session_are_offered_no_action() {
    let db = TestDb::private().await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::new("sync", "x")).await.unwrap();
    let roles = "CREATE ROLE monitor LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA pgfleet TO monitor;
                 GRANT SELECT ON pgfleet.migration, pgfleet.worker_state, pgfleet.replica, pgfleet.activity, pgfleet.row_activity TO monitor;
                 CREATE ROLE reader SUPERUSER LOGIN PASSWORD 'pw'; ALTER ROLE reader SET default_transaction_read_only = on";
    db.client().await.batch_execute(roles).await.unwrap();
    get(serve(&fleet, everything()).await, ROW).await.assert(200, "Suspend");
    for role in ["monitor", "reader"] {
        let url = db.url_as(role, "pw") + "?target_session_attrs=any";
        let app =
            serve(&Fleet::builder(url).migrate(false).start().await.unwrap(), everything()).await;
        let row = get(app, ROW).await;
        row.assert(200, "read-only");
        assert!(!row.body.contains("Suspend"), "{row:?}");
        get(app, SUSPEND).await.assert(403, "a replica's grants");
    }
}
