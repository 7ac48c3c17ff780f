//! The main journeys, in headless Chromium.

use axum::Router;
use fantoccini::key::Key;
use pgfleet::ui::Dashboard;
use pgfleet::{Declare, Fleet};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Ui, everything, in_actix_web, in_axum, launch};
use crate::support::browser::Browser;
use crate::support::cli::command;
use crate::support::db::TestDb;
use crate::support::incident::{Upstream, declare};
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually_eq, within};

#[tokio::test]
async fn on_call_finds_the_trouble_acts_on_it_and_is_told_of_an_outage() {
    let (db, upstream) = (TestDb::new().await, Upstream::broken());
    let fleet = upstream.replica(db.url(), "web-1").start().await.unwrap();
    let proxy = Proxy::start(db.port());
    let Ui { process: mut ui, address: app, path } =
        launch(&mut command(&db.url_via(proxy.port()), &["ui"])).await;
    let browser = Browser::desktop().await;
    browser.open(&format!("http://{app}{path}")).await;
    browser.shows("h1", "No rows yet").await;
    assert_eq!(browser.url().await, format!("http://{app}/overview"));

    // With no reload, and with no harm to what is being typed.
    browser.press("/").await;
    browser.press("hun").await;
    declare(&fleet, &["hung", "failing", "slow"]).await;
    browser.shows("h1", "2 of 3 rows not running well").await;
    browser.shows(".verdict", "the API answered 500").await;
    browser.shows(".charts", "Failures a minute").await;
    browser.press(&Key::Enter.to_string()).await;
    browser.shows("main footer", "1 row").await;
    assert_eq!(browser.url().await, format!("http://{app}/rows?q=hun"));

    browser.click("sync hung").await;
    browser.shows("#state", "Its pass has run for").await;
    browser.click("Suspend").await;
    browser.shows("h1", "Suspend sync hung?").await;
    browser.fill("reason", &format!("ticket 7{}", Key::Enter)).await;
    browser.shows("#done", "Suspended").await;
    browser.shows("#state", "ticket 7").await;
    let mut log = BufReader::new(ui.stderr.take().unwrap()).lines();
    let line = within("the log", log.next_line()).await.unwrap().unwrap();
    assert!(
        line.contains(r#"suspend kind "sync", key "hung", reason "ticket 7" user="127.0.0.1""#),
        "{line}"
    );

    upstream.answer_with(200);
    browser.click("Overview").await;
    browser.click("sync slow").await;
    browser.shows("#state", "Its passes take longer than its poll rate").await;
    browser.click("Overview").await;
    browser.shows("h1", "Nothing is wrong").await;
    proxy.all().refuse();
    proxy.all().cut_open();
    browser.shows("#stale", "The database is unavailable").await;
    browser.shows("h1", "Nothing is wrong").await;
    proxy.heal();
    browser.shows("#live", "Live").await;
    ui.kill().await.unwrap();
    browser.shows("#stale", "cannot be reached").await;
}

#[tokio::test]
async fn under_a_prefix_in_axum_rows_are_filtered_paged_and_changed_and_markup_stays_text() {
    let db = TestDb::new().await;
    let fleet = Upstream::broken().replica(db.url(), "<i id=injected>").start().await.unwrap();
    let key = r#""><img id=injected src=x>&a=b#"#;
    declare(&fleet, &["markup", key]).await;
    fleet
        .send(Declare::many((100..160).map(|n| Declare::new("idle", format!("t{n}")))))
        .await
        .unwrap();
    let dashboard = Dashboard::new(&fleet).axum_0_8_with(|_| async { everything() });
    let app = in_axum(Router::new().nest_service("/admin/fleet", dashboard)).await;
    let browser = Browser::desktop().await;
    let is_harmless = async || {
        let injected = "[document.getElementById('injected'), document.title == 'taken']";
        assert_eq!(browser.evaluate(injected).await, json!([null, false]));
    };

    browser.open(&format!("http://{app}/admin/fleet")).await;
    browser.shows(".verdict", "<script>document.title = 'taken'</script>").await;
    is_harmless().await;
    assert_eq!(browser.evaluate("getComputedStyle(document.body).margin").await, "0px");
    browser.click("See all 61").await;
    browser.fill("kind", "idle").await;
    browser.click("Search").await;
    eventually_eq(
        "the address",
        async || browser.url().await,
        format!("http://{app}/admin/fleet/rows?kind=idle&state=problems"),
    )
    .await;
    browser.click("Next page").await;
    browser.shows("main footer", "10 rows on this page").await;
    browser.open(&browser.url().await).await;
    browser.shows("tbody tr", "t150").await;

    browser.click("Clear").await;
    browser.shows("main footer", "50 rows").await;
    browser.fill("q", &format!("\"><IMG{}", Key::Enter)).await;
    browser.click("sync \"><img").await;
    browser.shows("h1", key).await;
    is_harmless().await;
    browser.click("Change").await;
    browser.fill("weight", "heavy").await;
    browser.click("Change").await;
    browser.shows("#refusal", "is no weight").await;
    is_harmless().await;
    browser.fill("weight", "42").await;
    browser.click("Change").await;
    browser.shows(".facts", "42").await;
    browser.click("<i id=injected>").await;
    browser.shows("h1", "Replica <i id=injected>").await;
    is_harmless().await;
    browser.click("Those with a problem").await;
    browser.shows("main footer", "1 row").await;
    browser.shows("tbody tr", "markup").await;
}

#[tokio::test]
async fn on_a_phone_in_actix_web_every_page_fits_and_a_replica_is_drained() {
    let (db, upstream) = (TestDb::new().await, Upstream::broken());
    let name = "orders-7d9f8c6b54-x2k9q.eu-central-1.internal";
    let holder = upstream.replica(db.url(), name).label("region", "eu").start().await.unwrap();
    let long_key = "k".repeat(200);
    declare(&holder, &["failing", &long_key]).await;
    let dashboard = Dashboard::new(&Fleet::builder(db.url()).start().await.unwrap());
    let app =
        in_actix_web(move || dashboard.actix_web_with("/fleet", |_| async { everything() })).await;
    let browser = Browser::phone().await;
    let fits = async |text: &str| {
        browser.shows("main", text).await;
        let too_wide = "[...document.querySelectorAll('html, .card, .scroll')].filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)";
        assert_eq!(browser.evaluate(too_wide).await, json!([]), "{text}");
        assert_eq!(browser.evaluate("innerWidth").await, 360);
    };

    browser.open(&format!("http://{app}/tools/fleet/")).await;
    browser.shows(".charts", "Passes a second").await;
    fits("the API answered 500").await;
    for (link, text) in [
        ("sync failing", "Last error"),
        ("Rows", "Key contains"),
        ("sync kkk", "Holders"),
        ("Replicas", "1 replica"),
        (name, "region=eu"),
        ("Drain", "claims no more"),
    ] {
        browser.click(link).await;
        fits(text).await;
    }
    browser.click("Cancel").await;
    browser.shows(".facts", "active").await;
    browser.click("Drain").await;
    fits("No other active replica in its scope runs sync").await;
    browser.click("Drain").await;
    browser.shows(".facts", "draining").await;
    browser.shows("main", "It holds no rows").await;
}
