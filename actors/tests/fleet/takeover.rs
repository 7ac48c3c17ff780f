//! `crash_grace`: a crashed replica's rows move at once, and a live one's stay.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgfleet_actors::messages::Declare;
use pgfleet_actors::model::MANAGER_KIND;
use pgfleet_actors::model::StopReason::LeaseLost;
use pgfleet_actors::sim::Step;
use pgfleet_actors::{Kind, ManagerConfig, RunnerConfig};
use tokio::time::Instant;
use tracing::Level;

use crate::support::What::*;
use crate::support::*;

fn grace(grace: Duration) -> Options {
    Options { config: ManagerConfig::default().crash_grace(grace), ..Options::default() }
}

/// `a` runs the row `x` and has just renewed; `b` waits for it.
async fn holder_and_peer(w: &World, a: Options, b: Options) -> (Replica, Replica) {
    w.apply(row("x"));
    let (a, b) = (w.start_with("a", a).await, w.start_with("b", b).await);
    sleep(secs(2)).await;
    let renewals = || a.link.times(Call::Renew).len();
    let before = renewals();
    until("a renews", secs(12), || renewals() > before).await;
    sleep(millis(5)).await;
    (a, b)
}

async fn both_with_a_grace(w: &World) -> (Replica, Replica) {
    holder_and_peer(w, grace(secs(1)), grace(secs(1))).await
}

/// Each pass is polled every 10 ms, and never ends. Returns when a pass was polled, from a time on.
fn passes_spin(w: &World) -> impl Fn(Instant) -> Vec<Instant> + use<> {
    let polls = Arc::new(Mutex::new(Vec::new()));
    let log = polls.clone();
    w.app.on_tick(move |_, _| {
        let log = log.clone();
        async move {
            loop {
                log.lock().unwrap().push(Instant::now());
                sleep(millis(10)).await;
            }
        }
    });
    move |since| polls.lock().unwrap().iter().copied().filter(|&at| at > since).collect()
}

async fn until_b_holds(w: &World) -> Duration {
    until("b takes over", secs(70), || w.holders("x") == ["b"]).await
}

#[track_caller]
fn assert_undisturbed(w: &World, since: Instant) {
    assert_eq!(w.history(since), []);
    assert_eq!(w.app.story("x"), [Built("{}".into()), Began]);
}

#[test]
fn a_crashed_replicas_rows_move_after_a_reconcile_and_the_grace() {
    for listens in [true, false] {
        world(async |w| {
            let options = Options { listens, ..grace(secs(1)) };
            let (a, _b) = holder_and_peer(w, options.clone(), options).await;
            let began = Instant::now();
            a.crash();
            assert_within(until_b_holds(w).await, 1.0..=2.2);
            assert_eq!(w.history(began)[0].step, Step::SessionClosed);
        });
    }
}

#[test]
fn a_witness_goes_by_the_holders_grace() {
    for (holder, witness) in [(5.0, 0.1), (0.1, 5.0)] {
        world(async |w| {
            let [a, b] = [holder, witness].map(|seconds| grace(Duration::from_secs_f64(seconds)));
            let (a, _b) = holder_and_peer(w, a, b).await;
            a.crash();
            assert_within(until_b_holds(w).await, holder..=holder + 1.2);
        });
    }
}

#[test]
fn a_replica_with_the_option_off_is_neither_watched_nor_a_witness() {
    for holder_has_it in [true, false] {
        world(async |w| {
            let mut options = [grace(secs(1)), Options::default()];
            options.rotate_left(usize::from(!holder_has_it));
            let [a, b] = options;
            let (a, b) = holder_and_peer(w, a, b).await;
            a.crash();
            assert_within(until_b_holds(w).await, 29.9..=32.0);
            let plain = if holder_has_it { b } else { a };
            for call in [Call::Connect, Call::Look, Call::LastLook] {
                assert_eq!(plain.link.times(call), []);
            }
        });
    }
}

#[test]
fn a_holder_that_reconnects_within_the_grace_keeps_its_rows_and_its_workers() {
    for side in [Side::Both, Side::Replica, Side::Server] {
        for refused_for in [0, 300, 850] {
            world(async |w| {
                let polls = passes_spin(w);
                // A holder that sees nothing close must first find out from a reconcile.
                let options = grace(secs(if side == Side::Server { 3 } else { 1 }));
                let (a, b) = holder_and_peer(w, options.clone(), options).await;
                let began = Instant::now();
                a.link.reset(side);
                a.link.always(Call::Connect, Fate::Refused);
                b.tell(pgfleet_actors::messages::Reconcile);
                sleep(millis(refused_for)).await;
                a.link.heal();
                sleep(secs(60)).await;
                assert_undisturbed(w, began);
                assert!(!polls(began + secs(59)).is_empty());
            });
        }
    }
}

#[test]
fn a_holder_that_is_paused_still_shuts_down_in_time() {
    world(async |w| {
        let polls = passes_spin(w);
        let (a, _b) = both_with_a_grace(w).await;
        a.link.reset(Side::Both);
        a.link.always(Call::Connect, Fate::Refused);
        sleep(millis(50)).await;
        let began = Instant::now();
        let _ = a.shut_down().await;
        assert_within(began.elapsed(), 0.0..=27.0);
        until_b_holds(w).await;
        assert!(polls(began).iter().all(|&at| at >= w.moves(began)[0]));
    });
}

#[test]
fn a_holder_with_no_new_session_stops_polling_before_its_peer_begins() {
    for fate in [Fate::Refused, Fate::Swallowed] {
        world(async |w| {
            let polls = passes_spin(w);
            let (a, _b) = both_with_a_grace(w).await;
            let began = Instant::now();
            a.link.reset(Side::Both);
            a.link.cut(fate);
            assert_within(until_b_holds(w).await, 1.0..=2.2);
            let taken = w.moves(began)[0];
            assert!(polls(began).iter().all(|&at| at >= taken));

            sleep(secs(3)).await;
            a.link.heal();
            until("a drops its worker", secs(8), || w.app.story("x").contains(&Dropped)).await;
            assert!(w.app.story("x").ends_with(&[Cut(Some(LeaseLost)), Hook(LeaseLost), Dropped]));
        });
    }
}

#[test]
fn a_holder_pauses_even_while_its_actors_are_blocked() {
    world(async |w| {
        let _ = passes_spin(w);
        let (a, _b) = both_with_a_grace(w).await;
        a.block_actors();
        a.link.reset(Side::Both);
        a.link.cut(Fate::Refused);
        assert_within(until_b_holds(w).await, 1.0..=2.2);
        sleep(secs(5)).await;
    });
}

#[test]
fn a_restart_of_the_server_ends_no_lease_whoever_comes_back_first() {
    for (first, then) in [(0, 10), (5, 5), (10, 0)] {
        world(async |w| {
            let polls = passes_spin(w);
            // The outage is longer than the time-out, which must not count it.
            let kinds = vec![Kind::new(KIND).timeout(secs(17))];
            let (a, b) =
                holder_and_peer(w, Options { kinds, ..grace(secs(1)) }, grace(secs(1))).await;
            let began = Instant::now();
            for replica in [&a, &b] {
                replica.link.reset(Side::Both);
                replica.link.cut(Fate::Refused);
            }
            sleep(secs(first)).await;
            b.link.heal();
            sleep(secs(then)).await;
            assert_eq!(polls(began), []);
            a.link.heal();
            sleep(secs(3)).await;
            assert_undisturbed(w, began);
            assert!(!polls(began).is_empty());
        });
    }
}

#[test]
fn a_time_out_leaves_out_the_time_for_which_the_pass_was_paused() {
    world(async |w| {
        let _ = passes_spin(w);
        w.apply(row("x"));
        let kinds = vec![Kind::new(KIND).timeout(secs(4))];
        let a = w.start_with("a", Options { kinds, ..grace(secs(1)) }).await;
        sleep(secs(2)).await;
        a.link.reset(Side::Both);
        a.link.cut(Fate::Refused);
        sleep(secs(8)).await;
        a.link.heal();
        until("the pass times out", secs(10), || w.app.story("x").contains(&Dropped)).await;
        assert_within(w.app.times("x", &Dropped)[0] - w.app.ticks("x")[0], 12.0..=13.6);
    });
}

#[test]
fn a_frozen_or_silent_holder_keeps_its_rows_for_the_ttl() {
    for is_frozen in [true, false] {
        world(async |w| {
            w.app.passes_wait();
            let (a, _b) = both_with_a_grace(w).await;
            let renewed = *a.link.times(Call::Renew).last().unwrap();
            if is_frozen {
                a.freeze()
            } else {
                a.link.cut(Fate::Swallowed)
            }
            // The silent one closes its session when its passes have stopped, and a peer may see that.
            assert_within(until_b_holds(w).await, if is_frozen { 29.9 } else { 27.9 }..=32.0);
            if !is_frozen {
                assert_within(w.app.times("x", &Ended(Some(LeaseLost)))[0] - renewed, 24.0..=24.01);
            }
        });
    }
}

#[test]
fn a_renewal_that_hangs_pauses_nothing() {
    world(async |w| {
        let polls = passes_spin(w);
        let (a, _b) = both_with_a_grace(w).await;
        let began = Instant::now();
        a.link.cut(Fate::Swallowed);
        sleep(secs(17)).await;
        a.link.heal();
        sleep(secs(30)).await;
        assert_undisturbed(w, began);
        assert!(gaps(&polls(began)).iter().all(|&gap| gap < 0.02));
    });
}

#[test]
fn a_session_that_may_have_been_recorded_pauses_the_passes_when_it_is_dropped() {
    world(async |w| {
        let _ = passes_spin(w);
        let (a, _b) = both_with_a_grace(w).await;
        // The second renewal is on a new session. It lands, and its answer comes too late.
        let mut fates = [Fate::Refused, Fate::Answered(Duration::ZERO, secs(6))].into_iter();
        a.link.plan(move |call| match call {
            Call::Renew => fates.next().unwrap_or(Fate::Refused),
            Call::Reconcile => Fate::Refused,
            _ => FINE,
        });
        assert_within(until_b_holds(w).await, 14.0..=19.0);
        sleep(secs(1)).await;
    });
}

#[test]
fn a_holder_finds_out_from_its_reconcile_that_the_server_has_closed_its_session() {
    world(async |w| {
        let polls = passes_spin(w);
        let (a, _b) = holder_and_peer(w, grace(secs(2)), grace(secs(2))).await;
        let began = Instant::now();
        a.link.reset(Side::Server);
        a.link.always(Call::Connect, Fate::Refused);
        until_b_holds(w).await;
        let taken = w.moves(began)[0];
        assert!(polls(began + millis(1150)).iter().all(|&at| at >= taken));
    });
}

/// This is the exception to promise 2.
#[test]
fn a_holder_that_cannot_learn_of_the_close_runs_beside_the_next() {
    world(async |w| {
        let _ = passes_spin(w);
        let (a, _b) = both_with_a_grace(w).await;
        a.link.reset(Side::Server);
        a.link.cut(Fate::Swallowed);
        assert_within(until_b_holds(w).await, 1.0..=2.2);
        until("two workers", secs(2), || w.app.workers() == 2).await;
        until("the first is dropped", secs(28), || w.app.workers() == 1).await;
    });
}

#[test]
fn behind_a_pooler_it_warns_once_and_goes_by_the_ttl() {
    world(async |w| {
        let polls = passes_spin(w);
        let (a, _b) = both_with_a_grace(w).await;
        logs::take(Level::WARN);
        a.link.put_pooler_in_front();
        for _ in 0..3 {
            a.link.reset(Side::Both);
            sleep(secs(2)).await;
        }
        let warnings = logs::take(Level::WARN);
        assert!(matches!(&warnings[..], [one] if one.contains("pooler")), "{warnings:?}");

        let began = Instant::now();
        a.link.reset(Side::Both);
        a.link.cut(Fate::Refused);
        assert_within(until_b_holds(w).await, 27.0..=32.0);
        assert!(polls(began).len() > 2000);
    });
}

#[test]
fn a_standby_is_a_witness_and_takes_over_at_its_next_attempt() {
    world(async |w| {
        w.apply(Declare::new(MANAGER_KIND, "").target(1));
        let runner = RunnerConfig::default().retry_delay(secs(5));
        let (a, _b) =
            holder_and_peer(w, grace(secs(1)), Options { runner, ..grace(secs(1)) }).await;
        a.crash();
        assert_within(until_b_holds(w).await, 1.0..=7.2);
    });
}

#[test]
fn a_restore_that_puts_an_earlier_session_back_ends_no_lease() {
    world(async |w| {
        let _ = passes_spin(w);
        let (a, b) = holder_and_peer(w, grace(millis(100)), grace(secs(1))).await;
        let (backup, began) = (w.db.back_up(), Instant::now());
        // The witness misses the second session, and looks first after the restore.
        b.block_actors();
        a.link.reset(Side::Both);
        sleep(millis(1500)).await;
        a.block_actors();
        w.app.restore(&backup);
        b.thaw();
        sleep(secs(1)).await;
        a.thaw();
        sleep(secs(3)).await;
        assert_undisturbed(w, began);

        a.crash();
        assert_within(until_b_holds(w).await, 0.1..=1.3);
    });
}

#[test]
fn a_lease_with_more_claims_than_one_sweep_frees_says_why_for_each() {
    world(async |w| {
        (0..5).for_each(|n| w.apply(row(&n.to_string())));
        let a = w.start_with("a", grace(secs(1))).await;
        let _b = w.start_with("b", grace(secs(1))).await;
        w.db.limit_sweeps(Some(1));
        let began = Instant::now();
        a.crash();
        sleep(secs(5)).await;
        let history = w.history(began);
        assert_eq!(history.iter().filter(|entry| entry.step == Step::SessionClosed).count(), 5);
    });
}

#[test]
fn an_idle_replica_makes_no_further_call() {
    world(async |w| {
        let (a, _b) = both_with_a_grace(w).await;
        let began = Instant::now();
        sleep(secs(100)).await;
        let calls = a.link.calls_since(began);
        assert!(
            calls.iter().all(|call| matches!(call, Call::Reconcile | Call::Renew | Call::Summary)),
            "{calls:?}"
        );
        assert!(calls.len() <= 125, "{}", calls.len());
    });
}
