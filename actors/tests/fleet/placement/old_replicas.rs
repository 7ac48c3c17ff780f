//! Rule 6: fleets with replicas of version 0.1.0 in them.

use pgfleet_actors::sim::Step;

use super::*;

/// No row has been claimed twice since then.
fn assert_no_row_moved_twice(w: &World, since: Instant) {
    let claims =
        w.history(since).into_iter().filter(|entry| matches!(entry.step, Step::Claimed(_)));
    let mut slots: Vec<_> = claims.map(|entry| (entry.claim.key, entry.claim.slot)).collect();
    slots.sort();
    assert_eq!(slots.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn old_and_new_replicas_share_by_count_and_by_weight_once_the_old_have_gone() {
    for old_comes_first in [true, false] {
        world(async |w| {
            declare(w, 0..100, |row, n| row.weight(if n % 10 == 0 { 11 } else { 1 }));
            let large = Options { size: 3, ..Options::default() };
            let mut old = None;
            if old_comes_first {
                old = Some(w.start_old("old", "").await);
            }
            let _a = steady(w, ["a"], Options::default()).await;
            sleep(secs(20)).await;
            let (joined, _large) = (Instant::now(), w.start_with("large", large).await);
            if !old_comes_first {
                old = Some(w.start_old("old", "").await);
            }
            sleep(secs(30)).await;
            assert_eq!(sorted(counts(w, ["old", "a", "large"])), [33, 33, 34]);
            assert_no_row_moved_twice(w, joined);
            assert_still_for(w, secs(300)).await;

            old.unwrap()().await;
            settles_within(w, secs(30)).await;
            assert_eq!(Vec::from_iter(w.weights(KIND).into_values()), [50, 150]);
        });
    }
}

#[test]
fn an_old_replica_never_gets_a_row_that_requires_a_label() {
    world(async |w| {
        declare(w, 0..20, |row, _| row);
        declare(w, 20..50, |row, _| row.requires([("region", "eu")]));
        let _old = w.start_old("old", "").await;
        sleep(secs(60)).await;
        assert_eq!(w.claims().len(), 20);
        let joined = Instant::now();
        let _eu = steady(w, ["eu"], Options::default().label("region", "eu")).await;
        assert_eq!(counts(w, ["old", "eu"]), [10, 40]);
        assert_no_row_moved_twice(w, joined);
        assert_still_for(w, secs(300)).await;

        let key = w.claims().into_iter().find(|claim| &*claim.holder == "old").unwrap().key;
        w.apply(row(&key).requires([("region", "eu")]));
        until("it moves", secs(2), || w.holders(&key) == ["eu"]).await;
        sleep(secs(60)).await;
        assert_still_for(w, secs(300)).await;
    });
}

#[test]
fn a_ceiling_holds_beside_an_old_replica_and_sends_no_row_to_and_fro() {
    world(async |w| {
        declare(w, 0..60, |row, _| row);
        let _small = steady(w, ["small"], with_ceiling(10)).await;
        let _old = w.start_old("old", "").await;
        sleep(secs(60)).await;
        let (joined, _a) = (Instant::now(), steady(w, ["a"], Options::default()).await);
        assert_eq!((w.claims().len(), counts(w, ["small"])), (60, [10]));
        assert_no_row_moved_twice(w, joined);
        assert_still_for(w, secs(300)).await;
    });
}

#[test]
fn no_row_goes_to_and_fro_between_scopes() {
    let scopes = ["", "eu", "us"];
    for (old, b, c) in (0..27).map(|n| (scopes[n % 3], scopes[n / 3 % 3], scopes[n / 9])) {
        world(async |w| {
            declare(w, 0..31, |row, n| row.scope(scopes[n as usize % 4 % 3]).weight(1 + n % 5));
            let _a = steady(w, ["a"], Options::default()).await;
            let _old = w.start_old("old", old).await;
            let _new = (w.launch("b", Options::scope(b)), w.launch("c", Options::scope(c)));
            sleep(secs(120)).await;
            let rested = Instant::now();
            sleep(secs(120)).await;
            assert_eq!((w.claims().len(), w.moves(rested).len()), (31, 0), "{old:?} {b:?} {c:?}");
        });
    }
}

#[test]
fn failing_rows_stay_while_an_old_replica_would_send_others_back() {
    world(async |w| {
        w.app.on_tick(async |_, _| Err("boom".into()));
        let _old = w.start_old("old", "").await;
        let _new = steady(w, ["a", "b"], Options::default()).await;
        declare(w, 0..12, |row, _| row.poll_rate(secs(1)));
        until("all are dealt", secs(3), || counts(w, ["old", "a", "b"]) == [4; 3]).await;
        sleep(millis(1)).await;
        assert_still_for(w, secs(300)).await;
    });
}
