//! What the integration tests share.

pub mod backup;
pub mod browser;
pub mod cli;
pub mod db;
pub mod fleet;
pub mod holder;
pub mod http;
pub mod incident;
pub mod logs;
pub mod nginx;
pub mod passes;
pub mod pgbouncer;
pub mod proxy;
pub mod recorder;
pub mod spans;
pub mod wait;
