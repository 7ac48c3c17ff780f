//! A row that is retired.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::json;
use super::listing::{KEY, KIND, Listed, SortKey};

/// A row that is [retired](crate::Retire), from the view `retired`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RetiredRow {
    /// Its kind.
    pub kind: String,
    /// Its key.
    pub key: String,
    /// Its scope, which is empty at the root.
    pub scope: String,
    /// When it was retired.
    #[serde(with = "json")]
    pub retired_at: Timestamp,
    /// Whether it is suspended, as it will still be when it comes back.
    pub suspended: bool,
    /// The reason that was given for that.
    pub suspended_reason: Option<String>,
}

impl Listed for RetiredRow {
    const VIEW: &str = "retired";
    const COLUMNS: &str = "kind, key, scope, retired_at, suspended, suspended_reason";
    const SORT_KEY: SortKey = &[KIND, KEY];
}
