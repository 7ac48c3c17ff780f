//! What an action is about, as it is now: the facts that it rests on, and whether it can work.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::Client;

use super::{Action, Seen, Verb};
use crate::Error;
use crate::admin::text::{at_least, counted, exact, listed, utc};
use crate::admin::{Actions, Filter, Views};
use crate::inspect::{Inspector, MailState, json};
use crate::ui::place::RowName;
use crate::ui::refusal::Refusal;

pub enum Subject {
    Row { verb: Verb, name: RowName, id: Option<i64>, row: Box<RowSubject> },
    Replica { name: String, replica: ReplicaSubject },
}

/// From the SQL function `_row_to_act_on`.
#[derive(Deserialize)]
pub struct RowSubject {
    is_retired: bool,
    /// Whether `rows_from` keeps its kind in step with a query.
    is_from_query: bool,
    #[serde(with = "json")]
    poll_rate: Duration,
    target: Option<u32>,
    weight: u32,
    #[serde(with = "json")]
    suspended_at: Option<Timestamp>,
    suspended_reason: Option<String>,
    /// That of its lowest slot, which is the one that a move moves.
    holder: Option<String>,
    is_moving: bool,
    /// The replicas that could take it.
    pub receivers: Vec<String>,
    /// Its expression and zone, if a schedule's worker has run it.
    schedule: Option<(String, String)>,
    #[serde(with = "json")]
    fired_at: Option<Timestamp>,
    pub cursor: Option<CursorSubject>,
    pub blocker: Option<Blocker>,
    pub mail: Option<MailSubject>,
    pub set_aside: SetAside,
}

#[derive(Deserialize)]
pub struct CursorSubject {
    pub name: String,
    shards: Option<String>,
    #[serde(with = "json")]
    rewound_at: Option<Timestamp>,
}

/// The mail, or the row of a cursor's table, that the row fails on.
#[derive(Deserialize)]
pub struct Blocker {
    #[serde(with = "json")]
    pub id: i64,
    is_table_row: bool,
}

#[derive(Deserialize)]
pub struct MailSubject {
    state: MailState,
    #[serde(with = "json")]
    set_aside_at: Option<Timestamp>,
    #[serde(with = "json")]
    deliver_at: Option<Timestamp>,
    timer: Option<String>,
    waits_in_lane: bool,
    pub reason: Option<String>,
    /// As JSON.
    pub body: Option<String>,
}

/// As much as one call resends or drops.
#[derive(Deserialize)]
pub struct SetAside {
    pub count: u64,
    #[serde(with = "json")]
    last_at: Option<Timestamp>,
}

/// From the SQL function `_replica_to_drain`.
#[derive(Deserialize)]
pub struct ReplicaSubject {
    is_live: bool,
    /// It is `None` once it is draining.
    #[serde(with = "json")]
    started_at: Option<Timestamp>,
    pub stopping: Vec<Stopping>,
}

/// The rows of one kind that a drain would leave with no replica.
#[derive(Deserialize)]
pub struct Stopping {
    pub kind: String,
    /// Whether other replicas could run them, but have no room for all.
    pub lacks_room: bool,
    pub rows: u64,
    /// Some of them.
    pub keys: Vec<String>,
}

/// What `call`, a function of the schema's, returns.
async fn call<T: DeserializeOwned>(
    db: &Views,
    client: &Client,
    call: &str,
    filter: &Filter,
) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Called<T> {
        found: T,
    }
    let answer =
        db.select_on(client, &format!("SELECT {}.{call} AS found", db.schema), filter).await?;
    Ok(answer.parse_one::<Called<T>>()?.found)
}

impl Subject {
    pub async fn read(inspector: &Inspector, action: &Action) -> Result<Self, Refusal> {
        let db = inspector.database();
        Actions::new(inspector)
            .transaction(async |client| Self::read_on(db, client, action).await)
            .await
    }

    pub(super) async fn read_on(
        db: &Views,
        client: &Client,
        action: &Action,
    ) -> Result<Self, Refusal> {
        match action {
            Action::Row(verb, name, id) => {
                let row = Box::new(RowSubject::read_on(db, client, name, *id).await?);
                Ok(Self::Row { verb: *verb, name: name.clone(), id: *id, row })
            }
            Action::Drain(replica) => {
                let mut filter = Filter::default();
                let function =
                    format!("_replica_to_drain({})", filter.parameter(Some(&replica.name)));
                Ok(Self::Replica {
                    name: replica.name.clone(),
                    replica: call(db, client, &function, &filter).await?,
                })
            }
        }
    }

    pub fn seen(&self) -> Seen {
        match self {
            Self::Row { verb, id, row, .. } => row.seen(*verb, *id),
            Self::Replica { replica, .. } => replica.seen(),
        }
    }

    /// Why the action cannot work now.
    pub fn obstacle(&self) -> Option<&'static str> {
        match self {
            Self::Row { verb, id, row, .. } => row.obstacle(*verb, *id),
            Self::Replica { replica, .. } if !replica.is_live => {
                Some("no live replica has this name")
            }
            Self::Replica { replica, .. } => {
                replica.started_at.is_none().then_some("it is draining already")
            }
        }
    }
}

impl RowSubject {
    /// For the row's page, which offers the actions that have no obstacle.
    pub async fn read(inspector: &Inspector, name: &RowName) -> Result<Self, Refusal> {
        let db = inspector.database();
        Actions::new(inspector)
            .transaction(async |client| Self::read_on(db, client, name, None).await)
            .await
    }

    async fn read_on(
        db: &Views,
        client: &Client,
        name: &RowName,
        mail: Option<i64>,
    ) -> Result<Self, Refusal> {
        let mut filter = Filter::default();
        let values =
            [Some(name.kind.clone()), Some(name.key.clone()), mail.map(|id| id.to_string())];
        let [kind, key, mail] = values.map(|value| filter.parameter(value));
        let row: Option<Self> =
            call(db, client, &format!("_row_to_act_on({kind}, {key}, {mail}::bigint)"), &filter)
                .await?;
        row.ok_or_else(|| name.unknown())
    }

    pub fn seen(&self, verb: Verb, id: Option<i64>) -> Seen {
        let mut seen = Seen::default();
        let last = |at: Option<Timestamp>| at.map_or("not in the last day".into(), utc);
        if !matches!(verb, Verb::SetAside | Verb::Resend | Verb::Drop) {
            seen.add("The row", self.standing());
        }
        match verb {
            Verb::Suspend | Verb::Resume | Verb::Wake | Verb::BringBack => {}
            Verb::Fire => {
                let schedule =
                    self.schedule.as_ref().map(|(cron, zone)| format!("{cron} ({zone})"));
                seen.add("Schedule", schedule.as_deref().unwrap_or("none"));
                seen.add("Last fired from the dashboard", last(self.fired_at));
            }
            Verb::Move => seen.add("Held by", self.holder.as_deref().unwrap_or("no replica")),
            Verb::Change => {
                seen.add(Seen::POLL_RATE, exact(self.poll_rate));
                seen.add(
                    Seen::TARGET,
                    self.target.map_or("no-limit".into(), |target| target.to_string()),
                );
                seen.add(Seen::WEIGHT, self.weight.to_string());
            }
            Verb::Rewind => {
                let cursor = self.cursor.as_ref();
                seen.add(
                    "Shards",
                    cursor.and_then(|cursor| cursor.shards.as_deref()).unwrap_or("1"),
                );
                seen.add(
                    "Last rewound from the dashboard",
                    last(cursor.and_then(|cursor| cursor.rewound_at)),
                );
            }
            Verb::SetAside => seen
                .add("It fails on", self.blocker.as_ref().map_or("nothing".into(), Blocker::name)),
            Verb::Resend | Verb::Drop => match id {
                Some(id) => seen.add(
                    &format!("Mail {id}"),
                    self.mail.as_ref().map_or("gone".into(), MailSubject::standing),
                ),
                None => seen.add("Set aside", self.set_aside.describe()),
            },
        }
        seen
    }

    fn standing(&self) -> String {
        let reason = self.suspended_reason.as_ref().map(|reason| format!(": {reason}"));
        let suspension = self
            .suspended_at
            .map(|at| format!("suspended since {}{}", utc(at), reason.unwrap_or_default()));
        match (self.is_retired, suspension) {
            (true, Some(suspension)) => format!("retired, and {suspension}"),
            (true, None) => "retired".into(),
            (false, suspension) => suspension.unwrap_or("not suspended".into()),
        }
    }

    pub fn obstacle(&self, verb: Verb, id: Option<i64>) -> Option<&'static str> {
        use Verb::*;
        let is_suspended = self.suspended_at.is_some();
        Some(match (verb, id, &self.mail) {
            (BringBack, ..) if !self.is_retired => "the row is not retired",
            (BringBack, ..) if self.is_from_query => {
                "the app's query decides which rows this kind has"
            }
            (Suspend | Resume | Wake | Fire | Move | Change, ..) if self.is_retired => {
                "the row is retired"
            }
            (Resume, ..) if !is_suspended => "the row is not suspended",
            (Wake | Fire | Move, ..) if is_suspended => "the row is suspended",
            (Wake | Fire | Move, ..) if self.holder.is_none() || self.target == Some(0) => {
                "no replica runs the row"
            }
            (Fire, ..) if self.schedule.is_none() => "the row has not run as a schedule",
            (Move, ..) if self.target.is_none() => "the row runs on every replica that can run it",
            (Move, ..) if self.is_moving => "the row is on its way to another replica",
            (Move, ..) if self.receivers.is_empty() => "no other replica can take the row",
            (Rewind, ..) if self.cursor.is_none() => "the row has not run as a cursor",
            (SetAside, ..)
                if id.is_none() || id != self.blocker.as_ref().map(|blocker| blocker.id) =>
            {
                "the row does not fail on that now"
            }
            (Resend | Drop, None, _) if self.set_aside.count == 0 => {
                "the row has nothing set aside"
            }
            (Resend | Drop, Some(_), None) => "that mail has been answered or dropped",
            (Resend, _, Some(mail)) if mail.state != MailState::SetAside => {
                "that mail is not set aside"
            }
            (Resend, _, Some(mail)) if mail.waits_in_lane => {
                "it follows by itself once the earlier row is resent or dropped"
            }
            _ => return None,
        })
    }
}

impl Blocker {
    pub fn name(&self) -> String {
        format!("{} {}", if self.is_table_row { "table row" } else { "mail" }, self.id)
    }
}

impl MailSubject {
    fn standing(&self) -> String {
        let timer =
            self.timer.as_ref().map(|name| format!("the timer {name}, ")).unwrap_or_default();
        match (self.state, self.set_aside_at, self.deliver_at) {
            (MailState::SetAside, Some(at), _) => format!("{timer}set aside at {}", utc(at)),
            (MailState::Delayed, _, Some(at)) => format!("{timer}due at {}", utc(at)),
            _ => timer + "waiting in the mailbox",
        }
    }
}

impl SetAside {
    fn describe(&self) -> String {
        let is_capped = self.count >= pgfleet_actors::model::MAILBOX_LIMIT as u64;
        let (count, first) = (
            counted(self.count, "message"),
            if is_capped { "; only so many are dealt with at a time" } else { "" },
        );
        self.last_at.map_or("nothing".into(), |at| {
            format!("{}{count}, the latest at {}{first}", at_least(is_capped), utc(at))
        })
    }
}

impl ReplicaSubject {
    fn seen(&self) -> Seen {
        let mut seen = Seen::default();
        let ended = if self.is_live { "draining" } else { "gone" };
        seen.add(
            "The replica",
            self.started_at.map_or(ended.into(), |at| format!("up since {}", utc(at))),
        );
        // The rows themselves may come and go all the time.
        for (name, lacks_room) in [("What would stop", false), ("What may find no room", true)] {
            let stopping = self.stopping.iter().filter(|rows| rows.lacks_room == lacks_room);
            let kinds = Vec::from_iter(stopping.map(|rows| &rows.kind));
            seen.add(
                name,
                if kinds.is_empty() {
                    "nothing".into()
                } else {
                    format!("rows of {}", listed(&kinds))
                },
            );
        }
        seen
    }
}
