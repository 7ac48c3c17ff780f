//! Asks, from sending to the reply, the deadline or the withdrawal.

use futures_util::future::join_all;
use pgfleet_actors::Error;
use pgfleet_actors::messages::{Ask, Resume, Suspend};
use tokio::time::{Instant, timeout};

use super::*;

fn ask(body: u32) -> Ask<u32> {
    Ask::new(KIND, "x", body)
}

fn no_answer() -> Result<u32, Error> {
    Err(Error::NoAnswer { kind: KIND.into(), key: "x".into() })
}

async fn caller(w: &World, listens: bool) -> Replica {
    w.start_with("caller", Options { kinds: Vec::new(), ..Options::listening(listens) }).await
}

#[test]
fn asks_that_follow_each_other_wait_for_no_pause_between_reconciles() {
    world(async |w| {
        answer_all(w);
        let (_a, caller) = (hourly(w, Options::default()).await, caller(w, true).await);
        let began = Instant::now();
        for body in 0..20 {
            assert_eq!(caller.ask(ask(body)).await, Ok(2 * body));
        }
        assert_within(began.elapsed() / 20, 0.0..=0.008);
        sleep(secs(1)).await;
        let calm = Instant::now();
        sleep(secs(100)).await;
        assert_eq!((w.db.stored_replies(), caller.link.calls_since(calm)), (0, vec![]));
    });
}

#[test]
fn without_notifications_an_ask_is_answered_by_polling() {
    world(async |w| {
        answer_all(w);
        let (_a, caller) = (hourly(w, Options::listening(false)).await, caller(w, false).await);
        assert_eq!(timeout(millis(1700), caller.ask(ask(4))).await, Ok(Ok(8)));
    });
}

#[test]
fn a_replica_stores_its_tells_asks_and_control_messages_to_one_row_in_order() {
    world(async |w| {
        let seen = answer_all(w);
        let (_a, caller) = (hourly(w, Options::default()).await, caller(w, true).await);
        caller.link.plan(|call| match call {
            Call::Apply => Fate::Answered(millis(50), millis(1)),
            Call::SendMail => Fate::Answered(millis(200), millis(1)),
            _ => FINE,
        });
        caller.tell(Tell::new(KIND, "x", 1));
        // The ask would be refused if it fell between these two.
        caller.tell(Suspend::new(KIND, "x"));
        caller.tell(Resume::new(KIND, "x"));
        caller.tell(ask(2));
        caller.tell(Suspend::new(KIND, "x"));
        caller.tell(Resume::new(KIND, "x"));
        caller.tell(Tell::new(KIND, "x", 3));
        assert_eq!((caller.ask(ask(4)).await, seen.get()), (Ok(8), vec![1, 2, 3, 4]));
    });
}

#[test]
fn a_handoff_only_delays_an_ask() {
    world(async |w| {
        answer_all(w);
        let (a, b) = (hourly(w, Options::default()).await, w.start("b").await);
        a.crash();
        assert_eq!(b.ask(ask(4).timeout(secs(60))).await, Ok(8));
    });
}

#[test]
fn an_ask_is_not_handed_out_after_its_deadline_even_if_it_was_read() {
    world(async |w| {
        let seen = serve(w, millis(500));
        let (_a, caller) = (hourly(w, long_running()).await, caller(w, true).await);
        caller.link.always(Call::WithdrawAsks, Fate::Refused);
        tell(w, [0]);
        sleep(millis(100)).await;
        let began = Instant::now();
        let asks = [ask(1), ask(2).timeout(millis(700)), ask(3)].map(|ask| caller.ask(ask));
        assert_eq!(join_all(asks).await, [Ok(2), no_answer(), Ok(6)]);
        assert_eq!(seen.get(), [0, 1, 3]);
        assert_within(began.elapsed(), 1.3..=1.5);
    });
}

#[test]
fn a_dropped_ask_is_withdrawn_even_from_a_page_that_was_read_a_while_ago() {
    world(async |w| {
        let seen = serve(w, secs(5));
        let (_a, caller) = (hourly(w, long_running()).await, caller(w, true).await);
        tell(w, [0]);
        sleep(secs(1)).await;
        tell(w, [1]);
        assert!(timeout(secs(6), caller.ask(ask(2))).await.is_err());
        assert_eq!((caller.ask(ask(3)).await, seen.get()), (Ok(6), vec![0, 1, 3]));
    });
}

#[test]
fn a_worker_does_not_fail_because_its_caller_gave_up() {
    world(async |w| {
        let seen = serve(w, secs(5));
        let (_a, caller) = (hourly(w, long_running()).await, caller(w, true).await);
        assert_eq!(caller.ask(ask(1).timeout(secs(1))).await, no_answer());
        assert_eq!(caller.ask(ask(2)).await, Ok(4));
        assert_eq!((ticks(w), seen.get()), (1, vec![1, 2]));
    });
}

#[test]
fn mail_behind_an_ask_on_which_every_pass_fails_gets_a_tick_when_that_expires() {
    world(async |w| {
        w.app.on_tick(async |context, _| {
            while let Some((mail, body)) = try_receive(&context).await? {
                if body == 1 {
                    return Err("poison".into());
                }
                double(&mail, body).await?;
            }
            Ok(())
        });
        let (_a, caller) = (hourly(w, Options::default()).await, caller(w, true).await);
        let (began, poison) = (Instant::now(), caller.ask(ask(1).timeout(secs(5))));
        sleep(millis(500)).await;
        assert_eq!((caller.ask(ask(2)).await, poison.await), (Ok(4), no_answer()));
        assert_within(began.elapsed(), 4.9..=6.1);
    });
}

#[test]
fn a_shutdown_ends_the_waiting_asks_and_withdraws_them() {
    world(async |w| {
        let (_a, caller) = (hourly(w, Options::default()).await, caller(w, true).await);
        let asked = caller.ask(ask(1));
        sleep(secs(1)).await;
        assert_eq!(w.db.waiting_mail(w.claim("x").row).len(), 1);
        caller.shut_down().await.unwrap();
        assert_eq!((asked.await, w.db.waiting_mail(w.claim("x").row)), (no_answer(), vec![]));
    });
}

#[test]
fn a_reply_is_not_lost_with_a_failed_collection() {
    world(async |w| {
        answer_all(w);
        let (_a, caller) = (hourly(w, Options::default()).await, caller(w, true).await);
        caller.link.once(Call::CollectReplies, Fate::ReplyLost);
        assert_eq!(caller.ask(ask(4)).await, Ok(8));
    });
}

#[test]
fn an_ask_comes_with_the_listing() {
    world(async |w| {
        answer_all(w);
        let (a, caller) = (hourly(w, Options::default()).await, caller(w, true).await);
        let began = Instant::now();
        assert_eq!(caller.ask(ask(1)).await, Ok(2));
        assert_eq!(caller.link.calls_since(began), [Call::SendMail, Call::CollectReplies]);
        assert_eq!(a.link.times(Call::ReadMail), []);
    });
}

#[test]
fn an_ask_that_was_answered_while_its_listing_was_on_the_way_does_not_come_again() {
    world(async |w| {
        let seen = serve(w, millis(1));
        let (a, caller) = (hourly(w, long_running()).await, caller(w, true).await);
        // News without an id has the whole mailbox read.
        a.link.once(Call::ReadMail, Fate::Answered(millis(300), millis(1)));
        w.db.resend_mail(w.claim("x").row);
        sleep(millis(100)).await;
        a.link.once(Call::Reconcile, Fate::Answered(millis(1), millis(600)));
        assert_eq!(timeout(millis(400), caller.ask(ask(1))).await, Ok(Ok(2)));
        sleep(secs(5)).await;
        assert_eq!(seen.get(), [1]);
    });
}
