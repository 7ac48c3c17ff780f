//! CPU time and memory, as Linux accounts them.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// The unit of the times in `/proc/PID/stat`.
const CLOCK_TICK: Duration = Duration::from_millis(10);

fn read(pid: u32, file: &str) -> Result<String> {
    let path = format!("/proc/{pid}/{file}");
    fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
}

/// The time that a process's living threads have run, to the nanosecond.
pub fn cpu(pid: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let Ok(stat) = fs::read_to_string(thread?.path().join("schedstat")) else { continue };
        total += Duration::from_nanos(stat.split(' ').next().unwrap_or_default().parse()?);
    }
    Ok(total)
}

/// The time of the children that have exited, which is only kept in clock ticks.
fn exited_cpu(pid: u32) -> Result<Duration> {
    let stat = read(pid, "stat")?;
    let (_, fields) = stat.rsplit_once(") ").context("no command name in stat")?;
    let ticks = fields.split(' ').skip(13).take(2).map(str::parse::<u32>);
    Ok(CLOCK_TICK * ticks.sum::<Result<u32, _>>()?)
}

/// The time of a process and of all the children that it ever had, apart from `except`.
pub fn family_cpu(pid: u32, except: u32) -> Result<Duration> {
    let children = || read(pid, &format!("task/{pid}/children"));
    loop {
        let before = children()?;
        let mut total = cpu(pid)? + exited_cpu(pid)?;
        for child in before.split_whitespace().map(str::parse) {
            let child = child?;
            if child != except {
                total += cpu(child).unwrap_or_default();
            }
        }
        // A child that exited meanwhile may have been counted twice, or not at all.
        if children()? == before {
            return Ok(total);
        }
    }
}

fn megabytes(pid: u32, field: &str) -> Result<f64> {
    let status = read(pid, "status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = line.with_context(|| format!("no {field} in status"))?.trim_end_matches("kB");
    Ok(kib.trim().parse::<f64>()? * 1024.0 / 1e6)
}

pub fn resident_mb(pid: u32) -> Result<f64> {
    megabytes(pid, "VmRSS:")
}

pub fn peak_mb(pid: u32) -> Result<f64> {
    megabytes(pid, "VmHWM:")
}

pub fn hardware() -> Result<String> {
    let info = fs::read_to_string("/proc/cpuinfo")?;
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    Ok(format!("{} cores of {model}", std::thread::available_parallelism()?))
}
