//! A mock device on loopback. Like many real ones, it serves one connection at a time.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pgfleet::BoxError;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

#[derive(Clone)]
pub struct MockDevice {
    pub address: SocketAddr,
    record: Arc<Mutex<Record>>,
}

#[derive(Default)]
pub struct Record {
    /// Each level that it was set to, in order.
    pub levels: Vec<u32>,
    pub connections: u32,
    last_command: String,
}

impl MockDevice {
    pub async fn start() -> Result<Self, BoxError> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let device = Self { address: listener.local_addr()?, record: Arc::default() };
        let own = device.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                own.record().connections += 1;
                let _ = own.serve(socket).await;
            }
        });
        Ok(device)
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Answers `set ID LEVEL` and `read` with its level. It ignores a command that it has just had.
    async fn serve(&self, socket: TcpStream) -> Result<(), BoxError> {
        let (reader, mut writer) = socket.into_split();
        let mut lines = BufReader::new(reader).lines();
        while let Some(line) = lines.next_line().await? {
            let level = {
                let mut record = self.record();
                if let ["set", id, level] = line.split(' ').collect::<Vec<_>>()[..]
                    && std::mem::replace(&mut record.last_command, id.into()) != id
                {
                    record.levels.push(level.parse()?);
                }
                record.levels.last().copied().unwrap_or(0)
            };
            writer.write_all(format!("{level}\n").as_bytes()).await?;
        }
        Ok(())
    }
}
