//! Moving a row on request.

use pgfleet_actors::Error;
use pgfleet_actors::messages::Move;
use pgfleet_actors::model::StopReason;

use super::*;

#[test]
fn a_moved_row_stays_and_balance_makes_up_for_it_with_others() {
    world(async |w| {
        let fleet = steady(w, ["a", "b"], Options::default()).await;
        declare(w, 0..20, |row, _| row);
        settles_within(w, secs(30)).await;
        let own = w.claims().into_iter().filter(|claim| &*claim.holder == "a");
        let keys: Vec<_> = own.map(|claim| claim.key.to_string()).collect();
        for key in &keys {
            assert_eq!(fleet[1].send(Move::new(KIND, key).to("b")).await, Ok(1));
        }
        until("they move", secs(1), || counts(w, ["a", "b"]) == [0, 20]).await;
        assert!(w.app.story(&keys[0]).contains(&What::Hook(StopReason::Moved)));
        settles_within(w, secs(30)).await;
        assert!(keys.iter().all(|key| w.holders(key) == ["b"]));
        assert_eq!(fleet[0].send(Move::new(KIND, &keys[0]).to("b")).await, Ok(0));
        assert_still_for(w, secs(200)).await;
    });
}

#[test]
fn moved_rows_count_for_balance_again_once_a_replica_joins() {
    world(async |w| {
        declare(w, 0..6, |row, _| row);
        let _a = steady(w, ["a"], Options::default()).await;
        let _b = w.start("b").await;
        (0..6).for_each(|n| w.apply(Move::new(KIND, n.to_string())));
        sleep(secs(300)).await;
        assert_eq!(counts(w, ["a", "b"]), [0, 6]);
        let _c = w.start("c").await;
        settles_within(w, secs(30)).await;
        assert_eq!(counts(w, ["a", "b", "c"]), [2, 2, 2]);
    });
}

#[test]
fn a_move_without_a_name_goes_to_the_replica_that_then_has_the_lowest_load() {
    world(async |w| {
        let pinned = |size| Options { size, ..Options::kinds([Kind::new(KIND).pinned()]) };
        declare(w, 0..5, |row, _| row.weight(10));
        let _a = steady(w, ["a"], pinned(1)).await;
        let _others =
            (w.start_with("small", pinned(1)).await, w.start_with("big", pinned(3)).await);
        w.apply(Move::new(KIND, "0"));
        until("it moves", secs(1), || w.holders("0") == ["big"]).await;
        (1..4).for_each(|n| w.apply(Move::new(KIND, n.to_string())));
        until("they move", secs(1), || counts(w, ["a", "small", "big"]) == [1, 1, 3]).await;
    });
}

#[test]
fn a_move_takes_a_pinned_row_and_cuts_a_pass_off_after_drain_timeout() {
    world(async |w| {
        w.app.passes_take(HOUR);
        w.apply(row("x"));
        let pinned = || Options::kinds([Kind::new(KIND).pinned()]);
        let _fleet = (steady(w, ["a"], pinned()).await, steady(w, ["b"], pinned()).await);
        w.apply(Move::new(KIND, "x"));
        assert_within(until("it moves", secs(30), || w.holders("x") == ["b"]).await, 25.0..=26.0);
    });
}

#[test]
fn a_move_is_made_whichever_call_fails() {
    let fates = [Fate::Refused, Fate::ReplyLost, Fate::Late(secs(1)), Fate::Swallowed];
    for (call, fate) in [Call::Offer, Call::Release].into_iter().flat_map(|c| fates.map(|f| (c, f)))
    {
        world(async |w| {
            w.apply(row("x"));
            let [a] = steady(w, ["a"], Options::default()).await;
            let _others = steady(w, ["b", "c"], Options::default()).await;
            a.link.once(call, fate);
            let began = Instant::now();
            w.apply(Move::new(KIND, "x").to("c"));
            sleep(secs(60)).await;
            assert_eq!(
                (w.holders("x"), w.moves(began).len()),
                (vec!["c".into()], 1),
                "{call:?} {fate:?}"
            );
        });
    }
}

#[test]
fn a_row_that_is_moved_to_a_dead_replica_runs_again_within_3_seconds() {
    world(async |w| {
        w.apply(row("x"));
        let _a = steady(w, ["a"], Options::default()).await;
        w.start("b").await.crash();
        w.apply(Move::new(KIND, "x"));
        until("it stops", secs(1), || w.claims().is_empty()).await;
        until("it runs", secs(3), || w.holders("x") == ["a"]).await;
    });
}

#[test]
fn a_move_to_a_replica_that_may_not_have_the_row_changes_nothing() {
    world(async |w| {
        w.apply(row("x").weight(5).scope("eu"));
        let [a] = steady(w, ["a"], Options::default()).await;
        let _unfit =
            (w.launch("us", Options::scope("us")), steady(w, ["small"], with_ceiling(4)).await);
        for request in
            [Move::new(KIND, "x"), Move::new(KIND, "x").to("us"), Move::new(KIND, "x").to("small")]
        {
            assert!(matches!(a.send(request).await, Err(Error::Invalid(_))));
        }
        assert_still_for(w, secs(30)).await;
    });
}
