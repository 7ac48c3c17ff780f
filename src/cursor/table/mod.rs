//! The followed table: what it is like, and what a cursor needs of it.

pub(super) mod catalog;
pub(super) mod ddl;
pub(super) mod layout;
pub(super) mod needs;
