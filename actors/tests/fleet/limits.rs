//! Shared limits: never exceeded, nearly used up, shared fairly, and paused for everyone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use pgfleet_actors::messages::{RemoveLimit, SetLimit, Suspend};
use pgfleet_actors::model::{LeaseId, Target};
use pgfleet_actors::sim::Database;
use pgfleet_actors::{Error, Event, Kind};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, timeout};

use crate::support::*;

/// Stands for the API that the limit protects.
#[derive(Clone, Default)]
struct Api(Arc<Mutex<Calls>>);

#[derive(Default)]
struct Calls {
    /// When each began, under which lease, and how many were then open under live leases.
    begun: Vec<(Instant, LeaseId, usize)>,
    open: BTreeMap<LeaseId, usize>,
}

struct OpenCall(Api, LeaseId);

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().open.entry(self.1).and_modify(|open| *open -= 1);
    }
}

impl Api {
    /// Gives every replica so many pollers, each of which calls again as soon as it can.
    fn polled(w: &World, pollers: usize, call_takes: Duration) -> Self {
        let api = Self::default();
        let (own, db) = (api.clone(), w.db.clone());
        w.app.on_tick(move |pass, _| {
            let (api, db) = (own.clone(), db.clone());
            async move {
                loop {
                    let _permit = pass.claim().limits.acquire_for(Some(&pass), "api", "").await?;
                    let _call = api.begin(pass.claim().lease.id, &db);
                    sleep(call_takes).await;
                }
            }
        });
        (0..pollers).for_each(|n| w.apply(row(&n.to_string()).target(Target::NoLimit)));
        api
    }

    fn begin(&self, lease: LeaseId, db: &Database) -> OpenCall {
        let calls = &mut *self.0.lock().unwrap();
        *calls.open.entry(lease).or_default() += 1;
        let open = calls.open.iter().filter(|&(&lease, &open)| open > 0 && db.is_live(lease));
        calls.begun.push((Instant::now(), lease, open.map(|(_, open)| open).sum()));
        OpenCall(self.clone(), lease)
    }

    fn since(&self, from: Instant) -> Vec<(Instant, LeaseId, usize)> {
        self.0.lock().unwrap().begun.iter().copied().filter(|(at, ..)| *at >= from).collect()
    }

    /// The most calls that began in any second, and the most that were open at once.
    fn peaks(&self, from: Instant) -> (usize, usize) {
        let calls = self.since(from);
        let in_second =
            |n: usize| calls[n..].partition_point(|(at, ..)| *at < calls[n].0 + secs(1));
        (
            (0..calls.len()).map(in_second).max().unwrap(),
            calls.iter().map(|call| call.2).max().unwrap(),
        )
    }

    fn least_share(&self, from: Instant, replicas: usize) -> f64 {
        let (calls, mut counts) = (self.since(from), BTreeMap::<_, usize>::new());
        calls.iter().for_each(|(_, lease, _)| *counts.entry(*lease).or_default() += 1);
        assert_eq!(counts.len(), replicas);
        *counts.values().min().unwrap() as f64 / calls.len() as f64
    }
}

fn per_second(permits: usize) -> SetLimit {
    SetLimit::new("api").rate(permits as u32, secs(1))
}

async fn start(w: &World, replicas: usize, listens: bool) -> Vec<Replica> {
    let options = || Options { listens, ..Options::kinds([Kind::new(KIND).long_running()]) };
    join_all((0..replicas).map(async |n| w.start_with(&n.to_string(), options()).await)).await
}

fn borrowings(replicas: &[Replica], since: Instant) -> usize {
    let calls = replicas.iter().flat_map(|replica| replica.link.calls_since(since));
    calls.filter(|&call| call == Call::Borrow).count()
}

#[test]
fn a_rate_is_kept_used_and_shared_with_few_calls() {
    for (rate, replicas) in [(20, 1), (20, 3), (20, 30), (2000, 1), (2000, 3), (2000, 30)] {
        world(async |w| {
            w.apply(per_second(rate));
            let (api, began) = (Api::polled(w, 16, millis(2)), Instant::now());
            let fleet = start(w, replicas, true).await;
            sleep(secs(6)).await;
            let from = Instant::now();
            sleep(secs(6)).await;
            let (calls, case) = (api.since(from).len() as f64, format!("{rate} on {replicas}"));
            assert!(api.peaks(began).0 <= rate, "{case}");
            assert!(calls / 6.0 >= 0.93 * rate as f64, "{case}: {calls}");
            assert!(replicas != 3 || api.least_share(from, 3) >= 0.31, "{case}");
            let cost = borrowings(&fleet, from) as f64 / calls;
            assert!(rate < 2000 || cost <= 0.03, "{case}: {cost}");
        });
    }
}

#[test]
fn slow_callers_and_a_far_database_still_use_most_of_a_rate() {
    for (pollers, call_takes, round_trip, least) in
        [(1, 150, 1, 0.9), (4, 30, 1, 0.9), (16, 2, 5, 0.9), (16, 2, 100, 0.03)]
    {
        world(async |w| {
            w.apply(per_second(100));
            let (api, began) = (Api::polled(w, pollers, millis(call_takes)), Instant::now());
            let fleet = start(w, 30, true).await;
            let fate = Fate::Answered(millis(round_trip / 2), millis(round_trip - round_trip / 2));
            fleet.iter().for_each(|replica| replica.link.always(Call::Borrow, fate));
            sleep(secs(10)).await;
            let from = Instant::now();
            sleep(secs(10)).await;
            let used = api.since(from).len() as f64 / 1000.0;
            assert!(
                api.peaks(began).0 <= 100 && used >= least,
                "{pollers}, {call_takes}, {round_trip}: {used}"
            );
        });
    }
}

#[test]
fn places_are_kept_used_and_shared_with_or_without_notifications() {
    for (at_once, call_takes, listens, least_use) in
        [(1, 500, true, 0.95), (5, 20, true, 0.9), (1, 500, false, 0.6), (5, 20, false, 0.6)]
    {
        world(async |w| {
            w.apply(SetLimit::new("api").at_once(at_once));
            let (api, began) = (Api::polled(w, 8, millis(call_takes)), Instant::now());
            let _fleet = start(w, 3, listens).await;
            sleep(secs(5)).await;
            let from = Instant::now();
            sleep(secs(30)).await;
            let used =
                (api.since(from).len() as u64 * call_takes) as f64 / 30_000.0 / f64::from(at_once);
            let (case, share) = (format!("{at_once}, {listens}"), api.least_share(from, 3));
            assert_eq!(api.peaks(began).1, at_once as usize, "{case}");
            assert!(used >= least_use && share >= 0.28, "{case}: {used}, {share}");
        });
    }
}

#[test]
fn a_slow_rate_with_one_place_goes_round_the_replicas() {
    world(async |w| {
        w.apply(SetLimit::new("api").rate(1, secs(20)).at_once(1));
        let (api, began) = (Api::polled(w, 2, secs(1)), Instant::now());
        let _fleet = start(w, 3, true).await;
        sleep(secs(600)).await;
        assert!(api.since(began).len() >= 29 && api.least_share(began, 3) >= 0.3);
    });
}

#[test]
fn a_pause_stops_every_replica_and_they_leave_it_at_the_rate() {
    for (listens, stops_within) in [(true, 3), (false, 80)] {
        world(async |w| {
            w.apply(per_second(200).burst(100));
            let api = Api::polled(w, 16, millis(2));
            let fleet = start(w, 3, listens).await;
            sleep(secs(5)).await;
            let permit = fleet[0].limits.acquire("api", "").await.unwrap();
            let paused = Instant::now();
            permit.pause(secs(10)).await.unwrap();
            permit.pause(secs(1)).await.unwrap();
            sleep(secs(12)).await;
            let after = api.since(paused + millis(stops_within));
            assert_within(after[0].0 - paused, 10.0..=10.1);
            assert!(after[20].0 - after[0].0 >= millis(95) && after.len() > 350, "{}", after.len());

            let paused = Instant::now();
            permit.pause(Duration::MAX).await.unwrap();
            sleep(HOUR + secs(1)).await;
            assert_within(api.since(paused + secs(1))[0].0 - paused, 3600.0..=3600.1);
        });
    }
}

#[test]
fn in_an_outage_callers_wait_and_a_pause_is_stored_afterwards() {
    world(async |w| {
        w.apply(per_second(100).at_once(50));
        let api = Api::polled(w, 4, millis(2));
        let fleet = start(w, 2, true).await;
        sleep(secs(2)).await;
        let permit = fleet[0].limits.acquire("api", "").await.unwrap();
        fleet.iter().for_each(|replica| replica.link.cut(Fate::Refused));
        let cut = Instant::now();
        sleep(secs(1)).await;
        assert!(matches!(
            fleet[1].limits.try_acquire("api", "other").await,
            Err(Error::Unavailable(_))
        ));
        assert!(matches!(permit.pause(secs(20)).await, Err(Error::Unavailable(_))));
        fleet[0].link.heal();
        sleep(secs(6)).await;
        fleet[1].link.heal();
        sleep(secs(20)).await;
        assert_within(api.since(cut + millis(80))[0].0 - cut, 21.0..=22.0);
        assert!(api.least_share(cut + secs(22), 2) > 0.4);
    });
}

#[test]
fn a_change_reaches_those_that_wait_and_an_unknown_name_is_an_error() {
    for (listens, seconds) in [(true, 0.1), (false, 10.1)] {
        world(async |w| {
            let a = w.start_with("a", Options::listening(listens)).await;
            let acquire = || a.limits.acquire("api", "");
            assert_eq!(acquire().await.unwrap_err(), Error::UnknownLimit("api".into()));
            w.apply(SetLimit::new("api").rate(1, HOUR));
            drop(acquire().await.unwrap());
            let mut waiting = Box::pin(acquire());
            assert!(timeout(secs(60), &mut waiting).await.is_err());
            w.apply(per_second(100).at_once(1));
            let changed = Instant::now();
            let permit = waiting.await.unwrap();
            assert_within(changed.elapsed(), 0.0..=seconds);

            let mut waiting = Box::pin(acquire());
            assert!(timeout(secs(60), &mut waiting).await.is_err());
            w.apply(RemoveLimit::new("api"));
            assert_eq!(waiting.await.unwrap_err(), Error::UnknownLimit("api".into()));
            drop(permit);
        });
    }
}

#[test]
fn a_cancelled_wait_loses_neither_a_turn_nor_a_place() {
    world(async |w| {
        w.apply(SetLimit::new("api").rate(1, secs(60)));
        w.apply(SetLimit::new("export").at_once(1));
        let (a, b) = (w.start("a").await, w.start("b").await);
        let began = Instant::now();
        drop(a.limits.acquire("api", "").await.unwrap());
        while timeout(millis(700), a.limits.acquire("api", "")).await.is_err() {
            assert!(
                a.limits.try_acquire("api", "").await.unwrap().is_none()
                    || began.elapsed() > secs(60)
            );
        }
        assert_within(began.elapsed(), 60.0..=61.5);

        // It is served, and dropped before it has run again.
        let mut served = Box::pin(a.limits.acquire("export", ""));
        assert!((&mut served).now_or_never().is_none());
        sleep(secs(1)).await;
        assert!(b.limits.try_acquire("export", "").await.unwrap().is_none());
        drop(served);
        timeout(secs(1), b.limits.acquire("export", "")).await.unwrap().map(drop).unwrap();
    });
}

#[test]
fn callers_that_give_up_take_no_more_than_their_turns() {
    world(async |w| {
        w.apply(per_second(20));
        let api = Api::polled(w, 4, millis(2));
        let _fleet = start(w, 3, true).await;
        let web = w.start_with("web", Options::kinds([""; 0])).await;
        sleep(secs(5)).await;
        let from = Instant::now();
        for _ in 0..60 {
            assert!(timeout(millis(10), web.limits.acquire("api", "")).await.is_err());
            sleep(millis(890)).await;
        }
        assert!(api.since(from).len() > 54 * 17, "{}", api.since(from).len());
    });
}

#[test]
fn a_first_try_succeeds_on_a_slow_connection() {
    world(async |w| {
        w.apply(per_second(1));
        let (a, mut connecting) = (w.start("a").await, Some(millis(500)));
        a.link.plan(move |call| match call {
            Call::Borrow => Fate::Answered(connecting.take().unwrap_or(millis(40)), millis(40)),
            _ => FINE,
        });
        assert!(a.limits.try_acquire("api", "").await.unwrap().is_some());
    });
}

#[test]
fn a_caller_that_runs_after_its_turn_gets_another() {
    world(async |w| {
        w.apply(per_second(1));
        let a = w.start("a").await;
        let mut late = Box::pin(a.limits.acquire("api", ""));
        assert!((&mut late).now_or_never().is_none());
        sleep(millis(1500)).await;
        drop(a.limits.acquire("api", "").await.unwrap());
        let began = Instant::now();
        drop(late.await.unwrap());
        assert_within(began.elapsed(), 1.0..=1.1);
    });
}

#[test]
fn a_wait_is_not_the_passes_time_and_ends_when_the_pass_must_stop() {
    world(async |w| {
        w.apply(SetLimit::new("api").at_once(1));
        w.app.on_tick(async |pass, nth| {
            let _permit = pass.claim().limits.acquire_for(Some(&pass), "api", "").await?;
            sleep(secs(if nth == 0 { 5 } else { 3600 })).await;
            Ok(())
        });
        let kind = Kind::new(KIND).timeout(secs(20)).overlong_after(secs(10));
        let a = w.start_with("a", Options::kinds([kind])).await;
        let (events, held) = (a.record().await, a.limits.acquire("api", "").await.unwrap());
        let trouble = || {
            let is_trouble =
                |event: &Event| matches!(event, Event::Overlong { .. } | Event::Failed { .. });
            Vec::from_iter(
                events().into_iter().filter(|(_, event)| is_trouble(event)).map(|(at, _)| at),
            )
        };
        w.apply(row("x").poll_rate(secs(60)));
        w.apply(row("y"));
        sleep(secs(300)).await;
        w.apply(Suspend::new(KIND, "y"));
        until("the release", secs(1), || w.holders("y").is_empty()).await;
        drop(held);
        sleep(secs(7)).await;
        assert_eq!(trouble(), []);
        assert_within(a.link.runs.borrow()[0].duration.unwrap(), 5.0..=5.01);

        until("a pass that is slow by itself", secs(90), || trouble().len() == 2).await;
        assert_gaps(&[w.app.ticks("x")[1], trouble()[0], trouble()[1]], &[10.0, 10.0], 0.11);
    });
}

#[test]
fn only_a_limit_in_use_costs_calls_and_many_keys_share_them() {
    world(async |w| {
        w.apply(per_second(1).at_once(1));
        let (began, fleet) = (Instant::now(), start(w, 2, true).await);
        sleep(secs(60)).await;
        assert_eq!(borrowings(&fleet, began), 0);
        let keys = Vec::from_iter((0..1000).map(|n| n.to_string()));
        drop(
            try_join_all(keys.iter().map(|key| fleet[0].limits.acquire("api", key))).await.unwrap(),
        );
        sleep(secs(1)).await;
        let calls = borrowings(&fleet, began);
        sleep(HOUR).await;
        assert!(calls <= 40 && borrowings(&fleet, began) == calls, "{calls}");
    });
}

#[test]
fn a_fleet_with_no_lease_gets_turns_but_no_places_and_its_callers_end_with_it() {
    world(async |w| {
        w.apply(SetLimit::new("api").rate(1, HOUR));
        w.apply(SetLimit::new("export").at_once(1));
        let web = w.start_with("web", Options::kinds([""; 0])).await;
        assert!(web.limits.try_acquire("api", "").await.unwrap().is_some());
        assert!(
            matches!(web.limits.acquire("export", "").await, Err(Error::Invalid(why)) if why.contains("lease"))
        );
        let (waited, _) = tokio::join!(web.limits.acquire("api", ""), web.shut_down());
        assert_eq!(waited.unwrap_err(), Error::Stopped);
    });
}

#[test]
fn places_that_a_restore_has_forgotten_are_counted_again() {
    world(async |w| {
        w.apply(SetLimit::new("api").at_once(1));
        let (a, b) = (w.start("a").await, w.start("b").await);
        let backup = w.db.back_up();
        let _held = a.limits.acquire("api", "").await.unwrap();
        w.app.restore(&backup);
        sleep(secs(2)).await;
        assert!(b.limits.try_acquire("api", "").await.unwrap().is_none());
    });
}

/// A restore forgets what was lent, so the limit holds again only once the replicas have found out.
#[test]
fn no_fault_takes_the_fleet_over_a_limit() {
    for seed in chosen_seeds().unwrap_or(0..12) {
        seeded_world(seed, async |w| {
            let mut rng = SmallRng::seed_from_u64(seed);
            let (rate, at_once) = (rng.random_range(5..60), rng.random_range(1..8));
            w.apply(per_second(rate).at_once(at_once as u32));
            let api = Api::polled(w, 4, millis(rng.random_range(1..200)));
            let (mut fleet, mut from) = (start(w, 3, seed % 3 > 0).await, Instant::now());
            let check = |from| {
                let peaks = api.peaks(from);
                assert!(
                    peaks.0 <= rate && peaks.1 <= at_once,
                    "seed {seed}: {peaks:?} of {rate} and {at_once}"
                );
            };
            for _ in 0..12 {
                let (victim, lasts) =
                    (rng.random_range(0..3), millis(1 << rng.random_range(4..16)));
                match rng.random_range(0..6) {
                    0 | 1 => {
                        if rng.random() {
                            fleet[victim].crash()
                        } else {
                            fleet[victim].terminate()
                        }
                        fleet[victim] = start(w, 1, true).await.remove(0);
                    }
                    2 => fleet[victim].freeze(),
                    3 => fleet[victim].block_actors(),
                    4 => {
                        let mut rng = SmallRng::seed_from_u64(rng.random());
                        fleet[victim].link.plan(move |_| {
                            let delay = millis(1 << rng.random_range(0..10));
                            let slow = [
                                Fate::Answered(delay, millis(1)),
                                Fate::Answered(millis(0), delay),
                            ];
                            [
                                FINE,
                                slow[0],
                                slow[1],
                                Fate::ReplyLost,
                                Fate::Late(delay * 4),
                                Fate::Refused,
                            ][rng.random_range(0..6)]
                        });
                    }
                    _ => {
                        let backup = w.db.back_up();
                        sleep(secs(40)).await;
                        check(from);
                        w.app.restore(&backup);
                        from = Instant::now() + secs(6);
                    }
                }
                sleep(lasts).await;
                fleet[victim].thaw();
                fleet[victim].link.heal();
            }
            sleep(secs(60)).await;
            let calm = Instant::now();
            sleep(secs(20)).await;
            check(from);
            let share = api.least_share(calm, 3);
            // Five places can settle as two, two and one.
            assert!(share > 0.15, "seed {seed}: {share} of {rate} and {at_once}");
        });
    }
}
