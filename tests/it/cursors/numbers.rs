//! Numbers arrive as the table holds them.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

/// The first row that a cursor with this config delivers, after `setup` has run.
async fn first_row<T>(setup: &str, config: &str) -> T
where
    T: DeserializeOwned + Clone + Send + Sync + 'static,
{
    let (db, sql) = database().await;
    sql.batch_execute(&setup.replace("{database}", db.name())).await.unwrap();
    let (sender, mut rows) = tokio::sync::mpsc::unbounded_channel();
    let worker = cursor::worker(move |batch: Batch<T>| {
        let _ = sender.send(batch.rows()[0].clone());
        async { Ok(()) }
    });
    let fleet = replica(db.url(), "a", LONG).worker("follow", worker).start().await.unwrap();
    let declare =
        "INSERT INTO pgfleet.worker (kind, key, config) VALUES ('follow', 'x', $1::text::jsonb)";
    sql.execute(declare, &[&config]).await.unwrap();
    let row = within("a row", rows.recv()).await.unwrap();
    fleet.shutdown().await.unwrap();
    row
}

const EVERY_ROW: &str = r#"{"follow": "event"}"#;

const NUMBERS: &str = r#"
    CREATE TYPE priced AS (amount numeric, rate float8);
    ALTER TABLE event ADD amount numeric DEFAULT 99999999999999.99, ADD price numeric DEFAULT 12.50,
        ADD rate float8 DEFAULT 1.8490118386202958, ADD huge numeric DEFAULT 1e400,
        ADD odd float8[] DEFAULT '{NaN,Infinity,-Infinity}',
        ADD pairs priced[] DEFAULT ARRAY[(0.12345678901234567891, 1.8490118386202958)::priced],
        ADD binary_json jsonb DEFAULT '{"a": [{"b": 18446744073709551617}, 7]}',
        ADD text_json json DEFAULT ' [ 1.00000000000000000001E2 , 25e-1 ] ';
    INSERT INTO event DEFAULT VALUES"#;

#[tokio::test]
async fn a_value_holds_each_number_exactly_or_as_its_digits_at_any_depth() {
    let row: Value = first_row(NUMBERS, EVERY_ROW).await;
    assert_eq!(row["amount"], "99999999999999.99");
    assert_eq!(row["price"], 12.5);
    assert_eq!(row["rate"], 1.8490118386202958);
    assert_eq!(row["huge"], format!("1{}", "0".repeat(400)));
    assert_eq!(row["odd"], json!(["NaN", "Infinity", "-Infinity"]));
    let pair = json!({"amount": "0.12345678901234567891", "rate": 1.8490118386202958});
    assert_eq!(row["pairs"], json!([pair]));
    assert_eq!(row["binary_json"], json!({"a": [{"b": "18446744073709551617"}, 7]}));
    assert_eq!(row["text_json"], json!(["1.00000000000000000001E2", 2.5]));
}

#[tokio::test]
async fn a_string_field_gets_the_digits_and_a_float_field_the_nearest_value() {
    #[derive(Clone, Deserialize)]
    struct Row {
        amount: f64,
        price: Option<String>,
        odd: [f64; 3],
        pairs: Vec<Pair>,
    }
    #[derive(Clone, Deserialize)]
    struct Pair {
        amount: String,
        rate: f64,
    }
    let row: Row = first_row(NUMBERS, EVERY_ROW).await;
    assert_eq!(row.amount, "99999999999999.99".parse::<f64>().unwrap());
    assert_eq!(row.price.unwrap(), "12.50");
    assert_eq!(format!("{:?}", row.odd), "[NaN, inf, -inf]");
    assert_eq!(row.pairs[0].amount, "0.12345678901234567891");
    assert_eq!(row.pairs[0].rate, 1.8490118386202958);
}

#[tokio::test]
async fn a_low_extra_float_digits_rounds_nothing() {
    let setup = "ALTER DATABASE {database} SET extra_float_digits = -3;
        ALTER TABLE event ADD rate float8 DEFAULT 0.30000000000000004, ADD small real DEFAULT 1.2345678;
        INSERT INTO event DEFAULT VALUES";
    let row: Value = first_row(setup, EVERY_ROW).await;
    assert_eq!((&row["rate"], &row["small"]), (&json!(0.30000000000000004), &json!(1.2345678)));
}

#[tokio::test]
async fn a_number_in_a_filter_is_not_rounded() {
    let setup = "ALTER TABLE event ADD account numeric;
        INSERT INTO event (account) VALUES (1e20), (100000000000000000001)";
    let config = r#"{"follow": "event", "filter": {"account": 100000000000000000001}}"#;
    assert_eq!(first_row::<Value>(setup, config).await["id"], 2);
}
