//! Ceilings. Every test also has each claim checked against its holder's ceiling.

use pgfleet_actors::messages::Remove;

use super::*;

#[test]
fn survivors_stop_at_their_ceilings_and_a_newcomer_takes_the_rest_within_2_seconds() {
    for listens in [true, false] {
        world(async |w| {
            let options = Options { listens, ..with_ceiling(120) };
            let fleet = steady(w, ["a", "b", "c"], options.clone()).await;
            declare(w, 0..150, |row, n| row.weight(1 + n % 3));
            settles_within(w, secs(60)).await;
            fleet[2].crash();
            sleep(secs(35)).await;
            assert_eq!(Vec::from_iter(w.weights(KIND).into_values()), [120, 120]);
            assert_still_for(w, secs(300)).await;
            let idle = Instant::now();
            sleep(secs(60)).await;
            assert!(fleet[0].link.calls_since(idle).len() <= 5 * 60);

            let _new = w.launch("new", options);
            let took = until("every row runs", secs(2), || w.claims().len() == 150).await;
            println!("a newcomer takes the rows that fit nowhere in {took:?}");
            settles_within(w, secs(30)).await;
        });
    }
}

#[test]
fn a_raised_weight_evicts_nothing_and_blocks_new_claims() {
    world(async |w| {
        declare(w, 0..5, |row, _| row);
        let _a = steady(w, ["a"], with_ceiling(10)).await;
        w.apply(row("0").weight(50));
        w.apply(row("new"));
        assert_still_for(w, secs(120)).await;
        w.apply(row("0").weight(5));
        until("the new row fits", secs(1), || w.holders("new") == ["a"]).await;
    });
}

#[test]
fn a_waiting_row_is_taken_as_soon_as_there_is_room() {
    world(async |w| {
        declare(w, 0..2, |row, _| row.weight(5));
        let _a = steady(w, ["a"], with_ceiling(10)).await;
        w.apply(row("waits").weight(5));
        assert_still_for(w, secs(120)).await;
        w.apply(Remove::new(KIND, "0"));
        until("it runs", secs(1), || w.holders("waits") == ["a"]).await;
    });
}

#[test]
fn a_freed_slot_costs_the_same_look_ups_however_many_rows_wait() {
    let [few, many] = [2000, 20_000].map(|waiting| {
        seeded_world(0, async |w| {
            declare(w, 0..10 + waiting, |row, _| row);
            let [a] = steady(w, ["a"], with_ceiling(10)).await;
            let before = a.link.looked_up.get();
            w.apply(Remove::new(KIND, &*w.claims()[0].key));
            sleep(secs(3)).await;
            assert_eq!(w.claims().len(), 10);
            a.link.looked_up.get() - before
        })
    });
    assert!(many <= few && few < 500, "{few} and {many} rows were looked up");
}

#[test]
fn a_row_that_fits_nowhere_keeps_no_other_waiting() {
    world(async |w| {
        declare(w, 0..12, |row, n| row.weight([99, 7, 6].get(n as usize).copied().unwrap_or(1)));
        let _a = w.launch("a", with_ceiling(10));
        sleep(secs(1)).await;
        assert_eq!((w.weights(KIND)["a"], w.holders("1")), (10, vec!["a".into()]));
    });
}

#[test]
fn balance_fills_a_small_replica_only_to_its_ceiling() {
    world(async |w| {
        declare(w, 0..100, |row, _| row);
        let _a = steady(w, ["a"], Options::default()).await;
        let _new = (w.launch("small", with_ceiling(10)), w.launch("b", Options::default()));
        let joined = Instant::now();
        settles_within(w, secs(30)).await;
        assert_eq!((counts(w, ["a", "b", "small"]), w.moves(joined).len()), ([45, 45, 10], 55));
        assert_still_for(w, secs(200)).await;
    });
}

#[test]
fn a_claim_on_its_way_is_judged_by_a_weight_that_was_raised_meanwhile() {
    for raised in ["held", "new"] {
        world(async |w| {
            w.apply(row("held"));
            let a = w.start_with("a", with_ceiling(10)).await;
            a.link.always(Call::Claim, Fate::Answered(secs(1), millis(1)));
            w.apply(row("new"));
            sleep(millis(500)).await;
            w.apply(row(raised).weight(10));
            assert_still_for(w, secs(60)).await;
            assert_eq!(a.link.times(Call::Claim).len(), 2);
        });
    }
}

#[test]
fn an_offer_whose_pass_never_ends_keeps_no_free_row_waiting() {
    world(async |w| {
        w.app.passes_take(HOUR);
        declare(w, 0..2, |row, _| row);
        let _a = steady(w, ["a"], with_ceiling(2)).await;
        let _b = steady(w, ["b"], with_ceiling(1)).await;
        assert_eq!(w.db.members()[1].load(KIND).arriving, 1);
        declare(w, 2..3, |row, _| row);
        until("the new row runs", secs(3), || w.holders("2") == ["b"]).await;
    });
}

#[test]
fn a_row_that_gets_heavier_as_it_leaves_counts_with_its_new_weight_until_it_has_stopped() {
    for leaving in [row("old").scope("us"), row("old").requires([("gpu", "yes")])] {
        world(async |w| {
            w.app.passes_take(secs(20));
            w.apply(row("old"));
            let _a = w.start_with("a", Options { scope: "eu", ..with_ceiling(10) }).await;
            sleep(secs(2)).await;
            w.apply(leaving.weight(10));
            w.apply(row("new"));
            assert_still_for(w, secs(10)).await;
            until("the new row runs", secs(12), || w.holders("new") == ["a"]).await;
        });
    }
}

#[test]
fn room_is_filled_at_once_although_another_replica_has_taken_most_of_the_rows_that_waited() {
    world(async |w| {
        declare(w, 0..1010, |row, _| row);
        let _a = steady(w, ["a"], with_ceiling(10)).await;
        sleep(secs(120)).await;
        let own = w.claims()[0].key.clone();
        let _b = w.launch("b", with_ceiling(999));
        until("b is full", secs(1), || counts(w, ["a", "b"]) == [10, 999]).await;
        w.apply(Remove::new(KIND, &*own));
        sleep(secs(1)).await;
        assert_eq!((counts(w, ["a", "b"]), w.claims().len()), ([10, 999], 1009));
    });
}
