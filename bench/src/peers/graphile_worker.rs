//! Many schedules that are due together, as pgfleet's and as graphile-worker's cron items.
//!
//! graphile-worker 0.18.0 is a job queue with cron. One process has 10,000 cron items that fire on the minute,
//! and three replicas have as many schedules that fire half a minute later. Each side idles during the other's
//! turn. The handlers run the same prepared `INSERT`, and the delay is measured as in the case `schedules`. The
//! first minute is not counted. The peer's `INSERT` commits apart from its job, so it happens at least once, and
//! pgfleet's exactly once.
//!
//! The settings are those of its own performance page: 24 concurrent jobs, 25 connections, a local queue of 500,
//! and batched completion with no delay. Other sizes were no faster, because most of its time goes to the one
//! statement that adds the jobs. Its sessions have `plan_cache_mode = force_generic_plan`, which shortens that
//! statement by about a third.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::cases::schedules::{self, last_delay, next_multiple};
use crate::report::{Figure, Report, SECONDS, TIMES, count, ratios};
use crate::server::Server;
use crate::size::Size;

const MINUTE: Duration = Duration::from_secs(60);

pub async fn run(size: &Size, folder: Option<&Path>, report: &mut Report) -> Result<()> {
    let (schedules, server) = (size.schedules(), Server::start(size).await?);
    // The peer's cron has no seconds, so it fires on the minute, and pgfleet half a minute later.
    let _replicas = schedules::start(size, &server, "30 * * * * *").await?;
    let _peer = super::node(folder, "graphile-worker.mjs", &[schedules], &server).await?;

    let (mut theirs, mut ours, mut due) = (Vec::new(), Vec::new(), next_multiple(MINUTE)?);
    // The first round warms both sides up, and is not counted.
    for _ in 0..=size.repetitions {
        theirs.push(last_delay(size, &server, due).await?);
        ours.push(last_delay(size, &server, due + MINUTE / 2).await?);
        due += MINUTE;
    }
    let (theirs, ours) = (&theirs[1..], &ours[1..]);
    for (what, delays) in [("cron items of graphile-worker", theirs), ("schedules", ours)] {
        let name = format!("The last one's delay, of {} {what} due together", count(schedules));
        report.add(Figure::new(name, SECONDS, delays))?;
    }
    let lead =
        Figure::new("The same, times sooner than graphile-worker", TIMES, ratios(theirs, ours));
    report.add(lead.at_least(2.0))
}
