//! The app's values come back unchanged, and stay out of errors.

mod round_trips;
mod secrets;
mod upgrade;
