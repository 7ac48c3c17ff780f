//! Upgrades from each release to today's code, as real processes on real Postgres.
//! `scripts/check-release` builds the releases, and then runs these tests.

mod cli;
mod database;
mod grants;
mod json;
mod ledger;
mod programs;
mod stored;
mod upgrade;
#[expect(dead_code, reason = "these tests use only some of the ways to wait")]
#[path = "../it/support/wait.rs"]
mod wait;
