//! The one reader and the one writer of the app's values: configs, checkpoints, mail, replies and a
//! cursor's rows. No number changes on its way, and no error quotes a value.

mod misfit;
mod read;
mod stored;
mod write;

pub use self::read::{from_bytes, from_str};
pub(crate) use self::stored::stored_len;
pub use self::write::to_string;

/// The deepest nesting that is read or written. It keeps the stack from overflowing.
const MOST_LEVELS: u8 = 128;

fn too_deep() -> String {
    format!("it is nested more than {MOST_LEVELS} levels deep")
}

#[cfg(test)]
mod tests;
