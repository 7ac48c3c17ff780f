//! Cursors that share one table by the hash of a column.

pub(super) mod handover;
pub(super) mod inherited;
pub(super) mod moved;
pub(super) mod reshard;
pub(super) mod shard;
pub(super) mod siblings;
