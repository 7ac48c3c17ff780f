//! What the library logs at INFO and above. A test runs on one thread, and sees only its own.

use std::cell::{Cell, RefCell};
use std::fmt::Write;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

thread_local! {
    static LINES: RefCell<Vec<(Level, String)>> = RefCell::default();
    static PANIC_ON: Cell<Option<&'static str>> = Cell::default();
}

pub(super) fn capture() {
    // Another test may have been first.
    let _ = tracing::subscriber::set_global_default(Capture);
    LINES.take();
    PANIC_ON.take();
}

/// The lines at exactly this level since the last call, which drops all the others too.
pub fn take(level: Level) -> Vec<String> {
    LINES.take().into_iter().filter(|(own, _)| *own == level).map(|(_, line)| line).collect()
}

/// Panics in whoever next logs this text. An app's subscriber runs inside the library's actors.
pub fn panic_on(text: &'static str) {
    PANIC_ON.set(Some(text));
}

struct Capture;

impl Subscriber for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            write!(line, "{field}={value:?} ").unwrap();
        });
        if PANIC_ON.get().is_some_and(|text| line.contains(text)) {
            PANIC_ON.take();
            panic!("a bug in the subscriber");
        }
        LINES.with_borrow_mut(|lines| lines.push((*event.metadata().level(), line)));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        unreachable!("no span is enabled")
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
