//! Control messages as statements, for the library's connections and for the app's.

use std::time::Duration;

use pgfleet_actors::command::{Action, Command, Declaration};
use pgfleet_actors::row::Target;
use serde_json::json;
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use super::lane::Params;
use super::{Fields, Schema, first, micros};
use crate::Error;

/// Sends `command` as one statement through `query`, and returns how many rows it touched.
pub(crate) async fn apply<F>(
    schema: &Schema,
    command: &Command,
    query: impl FnOnce(String, Owned) -> F,
) -> Result<u64, Error>
where
    F: Future<Output = Result<Vec<Row>, Error>>,
{
    let (sql, params) = match command {
        Command::Declare { rows, exactly } => (
            format!("SELECT {schema}._declare($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"),
            declare(rows, exactly),
        ),
        Command::Act(selection, action) => {
            let (name, reason, amount) = match action {
                Action::Remove => ("remove", None, None),
                Action::Suspend(reason) => ("suspend", reason.clone(), None),
                Action::Resume(reason) => ("resume", reason.clone(), None),
                Action::SetPollRate(rate) => ("poll_rate", None, Some(micros(*rate))),
                Action::SetTarget(target) => ("target", None, limit(*target).map(i64::from)),
                Action::Wake => ("wake", None, None),
            };
            let params = Owned(vec![
                (Box::new(name), Type::TEXT),
                (Box::new(selection.kind.clone()), Type::TEXT),
                (Box::new(selection.key.clone()), Type::TEXT),
                (Box::new(reason), Type::TEXT),
                (Box::new(amount), Type::INT8),
            ]);
            (format!("SELECT {schema}._act($1, $2, $3, $4, $5)"), params)
        }
        Command::Move { kind, key, to } => {
            let names = [Some(kind.clone()), Some(key.clone()), to.clone()];
            let params = Owned(names.map(|name| (Box::new(name) as Value, Type::TEXT)).into());
            (format!("SELECT {schema}.move($1, $2, $3)::integer::bigint"), params)
        }
    };
    let answer = query(sql, params).await.map_err(|error| explain_refusal(command, error))?;
    let touched: Option<i64> = first(&answer)?.field(0)?;
    match (touched, command) {
        (None, Command::Act(selection, _)) if selection.must_exist => Err(Error::UnknownRow {
            kind: selection.kind.clone(),
            key: selection.key.clone().unwrap_or_default(),
        }),
        (touched, _) => Ok(touched.unwrap_or(0).unsigned_abs()),
    }
}

/// The SQL function `move` raises what the other commands return.
fn explain_refusal(command: &Command, error: Error) -> Error {
    let (Command::Move { kind, key, .. }, Error::Database { message, sqlstate }) =
        (command, &error)
    else {
        return error;
    };
    match (&**sqlstate, message.strip_prefix("pgfleet: ")) {
        ("P0002", Some(_)) => Error::UnknownRow { kind: kind.clone(), key: key.clone() },
        ("55000", Some(why)) => Error::Invalid(why.to_owned()),
        _ => error,
    }
}

pub(super) fn is_for_many_rows(command: &Command) -> bool {
    match command {
        Command::Declare { rows, exactly } => rows.len() > 1 || exactly.is_some(),
        Command::Act(selection, _) => selection.key.is_none(),
        Command::Move { .. } => false,
    }
}

/// How long the server may take over `command`.
pub(super) fn deadline(command: &Command) -> Duration {
    let rows = match command {
        Command::Declare { rows, exactly: None } => rows.len(),
        Command::Act(selection, _) if selection.key.is_some() => 1,
        Command::Move { .. } => 1,
        Command::Declare { rows, .. } => rows.len().max(100_000),
        Command::Act(..) => 100_000,
    };
    Duration::from_secs(10)
        + Duration::from_micros(500).saturating_mul(rows.try_into().unwrap_or(u32::MAX))
}

/// A statement's parameters.
pub(crate) struct Owned(Vec<(Value, Type)>);

type Value = Box<dyn ToSql + Send + Sync>;

impl Owned {
    pub(crate) fn borrow(&self) -> Box<Params<'_>> {
        self.0.iter().map(|(value, ty)| (&**value as _, ty.clone())).collect()
    }
}

fn limit(target: Target) -> Option<i32> {
    match target {
        Target::Replicas(replicas) => Some(replicas.try_into().unwrap_or(i32::MAX)),
        _ => None,
    }
}

fn declare(rows: &[Declaration], exactly: &Option<String>) -> Owned {
    fn column<T: ToSql + Send + Sync + 'static>(
        rows: &[Declaration],
        field: fn(&Declaration) -> T,
    ) -> Value {
        Box::new(rows.iter().map(field).collect::<Vec<_>>())
    }
    Owned(vec![
        (column(rows, |row| row.kind.clone()), Type::TEXT_ARRAY),
        (column(rows, |row| row.key.clone()), Type::TEXT_ARRAY),
        (column(rows, |row| row.scope.clone()), Type::TEXT_ARRAY),
        (column(rows, |row| row.poll_rate.map(micros)), Type::INT8_ARRAY),
        (
            column(rows, |row| row.target.map(|target| limit(target).unwrap_or(-1))),
            Type::INT4_ARRAY,
        ),
        (column(rows, |row| row.config.clone().unwrap_or_default()), Type::TEXT_ARRAY),
        (column(rows, |row| row.if_absent), Type::BOOL_ARRAY),
        (Box::new(exactly.clone()), Type::TEXT),
        (
            column(rows, |row| row.requires.as_ref().map(|all| json!(all).to_string())),
            Type::TEXT_ARRAY,
        ),
        (column(rows, |row| row.weight.map(u32::cast_signed)), Type::INT4_ARRAY),
    ])
}
