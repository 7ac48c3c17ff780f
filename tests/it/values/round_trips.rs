//! What goes into a config, a checkpoint, mail or a reply is what comes out.

use std::fmt::Debug;

use pgfleet::testing::TestInstance;
use pgfleet::{Ask, Declare, Suspend, Tell, Tick};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::support::cli;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, job, until};
use crate::support::wait::within;

/// Asserts that the two are alike as far as `Debug` shows, which is every bit of a float.
fn assert_same<T: Debug>(way: &str, arrived: &[T], expected: &[T]) {
    assert_eq!(arrived.len(), expected.len(), "{way}");
    for (arrived, expected) in arrived.iter().zip(expected) {
        assert_eq!(format!("{arrived:?}"), format!("{expected:?}"), "{way}");
    }
}

/// Sends a list each way that a value can go, and asserts that it arrives as `expected`.
async fn check<T>(sent: &impl Serialize, expected: &[T])
where
    T: DeserializeOwned + Debug + Send + 'static,
{
    let db = TestDb::new().await;
    let mut holder = Holder::start(replica(db.url(), "a", LONG)).await;
    holder.fleet.send(job("x").config(sent)).await.unwrap();
    let tick = holder.tick().await;
    let check = |way, arrived: Vec<T>| assert_same(way, &arrived, expected);
    check("config", tick.config().unwrap());

    let answer = async {
        let mail = within("mail", tick.receive::<Vec<T>>()).await.unwrap();
        assert_same("mail", mail.body(), expected);
        mail.reply(sent).await.unwrap();
    };
    let (reply, ()) = tokio::join!(holder.fleet.ask(Ask::new("job", "x", sent)), answer);
    check("reply", reply.unwrap());

    let tx = tick.transaction().await.unwrap();
    tx.save_checkpoint(sent).await.unwrap();
    check("checkpoint in its transaction", tx.checkpoint().await.unwrap().unwrap());
    tx.commit().await.unwrap();
    check("checkpoint", tick.checkpoint().await.unwrap().unwrap());

    let pool = sqlx::PgPool::connect(db.url()).await.unwrap();
    let mut tx = tick.sqlx_transaction(&pool).await.unwrap();
    tx.save_checkpoint(sent).await.unwrap();
    check("checkpoint on sqlx", tx.checkpoint().await.unwrap().unwrap());

    let builder = replica(db.url(), "b", LONG).worker_fn("idle", |_: Tick| async { Ok(()) });
    let instance = TestInstance::claim(builder, Declare::new("idle", "x")).await.unwrap();
    instance.set_checkpoint(sent).await.unwrap();
    check("TestInstance", instance.checkpoint().await.unwrap().unwrap());
}

/// The edges, then any bits, then everyday fractions.
fn floats(each: usize) -> Vec<f64> {
    let mut random = StdRng::seed_from_u64(1);
    let edges = [0.9452706955539223, f64::MAX, f64::MIN, f64::MIN_POSITIVE, 5e-324, 0.0, 1.0];
    let mut floats = edges.to_vec();
    floats.extend([1e15, 1e16, 1e19, 1e23, -1e16, 2_f64.powi(53), 2_f64.powi(63), 2_f64.powi(64)]);
    floats.extend((0..each).map(|_| f64::from_bits(random.random())).filter(|x| x.is_finite()));
    floats.extend((0..each).map(|_| f64::from_bits(random.random_range(1..1 << 52))));
    floats.extend(
        (0..each).map(|_| random.random::<f64>() * 10_f64.powi(random.random_range(0..22))),
    );
    floats
}

/// Numbers of up to 40 digits on each side of the point, some with trailing zeros.
fn decimals(count: usize) -> Vec<String> {
    let mut random = StdRng::seed_from_u64(2);
    let mut digits = move || -> String {
        let length = random.random_range(0..40);
        (0..length).map(|_| random.random_range('0'..='9')).collect()
    };
    let signs = ["", "-"].iter().cycle().take(count);
    let drawn = signs.map(|sign| format!("{sign}7{}.{}0", digits(), digits()));
    ["99999999999999.99", "0.10", "9007199254740993.0"]
        .map(String::from)
        .into_iter()
        .chain(drawn)
        .collect()
}

fn as_numbers(digits: &[String]) -> Box<RawValue> {
    RawValue::from_string(format!("[{}]", digits.join(", "))).unwrap()
}

#[tokio::test]
async fn every_finite_float_comes_back_unchanged() {
    let floats = floats(600);
    check(&floats, &floats).await;
    let values: Vec<_> = floats.iter().map(|float| json!(float)).collect();
    check(&values, &values).await;
}

#[tokio::test]
async fn any_decimal_comes_back_unchanged() {
    let digits = decimals(1000);
    check(&as_numbers(&digits), &digits).await;

    // A `Value` has the number if a float has the same digits, and otherwise its text.
    let as_value = |digits: &String| {
        let float: f64 = digits.parse().unwrap();
        let is_same = float.to_string() == digits.trim_end_matches('0').trim_end_matches('.');
        if is_same { json!(float) } else { json!(digits) }
    };
    let values: Vec<_> = digits.iter().map(as_value).collect();
    assert_eq!(values[..2], [json!("99999999999999.99"), json!(0.1)]);
    check(&as_numbers(&digits), &values).await;
}

#[tokio::test]
async fn wide_integers_and_narrow_floats_come_back_unchanged() {
    let mut random = StdRng::seed_from_u64(3);
    let mut numbers = vec![(u64::MAX, i64::MIN, u128::MAX, i128::MIN, f32::MAX)];
    numbers.push((0, 0, 0, 0, 7.038531e-26));
    for _ in 0..500 {
        let (a, b, c, d, bits) = random.random();
        numbers.push((a, b, c, d, f32::from_bits(bits)));
    }
    numbers.retain(|numbers| numbers.4.is_finite());
    check(&numbers, &numbers).await;
}

/// serde reads such an enum's fields before it knows their types.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    Reading { level: f64, exact: Value },
}

#[tokio::test]
async fn nan_and_the_infinities_come_back_too() {
    let odd = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY]
        .map(|level| (Some(level), level as f32, Tagged::Reading { level, exact: json!(1) }));
    check(&odd, &odd).await;
}

#[tokio::test]
async fn negative_zero_comes_back_as_zero_because_postgres_has_no_other() {
    check(&[-0.0], &[0.0]).await;
}

#[tokio::test]
async fn a_float_in_a_tagged_enum_is_rounded_and_the_decimal_beside_it_is_not() {
    let sent =
        r#"[{"type": "Reading", "level": 0.33333333333333333333, "exact": 99999999999999.99}]"#;
    let expected = Tagged::Reading { level: 1.0 / 3.0, exact: json!("99999999999999.99") };
    check(&RawValue::from_string(sent.into()).unwrap(), &[expected]).await;
}

#[tokio::test]
async fn a_value_too_deep_to_read_back_is_refused_when_it_is_written() {
    let nested = |levels| (0..levels).fold(json!(1), |inner, _| json!([inner]));
    check(&nested(128), &[nested(127)]).await;

    let db = TestDb::new().await;
    let (holder, tick) = Holder::of_x(db.url()).await;
    let error = holder.fleet.send(Tell::new("job", "x", nested(129))).await.unwrap_err();
    assert!(error.to_string().contains("128 levels"), "{error}");
    let tx = tick.transaction().await.unwrap();
    tx.save_checkpoint(&nested(129)).await.unwrap_err();
}

#[tokio::test]
async fn a_config_that_differs_only_in_how_a_number_is_written_is_a_new_config() {
    let db = TestDb::new().await;
    let builder = replica(db.url(), "a", LONG).worker_fn("job", |tick: Tick| async move {
        let tx = tick.transaction().await?;
        tx.save_checkpoint(&tick.config::<u32>()?).await?;
        Ok(tx.commit().await?)
    });
    let (fleet, sql) = (builder.start().await.unwrap(), db.client().await);
    fleet.send(job("x").config(5.0)).await.unwrap();
    until(&sql, "EXISTS (SELECT FROM pgfleet.worker_state WHERE state = 'failing')").await;
    assert_eq!(fleet.send(job("x").config(5)).await, Ok(1));
    until(&sql, "EXISTS (SELECT FROM pgfleet.checkpoint)").await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_cli_changes_no_number() {
    let db = TestDb::new().await;
    let (url, sql) = (db.url(), db.client().await);
    let mut holder = Holder::start(replica(url, "a", LONG)).await;
    let mut digits = decimals(50);
    digits.extend(floats(20).iter().map(f64::to_string));
    let (word, printed) = (format!("[{}]", digits.join(",")), as_numbers(&digits));
    let shows = async |line: &str| {
        let out = cli::ok(url, line).await;
        assert!(out.contains(printed.get()), "{line}: {out}");
    };

    cli::ok(url, &format!("declare job x --config {word}")).await;
    let tick = holder.tick().await;
    assert_eq!(tick.config::<Vec<String>>().unwrap(), digits);
    shows("workers --kind job --json").await;

    cli::ok(url, &format!("tell job x {word}")).await;
    shows("mail list --bodies --json").await;
    let echo = async {
        for _ in ["told", "asked"] {
            let mail = within("mail", tick.receive::<Box<RawValue>>()).await.unwrap();
            assert_eq!(mail.body().get(), printed.get());
            mail.reply(mail.body()).await.unwrap();
        }
    };
    let ask = format!("ask job x {word}");
    tokio::join!(shows(&ask), echo);

    holder.fleet.send(Suspend::new("job", "x")).await.unwrap();
    until(&sql, "NOT EXISTS (SELECT FROM pgfleet.instance WHERE kind = 'job')").await;
    cli::ok(url, &format!("checkpoint set job x {word}")).await;
    shows("checkpoint get job x").await;
}
