//! The JSON forms of times, durations and ids. They are those that Postgres writes.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// A type with a form of its own. Its fields are marked `#[serde(with = "json")]`.
pub(crate) trait Form: Sized {
    type Json: Serialize + for<'de> Deserialize<'de>;
    fn to_json(&self) -> Self::Json;
    fn from_json(json: Self::Json) -> Result<Self, &'static str>;
}

pub(crate) fn serialize<S: Serializer>(value: &impl Form, output: S) -> Result<S::Ok, S::Error> {
    value.to_json().serialize(output)
}

pub(crate) fn deserialize<'de, T: Form, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    T::from_json(T::Json::deserialize(input)?).map_err(serde::de::Error::custom)
}

/// Reads a JSON value that may be left out. Unlike a plain `Option`, it keeps a `null`.
pub(crate) fn present<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}

impl<T: Form> Form for Option<T> {
    type Json = Option<T::Json>;

    fn to_json(&self) -> Self::Json {
        self.as_ref().map(T::to_json)
    }

    fn from_json(json: Self::Json) -> Result<Self, &'static str> {
        json.map(T::from_json).transpose()
    }
}

impl Form for Timestamp {
    type Json = String;

    fn to_json(&self) -> String {
        match *self {
            time if time == Self::MAX => "infinity".into(),
            time if time == Self::MIN => "-infinity".into(),
            time => time.to_string().replace('Z', "+00:00"),
        }
    }

    /// Whoever inserts a row can give it any time that Postgres knows, and that must fail no listing.
    fn from_json(text: String) -> Result<Self, &'static str> {
        let is_ancient = text.starts_with('-') || text.ends_with("BC");
        Ok(text.parse().unwrap_or(if is_ancient { Self::MIN } else { Self::MAX }))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Seconds {
    Whole(u64),
    Fraction(f64),
}

impl Form for Duration {
    type Json = Seconds;

    fn to_json(&self) -> Seconds {
        match self.subsec_nanos() {
            0 => Seconds::Whole(self.as_secs()),
            _ => Seconds::Fraction(self.as_micros() as f64 / 1e6),
        }
    }

    fn from_json(seconds: Seconds) -> Result<Self, &'static str> {
        Ok(match seconds {
            Seconds::Whole(seconds) => Self::from_secs(seconds),
            Seconds::Fraction(seconds) => Self::from_micros((seconds * 1e6).round() as u64),
        })
    }
}

/// As a string, since many readers of JSON would round a number as large as a mail's id.
impl Form for i64 {
    type Json = String;

    fn to_json(&self) -> String {
        self.to_string()
    }

    fn from_json(digits: String) -> Result<Self, &'static str> {
        digits.parse().map_err(|_| "an id is not a number")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_durations_are_written_as_postgres_wrote_them() {
        for time in ["2026-03-02T03:04:05.6789+00:00", "2026-03-02T03:04:05+00:00", "-infinity"] {
            assert_eq!(Timestamp::from_json(time.into()).unwrap().to_json(), time);
        }
        assert_eq!(Timestamp::from_json("294276-01-01T00:00:00+00:00".into()), Ok(Timestamp::MAX));
        for seconds in ["5", "0.001", "1.1", "31622400"] {
            let read = Duration::from_json(serde_json::from_str(seconds).unwrap()).unwrap();
            assert_eq!(serde_json::to_string(&read.to_json()).unwrap(), seconds);
        }
    }
}
