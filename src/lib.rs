//! pgfleet.
