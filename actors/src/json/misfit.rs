//! Says why JSON does not fit a type: the field and the types, but never the value, which may be a
//! credential.

use std::collections::BTreeSet;
use std::fmt::Write;

use serde_json::{Error, Value};
use serde_path_to_error::{Path, Segment};

use crate::error::secrets::{MASK, looks_random};

/// What serde calls the things that it may find. The value follows the name.
const FOUND: [&str; 16] = [
    "boolean",
    "integer",
    "floating point",
    "number",
    "character",
    "string",
    "byte array",
    "null",
    "sequence",
    "map",
    "enum",
    "unit variant",
    "newtype variant",
    "tuple variant",
    "struct variant",
    "unit value",
];

/// How those of serde's messages begin that hold no value.
const WITHOUT_VALUE: [&str; 5] =
    ["missing field", "unknown field", "duplicate field", "invalid length", "data did not match"];

/// An error's message without its line and column, which mean nothing in text that Postgres wrote.
pub(super) fn message(error: &Error) -> String {
    let place = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&place).to_owned()
}

/// The string that was found where a float was wanted, if that is what `message` says.
pub(super) fn string_for_float(message: &str) -> Option<&str> {
    let (found, wanted) = message.strip_prefix("invalid type: string \"")?.rsplit_once('"')?;
    matches!(wanted, ", expected f64" | ", expected f32").then_some(found)
}

/// Words an error at `path`. What a type says in words of its own loses those that are in `whole`
/// at that place.
pub(super) fn explain(message: &str, path: &Path, whole: &Value) -> String {
    let why = without_found(message).unwrap_or_else(|| {
        let mut words = BTreeSet::new();
        collect_words(value_at(path, whole), &mut words);
        without_words(message, &words)
    });
    match field_name(path) {
        name if name.is_empty() => why,
        name => format!("field `{name}`: {why}"),
    }
}

/// One of serde's own messages, less the value that it quotes. `None` for any other message.
fn without_found(message: &str) -> Option<String> {
    if WITHOUT_VALUE.iter().any(|start| message.starts_with(start)) {
        return Some(message.to_owned());
    }
    let (found, wanted) = message.rsplit_once(", expected ").unwrap_or((message, "nothing"));
    if found.starts_with("unknown variant `") {
        return Some(format!("unknown variant, expected {wanted}"));
    }
    let (fault, found) = found.split_once(": ")?;
    let name = FOUND.iter().find(|name| found.starts_with(*name))?;
    matches!(fault, "invalid type" | "invalid value")
        .then(|| format!("{fault}: {name}, expected {wanted}"))
}

/// As in `hooks[2].url`. The keys of a map are data, so only those that read as names are shown.
fn field_name(path: &Path) -> String {
    let is_name = |key: &str| {
        let is_plain = key.chars().all(|c| c.is_alphanumeric() || "_- ".contains(c));
        is_plain && key.len() <= 63 && !looks_random(key)
    };
    let mut name = String::new();
    for segment in path {
        let _ = match segment {
            Segment::Seq { index } => write!(name, "[{index}]"),
            Segment::Map { key } | Segment::Enum { variant: key } if is_name(key) => {
                write!(name, ".{key}")
            }
            _ => write!(name, ".{MASK}"),
        };
    }
    name.trim_start_matches('.').to_owned()
}

/// The value at `path`, or the nearest around it.
fn value_at<'a>(path: &Path, mut value: &'a Value) -> &'a Value {
    for segment in path {
        let inner = match segment {
            Segment::Seq { index } => value.get(index),
            Segment::Map { key } | Segment::Enum { variant: key } => value.get(key),
            Segment::Unknown => None,
        };
        let Some(inner) = inner else { break };
        value = inner;
    }
    value
}

fn is_separator(c: char) -> bool {
    !c.is_alphanumeric()
}

fn collect_words(value: &Value, words: &mut BTreeSet<String>) {
    let text = match value {
        Value::Array(items) => return items.iter().for_each(|item| collect_words(item, words)),
        Value::Object(map) => return map.values().for_each(|item| collect_words(item, words)),
        Value::Null | Value::Bool(_) => return,
        Value::Number(number) => number.to_string(),
        // A message may quote it with escapes, whose letters join the next word.
        Value::String(text) => format!("{text} {text:?}"),
    };
    words.extend(text.split(is_separator).filter(|word| !word.is_empty()).map(str::to_lowercase));
}

/// Masks each stretch between spaces that has one of `words` in it.
fn without_words(message: &str, words: &BTreeSet<String>) -> String {
    let quotes =
        |part: &str| part.split(is_separator).any(|word| words.contains(&word.to_lowercase()));
    let mut parts: Vec<_> =
        message.split(' ').map(|part| if quotes(part) { MASK } else { part }).collect();
    parts.dedup_by(|a, b| *a == MASK && *b == MASK);
    parts.join(" ")
}
