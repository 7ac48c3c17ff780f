//! The facts that an action rests on, in the words that its user reads.

use serde::{Deserialize, Serialize};

use crate::admin::text::escape;

/// The most characters of a fact, so that a long reason cannot make a form too long to send.
const LONGEST: usize = 300;

/// Names and values. A form shows them, and sends them back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Seen(Vec<(String, String)>);

/// A fact that no longer holds.
pub struct Change {
    pub name: String,
    pub was: String,
    pub is: String,
}

impl Seen {
    pub const POLL_RATE: &str = "Poll rate";
    pub const TARGET: &str = "Target";
    pub const WEIGHT: &str = "Weight";

    pub fn add(&mut self, name: &str, value: impl AsRef<str>) {
        let mut value = escape(value.as_ref());
        if let Some((end, _)) = value.char_indices().nth(LONGEST) {
            value.replace_range(end.., "…");
        }
        self.0.push((name.into(), value));
    }

    pub fn facts(&self) -> &[(String, String)] {
        &self.0
    }

    /// It is empty if there is no such fact.
    pub fn get(&self, name: &str) -> &str {
        self.0.iter().find(|fact| fact.0 == name).map_or("", |fact| &fact.1)
    }

    pub fn changes_since(&self, earlier: &Self) -> Vec<Change> {
        let change = |(name, is): &(String, String)| {
            let was = Some(earlier.get(name)).filter(|was| !was.is_empty() && was != is)?;
            Some(Change { name: name.clone(), was: was.into(), is: is.clone() })
        };
        self.0.iter().filter_map(change).collect()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// What cannot be read has no facts, so its user is asked again.
    pub fn from_json(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }
}
