//! Rows that fail on one replica, and work on another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgfleet_actors::RetryAfter;
use pgfleet_actors::messages::{Move, Remove};
use pgfleet_actors::sim::Step;
use pgfleet_actors::worker::WorkerContext;

use super::*;

/// Makes every constructor, or every pass, fail on the replicas whose names begin with `bad`.
/// Setting the flag mends them.
fn break_on(w: &World, bad: &'static str, in_constructor: bool) -> Arc<AtomicBool> {
    let (db, mended) = (w.db.clone(), Arc::new(AtomicBool::new(false)));
    let is_mended = mended.clone();
    let script = move |context: WorkerContext, _| {
        let is_bad = db.name_of(context.claim().lease.id).is_some_and(|name| name.starts_with(bad));
        std::future::ready(if is_bad && !is_mended.load(Relaxed) {
            Err("boom".into())
        } else {
            Ok(())
        })
    };
    if in_constructor {
        w.app.on_build(script)
    } else {
        w.app.on_tick(script)
    }
    mended
}

/// A fleet in which `c` has just been dealt a third of 30 rows, which will fail there.
async fn one_bad_of_three(w: &World, in_constructor: bool) -> (Arc<AtomicBool>, [Replica; 3]) {
    let mended = break_on(w, "c", in_constructor);
    let fleet = steady(w, ["a", "b", "c"], Options::default()).await;
    declare(w, 0..30, |row, _| row.poll_rate(secs(5)));
    until("all are dealt", secs(1), || counts(w, ["a", "b", "c"]) == [10; 3]).await;
    (mended, fleet)
}

#[test]
fn the_rows_of_a_sick_replica_run_on_the_others_within_30_seconds_and_stay() {
    for in_constructor in [true, false] {
        world(async |w| {
            let _fleet = one_bad_of_three(w, in_constructor).await;
            let took =
                until("they leave", secs(30), || counts(w, ["a", "b", "c"]) == [15, 15, 0]).await;
            let left = Instant::now();
            for _ in 0..3600 {
                sleep(secs(1)).await;
                assert!(counts(w, ["c"]) <= [1], "a trial is of one row");
            }
            let history =
                w.history(left).into_iter().filter(|entry| matches!(entry.step, Step::Claimed(_)));
            let (trials, returns): (Vec<_>, Vec<_>) =
                history.partition(|entry| &*entry.claim.holder == "c");
            let times: Vec<_> = trials.iter().map(|entry| entry.at).collect();
            println!(
                "a sick replica's rows leave in {took:?}; its trials are {:?} apart",
                gaps(&times)
            );
            assert_gaps(&times, &[120.0, 240.0, 480.0, 960.0], 0.15);
            assert_eq!((trials.len(), returns.len(), sick(w)), (5, 5, vec!["c".into()]));
        });
    }
}

#[test]
fn a_mended_replica_passes_its_trial_and_gets_its_part_back() {
    for in_constructor in [true, false] {
        world(async |w| {
            let (mended, _fleet) = one_bad_of_three(w, in_constructor).await;
            until("it is sick", secs(30), || sick(w) == ["c"] && counts(w, ["c"]) == [0]).await;
            mended.store(true, Relaxed);
            settles_within(w, secs(100)).await;
            assert_eq!((counts(w, ["a", "b", "c"]), sick(w)), ([10; 3], vec![]));
            assert_still_for(w, secs(300)).await;
        });
    }
}

#[test]
fn a_sick_replica_gets_only_the_new_rows_that_no_other_can_take() {
    world(async |w| {
        break_on(w, "c", false);
        let _good = steady(w, ["a"], Options::default()).await;
        let _bad = steady(w, ["c"], Options::default().label("gpu", "yes")).await;
        declare(w, 0..4, |row, _| row.poll_rate(secs(1)));
        until("it is sick", secs(30), || sick(w) == ["c"] && counts(w, ["a"]) == [4]).await;
        declare(w, 4..10, |row, _| row);
        w.apply(row("x").requires([("gpu", "yes")]));
        sleep(millis(500)).await;
        assert_eq!((counts(w, ["a", "c"]), w.holders("x")), ([10, 1], vec!["c".into()]));
    });
}

#[test]
fn a_move_goes_to_a_sick_replica_only_by_name_and_the_row_leaves_again() {
    world(async |w| {
        let _fleet = one_bad_of_three(w, false).await;
        until("it is sick", secs(30), || counts(w, ["a", "b", "c"]) == [15, 15, 0]).await;
        let own = w.claims().into_iter().find(|claim| &*claim.holder == "a").unwrap();
        w.apply(Move::new(KIND, &*own.key));
        until("it moves", secs(1), || w.holders(&own.key) == ["b"]).await;
        w.apply(Move::new(KIND, &*own.key).to("c"));
        until("it moves by name", secs(1), || w.holders(&own.key) == ["c"]).await;
        until("it leaves", secs(7), || counts(w, ["c"]) == [0]).await;
    });
}

#[test]
fn a_row_that_fails_everywhere_moves_twice_and_is_tried_at_once_each_time() {
    world(async |w| {
        let mended = break_on(w, "", false);
        let _fleet = steady(w, ["a", "b", "c", "d", "e"], Options::default()).await;
        let began = Instant::now();
        w.apply(row("x"));
        sleep(HOUR).await;
        let (claims, ticks) = (w.moves(began), w.app.ticks("x"));
        assert_eq!(claims.len(), 1 + 2);
        assert!(ticks[2] <= claims[1] && claims[1] < ticks[2] + secs(1), "it leaves after three");
        for moved in &claims[1..] {
            assert!(ticks.iter().any(|tick| (*moved..=*moved + secs(1)).contains(tick)));
        }
        mended.store(true, Relaxed);
        assert_still_for(w, HOUR).await;
        assert_eq!(sick(w), [""; 0]);

        mended.store(false, Relaxed);
        let again = Instant::now();
        sleep(secs(600)).await;
        assert_eq!(w.moves(again).len(), 2, "a success gives it two more tries");
    });
}

#[test]
fn an_outage_of_a_shared_service_moves_no_row_more_than_twice_and_blames_nobody() {
    world(async |w| {
        let mended = break_on(w, "", false);
        mended.store(true, Relaxed);
        let _fleet = steady(w, ["a", "b", "c", "d"], Options::default()).await;
        declare(w, 0..40, |row, _| row.poll_rate(secs(5)));
        settles_within(w, secs(30)).await;
        mended.store(false, Relaxed);
        let began = Instant::now();
        sleep(secs(1800)).await;
        let claims: Vec<_> =
            w.history(began).into_iter().filter(|entry| entry.terms.is_some()).collect();
        let moves =
            |n: u32| claims.iter().filter(|entry| *entry.claim.key == n.to_string()).count();
        assert_eq!((0..40).map(moves).max(), Some(2));
        mended.store(true, Relaxed);
        settles_within(w, secs(600)).await;
        assert_eq!((counts(w, ["a", "b", "c", "d"]), sick(w)), ([10; 4], vec![]));
    });
}

#[test]
fn a_retry_time_that_an_error_named_moves_nothing() {
    world(async |w| {
        w.app.on_tick(async |_, nth| match nth {
            0..3 => Err(RetryAfter::new(secs(40), "too many requests").into()),
            _ => Ok(()),
        });
        let _fleet = steady(w, ["a", "b"], Options::default()).await;
        let began = Instant::now();
        w.apply(row("x"));
        sleep(secs(200)).await;
        assert!(gaps(&w.app.ticks("x"))[..3].iter().all(|gap| *gap >= 40.0));
        assert_eq!((w.moves(began).len(), sick(w)), (1, vec![]));
    });
}

#[test]
fn a_pinned_row_stays_where_it_fails() {
    world(async |w| {
        break_on(w, "a", false);
        w.apply(row("x"));
        let pinned = || Options::kinds([Kind::new(KIND).pinned()]);
        let _fleet = (w.start_with("a", pinned()).await, w.start_with("b", pinned()).await);
        assert_still_for(w, secs(600)).await;
        assert!(w.holders("x") == ["a"] && w.app.ticks("x").len() > 5);
    });
}

#[test]
fn a_row_that_has_long_failed_on_the_only_replica_is_tried_on_a_newcomer() {
    world(async |w| {
        break_on(w, "a", false);
        w.apply(row("x"));
        let _a = w.start("a").await;
        sleep(HOUR).await;
        let _b = w.start("b").await;
        until("it moves", secs(30), || w.holders("x") == ["b"]).await;
    });
}

#[test]
fn a_failing_row_whose_offer_is_refused_does_not_wait_for_its_next_failure() {
    world(async |w| {
        break_on(w, "a", false);
        w.apply(row("x").poll_rate(secs(60)));
        let (a, _b) = (w.start("a").await, w.start("b").await);
        a.link.once(Call::Offer, Fate::Refused);
        until("three failures", secs(300), || w.app.ticks("x").len() == 3).await;
        until("it moves", secs(2), || w.holders("x") == ["b"]).await;
    });
}

#[test]
fn a_row_that_fails_is_the_trial_of_a_sick_replica_and_comes_back_if_that_fails_too() {
    for a_is_mended in [true, false] {
        world(async |w| {
            break_on(w, "a", false);
            let _fleet = steady(w, ["a", "b"], Options::default()).await;
            declare(w, 0..4, |row, _| row.poll_rate(secs(1)));
            until("it is sick", secs(30), || sick(w) == ["a"]).await;
            (1..4).for_each(|n| w.apply(Remove::new(KIND, n.to_string())));
            sleep(secs(120)).await;
            assert_eq!((w.holders("0"), sick(w)), (vec!["b".into()], vec!["a".into()]));

            let began = Instant::now();
            break_on(w, if a_is_mended { "b" } else { "" }, false);
            sleep(HOUR).await;
            let expected = if a_is_mended { ("a", 1) } else { ("b", 2) };
            assert_eq!((&*w.holders("0")[0], w.moves(began).len()), expected);
        });
    }
}

#[test]
fn a_long_running_pass_that_says_it_is_healthy_shows_who_is_sick_and_passes_a_trial() {
    world(async |w| {
        let (db, mended) = (w.db.clone(), Arc::new(AtomicBool::new(false)));
        let is_mended = mended.clone();
        w.app.on_tick(move |context, _| {
            let is_on_a = db.name_of(context.claim().lease.id).is_some_and(|name| name == "a");
            let fails = is_on_a && !is_mended.load(Relaxed);
            async move {
                if fails {
                    return Err("no route".into());
                }
                context.healthy();
                Err(context.cancelled().await.into())
            }
        });
        let _fleet = steady(w, ["a", "b"], Options::kinds([Kind::new(KIND).long_running()])).await;
        declare(w, 0..4, |row, _| row.poll_rate(secs(1)));
        until("it is sick", secs(15), || sick(w) == ["a"] && counts(w, ["b"]) == [4]).await;
        mended.store(true, Relaxed);
        until("its trial", secs(120), || counts(w, ["a"]) == [1]).await;
        until("it is healthy", secs(3), || sick(w).is_empty()).await;
    });
}
