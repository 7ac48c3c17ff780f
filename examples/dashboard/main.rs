//! A fleet on a bad night, with its dashboard: one row is slow, one is stuck and one fails, mail is
//! refused and blocks a row, and replicas come and go. It runs until Ctrl-C.
//!
//! Its one argument is the address to listen on, or `--check`, which ends it once all that shows.

#[path = "../support/client.rs"]
#[allow(dead_code, reason = "it checks no whole answer")]
mod client;
#[path = "../support/process.rs"]
#[allow(dead_code, reason = "these replicas send no messages")]
mod process;
mod replica;
#[path = "../support/mod.rs"]
mod support;

use std::net::SocketAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use pgfleet::cursor::Cursor;
use pgfleet::schedule::Schedule;
use pgfleet::ui::{Access, Dashboard};
use pgfleet::{BoxError, Declare, Fleet, Retire, SetLimit, Suspend, Tell};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use self::process::{Process, Signal};
use self::replica::{Charge, FAILING, Replica, SLOW, STUCK};
use self::support::Database;

const TENANTS: &str = "acme bolt cove dune echo fern gale halo iris jade kite lark \
                       mesa nova opal pine quay reef sage tide vale wren yarn zinc";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if let Some(replica) = process::role::<Replica>()? {
        return replica.run().await;
    }
    let argument = std::env::args().nth(1).unwrap_or("127.0.0.1:7447".into());
    let only_checks = argument == "--check";
    let listen = if only_checks { "127.0.0.1:0" } else { &argument };
    let listener = TcpListener::bind(listen).await.map_err(|error| {
        format!("cannot listen on {listen}: {error}; give another address, as in 127.0.0.1:8000")
    })?;
    let address = listener.local_addr()?;

    let db = Database::open("dashboard")?;
    let fleet = Fleet::builder(&db.url).schema(&db.schema).start().await?;
    declare(&fleet).await?;
    send_charges(&fleet).await?;
    println!("Of the sync rows, {SLOW} is slow, {STUCK} gets stuck and {FAILING} fails.");
    println!("The row billing/eu refuses mail, and one mail blocks billing/us.");
    println!("Open the link to log in. Ctrl-C ends it.");

    let dashboard = Dashboard::new(&fleet);
    let access = Access::read_only().allow_actions(true).show_secrets(true);
    // With no password, `serve` makes one and prints a link that logs in.
    let password = only_checks.then(|| format!("{:032x}", rand::random::<u128>()));
    tokio::select! {
        ended = dashboard.serve(listener, password.clone(), access) => ended?,
        ended = come_and_go(&db) => ended?,
        () = keep_busy(&fleet) => {}
        seen = timeout(Duration::from_secs(120), check(address, password)), if only_checks => seen??,
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(fleet.shutdown().await?)
}

async fn declare(fleet: &Fleet) -> Result<(), BoxError> {
    let outbox = format!(
        "CREATE TABLE {0}.outbox (
             id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
             url text NOT NULL DEFAULT 'https://example.com/hook');
         CREATE INDEX ON {0}.outbox (xid);
         INSERT INTO {0}.outbox (url) VALUES (DEFAULT), ('example.com/hook'), (DEFAULT)",
        fleet.schema()
    );
    fleet.pool().get().await?.batch_execute(&outbox).await?;

    let sync = |tenant| {
        let row = Declare::new("sync", tenant).config(json!({ "account": tenant }));
        // These stay on the replicas that stay.
        if [SLOW, STUCK, FAILING].contains(&tenant) {
            row.requires([("region", "eu")])
        } else {
            row
        }
    };
    let mut rows: Vec<_> = TENANTS.split(' ').map(sync).collect();
    for (key, cron) in [("usage", "* * * * *"), ("invoices", "0 2 * * *")] {
        rows.push(Declare::new("report", key).config(Schedule::new(cron)?));
    }
    for key in ["audit", "search", "webhooks"] {
        let cursor = Cursor::new((fleet.schema(), "outbox"));
        rows.push(Declare::new("relay", key).poll_rate(Duration::from_secs(5)).config(cursor));
    }
    rows.extend(["eu", "us"].map(|key| Declare::new("billing", key)));
    fleet.send(SetLimit::new("crm").rate(20, Duration::from_secs(1)).at_once(5)).await?;
    fleet.send(SetLimit::new("crm-account").rate(90, Duration::from_secs(60))).await?;
    fleet.send(Declare::many(rows)).await?;
    for tenant in ["wren", "yarn"] {
        fleet.send(Retire::new("sync", tenant)).await?;
    }
    fleet.send(Suspend::new("sync", "zinc").reason("their trial has ended")).await?;
    fleet.send(Tell::new("sync", "zinc", json!({ "refresh": "contacts" }))).await?;
    Ok(())
}

async fn send_charges(fleet: &Fleet) -> Result<(), BoxError> {
    let charge = |key, customer: &str, cents, currency: &str| {
        Tell::new(
            "billing",
            key,
            &Charge { customer: customer.into(), cents, currency: currency.into() },
        )
    };
    let refused = [
        charge("eu", "bolt", -1200, "EUR"),
        charge("eu", "cove", 4900, "DEM"),
        charge("eu", "fern", 0, "EUR"),
    ];
    // The worker fails on this one, so those behind it wait.
    let blocking = charge("us", "gale", i64::MAX, "USD");
    let good = TENANTS
        .split(' ')
        .flat_map(|tenant| [charge("eu", tenant, 900, "EUR"), charge("us", tenant, 900, "USD")]);
    let timers = [("acme", 1), ("echo", 24), ("iris", 14 * 24)].map(|(tenant, hours)| {
        charge("eu", tenant, 900, "EUR")
            .after(Duration::from_secs(hours * 3600))
            .timer(format!("renew-{tenant}"))
    });
    for mail in refused.into_iter().chain([blocking]).chain(good).chain(timers) {
        fleet.send(mail).await?;
    }
    Ok(())
}

/// Two replicas stay. Others join, and in turn shut down or crash.
async fn come_and_go(db: &Database) -> Result<(), BoxError> {
    let start = |number: u32, region: &str| {
        let (url, schema) = (db.url.clone(), db.schema.clone());
        let replica = Replica {
            url,
            schema,
            name: format!("web-7d9f8c6b54-{number:05x}"),
            region: region.into(),
        };
        Process::<()>::spawn(process::again(&replica)?)
    };
    let _staying = [start(0x2c9b1, "eu")?, start(0x8f4d6, "eu")?];
    for (number, signal) in (0xa31e7..).zip([Signal::TERM, Signal::KILL].into_iter().cycle()) {
        let mut visitor = start(number, "us")?;
        sleep(Duration::from_secs(rand::random_range(40..100))).await;
        // It has ended already if the database was down when it started.
        let _ = visitor.signal(signal);
        visitor.exit().await?;
        sleep(Duration::from_secs(15)).await;
    }
    Ok(())
}

/// Gives the cursors something to follow, whenever the database is up.
async fn keep_busy(fleet: &Fleet) {
    let insert = format!("INSERT INTO {}.outbox DEFAULT VALUES", fleet.schema());
    loop {
        if let Ok(client) = fleet.pool().get().await {
            let _ = client.batch_execute(&insert).await;
        }
        sleep(Duration::from_millis(500)).await;
    }
}

async fn check(address: SocketAddr, password: Option<String>) -> Result<(), BoxError> {
    let login = BASE64_STANDARD.encode(format!("check:{}", password.unwrap_or_default()));
    let login = format!("Authorization: Basic {login}\r\n");
    for (page, text) in [
        (format!("row?kind=sync&key={FAILING}"), "answered 500"),
        (format!("row?kind=sync&key={STUCK}"), "has not ended"),
        ("row?kind=billing&key=eu".into(), "DEM is not a currency"),
        ("row?kind=billing&key=eu".into(), "renew-iris"),
        ("row?kind=billing&key=us".into(), "blocks this row"),
        ("row?kind=relay&key=webhooks".into(), "has no scheme"),
        ("retired".into(), "wren"),
        ("limits".into(), "the busiest of"),
        ("overview".into(), &format!("key={SLOW}")),
    ] {
        let request = format!("GET /{page}");
        while !client::request_with(address, &request, &login).await?.contains(text) {
            sleep(Duration::from_millis(500)).await;
        }
        println!("{request} shows {text:?}");
    }
    Ok(())
}
