//! The one reader and the one writer of the app's values: configs, checkpoints, mail, replies and a
//! cursor's rows.

pub(crate) mod forms;
mod read;

pub use serde_json::to_string;

pub use self::read::{from_bytes, from_str};

#[cfg(test)]
mod tests;
