//! What the store tells a replica so that it can check what it knows, without reading it all again.

use crate::model::{RowId, RowVersion, Token};

/// How many claims have been freed, counted in two ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FreedCount {
    /// Those that the change feed has named since the request's mark.
    pub listed: u64,
    /// A number that is kept apart from the feed, and rises by one with each freed claim. It may
    /// change in any way when a lease begins or ends, or gives up its claim on the manager row.
    /// It is present if it was asked for, or if the listing missed something.
    pub total: Option<u64>,
}

/// One page of the rows that a lease is eligible for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versions {
    /// By ascending id. There may be none, even if more pages follow.
    pub rows: Vec<(RowId, RowVersion)>,
    /// The last id that the page covers. `None` if it reaches the end of the table.
    pub goes_on_after: Option<RowId>,
}

/// Sums up a lease's claims, apart from the one on the manager row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClaimsChecksum {
    /// How many there are.
    pub count: u64,
    /// The exclusive or of their tokens.
    pub tokens: i64,
    /// Whether a wake, a requested firing or mail may be waiting for one of their rows.
    pub has_requests: bool,
}

/// The checksum of claims that nothing waits for.
impl FromIterator<Token> for ClaimsChecksum {
    fn from_iter<I: IntoIterator<Item = Token>>(tokens: I) -> Self {
        tokens.into_iter().fold(Self::default(), |sum, token| Self {
            count: sum.count + 1,
            tokens: sum.tokens ^ token.0,
            ..sum
        })
    }
}
