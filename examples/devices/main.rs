//! Three replica processes hold sockets to six devices. Commands go to any replica over HTTP, and
//! reach the right device while every replica is replaced.
//!
//! `replica.rs` is the code that an app would write. This file runs the show and checks it.

#[allow(dead_code)]
#[path = "../support/client.rs"]
mod client;
mod device;
#[path = "../support/process.rs"]
mod process;
mod replica;
#[path = "../support/mod.rs"]
mod support;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::try_join_all;
use pgfleet::{BoxError, Declare, Fleet};
use tokio::sync::{RwLock, watch};
use tokio::time::sleep;

use self::client::request;
use self::device::MockDevice;
use self::process::{Process, Signal};
use self::replica::{Device, KIND, Replica};
use self::support::Database;

const DEVICES: usize = 6;
const REPLICAS: usize = 3;

/// The replicas that take requests, as a load balancer knows them. A request holds the lock.
type Balancer = RwLock<VecDeque<SocketAddr>>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if let Some(replica) = process::role::<Replica>()? {
        return replica.run().await;
    }
    let db = Database::open("devices")?;
    let control = Fleet::builder(&db.url).schema(&db.schema).start().await?;
    let (balancer, mut replicas) = (Balancer::default(), VecDeque::new());
    for number in 0..REPLICAS {
        replicas.push_back(start(&db, &format!("old-{number}"), &balancer).await?);
    }
    let devices = try_join_all((0..DEVICES).map(|_| MockDevice::start())).await?;
    let rows = devices.iter().enumerate().map(|(id, device)| {
        Declare::new(KIND, id.to_string()).config(Device { address: device.address })
    });
    control.send(Declare::many(rows)).await?;

    let (finish, is_finished) = watch::channel(false);
    let restart = async {
        for number in 0..REPLICAS {
            sleep(Duration::from_secs(2)).await;
            replicas.push_back(start(&db, &format!("new-{number}"), &balancer).await?);
            balancer.write().await.pop_front();
            stop(replicas.pop_front().ok_or("no replica is left")?).await?;
            println!("old-{number} has stopped, and new-{number} has taken its place");
        }
        sleep(Duration::from_secs(2)).await;
        Ok::<_, BoxError>(finish.send(true)?)
    };
    let traffic = try_join_all((0..DEVICES).map(|id| command(id, &balancer, &is_finished)));
    let ((), sent) = tokio::try_join!(restart, traffic)?;

    for (id, (device, sent)) in devices.iter().zip(sent).enumerate() {
        let record = device.record();
        let (got, connections) = (record.levels.len(), record.connections);
        println!("device {id} got {got} of {sent} commands, over {connections} connections");
        if !record.levels.iter().copied().eq(1..=sent) || connections < 2 {
            return Err(format!("device {id} did not move, or got {:?}", record.levels).into());
        }
    }
    println!("Every command arrived, once and in order.");
    try_join_all(replicas.into_iter().map(stop)).await?;
    Ok(control.shutdown().await?)
}

async fn start(
    db: &Database,
    name: &str,
    balancer: &Balancer,
) -> Result<Process<SocketAddr>, BoxError> {
    let role = Replica { url: db.url.clone(), schema: db.schema.clone(), name: name.into() };
    let mut replica = Process::spawn(process::again(&role)?)?;
    let address = replica.hear().await.ok_or("a replica did not start")?;
    balancer.write().await.push_back(address);
    Ok(replica)
}

async fn stop(mut replica: Process<SocketAddr>) -> Result<(), BoxError> {
    replica.signal(Signal::TERM)?;
    if replica.exit().await?.success() {
        Ok(())
    } else {
        Err("a replica did not stop cleanly".into())
    }
}

/// Sets one device to ever higher levels, each time through another replica, and now and then reads
/// the level back. Returns how many levels it set.
async fn command(
    id: usize,
    balancer: &Balancer,
    is_finished: &watch::Receiver<bool>,
) -> Result<u32, BoxError> {
    let expect = async |line: String, expected: &str| {
        let replicas = balancer.read().await;
        let answer = request(replicas[rand::random_range(0..replicas.len())], &line).await?;
        if answer == expected {
            Ok(())
        } else {
            Err(BoxError::from(format!("{line} answered {answer:?}")))
        }
    };
    let mut level = 0;
    while !*is_finished.borrow() {
        for _ in 0..3 {
            level += 1;
            expect(format!("POST /devices/{id}/level/{level}"), "accepted").await?;
            sleep(Duration::from_millis(20)).await;
        }
        // The ask comes after the commands before it, whichever replicas took them.
        expect(format!("GET /devices/{id}/level"), &level.to_string()).await?;
    }
    Ok(level)
}
