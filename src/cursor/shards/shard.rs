//! Hash shards: which of a table's rows are one shard's.
//!
//! A value's hash is the first four bytes of the SHA-256 of its text in UTF-8, as a big-endian
//! number. Checkpoints depend on that, so it can never change. Postgres's own hash functions differ
//! between architectures, and a server in FIPS mode has no `md5`.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::pg::quote;

/// Each shard hashes every new row, so more than this would only add load.
const MOST_SHARDS: u32 = 1024;

/// The `shard` of a config or of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Shard {
    pub(crate) by: String,
    pub(crate) index: u32,
    pub(crate) of: u32,
}

impl Shard {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { index, of, .. } = self;
        if !(1..=MOST_SHARDS).contains(of) {
            return Err(Error::Invalid(format!(
                "the number of shards is {of}; it must be from 1 to {MOST_SHARDS}"
            )));
        }
        if index >= of {
            return Err(Error::Invalid(format!(
                "the shard's index is {index}; with {of} shards it must be from 0 to {}",
                of - 1
            )));
        }
        Ok(())
    }

    /// What all the shards of one cursor have in common: the column, and their number.
    pub(crate) fn split(&self) -> (&str, u32) {
        (&self.by, self.of)
    }

    /// Whether a row can be in both shards.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let (mut divisor, mut rest) = (self.of, other.of);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        self.by != other.by || self.index.checked_rem(divisor) == other.index.checked_rem(divisor)
    }

    /// The name of the cursor, if this shard's key is the usual `NAME/INDEX`.
    pub(crate) fn name_in<'k>(&self, key: &'k str) -> Option<&'k str> {
        self.prefix_in(key)?.strip_suffix('/')
    }

    /// What comes before the index, if this shard's key ends in it.
    pub(crate) fn prefix_in<'k>(&self, key: &'k str) -> Option<&'k str> {
        key.strip_suffix(&self.index.to_string())
    }
}

/// Names a shard, or the lack of one, in an error.
pub(crate) fn describe(shard: Option<&Shard>) -> String {
    match shard {
        Some(Shard { by, index, of }) => format!("shard {index} of {of} by {}", quote(by)),
        None => "an unsharded cursor".to_owned(),
    }
}

/// The types that [`hash`] takes, for an error.
pub(crate) const HASHED_TYPES: &str =
    "an integer, numeric, text, varchar, char, uuid, bytea or boolean column, or a domain over one";

/// SQL for the hash of a column. There is none unless equal values of its type have the same text
/// in every session and version. `text_encoding` is the one to hash text in.
pub(crate) fn hash(column: &str, base_type: &str, text_encoding: &str) -> Option<String> {
    let column = quote(column);
    let bytes = match base_type {
        "int2" | "int4" | "int8" | "uuid" | "bool" | "text" | "varchar" | "bpchar" => {
            // The cast drops the padding of a char(n), which its comparisons ignore too.
            format!("convert_to({column}::text, '{text_encoding}')")
        }
        "numeric" => format!("convert_to(trim_scale({column})::text, 'UTF8')"),
        "bytea" => column,
        _ => return None,
    };
    Some(format!(
        "coalesce(('x' || encode(substr(sha256({bytes}), 1, 4), 'hex'))::bit(32)::bigint, 0)"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_shards_may_overlap_exactly_when_some_hash_is_in_both() {
        let by = |by: &str, index, of| Shard { by: by.to_owned(), index, of };
        let all: Vec<_> = (1..=12).flat_map(|of| (0..of).map(move |i| by("a", i, of))).collect();
        for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            let shared = (0..a.of * b.of).any(|n| n % a.of == a.index && n % b.of == b.index);
            assert_eq!(a.may_overlap(b), shared, "{a:?} {b:?}");
        }
        assert!(by("a", 0, 2).may_overlap(&by("b", 1, 2)));
    }
}
