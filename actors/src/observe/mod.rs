//! What a replica tells its app and its operators: events, status, metrics and log lines.

pub(crate) mod event;
mod forms;
pub(crate) mod metrics;
pub(crate) mod row_log;
pub(crate) mod status;
pub(crate) mod subscribers;
