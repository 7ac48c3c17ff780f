//! Listens for SIGTERM and Ctrl-C.
//!
//! Once a process has a handler for a signal, that signal never ends it in the usual way again.
//! So none is installed before the app asks for it, except in PID 1.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pgfleet_actors::mutex::lock;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag, low_level};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

/// The status that a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 128 + SIGINT;

/// One fleet's view of the signals that ask it to stop.
pub(crate) struct StopSignals {
    /// Whether one came before [`wait`](Self::wait) listened.
    came_early: Arc<AtomicBool>,
    _early_handlers: Handlers,
}

impl StopSignals {
    /// The kernel drops a signal that PID 1 has no handler for, so a container that is stopped
    /// during its start would run on until it is killed. In PID 1 this notes such a signal. That
    /// changes nothing for an app that never waits for it.
    pub(crate) fn new() -> Self {
        let came_early = Arc::new(AtomicBool::new(false));
        let signals: &[_] = if std::process::id() == 1 { &[SIGTERM, SIGINT] } else { &[] };
        // If the system refuses a handler, it refuses the one in `wait` too, which reports it.
        let note = |&signal| flag::register(signal, came_early.clone()).ok();
        Self { _early_handlers: Handlers(signals.iter().filter_map(note).collect()), came_early }
    }

    /// Waits for SIGTERM or Ctrl-C. After either, Ctrl-C ends the process at once.
    pub(crate) async fn wait(&self) -> io::Result<()> {
        let is_stopping = exit_on_ctrl_c_while_stopping()?;
        let came_early = self.came_early.load(Ordering::SeqCst);
        // A signal's handlers run in the order of their installation, maybe on another thread.
        // These come last, so a signal has been counted by the time that it wakes this task.
        // Tokio's own handler may be older, and would wake it too soon.
        let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        let mut reader = UnixStream::from_std(reader)?;
        let mut wakers = Handlers::default();
        for signal in [SIGTERM, SIGINT] {
            wakers.0.push(low_level::pipe::register(signal, writer.try_clone()?)?);
        }

        if came_early {
            is_stopping.store(true, Ordering::SeqCst);
        } else if !is_stopping.load(Ordering::SeqCst) {
            reader.read_u8().await?;
        }
        Ok(())
    }
}

/// Signal handlers that are removed when this is dropped.
#[derive(Default)]
struct Handlers(Vec<SigId>);

impl Drop for Handlers {
    fn drop(&mut self) {
        for handler in self.0.drain(..) {
            low_level::unregister(handler);
        }
    }
}

/// Installs the process's handlers once, and returns the flag that a first signal sets, unset. They
/// need no runtime, so they work while a pass blocks the app's.
///
/// A second SIGTERM does not end the process: supervisors and wrappers often send it twice.
fn exit_on_ctrl_c_while_stopping() -> io::Result<Arc<AtomicBool>> {
    static IS_STOPPING: Mutex<Option<Arc<AtomicBool>>> = Mutex::new(None);

    let mut installed = lock(&IS_STOPPING);
    if let Some(is_stopping) = &*installed {
        // An earlier fleet may have been stopped, and this one has a clean shutdown of its own.
        is_stopping.store(false, Ordering::SeqCst);
        return Ok(is_stopping.clone());
    }
    let is_stopping = Arc::new(AtomicBool::new(false));
    // Handlers run in this order, so the first Ctrl-C finds the flag unset and then sets it.
    flag::register_conditional_shutdown(SIGINT, INTERRUPTED, is_stopping.clone())?;
    flag::register(SIGINT, is_stopping.clone())?;
    flag::register(SIGTERM, is_stopping.clone())?;
    Ok(installed.insert(is_stopping).clone())
}
