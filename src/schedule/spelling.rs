//! Refuses expressions that can be read, but probably not as their authors meant.

use jiff::SignedDuration;

use super::expression::{fields, fields_for_period};
use super::field::{DAY, Field, HOUR, MINUTE, MONTH, SECOND, WEEKDAY, number};

/// The error says what the expression could mean, and how to write each meaning.
pub(super) fn check(expression: &str) -> Result<(), String> {
    let Some(fields) = fields(expression).map(Fields) else { return Ok(()) };
    let doubt = (fields.0.iter().find_map(|(field, text)| uneven_step(&fields, field, text)))
        .or_else(|| numbered_weekdays(&fields))
        .or_else(|| both_day_fields(&fields));
    doubt.map_or(Ok(()), Err)
}

struct Fields(Vec<(&'static Field, String)>);

impl Fields {
    fn text(&self, wanted: &Field) -> &str {
        self.0.iter().find(|(field, _)| *field == wanted).map_or("", |(_, text)| text)
    }

    /// The whole expression, with these fields changed.
    fn with(&self, changes: &[(&Field, &str)]) -> String {
        let texts = self.0.iter().map(|(field, text)| {
            changes.iter().find(|(changed, _)| changed == field).map_or(&**text, |(_, new)| new)
        });
        texts.collect::<Vec<_>>().join(" ")
    }
}

/// A step starts again in each cycle. That surprises when the step is longer than the cycle, as in
/// `*/90`, or when it leaves a short gap after one long one, as in `*/45`.
fn uneven_step(fields: &Fields, field: &Field, text: &str) -> Option<String> {
    let (unit, cycle, seconds) = match *field {
        SECOND => ("second", "minute", Some(1)),
        MINUTE => ("minute", "hour", Some(60)),
        HOUR => ("hour", "day", Some(3600)),
        DAY => ("day", "month", None),
        MONTH => ("month", "year", None),
        WEEKDAY => ("day", "week", None),
        _ => return None,
    };
    let (plus, list) = text.strip_prefix('+').map_or(("", text), |list| ("+", list));
    list.split(',').find_map(|entry| {
        let (range, step) = entry.split_once('/')?;
        let (step, count) = (number(step)?, field.count());
        let leaves_short_gap = !range.contains('-') && step > count / 2 && step < count;
        if step <= count && !leaves_short_gap {
            return None;
        }
        let start = match range.split('-').next()? {
            "*" | "?" => field.first,
            start => field.value(start)?,
        };
        let values = [start, start + step].into_iter().filter(|&value| value <= field.last);
        let values = values.map(|value| field.spell(value)).collect::<Vec<_>>().join(",");
        let entries: Vec<_> =
            list.split(',').map(|other| if other == entry { &values } else { other }).collect();
        let listed = fields.with(&[(field, &format!("{plus}{}", entries.join(",")))]);
        let period = seconds.map(|seconds| SignedDuration::from_secs(seconds * i64::from(step)));
        let even = match period.and_then(fields_for_period) {
            Some(fields) => format!("write `{fields}`"),
            None => "use a plain worker with that poll_rate".to_owned(),
        };
        Some(format!(
            "a step in the {} field starts again each {cycle}, so it fires as `{listed}` does. \
             Write that, or for every {step} {unit}s, {even}",
            field.name
        ))
    })
}

/// Quartz counts the days of the week from 1 for Sunday, and crontab from 1 for Monday. Quartz has
/// seconds and a `?` in one day field, or a year, and has neither a day 0 nor a `+`.
fn numbered_weekdays(fields: &Fields) -> Option<String> {
    let text = fields.text(&WEEKDAY);
    let may_be_quartz = fields.0.len() == 7 || fields.0.len() == 6 && fields.text(&DAY) == "?";
    let entries = || {
        let split =
            |entry| str::split_at(entry, entry.find(['/', '#', 'L']).unwrap_or(entry.len()));
        text.split(',').map(split)
    };
    let lowest = entries().flat_map(|(range, _)| range.split('-')).filter_map(number).min()?;
    if !may_be_quartz || lowest == 0 || text.starts_with('+') || text == "1-7" {
        return None;
    }
    let named = |sunday: u32| {
        let name = |day: &str| {
            number(day).map_or_else(|| day.to_owned(), |day| WEEKDAY.spell((day - sunday) % 7))
        };
        let entries = entries().map(|(range, rest)| {
            let range: Vec<_> = range.split('-').map(name).collect();
            range.join("-") + if rest == "L" { "#L" } else { rest }
        });
        fields.with(&[(&WEEKDAY, &entries.collect::<Vec<_>>().join(","))])
    };
    Some(format!(
        "Quartz counts Sunday as day 1 of the week, and crontab as day 0. Write `{}` for Quartz's \
         meaning, or `{}` for crontab's",
        named(1),
        named(0)
    ))
}

/// If a day field begins with `*/`, crontab needs both day fields to match, and others need either.
fn both_day_fields(fields: &Fields) -> Option<String> {
    let (day, weekday) = (fields.text(&DAY), fields.text(&WEEKDAY));
    let is_any = |text: &str| matches!(text.split(',').next(), Some("*" | "?"));
    if is_any(day) || is_any(weekday) || weekday.starts_with('+') || [day, weekday] == ["*/1"; 2] {
        return None;
    }
    let ranged = |text: &str, range: &str| match text.strip_prefix(['*', '?']) {
        Some(step) => format!("{range}{step}"),
        None => text.to_owned(),
    };
    let either = (ranged(day, "1-31"), ranged(weekday, "SUN-SAT"));
    (either.0 != day || either.1 != weekday).then(|| {
        format!(
            "it restricts both the day of month and the day of week, one of them with a step, which \
             cron programs read differently. Write `{}` for days that match both, as in crontab, or \
             `{}` for days that match either",
            fields.with(&[(&WEEKDAY, &format!("+{weekday}"))]),
            fields.with(&[(&DAY, &either.0), (&WEEKDAY, &either.1)]),
        )
    })
}
