//! The holder under load: backlogs, a busy kind beside a quiet one, and a database that does not answer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgfleet_actors::Error;
use pgfleet_actors::messages::{Ask, Declare, Remove};
use tokio::time::Instant;

use super::*;

#[test]
fn a_backlog_that_would_outlast_the_time_out_drains() {
    world(async |w| {
        let seen = Seen::default();
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let seen = own.clone();
            async move {
                while let Some((mail, body)) = try_receive(&context).await? {
                    sleep(millis(20)).await;
                    seen.add(body);
                    double(&mail, body).await?;
                }
                Ok(())
            }
        });
        let _a = hourly(w, Options::kinds([Kind::new(KIND).timeout(secs(3))])).await;
        tell(w, 0..2000);
        until("the backlog", secs(60), || seen.get().last() == Some(&1999)).await;
        // A pass may time out between a mail's work and its answer.
        let mut seen = seen.get();
        seen.dedup();
        assert_eq!(seen, Vec::from_iter(0..2000));
    });
}

#[test]
fn a_pass_that_fails_after_it_has_answered_mail_is_followed_by_another() {
    world(async |w| {
        let (seen, has_failed) = (Seen::default(), Arc::new(AtomicBool::new(false)));
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let (seen, has_failed) = (own.clone(), has_failed.clone());
            async move {
                while let Some((mail, body)) = try_receive(&context).await? {
                    seen.add(body);
                    if body == 4 || body == 2 && !has_failed.swap(true, Relaxed) {
                        return Err("boom".into());
                    }
                    double(&mail, body).await?;
                }
                Ok(())
            }
        });
        let _a = hourly(w, Options::default()).await;
        tell(w, 1..=5);
        sleep(millis(2500)).await;
        assert_eq!(seen.get(), [1, 2, 2, 3, 4, 4]);
    });
}

/// Declares so many hourly rows, and starts a replica that also runs the kind `quiet`.
async fn crowd(w: &World, rows: u32) -> Replica {
    (0..rows).for_each(|key| w.apply(row(&key.to_string()).poll_rate(HOUR)));
    w.apply(Declare::new("quiet", "x").poll_rate(HOUR));
    let a = w.start_with("a", Options::kinds([Kind::new(KIND), Kind::new("quiet")])).await;
    sleep(secs(5)).await;
    a
}

#[test]
fn a_kind_whose_reads_or_answers_queue_up_does_not_delay_another() {
    for slow in [Call::ReadMail, Call::AnswerMail] {
        world(async |w| {
            let large: Arc<str> = "1".repeat(1 << 20).into();
            w.app.on_tick(move |context, _| {
                let large = large.clone();
                async move {
                    while let Some((mail, _)) = try_receive::<u32>(&context).await? {
                        let reply = if mail.is_ask { "7".into() } else { large.clone() };
                        mail.answer(Answer::Reply(reply)).await?;
                    }
                    Ok(())
                }
            });
            let a = crowd(w, 300).await;
            a.link.always(slow, Fate::Answered(millis(25), millis(25)));
            (0..300).for_each(|key| w.apply(Tell::new(KIND, key.to_string(), 0)));
            sleep(millis(500)).await;
            let began = Instant::now();
            assert_eq!(a.ask(Ask::new("quiet", "x", 0)).await, Ok(7));
            assert_within(began.elapsed(), 0.0..=0.15);
            // Unlike the ask, a tell does not come with the listing, and must be read.
            w.apply(Tell::new("quiet", "x", 0));
            let is_answered = || w.db.waiting_mail(w.claim("x").row).is_empty();
            assert_within(until("the answer", HOUR, is_answered).await, 0.05..=0.15);
        });
    }
}

#[test]
fn on_a_silent_network_no_read_waits_out_the_deadlines_of_all_before_it() {
    world(async |w| {
        let failed = Seen::default();
        let own = failed.clone();
        w.app.on_tick(move |context, _| {
            let failed = own.clone();
            async move {
                if try_receive::<u32>(&context).await.is_err() {
                    failed.add(0);
                    context.cancelled().await;
                }
                Ok(())
            }
        });
        let a = crowd(w, 700).await;
        a.link.always(Call::ReadMail, Fate::Swallowed);
        (0..700).for_each(|key| w.apply(Tell::new(KIND, key.to_string(), 0)));
        until("every read to fail", secs(21), || failed.get().len() == 700).await;
    });
}

#[test]
fn an_answer_that_may_have_been_stored_does_not_end_as_a_lost_claim() {
    world(async |w| {
        let outcome = Arc::new(Mutex::new(None));
        let (own, db) = (outcome.clone(), w.db.clone());
        w.app.on_tick(move |context, _| {
            let (outcome, db) = (own.clone(), db.clone());
            async move {
                let Some((mail, _)) = try_receive::<u32>(&context).await? else { return Ok(()) };
                let (answered, ()) = tokio::join!(mail.answer(Answer::Reply("0".into())), async {
                    sleep(millis(1)).await;
                    db.apply(Remove::new(KIND, "x")).unwrap();
                });
                *outcome.lock().unwrap() = Some(answered);
                Ok(())
            }
        });
        let a = hourly(w, Options::default()).await;
        a.link.once(Call::AnswerMail, Fate::ReplyLost);
        tell(w, [1]);
        sleep(secs(5)).await;
        let outcome = outcome.lock().unwrap().take();
        assert!(matches!(outcome, Some(Err(Error::Unavailable(_)))), "{outcome:?}");
    });
}
