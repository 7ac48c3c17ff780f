//! A loopback TCP proxy that injects faults between clients and a Postgres.
//!
//! It runs on a thread of its own, and a fault is in force by the time its method returns. It keeps
//! everything that clients send, to match patterns against, so it suits neither TLS nor bulk loads.
//! The benchmark includes this file by path: it must not use the other support modules.

use std::future::pending;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

/// Postgres's ReadyForQuery message, less its last byte. It ends every reply.
const READY: &[u8] = b"Z\0\0\0\x05";

/// The proxy. Dropping it closes its port and every connection.
pub struct Proxy {
    port: u16,
    state: Shared,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Proxy {
    /// Starts a proxy in front of this port of 127.0.0.1.
    pub fn start(upstream: u16) -> Self {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Shared::default();
        let accepting = accept(listener, upstream, state.clone());
        let (stop, stopped) = oneshot::channel();
        let run = move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_all().build().unwrap();
            runtime.spawn(accepting);
            let _ = runtime.block_on(stopped);
        };
        let thread = thread::Builder::new().name("fault-proxy".into()).spawn(run);
        let running = Some((stop, thread.unwrap()));
        Self { port, state, running }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Selects every connection.
    pub fn all(&self) -> Selection<'_> {
        self.matching("")
    }

    /// Selects the connections whose client has sent these bytes, such as `LISTEN` or an
    /// `application_name`. A lasting fault catches the request that contains them too.
    pub fn matching(&self, pattern: impl AsRef<[u8]>) -> Selection<'_> {
        Selection { state: &self.state, pattern: pattern.as_ref().to_vec() }
    }

    /// Once: forwards the next request that contains the pattern, lets the server finish it, and
    /// loses the reply. A prepared statement's text travels only in the request that prepares it, so
    /// to lose its execution, match a parameter.
    pub fn lose_reply(&self, pattern: impl AsRef<[u8]>, loss: Loss) -> Trap {
        let trap = Trap { loss, sprung: Arc::default() };
        self.state.lock().traps.push((pattern.as_ref().to_vec(), trap.clone()));
        trap
    }

    /// How many times clients have sent the pattern, whether or not it got through.
    pub fn requests(&self, pattern: impl AsRef<[u8]>) -> usize {
        let state = self.state.lock();
        state.links.iter().map(|link| count(&link.sent, pattern.as_ref())).sum()
    }

    /// How many times clients have waited for the server. It needs
    /// [`delay_replies`](Selection::delay_replies): all that is sent within one delay counts once.
    pub fn round_trips(&self) -> usize {
        self.state.lock().round_trips
    }

    /// Lifts every fault. Stalled and delayed bytes are delivered. Silenced connections are cut,
    /// since their streams have holes.
    pub fn heal(&self) {
        let mut state = self.state.lock();
        state.lasting.clear();
        state.traps.clear();
        for link in &state.links {
            link.condition.send_modify(|condition| {
                condition.delay = Duration::ZERO;
                condition.flow = match condition.flow {
                    Flow::Open | Flow::Stalled => Flow::Open,
                    Flow::Silent | Flow::Cut => Flow::Cut,
                };
            });
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Some of a proxy's connections.
pub struct Selection<'a> {
    state: &'a Shared,
    pattern: Vec<u8>,
}

impl Selection<'_> {
    /// Closes those that are open. New ones work.
    pub fn cut_open(&self) {
        self.inject(Fault::Flow(Flow::Cut), false);
    }

    /// Swallows all bytes on those that are open, and hides each end's close from the other. New
    /// ones work.
    pub fn silence_open(&self) {
        self.inject(Fault::Flow(Flow::Silent), false);
    }

    /// Closes open and new ones, until healed.
    pub fn refuse(&self) {
        self.inject(Fault::Flow(Flow::Cut), true);
    }

    /// Silences open and new ones, until healed.
    pub fn silence(&self) {
        self.inject(Fault::Flow(Flow::Silent), true);
    }

    /// Holds back all bytes on open and new ones until healed, so that a request arrives late.
    pub fn stall(&self) {
        self.inject(Fault::Flow(Flow::Stalled), true);
    }

    /// Delays every reply on open and new ones, until healed.
    pub fn delay_replies(&self, delay: Duration) {
        self.inject(Fault::Delay(delay), true);
    }

    /// How many of them the client still has open.
    pub fn open(&self) -> usize {
        let state = self.state.lock();
        let open = state.links.iter().filter(|link| link.client_open);
        open.filter(|link| contains(&link.sent, &self.pattern)).count()
    }

    fn inject(&self, fault: Fault, lasting: bool) {
        let mut state = self.state.lock();
        for link in &state.links {
            if contains(&link.sent, &self.pattern) {
                link.suffer(fault);
            }
        }
        if lasting {
            state.lasting.push((self.pattern.clone(), fault));
        }
    }
}

/// What becomes of a connection whose reply is lost.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Cut,
    Silence,
}

/// A reply that is to be lost.
#[derive(Clone)]
pub struct Trap {
    loss: Loss,
    sprung: Arc<AtomicBool>,
}

impl Trap {
    /// Whether the server has answered and the answer was lost.
    pub fn sprung(&self) -> bool {
        self.sprung.load(Ordering::SeqCst)
    }
}

/// Ordered by severity: only healing moves a connection back.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Flow {
    #[default]
    Open,
    Stalled,
    Silent,
    Cut,
}

#[derive(Clone, Copy)]
enum Fault {
    Flow(Flow),
    Delay(Duration),
}

#[derive(Clone, Copy, Default)]
struct Condition {
    flow: Flow,
    delay: Duration,
}

/// One connection, kept after it closes for the counts.
#[derive(Default)]
struct Link {
    condition: watch::Sender<Condition>,
    client_open: bool,
    sent: Vec<u8>,
    round_trip_began: Option<Instant>,
    /// The trap that this connection walked into, and as much of the reply as has been lost.
    trapped: Option<(Trap, Vec<u8>)>,
}

impl Link {
    fn suffer(&self, fault: Fault) {
        self.condition.send_modify(|condition| match fault {
            Fault::Flow(flow) => condition.flow = condition.flow.max(flow),
            Fault::Delay(delay) => condition.delay = delay,
        });
    }
}

#[derive(Default)]
struct State {
    links: Vec<Link>,
    lasting: Vec<(Vec<u8>, Fault)>,
    traps: Vec<(Vec<u8>, Trap)>,
    round_trips: usize,
}

impl State {
    fn admit(&mut self) -> (usize, watch::Receiver<Condition>) {
        let id = self.links.len();
        self.links.push(Link { client_open: true, ..Link::default() });
        self.on_request(id, b"");
        (id, self.links[id].condition.subscribe())
    }

    fn on_request(&mut self, id: usize, bytes: &[u8]) {
        let link = &mut self.links[id];
        let delay = link.condition.borrow().delay;
        if !bytes.is_empty() && link.round_trip_began.is_none_or(|began| began.elapsed() >= delay) {
            link.round_trip_began = Some(Instant::now());
            self.round_trips += 1;
        }
        let before = link.sent.len();
        link.sent.extend(bytes);
        // A pattern may straddle two reads.
        let arrived = |pattern: &[u8]| {
            let from = before.saturating_sub(pattern.len().saturating_sub(1));
            contains(&link.sent[from..], pattern)
        };
        for (_, fault) in self.lasting.iter().filter(|(pattern, _)| arrived(pattern)) {
            link.suffer(*fault);
        }
        if link.trapped.is_none()
            && link.condition.borrow().flow < Flow::Silent
            && let Some(index) = self.traps.iter().position(|(pattern, _)| arrived(pattern))
        {
            link.trapped = Some((self.traps.remove(index).1, Vec::new()));
        }
    }

    /// Returns whether the bytes go on to the client.
    fn on_reply(&mut self, id: usize, bytes: &[u8]) -> bool {
        let link = &mut self.links[id];
        let Some((trap, lost)) = &mut link.trapped else {
            return true;
        };
        lost.extend(bytes);
        if contains(lost, READY) {
            trap.sprung.store(true, Ordering::SeqCst);
            let flow = match trap.loss {
                Loss::Cut => Flow::Cut,
                Loss::Silence => Flow::Silent,
            };
            link.suffer(Fault::Flow(flow));
        }
        false
    }
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

async fn accept(listener: std::net::TcpListener, upstream: u16, state: Shared) {
    let listener = TcpListener::from_std(listener).unwrap();
    loop {
        if let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client, upstream, state.clone()));
        }
    }
}

async fn serve(mut client: TcpStream, upstream: u16, state: Shared) {
    let (id, condition) = state.lock().admit();
    let on_request = |bytes: &[u8]| {
        let mut state = state.lock();
        state.links[id].client_open = !bytes.is_empty();
        state.on_request(id, bytes);
        true
    };
    let on_reply = |bytes: &[u8]| state.lock().on_reply(id, bytes);

    let relay = async {
        if condition.borrow().flow == Flow::Silent {
            // The server never hears of a connection that is silent from the start.
            return read(client.split().0, on_request, mpsc::channel(1).0).await;
        }
        let Ok(mut server) = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await else {
            return;
        };
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let (requests, queued_requests) = mpsc::channel(64);
        let (replies, queued_replies) = mpsc::channel(64);
        let feeding = async {
            tokio::join!(
                read(from_client, on_request, requests),
                write(to_server, queued_requests, condition.clone(), false),
                read(from_server, on_reply, replies),
            );
            pending::<()>().await;
        };
        tokio::select! {
            () = feeding => {}
            () = write(to_client, queued_replies, condition.clone(), true) => {}
        }
    };
    let mut watched = condition.clone();
    tokio::select! {
        biased;
        _ = watched.wait_for(|condition| condition.flow == Flow::Cut) => {}
        () = relay => {}
    }
    state.lock().links[id].client_open = false;
}

/// Bytes and when they were read. No bytes means the end of the stream.
type Chunk = (Instant, Vec<u8>);

async fn read(mut from: ReadHalf<'_>, passes: impl Fn(&[u8]) -> bool, queue: mpsc::Sender<Chunk>) {
    let mut buffer = vec![0; 16 * 1024];
    loop {
        let length = from.read(&mut buffer).await.unwrap_or(0);
        let bytes = &buffer[..length];
        if passes(bytes) || bytes.is_empty() {
            let _ = queue.send((Instant::now(), bytes.to_vec())).await;
        }
        if bytes.is_empty() {
            return;
        }
    }
}

/// Returns when it has passed on the end of the stream, which a silent connection never does.
async fn write(
    mut to: WriteHalf<'_>,
    mut queue: mpsc::Receiver<Chunk>,
    mut condition: watch::Receiver<Condition>,
    delayed: bool,
) {
    'chunks: while let Some((read_at, bytes)) = queue.recv().await {
        loop {
            let Condition { flow, delay } = *condition.borrow_and_update();
            let due = read_at + if delayed { delay } else { Duration::ZERO };
            match flow {
                Flow::Silent | Flow::Cut => continue 'chunks,
                Flow::Open if due <= Instant::now() => break,
                Flow::Open | Flow::Stalled => tokio::select! {
                    () = sleep_until(due), if flow == Flow::Open => {}
                    _ = condition.changed() => {}
                },
            }
        }
        if bytes.is_empty() || to.write_all(&bytes).await.is_err() {
            let _ = to.shutdown().await;
            return;
        }
    }
    pending().await
}

fn contains(bytes: &[u8], pattern: &[u8]) -> bool {
    pattern.is_empty() || bytes.windows(pattern.len()).any(|window| window == pattern)
}

fn count(bytes: &[u8], pattern: &[u8]) -> usize {
    bytes.windows(pattern.len()).filter(|window| *window == pattern).count()
}
