//! The main journeys.

use std::time::Duration;

use axum::Router;
use fantoccini::key::Key;
use pgfleet::ui::Dashboard;
use pgfleet::{Declare, Fleet, Kind, RetryPolicy, SetLimit, Tell, Tick};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::dashboard::{Ui, everything, in_actix_web, in_axum, launch, serve};
use crate::support::browser::Browser;
use crate::support::cli::command;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica};
use crate::support::holder::until;
use crate::support::incident::{Upstream, declare};
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually_eq, within};

/// The texts of what is cut off, or needs scrolling sideways.
const TOO_WIDE: &str = "[...document.querySelectorAll('html, .top, .card, .scroll')].filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)";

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
    browser.shows("h1", "2 things are wrong").await;
    browser.shows(".verdict", "the API answered 500").await;
    browser.shows(".charts", "Failures").await;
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
    browser.click("Not current").await;
    let still = "[document.getElementById('stale').checkVisibility(), document.body.dataset.state]";
    assert_eq!(browser.evaluate(still).await, json!([true, "Not current"]));
    browser.shows("#stale", "s ago").await;
    browser.shows("h1", "Nothing is wrong").await;
    proxy.heal();
    browser.shows("#live", "Live").await;
    browser.click("Live").await;
    browser.shows("#stale", "Updates are paused").await;
    browser.click("Paused").await;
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
    browser.click("See all 60").await;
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
    browser.click(r#"sync "\"><img"#).await;
    browser.shows("h1", &key[1..]).await;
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
        assert_eq!(browser.evaluate(TOO_WIDE).await, json!([]), "{text}");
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
    fits("2 rows of sync would stop").await;
    browser.click("Drain").await;
    browser.shows(".facts", "draining").await;
    browser.shows("main", "It holds no rows").await;
}

#[tokio::test]
async fn on_a_tablet_and_a_phone_on_its_side_nothing_is_cut_off_and_keys_look_different() {
    let (db, upstream) = (TestDb::new().await, Upstream::broken());
    let name = "orders-worker-7d9f8c6b54-x2k9q.eu-central-1.compute.internal";
    let fleet = upstream
        .replica(db.url(), name)
        .label("topology.kubernetes.io/zone", "eu-central-1a")
        .start()
        .await
        .unwrap();
    declare(&fleet, &["failing", "a b", "a  b", "", "\"\""]).await;
    fleet.send(Tell::new("sync", "failing", "x".repeat(300))).await.unwrap();
    fleet
        .send(SetLimit::new(name).rate(100_000, Duration::from_secs(900)).at_once(500))
        .await
        .unwrap();
    until(&db.client().await, "SELECT count(*) > 0 FROM pgfleet.activity").await;
    let (app, browser) = (serve(&fleet, everything()).await, Browser::desktop().await);

    for page in [
        "overview",
        "row?kind=sync&key=failing",
        "replicas",
        &format!("replica?name={name}"),
        "limits",
        "rows",
    ] {
        browser.open(&format!("http://{app}/{page}")).await;
        for width in [1280, 1024, 900, 768, 667, 568] {
            browser.resize(width, 700).await;
            assert_eq!(browser.evaluate(TOO_WIDE).await, json!([]), "{page} at {width}");
            assert_eq!(
                browser.evaluate("document.querySelector('.brand').offsetHeight < 30").await,
                true
            );
        }
    }
    let keys =
        browser.evaluate("[...document.querySelectorAll('.key')].map(key => key.innerText)").await;
    assert_eq!(keys, json!([r#""""#, r#""\"\"""#, r#""a  b""#, "a b", "failing"]));
}

#[tokio::test]
async fn on_call_clears_what_blocks_a_row_and_deals_with_refused_mail() {
    let db = TestDb::new().await;
    let handle = async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<String>().await? {
            match mail.body().as_str() {
                "poison" => return Err("it does not parse".into()),
                "junk" => mail.refuse("nobody wants it").await?,
                _ => mail.done().await?,
            }
        }
        Ok(())
    };
    let kind = Kind::new("inbox")
        .tick_retry(RetryPolicy::new(Duration::from_secs(1), Duration::from_secs(1)));
    let fleet = replica(db.url(), "a", LONG).worker_fn(kind, handle).start().await.unwrap();
    fleet.send(Declare::new("inbox", "x")).await.unwrap();
    holds(&fleet, &["x"]).await;
    for body in ["poison", "junk", "good"] {
        fleet.send(Tell::new("inbox", "x", body)).await.unwrap();
    }
    let (app, browser) = (serve(&fleet, everything()).await, Browser::desktop().await);
    browser.open(&format!("http://{app}/")).await;
    browser.shows(".verdict", "it does not parse").await;
    browser.open(&format!("http://{app}/row?kind=inbox&key=x")).await;
    browser.shows("#waiting h2", "3").await;
    browser.click("Set aside").await;
    browser.shows("h1", "Set aside what blocks inbox x?").await;
    browser.click("Set aside").await;
    browser.shows("#set_aside", "nobody wants it").await;
    browser.shows("#set_aside h2", "2").await;

    browser.click("Overview").await;
    browser.shows("h1", "2 messages were set aside").await;
    browser.click("See what is set aside").await;
    browser.shows(".mails", "junk").await;
    browser.click("Drop").await;
    browser.shows("main", "This cannot be undone").await;
    browser.click("Drop").await;
    browser.shows("#set_aside h2", "1").await;
    browser.click("Resend").await;
    browser.shows("h1", "Resend this mail").await;
    browser.click("Resend").await;
    browser.shows("#blocker", "blocks this row").await;
}
