//! Values as people read them.

use std::fmt::Write;
use std::time::Duration;

use jiff::Timestamp;

/// Whether a terminal would act on this character, or hide it, instead of showing it.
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

/// "1 row", or "2 rows".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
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
