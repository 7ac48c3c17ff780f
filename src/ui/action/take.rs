//! Takes an action: once, and only on the facts that its user saw.

use serde_json::json;
use tokio_postgres::Client;

use super::fields::Settings;
use super::{Action, Done, Fields, RowSubject, Subject, Verb};
use crate::admin::{Actions, Views};
use crate::pg::{Params, Value, translate};
use crate::store::command;
use crate::ui::place::RowName;
use crate::ui::refusal::Refusal;
use crate::ui::{Access, Dashboard};
use crate::{Declare, Error, Fire, Move, Resume, Rewind, RowMessage, Suspend, Target, Wake};

/// A form that comes again within this many seconds is a double click, and gets the first one's answer.
const DOUBLE_CLICK: f64 = 5.0;

pub enum Outcome {
    Done(Done),
    /// Nothing was done, as the facts have changed or the action cannot work.
    AskAgain(Subject),
}

impl Dashboard {
    /// Takes the action in one transaction, and logs it.
    pub(in crate::ui) async fn take(
        &self,
        action: &Action,
        fields: &Fields,
        access: &Access,
    ) -> Result<Outcome, Refusal> {
        let (user, what) = (access.user.as_deref(), format!("{action}{}", fields.describe()));
        let (db, form) = (self.inspector.database(), format!("{} {what}", fields.once));
        let attempt = async |client: &Client| {
            let transaction = Transaction { db, client };
            if let Some(age) = transaction.begin(action, &form).await? {
                return Ok(Outcome::Done(if age < DOUBLE_CLICK {
                    Done::of(action)
                } else {
                    Done::Repeated
                }));
            }
            let subject = Subject::read_on(db, client, action).await?;
            if fields.once.is_empty()
                || subject.seen() != fields.seen()
                || subject.obstacle().is_some()
            {
                return Ok(Outcome::AskAgain(subject));
            }
            // Before the commit, as the request may be dropped at any await.
            tracing::info!(user, "dashboard action: {what}");
            transaction.apply(&subject, fields, &form).await?;
            Ok(Outcome::Done(Done::of(action)))
        };
        Actions::new(&self.inspector).transaction(attempt).await.inspect_err(|refusal: &Refusal| {
            tracing::warn!(user, error = refusal.detail, "dashboard action failed: {what}");
        })
    }
}

struct Transaction<'a> {
    db: &'a Views,
    client: &'a Client,
}

fn texts<const N: usize>(values: [&str; N]) -> Params {
    Params(values.map(|text| Value::Text(Some(text.into()))).into())
}

impl Transaction<'_> {
    /// Waits for its turn. Returns how many seconds ago this form took effect, if it has.
    async fn begin(&self, action: &Action, form: &str) -> Result<Option<f64>, Error> {
        let schema = &self.db.schema;
        // All drains take turns, as each decides what the next would stop. So do the rewinds of a cursor's shards.
        let subject = match action {
            Action::Row(Verb::Rewind, row, _) => row.kind.clone(),
            Action::Row(_, row, _) => format!("{} {}", row.kind, row.key),
            Action::Drain(_) => String::new(),
        };
        let (sql, params) =
            (format!("SELECT {schema}._begin_action($1, $2)"), texts([&subject, form]));
        let age =
            self.client.query_typed_one(&sql, &params.typed()).await.and_then(|row| row.try_get(0));
        let age = age.map_err(translate)?;
        // The command and the app do not take that turn.
        if let Action::Row(Verb::Suspend | Verb::Resume | Verb::Change, RowName { kind, key }, _) =
            action
        {
            let lock = format!(
                "SELECT FROM {schema}.worker WHERE kind = $1 AND key = $2 FOR NO KEY UPDATE"
            );
            texts([kind, key]).query(self.client, &lock).await.map_err(translate)?;
        }
        Ok(age)
    }

    async fn apply(&self, subject: &Subject, fields: &Fields, form: &str) -> Result<(), Refusal> {
        let what = match subject {
            Subject::Row { verb, name, id, row } => {
                self.apply_to_row(*verb, name, *id, row, fields).await?;
                let cursor = row.cursor.as_ref().filter(|_| *verb == Verb::Rewind);
                json!([verb.as_ref(), name.kind, cursor.map_or(&name.key, |cursor| &cursor.name)])
            }
            Subject::Replica { name, .. } => {
                self.call("drain($1)", texts([name])).await?;
                json!(["drain", name])
            }
        };
        self.call("_record_action($1, $2::jsonb)", texts([form, &what.to_string()])).await?;
        Ok(())
    }

    async fn apply_to_row(
        &self,
        verb: Verb,
        name: &RowName,
        id: Option<i64>,
        row: &RowSubject,
        fields: &Fields,
    ) -> Result<(), Refusal> {
        let RowName { kind, key } = name;
        let given = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        match verb {
            Verb::Suspend => {
                let reason = given(fields.reason.trim());
                self.send(reason.into_iter().fold(Suspend::new(kind, key), Suspend::reason)).await
            }
            Verb::Resume => self.send(Resume::new(kind, key)).await,
            Verb::Wake => self.send(Wake::new(kind, key)).await,
            Verb::Fire => self.send(Fire::new(kind, key)).await,
            Verb::Move => {
                self.send(given(&fields.to).into_iter().fold(Move::new(kind, key), Move::to)).await
            }
            Verb::BringBack => self.send(Declare::new(kind, key)).await,
            Verb::Change => Ok(self.change(name, fields.settings()?).await?),
            Verb::Rewind => {
                let rewind =
                    Rewind::new(kind, row.cursor.as_ref().map_or(key, |cursor| &cursor.name));
                let rewind = fields.after_id()?.into_iter().fold(rewind, Rewind::after_id);
                self.send(if fields.despite_pruning.is_empty() {
                    rewind
                } else {
                    rewind.despite_pruning()
                })
                .await
            }
            Verb::SetAside => self.change_mail("set_aside_mail", name, id, 1).await,
            Verb::Resend => self.change_mail("resend_mail", name, id, row.set_aside.count).await,
            Verb::Drop => self.change_mail("drop_mail", name, id, row.set_aside.count.max(1)).await,
        }
    }

    /// Runs a statement that selects one `bigint`.
    async fn count(&self, sql: String, params: Params) -> Result<Option<i64>, Error> {
        command::count(
            &self.client.query_typed_one(&sql, &params.typed()).await.map_err(translate)?,
        )
    }

    async fn call(&self, function: &str, params: Params) -> Result<u64, Error> {
        let count = self.count(format!("SELECT {}.{function}", self.db.schema), params).await?;
        Ok(count.unwrap_or(0).unsigned_abs())
    }

    async fn send(&self, message: impl RowMessage) -> Result<(), Refusal> {
        let sent = command::check_and_apply(&self.db.schema, message, |sql, params| {
            self.count(sql, params)
        });
        sent.await.map(drop).map_err(Refusal::of_message)
    }

    /// The row's holder does not wait for its turn, so the mail may have changed since it was read.
    async fn change_mail(
        &self,
        function: &str,
        row: &RowName,
        id: Option<i64>,
        most: u64,
    ) -> Result<(), Refusal> {
        let mut params = texts([&row.kind, &row.key]);
        let id = id.map(|id| format!(", {}", params.push(Value::BigInt(Some(id)))));
        match self.call(&format!("{function}($1, $2{})", id.unwrap_or_default()), params).await? {
            changed if (1..=most).contains(&changed) => Ok(()),
            _ => Err(Refusal::conflict(
                "the row's mail changed just now, so nothing was done; try again",
            )),
        }
    }

    /// Unlike `Declare`, it does not bring back a row that has just been retired.
    async fn change(&self, row: &RowName, new: Settings) -> Result<(), Error> {
        let mut params = texts([&row.kind, &row.key]);
        let poll_rate = new.poll_rate.map_or("poll_rate".into(), |rate| {
            params.add(format!("{} seconds", rate.as_secs_f64()))
        });
        let target = new.target.map_or("target".into(), |target| match target {
            Target::Replicas(count) => params.add(count),
            _ => "NULL".into(),
        });
        let weight = new.weight.map_or("weight".into(), |weight| params.add(weight));
        let sql = format!(
            "UPDATE {}.worker SET poll_rate = {poll_rate}, target = {target}, weight = {weight} WHERE kind = $1 AND key = $2",
            self.db.schema
        );
        params.query(self.client, &sql).await.map(drop).map_err(translate)
    }
}
