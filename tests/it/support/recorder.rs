//! A worker that tells the test what is done to it.

use pgfleet::{BoxError, Builder, Claimed, StopReason, Tick, Worker};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::wait::within;

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Build(Value),
    Tick,
    Stop(StopReason),
}

/// The calls on all of a kind's workers, in order.
pub struct Recorder(UnboundedReceiver<Call>);

pub struct Recorded(UnboundedSender<Call>);

impl Worker for Recorded {
    async fn tick(&mut self, _: Tick) -> Result<(), BoxError> {
        let _ = self.0.send(Call::Tick);
        Ok(())
    }

    async fn stop(&mut self, reason: StopReason) {
        let _ = self.0.send(Call::Stop(reason));
    }
}

impl Recorder {
    pub fn register(builder: Builder, kind: &str) -> (Builder, Self) {
        let (sender, calls) = unbounded_channel();
        let builder = builder.worker(kind, move |row: Claimed| {
            let _ = sender.send(Call::Build(row.config));
            std::future::ready(Ok(Recorded(sender.clone())))
        });
        (builder, Self(calls))
    }

    /// A worker that nobody listens to.
    pub fn unobserved() -> Recorded {
        Recorded(unbounded_channel().0)
    }

    /// Asserts that exactly these calls come next.
    pub async fn expect<const N: usize>(&mut self, calls: [Call; N]) {
        for call in calls {
            assert_eq!(within(&format!("{call:?}"), self.0.recv()).await, Some(call));
        }
    }

    pub async fn skip_to(&mut self, call: Call) {
        let found = async { while self.0.recv().await.unwrap() != call {} };
        within(&format!("{call:?}"), found).await;
    }
}
