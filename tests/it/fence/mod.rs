//! Fenced writes: none is late, and none is reported as something that it was not.

mod checkpoints;
mod escapes;
mod isolation;
mod late_commits;
mod memory;
pub mod pending;
mod prepared;
mod races;
pub mod round_trips;
mod sql;
mod transactions;
