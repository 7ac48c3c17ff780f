//! The faults, and the replicas that suffer them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use super::replica::{Replica, Told};
use super::{REPLICAS, TTL};
use crate::processes::{Process, Role, Signal, command};
use crate::support::db::TestDb;
use crate::support::proxy::{Loss, Proxy};
use crate::support::wait::within;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Sigkill,
    Sigterm,
    Sigstop,
    /// Open connections are closed.
    Cut,
    /// So are new ones, for a while.
    Refuse,
    /// Open connections swallow all bytes, while new ones work.
    SilenceOpen,
    /// New ones do too.
    Silence,
    /// All bytes arrive, but late.
    Stall,
    /// So do those of the fenced transactions, while the lease is renewed.
    LateCommits,
    /// The next fenced commit takes effect, and its answer is lost.
    LostCommit,
    ServerCrash,
}

/// Those that can leave a stale commit on its way count twice.
const REPLICA_FAULTS: [Fault; 12] = {
    use Fault::*;
    [
        Sigkill,
        Sigterm,
        Sigstop,
        Sigstop,
        Cut,
        Refuse,
        SilenceOpen,
        Silence,
        Stall,
        Stall,
        LateCommits,
        LostCommit,
    ]
};

/// The count of faults so far, and the signal to stop.
#[derive(Default)]
pub struct Storm {
    counts: RefCell<BTreeMap<Fault, usize>>,
    over: Cell<bool>,
}

impl Storm {
    pub fn total(&self) -> usize {
        self.counts.borrow().values().sum()
    }

    fn count(&self, fault: Fault) {
        *self.counts.borrow_mut().entry(fault).or_default() += 1;
    }

    /// Crashes the server now and then, and ends the storm when `over` says so.
    pub async fn crash_until(
        &self,
        mut db: TestDb,
        mut rng: SmallRng,
        over: impl AsyncFn(&TestDb) -> bool,
    ) -> TestDb {
        // The first comes early enough for the shortest run.
        let mut calm_seconds = rng.random_range(5..10);
        while !over(&db).await {
            sleep(Duration::from_secs(1)).await;
            calm_seconds -= 1;
            if calm_seconds == 0 {
                self.count(Fault::ServerCrash);
                let down = TTL.mul_f64(rng.random_range(0.0..1.2));
                let crash = move || {
                    db.server_mut().crash().unwrap();
                    std::thread::sleep(down);
                    db.server_mut().restart().unwrap();
                    db
                };
                db = tokio::task::spawn_blocking(crash).await.unwrap();
                calm_seconds = rng.random_range(5..25);
            }
        }
        self.over.set(true);
        db
    }
}

impl fmt::Display for Storm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.counts.borrow())
    }
}

/// One replica's name, with the process that has it now and its proxy.
pub struct Victim {
    name: String,
    /// The server's own URL and port.
    server: (String, u16),
    crash_grace: Option<Duration>,
    process: Process<Told>,
    proxy: Proxy,
    told: Vec<Told>,
}

impl Victim {
    pub async fn start(db: &TestDb, number: usize, role: &str) -> Self {
        let (name, server) =
            (format!("replica-{number}"), (db.url_as(role, db.password()), db.port()));
        // Half of the replicas have one, and both roles are among them.
        let crash_grace = (number < REPLICAS / 2).then_some(TTL / 8);
        let (process, proxy) = launch(&name, &server, crash_grace);
        let mut victim = Self { name, server, crash_grace, process, proxy, told: Vec::new() };
        victim.ready().await;
        victim
    }

    /// Suffers one fault after another until the storm is over, and ends up healthy.
    pub async fn suffer(&mut self, storm: &Storm, mut rng: SmallRng) {
        loop {
            sleep(TTL.mul_f64(rng.random_range(0.1..1.3))).await;
            if storm.over.get() {
                return;
            }
            let fault = *REPLICA_FAULTS.choose(&mut rng).unwrap();
            storm.count(fault);
            self.inject(fault, TTL.mul_f64(rng.random_range(0.1..2.0))).await;
        }
    }

    async fn inject(&mut self, fault: Fault, length: Duration) {
        match fault {
            Fault::Sigkill => return self.restart(Signal::KILL, length / 4).await,
            Fault::Sigterm => return self.restart(Signal::TERM, length / 4).await,
            Fault::Sigstop => {
                self.process.signal(Signal::STOP).unwrap();
                sleep(length).await;
                return self.process.signal(Signal::CONT).unwrap();
            }
            Fault::Cut => return self.proxy.all().cut_open(),
            Fault::Refuse => self.proxy.all().refuse(),
            Fault::SilenceOpen => self.proxy.all().silence_open(),
            Fault::Silence => self.proxy.all().silence(),
            Fault::Stall => self.proxy.all().stall(),
            Fault::LateCommits => self.proxy.matching("_commit(").stall(),
            Fault::LostCommit => drop(self.proxy.lose_reply("_commit(", Loss::Cut)),
            Fault::ServerCrash => unreachable!("not a replica's fault"),
        }
        sleep(length).await;
        self.proxy.heal();
    }

    async fn restart(&mut self, signal: Signal, after: Duration) {
        self.end(signal).await;
        sleep(after).await;
        (self.process, self.proxy) = launch(&self.name, &self.server, self.crash_grace);
        self.ready().await;
    }

    async fn ready(&mut self) {
        loop {
            match within("a replica to start", self.process.hear()).await {
                Some(Told::Ready) => return,
                Some(told) => self.told.push(told),
                None => panic!("{} ended at its start", self.name),
            }
        }
    }

    /// Fails if the process ended in any other way, as when its fleet died of an earlier fault.
    async fn end(&mut self, signal: Signal) {
        self.process.signal(signal).unwrap();
        let exit = within("a replica to end", self.process.exit()).await.unwrap();
        let killed = exit.signal() == Some(Signal::KILL.as_raw());
        let as_told = if signal == Signal::KILL { killed } else { exit.success() };
        assert!(as_told, "after {signal:?}, {} ended with {exit}", self.name);
        while let Some(told) = self.process.hear().await {
            self.told.push(told);
        }
    }

    /// Shuts the replica down, and returns all that its processes told.
    pub async fn finish(mut self) -> Vec<Told> {
        self.end(Signal::TERM).await;
        self.told
    }
}

/// A proxy remembers all that it carried, so each process gets a new one.
fn launch(
    name: &str,
    (url, port): &(String, u16),
    crash_grace: Option<Duration>,
) -> (Process<Told>, Proxy) {
    let proxy = Proxy::start(*port);
    let url = url.replace(&format!(":{port}/"), &format!(":{}/", proxy.port()));
    let role = Role::Chaos(Replica { name: name.to_owned(), url, crash_grace });
    (Process::spawn(command(&role)).unwrap(), proxy)
}
