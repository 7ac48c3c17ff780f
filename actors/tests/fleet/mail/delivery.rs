//! Told mail on its way to a pass.

use futures_util::FutureExt;
use pgfleet_actors::Error;
use pgfleet_actors::messages::{Ask, Resume, Suspend};
use tokio::time::{Instant, timeout};

use super::*;

#[test]
fn mail_is_one_extra_tick_now() {
    for (listens, limit) in [(true, 20), (false, 1110)] {
        world(async |w| {
            let seen = answer_all(w);
            let _a = hourly(w, Options::listening(listens)).await;
            tell(w, 1..=3);
            until("the mail", millis(limit), || seen.get() == [1, 2, 3]).await;
            sleep(secs(1000)).await;
            assert_eq!((ticks(w), seen.get().len()), (2, 3));
        });
    }
}

#[test]
fn a_running_pass_gets_mail_with_no_further_tick() {
    world(async |w| {
        let seen = serve(w, millis(1));
        let a = hourly(w, long_running()).await;
        for body in 0..300 {
            tell(w, [body]);
            sleep(millis(body.into()) / 50).await;
        }
        sleep(secs(1000)).await;
        assert_eq!((ticks(w), seen.get()), (1, Vec::from_iter(0..300)));
        a.shut_down().await.unwrap();
        assert_eq!(w.db.last_error(w.db.rows()[0].id, 0), None, "being stopped is no failure");
    });
}

#[test]
fn unanswered_mail_comes_first_in_the_next_pass_and_brings_no_tick() {
    world(async |w| {
        let seen = take(w, usize::MAX, |body| body != 1);
        let _a = hourly(w, Options::default()).await;
        tell(w, 1..=2);
        // The claims are read again every five minutes.
        sleep(secs(1000)).await;
        assert_eq!((ticks(w), seen.get()), (2, vec![1, 2]));
        tell(w, [3]);
        sleep(HOUR).await;
        assert_eq!((ticks(w), seen.get()), (4, vec![1, 2, 1, 3, 1]));
    });
}

#[test]
fn news_of_mail_that_the_pass_has_taken_brings_no_tick() {
    world(async |w| {
        let seen = Seen::default();
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let seen = own.clone();
            async move {
                while let Some((mail, body)) = try_receive(&context).await? {
                    seen.add(body);
                    assert!(!context.claim().mailbox.announce(mail.id.into()));
                }
                Ok(())
            }
        });
        let _a = hourly(w, Options::default()).await;
        tell(w, [1]);
        sleep(secs(100)).await;
        assert_eq!((ticks(w), seen.get()), (2, vec![1]));
    });
}

#[test]
fn mail_does_not_overtake_a_late_commit_whose_news_has_not_come() {
    for is_there_at_the_claim in [false, true] {
        world(async |w| {
            let seen = serve(w, millis(5));
            w.apply(row("x").poll_rate(HOUR));
            let late = w.db.begin_tell(Tell::new(KIND, "x", 100)).unwrap();
            tell(w, (0..100).filter(|_| is_there_at_the_claim));
            let a = w.start_with("a", long_running()).await;
            until("the pass", secs(2), || ticks(w) == 1).await;
            tell(w, (0..100).filter(|_| !is_there_at_the_claim));
            until("the first mail", secs(2), || !seen.get().is_empty()).await;
            a.link.always(Call::Reconcile, Fate::Answered(secs(1), millis(1)));
            late.commit();
            tell(w, [101]);
            sleep(secs(5)).await;
            assert_eq!(seen.get(), Vec::from_iter(0..=101));
        });
    }
}

#[test]
fn a_batch_ends_before_mail_that_cannot_be_read() {
    world(async |w| {
        let batches = take_batches(w, 4);
        let _a = hourly(w, Options::kinds([Kind::new(KIND).set_aside_after(1)])).await;
        tell(w, [1]);
        w.apply(Tell::new(KIND, "x", "no number"));
        tell(w, 2..=6);
        sleep(millis(900)).await;
        assert_eq!(*batches.lock().unwrap(), [[1]]);
        sleep(secs(1)).await;
        assert_eq!(*batches.lock().unwrap(), [vec![1], vec![2, 3, 4, 5], vec![6]]);
    });
}

#[test]
fn passes_follow_each_other_only_while_they_answer_some_of_a_backlog() {
    world(async |w| {
        let seen = take(w, 1, |body| body < 20);
        let _a = hourly(w, Options::default()).await;
        tell(w, 0..30);
        sleep(secs(100)).await;
        assert_eq!((ticks(w), seen.get()), (22, Vec::from_iter(0..=20)));
    });
}

#[test]
fn mail_for_a_failing_row_brings_a_tick_at_most_once_a_second() {
    world(async |w| {
        w.app.on_tick(async |_, _| Err("boom".into()));
        let _a = hourly(w, Options::default()).await;
        for body in 0..100 {
            tell(w, [body]);
            sleep(millis(100)).await;
        }
        assert_gaps(&w.app.ticks("x")[1..], &[1.0; 9], 0.0);
        sleep(secs(600)).await;
        assert!(ticks(w) <= 12, "{}", ticks(w));
    });
}

#[test]
fn mail_at_any_moment_of_a_handoff_is_delivered_once() {
    for (listens, step) in [(true, 3), (false, 100)] {
        for delay in 0..25 {
            world(async |w| {
                let seen = answer_all(w);
                let a = hourly(w, Options::listening(listens)).await;
                let b = w.start_with("b", Options::listening(listens)).await;
                b.link.always(Call::Claim, Fate::Answered(millis(5), millis(step * 10)));
                a.terminate();
                sleep(millis(delay * step)).await;
                tell(w, [1]);
                sleep(secs(5)).await;
                assert_eq!(seen.get(), [1]);
            });
        }
    }
}

#[test]
fn mail_stays_through_a_crash_and_a_suspension() {
    world(async |w| {
        let seen = serve(w, secs(5));
        let (a, _b) = (hourly(w, long_running()).await, w.start_with("b", long_running()).await);
        tell(w, 1..=2);
        sleep(secs(1)).await;
        a.freeze();
        a.crash();
        w.apply(Suspend::new(KIND, "x"));
        tell(w, [3]);
        sleep(secs(100)).await;
        w.apply(Resume::new(KIND, "x"));
        sleep(secs(100)).await;
        assert_eq!(seen.get(), [1, 1, 2, 3]);
    });
}

#[test]
fn new_mail_does_not_overtake_mail_whose_news_was_pruned() {
    world(async |w| {
        let seen = answer_all(w);
        let a = hourly(w, Options::listening(false)).await;
        a.link.always(Call::Resync, Fate::Refused);
        tell(w, [1]);
        w.db.prune();
        sleep(millis(1500)).await;
        tell(w, [2]);
        sleep(millis(1500)).await;
        a.link.heal();
        until("both", secs(30), || seen.get().len() == 2).await;
        assert_eq!(seen.get(), [1, 2]);
    });
}

#[test]
fn mail_whose_news_was_pruned_or_that_a_restore_revived_gets_a_tick() {
    world(async |w| {
        let seen = answer_all(w);
        let _a = hourly(w, Options::listening(false)).await;
        tell(w, [1]);
        w.db.prune();
        let backup = w.db.back_up();
        until("the mail", secs(2), || seen.get() == [1]).await;
        sleep(millis(50)).await;
        w.app.restore(&backup);
        until("the mail again", secs(2), || seen.get() == [1, 1]).await;
    });
}

#[test]
fn a_pass_that_goes_on_gets_mail_again_whose_fenced_answer_a_restore_undid() {
    world(async |w| {
        let (seen, db) = (Seen::default(), w.db.clone());
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let (seen, db) = (own.clone(), db.clone());
            async move {
                while let Ok((mail, body)) = receive(&context).await {
                    seen.add(body);
                    db.fence(context.claim().token)
                        .unwrap()
                        .commit_answer(mail.id, &Answer::Reply("0".into()));
                    mail.note_fenced_answer();
                }
                Ok(())
            }
        });
        let _a = hourly(w, long_running()).await;
        tell(w, [1]);
        let backup = w.db.back_up();
        sleep(secs(1)).await;
        w.app.restore(&backup);
        sleep(secs(5)).await;
        assert_eq!((seen.get(), ticks(w)), (vec![1, 1], 1));
    });
}

#[test]
fn a_late_commit_is_not_skipped_and_a_rollback_is_not_delivered() {
    world(async |w| {
        let seen = serve(w, millis(1));
        let _a = hourly(w, long_running()).await;
        let begin = |body| w.db.begin_tell(Tell::new(KIND, "x", body)).unwrap();
        let (late, _rolled_back) = (begin(1), begin(2));
        tell(w, [3]);
        sleep(secs(100)).await;
        late.commit();
        sleep(secs(1)).await;
        assert_eq!(seen.get(), [3, 1]);
    });
}

#[test]
fn only_slot_0_ticks_for_mail() {
    world(async |w| {
        let seen = answer_all(w);
        w.apply(row("x").target(2));
        let (_a, b) = (hourly(w, Options::default()).await, w.start("b").await);
        sleep(secs(2)).await;
        tell(w, [1]);
        sleep(secs(600)).await;
        assert_eq!((ticks(w), seen.get(), b.link.times(Call::ReadMail)), (3, vec![1], vec![]));
    });
}

#[test]
fn mail_that_was_set_aside_gets_a_tick_and_all_its_tries_when_it_is_sent_again() {
    world(async |w| {
        answer_all(w);
        let _a = hourly(w, Options::kinds([Kind::new(KIND).set_aside_after(2)])).await;
        w.apply(Tell::new(KIND, "x", "no number"));
        sleep(secs(10)).await;
        let (x, before) = (w.claim("x").row, ticks(w));
        let set_aside = w.db.set_aside_mail(x);
        assert!(set_aside[0].1.contains("expected u32"), "{set_aside:?}");

        w.db.resend_mail(x);
        sleep(secs(10)).await;
        assert_eq!((ticks(w) - before, w.db.set_aside_mail(x)), (3, set_aside));
    });
}

#[test]
fn resent_mail_comes_before_waiting_mail_once_its_holder_has_heard_of_it() {
    world(async |w| {
        w.app.on_tick(async |context, _| {
            let Some((mail, 1)) = try_receive::<u32>(&context).await? else { return Ok(()) };
            Ok(mail.answer(Answer::Refusal("not now".into())).await?)
        });
        let _a = hourly(w, Options::default()).await;
        tell(w, [1, 2, 3]);
        sleep(secs(10)).await;
        let x = w.claim("x").row;
        assert_eq!((w.db.set_aside_mail(x).len(), w.db.waiting_mail(x).len()), (1, 2));

        let seen = answer_all(w);
        w.db.resend_mail(x);
        tell(w, [4]);
        sleep(secs(10)).await;
        assert_eq!(seen.get(), [1, 2, 3, 4]);
    });
}

#[test]
fn a_receive_that_is_dropped_at_any_moment_loses_nothing() {
    world(async |w| {
        let seen = Seen::default();
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let seen = own.clone();
            async move {
                for patience in (0..7).cycle().take_while(|_| context.stop_reason().is_none()) {
                    if let Some(mail) = receive(&context).now_or_never() {
                        seen.add(mail?.1);
                    }
                    if let Ok(mail) = timeout(millis(patience), receive(&context)).await {
                        seen.add(mail?.1);
                    }
                }
                Ok(())
            }
        });
        let a = hourly(w, long_running()).await;
        a.link.always(Call::ReadMail, Fate::Answered(millis(4), millis(5)));
        for body in 0..100 {
            tell(w, [body]);
            sleep(millis(7)).await;
        }
        sleep(secs(1)).await;
        assert_eq!(seen.get(), Vec::from_iter(0..100));
    });
}

#[test]
fn a_waiting_pass_and_its_answer_ride_out_an_outage() {
    world(async |w| {
        let seen = serve(w, millis(1));
        let a = hourly(w, long_running()).await;
        for (body, call, fate) in
            [(1, Call::ReadMail, Fate::Refused), (2, Call::AnswerMail, Fate::ReplyLost)]
        {
            a.link.always(call, fate);
            tell(w, [body]);
            sleep(secs(8)).await;
            a.link.heal();
            sleep(secs(8)).await;
        }
        assert_eq!((ticks(w), seen.get()), (1, vec![1, 2]));
        assert_eq!(w.db.waiting_mail(w.claim("x").row), []);
    });
}

#[test]
fn a_pass_whose_read_failed_is_followed_by_another_a_second_later() {
    world(async |w| {
        w.app.on_tick(async |context, _| match try_receive(&context).await {
            Ok(Some((mail, body))) => double(&mail, body).await,
            _ => Ok(()),
        });
        let a = hourly(w, Options::default()).await;
        a.link.always(Call::ReadMail, Fate::Refused);
        let began = Instant::now();
        tell(w, [1]);
        sleep(millis(3500)).await;
        a.link.heal();
        sleep(secs(100)).await;
        assert_within(w.app.ticks("x")[1] - began, 0.0..=0.02);
        assert_gaps(&w.app.ticks("x")[1..], &[1.0; 4], 0.0);
        assert_eq!((ticks(w), w.db.waiting_mail(w.claim("x").row)), (6, vec![]));
    });
}

/// Each pass looks for mail without waiting, and then spends `pause` on something else.
fn glance(w: &World, pause: std::time::Duration) -> Seen {
    let seen = Seen::default();
    let own = seen.clone();
    w.app.on_tick(move |context, _| {
        let seen = own.clone();
        async move {
            loop {
                if let Some(mail) = receive(&context).now_or_never() {
                    seen.add(mail?.1);
                }
                sleep(pause).await;
            }
        }
    });
    seen
}

#[test]
fn a_select_whose_other_branch_is_always_ready_and_slow_still_gets_mail() {
    world(async |w| {
        let seen = glance(w, secs(2));
        let _a = hourly(w, long_running()).await;
        tell(w, 1..=3);
        until("the mail", secs(30), || seen.get() == [1, 2, 3]).await;
    });
}

#[test]
fn reads_back_off_in_an_outage_though_each_receive_is_dropped() {
    world(async |w| {
        let seen = glance(w, millis(2));
        let a = hourly(w, long_running()).await;
        a.link.always(Call::ReadMail, Fate::Refused);
        tell(w, [1]);
        sleep(secs(10)).await;
        assert!(a.link.times(Call::ReadMail).len() <= 10);
        a.link.heal();
        until("the mail", secs(6), || seen.get() == [1]).await;
    });
}

#[test]
fn an_unreadable_ask_is_refused_within_the_same_pass_though_the_first_try_fails() {
    world(async |w| {
        serve(w, millis(1));
        let a = hourly(w, long_running()).await;
        a.link.once(Call::AnswerMail, Fate::Refused);
        let reply = a.ask(Ask::<u32>::new(KIND, "x", "no number")).await;
        assert!(matches!(reply, Err(Error::Refused(_))) && ticks(w) == 1, "{reply:?}");
    });
}

#[test]
fn each_mail_is_timed_and_no_idle_tick_or_wait_for_mail() {
    for is_long_running in [false, true] {
        world(async |w| {
            if is_long_running {
                // It takes three at a time, and handles them side by side.
                w.app.on_tick(|context, _| async move {
                    loop {
                        let first = receive(&context).await?;
                        let others = try_receive_many(&context, 2).await?;
                        sleep(millis(1500)).await;
                        for (mail, body) in [first].into_iter().chain(others) {
                            double(&mail, body).await?;
                        }
                    }
                });
            } else {
                w.app.on_tick(|context, _| async move {
                    while let Some((mail, body)) = try_receive(&context).await? {
                        sleep(millis(1500)).await;
                        double(&mail, body).await?;
                    }
                    Ok(())
                });
            }
            w.apply(row("x").poll_rate(millis(100)));
            let options = if is_long_running { long_running() } else { Options::default() };
            let a = w.start_with("a", options).await;
            for bodies in [1..=3, 4..=4] {
                sleep(secs(20)).await;
                tell(w, bodies);
            }
            sleep(secs(20)).await;
            let mut totals = pgfleet_actors::store::Totals::default();
            let summaries = a.link.summaries.borrow();
            summaries.iter().for_each(|summary| totals += summary.kinds[0].totals);
            assert_eq!(totals.timed, 4, "{totals:?}");
            for took in [totals.duration / 4, totals.max_duration] {
                assert!((millis(1500)..millis(1600)).contains(&took), "{totals:?}");
            }
        });
    }
}
