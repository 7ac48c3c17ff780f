//! Splits a connection string into parameters.
//!
//! In a malformed string any text may be part of the password, so no error here quotes its input.

use super::{ConnStringError, keys, refuse, url};

pub(crate) struct Pair {
    pub name: String,
    pub value: String,
    /// The pair may really be a piece of a badly escaped password, so errors must not quote it.
    pub doubtful: bool,
}

pub(crate) fn split(input: &str) -> Result<Vec<Pair>, ConnStringError> {
    let input = unwrap(input);
    if let Some((scheme, rest)) = scheme(input) {
        url::split(scheme, rest)
    } else if is_semicolon_form(input) {
        pairs(input, |c| c == ';', semicolon_value)
    } else {
        pairs(input, |c| c.is_ascii_whitespace(), keyword_value)
    }
}

/// Removes what gets copied along with a string: quotes, `psql `, `DATABASE_URL=`.
fn unwrap(input: &str) -> &str {
    let input = input.trim_start_matches('\u{feff}').trim();
    let command = ["psql ", "export "].iter().find_map(|word| input.strip_prefix(word));
    let input = unquote(command.unwrap_or(input));
    match input.split_once('=') {
        Some((name, value))
            if is_word(name) && !keys::is_known(name) && scheme(unquote(value)).is_some() =>
        {
            unquote(value)
        }
        _ => input,
    }
}

fn unquote(text: &str) -> &str {
    let text = text.trim();
    ['"', '\'']
        .iter()
        .find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .map_or(text, str::trim)
}

/// Whether `text` has the look of a parameter's name or of a keyword.
pub(crate) fn is_word(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    (1..=64).contains(&text.len()) && text.chars().all(plain)
}

fn scheme(input: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = input.split_once("://")?;
    let bare = scheme.strip_prefix("jdbc:").unwrap_or(scheme);
    bare.split('+').all(is_word).then_some((scheme, rest))
}

/// Tells .NET's `Host=a;Port=1` from libpq's `password=a;b host=c`.
fn is_semicolon_form(input: &str) -> bool {
    let Some((first, rest)) = input.split_once(';') else {
        return false;
    };
    let Some((name, value)) = first.split_once('=') else {
        return false;
    };
    let next = rest.split_once('=').map(|(name, _)| name.trim());
    let is_host = matches!(keys::meaning(name), Some(keys::Meaning::Key("host")));
    !value.contains(['=', '\'']) && (is_host || next.is_some_and(keys::is_known))
}

/// A value, whether it was quoted, and the text after it; or `None` if a quote is left open.
type Value<'a> = Option<(String, bool, &'a str)>;

fn pairs(
    mut rest: &str,
    separator: fn(char) -> bool,
    read_value: fn(&str) -> Value<'_>,
) -> Result<Vec<Pair>, ConnStringError> {
    let mut pairs = Vec::new();
    let mut doubtful = false;
    loop {
        rest = rest.trim_start_matches(|c: char| separator(c) || c.is_ascii_whitespace());
        if rest.is_empty() {
            return Ok(pairs);
        }
        let position = pairs.len() + 1;
        let named = rest.split_once('=').map(|(name, after)| (name.trim(), after));
        let is_name = |name: &str| !name.contains(separator) && name.split(' ').all(is_word);
        let Some((name, after)) = named.filter(|(name, _)| is_name(name)) else {
            if pairs.is_empty() {
                refuse!(
                    "expected a URL such as postgres://user:password@host/database, \
                     or parameters such as `host=localhost user=app`"
                );
            }
            refuse!(
                "parameter {position} is not of the form name=value; \
                 put a value with spaces or semicolons in single quotes"
            );
        };
        let Some((value, quoted, after)) = read_value(after.trim_ascii_start()) else {
            refuse!("the quote in parameter {position} is never closed");
        };
        pairs.push(Pair { name: name.to_owned(), value, doubtful });
        doubtful |= keys::is_secret(name) && (!quoted || after.contains(['\'', '"']));
        rest = after;
    }
}

fn keyword_value(text: &str) -> Value<'_> {
    let quoted = text.starts_with('\'');
    let mut chars = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            None if quoted => return None,
            None => break,
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted => break,
            Some(c) if !quoted && c.is_ascii_whitespace() => break,
            Some(c) => value.push(c),
        }
    }
    Some((value, quoted, chars.as_str()))
}

/// In .NET's form either quote may enclose a value, and is doubled inside it.
fn semicolon_value(text: &str) -> Value<'_> {
    let Some(quote) = text.chars().next().filter(|c| matches!(c, '\'' | '"')) else {
        let (value, rest) = text.split_once(';').unwrap_or((text, ""));
        return Some((value.trim().to_owned(), false, rest));
    };
    let mut value = String::new();
    let mut rest = text;
    loop {
        let (part, after) = rest[1..].split_once(quote)?;
        value.push_str(part);
        if !after.starts_with(quote) {
            return Some((value, true, after));
        }
        value.push(quote);
        rest = after;
    }
}
