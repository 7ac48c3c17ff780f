//! Faults that break systems of this kind, each injected on a real server.

mod backlogs;
mod connections;
mod contention;
mod leases;
mod password;
mod pooler;
mod roles;
mod schema;
mod sessions;
mod settings;
mod stalls;
mod warnings;
