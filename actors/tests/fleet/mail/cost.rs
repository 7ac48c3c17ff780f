//! What mail and wakes cost, and whom.

use futures_util::future::join_all;
use pgfleet_actors::messages::{Ask, Wake};
use tokio::time::Instant;

use super::*;

#[test]
fn an_empty_mailbox_costs_no_call() {
    world(async |w| {
        answer_all(w);
        w.apply(row("x"));
        let a = w.start("a").await;
        sleep(secs(100)).await;
        assert_eq!(a.link.times(Call::ReadMail), []);
        tell(w, [1]);
        sleep(secs(1000)).await;
        assert_eq!(a.link.times(Call::ReadMail).len(), 1);
    });
}

#[test]
fn a_drain_takes_one_tick_and_one_read_for_each_batch() {
    world(async |w| {
        let batches = take_batches(w, 100);
        let a = hourly(w, Options::default()).await;
        tell(w, 0..300);
        sleep(secs(10)).await;
        assert_eq!((ticks(w), batches.lock().unwrap().concat()), (2, Vec::from_iter(0..300)));
        sleep(HOUR).await;
        assert_eq!((ticks(w), a.link.times(Call::ReadMail).len()), (3, 3));
    });
}

#[test]
fn mail_and_wakes_disturb_only_the_holder() {
    world(async |w| {
        answer_all(w);
        let _a = hourly(w, Options::default()).await;
        let (caller, bystander) = (w.start("caller").await, w.start("bystander").await);
        sleep(secs(60)).await;
        let began = Instant::now();
        for body in 0..100 {
            w.apply(Wake::new(KIND, "x"));
            tell(w, [body]);
            caller.ask(Ask::<u32>::new(KIND, "x", body)).await.unwrap();
            sleep(millis(50)).await;
        }
        let calls = bystander.link.calls_since(began);
        assert!(calls.len() as f64 <= 2.0 * began.elapsed().as_secs_f64(), "{calls:?}");
    });
}

#[test]
fn asks_to_many_rows_share_their_calls() {
    world(async |w| {
        answer_all(w);
        (0..100).for_each(|key| w.apply(row(&key.to_string()).poll_rate(HOUR)));
        let a = w.start("a").await;
        sleep(secs(2)).await;
        let ask = |key: u32| a.ask(Ask::<u32>::new(KIND, key.to_string(), key));
        let replies = join_all((0..100).map(ask)).await;
        assert_eq!(replies, Vec::from_iter((0..100).map(|key| Ok(2 * key))));
        assert!(a.link.times(Call::SendMail).len() <= 3);
        assert!(a.link.times(Call::AnswerMail).len() <= 40);
    });
}
