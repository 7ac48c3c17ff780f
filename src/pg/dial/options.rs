//! Whether a pooler passed the start-up parameter `options` on.

use std::collections::BTreeMap;

use postgres_protocol::escape::escape_literal;
use tokio_postgres::Client;

use super::ConnectionTask;
use super::error::HostError;
use super::server_kind::first_row;

/// The settings that a session gets from `options`, by name.
fn settings(options: &str) -> BTreeMap<String, String> {
    let (mut words, mut word, mut chars) = (Vec::new(), String::new(), options.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => word.extend(chars.next()),
            c if c.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            c => word.push(c),
        }
    }
    let setting = |word: String| {
        let word = word.strip_prefix("-c").or(word.strip_prefix("--")).unwrap_or(&word);
        let (name, value) = word.split_once('=')?;
        Some((name.replace('-', "_").to_ascii_lowercase(), value.to_owned()))
    };
    let mut settings: BTreeMap<_, _> =
        words.into_iter().chain([word]).filter_map(setting).collect();
    // Each transaction sets these afresh, so no session has them.
    for name in ["transaction_isolation", "transaction_read_only", "transaction_deferrable"] {
        settings.remove(name);
    }
    settings
}

/// Fails if the session lacks one of the settings. A pooler can be told to drop them, and with
/// another `search_path` or `role` the app's statements would go to other tables.
pub(crate) async fn check(
    options: Option<&str>,
    client: &Client,
    connection: &mut ConnectionTask,
) -> Result<(), HostError> {
    let row = |(name, value): (&String, &String)| {
        format!("({}, {})", escape_literal(name), escape_literal(value))
    };
    let wanted: Vec<_> = settings(options.unwrap_or_default()).iter().map(row).collect();
    if wanted.is_empty() {
        return Ok(());
    }
    // A name that the server does not know may be meant for a proxy, which routes by it. Setting a
    // value until the statement ends gives it in the server's own spelling.
    let sql = format!(
        "SELECT string_agg(name, ', ') FROM (VALUES {}) AS wanted (name, value)
         WHERE CASE WHEN current_setting(name, true) IS NULL THEN false
                    WHEN name IN (SELECT lower(s.name) FROM pg_settings s WHERE source = 'client') THEN false
                    ELSE current_setting(name) <> set_config(name, value, true) END",
        wanted.join(", ")
    );
    let dropped = first_row(client, connection, &sql).await?.into_iter().flatten().next();
    dropped.map_or(Ok(()), |names| Err(HostError::DroppedSettings(names)))
}
