//! The database in memory keeps the contract that Postgres keeps.

use pgfleet_actors::sim::Database;

pgfleet_actors::store_contract!(
    #[tokio::test(start_paused = true)]
    Database
);
