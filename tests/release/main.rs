//! Runs the last release beside today's code, as real processes on real Postgres.
//! `scripts/check-release` builds the release, and then runs these tests.

mod cli;
mod database;
mod grants;
mod json;
mod ledger;
mod programs;
mod rolling;
mod schedules;
mod shards;
mod stored;
#[expect(dead_code, reason = "these tests use only some of the ways to wait")]
#[path = "../it/support/wait.rs"]
mod wait;
