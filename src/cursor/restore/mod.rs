//! Whether a checkpoint still holds after the table was restored, replaced or filtered anew.

pub(super) mod copies;
pub(super) mod left_behind;
pub(super) mod refused;
pub(super) mod resume;
