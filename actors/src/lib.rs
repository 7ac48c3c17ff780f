//! The actors behind pgfleet.
