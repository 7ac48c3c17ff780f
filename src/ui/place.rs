//! The pages' addresses. All are one level below the prefix and relative, so the pages need not
//! know the prefix, and a proxy may change it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::refusal::Refusal;
use crate::inspect::MailState;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Overview,
    Rows(Search),
    Row(RowName),
    Retired(Search),
    Mail(MailSearch),
    Replicas(ReplicaOrder),
    Replica(ReplicaName),
    Limits(LimitSearch),
}

/// One row's mail in one state, or all the fleet's that is set aside.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct MailSearch {
    pub kind: Option<String>,
    pub key: Option<String>,
    /// It is `set_aside` unless it is given.
    pub state: Option<MailState>,
    /// A page token.
    pub after: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct ReplicaOrder {
    /// By name, unless it is given.
    pub sort: Option<ReplicaFigure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ReplicaFigure {
    Load,
    Passes,
    Threads,
    Failures,
    Lateness,
}

/// All limits, or the keys of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct LimitSearch {
    pub name: Option<String>,
    /// Part of a key.
    pub q: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct RowName {
    pub kind: String,
    pub key: String,
}

impl RowName {
    pub fn new(kind: &str, key: &str) -> Self {
        Self { kind: kind.into(), key: key.into() }
    }

    pub fn unknown(&self) -> Refusal {
        crate::Error::UnknownRow { kind: self.kind.clone(), key: self.key.clone() }.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct ReplicaName {
    pub name: String,
}

/// The filters of the list of rows. An empty one is off, as a form sends it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    #[serde(rename = "q", skip_serializing_if = "String::is_empty")]
    pub text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kind: String,
    /// A row's state, `stuck` or `problems`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub state: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub replica: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub scope: String,
    /// A page token.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub after: String,
}

impl Search {
    pub fn of(kind: &str, state: &str, replica: &str) -> Self {
        Self { kind: kind.into(), state: state.into(), replica: replica.into(), ..Self::default() }
    }

    pub fn href(&self) -> String {
        href("rows", self)
    }
}

impl Place {
    pub fn parse(name: &str, query: &str) -> Result<Self, Refusal> {
        Ok(match name {
            "" | "overview" => Self::Overview,
            "rows" => Self::Rows(decode(query.as_bytes())?),
            "row" => Self::Row(decode(query.as_bytes())?),
            "retired" => Self::Retired(decode(query.as_bytes())?),
            "mail" => Self::Mail(decode(query.as_bytes())?),
            "replicas" => Self::Replicas(decode(query.as_bytes())?),
            "limits" => Self::Limits(decode(query.as_bytes())?),
            "replica" => Self::Replica(decode(query.as_bytes())?),
            _ => return Err(Refusal::not_found("the dashboard has no such page")),
        })
    }

    pub fn href(&self) -> String {
        match self {
            Self::Overview => "overview".into(),
            Self::Rows(search) => search.href(),
            Self::Row(row) => href("row", row),
            Self::Retired(search) => href("retired", search),
            Self::Mail(search) => href("mail", search),
            Self::Replicas(order) => href("replicas", order),
            Self::Limits(search) => href("limits", search),
            Self::Replica(replica) => href("replica", replica),
        }
    }
}

pub(super) fn href(name: &str, query: &impl Serialize) -> String {
    match serde_urlencoded::to_string(query).unwrap_or_default().as_str() {
        "" => name.into(),
        query => format!("{name}?{query}"),
    }
}

/// Reads a query or a form.
pub(super) fn decode<T: DeserializeOwned>(encoded: &[u8]) -> Result<T, Refusal> {
    serde_urlencoded::from_bytes(encoded).map_err(Refusal::invalid)
}
