//! The pages' addresses. All are one level below the prefix and relative, so the pages need not
//! know the prefix, and a proxy may change it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::refusal::Refusal;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Overview,
    Rows(Search),
    Row(RowName),
    Replicas,
    Replica(ReplicaName),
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
            "replicas" => Self::Replicas,
            "replica" => Self::Replica(decode(query.as_bytes())?),
            _ => return Err(Refusal::not_found("the dashboard has no such page")),
        })
    }

    pub fn href(&self) -> String {
        match self {
            Self::Overview => "overview".into(),
            Self::Rows(search) => search.href(),
            Self::Row(row) => href("row", row),
            Self::Replicas => "replicas".into(),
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
