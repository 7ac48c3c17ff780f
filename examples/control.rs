//! An app's own actix actor steers the fleet with control messages, and follows its events.
//!
//! The actor takes a row through its life. Each step is sent when the event of the one before has
//! come in.

mod support;

use std::time::Duration;

use actix::prelude::*;
use pgfleet::{
    BoxError, Declare, Drain, Event, Fleet, GetStatus, Manager, Remove, Resume, RowMessage,
    SetPollRate, SetTarget, StopReason, Subscribe, Suspend, Tick, Wake,
};
use tokio::sync::oneshot;

const KIND: &str = "sync";
const KEY: &str = "acme";

struct Operator {
    fleet: Addr<Manager>,
    claims: u32,
    done: Option<oneshot::Sender<Result<(), pgfleet::Error>>>,
}

impl Operator {
    /// Sends a message, and handles no other until it is answered.
    fn tell(&self, what: &str, message: impl RowMessage, ctx: &mut Context<Self>) {
        println!("operator: {what}");
        ctx.wait(self.fleet.send(message).into_actor(self).map(|answer, this, _| {
            if let Err(error) = answer.unwrap_or(Err(pgfleet::Error::Stopped)) {
                this.finish(Err(error));
            }
        }));
    }

    fn finish(&mut self, outcome: Result<(), pgfleet::Error>) {
        if let Some(done) = self.done.take() {
            let _ = done.send(outcome);
        }
    }
}

impl Actor for Operator {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.tell("declare", Declare::new(KIND, KEY).poll_rate(Duration::from_secs(3600)), ctx);
    }
}

impl StreamHandler<Event> for Operator {
    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        match event {
            Event::Claimed { key, token, .. } => {
                println!("   fleet: claimed {key} with token {token}");
                self.claims += 1;
                match self.claims {
                    1 => self.tell("suspend", Suspend::new(KIND, KEY).reason("unpaid"), ctx),
                    2 => self.tell("set the target to 0", SetTarget::new(KIND, KEY, 0), ctx),
                    _ => {
                        self.tell("wake", Wake::new(KIND, KEY), ctx);
                        let rate = Duration::from_millis(300);
                        self.tell("tick every 300 ms", SetPollRate::new(KIND, KEY, rate), ctx);
                        ctx.run_later(Duration::from_secs(1), |this, ctx| {
                            this.tell("remove", Remove::new(KIND, KEY), ctx);
                        });
                    }
                }
            }
            Event::Stopped { key, reason, .. } => {
                println!("   fleet: stopped {key} ({reason})");
                match reason {
                    StopReason::Suspended => {
                        self.tell("resume", Resume::kind(KIND).reason("unpaid"), ctx)
                    }
                    StopReason::Surplus => {
                        self.tell("set the target to 1", SetTarget::new(KIND, KEY, 1), ctx)
                    }
                    _ => self.finish(Ok(())),
                }
            }
            _ => {}
        }
    }
}

fn main() -> Result<(), BoxError> {
    let db = support::Database::open("control")?;
    System::new().block_on(async {
        let fleet = Fleet::builder(&db.url)
            .schema(&db.schema)
            .worker_fn(KIND, |tick: Tick| async move {
                println!("  worker: tick for {}", tick.key());
                Ok(())
            })
            .start()
            .await?;

        let events = fleet.send(Subscribe).await?;
        let (done, finished) = oneshot::channel();
        Operator::create(|ctx| {
            ctx.add_stream(events);
            Operator { fleet: fleet.addr(), claims: 0, done: Some(done) }
        });
        tokio::time::timeout(Duration::from_secs(25), finished).await???;

        fleet.send(Drain).await?;
        let status = fleet.send(GetStatus).await?;
        println!("{:?}, after {} claims", status.state, status.claims_won);
        assert!(status.claims_won == 3 && status.instances.is_empty(), "{status:?}");
        Ok(fleet.shutdown().await?)
    })
}
