//! Warns of expressions that are valid, but probably do not do what their authors meant.

use std::collections::HashSet;
use std::sync::Mutex;

use pgfleet_actors::mutex::lock;

use super::expression::fields;
use super::field::{DAY, Field, HOUR, MINUTE, MONTH, SECOND, WEEKDAY, number};

/// The most warnings for one kind on one replica.
const LIMIT: usize = 20;

const WEEKDAYS: [&str; 8] =
    ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// The warnings that a kind's rows have given on this replica. Each is logged for one row only.
#[derive(Default)]
pub(super) struct Warnings(Mutex<HashSet<String>>);

impl Warnings {
    /// Warns of each field of the row's expression that is likely to be misread.
    pub(super) fn check(&self, kind: &str, key: &str, expression: &str) {
        let fields = fields(expression).unwrap_or_default();
        // Quartz has seconds and a `?` in one day field. A year field points to it too.
        let may_be_quartz = fields.len() == 7
            || fields.len() == 6
                && fields.iter().any(|(field, text)| **field == DAY && text == "?");
        for (field, text) in &fields {
            let step = text.split(',').find_map(|entry| misleading_step(field, entry));
            let weekdays = (may_be_quartz && **field == WEEKDAY).then(|| numbered_weekdays(text));
            step.into_iter().chain(weekdays.flatten()).for_each(|what| self.warn(kind, key, what));
        }
    }

    pub(super) fn warn(&self, kind: &str, key: &str, what: String) {
        let count = {
            let mut given = lock(&self.0);
            if given.len() > LIMIT || !given.insert(what.clone()) {
                return;
            }
            given.len()
        };
        if count <= LIMIT {
            tracing::warn!(kind, key, "{what}. Other rows of the kind may have the same mistake");
        } else {
            tracing::warn!(kind, "further warnings about this kind's schedules are not logged");
        }
    }
}

/// A step starts again in each cycle. That surprises when the step is longer than the cycle, as in
/// `*/90`, or when it leaves a short gap after one long one, as in `*/45`.
fn misleading_step(field: &Field, entry: &str) -> Option<String> {
    let (range, step) = entry.trim_start_matches('+').split_once('/')?;
    let (step, count) = (number(step)?, field.count());
    let start = range.split('-').next().and_then(|start| field.value(start)).unwrap_or(field.first);
    let (unit, cycle, is_time) = match *field {
        SECOND => ("second", "minute", true),
        MINUTE => ("minute", "hour", true),
        HOUR => ("hour", "day", true),
        DAY => ("day", "month", false),
        MONTH => ("month", "year", false),
        WEEKDAY => ("day", "week", false),
        _ => return None,
    };
    let matches = if step > count {
        format!("{unit} {start}")
    } else if is_time && matches!(range, "*" | "0") && step > count / 2 && step < count {
        format!("{unit}s 0 and {step}")
    } else {
        return None;
    };
    Some(format!(
        "a step of {step} in the {} field does not mean every {step} {unit}s: it matches only \
         {matches} of each {cycle}. List the times, or use a plain worker with a poll_rate",
        field.name
    ))
}

/// Quartz counts the days of the week from 1 for Sunday, so its numbers are one day late here.
fn numbered_weekdays(text: &str) -> Option<String> {
    let ranges = text.split(',').filter_map(|entry| entry.split(['/', '#', 'L']).next());
    let mut days: Vec<_> =
        ranges.flat_map(|range| range.split(['-', '+'])).filter_map(number).collect();
    days.sort_unstable();
    days.dedup();
    // Quartz has no day 0, so whoever wrote one counts as we do.
    if *days.first()? == 0 {
        return None;
    }
    let meanings: Vec<_> = (days.into_iter())
        .filter_map(|day| Some(format!("{day} is {}", WEEKDAYS.get(usize::try_from(day).ok()?)?)))
        .collect();
    Some(format!(
        "in the day of week field {}, which is one day later than in Quartz. \
         Write names such as MON-FRI to leave no doubt",
        meanings.join(" and ")
    ))
}
