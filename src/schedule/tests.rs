//! Expressions and configs as people write them.

use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::Schedule;

/// The first `count` firings after `from`.
fn firings(schedule: &Schedule, from: &str, count: usize) -> Vec<Timestamp> {
    let first = schedule.next_after(from.parse().unwrap());
    std::iter::successors(first, |&time| schedule.next_after(time)).take(count).collect()
}

fn read(config: Value) -> Result<Schedule, String> {
    serde_json::from_str(&config.to_string()).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_same_firings(cases: &[(&str, &str)]) {
    let of = |cron| firings(&Schedule::new(cron).unwrap(), "2026-01-01T00:00Z", 40);
    for (short, spelled_out) in cases {
        assert_eq!(of(short), of(spelled_out), "{short}");
    }
}

#[test]
fn a_step_from_a_number_runs_to_the_end_of_its_field() {
    assert_same_firings(&[
        ("0/15 * * * *", "0,15,30,45 * * * *"),
        ("5/15 * * * *", "5,20,35,50 * * * *"),
        ("1,50/4 20/2 * * *", "1,50,54,58 20,22 * * *"),
        ("10/20 0 0 1/10 feb/5 ?", "10,30,50 0 0 1,11,21,31 2,7,12 *"),
        ("0 0 * * MON/2", "0 0 * * 1,3,5"),
        ("0 0 * * 7/3", "0 0 * * 0,3,6"),
    ]);
}

#[test]
fn a_range_may_wrap_around_the_end_of_its_field() {
    assert_same_firings(&[
        ("0 9 * * FRI-MON", "0 9 * * 5,6,0,1"),
        ("0 9 * * 6-0", "0 9 * * 6,0"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * fri-tue/2", "0 9 * * 5,0,2"),
        ("0 9 1-7 * +SAT-MON", "0 9 1-7 * +6,0,1"),
        ("0 22-2 * * *", "0 22,23,0,1,2 * * *"),
        ("0 21-4/2 * * *", "0 21,23,1,3 * * *"),
        ("0 22-1/5 * * *", "0 22 * * *"),
        ("58-1 0 30-2 NOV-FEB *", "58,59,0,1 0 30,31,1,2 11,12,1,2 *"),
    ]);
}

#[test]
fn a_seventh_field_names_the_years() {
    let years = |cron| -> Vec<_> {
        let found = firings(&Schedule::new(cron).unwrap(), "2026-06-01T00:00Z", 3);
        found.iter().map(|time| time.strftime("%Y").to_string()).collect()
    };
    assert_eq!(years("0 0 0 1 1 ? *"), ["2027", "2028", "2029"]);
    assert_eq!(years("0 0 0 1 1 ? 2030,2040"), ["2030", "2040"]);
    assert_eq!(years("0 0 0 1 1 ? 2031/10"), ["2031", "2041", "2051"]);
    // A row whose last year is over must still load.
    assert_eq!(years("0 0 0 1 1 ? 2020-2022"), [""; 0]);
}

#[test]
fn the_expression_may_begin_with_its_zone() {
    let midnight = ["2026-01-01T20:30Z".parse::<Timestamp>().unwrap()];
    for config in [
        json!({"cron": "CRON_TZ=Asia/Tehran 0 0 * * *"}),
        json!({"cron": " TZ=Asia/Tehran\t@daily"}),
        json!({"cron": "TZ=Asia/Tehran 0 0 * * *", "time_zone": "asia/tehran"}),
    ] {
        let schedule = read(config).unwrap();
        assert_eq!(firings(&schedule, "2026-01-01T00:00Z", 1), midnight);
        let read_back = read(serde_json::to_value(schedule).unwrap()).unwrap();
        assert_eq!(firings(&read_back, "2026-01-01T00:00Z", 1), midnight);
    }
    for zone in ["UTC", "Europe/Oslo"] {
        let cron = "CRON_TZ=Asia/Tehran 0 0 * * *";
        let stored = read(json!({"cron": cron, "time_zone": zone})).unwrap_err();
        let built = Schedule::new(cron).unwrap().time_zone(zone).unwrap_err().to_string();
        for error in [stored, built] {
            assert!(error.contains("Asia/Tehran") && error.contains(zone), "{error}");
        }
    }
}

#[test]
fn a_refused_expression_names_the_field_and_what_to_write() {
    for (cron, parts) in [
        ("@every 15m", ["`*/15 * * * *`", "poll_rate"]),
        ("@every 2h", ["`0 */2 * * *`", "poll_rate"]),
        ("@every 90m", ["@every", "poll_rate"]),
        ("@reboot", ["@daily", "@hourly"]),
        ("60 * * * * *", ["second field", "0 to 59"]),
        ("60 * * * *", ["minute field", "0 to 59"]),
        ("*/0 * * * *", ["minute field", "step of 1 or more"]),
        ("0 24 * * *", ["hour field", "0 to 23"]),
        ("0 25-2 * * *", ["hour field", "0 to 23"]),
        ("0 0 0 * *", ["day of month field", "1 to 31"]),
        ("0 0 1 13/2 *", ["month field", "1 to 12"]),
        ("0 0 * * MONDAY", ["day of week field", "SUN to SAT"]),
        ("0 0 * * 8", ["day of week field", "0 to 7"]),
        ("0 0 0 1 1 * 2040-2030", ["year field", "1970 to"]),
        ("0 0 0 1 1 * 30", ["year field", "1970 to"]),
        ("0 12 * * ? *", ["month field", "seconds come first"]),
        ("* * * *", ["4 fields", "minute, hour"]),
        ("TZ=Mars/Olympus @daily", ["Mars/Olympus", "IANA"]),
    ] {
        let error = Schedule::new(cron).unwrap_err().to_string();
        assert!(parts.iter().all(|part| error.contains(part)), "{parts:?} is not in {error}");
    }
}

#[test]
fn a_refused_config_names_the_field_and_what_to_write() {
    for (config, parts) in [
        (json!({"cron": "@daily", "missed": null}), ["`missed`", "\"latest\""]),
        (json!({"cron": "@daily", "missed": "ALL"}), ["`missed`", "\"all\""]),
        (json!({"cron": "@daily", "time_zone": null}), ["`time_zone`", "Europe/Oslo"]),
        (json!({"cron": "@daily", "grace": 90}), ["`grace`", "\"90s\""]),
        (json!({"cron": "@daily", "grace": "1d"}), ["`grace`", "hours"]),
        (json!({"cron": 5}), ["`cron`", "0 2 * * *"]),
        (json!("@daily"), ["object", "\"cron\""]),
    ] {
        let error = read(config).unwrap_err();
        assert!(parts.iter().all(|part| error.contains(part)), "{parts:?} is not in {error}");
    }
    assert!(read(json!({"cron": "@daily", "grace": null})).is_ok());
}

/// Each example in the manual's table of clock changes must behave as its row says.
#[test]
fn clock_changes_go_as_the_manual_says() {
    let manual = include_str!("../../docs/schedules.md");
    let examples = |row: &str| -> Vec<_> {
        let line = manual.lines().find(|line| line.starts_with(row)).unwrap();
        line.split('`').skip(1).step_by(2).filter(|code| code.contains(' ')).collect()
    };
    // 01:30 comes twice in New York on this night, and 02:30 does not come on the other.
    let fires_at = |cron, time: &str| {
        let schedule = Schedule::new(cron).unwrap().time_zone("America/New_York").unwrap();
        let time: Timestamp = time.parse().unwrap();
        schedule.next_after(Timestamp::from_second(time.as_second() - 1).unwrap()) == Some(time)
    };
    let (times_of_day, intervals) = (examples("| Times of day"), examples("| Intervals"));
    assert!(times_of_day.contains(&"30 0-23/1 * * *") && !intervals.is_empty());
    for (crons, is_interval) in [(times_of_day, false), (intervals, true)] {
        for cron in crons {
            assert!(fires_at(cron, "2026-11-01T01:30-04:00"), "{cron}");
            assert_eq!(fires_at(cron, "2026-11-01T01:30-05:00"), is_interval, "{cron}");
            assert_eq!(fires_at(cron, "2026-03-08T03:00-04:00"), !is_interval, "{cron}");
        }
    }
}

/// An expression of five to seven fields, of which about a fifth are valid.
fn random_expression(rng: &mut StdRng) -> String {
    let numbers = ["0", "1", "2", "3", "5", "6", "7", "07", "12", "23", "31", "59"];
    let fields = *[5, 5, 6, 6, 7].choose(rng).unwrap();
    let mut field = |index: usize| {
        let (names, special): (&[&str], &[&str]) = match index + usize::from(fields == 5) {
            3 => (&numbers, &["?", "L", "LW", "15W", "?/2"]),
            4 => (&["JAN", "mar", "DEC", "2"], &["*"]),
            5 => (&["SUN", "mon", "FRI", "ſat"], &["?", "5L", "MON#2", "1-3#1", "+MON", "+0-6/2"]),
            6 => (&["2026", "2030", "5000", "65535"], &["*"]),
            _ => (&numbers, &["*"]),
        };
        let mut entry = |_| {
            let mut value = || *[names, &numbers].choose(rng).unwrap().choose(rng).unwrap();
            let (from, to) = (value(), value());
            let step = ["1", "2", "7", "90", "65535"].choose(rng).unwrap();
            match rng.random_range(0..12) {
                0..3 => from.to_owned(),
                3 | 4 => format!("{from}-{to}"),
                5 => format!("{from}-{to}/{step}"),
                6 => format!("*/{step}"),
                7 => format!("{from}/{step}"),
                8 => (*special.choose(rng).unwrap()).to_owned(),
                _ => "*".to_owned(),
            }
        };
        let entries: Vec<_> = (0..2).map(&mut entry).collect();
        entries[..*[1, 1, 1, 2].choose(rng).unwrap()].join(",")
    };
    (0..fields).map(&mut field).collect::<Vec<_>>().join(" ")
}

/// The rows of format 1 were read by croner alone, with these options.
#[test]
fn a_stored_expression_keeps_its_meaning() {
    let old =
        CronParser::builder().year(Year::Disallowed).fixed_time_rule(FixedTimeRule::NoWildcard);
    let zone = TimeZone::get("America/New_York").unwrap();
    let (mut rng, mut compared) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..8000 {
        let cron = random_expression(&mut rng);
        let Ok(old) = old.build().parse(&cron) else { continue };
        let old_next = |time: Timestamp| {
            let found = old.find_next_occurrence(&time.to_zoned_datetime(zone.clone()), false);
            found.ok().map(|firing| firing.timestamp())
        };
        if old_next(Timestamp::UNIX_EPOCH).is_none() {
            continue;
        }
        let new = Schedule::read(&cron, Some("America/New_York")).unwrap();
        // Just before each of a year's clock changes.
        for from in ["2026-03-08T06:59:58Z", "2026-11-01T05:59:58Z"] {
            let expected = std::iter::successors(old_next(from.parse().unwrap()), |&t| old_next(t));
            assert_eq!(firings(&new, from, 6), expected.take(6).collect::<Vec<_>>(), "{cron}");
        }
        assert_eq!(serde_json::to_value(new).unwrap()["cron"], cron.as_str());
        compared += 1;
    }
    assert!(compared > 500, "only {compared} expressions were valid");
}

#[test]
fn any_text_is_refused_without_control_characters_or_fires_in_order() {
    let marks = [
        "/",
        "-",
        ",",
        "#",
        "+",
        "?",
        "L",
        "W",
        " ",
        "\n",
        "\u{1b}",
        "\0",
        "é",
        "ß",
        "@",
        "=",
        "0",
        "99999999999999999999",
    ];
    let prefixes =
        ["", "", "", "", "TZ=", "CRON_TZ=Asia/Tehran ", "@every ", "@every 0s", "@every -"];
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..4000 {
        let mut characters: Vec<_> = random_expression(&mut rng).chars().collect();
        for _ in 0..rng.random_range(0..3) {
            let at = rng.random_range(0..characters.len());
            let replaced = at..rng.random_range(at..=characters.len()).min(at + 2);
            characters.splice(replaced, marks.choose(&mut rng).unwrap().chars());
        }
        let cron = prefixes.choose(&mut rng).unwrap().to_string() + &String::from_iter(characters);
        match Schedule::new(&cron) {
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{cron:?}"),
            Ok(schedule) => {
                for time in [Timestamp::MIN, Timestamp::UNIX_EPOCH, Timestamp::MAX] {
                    assert!(schedule.next_after(time).is_none_or(|next| next > time), "{cron:?}");
                }
            }
        }
    }
}

#[test]
fn a_spelling_that_misleads_is_refused_with_what_to_write() {
    for (cron, parts) in [
        ("*/90 * * * *", ["`0 * * * *`", "poll_rate"]),
        ("0 */36 * * *", ["`0 0 * * *`", "every 36 hours"]),
        ("*/120 * * * *", ["`0 * * * *`", "`0 */2 * * *`"]),
        ("*/45 * * * *", ["`0,45 * * * *`", "every 45 minutes"]),
        ("1,10-50/90 * * * * *", ["`1,10 * * * * *`", "every 90 seconds"]),
        ("0 0 */30 * *", ["`0 0 1,31 * *`", "every 30 days"]),
        ("0 0 9 ? * 2-6", ["`0 0 9 ? * MON-FRI`", "`0 0 9 ? * TUE-SAT`"]),
        ("0 15 10 ? * 6L", ["`0 15 10 ? * FRI#L`", "`0 15 10 ? * SAT#L`"]),
        ("0 0 9 * * 1#2,7 *", ["`0 0 9 * * SUN#2,SAT *`", "`0 0 9 * * MON#2,SUN *`"]),
        ("0 0 1-7 * */7", ["`0 0 1-7 * +*/7`", "`0 0 1-7 * SUN-SAT/7`"]),
        ("0 0 */2 * MON", ["`0 0 */2 * +MON`", "`0 0 1-31/2 * MON`"]),
        ("TZ=localtime @daily", ["each host", "Europe/Oslo"]),
    ] {
        let errors = [Schedule::new(cron).map_err(|e| e.to_string()), read(json!({"cron": cron}))];
        for error in errors.map(|schedule| schedule.expect_err(cron)) {
            assert!(parts.iter().all(|part| error.contains(part)), "{parts:?} is not in {error}");
            for advice in error.split('`').skip(1).step_by(2) {
                assert!(Schedule::new(advice).is_ok(), "{advice}");
            }
        }
    }
    assert!(Schedule::new("@daily").unwrap().time_zone("LocalTime").is_err());
    for cron in [
        "*/7 * * * *",
        "*/60 */24 * * *",
        "0-59/45 * * * *",
        "0 9 ? * 2-6",
        "0 0 9 * * 2-6",
        "0 0 9 ? * 0,6",
        "0 0 9 ? * 1-7",
        "0 0 9 ? * MON#2",
        "0 0 9 ? * */2",
        "0 0 1,15 * MON",
        "0 0 */2 * *",
        "0 0 */1 * */1",
    ] {
        assert!(Schedule::new(cron).is_ok(), "{cron}");
    }
}

/// A stored row is respelled by the advice, so one piece of that must name the times that it has.
#[test]
fn a_refusal_offers_a_spelling_with_the_same_times() {
    let (mut rng, mut compared) = (StdRng::seed_from_u64(3), 0);
    for _ in 0..2500 {
        let cron = random_expression(&mut rng);
        let Ok(stored) = Schedule::read(&cron, None) else { continue };
        let Err(error) = stored.check_spelling().map_err(|error| error.to_string()) else {
            continue;
        };
        let times = |schedule: &Schedule| firings(schedule, "2026-01-01T00:00Z", 8);
        let mut advice = error.split('`').skip(1).step_by(2);
        let is_same =
            |advice| Schedule::read(advice, None).is_ok_and(|new| times(&new) == times(&stored));
        assert!(advice.any(is_same), "{error}");
        compared += 1;
    }
    assert!(compared > 200, "only {compared} expressions were refused");
}
