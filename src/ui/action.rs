//! The actions. A GET of an action's address shows its form, and a POST takes it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::place::{Place, ReplicaName, RowName, decode, href};
use super::refusal::Refusal;
use super::{Access, Dashboard};
use crate::admin::text::{parse_period, parse_target, parse_weight};
use crate::admin::{Actions, RowSettings};
use crate::{Fire, MANAGER_KIND, Resume, Suspend, Target, Wake};

#[derive(Clone, Debug)]
pub(super) enum Action {
    Row(Verb, RowName),
    Drain(ReplicaName),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::AsRefStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Verb {
    Suspend,
    Resume,
    Wake,
    Fire,
    Move,
    Change,
}

impl Action {
    pub fn parse(name: &str, query: &str) -> Result<Option<Self>, Refusal> {
        Ok(match name.parse().ok() {
            Some(verb) => Some(Self::Row(verb, decode(query.as_bytes())?)),
            None if name == "drain" => Some(Self::Drain(decode(query.as_bytes())?)),
            None => None,
        })
    }

    pub fn href(&self) -> String {
        match self {
            Self::Row(verb, row) => href(verb.as_ref(), row),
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
                write!(f, "{} kind {kind:?}, key {key:?}", verb.as_ref())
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

    fn settings(&self) -> Result<RowSettings, Refusal> {
        Ok(RowSettings {
            poll_rate: setting("poll rate", &self.poll_rate, &self.old_poll_rate, parse_period)?,
            target: setting("target", &self.target, &self.old_target, parse_target)?,
            weight: setting("weight", &self.weight, &self.old_weight, parse_weight)?,
        })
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
        let (user, what) = (access.user.as_deref(), format!("{action}{}", fields.describe()));
        // First, as the request may be dropped at any await.
        tracing::info!(user, "dashboard action: {what}");
        self.apply(action, fields).await.inspect_err(|refusal| {
            tracing::warn!(user, error = refusal.detail, "dashboard action failed: {what}");
        })
    }

    async fn apply(&self, action: &Action, fields: &Fields) -> Result<Done, Refusal> {
        let actions = Actions::new(&self.inspector);
        let (verb, RowName { kind, key }) = match action {
            Action::Row(verb, row) => (verb, row),
            Action::Drain(ReplicaName { name }) => {
                return match actions.drain(name).await? {
                    0 => Err(Refusal::not_found(format!("no live replica is named {name:?}"))),
                    _ => Ok(Done::Draining),
                };
            }
        };
        let (changed, done) = match verb {
            Verb::Suspend => {
                let reason = changed(&fields.reason, "");
                let message = reason.into_iter().fold(Suspend::new(kind, key), Suspend::reason);
                (actions.send(message).await? > 0, Done::Suspended)
            }
            Verb::Resume => (actions.send(Resume::new(kind, key)).await? > 0, Done::Resumed),
            Verb::Wake => (actions.send(Wake::new(kind, key)).await? > 0, Done::Woken),
            Verb::Fire => (actions.send(Fire::new(kind, key)).await? > 0, Done::Fired),
            Verb::Move => {
                let to = Some(&*fields.to).filter(|to| !to.is_empty());
                (actions.move_row(kind, key, to).await.map_err(Refusal::of_move)?, Done::Moving)
            }
            Verb::Change => {
                let settings = fields.settings()?;
                if settings == RowSettings::default() {
                    return Ok(Done::Nothing);
                }
                actions.change(kind, key, settings).await?;
                (true, Done::Changed)
            }
        };
        Ok(if changed { done } else { Done::Nothing })
    }
}

/// A setting's new value, if it was changed.
fn setting<T>(
    name: &str,
    typed: &str,
    old: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Refusal> {
    let refuse = |why| Refusal::invalid(format!("{typed:?} is no {name}: {why}"));
    changed(typed, old).map(parse).transpose().map_err(refuse)
}
