//! A row as the actors see it, and the limits on its values.
//!
//! The table's constraints are the authority on limits. Checking here too names the row, and does
//! not abort the caller's transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::store::LeaseId;

/// The kind of the row that a scope's managers run under. Its key is the scope.
pub const MANAGER_KIND: &str = "pgfleet.manager";

/// The longest `poll_rate`, and the longest wait anywhere in the library.
pub(crate) const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// One life of a row: removing it and declaring it again gives a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId(pub i64);

/// Changes whenever a row does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowVersion(pub u32);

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

/// Names with their values: those that a replica has, or those that a row requires.
pub type Labels = BTreeMap<String, String>;

/// One worker to keep running, as a listing gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Which life of the row this is.
    pub id: RowId,
    /// Its version when it was listed.
    pub version: RowVersion,
    /// Which code runs it.
    pub kind: Arc<str>,
    /// Its name within the kind.
    pub key: Arc<str>,
    /// The replicas in this scope's chain may run it.
    pub scope: Arc<str>,
    /// The labels that its holder must have.
    pub requires: Labels,
    /// Its cost against other rows of its kind.
    pub weight: u32,
    /// How many replicas run it; `None` is no limit.
    pub target: Option<u32>,
    /// Whether it is switched off.
    pub suspended: bool,
    /// Present only if the lease that asked holds the row.
    pub details: Option<Details>,
}

/// What only a row's holder needs to know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Details {
    /// The time between two ticks.
    pub poll_rate: Duration,
    /// JSON text, for the worker to read. If the store cannot read the row, `!` and the reason.
    pub config: Arc<str>,
    /// The replica that a `Move` has asked this holder to give the row to.
    pub move_to: Option<LeaseId>,
}

/// Whether two scopes are the same, or one lies above the other.
pub fn in_chain(one: &str, other: &str) -> bool {
    let is_at_or_above = |upper: &str, lower: &str| {
        let below = |rest: &str| rest.is_empty() || rest.starts_with('/');
        upper.is_empty() || lower.strip_prefix(upper).is_some_and(below)
    };
    is_at_or_above(one, other) || is_at_or_above(other, one)
}

/// Whether `labels` has each of `required`, with the same value.
pub(crate) fn has_labels(labels: &Labels, required: &Labels) -> bool {
    required.iter().all(|(name, value)| labels.get(name) == Some(value))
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

pub(crate) fn check_weight(weight: u32) -> Result<(), String> {
    match weight {
        1..=1_000_000 => Ok(()),
        _ => Err(format!("weight is {weight}; it must be from 1 to 1000000")),
    }
}

pub(crate) fn check_size(size: u32) -> Result<(), String> {
    match size {
        1..=1_000_000 => Ok(()),
        _ => Err(format!("relative_size is {size}; it must be from 1 to 1000000")),
    }
}

/// `what` names the set in an error.
pub(crate) fn check_labels(what: &str, labels: &Labels) -> Result<(), String> {
    if labels.len() > 32 {
        return Err(format!("there are {} labels in {what}; the limit is 32", labels.len()));
    }
    labels.iter().try_for_each(|(name, value)| {
        if name.is_empty() {
            return Err(format!("a label's name in {what} is empty"));
        }
        check_text(&format!("a label's name in {what}"), name, 128)?;
        check_text(&format!("the value of {name:?} in {what}"), value, 512)
    })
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
