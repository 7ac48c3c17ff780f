//! The replicas' side: passes that call the mock API as often as they may.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use pgfleet::{BoxError, Builder, Kind, ManagerConfig, Tick};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::replica::KIND;

pub const LIMIT: &str = "api";
pub const PAUSE: Duration = Duration::from_millis(500);

/// The baseline: each call reserves the next free moment in one row, and sleeps until then.
pub const HOT_ROW: &str =
    "CREATE TABLE public.hot_row AS SELECT now() AS free_at, 1::float8 AS rate";
const RESERVE: &str = "UPDATE public.hot_row SET free_at = greatest(free_at, clock_timestamp()) + make_interval(secs => 1.05 / rate)
                       RETURNING date_part('epoch', free_at - clock_timestamp()) - 1.05 / rate";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Settings {
    pub api: SocketAddr,
    pub on_hot_row: bool,
}

impl Settings {
    /// The grace lets a killed replica's permits come back soon.
    pub fn register(self, builder: Builder) -> Builder {
        let config = ManagerConfig::default().crash_grace(Duration::from_secs(1));
        builder
            .config(config)
            .worker_fn(Kind::new(KIND).long_running(), move |tick| self.poll(tick))
    }

    async fn poll(self, tick: Tick) -> Result<(), BoxError> {
        let mut api = TcpStream::connect(self.api).await?;
        api.set_nodelay(true)?;
        api.write_u32(std::process::id()).await?;
        while tick.stop_reason().is_none() {
            let began = Instant::now();
            let permit = match self.on_hot_row {
                true => reserve(&tick).await.map(|()| None)?,
                false => Some(tick.acquire(LIMIT).await?),
            };
            api.write_u64(began.elapsed().as_nanos().try_into()?).await?;
            if let (1, Some(permit)) = (api.read_u8().await?, permit) {
                permit.pause(PAUSE).await?;
            }
        }
        Ok(())
    }
}

async fn reserve(tick: &Tick) -> Result<(), BoxError> {
    let connection = tick.connection().await?;
    let wait =
        connection.query_one(&connection.prepare_cached(RESERVE).await?, &[]).await?.try_get(0)?;
    drop(connection);
    if let Ok(wait) = Duration::try_from_secs_f64(wait) {
        sleep(wait).await;
    }
    Ok(())
}
