//! The integration tests: one binary, to keep link time low, with a module for each topic.

mod support;

mod bad_input;
mod claiming;
mod cli;
mod control;
mod cursors;
mod dashboard;
mod drivers;
mod errors;
mod faults;
mod fence;
mod grants;
mod harness;
mod life;
mod limits;
mod mail;
mod manual;
mod observing;
mod placement;
mod processes;
mod recovery;
mod rows_from;
mod running;
#[cfg(feature = "schedule")]
mod schedules;
mod seeing;
mod single_tick;
mod temp_postgres;
#[cfg(target_os = "linux")]
mod temp_postgres_cleanup;
mod values;
mod views;
mod waking;
