//! What is stored of a cursor's bad rows. src/schema/sql/copies.sql has the states.

use std::collections::{BTreeSet, HashMap};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio_postgres::Row;

use super::suspects::Suspects;
use crate::cursor::deliver::fetched::Fetched;
use crate::cursor::executor::is_data_exception;
use crate::pg::{Params, quote};
use crate::worker::step::Reader;
use crate::{BoxError, Tick};

#[derive(Default, Deserialize)]
pub(super) struct Stored {
    pub(super) suspects: Option<Suspects>,
    /// Whether the row has lost a holder since its checkpoint was saved.
    pub(super) follows_crash: bool,
    pub(super) was_rewound: bool,
    /// How many copies were set aside after tries at them.
    pub(super) given_up: u32,
    pub(super) copies: usize,
    pub(super) lanes: BTreeSet<String>,
}

/// A row to set aside. One with no reason waits behind another.
#[derive(Serialize)]
pub(super) struct NewCopy {
    pub(super) id: i64,
    pub(super) json: String,
    pub(super) lane: String,
    pub(super) reason: Option<String>,
    pub(super) failures: u32,
    pub(super) crashes: u32,
}

async fn call(
    tick: &Tick,
    function: &str,
    arguments: &str,
    params: &Params,
) -> Result<Row, BoxError> {
    let (schema, token) = (quote(tick.schema()), tick.claim.token());
    let sql = format!("SELECT {schema}.{function}({token}{arguments})");
    Reader::default().query_one(tick, &sql, params).await
}

pub(super) async fn read(tick: &Tick) -> Result<Stored, BoxError> {
    let row = call(tick, "_read_bad_rows", "", &Params::default()).await?;
    Ok(serde_json::from_str(row.try_get(0)?)?)
}

pub(super) async fn note_suspects(
    tick: &Tick,
    suspects: Option<&Suspects>,
) -> Result<(), BoxError> {
    let arguments = suspects.map_or(", NULL, 0, 0, 0".into(), |suspects| {
        let Suspects { first_id, count, failures, crashes, .. } = suspects;
        format!(", '{first_id}', {count}, {failures}, {crashes}")
    });
    call(tick, "_note_suspects", &arguments, &Params::default()).await.map(drop)
}

/// Returns the id by which a batch sets them aside.
pub(super) async fn stage(tick: &Tick, mut copies: Vec<NewCopy>) -> Result<i64, BoxError> {
    let send = async |copies: &[NewCopy]| {
        let mut params = Params::default();
        params.add(serde_json::to_string(copies)?);
        Ok(call(tick, "_stage_copies", ", $1", &params).await?.try_get(0)?)
    };
    match send(&copies).await {
        // The database's encoding lacks a character of a reason.
        Err(error) if is_data_exception(&error) => {
            let reasons = copies.iter_mut().filter_map(|copy| copy.reason.as_mut());
            reasons.for_each(|reason| *reason = reason.escape_default().to_string());
            send(&copies).await
        }
        sent => sent,
    }
}

/// The row in the body of a copy.
pub(crate) fn read_copy<T: DeserializeOwned>(body: &RawValue) -> Result<Fetched<T>, BoxError> {
    #[derive(Deserialize)]
    struct Body {
        id: i64,
        row: String,
    }
    let Body { id, row } = serde_json::from_str(body.get())?;
    Ok(Fetched::from_json(id, row))
}

/// A text that is the same for rows that must stay in order: those with equal values in the shard column.
pub(super) fn lane(id: i64, json: &str, shard_column: Option<&str>) -> Result<String, BoxError> {
    let Some(column) = shard_column else { return Ok(format!("row {id}")) };
    let fields: HashMap<String, &RawValue> = serde_json::from_str(json)?;
    let value = fields.get(column).map_or("null", |value| value.get());
    let is_fraction = !value.starts_with('"') && value.contains('.');
    Ok(if is_fraction { value.trim_end_matches('0').trim_end_matches('.') } else { value }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_share_a_lane() {
        let lanes = ["10", "10.00", "10.50", r#""1.0""#]
            .map(|value| lane(1, &format!(r#"{{"id": 1, "by": {value}}}"#), Some("by")).unwrap());
        assert_eq!(lanes, ["10", "10", "10.5", r#""1.0""#]);
    }
}
