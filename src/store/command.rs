//! Control messages as statements, for the library's connections and for the app's.

use std::time::Duration;

use pgfleet_actors::model::{Target, Terms};
use pgfleet_actors::store::command::{Action, Command, Declaration};
use serde_json::json;
use tokio_postgres::Row;

use super::sending::{delay, due_time};
use super::{Fields, micros};
use crate::Error;
use crate::pg::{Params, Value};
use crate::schema::Schema;

/// As [`apply`], for a message that goes straight to a connection of the app.
pub(crate) async fn check_and_apply<F>(
    schema: &Schema,
    message: impl Into<Command>,
    query: impl FnOnce(String, Params) -> F,
) -> Result<u64, Error>
where
    F: Future<Output = Result<Option<i64>, Error>>,
{
    let command: Command = message.into();
    command.check()?;
    apply(schema, &command, query).await
}

/// Sends `command` as one statement through `query`, which returns the `bigint` that it selects.
/// The answer is how many rows it touched.
pub(super) async fn apply<F>(
    schema: &Schema,
    command: &Command,
    query: impl FnOnce(String, Params) -> F,
) -> Result<u64, Error>
where
    F: Future<Output = Result<Option<i64>, Error>>,
{
    let (sql, params) = match command {
        Command::Declare { rows, exactly } => (
            format!("SELECT {schema}._declare($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"),
            declare(rows, exactly),
        ),
        Command::Act(selection, action) => {
            let (name, reason, amount) = match action {
                Action::Remove => ("remove", None, None),
                Action::Retire => ("retire", None, None),
                Action::Suspend(reason) => ("suspend", reason.clone(), None),
                Action::Resume(reason) => ("resume", reason.clone(), None),
                Action::SetPollRate(rate) => ("poll_rate", None, Some(micros(*rate))),
                Action::SetTarget(target) => ("target", None, limit(*target).map(i64::from)),
                Action::Wake => ("wake", None, None),
                Action::Fire(key) => ("fire", key.clone(), None),
                Action::WithdrawFirings => ("withdraw_firings", None, None),
            };
            let params = Params(vec![
                Value::Text(Some(name.to_owned())),
                Value::Text(Some(selection.kind.clone())),
                Value::Text(selection.key.clone()),
                Value::Text(reason),
                Value::BigInt(amount),
            ]);
            (format!("SELECT {schema}._act($1, $2, $3, $4, $5)"), params)
        }
        Command::Move { kind, key, to } => {
            let names = [Some(kind.clone()), Some(key.clone()), to.clone()];
            let params = Params(names.map(Value::Text).into());
            (format!("SELECT {schema}.move($1, $2, $3)::integer::bigint"), params)
        }
        Command::Tell(mail) => {
            let body = mail.body.as_deref().ok().map(str::to_owned);
            let params = Params(vec![
                Value::Text(Some(mail.kind.clone())),
                Value::Text(Some(mail.key.clone())),
                Value::Text(body),
                Value::BigInt(due_time(mail)),
                Value::BigInt(delay(mail)),
                Value::Text(mail.timer.clone()),
                Value::Text(mail.idempotency_key.clone()),
                Value::Text(mail.traceparent.as_deref().map(str::to_owned)),
            ]);
            let tell =
                format!("{schema}.tell($1, $2, $3::jsonb, {schema}._due_time($4, $5), $6, $7, $8)");
            (format!("SELECT ({tell} IS NOT NULL)::integer::bigint"), params)
        }
        Command::CancelTimer { kind, key, timer } => {
            let params =
                Params([kind, key, timer].map(|text| Value::Text(Some(text.clone()))).into());
            (format!("SELECT {schema}.cancel_timer($1, $2, $3)::integer::bigint"), params)
        }
        Command::Rewind { kind, name, after_id, despite_pruning } => {
            let [kind, name] = [kind, name].map(|text| Value::Text(Some(text.clone())));
            let params = Params(vec![kind, name, Value::BigInt(*after_id)]);
            (format!("SELECT {schema}.rewind($1, $2, $3, {despite_pruning})"), params)
        }
        Command::Limit { name, terms: None } => (
            format!(
                "WITH gone AS (DELETE FROM {schema}.shared_limit WHERE name = $1 RETURNING 1) SELECT (SELECT count(*) FROM gone)"
            ),
            Params(vec![Value::Text(Some(name.clone()))]),
        ),
        Command::Limit { name, terms: Some(Terms { rate, burst, at_once }) } => {
            let params = Params(vec![
                Value::Text(Some(name.clone())),
                Value::BigInt(rate.map(|(permits, _)| permits.into())),
                Value::BigInt(rate.map(|(_, per)| micros(per))),
                Value::BigInt(Some((*burst).into())),
                Value::BigInt(at_once.map(i64::from)),
            ]);
            (format!("SELECT {schema}._set_limit($1, $2, $3, $4, $5)"), params)
        }
    };
    let touched = query(sql, params).await.map_err(|error| explain_refusal(command, error))?;
    match (touched, command) {
        (None, Command::Act(selection, _)) if selection.must_exist => Err(Error::UnknownRow {
            kind: selection.kind.clone(),
            key: selection.key.clone().unwrap_or_default(),
        }),
        (touched, _) => Ok(touched.unwrap_or(0).unsigned_abs()),
    }
}

/// Reads the answer to a command's statement.
pub(crate) fn count(answer: &Row) -> Result<Option<i64>, Error> {
    answer.field(0)
}

/// The SQL functions `move`, `fire`, `tell`, `cancel_timer` and `rewind` raise what the other commands return.
fn explain_refusal(command: &Command, error: Error) -> Error {
    let (kind, key) = match command {
        Command::Move { kind, key, .. } | Command::CancelTimer { kind, key, .. } => {
            (kind, Some(key))
        }
        Command::Act(selection, Action::Fire(_)) => (&selection.kind, selection.key.as_ref()),
        Command::Rewind { kind, name, .. } => (kind, Some(name)),
        Command::Tell(mail) => (&mail.kind, Some(&mail.key)),
        _ => return error,
    };
    let Error::Database { message, sqlstate } = &error else { return error };
    match (&**sqlstate, message.strip_prefix("pgfleet: "), key) {
        ("P0002", Some(_), Some(key)) => Error::UnknownRow { kind: kind.clone(), key: key.clone() },
        ("PF004", Some(_), Some(key)) => {
            Error::MailboxFull { kind: kind.clone(), key: key.clone() }
        }
        ("PF005", Some(_), key) => Error::IdempotencyKeyReused {
            kind: kind.clone(),
            key: key.cloned().unwrap_or_default(),
        },
        ("55000" | "54000", Some(why), _) => Error::Invalid(why.to_owned()),
        _ => error,
    }
}

pub(super) fn is_for_many_rows(command: &Command) -> bool {
    match command {
        Command::Declare { rows, exactly } => rows.len() > 1 || exactly.is_some(),
        Command::Act(selection, _) => selection.key.is_none(),
        Command::Rewind { .. } => true,
        Command::Move { .. }
        | Command::Tell(_)
        | Command::CancelTimer { .. }
        | Command::Limit { .. } => false,
    }
}

/// How long the server may take over `command`.
pub(super) fn deadline(command: &Command) -> Duration {
    let rows = match command {
        Command::Declare { rows, exactly: None } => rows.len(),
        Command::Act(selection, _) if selection.key.is_some() => 1,
        Command::Move { .. }
        | Command::Tell(_)
        | Command::CancelTimer { .. }
        | Command::Limit { .. } => 1,
        Command::Declare { rows, .. } => rows.len().max(100_000),
        Command::Act(..) | Command::Rewind { .. } => 100_000,
    };
    Duration::from_secs(10)
        + Duration::from_micros(500).saturating_mul(rows.try_into().unwrap_or(u32::MAX))
}

fn limit(target: Target) -> Option<i32> {
    match target {
        Target::Replicas(replicas) => Some(replicas.try_into().unwrap_or(i32::MAX)),
        _ => None,
    }
}

fn declare(rows: &[Declaration], exactly: &Option<String>) -> Params {
    fn column<T>(rows: &[Declaration], field: fn(&Declaration) -> T) -> Vec<T> {
        rows.iter().map(field).collect()
    }
    Params(vec![
        Value::Texts(column(rows, |row| Some(row.kind.clone()))),
        Value::Texts(column(rows, |row| Some(row.key.clone()))),
        Value::Texts(column(rows, |row| row.scope.clone())),
        Value::BigInts(column(rows, |row| row.poll_rate.map(micros))),
        Value::Integers(column(rows, |row| row.target.map(|target| limit(target).unwrap_or(-1)))),
        Value::Texts(column(rows, |row| row.config.clone().unwrap_or_default())),
        Value::Booleans(column(rows, |row| row.if_absent)),
        Value::Text(exactly.clone()),
        Value::Texts(column(rows, |row| row.requires.as_ref().map(|all| json!(all).to_string()))),
        Value::Integers(column(rows, |row| row.weight.map(u32::cast_signed))),
    ])
}
