//! Captures a test's tracing events.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, LazyLock, Mutex};

use tracing::dispatcher::{self, DefaultGuard};
use tracing::field::{Field, Visit};
use tracing::{Dispatch, Level, Subscriber, span};
use tracing_subscriber::layer::{Context, Identity, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

/// While only one dispatcher exists, tracing asks the thread that first reaches a log statement
/// whether anyone wants it, and caches a "no" from another test's thread. A spare prevents that.
static SPARE: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(Registry::default()));

/// Field names and their values as text.
pub type Fields = BTreeMap<&'static str, String>;

#[derive(Clone, Debug)]
pub struct Event {
    pub level: Level,
    pub target: &'static str,
    pub message: String,
    pub fields: Fields,
    /// The enclosing spans' names and fields, innermost first.
    pub spans: Vec<(&'static str, Fields)>,
}

impl Event {
    /// A field of the event, or else of the nearest span that has it.
    pub fn field(&self, name: &str) -> Option<&str> {
        let of_spans = self.spans.iter().map(|(_, fields)| fields);
        let mut all = std::iter::once(&self.fields).chain(of_spans);
        all.find_map(|fields| fields.get(name)).map(String::as_str)
    }
}

/// The thread's default dispatcher for as long as this lives. Other threads' events are captured
/// only if the dispatcher is carried over to them.
pub struct Logs {
    events: Arc<Mutex<Vec<Event>>>,
    _default: DefaultGuard,
}

impl Logs {
    pub fn capture() -> Self {
        Self::capture_with(Identity::new())
    }

    /// The other layer gets the spans and events too.
    pub fn capture_with(other: impl Layer<Registry> + Send + Sync) -> Self {
        LazyLock::force(&SPARE);
        let events = Arc::default();
        let dispatch =
            Dispatch::new(Registry::default().with(other).with(Capture(Arc::clone(&events))));
        Self { events, _default: dispatcher::set_default(&dispatch) }
    }

    /// Every event so far, at every level.
    pub fn events(&self) -> Vec<Event> {
        self.filtered(|_| true)
    }

    /// The events at this level or a more severe one.
    pub fn at_least(&self, level: Level) -> Vec<Event> {
        self.filtered(|event| event.level <= level)
    }

    /// The events whose message contains the text.
    pub fn containing(&self, text: &str) -> Vec<Event> {
        self.filtered(|event| event.message.contains(text))
    }

    fn filtered(&self, wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        let events = self.events.lock().unwrap();
        events.iter().filter(|event| wanted(event)).cloned().collect()
    }
}

struct Capture(Arc<Mutex<Vec<Event>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Capture {
    fn on_new_span(&self, attributes: &span::Attributes, id: &span::Id, context: Context<S>) {
        let mut fields = Fields::new();
        attributes.record(&mut AsText(&mut fields));
        context.span(id).unwrap().extensions_mut().insert(fields);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record, context: Context<S>) {
        let span = context.span(id).unwrap();
        values.record(&mut AsText(span.extensions_mut().get_mut().unwrap()));
    }

    fn on_event(&self, event: &tracing::Event, context: Context<S>) {
        let mut fields = Fields::new();
        event.record(&mut AsText(&mut fields));
        let scope = context.event_scope(event).into_iter().flatten();
        let spans =
            scope.map(|span| (span.name(), span.extensions().get().cloned().unwrap())).collect();
        self.0.lock().unwrap().push(Event {
            level: *event.metadata().level(),
            target: event.metadata().target(),
            message: fields.remove("message").unwrap_or_default(),
            fields,
            spans,
        });
    }
}

struct AsText<'a>(&'a mut Fields);

impl Visit for AsText<'_> {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.insert(field.name(), format!("{value:?}"));
    }
}
