//! The dashboard, to mount in an app. Needs the feature `ui`, or one of `ui-axum-0_8` and `ui-actix-web`.
//!
//! It shows what is stuck, slow or hot, and reads all of that from the database through
//! [`inspect`](crate::inspect). So every replica of the app serves the same pages.
//!
//! ```no_run
//! use axum::Router;
//! use pgfleet::ui::Dashboard;
//!
//! # fn routes(fleet: pgfleet::Fleet) -> Router {
//! Router::new().nest_service("/admin/fleet", Dashboard::new(&fleet).axum_0_8())
//! # }
//! ```
//!
//! Mounted like this it is read-only and hides secrets, but it has no login of its own. Put it
//! behind the app's, or give it a callback that returns each request's [`Access`].

mod access;
mod action;
#[cfg(feature = "ui-actix-web")]
mod actix_web;
mod assets;
#[cfg(feature = "ui-axum-0_8")]
mod axum;
mod cache;
mod http;
mod pages;
mod place;
mod refusal;
mod respond;
#[cfg(feature = "ui-axum-0_8")]
mod serve;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::access::Access;
use self::cache::Cache;
use crate::Fleet;
use crate::inspect::Inspector;

/// The dashboard of one fleet. Clones share what they have read, so create it once.
///
/// Its pages borrow at most two connections from the fleet's [pool](Fleet::pool) at a time.
#[derive(Clone)]
pub struct Dashboard {
    fleet: Fleet,
    inspector: Inspector,
    cache: Arc<Cache>,
}

impl Dashboard {
    /// The fleet needs no kinds. It is only the way to the database.
    pub fn new(fleet: &Fleet) -> Self {
        Self { fleet: fleet.clone(), inspector: fleet.inspect(), cache: Arc::default() }
    }

    /// How long a statement, and the wait for its connection, may each take. 30 s by default.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.inspector = self.inspector.timeout(timeout);
        self
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("schema", &self.fleet.schema()).finish_non_exhaustive()
    }
}
