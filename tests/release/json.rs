//! Compares JSON under the rule of the manual: objects may gain fields, and nothing else changes.

use std::collections::BTreeSet;

use serde_json::Value;

/// Each place where `new` lacks or changes something in `old`. A field that is named in `moving`
/// must keep only its type.
pub fn losses(path: &str, old: &Value, new: &Value, moving: &[&str]) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let of_field = |(name, old): (&String, &Value)| match new.get(name) {
                None => vec![format!("{path}.{name} is gone")],
                Some(new) if moving.contains(&&**name) && shape(old) == shape(new) => Vec::new(),
                Some(new) => losses(&format!("{path}.{name}"), old, new, moving),
            };
            old.iter().flat_map(of_field).collect()
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => (0..old.len())
            .flat_map(|i| losses(&format!("{path}[{i}]"), &old[i], &new[i], moving))
            .collect(),
        (Value::Array(old), Value::Array(new)) => {
            vec![format!("{path} had {} entries, and has {}", old.len(), new.len())]
        }
        _ if old == new => Vec::new(),
        _ => vec![format!("{path} was {old}, and is {new}")],
    }
}

/// The path of each value with its type, such as `[].holders[]: string`. A null has only its path.
pub fn shape(value: &Value) -> BTreeSet<String> {
    let below =
        |step: String, value| shape(value).into_iter().map(move |rest| format!("{step}{rest}"));
    let mut paths = BTreeSet::from([String::new()]);
    match value {
        Value::Object(fields) => {
            paths.extend(fields.iter().flat_map(|(name, value)| below(format!(".{name}"), value)))
        }
        Value::Array(items) => paths.extend(items.iter().flat_map(|item| below("[]".into(), item))),
        Value::String(_) => paths.extend([": string".into()]),
        Value::Number(_) => paths.extend([": number".into()]),
        Value::Bool(_) => paths.extend([": boolean".into()]),
        Value::Null => {}
    }
    paths
}
