//! Labels, loads and the reasons to wait, as the views give them and as the tables show them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use clap::ValueEnum;
use serde::Deserialize;

/// Why a row has fewer holders than it should.
#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum WaitReason {
    NoReplica,
    NoLabels,
    Standby,
    NoRoom,
    Handoff,
    /// A word of a later version of the schema.
    #[serde(other)]
    #[value(skip)]
    Unknown,
}

/// What a replica carries, by kind.
#[derive(Deserialize)]
pub struct Loads {
    pub relative_size: u32,
    weight: BTreeMap<String, u64>,
    load: BTreeMap<String, f64>,
    max_weight: BTreeMap<String, u64>,
}

impl Loads {
    /// Whether this tells anything that the number of the replica's rows does not.
    pub fn says_more_than(&self, rows: u64) -> bool {
        self.relative_size != 1
            || !self.max_weight.is_empty()
            || self.weight.values().sum::<u64>() != rows
    }
}

/// Each kind with its load. One that has a ceiling also shows how much of that is used.
impl fmt::Display for Loads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |kind: &String| {
            let weight = self.weight.get(kind).copied().unwrap_or(0);
            let load = self.load.get(kind).copied().unwrap_or(0.0);
            let load = if load < 1.0 { load } else { (load * 10.0).round() / 10.0 };
            match self.max_weight.get(kind) {
                None => format!("{kind} {load}"),
                Some(most) if self.relative_size == 1 => format!("{kind} {weight} of {most}"),
                Some(most) => format!("{kind} {load} (weight {weight} of {most})"),
            }
        };
        let kinds: BTreeSet<_> = self.weight.keys().chain(self.max_weight.keys()).collect();
        f.write_str(&kinds.into_iter().map(describe).collect::<Vec<_>>().join(", "))
    }
}

/// Labels in the form that `--requires` takes, with commas between them.
pub fn pairs(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
}
