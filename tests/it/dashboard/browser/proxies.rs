//! Behind a real nginx on plain HTTP.

use axum::Router;
use pgfleet::Resume;
use pgfleet::ui::Dashboard;

use crate::dashboard::{Ui, everything, in_actix_web, in_axum, is_suspended, launch, one_row};
use crate::support::browser::{Browser, UNTRUSTED_HOST};
use crate::support::cli::command;
use crate::support::nginx::Nginx;
use crate::support::wait::eventually_eq;

#[tokio::test]
async fn it_has_its_styles_and_takes_actions_however_nginx_changes_the_host_and_the_prefix() {
    let (db, fleet) = one_row().await;
    let dashboard = Dashboard::new(&fleet).allow_anyone(everything());
    let axum = in_axum(Router::new().nest_service("/admin/fleet", dashboard.axum_0_8())).await;
    let actix = in_actix_web(move || dashboard.actix_web("/fleet")).await;
    let Ui { process: _process, address: ui, path: login } =
        launch(&mut command(db.url(), &["ui"])).await;
    let nginx = Nginx::start(&format!(
        "location /admin/ {{ proxy_pass http://{axum}; }}
         location /tools/ {{ proxy_pass http://{actix}; proxy_set_header Host $host; }}
         location /stripped/ {{ proxy_pass http://{axum}/; }}
         location /also/ {{ proxy_pass http://{actix}/; }}
         location /renamed {{ proxy_pass http://{axum}/admin/fleet; }}
         location / {{ return 404; }}
         location /ui/ {{ proxy_pass http://{ui}/; }}"
    ))
    .await;
    let enter = async |browser: &Browser, entry: &str| {
        browser.open(&format!("http://{UNTRUSTED_HOST}:{}{entry}", nginx.port)).await;
        browser.shows(".verdict.bad", "No replica is up").await;
        let margin = async || browser.evaluate("getComputedStyle(document.body).margin").await;
        eventually_eq(&format!("the styles at {entry}"), margin, "0px").await;
        for link in ["Rows", "sync x", "Suspend…"] {
            browser.click(link).await;
        }
        browser.shows("h1", "Suspend sync x?").await;
        browser.click("Suspend").await;
        browser.shows("#done", "Suspended").await;
        assert!(is_suspended(&db).await, "{entry}");
        browser.click("Resume").await;
        browser.shows("h1", "Resume sync x?").await;
        browser.click("Resume").await;
        browser.shows("#done", "Resumed").await;
        assert_eq!(fleet.send(Resume::new("sync", "x")).await.unwrap(), 0);
    };

    let browser = Browser::desktop().await;
    let link = format!("/ui{login}");
    for entry in ["/admin/fleet", "/tools/fleet/", "/stripped/admin/fleet", "/renamed", &link] {
        enter(&browser, entry).await;
    }
    drop(browser);
    let browser = Browser::without_scripts().await;
    for entry in ["/stripped/admin/fleet", "/also/tools/fleet/"] {
        enter(&browser, entry).await;
    }
}
