//! Converts between a [`TraceParent`] and the spans of `tracing-opentelemetry`.

use opentelemetry::Context;
use opentelemetry::trace::{self as otel, SpanContext, TraceContextExt, TraceFlags, TraceState};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::{TraceId, TraceParent};

impl TraceParent {
    /// That of the span which the caller runs in, whether `tracing` or OpenTelemetry's own API made it.
    pub(crate) fn current() -> Option<Self> {
        Context::map_current(Self::in_context).or_else(|| Self::of(&Span::current()))
    }

    pub(crate) fn of(span: &Span) -> Option<Self> {
        Self::in_context(&span.context())
    }

    fn in_context(context: &Context) -> Option<Self> {
        let span = context.span();
        let span = span.span_context();
        span.is_valid().then(|| Self {
            trace_id: TraceId(span.trace_id().to_bytes()),
            span_id: u64::from_be_bytes(span.span_id().to_bytes()),
            flags: span.trace_flags().to_u8(),
        })
    }

    fn remote_span(self) -> SpanContext {
        let (trace_id, flags) =
            (otel::TraceId::from_bytes(self.trace_id.0), TraceFlags::new(self.flags));
        SpanContext::new(trace_id, self.span_id.into(), flags, true, TraceState::NONE)
    }
}

/// The span for one delivery of mail. In logs it lies within the span that takes the mail.
///
/// In traces, an ask's is a child of the asker's. A tell's begins a trace, with a link to the sender's
/// span, as that may have ended weeks ago. Mail with no trace context stays in the trace of its pass.
pub(crate) fn mail_span(
    kind: &str,
    key: &str,
    id: i64,
    is_ask: bool,
    sender: Option<TraceParent>,
) -> Span {
    let role = if is_ask { "server" } else { "consumer" };
    let span = tracing::info_span!("mail", kind, key, id, otel.kind = role);
    if let Some(sender) = sender.map(TraceParent::remote_span) {
        // These fail only if nothing exports the span.
        if is_ask {
            let _ = span.set_parent(Context::new().with_remote_span_context(sender));
        } else {
            let _ = span.set_parent(Context::new());
            span.add_link(sender);
        }
    }
    span
}
