//! Fenced writes: none is late, and none is reported as something that it was not.

mod checkpoints;
mod escapes;
mod isolation;
mod late_commits;
mod races;
mod sql;
mod transactions;
