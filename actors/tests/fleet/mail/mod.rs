//! Mail: when it brings a tick, the order in which a pass gets it, and what becomes of an ask.

mod asks;
mod bad;
mod cost;
mod delivery;
mod load;
mod on_demand;
mod timers;

use std::sync::{Arc, Mutex};

use pgfleet_actors::Kind;
use pgfleet_actors::messages::Tell;
use pgfleet_actors::store::Answer;
use pgfleet_actors::worker::mail::{Taken, receive, try_receive, try_receive_many};

use crate::support::*;

/// The bodies that passes have taken, in order.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<u32>>>);

impl Seen {
    fn add(&self, body: u32) {
        self.0.lock().unwrap().push(body);
    }

    fn get(&self) -> Vec<u32> {
        self.0.lock().unwrap().clone()
    }
}

/// Replies with twice the body.
async fn double(mail: &Taken, body: u32) -> Outcome {
    Ok(mail.answer(Answer::Reply((2 * body).to_string().into())).await?)
}

/// Each pass takes at most `most`, and answers those for which `answers` holds.
fn take(w: &World, most: usize, answers: fn(u32) -> bool) -> Seen {
    let seen = Seen::default();
    let own = seen.clone();
    w.app.on_tick(move |context, _| {
        let seen = own.clone();
        async move {
            for _ in 0..most {
                let Some((mail, body)) = try_receive(&context).await? else { break };
                seen.add(body);
                if answers(body) {
                    double(&mail, body).await?;
                }
            }
            Ok(())
        }
    });
    seen
}

fn answer_all(w: &World) -> Seen {
    take(w, usize::MAX, |_| true)
}

/// Each pass waits for mail until it is told to stop, and spends `takes` on each.
fn serve(w: &World, takes: std::time::Duration) -> Seen {
    let seen = Seen::default();
    let own = seen.clone();
    w.app.on_tick(move |context, _| {
        let seen = own.clone();
        async move {
            loop {
                let (mail, body) = receive(&context).await?;
                seen.add(body);
                sleep(takes).await;
                double(&mail, body).await?;
            }
        }
    });
    seen
}

/// Each pass drains its mailbox in batches of `most`, which it answers in fenced transactions.
fn take_batches(w: &World, most: usize) -> Arc<Mutex<Vec<Vec<u32>>>> {
    let batches = Arc::<Mutex<Vec<_>>>::default();
    let (own, db) = (batches.clone(), w.db.clone());
    w.app.on_tick(move |context, _| {
        let (batches, db) = (own.clone(), db.clone());
        async move {
            loop {
                let batch = try_receive_many::<u32>(&context, most).await?;
                if batch.is_empty() {
                    return Ok(());
                }
                batches.lock().unwrap().push(batch.iter().map(|(_, body)| *body).collect());
                for (mail, _) in batch {
                    let fence = db.fence(context.claim().token).unwrap();
                    fence.commit_answer(mail.id, &Answer::Reply("null".into()));
                    mail.note_fenced_answer();
                }
            }
        }
    });
    batches
}

fn long_running() -> Options {
    Options::kinds([Kind::new(KIND).long_running()])
}

/// `a` holds the hourly row `x`, and has begun its first tick.
async fn hourly(w: &World, options: Options) -> Replica {
    w.apply(row("x").poll_rate(HOUR));
    let a = w.start_with("a", options).await;
    sleep(secs(2)).await;
    a
}

fn tell(w: &World, bodies: impl IntoIterator<Item = u32>) {
    bodies.into_iter().for_each(|body| w.apply(Tell::new(KIND, "x", body)));
}

fn ticks(w: &World) -> usize {
    w.app.ticks("x").len()
}
