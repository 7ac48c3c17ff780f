//! Shows the library's warnings, such as what a migration waits for, and the dashboard's actions on
//! standard error.

use std::fmt::{Debug, Write};

use jiff::Timestamp;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::screen::note;

pub fn show() {
    let ours =
        Targets::new().with_target("pgfleet", Level::WARN).with_target("pgfleet::ui", Level::INFO);
    let subscriber = tracing_subscriber::registry().with(ours).with(Lines);
    // It fails only if one is set already.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = match event.metadata().target().starts_with("pgfleet::ui") {
            true => format!("{:.0}", Timestamp::now()),
            false => "warning:".into(),
        };
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        note(&line);
    }
}
