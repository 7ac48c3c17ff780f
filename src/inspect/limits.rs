//! A shared limit's use.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::json;
use super::listing::{KEY, Listed, SortKey};

/// A [shared limit](crate::SetLimit), or one of its keys that was used lately, from the view `limit_use`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LimitUse {
    /// The limit's name.
    pub name: String,
    /// It is empty for the permits that are acquired without one.
    pub key: String,
    /// The most permits in any `per`.
    pub rate: Option<u32>,
    /// The rate's period.
    #[serde(with = "json")]
    pub per: Duration,
    /// How many more there may be after a quiet time.
    pub burst: u32,
    /// The most permits at one time.
    pub at_once: Option<u32>,
    /// About how many the replicas borrowed in the last `per`, if there is a rate.
    pub used: Option<u64>,
    /// How many are out, if there is an `at_once`.
    pub in_use: Option<u64>,
    /// About how many callers wait.
    pub waiting: u64,
    /// When its pause ends.
    #[serde(with = "json")]
    pub paused_until: Option<Timestamp>,
}

impl Listed for LimitUse {
    const VIEW: &str = "limit_use";
    const COLUMNS: &str = "name, key, rate, extract(epoch FROM per) AS per, burst, at_once, used, in_use, waiting, paused_until";
    const SORT_KEY: SortKey = &[("name", "text"), KEY];
}
