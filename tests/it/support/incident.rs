//! A bad night: rows of the kind `sync` whose keys say what goes wrong with them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use pgfleet::{BoxError, Builder, Declare, Fleet, Kind, RetryAfter, RetryPolicy, Tick};
use tokio::sync::watch;
use tokio::time::sleep;

use super::fleet::replica;

/// The upstream service that the rows call.
#[derive(Clone)]
pub struct Upstream {
    /// What it answers the row `failing`.
    status: Arc<AtomicU16>,
    /// Whether it answers the row `hung`.
    answers: watch::Sender<bool>,
}

impl Upstream {
    pub fn broken() -> Self {
        Self { status: Arc::new(AtomicU16::new(500)), answers: watch::Sender::new(false) }
    }

    pub fn answer_with(&self, status: u16) {
        self.status.store(status, Ordering::Relaxed);
    }

    pub fn stop_hanging(&self) {
        self.answers.send_replace(true);
    }

    /// Its lease is short enough for a summary every 5 s.
    pub fn replica(&self, url: &str, name: &str) -> Builder {
        let (upstream, soon) = (self.clone(), Duration::from_millis(50));
        let kind =
            Kind::new("sync").tick_retry(RetryPolicy::new(soon, soon)).start_window(Duration::ZERO);
        let kind = kind.overlong_after(Duration::from_secs(3));
        replica(url, name, Duration::from_secs(15))
            .worker_fn(kind, move |tick| upstream.clone().pass(tick))
    }

    async fn pass(self, tick: Tick) -> Result<(), BoxError> {
        match (tick.key(), self.status.load(Ordering::Relaxed)) {
            ("failing", status @ 400..) => return Err(format!("the API answered {status}").into()),
            ("limited", _) => return Err(RetryAfter::new(Duration::from_secs(3600), "429").into()),
            ("markup", _) => {
                return Err("<script>document.title = 'taken'</script><b id=injected>".into());
            }
            ("hung", _) => {
                let mut answers = self.answers.subscribe();
                tokio::select! {
                    _ = answers.wait_for(|answers| *answers) => {}
                    _ = tick.cancelled() => {}
                }
            }
            ("slow", _) => sleep(Duration::from_millis(1200)).await,
            ("costly", _) => {
                let began = Instant::now();
                while began.elapsed() < Duration::from_millis(30) {}
            }
            _ => {}
        }
        Ok(())
    }
}

pub async fn declare(fleet: &Fleet, keys: &[&str]) {
    let row = |key: &&str| Declare::new("sync", *key).poll_rate(Duration::from_millis(200));
    fleet.send(Declare::many(keys.iter().map(row))).await.unwrap();
}
