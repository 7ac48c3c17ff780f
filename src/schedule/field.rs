//! One field of a cron expression.
//!
//! croner does the parsing. It lacks two forms that other cron libraries take, `5/15` and `22-2`,
//! so those are rewritten as plain ranges first. Any other text reaches croner as it was written.

/// What a field is called and which values it takes.
#[derive(PartialEq)]
pub(super) struct Field {
    pub name: &'static str,
    /// The first and the last value of one cycle.
    pub first: u32,
    pub last: u32,
    /// The names of the values, from `first` on.
    names: &'static [&'static str],
    /// What to write in it, for an error.
    pub takes: &'static str,
}

const fn field(name: &'static str, first: u32, last: u32, takes: &'static str) -> Field {
    Field { name, first, last, names: &[], takes }
}

pub(super) const SECOND: Field = field("second", 0, 59, "0 to 59");
pub(super) const MINUTE: Field = field("minute", 0, 59, "0 to 59");
pub(super) const HOUR: Field = field("hour", 0, 23, "0 to 23");
pub(super) const DAY: Field = field("day of month", 1, 31, "1 to 31, or L for the last day");
pub(super) const MONTH: Field = Field {
    names: &["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"],
    ..field("month", 1, 12, "1 to 12, or JAN to DEC")
};
pub(super) const WEEKDAY: Field = Field {
    names: &["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"],
    ..field("day of week", 0, 6, "SUN to SAT, or 0 to 7 where both 0 and 7 are Sunday")
};
pub(super) const YEAR: Field = field("year", 1970, 4999, "1970 to 4999, the earlier year first");

/// The fields of the longest form, in order.
pub(super) const FIELDS: &[Field] = &[SECOND, MINUTE, HOUR, DAY, MONTH, WEEKDAY, YEAR];

impl Field {
    /// How many values one cycle has.
    pub fn count(&self) -> u32 {
        self.last - self.first + 1
    }

    /// The field's upper-case text in the forms that croner reads.
    pub fn rewrite(&self, text: &str) -> String {
        let (plus, list) = text.strip_prefix('+').map_or(("", text), |list| ("+", list));
        let entries: Vec<_> = (list.split(','))
            .map(|entry| self.rewrite_entry(entry).unwrap_or_else(|| entry.to_owned()))
            .collect();
        format!("{plus}{}", entries.join(","))
    }

    /// `None` for an entry that is in neither of the two forms, whether it is valid or not.
    fn rewrite_entry(&self, entry: &str) -> Option<String> {
        let (range, step) = match entry.split_once('/') {
            Some((range, step)) => (range, Some(number(step).filter(|&step| step > 0)?)),
            None => (entry, None),
        };
        let Self { first, last, .. } = *self;
        let Some((from, to)) = range.split_once('-') else {
            let (from, step) = (self.value(range)?, step?);
            // `0/1` is how Quartz's users write `*`, so it too goes on through a repeated hour.
            return Some(if from == 0 && *self != WEEKDAY {
                format!("*/{step}")
            } else {
                format!("{from}-{last}/{step}")
            });
        };
        // croner reads a range that ends on Sunday as 7 or SUN, but not one that ends on 0.
        if *self == YEAR || *self == WEEKDAY && (to == "SUN" || number(to) == Some(7)) {
            return None;
        }
        let starts_on_7 = *self == WEEKDAY && number(from) == Some(7);
        let written_step = step.map(|step| format!("/{step}")).unwrap_or_default();
        let (from, to, step) = (self.value(from)?, self.value(to)?, step.unwrap_or(1));
        if from <= to {
            return starts_on_7.then(|| format!("{from}-{to}{written_step}"));
        }
        // The steps carry on across the end of the cycle.
        let resume = first + (step - 1 - (last - from) % step);
        Some(if resume <= to {
            format!("{from}-{last}{written_step},{resume}-{to}{written_step}")
        } else {
            format!("{from}-{last}{written_step}")
        })
    }

    /// The value's name if it has one, or else its number.
    pub fn spell(&self, value: u32) -> String {
        let named = (self.first..).zip(self.names).find(|(own, _)| *own == value);
        named.map_or_else(|| value.to_string(), |(_, name)| (*name).to_owned())
    }

    /// The value of a number or a name, if it lies in the cycle. Weekday 7 is Sunday, and so 0.
    pub fn value(&self, text: &str) -> Option<u32> {
        let named = (self.first..).zip(self.names).find(|(_, name)| **name == text);
        match named.map(|(value, _)| value).or_else(|| number(text))? {
            7 if *self == WEEKDAY => Some(0),
            value => Some(value).filter(|value| (self.first..=self.last).contains(value)),
        }
    }
}

/// A number as croner takes it: digits alone, up to 65535.
pub(super) fn number(text: &str) -> Option<u32> {
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse::<u16>().ok().filter(|_| is_digits).map(u32::from)
}
