//! Values as people read them, in the command and on the dashboard.

mod reasons;
mod typed;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::Duration;

use jiff::Timestamp;

pub use self::typed::*;
use crate::inspect::{
    CrashLoop, Cursor, Overview, Replica, ReplicaState, Row, Run, SuspendedManager,
};

/// Whether a terminal or a browser would act on this character, or hide it, instead of showing it.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

/// One line that shows control characters and changes of direction as escapes.
pub fn escape(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

/// The same JSON value, safe for a terminal. It must be on one line, as Postgres writes it, so
/// that such characters occur only inside its strings.
pub fn escape_json(json: &str) -> String {
    if json.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return json.to_owned();
    }
    let mut line = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unsafe(c) {
            let _ = write!(line, "\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    line
}

/// A duration with nothing left out, in a form that the flags accept.
pub fn exact(duration: Duration) -> String {
    const SECOND: u128 = 1_000_000;
    let units = [("d", 86_400 * SECOND), ("h", 3600 * SECOND), ("m", 60 * SECOND), ("s", SECOND)];
    let mut left = duration.as_micros();
    let mut text = String::new();
    for (unit, micros) in units.into_iter().chain([("ms", 1000), ("us", 1)]) {
        if left >= micros {
            let _ = write!(text, "{}{unit}", left / micros);
            left %= micros;
        }
    }
    if text.is_empty() { "0s".into() } else { text }
}

/// The time from one moment to a later one, to two units at most.
pub fn between(from: Timestamp, to: Timestamp) -> String {
    let seconds = u64::try_from(to.duration_since(from).as_secs()).unwrap_or(0);
    let step = match seconds {
        ..3600 => 1,
        3600..86_400 => 60,
        _ => 3600,
    };
    exact(Duration::from_secs(seconds - seconds % step))
}

/// How long a state has lasted. A row's times can be anything that Postgres knows, such as `infinity`.
pub fn age(since: Option<Timestamp>, now: Timestamp) -> String {
    let since = since.filter(|since| ![Timestamp::MIN, Timestamp::MAX].contains(since));
    since.map_or("-".into(), |since| between(since, now))
}

/// As in "5m ago".
pub fn ago(at: Timestamp, now: Timestamp) -> String {
    between(at, now) + " ago"
}

/// A measured duration, to about three digits.
pub fn measured(duration: Duration) -> String {
    match duration.as_secs_f64() {
        0.0 => "0".into(),
        ..0.001 => format!("{}us", duration.as_micros()),
        seconds @ ..1.0 => format!("{}ms", rounded(seconds * 1000.0)),
        seconds @ ..60.0 => format!("{}s", rounded(seconds)),
        _ => exact(Duration::from_secs(duration.as_secs())),
    }
}

/// A rate or a load, to about three digits.
pub fn rounded(number: f64) -> String {
    let decimals = match number {
        100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        0.0005.. | 0.0 => 3,
        _ => return "<0.001".into(),
    };
    let text = format!("{number:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

/// Labels in the form that `--requires` takes, with commas between them.
pub fn pairs(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
}

/// Quotes a key that could not otherwise be told from the gap around it.
pub fn visible_key(key: &str) -> String {
    if key.is_empty() || key.trim() != key { format!("\"{key}\"") } else { key.into() }
}

/// A schedule's expression, or any other row's `poll_rate`.
pub fn every(row: &Row) -> String {
    row.schedule.as_ref().map_or_else(|| exact(row.poll_rate), ToString::to_string)
}

/// As in "in 5m". It is empty for a fast row.
pub fn next_run(row: &Row, now: Timestamp) -> String {
    match row.next_run_at {
        Some(at) if at > now => format!("in {}", between(now, at)),
        Some(at) => format!("due {}", ago(at, now)),
        None if row.schedule.is_some() => "-".into(),
        None => String::new(),
    }
}

/// The row's state in one word, which is `stuck` if it is.
pub fn condition(row: &Row) -> &'static str {
    if row.stuck_since.is_some() { "stuck" } else { row.state.as_str() }
}

/// A row's target, in a form that `--target` accepts.
pub fn target(row: &Row) -> String {
    row.target.map_or("no-limit".into(), |target| target.to_string())
}

/// A cursor's lag, with `+` if the count stopped at its limit.
pub fn lag(cursor: &Cursor) -> String {
    let or_more = if cursor.lag_is_capped { "+" } else { "" };
    cursor.lag.map_or("?".into(), |lag| format!("{lag}{or_more}"))
}

/// How often a run was repeated, if it was.
pub fn repeats(run: &Run) -> String {
    match run.count {
        ..=1 => String::new(),
        times => format!("{times} in {}", between(run.first_at, run.at)),
    }
}

/// A run's error, what was stuck, or which firing it was.
pub fn run_detail(run: &Run) -> String {
    match (run.stuck_in, run.duration) {
        (Some(job), Some(_)) => format!("its {job} was overlong"),
        (Some(job), None) => format!("its {job} is overlong, and has not been seen to end"),
        (None, _) => match (run.firing_time, run.missed) {
            (Some(time), Some(most @ 10_000..)) => {
                format!("for {time:.0}, after at least {most} missed")
            }
            (Some(time), Some(missed @ 1..)) => format!("for {time:.0}, after {missed} missed"),
            (Some(time), _) => format!("for {time:.0}"),
            (None, _) => {
                let trace = run.trace_id.as_ref().map(|id| format!(" (trace {id})"));
                run.error.clone().unwrap_or_default() + &trace.unwrap_or_default()
            }
        },
    }
}

/// As in "2 of 9 rows not running well", or "9 of 9 rows running". `number` writes the figures.
pub fn verdict(overview: &Overview, number: fn(u64) -> String) -> String {
    let (part, state) = match overview.problem_rows {
        0 => (overview.kinds.iter().map(|kind| kind.running).sum(), "running"),
        problems => (problems, "not running well"),
    };
    let rows = if overview.rows == 1 { "row" } else { "rows" };
    format!("{} of {} {rows} {state}", number(part), number(overview.rows))
}

/// What the problems of an overview have in common.
pub fn causes(overview: &Overview) -> Vec<String> {
    let any = |state| overview.replicas.iter().any(|replica| replica.state == state);
    let nobody = match any(ReplicaState::Standby) {
        true => "every replica stands by",
        false => "no replica is active",
    };
    let Overview { stuck_rows, rows_without_room, .. } = overview;
    let causes = [
        (*stuck_rows > 0).then(|| format!("{stuck_rows} stuck")),
        (!any(ReplicaState::Active)).then(|| nobody.into()),
        (*rows_without_room > 0).then(|| format!("no room for {rows_without_room}")),
    ];
    causes.into_iter().flatten().collect()
}

/// What is known of replicas that keep dying. The names of the rows that they held go after it.
pub fn crash_loop(crashes: &CrashLoop, now: Timestamp) -> String {
    let CrashLoop { deaths, held_by, held_rows, held, .. } = crashes;
    let died = format!(
        "replicas keep dying: {deaths} have died in the last {}, the latest {} ago",
        age(Some(crashes.since), now),
        age(Some(crashes.last_at), now)
    );
    let holders = if held_by == deaths { "all".into() } else { held_by.to_string() };
    match held_rows {
        0 => died,
        _ if held.len() as u64 == *held_rows => format!("{died}, and {holders} of them held:"),
        _ => format!("{died}, and {holders} of them held {held_rows} rows, such as:"),
    }
}

/// What a suspended manager row means. It goes after "the".
pub fn suspension(manager: &SuspendedManager, now: Timestamp) -> String {
    let scope = match &*manager.scope {
        "" => "the root scope".into(),
        scope => format!("scope {scope}"),
    };
    let reason = manager.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let age = age(Some(manager.since), now);
    format!("manager row of {scope} has been suspended for {age}{reason}, so its replicas stand by")
}

/// Whether [`loads`] tells anything that the number of the replica's rows does not.
pub fn load_says_more_than_rows(replica: &Replica) -> bool {
    replica.relative_size != 1
        || !replica.max_weight.is_empty()
        || replica.weight.values().sum::<u64>() != replica.instances
}

/// Each kind with the replica's load in it. One that has a ceiling also shows how much of that is used.
pub fn loads(replica: &Replica) -> Vec<String> {
    let describe = |kind: &String| {
        let weight = replica.weight.get(kind).copied().unwrap_or(0);
        let load = replica.load.get(kind).copied().unwrap_or(0.0);
        let load = if load < 1.0 { load } else { (load * 10.0).round() / 10.0 };
        match replica.max_weight.get(kind) {
            None => format!("{kind} {load}"),
            Some(most) if replica.relative_size == 1 => format!("{kind} {weight} of {most}"),
            Some(most) => format!("{kind} {load} (weight {weight} of {most})"),
        }
    };
    let kinds: BTreeSet<_> = replica.weight.keys().chain(replica.max_weight.keys()).collect();
    kinds.into_iter().map(describe).collect()
}

/// "1 row", or "2 rows".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measured_values_have_about_three_digits() {
        let durations = [0, 42, 1500, 999_000, 15_020_000, 125_700_000];
        let durations = durations.map(|micros| measured(Duration::from_micros(micros)));
        assert_eq!(durations, ["0", "42us", "1.5ms", "999ms", "15s", "2m5s"]);
        let numbers = [0.0, 0.0001, 0.0123, 0.5, 10.0, 1200.4].map(rounded);
        assert_eq!(numbers, ["0", "<0.001", "0.012", "0.5", "10", "1200"]);
    }

    #[test]
    fn an_age_has_two_units_at_most_and_is_never_negative() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let ages = [-5, 59, 61, 3725, 90_061].map(|seconds| between(at(0), at(seconds)));
        assert_eq!(ages, ["0s", "59s", "1m1s", "1h2m", "1d1h"]);
    }
}
