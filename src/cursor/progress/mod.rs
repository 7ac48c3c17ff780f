//! How far cursors have got, as any process can ask.

pub(super) mod declared;
pub(super) mod lag;
pub(super) mod passed;
