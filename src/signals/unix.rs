//! Listens for SIGTERM and Ctrl-C.
//!
//! Once a process has a handler for a signal, that signal never ends it in the usual way again.
//! So none is installed before the app asks for it, except in PID 1.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Once};

use pgfleet_actors::mutex::lock;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag, low_level};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

/// The status that a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 128 + SIGINT;

/// Set by a first signal, for the whole process.
static IS_STOPPING: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// One fleet's view of the signals that ask it to stop.
pub(crate) struct StopSignals {
    /// Whether one came before [`wait`](Self::wait) listened.
    came_early: Arc<AtomicBool>,
    _early_handlers: Handlers,
    first_wait: Once,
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
        let _early_handlers = Handlers(signals.iter().filter_map(note).collect());
        Self { came_early, _early_handlers, first_wait: Once::new() }
    }

    /// Waits for SIGTERM or Ctrl-C. After either, Ctrl-C ends the process at once.
    ///
    /// If the future is dropped, the next call hears of a signal that came in between.
    pub(crate) async fn wait(&self) -> io::Result<()> {
        // An earlier fleet may have been stopped, and this one has a clean shutdown of its own.
        self.first_wait.call_once(|| IS_STOPPING.store(false, Ordering::SeqCst));
        exit_on_ctrl_c_while_stopping()?;
        // Read before the wakers are installed, which waits for any handlers that are running.
        let came_early = self.came_early.load(Ordering::SeqCst);
        // A signal's handlers run in the order of their installation, maybe on another thread.
        // These come last, so a signal has been counted by the time that it wakes this task.
        // `tokio::signal` could wake it sooner, since the app may have installed that first.
        let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        let mut reader = UnixStream::from_std(reader)?;
        let mut wakers = Handlers::default();
        for signal in [SIGTERM, SIGINT] {
            wakers.0.push(low_level::pipe::register(signal, writer.try_clone()?)?);
        }

        if !came_early && !IS_STOPPING.load(Ordering::SeqCst) {
            reader.read_u8().await?;
        }
        IS_STOPPING.store(true, Ordering::SeqCst);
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

/// Installs the process's handlers once. They need no runtime, so they work while a pass blocks
/// the app's.
///
/// A second SIGTERM does not end the process: supervisors and wrappers often send it twice.
fn exit_on_ctrl_c_while_stopping() -> io::Result<()> {
    static IS_INSTALLED: Mutex<bool> = Mutex::new(false);

    let mut is_installed = lock(&IS_INSTALLED);
    if !*is_installed {
        // Handlers run in this order, so the first Ctrl-C finds the flag unset and then sets it.
        flag::register_conditional_shutdown(SIGINT, INTERRUPTED, IS_STOPPING.clone())?;
        flag::register(SIGINT, IS_STOPPING.clone())?;
        flag::register(SIGTERM, IS_STOPPING.clone())?;
        *is_installed = true;
    }
    Ok(())
}
