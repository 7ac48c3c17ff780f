//! The W3C trace context that mail carries, and with the feature `opentelemetry`, its spans.

#[cfg(feature = "opentelemetry")]
mod otel;

use std::fmt;

#[cfg(feature = "opentelemetry")]
pub(crate) use self::otel::mail_span;

/// Names a trace. It displays as the 32 digits that a tracing system searches by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceId([u8; 16]);

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// The value of a `traceparent` header. It displays in that header's version 00.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub(crate) trace_id: TraceId,
    span_id: u64,
    flags: u8,
}

impl TraceParent {
    /// Gives `None` for a value that W3C's standard says to ignore.
    pub fn parse(header: &str) -> Option<Self> {
        let mut fields = header.trim_matches([' ', '\t']).split('-');
        let mut number = |digits: usize| {
            let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let field = fields.next().filter(|f| f.len() == digits && f.bytes().all(is_digit))?;
            u128::from_str_radix(field, 16).ok()
        };
        let (version, trace_id, span_id, flags) =
            (number(2)?, number(32)?, number(16)?, number(2)?);
        // A later version may add fields.
        let is_known = if version == 0 { fields.next().is_none() } else { version != 0xff };
        (is_known && trace_id != 0 && span_id != 0).then_some(Self {
            trace_id: TraceId(trace_id.to_be_bytes()),
            span_id: span_id.try_into().ok()?,
            flags: flags.try_into().ok()?,
        })
    }

    /// Without the feature `opentelemetry`, no span has one.
    #[cfg(not(feature = "opentelemetry"))]
    pub(crate) fn current() -> Option<Self> {
        None
    }

    #[cfg(not(feature = "opentelemetry"))]
    pub(crate) fn of(_: &tracing::Span) -> Option<Self> {
        None
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{:016x}-{:02x}", self.trace_id, self.span_id, self.flags)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID: &str = "00-0af7651916cd43dd8448eb211c80319c-07ad6b7169203331-01";

    fn written(header: &str) -> Option<String> {
        TraceParent::parse(header).map(|parent| parent.to_string())
    }

    #[test]
    fn a_later_version_is_read_as_far_as_this_one_goes() {
        let later = format!("cc{}-more", &VALID[2..]);
        for header in [VALID, &format!(" {VALID}\t"), &later] {
            assert_eq!(written(header).as_deref(), Some(VALID), "{header}");
        }
    }

    #[test]
    fn what_the_standard_calls_invalid_is_ignored() {
        for header in [
            String::new(),
            VALID.to_uppercase(),
            format!("{VALID}-more"),
            format!("{VALID}\n"),
            format!("ff{}", &VALID[2..]),
            VALID[..52].to_owned(),
            VALID.replace("-07", "-+7"),
            VALID.replace("0af7", "é7a"),
            VALID.replace("07ad6b7169203331", &"0".repeat(16)),
            VALID.replace("0af7651916cd43dd8448eb211c80319c", &"0".repeat(32)),
        ] {
            assert_eq!(written(&header), None, "{header}");
        }
    }
}
