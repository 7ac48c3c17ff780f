//! The actions. A GET of an action's address shows its form, and a POST takes it.
//!
//! Each form carries the facts that its user saw, and a random number. An action is taken in one transaction, and
//! only if those facts still hold and that number is new.

mod done;
mod fields;
mod seen;
mod subject;
mod take;
mod token;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(super) use self::done::Done;
pub(super) use self::fields::Fields;
pub(super) use self::seen::{Change, Seen};
pub(super) use self::subject::{RowSubject, Stopping, Subject};
pub(super) use self::take::Outcome;
pub(super) use self::token::FormToken;
use super::place::{Place, ReplicaName, RowName, decode, href};
use super::refusal::Refusal;
use crate::MANAGER_KIND;

#[derive(Clone, Debug)]
pub(super) enum Action {
    /// With the id of one of the row's mails, for the verbs that are about one.
    Row(Verb, RowName, Option<i64>),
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
    Rewind,
    BringBack,
    SetAside,
    /// One mail, or with no id all that is set aside. So is the next.
    Resend,
    Drop,
}

#[derive(Serialize, Deserialize)]
struct Address {
    kind: String,
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<i64>,
}

impl Action {
    pub fn parse(name: &str, query: &str) -> Result<Option<Self>, Refusal> {
        Ok(match name.parse().ok() {
            Some(verb) => {
                let Address { kind, key, id } = decode(query.as_bytes())?;
                Some(Self::Row(verb, RowName { kind, key }, id))
            }
            None if name == "drain" => Some(Self::Drain(decode(query.as_bytes())?)),
            None => None,
        })
    }

    pub fn href(&self) -> String {
        match self.clone() {
            Self::Row(verb, RowName { kind, key }, id) => {
                href(verb.as_ref(), &Address { kind, key, id })
            }
            Self::Drain(replica) => href("drain", &replica),
        }
    }

    /// The page that offers it.
    pub fn place(&self) -> Place {
        match self {
            Self::Row(_, row, _) if row.kind == MANAGER_KIND => Place::Overview,
            Self::Row(_, row, _) => Place::Row(row.clone()),
            Self::Drain(replica) => Place::Replica(replica.clone()),
        }
    }
}

/// For the log.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Row(verb, RowName { kind, key }, id) => {
                write!(f, "{} kind {kind:?}, key {key:?}", verb.as_ref())?;
                id.map_or(Ok(()), |id| write!(f, ", id {id}"))
            }
            Self::Drain(ReplicaName { name }) => write!(f, "drain {name:?}"),
        }
    }
}
