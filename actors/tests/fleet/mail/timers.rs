//! When delayed mail arrives, and what it costs until then.

use pgfleet_actors::messages::{CancelTimer, Drain};
use tokio::time::Instant;

use super::*;

fn timer(body: u32) -> Tell {
    Tell::new(KIND, "x", body).timer("t")
}

#[test]
fn delayed_mail_costs_no_call_until_it_is_due_and_then_brings_a_tick_at_once() {
    world(async |w| {
        let seen = answer_all(w);
        let (a, b) = (hourly(w, Options::default()).await, w.start("b").await);
        sleep(secs(10)).await;
        let (sent, before) = (Instant::now(), ticks(w));
        w.apply(Tell::new(KIND, "x", 1).after(millis(100_300)));
        sleep(secs(100)).await;
        for replica in [&a, &b] {
            let calls = replica.link.calls_since(sent);
            assert!(
                calls
                    .iter()
                    .all(|call| matches!(call, Call::Reconcile | Call::Renew | Call::Summary)),
                "{calls:?}"
            );
            assert!(replica.link.times(Call::Reconcile).len() < 135);
        }
        until("the mail", secs(1), || seen.get() == [1]).await;
        assert_within(w.app.ticks("x")[before] - sent, 100.3..=100.32);
    });
}

#[test]
fn another_replica_delivers_while_the_oldest_is_frozen_or_has_gone() {
    world(async |w| {
        let seen = answer_all(w);
        let oldest = w.start_with("oldest", Options::kinds(["other"])).await;
        let _a = hourly(w, Options::default()).await;
        oldest.freeze();
        w.apply(timer(1).after(secs(1)));
        assert_within(until("the first", secs(5), || seen.get() == [1]).await, 2.0..=3.2);

        oldest.thaw();
        w.apply(timer(2).after(secs(1)));
        oldest.shut_down().await.unwrap();
        assert_within(until("the second", secs(5), || seen.get() == [1, 2]).await, 0.8..=1.05);
    });
}

#[test]
fn a_cancelled_timer_that_every_pass_failed_on_frees_the_mailbox_and_stays_gone_after_a_handoff() {
    world(async |w| {
        let seen = take(w, 1, |body| body != 1);
        let a = hourly(w, Options::default()).await;
        w.apply(timer(1));
        tell(w, [2]);
        sleep(secs(5)).await;
        assert_eq!(seen.get(), [1]);
        w.apply(CancelTimer::new(KIND, "x", "t"));
        sleep(secs(1)).await;
        let _b = w.start("b").await;
        a.send(Drain).await.unwrap();
        sleep(2 * HOUR).await;
        assert_eq!((w.holders("x"), seen.get()), (vec!["b".into()], vec![1, 2]));
    });
}

#[test]
fn a_pass_that_keeps_earlier_mail_unanswered_gets_a_timer_after_five_seconds() {
    world(async |w| {
        let seen = Seen::default();
        let own = seen.clone();
        w.app.on_tick(move |context, _| {
            let seen = own.clone();
            async move {
                let mut kept = Vec::new();
                // The first pass gives up when it gets nothing. Later ones wait.
                while let Some((mail, body)) = match seen.get().contains(&2) {
                    true => Some(receive(&context).await?),
                    false => try_receive(&context).await?,
                } {
                    seen.add(body);
                    kept.push(mail);
                    if body == 2 {
                        double(&kept.pop().unwrap(), body).await?;
                    }
                }
                Ok(())
            }
        });
        let _a = hourly(w, Options::default()).await;
        tell(w, [1]);
        w.apply(timer(2));
        assert_within(until("a tick", secs(9), || seen.get().contains(&2)).await, 5.0..=5.2);
        w.apply(timer(3));
        assert_within(
            until("a waiting pass", secs(9), || seen.get().contains(&3)).await,
            5.0..=5.2,
        );
    });
}
