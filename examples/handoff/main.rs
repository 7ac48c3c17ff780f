//! Measures handoff and placement with real processes: mostly 3 replicas and 1,000 rows, with the
//! default settings. It prints each figure beside its limit, and fails if one is over.
//!
//! Run it with `--release`, on a quiet machine. It takes about three minutes: the scenarios run
//! side by side, each on a server of its own, and take turns at the moments that they time.
//! With the argument `placement` it runs the scenarios of placement instead, and with `takeover`
//! those of `crash_grace`.

mod figure;
#[allow(dead_code)]
#[path = "../../tests/it/support/pgbouncer.rs"]
mod pgbouncer;
mod placement;
#[path = "../support/process.rs"]
mod process;
#[allow(dead_code)]
#[path = "../../tests/it/support/proxy.rs"]
mod proxy;
mod replica;
mod scenarios;
mod stage;
#[path = "../support/mod.rs"]
mod support;
mod takeover;
#[allow(dead_code)]
#[path = "../../tests/it/support/wait.rs"]
mod wait;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, try_join_all};
use pgfleet::BoxError;
use pgfleet::testing::TempPostgres;
use tokio::sync::Mutex;

use self::figure::Figure;
use self::placement::{
    failing_everywhere, no_room, sick_replica, two_regions, weights_and_sizes, wobbling_weights,
};
use self::scenarios::{
    News, crash_loop, join, many_kinds, nothing_changes, rolling_restart, sigkill, sigterm,
};
use self::support::Database;
use self::takeover::{QUICK, USUAL, Wait, ttl_decides};

type Scenario<'a> = (&'static str, LocalBoxFuture<'a, figure::Figures>);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    if let Some(replica) = process::role::<replica::Replica>()? {
        return replica.run().await;
    }
    let turn = &Mutex::new(());
    // The scenarios that only count can do without flushing to disk.
    let timed = |name| Database::open_with(name, TempPostgres::builder().durable());
    let handoffs = || -> Result<Vec<Scenario>, BoxError> {
        Ok(vec![
            ("SIGTERM", sigterm(timed("term")?, turn, News::Notified).boxed_local()),
            ("SIGKILL", sigkill(timed("kill")?, turn, News::Notified).boxed_local()),
            ("SIGTERM, no NOTIFY", sigterm(timed("term_poll")?, turn, News::Polled).boxed_local()),
            ("SIGKILL, no NOTIFY", sigkill(timed("kill_poll")?, turn, News::Polled).boxed_local()),
            ("Two replicas join one", join(timed("join")?, turn).boxed_local()),
            ("30 kinds of one row each", many_kinds(Database::open("kinds")?).boxed_local()),
            ("Rolling restart", rolling_restart(timed("rolling")?, turn).boxed_local()),
            ("Nothing changes for 150 s", nothing_changes(Database::open("still")?).boxed_local()),
            ("One replica crash-loops", crash_loop(Database::open("crash")?).boxed_local()),
        ])
    };
    let placement = || -> Result<Vec<Scenario>, BoxError> {
        Ok(vec![
            ("Two regions", two_regions(Database::open("regions")?).boxed_local()),
            ("Weights and sizes", weights_and_sizes(Database::open("weights")?).boxed_local()),
            ("Weights wobble by 5%", wobbling_weights(Database::open("wobble")?).boxed_local()),
            ("A crash leaves 80% room", no_room(timed("room")?, turn).boxed_local()),
            ("A kind fails on one", sick_replica(Database::open("sick")?).boxed_local()),
            ("A row fails everywhere", failing_everywhere(Database::open("fails")?).boxed_local()),
        ])
    };
    // They take their turns in this order, so those that wait longest come first.
    let takeovers = || -> Vec<Scenario> {
        vec![
            ("Idle", takeover::idle(turn).boxed_local()),
            ("SIGKILL", takeover::sigkill(turn, USUAL).boxed_local()),
            ("SIGKILL, 250 ms timings", takeover::sigkill(turn, QUICK).boxed_local()),
            ("Connections are reset", takeover::reset(turn).boxed_local()),
            ("Reset, and refused for 5 s", takeover::refused(turn).boxed_local()),
            ("Postgres restarts", takeover::server_restart(turn).boxed_local()),
            ("A shared proxy restarts", takeover::proxy_restart(turn).boxed_local()),
            ("SIGSTOP", ttl_decides(turn, Wait::Stopped).boxed_local()),
            ("A silent network", ttl_decides(turn, Wait::Silent).boxed_local()),
            ("SIGKILL behind PgBouncer", ttl_decides(turn, Wait::Pooled).boxed_local()),
            ("SIGKILL, the option off", ttl_decides(turn, Wait::OptionOff).boxed_local()),
        ]
    };
    // Together the groups would be more fleets than two cores can time.
    let scenarios = match std::env::args().nth(1).as_deref() {
        None => handoffs()?,
        Some("placement") => placement()?,
        Some("takeover") => takeovers(),
        Some(other) => {
            return Err(
                format!("{other:?} is unknown; give `placement`, `takeover` or nothing").into()
            );
        }
    };
    eprintln!("Measuring. This takes two or three minutes.");
    let runs = scenarios.into_iter().map(|(event, scenario)| async move {
        let figures = scenario.await.map_err(|error| format!("{event}: {error}"))?;
        eprintln!("done: {event}");
        Ok::<_, BoxError>((event, figures))
    });
    let results = tokio::select! {
        results = try_join_all(runs) => results?,
        _ = tokio::signal::ctrl_c() => return Err("interrupted".into()),
    };

    println!("\n{:27}{:42}{:>9}{:>9}", "Event", "Figure", "Measured", "Limit");
    let mut misses = 0;
    for (event, figures) in results {
        for (i, Figure { what, measured, limit, decimals }) in figures.into_iter().enumerate() {
            let event = if i == 0 { event } else { "" };
            let verdict = if measured > limit { "  OVER" } else { "" };
            println!("{event:27}{what:42}{measured:9.decimals$}{limit:9.decimals$}{verdict}");
            misses += usize::from(measured > limit);
        }
    }
    if misses > 0 {
        return Err(format!("figures over their limit: {misses}").into());
    }
    Ok(())
}
