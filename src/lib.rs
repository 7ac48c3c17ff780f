//! pgfleet.

#[cfg(all(feature = "testing", unix))]
pub mod testing;

mod connect;
