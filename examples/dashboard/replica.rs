//! One replica, whose workers only pretend to work.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use pgfleet::cursor::{self, Batch};
use pgfleet::schedule::{self, Firing};
use pgfleet::{BoxError, Fleet, Kind, ManagerConfig, RetryAfter, Tick};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

pub const SLOW: &str = "mesa";
pub const STUCK: &str = "halo";
pub const FAILING: &str = "dune";
const COSTLY: &str = "acme";

#[derive(Serialize, Deserialize)]
pub struct Charge {
    pub customer: String,
    pub cents: i64,
    pub currency: String,
}

#[derive(Deserialize)]
struct Hook {
    url: String,
}

#[derive(Serialize, Deserialize)]
pub struct Replica {
    pub url: String,
    pub schema: String,
    pub name: String,
    pub region: String,
}

impl Replica {
    pub async fn run(self) -> Result<(), BoxError> {
        let config = ManagerConfig::default()
            .crash_grace(Duration::from_secs(1))
            .rebalance_delay(Duration::from_secs(5));
        let fleet = Fleet::builder(self.url)
            .name(self.name)
            .schema(self.schema)
            .label("region", self.region)
            .config(config)
            .worker_fn(Kind::new("sync").overlong_after(Duration::from_secs(15)), sync)
            .worker("report", schedule::worker(|_: Firing| work(400..1500)))
            .worker(Kind::new("relay").set_aside_after(2), cursor::worker(relay))
            .worker_fn("billing", bill)
            .start()
            .await?;
        Ok(fleet.shutdown_on_signal().await?)
    }
}

async fn work(millis: std::ops::Range<u64>) -> Result<(), BoxError> {
    sleep(Duration::from_millis(rand::random_range(millis))).await;
    Ok(())
}

async fn relay(batch: Batch<Hook>) -> Result<(), BoxError> {
    let is_bad = |hook: &Hook| batch.key() == "webhooks" && !hook.url.contains("://");
    if batch.rows().iter().any(is_bad) {
        return Err("the webhook's URL has no scheme".into());
    }
    work(5..40).await
}

/// It refuses a charge that can never work, which sets that aside. An error has it tried again.
async fn bill(tick: Tick) -> Result<(), BoxError> {
    while let Some(mail) = tick.try_receive::<Charge>().await? {
        let Charge { cents, currency, .. } = mail.body();
        if *cents <= 0 {
            mail.refuse(format!("{cents} cents is not an amount that can be charged")).await?;
        } else if !["EUR", "USD"].contains(&currency.as_str()) {
            mail.refuse(format!("{currency} is not a currency that the payment provider takes"))
                .await?;
        } else {
            cents.checked_mul(119).ok_or("the amount overflows when the tax is added")?;
            work(20..80).await?;
            mail.done().await?;
        }
    }
    Ok(())
}

async fn sync(tick: Tick) -> Result<(), BoxError> {
    let mails = tick.try_receive_many::<IgnoredAny>(100).await?;
    if !mails.is_empty() {
        let tx = tick.transaction().await?;
        for mail in &mails {
            mail.done_in(&tx).await?;
        }
        tx.commit().await?;
    }
    match tick.key() {
        SLOW => work(2000..12_000).await,
        // It waits for an answer that never comes. Moving or suspending the row ends that.
        STUCK => Err(pgfleet::Error::Cancelled(tick.cancelled().await).into()),
        FAILING if tick.checkpoint::<String>().await?.is_none() => {
            let tx = tick.transaction().await?;
            tx.save_checkpoint(&"page-17").await?;
            tx.commit().await?;
            Err("GET /v2/contacts answered 500 Internal Server Error".into())
        }
        FAILING => match SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / 90 % 3 {
            0 => Err("GET /v2/contacts answered 500 Internal Server Error".into()),
            _ => Err("GET /v2/contacts answered 403 Forbidden: the token has expired".into()),
        },
        COSTLY => {
            let began = Instant::now();
            while began.elapsed() < Duration::from_millis(15) {}
            Ok(())
        }
        _ if rand::random_ratio(1, 1500) => {
            Err(RetryAfter::new(Duration::from_secs(20), "429 Too Many Requests").into())
        }
        account => {
            let _own = tick.acquire_for("crm-account", account).await?;
            let _shared = tick.acquire("crm").await?;
            work(10..200).await
        }
    }
}
