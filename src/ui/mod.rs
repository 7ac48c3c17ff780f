//! The dashboard, to mount in an app. Needs the feature `ui`, or one of `ui-axum-0_8` and `ui-actix-web`.
//!
//! It shows what is stuck, slow or hot, and reads all of that from the database through
//! [`inspect`](crate::inspect). So every replica of the app serves the same pages.
//!
//! ```no_run
//! use axum::Router;
//! use pgfleet::ui::{Access, Dashboard};
//!
//! # fn routes(fleet: pgfleet::Fleet) -> Router {
//! let dashboard = Dashboard::new(&fleet).allow_anyone(Access::read_only());
//! Router::new().nest_service("/admin/fleet", dashboard.axum_0_8())
//! # }
//! ```
//!
//! It shows nothing until the app has said who may see it. [`Dashboard::allow_anyone`] is for a route
//! behind the app's own login. Otherwise mount it with a callback that returns each request's [`Access`].
//!
//! # What keeps it safe
//!
//! - Only a POST changes anything, and only if the browser says that it came from the same origin, by
//!   `Sec-Fetch-Site` or else `Origin`. Where a proxy on plain HTTP hides that, the form must carry a token
//!   that only the dashboard's own pages have. A script should use the CLI.
//! - All text from the database is escaped. The content security policy allows only the dashboard's own
//!   scripts and styles, and no framing.
//! - Each action is logged at INFO under the target `pgfleet::ui`, with its [user](Access::user), and a failure at WARN.
//!
//! # Linking to it
//!
//! Later versions keep these addresses under the prefix: `overview`, `retired`, `mail`, `limits`, `replicas`,
//! `replica?name=`, `row?kind=&key=`, and `rows` with any of `q`, `kind`, `state`, `replica` and `scope`.
//! The markup, the forms and the links to a next page may change.

mod access;
mod action;
#[cfg(feature = "ui-actix-web")]
mod actix_web;
mod assets;
#[cfg(feature = "ui-axum-0_8")]
mod axum;
mod cache;
mod http;
#[cfg(feature = "ui-axum-0_8")]
mod login;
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
/// Browsers that show the same page share one read, so a page may be a few seconds out of date. The pages borrow at
/// most two connections from the fleet's [pool](Fleet::pool) at a time, and each form or action under way one. To keep
/// it from competing with passes for those, or to give it another role, start a second `Fleet` with no kinds for it.
#[derive(Clone)]
pub struct Dashboard {
    fleet: Fleet,
    inspector: Inspector,
    cache: Arc<Cache>,
    /// What a request gets where there is no callback, if the app has said.
    anyone: Option<Access>,
}

impl Dashboard {
    /// The fleet needs no kinds. It is only the way to the database.
    pub fn new(fleet: &Fleet) -> Self {
        Self {
            fleet: fleet.clone(),
            inspector: fleet.inspect(),
            cache: Arc::default(),
            anyone: None,
        }
    }

    /// Gives `access` to anyone who reaches it, where it is mounted with no callback. Use this behind
    /// the app's own login, as even [`Access::read_only`] shows keys and errors.
    #[must_use]
    pub fn allow_anyone(mut self, access: Access) -> Self {
        self.anyone = Some(access);
        self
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
