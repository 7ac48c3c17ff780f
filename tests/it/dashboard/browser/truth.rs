//! What a page that stays open says while its fleet dies.

use pgfleet::Fleet;
use serde_json::json;

use crate::dashboard::{everything, serve};
use crate::support::browser::Browser;
use crate::support::cli::run;
use crate::support::db::TestDb;
use crate::support::holder::until;
use crate::support::incident::{Upstream, declare};
use crate::support::proxy::Proxy;
use crate::support::wait::eventually_eq;

#[tokio::test]
async fn a_dead_fleet_has_one_cause_and_its_rates_fall_to_nothing() {
    let (db, upstream) = (TestDb::new().await, Upstream::broken());
    let (sql, fleet, proxy) = (
        db.client().await,
        Fleet::builder(db.url()).start().await.unwrap(),
        Proxy::start(db.port()),
    );
    let mut replicas = Vec::new();
    for name in ["web-1", "web-2", "web-3"] {
        replicas.push(upstream.replica(&db.url_via(proxy.port()), name).start().await.unwrap());
    }
    declare(&fleet, &["a", "b", "c", "d", "e", "f", "g", "h", "i"]).await;
    until(&sql, "SELECT sum(passes) > 0 FROM pgfleet.activity").await;
    let (app, browser) = (serve(&fleet, everything()).await, Browser::desktop().await);
    browser.open(&format!("http://{app}/overview")).await;
    browser.shows("h1", "Nothing is wrong").await;
    let rates = "[document.querySelector('.chart strong'), document.querySelector('.pair td.number')].map(rate => rate.innerText == '0')";
    eventually_eq("the rates", async || browser.evaluate(rates).await, json!([false, false])).await;

    // The time that the leases have left is set by hand, so that no refresh can miss a stage.
    proxy.all().silence();
    proxy.all().silence_open();
    sql.batch_execute(
        "UPDATE pgfleet.lease SET ttl = '10 min', expires_at = now() + interval '4 min'",
    )
    .await
    .unwrap();
    browser.shows(".verdict.bad h1", "All 3 replicas have been silent for 6m").await;
    let check = run(db.url(), "check").await;
    assert!(
        check.code == 1 && check.out.starts_with("PROBLEM: all 3 replicas have been silent"),
        "{check:?}"
    );

    let later = "UPDATE pgfleet.lease SET ttl = '30 s', expires_at = now() - interval '10 s';
                 UPDATE pgfleet.kind_summary SET at = at - interval '1 min'";
    sql.batch_execute(later).await.unwrap();
    browser.shows("h1", "All 3 replicas stopped").await;
    browser.shows(".verdict", "9 of 9 rows not running well").await;
    browser.shows(".next", "start it again").await;
    assert_eq!(
        browser.evaluate("document.querySelectorAll('.finding, .examples').length").await,
        1
    );
    assert_eq!(browser.evaluate(rates).await, json!([true, true]));
    assert!(
        browser
            .evaluate("document.title")
            .await
            .as_str()
            .unwrap()
            .starts_with("All 3 replicas stopped")
    );
}
