//! Exports a test's OpenTelemetry spans to memory.
//!
//! It stands in for `opentelemetry_sdk`, which would change the features of crates that the
//! whole workspace is built on.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use opentelemetry::trace::{
    Span, SpanBuilder, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags,
    TraceState, Tracer,
};
use opentelemetry::{Context, KeyValue};

#[derive(Clone, Debug)]
pub struct Exported {
    pub name: String,
    pub kind: Option<SpanKind>,
    pub context: SpanContext,
    pub parent: Option<SpanId>,
    pub links: Vec<SpanContext>,
    pub events: Vec<String>,
    pub ended: SystemTime,
}

/// A tracer that samples every span, and keeps those that have ended.
#[derive(Clone, Default)]
pub struct InMemory(Arc<Mutex<Vec<Exported>>>);

impl InMemory {
    /// The ended spans of this name, in the order of their ends.
    pub fn named(&self, name: &str) -> Vec<Exported> {
        self.0.lock().unwrap().iter().filter(|span| span.name == name).cloned().collect()
    }
}

impl Tracer for InMemory {
    type Span = Open;

    fn build_with_context(&self, builder: SpanBuilder, within: &Context) -> Open {
        let parent = Some(within.span().span_context().clone()).filter(SpanContext::is_valid);
        let trace_id = parent.as_ref().map_or(rand::random::<u128>().into(), SpanContext::trace_id);
        let span_id = rand::random::<u64>().into();
        let span = Exported {
            name: builder.name.into(),
            kind: builder.span_kind,
            context: SpanContext::new(
                trace_id,
                span_id,
                TraceFlags::SAMPLED,
                false,
                TraceState::NONE,
            ),
            parent: parent.map(|parent| parent.span_id()),
            links: builder.links.into_iter().flatten().map(|link| link.span_context).collect(),
            events: builder.events.into_iter().flatten().map(|event| event.name.into()).collect(),
            ended: SystemTime::UNIX_EPOCH,
        };
        Open { span, exporter: Some(self.clone()) }
    }
}

pub struct Open {
    span: Exported,
    exporter: Option<InMemory>,
}

impl Span for Open {
    fn add_event_with_timestamp<T>(&mut self, name: T, _: SystemTime, _: Vec<KeyValue>)
    where
        T: Into<Cow<'static, str>>,
    {
        self.span.events.push(name.into().into());
    }

    fn span_context(&self) -> &SpanContext {
        &self.span.context
    }

    fn is_recording(&self) -> bool {
        self.exporter.is_some()
    }

    fn set_attribute(&mut self, _: KeyValue) {}

    fn set_status(&mut self, _: Status) {}

    fn update_name<T: Into<Cow<'static, str>>>(&mut self, name: T) {
        self.span.name = name.into().into();
    }

    fn add_link(&mut self, context: SpanContext, _: Vec<KeyValue>) {
        self.span.links.push(context);
    }

    fn end_with_timestamp(&mut self, ended: SystemTime) {
        if let Some(exporter) = self.exporter.take() {
            exporter.0.lock().unwrap().push(Exported { ended, ..self.span.clone() });
        }
    }
}
