//! Values as people read them, in the command and on the dashboard.

mod typed;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use jiff::Timestamp;

pub use self::typed::*;
pub use crate::inspect::phrases::*;
use crate::inspect::{Cursor, Replica, Row, Run};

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

/// As in "2026-03-02 03:04:05 UTC".
pub fn utc(at: Timestamp) -> String {
    at.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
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

/// A mean or longest duration, or a dash if nothing was timed.
pub fn timed(duration: Duration) -> String {
    if duration.is_zero() { "-".into() } else { measured(duration) }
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

/// A key as it is, or in quotes and with escapes if it could otherwise be taken for another.
pub fn visible_key(key: &str) -> String {
    let is_hidden = |c: char| is_unsafe(c) || c.is_whitespace() && c != ' ';
    let has_odd_gap = key.split(' ').any(str::is_empty);
    if !(has_odd_gap || key.starts_with('"') || key.contains(is_hidden)) {
        return key.into();
    }
    let mut quoted = String::from('"');
    for c in key.chars() {
        let needs_escape = is_hidden(c) || matches!(c, '"' | '\\');
        if needs_escape { quoted.extend(c.escape_default()) } else { quoted.push(c) }
    }
    quoted + "\""
}

/// A shared limit's rate, as in "20 per 1s, burst 5".
pub fn rate(permits: u32, per: Duration, burst: u32) -> String {
    let burst = if burst > 0 { format!(", burst {burst}") } else { String::new() };
    format!("{permits} per {}{burst}", exact(per))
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
    fn no_two_keys_look_alike() {
        let keys = ["a b", "a  b", "a\u{a0}b", " a", "", "\"\"", "a\n", "a\\n", "a\\\n"];
        let shown = [
            "a b",
            r#""a  b""#,
            r#""a\u{a0}b""#,
            r#"" a""#,
            r#""""#,
            r#""\"\"""#,
            r#""a\n""#,
            r"a\n",
            r#""a\\\n""#,
        ];
        assert_eq!(keys.map(visible_key), shown);
    }
}
