//! The order in which control messages take effect.

use pgfleet_actors::messages::{Declare, Remove, Resume, Suspend};
use tokio::time::{Instant, timeout};

use crate::support::*;

/// A replica whose next message takes three seconds to arrive, as if its row were locked.
async fn with_a_slow_message(w: &World) -> Replica {
    w.apply(Declare::many([row("x"), row("y"), Declare::new("other", "x")]));
    let a = w.start("a").await;
    a.link.once(Call::Apply, Fate::Answered(secs(3), millis(1)));
    a
}

/// Sends the messages, and checks whether the row `x` runs after the slow one has arrived.
fn assert_runs_after(runs: bool, send: impl AsyncFnOnce(&Replica)) {
    world(async |w| {
        let a = with_a_slow_message(w).await;
        send(&a).await;
        sleep(secs(10)).await;
        assert_eq!(w.holders("x").len(), usize::from(runs));
    });
}

#[test]
fn messages_about_one_row_apply_in_mailbox_order() {
    assert_runs_after(true, async |a| {
        a.tell(Suspend::new(KIND, "x"));
        a.tell(Resume::new(KIND, "x"));
    });
}

#[test]
fn a_message_about_a_whole_kind_keeps_its_place_among_those_about_its_rows() {
    assert_runs_after(true, async |a| {
        a.tell(Suspend::kind(KIND));
        a.tell(Resume::new(KIND, "x"));
    });
    assert_runs_after(true, async |a| {
        a.tell(Suspend::new(KIND, "x"));
        a.tell(Resume::kind(KIND));
    });
    assert_runs_after(true, async |a| {
        a.tell(Declare::exactly(KIND, [row("y")]));
        a.tell(row("x"));
    });
}

#[test]
fn a_declaration_of_many_rows_keeps_its_place_among_the_messages_about_each() {
    assert_runs_after(false, async |a| {
        a.tell(Declare::many([row("y"), row("x")]));
        a.tell(Remove::new(KIND, "x"));
    });
    assert_runs_after(true, async |a| {
        a.tell(Remove::new(KIND, "x"));
        a.tell(Declare::many([row("y"), row("x")]));
    });
}

#[test]
fn a_caller_that_gives_up_does_not_break_the_order() {
    assert_runs_after(true, async |a| {
        assert!(timeout(secs(1), a.send(Suspend::new(KIND, "x"))).await.is_err());
        let _ = timeout(secs(1), a.send(Suspend::new(KIND, "x"))).await;
        a.tell(Resume::new(KIND, "x"));
    });
}

#[test]
fn a_slow_message_holds_up_none_about_other_rows() {
    world(async |w| {
        let a = with_a_slow_message(w).await;
        a.tell(Suspend::new(KIND, "x"));
        a.tell(Resume::new(KIND, "x"));
        let began = Instant::now();
        assert_eq!(a.send(Suspend::new(KIND, "y")).await, Ok(1));
        assert_eq!(a.send(Declare::many([row("v"), row("w")])).await, Ok(2));
        assert_eq!(a.send(Suspend::kind("other")).await, Ok(1));
        assert_within(began.elapsed(), 0.0..=0.1);
    });
}

#[test]
fn a_shutdown_waits_for_the_messages_before_it() {
    world(async |w| {
        let a = with_a_slow_message(w).await;
        a.tell(Suspend::new(KIND, "x"));
        a.tell(Remove::new(KIND, "x"));
        let began = Instant::now();
        a.shut_down().await.unwrap();
        assert_within(began.elapsed(), 3.0..=3.1);
        assert!(!w.db.rows().iter().any(|row| (&*row.kind, &*row.key) == (KIND, "x")));
    });
}
