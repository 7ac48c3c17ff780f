//! The real actors with their shipped defaults, in virtual time, over the database in memory.

mod backoff;
mod balance;
mod cadence;
mod contract;
mod cost;
mod death;
mod failures;
mod floods;
mod handoff;
mod healthy;
mod leases;
mod managers;
mod messages;
mod outages;
mod placement;
mod reports;
mod restores;
mod shutdown;
mod simulation;
mod stopping;
mod support;
mod targets;
mod wakes;
mod workers;
