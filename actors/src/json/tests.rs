use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{from_str, to_string};

#[test]
fn every_float_is_read_back_from_its_shortest_text() {
    let mut random = StdRng::seed_from_u64(1);
    let floats = (0..20_000).map(|_| f64::from_bits(random.random()));
    for float in floats.filter(|float| float.is_finite()) {
        let text = json!([float]).to_string();
        assert_eq!(from_str::<[f64; 1]>(&text).unwrap(), [float]);
        assert_eq!(from_str::<Value>(&text).unwrap(), json!([float]));
    }
}

#[test]
fn a_large_float_is_written_with_its_point() {
    let floats = (1e16, -1.2345678901234568e17, 1.5e-7, 1e13_f32, 0.1_f32);
    let text = "[10000000000000000.0,-123456789012345680.0,1.5e-7,10000000000000.0,0.1]";
    assert_eq!(to_string(&floats).unwrap(), text);
}

#[test]
fn a_value_gets_a_string_exactly_when_a_float_would_change_the_number() {
    for kept in ["0.1", "-0.0", "0.000", "12.50", "1E2", "100000000000000000000", "5e-324"] {
        assert_eq!(from_str::<Value>(kept).unwrap(), kept.parse::<f64>().unwrap(), "{kept}");
    }
    let changed =
        ["9007199254740993.0", "-9223372036854775809", "1e-400", "1e99999999999999999999"];
    for text in changed {
        assert_eq!(from_str::<Value>(text).unwrap(), text);
    }
    let limits = json!([u64::MAX, i64::MIN, 0]);
    assert_eq!(from_str::<Value>(&limits.to_string()).unwrap(), limits);
}

#[test]
fn a_decimal_type_gets_the_digits_even_if_a_float_could_hold_them() {
    /// Asks for any value, as the decimal crates do.
    #[derive(Debug, PartialEq)]
    struct Decimal(String);
    struct Digits;
    impl serde::de::Visitor<'_> for Digits {
        type Value = Decimal;
        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("digits")
        }
        fn visit_str<E>(self, digits: &str) -> Result<Decimal, E> {
            Ok(Decimal(digits.to_owned()))
        }
    }
    impl<'de> Deserialize<'de> for Decimal {
        fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            from.deserialize_any(Digits)
        }
    }
    assert_eq!(from_str::<[Decimal; 1]>("[0.10]").unwrap(), [Decimal("0.10".to_owned())]);
}

#[test]
fn every_shape_of_type_is_read_as_serde_json_reads_it() {
    #[derive(Debug, Deserialize)]
    #[expect(dead_code, reason = "the fields are compared through Debug")]
    enum Shape {
        Unit,
        Newtype(Option<f32>),
        Tuple(u128, char),
        Struct { by_number: BTreeMap<i32, bool>, raw: Box<RawValue>, nothing: () },
        Tagged(Tagged),
    }
    #[derive(Debug, Deserialize)]
    #[serde(tag = "type")]
    #[expect(dead_code, reason = "the fields are compared through Debug")]
    enum Tagged {
        Paid { amount: f64, note: String },
    }
    let text = r#"["Unit", {"Newtype": 1.5}, {"Newtype": null}, {"Tuple": [18446744073709551616, "\u00e9"]},
        {"Struct": {"by_number": {"-7": true}, "raw": [1.0, {}], "nothing": null, "skipped": [1e999]}},
        {"Tagged": {"amount": 2.25, "type": "Paid", "note": "a\"b"}}]"#;
    let (ours, theirs) = (from_str::<Vec<Shape>>(text), serde_json::from_str::<Vec<Shape>>(text));
    assert_eq!(format!("{:?}", ours.unwrap()), format!("{:?}", theirs.unwrap()));
}

#[test]
fn what_does_not_fit_is_an_error_that_says_where_and_quotes_no_value() {
    #[derive(Debug, Deserialize)]
    #[serde(try_from = "String")]
    struct Link;
    impl TryFrom<String> for Link {
        type Error = String;
        fn try_from(text: String) -> Result<Self, String> {
            Err(format!("{text:?}, or {}, has no scheme", text.to_uppercase()))
        }
    }
    fn error<T: serde::de::DeserializeOwned>(text: &str) -> String {
        from_str::<T>(text).err().unwrap().to_string()
    }
    assert_eq!(
        error::<Vec<Vec<u8>>>(r#"[[1], [2, "a\", expected b"]]"#),
        "field `[1][1]`: invalid type: string, expected u8"
    );
    assert_eq!(error::<u8>("4242"), "invalid value: integer, expected u8");
    assert_eq!(error::<f64>(r#""0.5""#), "invalid type: string, expected f64");
    assert_eq!(error::<[Link; 1]>(r#"["a b\nc"]"#), "field `[0]`: *** or *** has no scheme");
    assert_eq!(
        error::<BTreeMap<String, bool>>(r#"{"ann@a.test": 1.5}"#),
        "field `***`: invalid type: floating point, expected a boolean"
    );
    assert!(from_str::<f64>("1e400").unwrap_err().to_string().contains("too large"));
    assert!(from_str::<f32>("1e39").is_err());
    let deep = "[".repeat(5_000) + &"]".repeat(5_000);
    assert!(from_str::<Value>(&deep).unwrap_err().to_string().contains("128 levels"));
}
