//! What lies behind an error: its words, and the driver's own error if there was one.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::secrets::mask;

/// What lies behind an error. It displays as, and dereferences to, the whole of what went wrong,
/// with secrets masked.
///
/// If a driver reported it, the driver's error is the [`source`](Error::source), both of this and
/// of the error that holds this. Two causes are equal if their words are.
///
/// # Secrets
///
/// These are masked here, in a pass's error or panic, and in the reason for refusing mail:
///
/// | What | Example |
/// | --- | --- |
/// | A URL's login, the values in its query, and the parts of its path that look like generated keys | `https://***@api.example/hooks/***?page=***` |
/// | A value whose name ends in `password`, `secret`, `token`, `api_key`, `authorization`, `cookie` or the like | `password=***`, `"clientSecret": "***"` |
/// | Bearer tokens, JWTs, PEM keys, and the keys of some widely used services, such as `sk_live_…` and `ghp_…` | `Bearer ***` |
/// | Input that Postgres quotes. Its DETAIL, which can quote a whole row, is left out; the server's own log has it. | `invalid input syntax for type uuid: "***"` |
///
/// When a config, a checkpoint, mail, a reply or a cursor's row does not fit its type, the error names the field and
/// the types, and never the value:
///
/// ```text
/// the row's config is not valid: field `hooks[0].port`: invalid type: string, expected u16
/// ```
#[derive(Clone)]
pub struct Cause {
    words: Arc<str>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl Cause {
    /// One that is worded as `source` and its own sources are.
    #[doc(hidden)]
    pub fn new(source: impl Error + Send + Sync + 'static) -> Self {
        Self::worded(describe_chain(&source), source)
    }

    /// One whose `words` say all that `source` and its own sources do.
    #[doc(hidden)]
    pub fn worded(words: String, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..words.into() }
    }
}

impl From<String> for Cause {
    fn from(words: String) -> Self {
        words.as_str().into()
    }
}

impl From<&str> for Cause {
    fn from(words: &str) -> Self {
        Self { words: mask(words).into(), source: None }
    }
}

impl Deref for Cause {
    type Target = str;

    fn deref(&self) -> &str {
        &self.words
    }
}

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        self.words == other.words
    }
}

impl Eq for Cause {}

// Its source is only ever read.
impl UnwindSafe for Cause {}
impl RefUnwindSafe for Cause {}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words)
    }
}

// A driver's own `Debug` has Postgres's DETAIL, which can quote a row.
impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.words.fmt(f)
    }
}

impl Error for Cause {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// An error and its sources, outermost first. A chain that loops is cut off.
pub(crate) fn chain<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source()).take(16)
}

/// The text of an error and its sources, each of them once. A driver's error often says nothing by
/// itself, while many other errors quote their source.
pub fn describe_chain(error: &(dyn Error + 'static)) -> String {
    let parts: Vec<_> = chain(error).map(ToString::to_string).collect();
    let root = format!(": {}", parts.last().map_or("", |root| bare_message(root)));
    let mut text = String::new();
    for part in &parts {
        if text.contains(&root) {
            break;
        }
        if !text.ends_with(part) {
            text += if text.is_empty() { "" } else { ": " };
            text += part;
        }
    }
    text
}

/// The text of a panic, as an error.
pub fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    format!("panicked: {text}")
}

/// A message of Postgres without its severity, DETAIL and HINT, as an error that quotes it has it.
fn bare_message(text: &str) -> &str {
    let Some((severity, rest)) = text.split_once(": ") else { return text };
    if !severity.chars().all(char::is_uppercase) {
        return text;
    }
    ["\nDETAIL: ", "\nHINT: "]
        .iter()
        .fold(rest, |rest, label| rest.split_once(label).map_or(rest, |(message, _)| message))
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("db error")]
    struct Driver(#[source] io::Error);

    #[test]
    fn an_error_says_its_cause_once_and_has_the_drivers_error_as_its_source() {
        let driver = || Driver(io::Error::other("FATAL: shutting down\nHINT: wait"));
        let error = crate::Error::Unavailable(Cause::worded("shutting down".into(), driver()));
        assert!(error.clone().source().unwrap().is::<Driver>());
        assert_eq!(describe_chain(&error), "the database is unavailable: shutting down");
        assert_eq!(format!("{error:?}"), r#"Unavailable("shutting down")"#);
        assert_eq!(&*Cause::new(driver()), "db error: FATAL: shutting down\nHINT: wait");
        assert!(crate::Error::Unavailable("no answer".into()).source().is_none());
    }
}
