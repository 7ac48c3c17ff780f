//! Delivering: finding the rows that come next, and checking that none was missed.

pub(super) mod audit;
pub(super) mod backlog;
pub(super) mod delivery;
pub(super) mod fetched;
pub(super) mod poll;
pub(super) mod queries;
