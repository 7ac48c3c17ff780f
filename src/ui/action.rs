//! The actions. A GET of an action's address shows its form, and a POST takes it.

use std::fmt;

use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};

use super::place::{Place, ReplicaName, RowName, decode, href};
use super::refusal::Refusal;
use super::{Access, Dashboard};
use crate::admin::text::{parse_period, parse_target};
use crate::pg::translate;
use crate::{Fire, MANAGER_KIND, Resume, Suspend, Target, Wake};

#[derive(Clone, Debug)]
pub(super) enum Action {
    Row(Verb, RowName),
    Drain(ReplicaName),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Suspend,
    Resume,
    Wake,
    Fire,
    Move,
    Change,
}

impl Verb {
    const ALL: [Self; 6] =
        [Self::Suspend, Self::Resume, Self::Wake, Self::Fire, Self::Move, Self::Change];

    fn word(self) -> &'static str {
        match self {
            Self::Suspend => "suspend",
            Self::Resume => "resume",
            Self::Wake => "wake",
            Self::Fire => "fire",
            Self::Move => "move",
            Self::Change => "change",
        }
    }
}

impl Action {
    pub fn parse(name: &str, query: &str) -> Result<Option<Self>, Refusal> {
        Ok(match Verb::ALL.into_iter().find(|verb| verb.word() == name) {
            Some(verb) => Some(Self::Row(verb, decode(query.as_bytes())?)),
            None if name == "drain" => Some(Self::Drain(decode(query.as_bytes())?)),
            None => None,
        })
    }

    pub fn href(&self) -> String {
        match self {
            Self::Row(verb, row) => href(verb.word(), row),
            Self::Drain(replica) => href("drain", replica),
        }
    }

    /// The page that offers it.
    pub fn place(&self) -> Place {
        match self {
            Self::Row(_, row) if row.kind == MANAGER_KIND => Place::Overview,
            Self::Row(_, row) => Place::Row(row.clone()),
            Self::Drain(replica) => Place::Replica(replica.clone()),
        }
    }
}

/// For the log.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Row(verb, RowName { kind, key }) => {
                write!(f, "{} kind {kind:?}, key {key:?}", verb.word())
            }
            Self::Drain(ReplicaName { name }) => write!(f, "drain {name:?}"),
        }
    }
}

/// The fields of all forms, as typed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Fields {
    pub reason: String,
    /// A move's receiver.
    pub to: String,
    pub poll_rate: String,
    pub target: String,
    pub weight: String,
    /// What the form showed. A setting that still reads so is left alone, since someone else may
    /// have changed it meanwhile.
    pub old_poll_rate: String,
    pub old_target: String,
    pub old_weight: String,
    /// The lower target that the user has been warned of.
    pub confirmed_target: String,
}

fn changed<'a>(typed: &'a str, old: &str) -> Option<&'a str> {
    Some(typed.trim()).filter(|typed| *typed != old)
}

impl Fields {
    pub fn lowers_target(&self) -> bool {
        match (parse_target(self.target.trim()), parse_target(&self.old_target)) {
            (Ok(Target::Replicas(new)), Ok(Target::Replicas(old))) => new < old,
            (Ok(Target::Replicas(_)), _) => true,
            _ => false,
        }
    }

    pub fn lowers_target_unconfirmed(&self) -> bool {
        self.lowers_target() && self.confirmed_target != self.target
    }

    /// What was chosen or changed, for the log.
    fn describe(&self) -> String {
        let given = [
            ("reason", changed(&self.reason, "")),
            ("to", changed(&self.to, "")),
            ("poll_rate", changed(&self.poll_rate, &self.old_poll_rate)),
            ("target", changed(&self.target, &self.old_target)),
            ("weight", changed(&self.weight, &self.old_weight)),
        ];
        given.iter().filter_map(|(name, value)| Some(format!(", {name} {:?}", (*value)?))).collect()
    }
}

/// What came of an action. It travels in the address, so it is one of these words and no free text.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Done {
    Suspended,
    Resumed,
    Woken,
    Fired,
    Moving,
    Draining,
    Changed,
    Nothing,
}

impl Done {
    pub fn href(self, place: &Place) -> String {
        let (page, notice) = (place.href(), href("", &[("done", self)]));
        if page.contains('?') { page + &notice.replace('?', "&") } else { page + &notice }
    }

    pub fn sentence(self) -> &'static str {
        match self {
            Self::Suspended => "Suspended. Its holders have been told to stop it.",
            Self::Resumed => "Resumed.",
            Self::Woken => "Woken. It ticks as soon as it is held and free to.",
            Self::Fired => "Asked to fire. The run shows below once it has ended.",
            Self::Moving => "Asked to move. Its holder hands it over after the current pass.",
            Self::Draining => "Told to drain. It hands its rows over, and claims no more.",
            Self::Changed => "Saved.",
            Self::Nothing => "Nothing changed: it was so already.",
        }
    }
}

impl Dashboard {
    /// Takes the action in one transaction, and logs it.
    pub(super) async fn take(
        &self,
        action: &Action,
        fields: &Fields,
        access: &Access,
    ) -> Result<Done, Refusal> {
        let db = self.inspector.database();
        let (user, what) = (access.user.as_deref(), format!("{action}{}", fields.describe()));
        // First, as the request may be dropped at any await.
        tracing::info!(user, "dashboard action: {what}");
        let outcome = async {
            let transaction = db.begin().await?;
            db.in_time(async {
                let done = self.apply(transaction.client(), action, fields).await?;
                transaction.commit().await?;
                Ok::<_, Refusal>(done)
            })
            .await
        };
        outcome.await.inspect_err(|refusal| {
            tracing::warn!(user, error = refusal.detail, "dashboard action failed: {what}");
        })
    }

    async fn apply(
        &self,
        client: &Client,
        action: &Action,
        fields: &Fields,
    ) -> Result<Done, Refusal> {
        let (fleet, schema) = (&self.fleet, &self.inspector.database().schema);
        let (verb, row @ RowName { kind, key }) = match action {
            Action::Row(verb, row) => (verb, row),
            Action::Drain(ReplicaName { name }) => {
                return match call(client, &format!("SELECT {schema}.drain($1)"), &[Some(name)])
                    .await?
                {
                    Some(1_i64..) => Ok(Done::Draining),
                    _ => Err(Refusal::not_found(format!("no live replica is named {name:?}"))),
                };
            }
        };
        let (changed, done) = match verb {
            Verb::Suspend => {
                let message = Suspend::new(kind, key);
                let message = match changed(&fields.reason, "") {
                    Some(reason) => message.reason(reason),
                    None => message,
                };
                (fleet.send_in(client, message).await? > 0, Done::Suspended)
            }
            Verb::Resume => {
                (fleet.send_in(client, Resume::new(kind, key)).await? > 0, Done::Resumed)
            }
            Verb::Wake => (fleet.send_in(client, Wake::new(kind, key)).await? > 0, Done::Woken),
            Verb::Fire => (fleet.send_in(client, Fire::new(kind, key)).await? > 0, Done::Fired),
            Verb::Move => {
                let to = Some(&*fields.to).filter(|to| !to.is_empty());
                let sql = format!("SELECT {schema}.move($1, $2, $3)");
                (
                    call(client, &sql, &[Some(kind), Some(key), to]).await? == Some(true),
                    Done::Moving,
                )
            }
            Verb::Change => (self.change(client, row, fields).await?, Done::Changed),
        };
        Ok(if changed { done } else { Done::Nothing })
    }

    /// Not by `Declare`, which would bring back a row that has just been removed.
    async fn change(
        &self,
        client: &Client,
        row: &RowName,
        fields: &Fields,
    ) -> Result<bool, Refusal> {
        let poll_rate = setting("poll rate", &fields.poll_rate, &fields.old_poll_rate, |text| {
            Ok(format!("{} seconds", parse_period(text)?.as_secs_f64()))
        })?;
        let target =
            setting("target", &fields.target, &fields.old_target, |text| {
                match parse_target(text) {
                    Ok(Target::NoLimit) => Ok(String::new()),
                    Ok(Target::Replicas(count @ ..=10_000)) => Ok(count.to_string()),
                    _ => Err("give a number from 0 to 10000, or no-limit".into()),
                }
            })?;
        let weight =
            setting("weight", &fields.weight, &fields.old_weight, |text| match text.parse() {
                Ok(weight @ 1..=1_000_000_u32) => Ok(weight.to_string()),
                _ => Err("give a number from 1 to 1000000".into()),
            })?;
        let settings = [poll_rate.as_deref(), target.as_deref(), weight.as_deref()];
        if settings == [None; 3] {
            return Ok(false);
        }
        let sql = format!(
            "UPDATE {}.worker
             SET poll_rate = coalesce($3::interval, poll_rate), weight = coalesce($5::integer, weight),
                 target = CASE WHEN $4 IS NULL THEN target ELSE nullif($4, '')::integer END
             WHERE kind = $1 AND key = $2 RETURNING true",
            self.inspector.database().schema
        );
        let values = [&[Some(&*row.kind), Some(&*row.key)][..], &settings].concat();
        call(client, &sql, &values).await?.ok_or_else(|| row.unknown())
    }
}

/// A setting's new value as SQL reads it, if it was changed.
fn setting(
    name: &str,
    typed: &str,
    old: &str,
    parse: impl FnOnce(&str) -> Result<String, String>,
) -> Result<Option<String>, Refusal> {
    let refuse = |why| Refusal::invalid(format!("{typed:?} is no {name}: {why}"));
    changed(typed, old).map(parse).transpose().map_err(refuse)
}

/// The one value of a statement, if it gives a row.
async fn call<T: FromSqlOwned>(
    client: &Client,
    sql: &str,
    values: &[Option<&str>],
) -> Result<Option<T>, Refusal> {
    let params: Vec<_> =
        values.iter().map(|value| (value as &(dyn ToSql + Sync), Type::TEXT)).collect();
    let answer = client.query_typed_opt(sql, &params).await;
    let value = answer.and_then(|row| row.map(|row| row.try_get(0)).transpose());
    Ok(value.map_err(translate)?)
}
