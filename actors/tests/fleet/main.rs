//! The real actors with their shipped defaults, in virtual time, over the database in memory.

mod contract;
