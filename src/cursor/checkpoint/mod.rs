//! What a cursor stores, and which rows that counts as passed.

pub(super) mod delivered;
pub(super) mod position;
pub(super) mod rule;
pub(super) mod snapshot;
pub(super) mod start;
