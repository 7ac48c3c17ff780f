//! A database that fails, loses replies, or answers late.

use pgfleet_actors::messages::{Declare, Drain, Reconcile, Remove};
use pgfleet_actors::{Error, Event, Health};
use tokio::time::Instant;
use tracing::Level;

use crate::support::*;

#[test]
fn failed_reconciles_climb_a_backoff_and_stop_no_tick() {
    world(async |w| {
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(2)).await;
        let before = a.link.times(Call::Reconcile).len();
        a.link.always(Call::Reconcile, Fate::Refused);
        sleep(secs(60)).await;
        let climb = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0, 5.0];
        assert_gaps(&a.link.times(Call::Reconcile)[before..], &climb, 0.1);
        assert_gaps(&w.app.ticks("x"), &[1.0; 60], 0.0);
        assert!(matches!(a.send(Reconcile).await, Err(Error::Unavailable(_))));
    });
}

#[test]
fn an_outage_is_one_warning_and_one_line_when_it_ends() {
    world(async |w| {
        w.app.on_tick(async |_, _| Ok(()));
        w.apply(row("x").poll_rate(secs(60)));
        let a = w.start("a").await;
        let events = a.record().await;
        for _ in 0..2 {
            logs::take(Level::WARN);
            a.link.cut(Fate::Refused);
            sleep(secs(12)).await;
            assert_eq!((logs::take(Level::WARN).len(), a.health.get()), (1, Health::Reconnecting));
            a.link.heal();
            sleep(secs(6)).await;
            assert_eq!((logs::take(Level::INFO).len(), a.health.get()), (1, Health::Healthy));
        }
        let healths = [Health::Reconnecting, Health::Healthy].map(Event::Health);
        let events: Vec<_> = events().into_iter().map(|(_, event)| event).collect();
        assert_eq!(events, [healths.clone(), healths].concat());
    });
}

#[test]
fn a_long_outage_adds_only_a_warning_of_the_lost_lease() {
    world(async |w| {
        w.app.passes_take(HOUR);
        w.apply(Declare::many((0..50).map(|n| row(&n.to_string()))));
        let a = w.start("a").await;
        a.link.cut(Fate::Refused);
        sleep(HOUR).await;
        let warnings = logs::take(Level::WARN);
        assert!(warnings.len() == 2 && warnings[1].contains("lost the lease"), "{warnings:?}");
    });
}

#[test]
fn a_replica_that_cannot_start_says_so_and_ends() {
    for call in [Call::Join, Call::ClaimManager, Call::Reconcile] {
        world(async |w| {
            let a = w.launch("a", Options::default());
            a.link.always(call, Fate::Refused);
            assert!(matches!(a.ended().await, Err(Error::Unavailable(_))));
        });
    }
}

#[test]
fn a_claim_whose_reply_is_lost_runs() {
    world(async |w| {
        let a = w.start("a").await;
        let began = Instant::now();
        a.link.once(Call::Claim, Fate::ReplyLost);
        w.apply(row("x"));
        until("it ticks", secs(2), || !w.app.ticks("x").is_empty()).await;
        assert_eq!(w.history(began).len(), 1);
    });
}

#[test]
fn a_claim_that_fails_between_its_statements_runs() {
    // The listing has one such gap, and the claim has the next. Before it comes a call of its own.
    for (call, nth) in [(Call::FindFree, 0), (Call::NextStatement, 1)] {
        world(async |w| {
            let a = w.start("a").await;
            let (began, mut count) = (Instant::now(), 0..);
            a.link.plan(move |made| match made == call && count.next() == Some(nth) {
                true => Fate::Refused,
                false => FINE,
            });
            w.apply(row("x"));
            until("it ticks", secs(2), || !w.app.ticks("x").is_empty()).await;
            assert!(a.link.calls_since(began + millis(50)).contains(&Call::Resync));
            assert_eq!(w.history(began).len(), 1);
        });
    }
}

#[test]
fn a_claim_whose_reply_is_lost_is_released_if_it_is_no_longer_wanted() {
    let changes: [fn(&World, &Replica); 2] =
        [|w, _| w.apply(Remove::new(KIND, "x")), |_, a| a.tell(Drain)];
    for change in changes {
        world(async |w| {
            let a = w.start("a").await;
            a.link.once(Call::Claim, Fate::ReplyLost);
            w.apply(row("x"));
            until("the claim", secs(1), || !w.claims().is_empty()).await;
            change(w, &a);
            until("the release", secs(1), || w.claims().is_empty()).await;
            assert_eq!(w.app.story("x"), []);
        });
    }
}

#[test]
fn a_claim_that_lands_after_its_caller_gave_up_is_void() {
    world(async |w| {
        w.apply(row("x"));
        let (a, b) = (w.start("a").await, w.start("b").await);
        b.link.once(Call::Claim, Fate::Late(secs(10)));
        w.apply(row("x").target(2));
        sleep(secs(5)).await;
        assert!(b.link.times(Call::Claim).len() == 2 && w.holders("x") == ["a", "b"]);
        w.apply(row("x").target(0));
        sleep(secs(1)).await;
        // Nobody is awake to claim the row when the late attempt finds it free.
        a.freeze();
        b.freeze();
        w.apply(row("x").target(1));
        sleep(secs(7)).await;
        assert_eq!(w.claims(), []);
    });
}

#[test]
fn a_release_is_sent_again_until_it_is_confirmed() {
    world(async |w| {
        w.apply(row("x"));
        let a = w.start("a").await;
        a.link.always(Call::Release, Fate::Refused);
        w.apply(Remove::new(KIND, "x"));
        sleep(secs(60)).await;
        assert_eq!(w.claims().len(), 1);
        a.link.heal();
        until("the release", secs(6), || w.claims().is_empty()).await;
    });
}

#[test]
fn a_release_that_lands_after_the_row_was_claimed_again_changes_nothing() {
    world(async |w| {
        w.apply(row("x"));
        let (a, _b) = (w.start("a").await, w.start("b").await);
        a.link.once(Call::Release, Fate::Late(secs(10)));
        a.send(Drain).await.unwrap();
        until("b takes over", secs(1), || w.holders("x") == ["b"]).await;
        let claim = w.claim("x");
        sleep(secs(20)).await;
        assert_eq!(w.claim("x"), claim);
    });
}

#[test]
fn a_replica_that_missed_changes_reads_everything_again() {
    world(async |w| {
        w.apply(Declare::many([row("freed"), row("removed")]));
        let a = w.start("a").await;
        let b = w.start_with("b", Options::listening(false)).await;
        sleep(secs(8)).await;
        b.freeze();
        a.shut_down().await.unwrap();
        w.apply(Declare::exactly(KIND, [row("freed"), row("new")]));
        w.db.prune();
        b.thaw();
        until("both run", millis(1200), || w.claims().len() == 2).await;
        assert_eq!(b.status().await.rows_listed, 2);
    });
}

#[test]
fn polling_covers_for_a_broken_listener_until_it_listens_again() {
    world(async |w| {
        let a = w.start("a").await;
        a.link.always(Call::Notify, Fate::Refused);
        for key in ["x", "y"] {
            w.apply(row(key));
            until("polling finds it", millis(1200), || w.holders(key) == ["a"]).await;
        }
        a.link.heal();
        sleep(secs(11)).await;
        for key in ["p", "q", "r"] {
            w.apply(row(key));
            until("it is notified", millis(50), || w.holders(key) == ["a"]).await;
        }
    });
}

#[test]
fn after_an_outage_everyone_returns_without_a_herd_and_ownership_settles() {
    world(async |w| {
        let fleet: Vec<_> = (0..7).map(|n| w.launch(&n.to_string(), Options::default())).collect();
        sleep(secs(1)).await;
        w.apply(Declare::many((0..700).map(|n| row(&n.to_string()).poll_rate(HOUR))));
        sleep(secs(5)).await;
        fleet.iter().for_each(|replica| replica.link.cut(Fate::Refused));
        sleep(secs(300)).await;
        let back = Instant::now();
        fleet.iter().for_each(|replica| replica.link.heal());
        sleep(secs(11)).await;
        assert_eq!(w.moves(back).len(), w.claims().len());
        assert_eq!(w.claims().len(), 700);

        let mut joins: Vec<_> =
            fleet.iter().map(|r| *r.link.times(Call::Join).last().unwrap()).collect();
        joins.sort();
        assert!(joins[6] - joins[0] > millis(500), "{:?}", gaps(&joins));
        sleep(secs(25)).await;
        assert_eq!(w.spread(KIND).into_values().collect::<Vec<_>>(), [100; 7]);
        assert!(fleet.iter().all(|replica| replica.link.calls_since(back).len() < 5 * 36));
        let settled = Instant::now();
        sleep(secs(120)).await;
        assert_eq!(w.history(settled), []);
    });
}
