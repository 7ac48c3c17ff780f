//! Mail that passes fail on: which tries count, and when it is set aside.

use pgfleet_actors::messages::Drain;
use pgfleet_actors::{Error, RetryAfter};

use super::*;

fn setting_aside(tries: u32) -> Options {
    Options::kinds([Kind::new(KIND).set_aside_after(tries).timeout(secs(20))])
}

/// Each pass collects all the mail that it can get, has `handle` judge each, and then answers them all.
fn collect<F>(w: &World, handle: impl Fn(u32) -> F + Send + Sync + 'static) -> Seen
where
    F: Future<Output = Outcome> + Send,
{
    let (answered, handle) = (Seen::default(), Arc::new(handle));
    let own = answered.clone();
    w.app.on_tick(move |context, _| {
        let (answered, handle) = (own.clone(), handle.clone());
        async move {
            let mut batch = Vec::new();
            while let Some(mail) = try_receive::<u32>(&context).await? {
                batch.push(mail);
            }
            for (_, body) in &batch {
                handle(*body).await?;
            }
            for (mail, body) in batch {
                double(&mail, body).await?;
                answered.add(body);
            }
            Ok(())
        }
    });
    answered
}

fn set_aside(w: &World) -> Vec<Arc<str>> {
    let all = w.db.rows().into_iter().flat_map(|row| w.db.set_aside_mail(row.id));
    all.map(|(_, reason)| reason).collect()
}

#[test]
fn only_the_bad_mail_of_a_batch_is_set_aside_whether_it_fails_panics_or_hangs() {
    world(async |w| {
        let answered = collect(w, async |body| match body {
            3 => Err("three".into()),
            5 => panic!("five"),
            7 => std::future::pending().await,
            _ => Ok(()),
        });
        let _a = hourly(w, setting_aside(3)).await;
        tell(w, 1..=9);
        until("the rest", secs(600), || answered.get().len() == 6).await;
        assert_eq!(answered.get(), [1, 2, 4, 6, 8, 9]);
        assert_eq!(set_aside(w), ["three", "panicked: five", "timed out after 20s"].map(Arc::from));
    });
}

#[test]
fn by_default_nothing_overtakes_it_and_it_is_tried_again_at_each_backoff() {
    world(async |w| {
        let answered = collect(w, async |body| if body == 2 { Err("two".into()) } else { Ok(()) });
        let _a = hourly(w, Options::default()).await;
        tell(w, 1..=3);
        sleep(secs(1800)).await;
        assert_eq!((answered.get(), set_aside(w)), (vec![1], vec![]));
        assert!((10..25).contains(&ticks(w)), "{} ticks", ticks(w));
    });
}

#[test]
fn outages_retry_times_and_handoffs_count_for_nothing() {
    world(async |w| {
        let (is_over, link_is_cut) = (Arc::new(Mutex::new(false)), Arc::new(Mutex::new(false)));
        let flags = (is_over.clone(), link_is_cut.clone());
        let tries = Seen::default();
        let answered = collect(w, move |body| {
            let (is_over, link_is_cut) = flags.clone();
            tries.add(body);
            let is_even_try = tries.get().len().is_multiple_of(2);
            async move {
                sleep(secs(2)).await;
                match is_even_try {
                    _ if *is_over.lock().unwrap() => Ok(()),
                    // As from a driver that the library does not know.
                    _ if *link_is_cut.lock().unwrap() => Err("connection refused".into()),
                    true => Err(RetryAfter::new(secs(1), "429").into()),
                    false => Err(Error::Unavailable("no answer".into()).into()),
                }
            }
        });
        let a = hourly(w, setting_aside(1)).await;
        tell(w, [1]);
        sleep(secs(1)).await;
        a.link.cut(Fate::Refused);
        *link_is_cut.lock().unwrap() = true;
        sleep(secs(600)).await;
        *link_is_cut.lock().unwrap() = false;
        a.link.heal();
        sleep(secs(120)).await;
        let _b = w.start_with("b", setting_aside(1)).await;
        a.send(Drain).await.unwrap();
        sleep(secs(120)).await;
        *is_over.lock().unwrap() = true;
        until("the mail", secs(600), || answered.get() == [1]).await;
        assert_eq!(set_aside(w), []);
    });
}

#[test]
fn when_all_mail_fails_setting_aside_stops_at_a_hundred() {
    world(async |w| {
        collect(w, async |_| Err("no".into()));
        let _a = hourly(w, setting_aside(1)).await;
        tell(w, 1..=150);
        sleep(HOUR).await;
        assert_eq!((set_aside(w).len(), w.db.waiting_mail(w.claim("x").row).len()), (100, 50));
    });
}

#[test]
fn a_pass_that_ignores_the_error_for_unreadable_mail_fails_all_the_same() {
    world(async |w| {
        let seen = Seen::default();
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let seen = own.clone();
            async move {
                while context.stop_reason().is_none() {
                    if let Ok((mail, body)) = receive(&context).await {
                        seen.add(body);
                        double(&mail, body).await?;
                    }
                }
                Ok(())
            }
        });
        let _a =
            hourly(w, Options::kinds([Kind::new(KIND).long_running().set_aside_after(2)])).await;
        tell(w, [1]);
        w.apply(Tell::new(KIND, "x", "two"));
        tell(w, [3]);
        until("the mail behind it", secs(60), || seen.get() == [1, 3]).await;
        assert!(set_aside(w)[0].starts_with("the worker cannot read the body"));
    });
}

#[test]
fn mail_costs_no_note_until_a_holder_has_died_and_none_once_that_mail_is_answered() {
    world(async |w| {
        let answered = answer_all(w);
        let a = hourly(w, Options::default()).await;
        tell(w, 1..=5);
        sleep(secs(1)).await;
        let b = w.start("b").await;
        a.freeze();
        tell(w, 6..=10);
        until("the takeover", secs(60), || answered.get().len() == 10).await;
        tell(w, 11..=15);
        sleep(secs(1)).await;
        let notes = [&a, &b].map(|replica| replica.link.times(Call::NoteTries).len());
        assert_eq!((answered.get().len(), notes), (15, [0, 2]));
    });
}

#[test]
fn the_last_mail_of_a_batch_is_not_blamed_for_the_failure_of_one_before_it() {
    world(async |w| {
        let seen = Seen::default();
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let seen = own.clone();
            async move {
                for (mail, body) in try_receive_many(&context, 10).await? {
                    seen.add(body);
                    double(&mail, body).await?;
                    if body == 1 {
                        return Err("after its answer".into());
                    }
                }
                Ok(())
            }
        });
        let _a = hourly(w, setting_aside(1)).await;
        tell(w, [1, 2]);
        sleep(secs(10)).await;
        assert_eq!((seen.get(), set_aside(w)), (vec![1, 2], vec![]));
    });
}

#[test]
fn a_long_running_pass_that_gives_up_on_its_mail_and_goes_on_is_ended() {
    world(async |w| {
        let seen = Seen::default();
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let seen = own.clone();
            async move {
                while let Ok((mail, body)) = receive(&context).await {
                    seen.add(body);
                    double(&mail, body).await?;
                }
                context.cancelled().await;
                Ok(())
            }
        });
        let _a =
            hourly(w, Options::kinds([Kind::new(KIND).long_running().set_aside_after(1)])).await;
        w.apply(Tell::new(KIND, "x", "one"));
        tell(w, [2]);
        assert_within(until("the next", secs(60), || seen.get() == [2]).await, 5.0..=7.0);
    });
}
