//! Listens for SIGTERM and Ctrl-C.
//!
//! Once a process has a handler for a signal, that signal never ends it in the usual way again.
//! So none is installed before the app asks for it, except in PID 1.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag, low_level};
use tokio::io::AsyncReadExt;

/// The status that a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 128 + SIGINT;

/// Set by a first signal, for the whole process.
static IS_STOPPING: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// One fleet's view of the signals that ask it to stop.
pub(crate) struct StopSignals(Mutex<SignalState>);

#[derive(Default)]
struct SignalState {
    /// Whether a signal came before there was a listener.
    came_early: Arc<AtomicBool>,
    early_handlers: Handlers,
    /// Made by the first wait.
    listener: Option<Arc<Listener>>,
}

impl StopSignals {
    /// The kernel drops a signal that PID 1 has no handler for, so a container that is stopped
    /// during its start would run on until it is killed. In PID 1 this notes such a signal. That
    /// changes nothing for an app that never waits for it.
    pub(crate) fn new() -> Self {
        let mut state = SignalState::default();
        if std::process::id() == 1 {
            // If the system refuses a handler, it refuses those of `wait` too, which reports it.
            state.note_early_signals().ok();
        }
        Self(Mutex::new(state))
    }

    /// Waits for SIGTERM or Ctrl-C. After either, Ctrl-C ends the process at once.
    ///
    /// If the future is dropped, the next call hears of a signal that came in between.
    pub(crate) async fn wait(&self) -> io::Result<()> {
        let listener = self.0.lock().listener()?;
        listener.heard().await
    }
}

impl SignalState {
    fn note_early_signals(&mut self) -> io::Result<()> {
        let mut handlers = Handlers::default();
        for signal in [SIGTERM, SIGINT] {
            handlers.0.push(flag::register(signal, self.came_early.clone())?);
        }
        self.early_handlers = handlers;
        Ok(())
    }

    fn listener(&mut self) -> io::Result<Arc<Listener>> {
        if let Some(listener) = &self.listener {
            return Ok(listener.clone());
        }
        // So that no signal is lost while the other handlers are installed.
        self.note_early_signals()?;
        // An earlier fleet may have been stopped, and this one has a clean shutdown of its own.
        IS_STOPPING.store(false, Ordering::SeqCst);
        exit_on_ctrl_c_while_stopping()?;
        // A signal's handlers run in the order of their installation, maybe on another thread.
        // The listener's come last, so a signal has been counted by the time that it wakes a task.
        // `tokio::signal` could wake one sooner, since the app may have installed that first.
        let listener = Arc::new(Listener::new()?);
        // Removing a handler waits for those that are running, so none of them sees the flag set here.
        self.early_handlers = Handlers::default();
        if self.came_early.load(Ordering::SeqCst) {
            IS_STOPPING.store(true, Ordering::SeqCst);
            listener.mark_heard()?;
        }
        Ok(self.listener.insert(listener).clone())
    }
}

/// A socket that holds a byte from the first signal on. It belongs to no runtime.
struct Listener {
    /// Dropped first, so that none of them writes to a closed socket.
    _handlers: Handlers,
    reader: UnixStream,
    writer: UnixStream,
}

impl Listener {
    fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let mut handlers = Handlers::default();
        for signal in [SIGTERM, SIGINT] {
            handlers.0.push(low_level::pipe::register(signal, writer.try_clone()?)?);
        }
        Ok(Self { _handlers: handlers, reader, writer })
    }

    async fn heard(&self) -> io::Result<()> {
        // Tokio would not read on the first poll, which may be the only one in a `select!` loop.
        if (&self.reader).read_exact(&mut [0]).is_err() {
            tokio::net::UnixStream::from_std(self.reader.try_clone()?)?.read_u8().await?;
        }
        // Puts the byte back, for the fleet's other waits.
        self.mark_heard()
    }

    fn mark_heard(&self) -> io::Result<()> {
        match (&self.writer).write_all(&[0]) {
            // A full socket holds a byte already.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            outcome => outcome,
        }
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

    let mut is_installed = IS_INSTALLED.lock();
    if !*is_installed {
        // Handlers run in this order, so the first Ctrl-C finds the flag unset and then sets it.
        flag::register_conditional_shutdown(SIGINT, INTERRUPTED, IS_STOPPING.clone())?;
        flag::register(SIGINT, IS_STOPPING.clone())?;
        flag::register(SIGTERM, IS_STOPPING.clone())?;
        *is_installed = true;
    }
    Ok(())
}
