//! A click or a key does what it was aimed at, once.

use std::net::SocketAddr;

use axum::Router;
use fantoccini::cookies::Cookie;
use fantoccini::key::Key;
use pgfleet::ui::{Access, Dashboard};
use pgfleet::{Declare, Fleet, Resume, Suspend};
use serde_json::json;

use crate::dashboard::{everything, in_actix_web, in_axum, is_suspended, one_row, reporting};
use crate::support::browser::Browser;
use crate::support::db::TestDb;
use crate::support::fleet::{holds, value};
use crate::support::holder::until;
use crate::support::incident::{Upstream, declare};

/// Only a browser that has the cookie `on_call` may act.
fn access(cookies: Option<&[u8]>) -> Access {
    if cookies == Some(b"on_call=1") { everything() } else { Access::read_only() }
}

async fn log_in(browser: &Browser, page: &str) {
    browser.open(page).await;
    browser.shows(".status", "read-only").await;
    browser
        .client
        .add_cookie(Cookie::parse("on_call=1; Path=/; Domain=127.0.0.1; SameSite=Lax").unwrap())
        .await
        .unwrap();
    browser.open(page).await;
}

async fn mounted_in_axum(fleet: &Fleet) -> SocketAddr {
    let callback = |request: axum::http::request::Parts| async move {
        access(request.headers.get("cookie").map(|cookie| cookie.as_bytes()))
    };
    in_axum(
        Router::new().nest_service("/tools/fleet", Dashboard::new(fleet).axum_0_8_with(callback)),
    )
    .await
}

#[tokio::test]
async fn a_double_click_fires_once_with_and_without_scripts() {
    let db = TestDb::new().await;
    let (sql, fleet) =
        (db.client().await, reporting(&Upstream::broken(), &db, "a").start().await.unwrap());
    fleet.send(Declare::new("report", "r").config(json!({ "cron": "@yearly" }))).await.unwrap();
    until(&sql, "SELECT count(*) = 1 FROM pgfleet.checkpoint").await;
    let dashboard = Dashboard::new(&fleet);
    let callback = |request: actix_web::HttpRequest| async move {
        access(request.headers().get("cookie").map(|cookie| cookie.as_bytes()))
    };
    let app = in_actix_web(move || dashboard.actix_web_with("/fleet", callback)).await;
    // The first request is still under way at the second click.
    let slow = "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.5); RETURN NULL; END';
                CREATE CONSTRAINT TRIGGER dawdle AFTER INSERT ON pgfleet.fire_request INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle()";
    sql.batch_execute(slow).await.unwrap();

    for (firings, has_scripts) in [(1, false), (2, true)] {
        let browser =
            if has_scripts { Browser::desktop().await } else { Browser::without_scripts().await };
        log_in(&browser, &format!("http://{app}/tools/fleet/row?kind=report&key=r")).await;
        browser.click("Fire").await;
        browser.shows("h1", "Fire report r?").await;
        browser.point_at("Fire").await;
        browser.click_here(2).await;
        browser.shows("#done", "").await;
        until(&sql, &format!("SELECT count(*) >= {firings} AND NOT EXISTS (SELECT FROM pgfleet.fire_request) FROM pgfleet.run")).await;
        assert_eq!(value::<i64>(&sql, "SELECT count(*) FROM pgfleet.run").await, firings);
    }
}

#[tokio::test]
async fn a_refresh_changes_nothing_under_the_pointer_or_the_focus() {
    let db = TestDb::new().await;
    let fleet = Upstream::broken().replica(db.url(), "a").start().await.unwrap();
    declare(&fleet, &["x"]).await;
    holds(&fleet, &["x"]).await;
    let (app, browser) = (mounted_in_axum(&fleet).await, Browser::desktop().await);
    let row = format!("http://{app}/tools/fleet/row?kind=sync&key=x");
    log_in(&browser, &row).await;

    for by_key in [false, true] {
        if by_key {
            browser.point_at_corner().await;
            browser.evaluate("document.querySelector('main button').focus()").await;
        } else {
            browser.point_at("Wake").await;
        }
        fleet.send(Suspend::new("sync", "x").reason("a colleague's")).await.unwrap();
        browser.shows("#state", "a colleague's").await;
        if by_key {
            browser.press(&Key::Enter.to_string()).await
        } else {
            browser.click_here(1).await
        }
        browser.shows("h1", "Wake sync x?").await;
        browser.shows("#changed", "a colleague's").await;
        assert!(is_suspended(&db).await);
        fleet.send(Resume::new("sync", "x")).await.unwrap();
        holds(&fleet, &["x"]).await;
        browser.open(&row).await;
        browser.shows(".actions", "Wake").await;
    }

    browser.click("Rows").await;
    browser.point_at("sync x").await;
    declare(&fleet, &["a", "b"]).await;
    browser.shows("main footer", "3 rows").await;
    browser.click_here(1).await;
    browser.shows("h1", "sync x").await;

    // A form that is left open asks again.
    browser.click("Change").await;
    browser.fill("weight", "5").await;
    fleet.send(Declare::new("sync", "x").weight(9)).await.unwrap();
    browser.click("Change").await;
    browser.shows("#changed", "Weight: it was “1”, and is now “9”").await;
    browser.click("Change").await;
    browser.shows("#done", "Saved").await;
    assert_eq!(
        value::<i32>(&db.client().await, "SELECT weight FROM pgfleet.worker WHERE key = 'x'").await,
        5
    );
}

#[tokio::test]
async fn a_mail_stays_with_its_button_when_another_takes_its_place() {
    let (db, fleet) = one_row().await;
    let (sql, browser) = (db.client().await, Browser::desktop().await);
    let set_aside = async |body: &str| {
        let steps = format!(
            "SELECT pgfleet.tell('sync', 'x', '\"{body}\"');
             UPDATE pgfleet.stored_mail SET state = 'set_aside', set_aside_at = now(), refusal = 'no' WHERE state = 'waiting'"
        );
        sql.batch_execute(&steps).await.unwrap();
    };
    set_aside("aimed at").await;
    log_in(&browser, &format!("http://{}/tools/fleet/mail", mounted_in_axum(&fleet).await)).await;
    browser.point_at("Drop").await;
    set_aside("newcomer").await;
    browser.shows("main footer", "2 messages").await;
    browser.shows(".pinned", "aimed at").await;
    browser.click_here(1).await;
    browser.shows("form.ask", "aimed at").await;
}
