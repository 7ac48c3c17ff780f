//! What a replica promises about the messages that it is given: deadlines, a bound, and errors that are true.

use std::time::Duration;

use futures_util::future::join_all;
use pgfleet_actors::Error;
use pgfleet_actors::messages::{Ask, Suspend, Tell, Wake};
use pgfleet_actors::store::Answer;
use pgfleet_actors::worker::mail::try_receive;
use tokio::time::Instant;

use crate::support::*;

/// A fleet with no kinds, and the rows `x` and `y`, which nobody holds.
async fn sender(w: &World) -> Replica {
    ["x", "y"].into_iter().for_each(|key| w.apply(row(key).poll_rate(HOUR)));
    w.start_with("sender", Options { kinds: Vec::new(), ..Options::default() }).await
}

fn stored_for(w: &World, key: &str) -> usize {
    let row = w.db.rows().into_iter().find(|row| &*row.key == key).unwrap();
    w.db.waiting_mail(row.id).len()
}

fn far_away(replica: &Replica) {
    replica.link.cut(Fate::Answered(millis(10), millis(10)));
}

/// Begins one call every `gap`, and returns each one's outcome and how long it took.
async fn paced<T>(count: u32, gap: Duration, call: impl AsyncFn(u32) -> T) -> Vec<(T, Duration)> {
    let timed = async |number| {
        sleep(gap * number).await;
        let began = Instant::now();
        (call(number).await, began.elapsed())
    };
    join_all((0..count).map(timed)).await
}

#[test]
fn asks_to_one_row_do_not_wait_for_each_others_commits() {
    world(async |w| {
        let sender = sender(w).await;
        w.app.on_tick(async |context, _| {
            while let Some((mail, body)) = try_receive::<u32>(&context).await? {
                mail.answer(Answer::Reply(body.to_string().into())).await?;
            }
            Ok(())
        });
        let _holder = w.start("holder").await;
        sender.link.cut(Fate::Answered(millis(20), millis(20)));
        let ask = async |body| sender.ask(Ask::new(KIND, "x", body).timeout(secs(2))).await;
        for (body, (reply, took)) in (0..).zip(paced(480, millis(25), ask).await) {
            assert_eq!(reply, Ok::<u32, _>(body));
            assert_within(took, 0.0..=0.25);
        }
    });
}

#[test]
fn tells_to_one_row_keep_up_on_a_slow_link() {
    world(async |w| {
        let sender = sender(w).await;
        far_away(&sender);
        let tell = async |body| sender.send(Tell::new(KIND, "x", body)).await;
        for (outcome, took) in paced(1000, millis(10), tell).await {
            assert_eq!(outcome, Ok(1));
            assert_within(took, 0.0..=0.041);
        }
    });
}

#[test]
fn a_tell_fails_by_its_deadline_and_is_not_sent_afterwards() {
    world(async |w| {
        let sender = sender(w).await;
        sender.link.cut(Fate::Swallowed);
        let tell = async |body| sender.send(Tell::new(KIND, "x", body)).await;
        let mut outcomes = paced(40, millis(50), tell).await;
        outcomes.extend(paced(500, Duration::ZERO, tell).await);
        for (outcome, took) in &outcomes {
            assert!(matches!(outcome, Err(Error::Unavailable(_))), "{outcome:?}");
            assert_within(*took, 9.9..=10.01);
        }
        let any_says =
            |text| outcomes.iter().any(|(outcome, _)| format!("{outcome:?}").contains(text));
        assert!(any_says("may have taken effect") && any_says("not sent"));
        sender.link.heal();
        sleep(HOUR).await;
        assert_eq!(stored_for(w, "x"), 0);
    });
}

#[test]
fn a_control_message_waits_for_those_before_it_for_30_seconds() {
    world(async |w| {
        let sender = sender(w).await;
        sender.link.cut(Fate::Swallowed);
        let wake = async |_| sender.send(Wake::new(KIND, "x")).await;
        for (outcome, took) in paced(40, Duration::ZERO, wake).await {
            assert!(matches!(outcome, Err(Error::Unavailable(_))), "{outcome:?}");
            assert_within(took, 9.9..=30.1);
        }
        sleep(HOUR).await;
        assert_eq!(sender.link.times(Call::Apply).len(), 3);
    });
}

#[test]
fn a_full_queue_refuses_at_once_and_takes_more_when_it_has_emptied() {
    world(async |w| {
        let sender = sender(w).await;
        sender.link.cut(Fate::Swallowed);
        let large = Tell::new(KIND, "x", "a".repeat(1_000_000));
        let outcomes = paced(300, Duration::ZERO, async |_| sender.send(large.clone()).await).await;
        let refused =
            outcomes.iter().filter(|one| **one == (Err(Error::QueueFull), Duration::ZERO));
        assert!((30..40).contains(&refused.count()));
        sender.link.heal();
        sleep(secs(1)).await;
        assert_eq!((sender.send(large).await, stored_for(w, "x")), (Ok(1), 1));
    });
}

#[test]
fn a_backlog_for_one_row_does_not_hold_up_mail_for_another() {
    world(async |w| {
        let sender = sender(w).await;
        far_away(&sender);
        (0..2000).for_each(|body| sender.tell(Tell::new(KIND, "x", body)));
        sleep(millis(50)).await;
        let began = Instant::now();
        assert_eq!(sender.send(Tell::new(KIND, "y", 0)).await, Ok(1));
        assert_within(began.elapsed(), 0.0..=0.041);
        assert_eq!((sender.shut_down().await, stored_for(w, "x")), (Ok(()), 2000));
    });
}

#[test]
fn at_a_shutdown_on_a_silent_link_only_what_was_not_sent_is_said_to_have_had_no_effect() {
    for as_ask in [false, true] {
        world(async |w| {
            let sender = sender(w).await;
            let _holder = w.start("holder").await;
            // Each call takes effect, and its answer never comes.
            sender.link.cut(Fate::Answered(millis(1), HOUR));
            let send = async |number| match as_ask {
                true => sender.ask(Ask::<u64>::new(KIND, "x", number)).await,
                false => sender.send(Tell::new(KIND, "x", number)).await,
            };
            let shutdown = async {
                sleep(millis(500)).await;
                sender.shut_down().await
            };
            let (outcomes, _) = tokio::join!(paced(12, secs(1), send), shutdown);
            let is_in_doubt = |(outcome, _): &&(_, _)| *outcome != Err(Error::Stopped);
            assert_eq!(
                outcomes.iter().filter(is_in_doubt).count(),
                stored_for(w, "x"),
                "{outcomes:?}"
            );
        });
    }
}

#[test]
fn a_crash_of_the_actors_does_not_say_that_a_message_under_way_had_no_effect() {
    world(async |w| {
        let sender = sender(w).await;
        sender.link.cut(Fate::Answered(millis(1), HOUR));
        let crash = async {
            sleep(secs(1)).await;
            sender.crash();
        };
        let (sent, queued, ()) = tokio::join!(
            sender.send(Suspend::new(KIND, "x")),
            sender.send(Tell::new(KIND, "x", 1)),
            crash
        );
        assert!(matches!(sent, Err(Error::Unavailable(_))), "{sent:?}");
        assert_eq!(queued, Err(Error::Stopped));
    });
}

#[test]
fn a_shutdown_says_how_many_messages_it_could_not_store() {
    world(async |w| {
        let sender = sender(w).await;
        sender.link.cut(Fate::Swallowed);
        (0..251).for_each(|body| sender.tell(Tell::new(KIND, "x", body)));
        sender.tell(Wake::new(KIND, "y"));
        sleep(secs(1)).await;
        assert_eq!(sender.shut_down().await, Err(Error::Unconfirmed(252)));
    });
}

#[test]
fn a_backlog_that_keeps_moving_does_not_expire_even_at_a_shutdown() {
    world(async |w| {
        let sender = sender(w).await;
        sender.link.cut(Fate::Answered(secs(2), secs(2)));
        (0..1200).for_each(|body| sender.tell(Tell::new(KIND, "x", body)));
        assert_eq!((sender.shut_down().await, stored_for(w, "x")), (Ok(()), 1200));
    });
}

#[test]
fn messages_that_nobody_waited_for_are_logged_once_when_they_are_dropped_and_counted_at_the_end() {
    world(async |w| {
        let sender = sender(w).await;
        sender.link.cut(Fate::Swallowed);
        (0..300).for_each(|body| sender.tell(Tell::new(KIND, "x", body)));
        assert!(sender.send(Tell::new(KIND, "y", 0)).await.is_err());
        sleep(secs(30)).await;
        sender.link.heal();
        assert_eq!(logs::take(tracing::Level::WARN).len(), 1);
        assert_eq!(sender.shut_down().await, Err(Error::Unconfirmed(300)));
    });
}
