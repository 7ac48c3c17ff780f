//! What a fleet tells about itself: logs, events, health and metrics.

use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use pgfleet::testing::TestInstance;
use pgfleet::{Ask, Declare, Error, Event, GetStatus, Health, Kind, StopReason, Subscribe, Tick};
use tokio::sync::watch;
use tracing::Level;

use crate::support::db::TestDb;
use crate::support::fleet::{LONG, holds, replica, status, value};
use crate::support::logs::Logs;
use crate::support::proxy::Proxy;
use crate::support::wait::{eventually, eventually_eq, within};

const FAST: Duration = Duration::from_millis(10);

#[tokio::test]
async fn a_pass_has_a_span_and_a_healthy_fleet_is_quiet() {
    let logs = Logs::capture();
    let db = TestDb::new().await;
    let start = async |name| {
        let pass = |_| async {
            tracing::debug!("in the pass");
            Ok(())
        };
        replica(db.url(), name, LONG).worker_fn("k", pass).start().await.unwrap()
    };
    let (a, b) = (start("a").await, start("b").await);
    let at_start = logs.at_least(Level::INFO).len();

    a.send(Declare::new("k", "x").poll_rate(FAST)).await.unwrap();
    let passes =
        eventually("passes", async || logs.containing("in the pass"), |passes| passes.len() > 20)
            .await;
    let declines =
        eventually("a decline", async || logs.containing("declined"), |found| !found.is_empty())
            .await;

    let instances = [status(&a).await.instances, status(&b).await.instances].concat();
    let fields = ["kind", "key", "token"].map(|name| passes[0].field(name).unwrap());
    assert_eq!(fields, ["k", "x", &instances[0].token.to_string()]);
    assert_eq!(declines[0].level, Level::DEBUG);
    let loud = logs.at_least(Level::INFO);
    assert_eq!(loud.len(), at_start, "{loud:#?}");
}

#[tokio::test]
async fn health_tells_reconnecting_from_stopped_and_the_events_end_with_the_fleet() {
    let db = TestDb::new().await;
    let proxy = Proxy::start(db.port());
    let builder = replica(&db.url_via(proxy.port()), "a", LONG);
    let fleet = builder.worker_fn("k", |_| async { Ok(()) }).start().await.unwrap();
    let mut events = fleet.send(Subscribe).await.unwrap();

    proxy.all().refuse();
    proxy.all().cut_open();
    eventually_eq("the health", async || fleet.health(), Health::Reconnecting).await;
    proxy.heal();
    eventually_eq("the health", async || fleet.health(), Health::Healthy).await;
    fleet.shutdown().await.unwrap();

    let mut healths = Vec::new();
    while let Some(event) = within("the next event", events.recv()).await {
        if let Event::Health(health) = event {
            healths.push(health);
        }
    }
    assert_eq!(healths, [Health::Reconnecting, Health::Healthy, Health::Stopped]);
    assert_eq!(fleet.send(GetStatus).await.unwrap_err(), Error::Stopped);
    assert_eq!(fleet.shutdown().await, Ok(()));
}

#[tokio::test]
async fn metrics_are_labelled_by_kind_and_never_by_key() {
    let prometheus = PrometheusBuilder::new().install_recorder().unwrap();
    let db = TestDb::new().await;
    let start = async |name| {
        let pass = |tick: Tick| async move { Err(format!("{} broke", tick.key()).into()) };
        replica(db.url(), name, Duration::from_secs(5))
            .worker_fn("metered", pass)
            .start()
            .await
            .unwrap()
    };
    let holder = start("a").await;
    holder.send(Declare::new("metered", "secret-key").poll_rate(FAST)).await.unwrap();
    holds(&holder, &["secret-key"]).await;
    let _loser = start("b").await;
    let echo = replica(db.url(), "c", LONG).worker_fn("mailed", async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<bool>().await? {
            mail.done().await?;
        }
        Ok(())
    });
    let echo = echo.start().await.unwrap();
    echo.send(Declare::new("mailed", "secret-key")).await.unwrap();
    echo.ask::<()>(Ask::new("mailed", "secret-key", true)).await.unwrap();
    echo.ask::<()>(Ask::new("mailed", "secret-key", "unreadable")).await.unwrap_err();

    echo.send(pgfleet::SetLimit::new("metered").at_once(1)).await.unwrap();
    let permit = echo.acquire_for("metered", "secret-key").await.unwrap();
    permit.pause(LONG).await.unwrap();
    assert!(echo.try_acquire_for("metered", "secret-key").await.unwrap().is_none());

    // The two replicas share the gauges, and each sets them in turn.
    for series in [
        r#"pgfleet_instances{kind="metered"}"#,
        r#"pgfleet_rows_backing_off{kind="metered"}"#,
        r#"pgfleet_claims_total{kind="metered",outcome="won"}"#,
        r#"pgfleet_claims_total{kind="metered",outcome="declined"}"#,
        r#"pgfleet_tick_duration_seconds_count{kind="metered"}"#,
        r#"pgfleet_tick_lateness_seconds_count{kind="metered"}"#,
        r#"pgfleet_tick_failures_total{kind="metered"}"#,
        r#"pgfleet_lease_renewals_total{outcome="renewed"}"#,
        "pgfleet_reconcile_duration_seconds_count",
        r#"pgfleet_mail_total{kind="mailed",outcome="answered"}"#,
        r#"pgfleet_mail_total{kind="mailed",outcome="refused"}"#,
        r#"pgfleet_mail_wait_seconds_count{kind="mailed"}"#,
        r#"pgfleet_asks_total{outcome="answered"}"#,
        r#"pgfleet_asks_total{outcome="refused"}"#,
        "pgfleet_ask_duration_seconds_count",
        r#"pgfleet_permits_total{limit="metered",outcome="given"}"#,
        r#"pgfleet_permits_total{limit="metered",outcome="refused"}"#,
        r#"pgfleet_permit_wait_seconds_count{limit="metered"}"#,
        r#"pgfleet_limit_pauses_total{limit="metered"}"#,
    ] {
        let level = async || {
            let text = prometheus.render();
            text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse::<f64>().ok())
        };
        eventually(series, level, |level| level.is_some_and(|level| level >= 1.0)).await;
    }
    assert!(!prometheus.render().contains("secret-key"));
}

#[tokio::test]
async fn a_reconnected_socket_reads_running_once_its_pass_says_that_it_is_healthy() {
    let db = TestDb::new().await;
    let (reconnect, is_connected) = watch::channel(false);
    let socket = move |tick: Tick| {
        let is_connected = *is_connected.borrow();
        async move {
            if !is_connected {
                return Err("connection refused".into());
            }
            tick.healthy();
            Err(tick.cancelled().await.into())
        }
    };
    // The pass is dropped well before the minute after which it would count as a success anyway.
    let kind = Kind::new("device").long_running().timeout(Duration::from_secs(45));
    let builder = || replica(db.url(), "a", LONG).worker_fn(kind.clone(), socket.clone());
    let fleet = builder().start().await.unwrap();
    fleet.send(Declare::new("device", "x")).await.unwrap();
    let sql = db.client().await;
    let state = "SELECT concat_ws(', ', state, failures > 0, last_error) FROM pgfleet.worker_state";
    let state = async || value::<String>(&sql, state).await;
    eventually_eq("the state", state, "failing, t, connection refused").await;
    reconnect.send_replace(true);
    eventually_eq("the state", state, "running, f, connection refused").await;
    assert!(status(&fleet).await.instances[0].busy);
    fleet.shutdown().await.unwrap();

    let mut instance = TestInstance::claim(builder(), Declare::new("device", "x")).await.unwrap();
    let ended = instance.tick_until(async { StopReason::Drain }).await.unwrap_err();
    assert_eq!(ended.downcast_ref(), Some(&StopReason::Drain));
}
