//! A mock API, which counts the calls that are over its limit by the time at which they arrive.
//!
//! A caller sends its process id, and then for each call how many nanoseconds it has waited for the
//! permit. The answer is one byte, which is 1 if it should pause.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::sleep;

#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

pub struct Call {
    pub at: Instant,
    pub process: u32,
    pub waited: Duration,
}

#[derive(Default)]
struct State {
    rate: usize,
    at_once: Option<u32>,
    call_takes: Duration,
    last_second: VecDeque<Instant>,
    open: u32,
    calls: Vec<Call>,
    refused: u64,
    over_at_once: u64,
    pause: Option<oneshot::Sender<Instant>>,
}

impl Api {
    pub async fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let api = Self { address: listener.local_addr()?, state: Arc::default() };
        let serving = api.clone();
        tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(caller));
            }
        });
        Ok(api)
    }

    async fn serve(self, mut caller: TcpStream) -> Result<()> {
        caller.set_nodelay(true)?;
        let process = caller.read_u32().await?;
        loop {
            let waited = Duration::from_nanos(caller.read_u64().await?);
            let takes = self.begin(process, waited);
            if !takes.is_zero() {
                sleep(takes).await;
            }
            self.state().open -= 1;
            let pause = self.state().pause.take().map(|asker| asker.send(Instant::now()));
            caller.write_u8(pause.is_some().into()).await?;
        }
    }

    /// Returns how long the call takes.
    fn begin(&self, process: u32, waited: Duration) -> Duration {
        let (state, at) = (&mut *self.state(), Instant::now());
        while state.last_second.front().is_some_and(|&first| at - first >= Duration::from_secs(1)) {
            state.last_second.pop_front();
        }
        match state.last_second.len() < state.rate {
            true => state.last_second.push_back(at),
            false => state.refused += 1,
        }
        state.open += 1;
        state.over_at_once += u64::from(state.at_once.is_some_and(|most| state.open > most));
        state.calls.push(Call { at, process, waited });
        state.call_takes
    }

    pub fn enforce(&self, rate: u32, at_once: Option<u32>, call_takes: Duration) {
        let state = &mut *self.state();
        (state.rate, state.at_once, state.call_takes) = (rate as usize, at_once, call_takes);
    }

    /// Answers the next call as with a 429, and returns when.
    pub async fn ask_for_pause(&self) -> Result<Instant> {
        let (asker, answered) = oneshot::channel();
        self.state().pause = Some(asker);
        Ok(answered.await?)
    }

    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.state().calls)
    }

    pub fn has_calls(&self) -> bool {
        !self.state().calls.is_empty()
    }

    /// How many calls were over the rate.
    pub fn refused(&self) -> u64 {
        self.state().refused
    }

    pub fn over_at_once(&self) -> u64 {
        self.state().over_at_once
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
