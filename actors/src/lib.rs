//! The actors behind [pgfleet](https://docs.rs/pgfleet), their messages, and the plain values that
//! they decide with. This crate is internal and promises nothing: depend on `pgfleet` instead.
//!
//! ```text
//! control messages ──▶ Manager ──listing──▶ PoolActor ──start, stop──▶ InstanceActor ──▶ pass
//!                      ↺ Reconcile          ↺ RetryClaim               ↺ every poll_rate
//! ```
//!
//! The actors reach the database through [`store::Store`] and the app through [`pass::Factory`].
//! Nothing here iterates a hash map or reads the wall clock, so a seed replays a run exactly.

mod alarm;
mod audit;
mod cause;
pub mod command;
mod config;
mod error;
mod event;
mod failure;
mod instance;
pub mod json;
mod kind;
mod lease;
pub mod mail;
mod manager;
mod member;
pub mod messages;
mod metrics;
pub mod mutex;
mod outage;
pub mod pass;
mod planner;
mod pool;
mod replica;
mod report;
mod retry;
pub mod row;
mod row_log;
mod run;
pub mod secrets;
mod session;
mod setup;
#[cfg(feature = "sim")]
pub mod sim;
mod status;
pub mod store;
mod subscribers;
mod summary;

pub use cause::{Cause, describe_chain};
pub use config::{ManagerConfig, RunnerConfig};
pub use error::{BoxError, Error, is_retryable_sqlstate};
pub use event::{Event, Events};
pub use failure::RetryAfter;
pub use kind::Kind;
pub use lease::{Lease, LeaseKeeper};
pub use manager::{Manager, shut_down};
pub use retry::RetryPolicy;
pub use setup::{Running, Setup};
pub use status::{BackoffStatus, Health, HealthProbe, InstanceStatus, ReplicaState, Status};
