//! Mail: when it brings a tick, the order in which a pass gets it, and what becomes of an ask.

mod asks;
mod cost;
mod delivery;

use std::sync::{Arc, Mutex};

use pgfleet_actors::Kind;
use pgfleet_actors::messages::Tell;
use pgfleet_actors::store::Answer;
use pgfleet_actors::worker::mail::{Taken, receive, try_receive};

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
