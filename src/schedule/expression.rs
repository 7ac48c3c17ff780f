//! Reads a cron expression, or says which part of it is wrong and what to write.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::SignedDuration;

use super::field::{FIELDS, Field, YEAR};

/// Splits `CRON_TZ=Asia/Tehran 0 0 * * *` into the zone's name and the rest.
pub(super) fn split_zone(text: &str) -> (Option<&str>, &str) {
    match ["CRON_TZ=", "TZ="].iter().find_map(|prefix| text.trim_start().strip_prefix(prefix)) {
        None => (None, text),
        Some(rest) => {
            let (zone, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
            (Some(zone), rest.trim())
        }
    }
}

/// Each field with its text in upper case, or `None` unless there are five to seven.
pub(super) fn fields(expression: &str) -> Option<Vec<(&'static Field, String)>> {
    let texts: Vec<_> = expression.split_whitespace().map(str::to_uppercase).collect();
    let fields = match texts.len() {
        5 => &FIELDS[1..],
        6 | 7 => FIELDS,
        _ => return None,
    };
    Some(fields.iter().zip(texts).collect())
}

/// Parses an expression that has no zone before it. The error is a reason for a person to read.
pub(super) fn parse(expression: &str) -> Result<Cron, String> {
    if expression.trim_start().starts_with('@') {
        return parse_plain(expression).ok_or_else(|| explain_nickname(expression));
    }
    let fields = fields(expression).ok_or_else(|| {
        format!(
            "it has {} fields; write five (minute, hour, day of month, month, day of week), \
             six with the second first, or seven with the year last",
            expression.split_whitespace().count()
        )
    })?;
    let rewritten: Vec<_> = fields.iter().map(|(field, text)| field.rewrite(text)).collect();
    match parse_plain(&rewritten.join(" ")) {
        Some(cron) if has_a_year(&cron) => Ok(cron),
        _ => Err(explain_fields(&fields)),
    }
}

fn parse_plain(expression: &str) -> Option<Cron> {
    // With this rule `30 1,13 * * *` names times of day, which a clock change does not repeat.
    let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard);
    parser.build().parse(expression).ok()
}

/// croner takes years from 1 on, but `30` is a slip for 2030.
fn has_a_year(cron: &Cron) -> bool {
    (YEAR.first.cast_signed()..=YEAR.last.cast_signed())
        .any(|year| cron.pattern.year_match(year) == Ok(true))
}

/// croner does not say which field it refuses, so each is tried alone.
fn explain_fields(fields: &[(&Field, String)]) -> String {
    let is_valid = |field: &Field, text: &str| {
        let alone = |other| if other == field { field.rewrite(text) } else { "*".to_owned() };
        let texts: Vec<_> = FIELDS.iter().map(alone).collect();
        parse_plain(&texts.join(" ")).is_some_and(|cron| has_a_year(&cron))
    };
    let Some((field, text)) = fields.iter().find(|(field, text)| !is_valid(field, text)) else {
        return "its fields do not go together".to_owned();
    };
    let order = if fields.len() == 6 { ". With six fields, the seconds come first" } else { "" };
    format!(
        "the {} field is {text:?}, but it takes {}; write `*`, a value, a range `a-b`, any of \
         these with a step of 1 or more as in `*/2`, or a list with commas{order}",
        field.name, field.takes
    )
}

fn explain_nickname(expression: &str) -> String {
    let Some(period) = expression.trim().strip_prefix("@every") else {
        return "the nicknames are @hourly, @daily, @weekly, @monthly and @yearly".to_owned();
    };
    let fields = match period.trim().parse().ok().and_then(fields_for_period) {
        Some(fields) => format!("write `{fields}`"),
        None => "write the times as fields, as in `*/15 * * * *`".to_owned(),
    };
    format!(
        "@every is not supported; {fields}, or use a plain worker with the period as its poll_rate"
    )
}

/// The expression that fires once in each `period`, if the period divides a minute, hour or day.
pub(super) fn fields_for_period(period: SignedDuration) -> Option<String> {
    let seconds =
        Some(period.as_secs()).filter(|&whole| whole > 0 && period.subsec_nanos() == 0)?;
    let step = |unit: i64, cycle: i64| {
        Some(seconds / unit).filter(|&step| seconds % unit == 0 && cycle % step == 0)
    };
    (step(3600, 24).map(|hours| format!("0 */{hours} * * *")))
        .or_else(|| step(60, 60).map(|minutes| format!("*/{minutes} * * * *")))
        .or_else(|| step(1, 60).map(|seconds| format!("*/{seconds} * * * * *")))
}
