//! The signals that ask a fleet to shut down.

#[cfg(unix)]
mod unix;

#[cfg(unix)]
pub(crate) use self::unix::StopSignals;

/// Outside Unix there is only Ctrl-C.
#[cfg(not(unix))]
pub(crate) struct StopSignals;

#[cfg(not(unix))]
impl StopSignals {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) async fn wait(&self) -> std::io::Result<()> {
        tokio::signal::ctrl_c().await
    }
}
