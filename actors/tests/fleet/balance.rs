//! The even spread, and the moves that it takes.

use pgfleet_actors::Kind;
use pgfleet_actors::messages::{Declare, Suspend};
use tokio::time::Instant;

use crate::support::*;

fn declare(w: &World, kind: &str, rows: usize, shape: impl Fn(Declare) -> Declare) {
    let tag = w.db.rows().len();
    let row = |n| shape(Declare::new(kind, format!("{tag}/{n}")).poll_rate(HOUR));
    w.apply(Declare::many((0..rows).map(row)));
}

/// Each holder's count, lowest first.
fn counts(w: &World, kind: &str) -> Vec<usize> {
    let mut counts: Vec<_> = w.spread(kind).into_values().collect();
    counts.sort();
    counts
}

/// Starts `a`, and `b` and `c` once it holds all that it can. Returns when they joined.
async fn two_join_one(w: &World, options: Options) -> (Instant, [Replica; 3]) {
    let a = w.start_with("a", options.clone()).await;
    sleep(secs(40)).await;
    (Instant::now(), [a, w.launch("b", options.clone()), w.launch("c", options)])
}

async fn assert_still(w: &World) {
    let began = Instant::now();
    sleep(secs(400)).await;
    assert_eq!(w.history(began).len(), 0);
}

#[test]
fn two_that_join_one_are_even_within_25_seconds_and_with_the_fewest_moves() {
    for listens in [true, false] {
        world(async |w| {
            declare(w, KIND, 700, |row| row);
            declare(w, "mail", 300, |row| row);
            let (joined, _fleet) =
                two_join_one(w, Options { listens, ..Options::kinds([KIND, "mail"]) }).await;
            sleep(secs(10)).await;
            assert_eq!(w.history(joined), [], "nothing moves within rebalance_delay");
            sleep(secs(15)).await;
            assert_eq!((counts(w, KIND), counts(w, "mail")), (vec![233, 233, 234], vec![100; 3]));
            assert_eq!(w.moves(joined).len(), 666);
            assert_still(w).await;
        });
    }
}

#[test]
fn thirty_kinds_of_one_row_each_are_spread_by_the_totals() {
    world(async |w| {
        let kinds: Vec<_> = (0..30).map(|n| n.to_string()).collect();
        kinds.iter().for_each(|kind| declare(w, kind, 1, |row| row));
        let (joined, _fleet) = two_join_one(w, Options::kinds(&kinds)).await;
        sleep(secs(25)).await;
        for name in ["a", "b", "c"] {
            assert_eq!(w.claims().iter().filter(|claim| &*claim.holder == name).count(), 10);
        }
        assert!(w.moves(joined).len() <= 22, "{}", w.moves(joined).len());
        assert_still(w).await;
    });
}

#[test]
fn new_rows_go_where_there_is_room_and_need_no_move() {
    world(async |w| {
        let (began, _fleet) = two_join_one(w, Options::default()).await;
        sleep(secs(1)).await;
        for _ in 0..100 {
            declare(w, KIND, 1, |row| row);
            sleep(millis(300)).await;
        }
        assert_eq!((counts(w, KIND), w.moves(began).len()), (vec![33, 33, 34], 100));
        assert_still(w).await;
    });
}

#[test]
fn rows_with_several_slots_are_spread_too() {
    world(async |w| {
        declare(w, KIND, 300, |row| row.target(2));
        let _old = (w.start("a").await, w.start("b").await);
        sleep(secs(40)).await;
        let (joined, _new) = (Instant::now(), (w.start("c").await, w.start("d").await));
        sleep(secs(25)).await;
        assert_eq!(counts(w, KIND), [150; 4]);
        assert!(w.moves(joined).len() <= 330, "{}", w.moves(joined).len());
        assert_still(w).await;
    });
}

#[test]
fn a_pinned_kind_is_never_moved_but_its_free_rows_go_where_there_is_room() {
    world(async |w| {
        declare(w, "pinned", 30, |row| row);
        declare(w, KIND, 30, |row| row);
        let options = Options::kinds([Kind::new("pinned").pinned(), Kind::new(KIND)]);
        let _fleet = two_join_one(w, options).await;
        sleep(secs(120)).await;
        assert_eq!((counts(w, "pinned"), counts(w, KIND)), (vec![30], vec![10; 3]));
        declare(w, "pinned", 30, |row| row);
        sleep(secs(1)).await;
        assert_eq!((w.spread("pinned")["a"], counts(w, "pinned").iter().sum()), (30, 60));
        assert_still(w).await;
    });
}

#[test]
fn replicas_with_different_kinds_neither_strand_a_row_nor_pass_it_to_and_fro() {
    world(async |w| {
        for (kind, rows) in [("all", 100), ("old", 7), ("new", 11), ("only", 5)] {
            declare(w, kind, rows, |row| row);
        }
        let _a = w.start_with("a", Options::kinds(["all", "old"])).await;
        let _b = w.start_with("b", Options::kinds(["all", "old", "new"])).await;
        let _c = w.start_with("c", Options::kinds(["all", "new", "only"])).await;
        assert_eq!(w.claims().len(), 123);
        sleep(secs(25)).await;
        let spread = ["all", "old", "new", "only"].map(|kind| counts(w, kind));
        assert_eq!(spread, [vec![33, 33, 34], vec![3, 4], vec![5, 6], vec![5]]);
        assert_still(w).await;
    });
}

#[test]
fn each_scope_spreads_its_own_rows() {
    world(async |w| {
        declare(w, KIND, 20, |row| row.scope("eu"));
        declare(w, KIND, 30, |row| row.scope("us"));
        let _eu = ["eu1", "eu2"].map(|name| w.launch(name, Options::scope("eu")));
        let _us = two_join_one(w, Options::scope("us")).await;
        sleep(secs(25)).await;
        assert_eq!(counts(w, KIND), [10; 5]);
        assert_still(w).await;
    });
}

#[test]
fn rows_that_two_scopes_share_all_run_and_come_to_rest() {
    world(async |w| {
        declare(w, KIND, 40, |row| row);
        declare(w, KIND, 20, |row| row.scope("eu"));
        let _root = w.start("root").await;
        let _us = ["us1", "us2"].map(|name| w.launch(name, Options::scope("us")));
        let _eu = two_join_one(w, Options::scope("eu")).await;
        sleep(secs(60)).await;
        assert_eq!(w.claims().len(), 60);
        assert_still(w).await;
    });
}

#[test]
fn a_rebalance_moves_idle_rows_and_cuts_no_pass_off() {
    world(async |w| {
        w.app.on_tick(async |context, _| {
            sleep(if context.config() == "\"busy\"" { HOUR } else { secs(0) }).await;
            Ok(())
        });
        declare(w, KIND, 12, |row| row.config("busy"));
        declare(w, KIND, 18, |row| row);
        let _fleet = two_join_one(w, Options::default()).await;
        sleep(secs(300)).await;
        assert_eq!(counts(w, KIND).iter().sum::<usize>(), 30);
        assert_eq!(w.spread(KIND)["a"], 12);
        assert!(!w.app.notes().iter().any(|note| matches!(note.what, What::Cut(_))));
    });
}

#[test]
fn a_surplus_is_given_up_even_if_the_news_of_its_claim_came_before_the_answer() {
    world(async |w| {
        let (a, b) = (w.start("a").await, w.start("b").await);
        a.link.always(Call::Claim, Fate::Answered(secs(0), millis(500)));
        b.link.always(Call::Claim, Fate::Refused);
        declare(w, KIND, 2, |row| row);
        until("a takes both", secs(4), || counts(w, KIND) == [2]).await;
        b.link.heal();
        until("one moves", secs(25), || counts(w, KIND) == [1, 1]).await;
    });
}

#[test]
fn a_replica_that_renews_but_takes_nothing_is_offered_rows_ever_more_rarely() {
    world(async |w| {
        declare(w, KIND, 2, |row| row);
        let _a = w.start("a").await;
        let (began, b) = (Instant::now(), w.start("b").await);
        b.link.always(Call::Claim, Fate::Refused);
        sleep(HOUR).await;
        let waits = gaps(&w.moves(began));
        assert!(waits.len() <= 11 && waits[waits.len() - 1] >= 600.0, "{waits:?}");
    });
}

#[test]
fn the_loads_are_evened_again_when_an_offer_lapses_and_nobody_claims_its_row() {
    world(async |w| {
        let kinds = ["w", "x", "y", "z"];
        kinds.iter().for_each(|kind| declare(w, kind, 1, |row| row));
        let _a = w.start_with("a", Options::kinds(kinds)).await;
        let b = w.start_with("b", Options::kinds(kinds)).await;
        b.link.always(Call::Claim, Fate::Refused);
        until("all are held", HOUR, || w.claims().len() == 4).await;
        until("two are given up", HOUR, || w.claims().len() == 2).await;
        let given = kinds.into_iter().filter(|kind| w.spread(kind).is_empty());
        given.for_each(|kind| w.apply(Suspend::kind(kind)));
        b.link.heal();
        until("b has one", secs(60), || w.claims().iter().any(|claim| &*claim.holder == "b")).await;
        assert_still(w).await;
    });
}
