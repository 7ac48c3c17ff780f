//! Values as people type them, in the command and on the dashboard.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};
use pgfleet_actors::model::{MAX_TARGET, MAX_WEIGHT};

use crate::Target;

/// A duration of up to 366 days, as in `500ms` or `5 min`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    if text.strip_suffix('M').is_some_and(|number| number.trim().parse::<f64>().is_ok()) {
        return Err("`M` is ambiguous, as it may mean months; write `min` for minutes".into());
    }
    let text = text.to_lowercase();
    refuse_thousands(&text)?;
    let span: Span = text.parse().map_err(|_| "write it as in 500ms, '5 min' or 1d")?;
    let signed = span.to_duration(SpanRelativeTo::days_are_24_hours());
    let signed = signed.map_err(|_| "months and years vary in length; write it in days")?;
    let duration = Duration::try_from(signed).map_err(|_| "it is negative")?;
    if duration > Duration::from_secs(366 * 24 * 3600) {
        return Err("the limit is 366 days".into());
    }
    Ok(duration)
}

/// A comma before three digits may part thousands or begin a fraction. So may a point, but that is
/// taken for a fraction except in milliseconds, which hardly anyone splits.
fn refuse_thousands(text: &str) -> Result<(), String> {
    let is_digit = |c: char| c.is_ascii_digit();
    for (at, mark) in text.match_indices([',', '.']) {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let whole = &before[before.trim_end_matches(is_digit).len()..];
        let (part, unit) = after.split_at(after.len() - after.trim_start_matches(is_digit).len());
        let is_in_millis = ["ms", "milli"].iter().any(|name| unit.trim().starts_with(name));
        let may_be_thousands = matches!(whole.as_bytes(), [b'1'..=b'9', ..]) && part.len() == 3;
        if may_be_thousands && (mark == "," || is_in_millis) {
            return Err(format!(
                "{whole}{mark}{part} is ambiguous; write {whole}{part} with no mark between the \
                 thousands, or a fraction in a smaller unit"
            ));
        }
    }
    Ok(())
}

/// A duration that is not zero.
pub fn parse_period(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|period| period.as_millis() > 0)
        .ok_or_else(|| "it must be at least 1ms".into())
}

/// How far back to look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    /// This long before the database's present.
    Age(Duration),
    /// From this time.
    Time(Timestamp),
}

const WRITE_A_TIME: &str =
    "a time needs its date and its offset from UTC, as in 2026-03-02T03:04:05Z";

/// A time with its offset.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    text.trim().replace(" UTC", "Z").parse().map_err(|_| WRITE_A_TIME.into())
}

/// A duration, which `ago` may follow, or a time with its offset.
pub fn parse_since(text: &str) -> Result<Since, String> {
    let text = text.trim();
    if let Ok(time) = parse_time(text) {
        return Ok(Since::Time(time));
    }
    // As a duration, 03:04:05 would be three hours back.
    if text.contains(':') {
        return Err(WRITE_A_TIME.into());
    }
    let age = parse_duration(text.strip_suffix("ago").unwrap_or(text));
    age.map(Since::Age).map_err(|why| format!("{why}; {WRITE_A_TIME}"))
}

/// A number, or `no-limit`.
pub fn parse_target(text: &str) -> Result<Target, String> {
    match text.parse() {
        Ok(count @ ..=MAX_TARGET) => Ok(Target::Replicas(count)),
        _ if text.replace([' ', '_'], "-").eq_ignore_ascii_case("no-limit") => Ok(Target::NoLimit),
        _ => Err(format!("give a number from 0 to {MAX_TARGET}, or `no-limit`")),
    }
}

/// A row's weight.
pub fn parse_weight(text: &str) -> Result<u32, String> {
    let weight = text.parse().ok().filter(|weight| (1..=MAX_WEIGHT).contains(weight));
    weight.ok_or_else(|| format!("give a number from 1 to {MAX_WEIGHT}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (millis, spellings) in [
            (0, &["0", " 0 ", "0s"][..]),
            (500, &["500ms", "500 MS", "0,500s"]),
            (1500, &["1.5s", "1,5s", "1.500s", "1s 500ms"]),
            (300_000, &["5 min", "5 Minutes", "5\u{a0}MIN", "5m", "PT5M", "00:05:00"]),
            (5_400_000, &["1h30m", "1H30M", "1 hour, 30 minutes"]),
            (86_400_000, &["1d", "1 Day"]),
        ] {
            for text in spellings {
                assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
            }
        }
        for text in ["5", "", "soon", "-1s", "1 month", "367d", "1 000ms", "1'000ms", "é,é"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        for text in ["1,000ms", "3,600 s", "1.000ms", "1m 1,000s", "1,000,000us", "PT3,600S", "6 M"]
        {
            assert!(parse_duration(text).unwrap_err().contains("ambiguous"), "{text}");
        }
    }

    #[test]
    fn since_is_an_age_or_a_time_with_an_offset() {
        let time = Since::Time("2027-01-02T03:04:05Z".parse().unwrap());
        for text in ["2027-01-02t03:04:05z", "2027-01-02 04:04:05+01", "2027-01-02 03:04:05 UTC"] {
            assert_eq!(parse_since(text), Ok(time), "{text}");
        }
        for text in ["15m", "15 Minutes ago"] {
            assert_eq!(parse_since(text), Ok(Since::Age(Duration::from_secs(900))), "{text}");
        }
        for text in ["2027-01-02", "2027-01-02 03:04", "01/02/2027", "03:04:05", "yesterday"] {
            assert!(parse_since(text).unwrap_err().contains("offset"), "{text}");
        }
    }
}
