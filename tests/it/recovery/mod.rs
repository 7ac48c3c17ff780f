//! Databases that go back in time, move, or are upgraded.

mod failovers;
mod loads;
mod upgrades;
