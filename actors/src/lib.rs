//! The actors behind [pgfleet](https://docs.rs/pgfleet), their messages, and the plain values that
//! they decide with. This crate is internal and promises nothing: depend on `pgfleet` instead.
//!
//! ```text
//! control messages ──▶ Manager ──listing──▶ PoolActor ──start, stop──▶ InstanceActor ──▶ pass
//!                      ↺ Reconcile          ↺ RetryClaim               ↺ every poll_rate
//! ```
//!
//! The actors reach the database through [`store::Store`] and the app through [`worker::Factory`].
//! Nothing here iterates a hash map or reads the wall clock, so a seed replays a run exactly.

mod config;
mod error;
mod instance;
pub mod json;
mod lease;
mod manager;
pub mod messages;
pub mod model;
mod observe;
mod planner;
mod pool;
mod replica;
#[cfg(feature = "sim")]
pub mod sim;
pub mod store;
pub mod trace;
pub mod worker;

pub use config::kind::Kind;
pub use config::retry::RetryPolicy;
pub use config::{ManagerConfig, RunnerConfig};
pub use error::failure::{Fault, RetryAfter};
pub use error::{
    BoxError, Cause, Error, describe_chain, describe_panic, is_retryable_sqlstate, secrets,
};
pub use lease::{Lease, LeaseKeeper};
pub use manager::{Manager, Running, shut_down};
pub use observe::event::{Event, Events};
pub use observe::status::{
    BackoffStatus, Health, HealthProbe, InstanceStatus, ReplicaState, Status,
};
pub use replica::Setup;
