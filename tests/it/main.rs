//! The integration tests: one binary, to keep link time low, with a module for each topic.

mod support;

mod temp_postgres;
