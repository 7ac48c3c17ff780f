//! Times and counts in words.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use jiff::Timestamp;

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

/// Labels in the form that `--requires` takes, with commas between them.
pub fn pairs(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
}

/// With commas between the thousands.
pub fn number(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

/// "1 row", or "2 rows".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "1 row", or "2,000 rows".
pub fn counted(how_many: u64, noun: &str) -> String {
    count(how_many, noun).replacen(&how_many.to_string(), &number(how_many), 1)
}

/// What goes before a count that stopped at its limit.
pub fn at_least(is_capped: bool) -> &'static str {
    if is_capped { "at least " } else { "" }
}

/// "a, b and c", or with more than three, "a, b and 5 others".
pub fn listed(names: &[impl AsRef<str>]) -> String {
    match &names.iter().map(AsRef::as_ref).collect::<Vec<_>>()[..] {
        [a, b, others @ ..] if others.len() > 1 => format!("{a}, {b} and {} others", others.len()),
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        one => one.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_has_two_units_at_most_and_is_never_negative() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let ages = [-5, 59, 61, 3725, 90_061].map(|seconds| between(at(0), at(seconds)));
        assert_eq!(ages, ["0s", "59s", "1m1s", "1h2m", "1d1h"]);
    }
}
