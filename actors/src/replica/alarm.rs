//! One timer for all of an actor's deadlines.

use actix::{Actor, AsyncContext, Context, SpawnHandle};
use tokio::time::Instant;

/// An actor that sleeps on an [`Alarm`].
pub(crate) trait Alarmed: Actor<Context = Context<Self>> {
    fn alarm(&mut self) -> &mut Alarm;

    /// Does whatever is due, and sets the alarm again. The alarm may ring with nothing due: a
    /// deadline can move away, and actix fires a cancelled timer that was already due.
    fn ring(&mut self, ctx: &mut Context<Self>);
}

/// A context polls all its timers at every wake, so each actor keeps just one.
#[derive(Default)]
pub(crate) struct Alarm(Option<(Instant, SpawnHandle)>);

impl Alarm {
    /// Makes sure that it rings no later than `at`.
    pub(crate) fn set<A: Alarmed>(&mut self, at: Instant, ctx: &mut Context<A>) {
        if let Some((armed, timer)) = self.0 {
            if armed <= at {
                return;
            }
            ctx.cancel_future(timer);
        }
        let timer =
            ctx.run_later(at.saturating_duration_since(Instant::now()), move |actor, ctx| {
                if actor.alarm().0.take_if(|(armed, _)| *armed == at).is_some() {
                    actor.ring(ctx);
                }
            });
        self.0 = Some((at, timer));
    }
}
