//! Tools for an app's own tests. Needs the `testing` feature and a Unix system.

mod binaries;
mod keeper;
mod postgres;

pub use postgres::{TempPostgres, TempPostgresBuilder};
