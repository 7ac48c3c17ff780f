//! A schedule row's config, and the times that it names.

use std::sync::Arc;
use std::time::Duration;

use croner::Cron;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp};
use pgfleet_actors::json;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::{expression, spelling};
use crate::Error;

const GRACE: SignedDuration = SignedDuration::from_mins(1);

const LONGEST_SPREAD: SignedDuration = SignedDuration::from_hours(31 * 24);

/// Files of the system's zone database that are copies of whichever zone the host was set up with.
const HOSTS_OWN_ZONES: [&str; 2] = ["localtime", "posixrules"];

/// The config of a schedule's row. Every value of this type is valid.
///
/// As JSON, where only `cron` is required:
///
/// ```json
/// {"cron": "30 2 * * *", "time_zone": "America/New_York", "missed": "skip", "grace": "10m",
///  "spread": "15m", "data": {"to": "ops@example.com"}}
/// ```
///
/// `pgfleet declare` refuses what [`new`](Self::new) and [`time_zone`](Self::time_zone) refuse. If such a value or an
/// unknown field is stored as plain JSON, only that row is affected: it fires nothing, and shows as `failing` in
/// `pgfleet.worker_state` with the reason in `last_error`.
///
/// The database treats a row as a schedule if its config has `cron`, and no field but those above. It does not let such
/// a row have a target above 1, or one with no limit. So a plain worker that has a `cron` of its own needs some other
/// field beside it.
///
/// # When the row changes
///
/// - A row that is declared owes the scheduled times from that moment on, even if no replica runs until later.
/// - A changed expression or zone applies from the moment of the change. A time that was already due still fires if the
///   changed schedule names it too, or if its firing has begun. That holds through 16 changes without a tick.
/// - A change to only `missed`, `grace` or `data` applies to all firings that have not yet run. None is lost or repeated.
/// - The times that pass while the row is suspended or retired count as [missed](Missed) once it is back.
/// - A row that is removed and declared again starts afresh.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
#[must_use]
pub struct Schedule {
    /// As it was written, but without any zone before it.
    pub(super) expression: String,
    cron: Cron,
    pub(super) zone_name: String,
    pub(super) zone: TimeZone,
    zone_is_from_expression: bool,
    pub(super) missed: Missed,
    pub(super) grace: SignedDuration,
    spread: SignedDuration,
    /// Its [`delay_of`](Self::delay_of) the row's key, once a worker has it.
    pub(super) delay: SignedDuration,
    /// Kept as text, so that no number is rounded.
    pub(super) data: Option<Arc<RawValue>>,
}

/// A schedule as a row has it. Its spelling is not checked, since the row may have had it before
/// that spelling was refused.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct StoredSchedule(pub Schedule);

// The data may hold credentials.
impl std::fmt::Debug for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Schedule");
        fields.field("cron", &self.expression).field("time_zone", &self.zone_name);
        fields.field("missed", &self.missed).field("grace", &self.grace);
        fields.field("spread", &self.spread).finish_non_exhaustive()
    }
}

/// What to do when firings were not run in time: no replica was up, the row was suspended, or an
/// earlier firing took long.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Missed {
    /// Run the latest of them, however late.
    #[default]
    Latest,
    /// Run all of them in order, each in a transaction of its own. A pass runs up to 100, and the next
    /// pass follows at once.
    All,
    /// Run the latest only if it is at most the row's `poll_rate` plus the
    /// [`grace`](Schedule::grace) late, and otherwise none.
    Skip,
}

impl Schedule {
    /// A schedule from five fields, from six with seconds first, from seven with the year last, or
    /// from `@hourly`, `@daily`, `@weekly`, `@monthly` or `@yearly`. It is in UTC, unless the text
    /// begins with a zone, as `CRON_TZ=Europe/Oslo 0 2 * * *` does.
    ///
    /// It refuses an expression that is malformed, never comes true (`0 0 31 2 *`), does not mean what
    /// it seems to (`*/90 * * * *`), or that cron programs read differently. The error says what to write.
    ///
    #[doc = include_str!("expressions.md")]
    pub fn new(cron: &str) -> Result<Self, Error> {
        Self::read(cron, None)?.checked()
    }

    /// Takes any spelling that can be read.
    pub(super) fn read(cron: &str, time_zone: Option<&str>) -> Result<Self, Error> {
        let refuse = |why: &str| invalid_expression(cron, why);
        let (zone_name, expression) = expression::split_zone(cron);
        let schedule = Self {
            expression: expression.to_owned(),
            cron: expression::parse(expression).map_err(|why| refuse(&why))?,
            zone_name: zone_name.unwrap_or("UTC").to_owned(),
            zone: zone_name.map_or(Ok(TimeZone::UTC), find_zone)?,
            zone_is_from_expression: zone_name.is_some(),
            missed: Missed::default(),
            grace: GRACE,
            spread: SignedDuration::ZERO,
            delay: SignedDuration::ZERO,
            data: None,
        };
        // A schedule whose years are over is still valid, so the search starts long ago.
        match (schedule.next_after(Timestamp::UNIX_EPOCH), time_zone) {
            (None, _) => Err(refuse("no date matches it")),
            (_, Some(name)) => schedule.in_zone(name),
            (_, None) => Ok(schedule),
        }
    }

    fn checked(self) -> Result<Self, Error> {
        self.check_spelling().map(|()| self)
    }

    pub(super) fn check_spelling(&self) -> Result<(), Error> {
        if HOSTS_OWN_ZONES.iter().any(|own| own.eq_ignore_ascii_case(&self.zone_name)) {
            return Err(Error::Invalid(format!(
                "the time zone {:?} is each host's own, so replicas could disagree; \
                 give an IANA name such as \"Europe/Oslo\"",
                self.zone_name
            )));
        }
        spelling::check(&self.expression).map_err(|why| invalid_expression(&self.expression, &why))
    }

    /// Reads the expression in this IANA time zone, such as `Europe/Oslo`. It is an error if the
    /// expression names another.
    ///
    /// The zone's rules come from the system's time zone database. If it is not there, as in a slim container or for an
    /// old name such as `US/Central`, they come from a copy that is compiled in. `cargo update` refreshes that copy.
    pub fn time_zone(self, name: &str) -> Result<Self, Error> {
        self.in_zone(name)?.checked()
    }

    fn in_zone(mut self, name: &str) -> Result<Self, Error> {
        if self.zone_is_from_expression && !self.zone_name.eq_ignore_ascii_case(name) {
            return Err(Error::Invalid(format!(
                "the cron expression names the zone {:?}, but time_zone is {name:?}; remove one",
                self.zone_name
            )));
        }
        self.zone = find_zone(name)?;
        self.zone_name = name.to_owned();
        Ok(self)
    }

    /// Sets the policy for missed firings. [`Missed::Latest`] by default.
    pub fn missed(mut self, policy: Missed) -> Self {
        self.missed = policy;
        self
    }

    /// Sets how late a firing may be under [`Missed::Skip`], on top of the row's `poll_rate`. The
    /// takeover from a crashed replica counts against it. The default of a minute outlasts that with the
    /// default `instance_ttl`.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace.try_into().unwrap_or(SignedDuration::MAX);
        self
    }

    /// Delays each row's regular firings by a part of this time, which is taken from the row's key and
    /// never changes. [`Firing::time`](super::Firing::time) stays the scheduled time. It is an error if
    /// this is over 31 days.
    ///
    /// With `0 2 * * *` and a spread of 15 minutes, 10,000 tenants fire between 02:00 and 02:15. The delay makes no
    /// firing late or missed, and `next_run_at` includes it. A spread may be longer than the time between two firings.
    ///
    /// Changing the spread gives each row another delay, and a firing whose delayed time has then passed counts as
    /// [missed](Missed).
    pub fn spread(self, spread: Duration) -> Result<Self, Error> {
        self.with_spread(spread.try_into().unwrap_or(SignedDuration::MAX))
    }

    fn with_spread(self, spread: SignedDuration) -> Result<Self, Error> {
        if spread.is_negative() || spread > LONGEST_SPREAD {
            return Err(Error::Invalid(format!(
                "spread is {spread:#}; it must be from 0 to 31 days"
            )));
        }
        Ok(Self { spread, ..self })
    }

    /// How long after its scheduled times the row with this key fires. It is whole seconds, and less than
    /// the [`spread`](Self::spread).
    pub fn delay_of(&self, key: &str) -> Duration {
        // The hash is written out, as stored rows must keep their times whatever a dependency does.
        let mix = |hash: u64, byte| {
            ((hash ^ u64::from(byte)).wrapping_mul(0x9E37_79B9_7F4A_7C15)).rotate_left(29)
        };
        let hash = key.bytes().chain([0, 0]).fold(1, mix);
        Duration::from_secs(hash.checked_rem(self.spread.as_secs().unsigned_abs()).unwrap_or(0))
    }

    pub(super) fn for_key(self, key: &str) -> Self {
        Self { delay: self.delay_of(key).try_into().unwrap_or_default(), ..self }
    }

    /// Sets the app's own settings, which the handler reads with
    /// [`Firing::data`](super::Firing::data). It is an error if they do not serialize to JSON.
    ///
    /// `Debug` and the CLI's tables never show the data. A retry reads the row's current data, so if bad data makes a
    /// firing fail, correct the data and the retry can succeed.
    pub fn data(mut self, data: impl Serialize) -> Result<Self, Error> {
        let json = json::to_string(&data).and_then(RawValue::from_string).map_err(|error| {
            Error::Invalid(format!("the schedule's data does not serialize to JSON: {error}"))
        })?;
        self.data = (json.get() != "null").then(|| json.into());
        Ok(self)
    }

    /// The first firing after `time`, if there is one before the year 5000.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let found = self.cron.find_next_occurrence(&self.whole_second(time)?, false);
        found.ok().map(|firing| firing.timestamp())
    }

    /// The last firing at or before `time`. It costs one search, however long the outage was.
    pub(super) fn latest_by(&self, time: Timestamp) -> Option<Timestamp> {
        let found = self.cron.find_previous_occurrence(&self.whole_second(time)?, true);
        found.ok().map(|firing| firing.timestamp())
    }

    pub(super) fn expression_and_zone(&self) -> (String, String) {
        (self.expression.clone(), self.zone_name.clone())
    }

    /// Whether some second of the minute is in both expressions.
    pub(super) fn shares_a_second_with(&self, other: &Self) -> bool {
        let has = |schedule: &Self, second| schedule.cron.pattern.second_match(second) == Ok(true);
        (0..60).any(|second| has(self, second) && has(other, second))
    }

    fn whole_second(&self, time: Timestamp) -> Option<jiff::ZonedDateTime> {
        Some(Timestamp::from_second(time.as_second()).ok()?.to_zoned_datetime(self.zone.clone()))
    }
}

fn invalid_expression(cron: &str, why: &str) -> Error {
    Error::Invalid(format!("the cron expression {cron:?} is not valid: {why}"))
}

/// The zone with this name in the system's database, or else in the compiled-in copy. Some systems
/// keep old names such as `US/Central` in a package that is not installed.
fn find_zone(name: &str) -> Result<TimeZone, Error> {
    let zone = TimeZone::get(name).or_else(|_| TimeZoneDatabase::bundled().get(name));
    zone.ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        Error::Invalid(format!(
            "the time zone {name:?} is unknown; give an IANA name such as \"Europe/Oslo\""
        ))
    })
}

/// The JSON form. serde's own errors do not name the field, so each has a reader that does.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {{"cron": "0 2 * * *"}}"#)]
struct Written {
    #[serde(deserialize_with = "read_cron")]
    cron: String,
    #[serde(default, deserialize_with = "read_time_zone")]
    time_zone: Option<String>,
    #[serde(default, deserialize_with = "read_missed")]
    missed: Missed,
    #[serde(default, deserialize_with = "read_grace", skip_serializing_if = "Option::is_none")]
    grace: Option<SignedDuration>,
    #[serde(default, deserialize_with = "read_spread", skip_serializing_if = "Option::is_none")]
    spread: Option<SignedDuration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data: Option<Box<RawValue>>,
}

fn read_cron<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    read(input, r#"`cron` must be a string such as "0 2 * * *""#)
}

fn read_time_zone<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    read(input, r#"`time_zone` must be a name such as "Europe/Oslo", or be left out"#).map(Some)
}

fn read_missed<'de, D: Deserializer<'de>>(input: D) -> Result<Missed, D::Error> {
    read(input, r#"`missed` must be "latest", "all" or "skip", or be left out"#)
}

fn read_grace<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SignedDuration>, D::Error> {
    read(input, r#"`grace` must be hours, minutes or seconds, such as "90s" or "2h 30m""#)
}

fn read_spread<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SignedDuration>, D::Error> {
    read(input, r#"`spread` must be hours, minutes or seconds, such as "90s" or "2h 30m""#)
}

fn read<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
    rule: &str,
) -> Result<T, D::Error> {
    T::deserialize(input).map_err(|_| serde::de::Error::custom(rule))
}

impl TryFrom<Written> for Schedule {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self, Error> {
        StoredSchedule::try_from(written)?.0.checked()
    }
}

impl TryFrom<Written> for StoredSchedule {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self, Error> {
        let grace = written.grace.unwrap_or(GRACE);
        if grace.is_negative() {
            return Err(Error::Invalid(format!("grace is {grace:#}; it cannot be negative")));
        }
        let schedule = Schedule::read(&written.cron, written.time_zone.as_deref())?;
        let schedule = schedule.with_spread(written.spread.unwrap_or_default())?;
        let data = written.data.map(Arc::from);
        Ok(Self(Schedule { grace, missed: written.missed, data, ..schedule }))
    }
}

impl From<Schedule> for Written {
    fn from(Schedule { expression, zone_name, missed, grace, spread, data, .. }: Schedule) -> Self {
        let grace = Some(grace).filter(|&grace| grace != GRACE);
        let data = data.map(|data| (*data).to_owned());
        let spread = Some(spread).filter(|spread| !spread.is_zero());
        Self { cron: expression, time_zone: Some(zone_name), missed, grace, spread, data }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bad_expression_an_impossible_date_and_an_unknown_zone_are_refused() {
        for cron in ["", "* * * *", "61 * * * *", "*/0 * * * *", "@reboot", "0 0 0 1 1 * * *", "é"]
        {
            let error = Schedule::new(cron).unwrap_err().to_string();
            assert!(error.contains(&format!("{cron:?} is not valid")), "{error}");
        }
        assert!(Schedule::new("0 0 31 2 *").unwrap_err().to_string().contains("no date matches"));
        for zone in ["Mars/Olympus", "", "Etc/Unknown", "+02:00"] {
            let error = Schedule::new("@daily").unwrap().time_zone(zone).unwrap_err();
            assert!(error.to_string().contains(&format!("{zone:?} is unknown")), "{error}");
        }
    }

    #[test]
    fn five_fields_six_fields_and_nicknames_are_read() {
        let start: Timestamp = "2026-01-01T00:00:00.5Z".parse().unwrap();
        let next = |cron| Schedule::new(cron).unwrap().next_after(start).unwrap().to_string();
        assert_eq!(next("15 9 * * MON"), "2026-01-05T09:15:00Z");
        assert_eq!(next("*/10 * * * * *"), "2026-01-01T00:00:10Z");
        assert_eq!(next("@daily"), "2026-01-02T00:00:00Z");
        assert_eq!(next("0 0 29 2 *"), "2028-02-29T00:00:00Z");
        assert_eq!(next("0 0 L * *"), "2026-01-31T00:00:00Z");
    }

    #[test]
    fn the_json_form_reads_back_and_refuses_a_typo() {
        let read = serde_json::from_value::<Schedule>;
        let full =
            json!({"cron": "@daily", "time_zone": "Asia/Tokyo", "missed": "skip", "grace": "PT5M"});
        assert_eq!(serde_json::to_value(read(full.clone()).unwrap()).unwrap(), full);
        assert_eq!(read(json!({"cron": "@daily", "grace": "10m"})).unwrap().grace.as_mins(), 10);
        let refusal = |config| read(config).unwrap_err().to_string();
        assert!(refusal(json!({"cron": "@daily", "timezone": "UTC"})).contains("`timezone`"));
        assert!(refusal(json!({"cron": "@daily", "grace": "-1s"})).contains("negative"));
    }

    #[test]
    fn data_is_kept_as_written_left_out_when_absent_and_not_shown() {
        let text = |schedule: &Schedule| serde_json::to_string(schedule).unwrap();
        let daily = || Schedule::new("@daily").unwrap();
        let plain = r#"{"cron":"@daily","time_zone":"UTC","missed":"latest"}"#;
        assert_eq!(text(&daily()), plain);
        assert_eq!(text(&daily().data(1).unwrap().data(None::<u8>).unwrap()), plain);

        let full = plain.replace('}', r#","data":["secret",0.12345678901234567890123]}"#);
        let read: Schedule = serde_json::from_str(&full).unwrap();
        assert_eq!(text(&read), full);
        assert!(!format!("{read:?}").contains("secret"));
        let from_value: Schedule =
            serde_json::from_value(json!({"cron": "@daily", "data": [1]})).unwrap();
        assert_eq!(text(&from_value), text(&daily().data([1]).unwrap()));

        let not_json = std::collections::BTreeMap::from([((1, 2), 3)]);
        assert!(daily().data(not_json).unwrap_err().to_string().contains("does not serialize"));
    }

    #[test]
    fn a_spread_is_even_and_each_key_keeps_its_delay() {
        let schedule: Schedule =
            serde_json::from_value(json!({"cron": "@daily", "spread": "100s"})).unwrap();
        let mut counts = [0; 100];
        (0..10_000).for_each(|n| {
            counts[schedule.delay_of(&format!("tenant-{n}")).as_secs() as usize] += 1
        });
        assert!(counts.iter().all(|count| (60..140).contains(count)), "{counts:?}");
        assert_eq!(
            ["", "acme", "globex"].map(|key| schedule.delay_of(key).as_secs()),
            [39, 68, 87]
        );
        assert_eq!(Schedule::new("@daily").unwrap().delay_of("acme"), Duration::ZERO);
        for spread in [json!("-1s"), json!("745h"), json!(60)] {
            let refusal =
                serde_json::from_value::<Schedule>(json!({"cron": "@daily", "spread": spread}));
            assert!(refusal.unwrap_err().to_string().contains("spread"));
        }
    }

    #[test]
    fn time_zones_are_known_without_the_systems_files() {
        assert!(jiff::tz::TimeZoneDatabase::bundled().get("America/New_York").is_ok());
    }
}
