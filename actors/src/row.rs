//! A row as the actors see it, and the limits on its values.
//!
//! The table's constraints are the authority on limits. Checking here too names the row, and does
//! not abort the caller's transaction.

use std::sync::Arc;
use std::time::Duration;

/// The kind of the row that a scope's managers run under. Its key is the scope.
pub const MANAGER_KIND: &str = "pgfleet.manager";

/// The longest `poll_rate`, and the longest wait anywhere in the library.
pub(crate) const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// One life of a row: removing it and declaring it again gives a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId(pub i64);

/// Names a claim. Unique in the schema, and higher than any before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub i64);

/// How many replicas run a row at once. A number converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// This many, from 0 to 10,000.
    Replicas(u32),
    /// One instance on every replica that runs the kind.
    NoLimit,
}

impl From<u32> for Target {
    fn from(replicas: u32) -> Self {
        Self::Replicas(replicas)
    }
}

/// One worker to keep running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Which life of the row this is.
    pub id: RowId,
    /// Which code runs it.
    pub kind: Arc<str>,
    /// Its name within the kind.
    pub key: Arc<str>,
    /// The time between two ticks.
    pub poll_rate: Duration,
    /// How many replicas run it; `None` is no limit.
    pub target: Option<u32>,
    /// Whether it is switched off.
    pub suspended: bool,
    /// JSON text, for the worker to read. If the store cannot read the row, `!` and the reason.
    pub config: Arc<str>,
}

impl Row {
    /// Whether any replica should run this row.
    pub(crate) fn is_wanted(&self) -> bool {
        !self.suspended && self.target != Some(0)
    }

    /// Whether a claim on `slot` is within the target. Only rows with no limit have no slots.
    pub(crate) fn allows(&self, slot: Option<u32>) -> bool {
        match (self.target, slot) {
            (Some(target), Some(slot)) => slot < target,
            (None, None) => true,
            _ => false,
        }
    }
}

pub(crate) fn check_text(name: &str, text: &str, most: usize) -> Result<(), String> {
    if text.len() > most {
        return Err(format!("{name} is {} bytes long; the limit is {most}", text.len()));
    }
    if text.contains('\0') {
        return Err(format!("{name} holds a NUL character, which Postgres cannot store"));
    }
    Ok(())
}

pub(crate) fn check_kind(kind: &str) -> Result<(), String> {
    if kind.is_empty() {
        return Err("kind is empty".into());
    }
    if kind.starts_with("pgfleet.") && kind != MANAGER_KIND {
        return Err("kinds that begin with \"pgfleet.\" are reserved".into());
    }
    check_text("kind", kind, 128)
}

pub(crate) fn check_key(key: &str) -> Result<(), String> {
    check_text("key", key, 512)
}

pub(crate) fn check_scope(scope: &str) -> Result<(), String> {
    check_text("scope", scope, 512)?;
    if !scope.is_empty() && scope.split('/').any(str::is_empty) {
        return Err(format!("scope {scope:?} has an empty part; write it as in \"eu/orders\""));
    }
    Ok(())
}

pub(crate) fn check_target(target: Target) -> Result<(), String> {
    match target {
        Target::Replicas(n) if n > 10_000 => Err(format!("target is {n}; the limit is 10000")),
        _ => Ok(()),
    }
}

/// Checks that a duration is from `least` to 366 days, which keeps all deadlines from overflowing.
pub(crate) fn check_duration(name: &str, value: Duration, least: Duration) -> Result<(), String> {
    if (least..=LONGEST).contains(&value) {
        return Ok(());
    }
    Err(format!("{name} is {value:?}; it must be from {least:?} to 366 days"))
}

pub(crate) fn check_period(name: &str, value: Duration) -> Result<(), String> {
    check_duration(name, value, Duration::from_millis(1))
}
