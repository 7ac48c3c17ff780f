//! The limits on a row's and a replica's values.
//!
//! The table's constraints are the authority on limits. Checking here too names the row, and does
//! not abort the caller's transaction.

use std::time::Duration;

use super::{Labels, MANAGER_KIND, ROWS_FROM_PREFIX, Target};

/// The longest `poll_rate`, and the longest wait anywhere in the library.
pub(crate) const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// The most mail that may wait for one row. It may have as much delayed mail besides.
pub const MAILBOX_LIMIT: usize = 10_000;

pub(crate) fn check_text(name: &str, text: &str, most: usize) -> Result<(), String> {
    if text.len() > most {
        return Err(format!("{name} is {} bytes long; the limit is {most}", text.len()));
    }
    if text.contains('\0') {
        return Err(format!("{name} holds a NUL character, which Postgres cannot store"));
    }
    Ok(())
}

/// Checks a kind that a row may have.
pub fn check_kind(kind: &str) -> Result<(), String> {
    if kind.is_empty() {
        return Err("kind is empty".into());
    }
    if kind.starts_with("pgfleet.") && kind != MANAGER_KIND && !kind.starts_with(ROWS_FROM_PREFIX) {
        return Err("kinds that begin with \"pgfleet.\" are reserved".into());
    }
    check_text("kind", kind, 128)
}

pub(crate) fn check_key(key: &str) -> Result<(), String> {
    check_text("key", key, 512)
}

/// For a timer's name or an idempotency key, if there is one.
pub(crate) fn check_name(what: &str, name: Option<&str>) -> Result<(), String> {
    match name {
        Some("") => Err(format!("{what} is empty")),
        _ => check_text(what, name.unwrap_or_default(), 512),
    }
}

pub(crate) fn check_scope(scope: &str) -> Result<(), String> {
    check_text("scope", scope, 512)?;
    if !scope.is_empty() && scope.split('/').any(str::is_empty) {
        return Err(format!("scope {scope:?} has an empty part; write it as in \"eu/orders\""));
    }
    Ok(())
}

/// The highest target that a row can have.
pub const MAX_TARGET: u32 = 10_000;

/// The highest weight that a row can have.
pub const MAX_WEIGHT: u32 = 1_000_000;

pub(crate) fn check_target(target: Target) -> Result<(), String> {
    match target {
        Target::Replicas(n) if n > MAX_TARGET => {
            Err(format!("target is {n}; the limit is {MAX_TARGET}"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn check_weight(weight: u32) -> Result<(), String> {
    match weight {
        1..=MAX_WEIGHT => Ok(()),
        _ => Err(format!("weight is {weight}; it must be from 1 to {MAX_WEIGHT}")),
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

/// What a shared limit allows each of its budgets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// So many permits in any period of this length.
    pub rate: Option<(u32, Duration)>,
    /// How many more there may be after a quiet time.
    pub burst: u32,
    /// How many may be out at one time.
    pub at_once: Option<u32>,
}

pub(crate) fn check_limit_name(name: &str) -> Result<(), String> {
    match name {
        "" => Err("the limit's name is empty".into()),
        _ if name.trim() != name => Err("the limit's name begins or ends with a space".into()),
        _ => check_text("the limit's name", name, 128),
    }
}

pub(crate) fn check_terms(Terms { rate, burst, at_once }: Terms) -> Result<(), String> {
    let periods = Duration::from_millis(10)..=Duration::from_secs(31 * 24 * 3600);
    Err(match (rate, burst, at_once) {
        (None, _, None) => "it needs a rate, an at_once, or both".into(),
        (None, 1.., _) => "a burst needs a rate".into(),
        (Some((n @ (0 | 1_000_000_001..), _)), ..) => {
            format!("the rate is {n}; it must be from 1 to 1000000000")
        }
        (Some((_, per)), ..) if !periods.contains(&per) => {
            format!("the rate's period is {per:?}; it must be from 10ms to 31 days")
        }
        (Some((n, per)), ..)
            if f64::from(burst) * per.as_secs_f64() / f64::from(n) > 315_360_000.0 =>
        {
            format!("a burst of {burst} would take over 10 years to save up")
        }
        (_, 1_000_001.., _) => format!("burst is {burst}; it must be at most 1000000"),
        (.., Some(n @ (0 | 1_000_001..))) => {
            format!("at_once is {n}; it must be from 1 to 1000000")
        }
        _ => return Ok(()),
    })
}
