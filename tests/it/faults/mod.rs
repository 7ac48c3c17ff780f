//! Faults that break systems of this kind, each injected on a real server.

mod connections;
mod contention;
mod leases;
mod schema;
mod settings;
