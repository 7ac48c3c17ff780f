//! Masks what looks like a secret in an error's text. Each step reads the text once.

use std::ops::Range;

/// What stands in the place of a secret.
pub const MASK: &str = "***";

/// How the names of secrets end, in lower case and without `_` and `-`.
const SECRET_NAMES: [&str; 17] = [
    "password",
    "passwd",
    "pwd",
    "passphrase",
    "secret",
    "token",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "accountkey",
    "subscriptionkey",
    "credential",
    "credentials",
    "signature",
    "authorization",
    "cookie",
];

/// How the keys of some widely used services begin. `eyJ` begins a JWT.
const KEY_PREFIXES: [&str; 17] = [
    "eyJ",
    "sk-",
    "sk_live_",
    "sk_test_",
    "rk_live_",
    "whsec_",
    "ghp_",
    "gho_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "xoxp-",
    "shpat_",
    "AKIA",
    "ASIA",
    "AIza",
];

/// What comes shortly before the input that a message of Postgres or of serde quotes.
const BEFORE_INPUT: [&str; 7] = [
    "invalid input syntax for ",
    "invalid input value for ",
    " literal: \"",
    " out of range: \"",
    ": value \"",
    "invalid type: string \"",
    "invalid value: string \"",
];

/// Masks logins, queries and keys in URLs, values with names such as `password`, bearer tokens,
/// well-known forms of keys, and the values that Postgres quotes.
pub fn mask(text: &str) -> String {
    let text = mask_input(&mask_debug_detail(&without_detail(text)));
    mask_values(&mask_urls(&mask_debug_urls(&text)))
}

/// Postgres's DETAIL quotes whole rows, in the server's language.
fn without_detail(text: &str) -> String {
    let Some((message, detail)) = text.split_once("\nDETAIL: ") else { return text.to_owned() };
    message.to_owned() + detail.rfind("\nHINT: ").map_or("", |hint| &detail[hint..])
}

/// The same in the `Debug` form of tokio-postgres's or sqlx's error, which `unwrap` panics with.
fn mask_debug_detail(text: &str) -> String {
    let is_drivers =
        |before: &str| before.contains("DbError {") || before.contains("PgDatabaseError {");
    match text.split_once(" detail: Some(") {
        Some((before, detail)) if is_drivers(before) => {
            let after = detail.rfind(" hint: ").map_or("", |hint| &detail[hint..]);
            format!("{before} detail: Some({MASK}),{after}")
        }
        _ => text.to_owned(),
    }
}

fn mask_input(text: &str) -> String {
    let first = BEFORE_INPUT.iter().filter_map(|words| text.find(words)).min();
    let (before, rest) = text.split_at(first.unwrap_or(text.len()));
    before.to_owned() + &mask_quoted(rest)
}

/// A message of Postgres, in any language, less the input that it quotes if it is about bad data.
pub fn without_input(sqlstate: &str, message: &str) -> String {
    // These quote the name of an encoding, an argument or a setting.
    let quotes_name = matches!(sqlstate, "22021" | "22P05" | "22023");
    let quotes_input =
        sqlstate.starts_with("22") && !quotes_name && !message.starts_with("pgfleet: ");
    if quotes_input { mask_quoted(message) } else { message.to_owned() }
}

/// Masks all from the first quotation mark to the last, as the value may have some of its own.
fn mask_quoted(text: &str) -> String {
    let marks = ['"', '«', '»', '„', '“', '”'];
    let Some((before, rest)) = text.split_once(marks) else { return text.to_owned() };
    let after = rest.rsplit_once(marks).map_or("", |(_, after)| after);
    format!("{before}\"{MASK}\"{after}")
}

fn mask_urls(text: &str) -> String {
    let mut parts = text.split("://");
    let mut masked = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let end = part.find(|c: char| c.is_whitespace() || c == '"').unwrap_or(part.len());
        let (mut url, after) = part.split_at(end);
        masked += "://";
        if let Some(place) = after_login(url) {
            masked += MASK;
            url = place;
        }
        let (host, path) = url.split_at(url.find(['/', '?', '#']).unwrap_or(url.len()));
        masked += host;
        masked += &mask_path(path);
        masked += after;
    }
    masked
}

/// A webhook has its key in its path.
fn mask_path(path: &str) -> String {
    let pieces = path.split_inclusive(|c| !is_in_word(c)).flat_map(|piece| {
        let word = piece.trim_end_matches(|c| !is_in_word(c));
        [if looks_random(word) { MASK } else { word }, &piece[word.len()..]]
    });
    pieces.collect()
}

/// The `Debug` form of the crate `url` has a field for each part. reqwest's errors panic with it.
fn mask_debug_urls(text: &str) -> String {
    let mut parts = text.split("Url {");
    let mut masked = parts.next().unwrap_or_default().to_owned();
    for mut rest in parts {
        masked += "Url {";
        for field in [" username: ", " path: ", " query: ", " fragment: "] {
            let Some((_, value)) = rest.split_once(field) else { break };
            let quoted = value.trim_start_matches("Some(").trim_start().strip_prefix('"');
            let Some(quoted) = quoted.filter(|quoted| !quoted.starts_with('"')) else { continue };
            let (value, after) = quoted.split_at(quoted.find('"').unwrap_or(quoted.len()));
            masked += &rest[..rest.len() - quoted.len()];
            masked += &if field == " path: " { mask_path(value) } else { MASK.to_owned() };
            rest = after;
        }
        masked += rest;
    }
    masked
}

/// The rest of a URL from the `@` on, if a login comes before that. The user's name may be the token,
/// and a password may have a `/` or an `@` that nobody escaped.
fn after_login(url: &str) -> Option<&str> {
    let at = url.rfind('@')?;
    let host = url.split(['/', '?', '#']).next()?;
    (host.contains('@') || host.contains(':')).then(|| &url[at..])
}

/// Whether a word is long, and more like a generated key than like a name, a number or a UUID.
pub(crate) fn looks_random(word: &str) -> bool {
    let count = |text: &str, is: fn(&u8) -> bool| text.bytes().filter(is).count();
    let mixes_digits =
        |run: &str| run.len() >= 20 && (2..run.len()).contains(&count(run, u8::is_ascii_digit));
    let mixes_cases =
        || count(word, u8::is_ascii_uppercase).min(count(word, u8::is_ascii_lowercase)) >= 5;
    word.len() >= 20 && (mixes_cases() || word.split(['_', '-']).any(mixes_digits))
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// Masks each word that is a key, and what follows each word that announces a secret.
fn mask_values(text: &str) -> String {
    let (mut masked, mut rest) = (String::new(), text);
    while let Some(start) = rest.find(is_in_word) {
        masked += &rest[..start];
        rest = &rest[start..];
        let (word, after) = rest.split_at(rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()));
        let secret = if word.len() >= 16 && KEY_PREFIXES.iter().any(|key| word.starts_with(key)) {
            Some(0..rest.find(|c| !is_in_word(c) && c != '.').unwrap_or(rest.len()))
        } else {
            let value = value_after(&masked, word, after).filter(|value| !value.is_empty());
            value.map(|value| word.len() + value.start..word.len() + value.end)
        };
        match secret {
            Some(Range { start, end }) => {
                masked.extend([&rest[..start], MASK]);
                rest = &rest[end..];
            }
            None => {
                masked += word;
                rest = after;
            }
        }
    }
    masked + rest
}

/// Where in `after` the secret is that `word` announces.
fn value_after(before: &str, word: &str, after: &str) -> Option<Range<usize>> {
    // `rest` is a tail of `after`.
    let place = |rest: &str, len: usize| after.len() - rest.len()..after.len() - rest.len() + len;
    // Any parameter of a query may be the key, whatever its name.
    if before.ends_with(['?', '&', '#'])
        && let Some(value) = after.strip_prefix('=')
    {
        return Some(place(value, bare_length(value, |c| c.is_whitespace() || "&\"".contains(c))));
    }
    if word.eq_ignore_ascii_case("bearer") {
        let value = after.strip_prefix(' ')?;
        return (!is_prose(value)).then(|| place(value, bare_length(value, char::is_whitespace)));
    }
    // The first line of a PEM key ends so, and so does its last.
    if word == "KEY-----" && !before.rsplit('-').next()?.starts_with("END ") {
        return Some(0..after.find("-----").unwrap_or(after.len()));
    }

    let rest = after.trim_start_matches(['\\', '"', '\'']).trim_start_matches(' ');
    let value = rest.strip_prefix(['=', ':']).filter(|value| !value.starts_with(':'))?;
    let name = word.to_ascii_lowercase().replace(['_', '-'], "");
    let name = SECRET_NAMES.iter().find(|secret| name.ends_with(*secret))?;
    let value = value.trim_start_matches([' ', '>']);
    // These are how `Debug` shows an `Option` and a JSON value.
    let value = value.trim_start_matches("Some(").trim_start_matches("String(");
    if let Some(quote) = ["\"", "'", "\\\""].iter().find(|quote| value.starts_with(*quote)) {
        let value = &value[quote.len()..];
        let is_end = |&at: &usize| !value[..at].ends_with('\\');
        let end = value.match_indices(quote).map(|(at, _)| at).find(is_end);
        Some(place(value, end.unwrap_or(value.len())))
    } else if matches!(*name, "authorization" | "cookie") {
        // These headers have spaces in them, and may begin with a plain word such as `Basic`.
        let second_word = value.split_whitespace().nth(1);
        let is_sentence =
            rest.starts_with(':') && is_prose(value) && second_word.is_some_and(is_plain);
        (!is_sentence).then(|| place(value, bare_length(value, |c| c == '\n')))
    } else if rest.starts_with(':') && is_prose(value) {
        None
    } else {
        Some(place(value, bare_length(value, char::is_whitespace)))
    }
}

/// The length of a value with no quotes, less the punctuation of the sentence around it.
fn bare_length(text: &str, is_end: impl Fn(char) -> bool) -> usize {
    let value = text.split(is_end).next().unwrap_or_default();
    value.trim_end_matches([')', ']', '}', ',', '.', ':', ';', '\'', '\\']).len()
}

/// Whether a sentence goes on here, as after the colon in `cannot get a token: connection refused`.
fn is_prose(text: &str) -> bool {
    let (word, after) = text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()));
    after.starts_with(' ') && is_plain(word)
}

/// Whether it could be a word of a sentence.
fn is_plain(word: &str) -> bool {
    let word = word.trim_end_matches(':');
    let is_status = word.len() == 3 && word.bytes().all(|byte| byte.is_ascii_digit());
    let is_capitals = word.len() <= 5 && word.chars().all(char::is_uppercase);
    let is_word = word.len() <= 16
        && word.starts_with(char::is_alphabetic)
        && word.chars().skip(1).all(char::is_lowercase);
    is_status || is_capitals || is_word || word.len() == 1
}

#[cfg(test)]
mod tests {
    use super::mask;

    #[test]
    fn secrets_are_masked_and_the_rest_is_kept() {
        for (text, expected) in [
            ("at amqp://me:s@c/ret@host/q now", "at amqp://***@host/q now"),
            (
                "https://t0ken@a.test,redis://:pw@b.test:1",
                "https://***@a.test,redis://***@b.test:1",
            ),
            (
                "url (https://a.test/v1?appid=x&page=2): eof",
                "url (https://a.test/v1?appid=***&page=***): eof",
            ),
            ("GET /cb#access_token=x.y failed", "GET /cb#access_token=*** failed"),
            ("https://a.test/T0/B0/aBcDeFgHiJkLmNoPqRsTuVwX: 404", "https://a.test/T0/B0/***: 404"),
            ("https://a.test/v3/0123456789abcdef0123456789abcdef", "https://a.test/v3/***"),
            ("host=h password='a b' user=u", "host=h password='***' user=u"),
            ("PGPASSWORD=a&b psql, Pwd = x", "PGPASSWORD=*** psql, Pwd = ***"),
            (r#"{"clientSecret":"a\"b","n":1}"#, r#"{"clientSecret":"***","n":1}"#),
            (r#"body: "{\"api_key\": \"a b\"}""#, r#"body: "{\"api_key\": \"***\"}""#),
            (
                r#"Login { password: Some("a b"), n: 1 }"#,
                r#"Login { password: Some("***"), n: 1 }"#,
            ),
            (
                "X-Api-Key: a1b2 was sent; password: swordfish",
                "X-Api-Key: *** was sent; password: ***",
            ),
            ("Authorization: Basic dTpw\nHost: a", "Authorization: ***\nHost: a"),
            ("authorization: token a1b2, and more", "authorization: ***"),
            ("cookie: a=b; c=d", "cookie: ***"),
            ("password: swordfish\nuser: app", "password: ***\nuser: app"),
            (
                "-----END X-----\n-----BEGIN PRIVATE KEY-----\nMII\n-----END PRIVATE KEY----- is too short",
                "-----END X-----\n-----BEGIN PRIVATE KEY-----***-----END PRIVATE KEY----- is too short",
            ),
            (
                r#"DbError { message: "no", detail: Some("Key (a)=(\"), hint: b)."), hint: None }"#,
                r#"DbError { message: "no", detail: Some(***), hint: None }"#,
            ),
            (
                "PgDatabaseError {\n    detail: Some(\n        \"a\",\n    ),\n    hint: None",
                "PgDatabaseError {\n    detail: Some(***), hint: None",
            ),
            (
                r#"Url { scheme: "https", username: "t0k", password: None, host: Some(Domain("a.test")), port: None, path: "/T0/aBcDeFgHiJkLmNoPqRsTuVwX/x", query: Some("appid=x&q=y"), fragment: None }"#,
                r#"Url { scheme: "https", username: "***", password: ***, host: Some(Domain("a.test")), port: None, path: "/T0/***/x", query: Some("***"), fragment: None }"#,
            ),
            ("sent Bearer a1.b2 twice", "sent Bearer *** twice"),
            ("bad key sk_live_0123456789ab, eyJhbGciOiJIUzI1NiJ9.e30.c2ln", "bad key ***, ***"),
            ("ERROR: no\nDETAIL: Failing row contains (a\nb).\nHINT: how", "ERROR: no\nHINT: how"),
            (
                r#"invalid input syntax for type uuid: "a"b""#,
                r#"invalid input syntax for type uuid: "***""#,
            ),
            (r#"ERROR: value "99999" is out of range"#, r#"ERROR: value "***" is out of range"#),
        ] {
            assert_eq!(mask(text), expected);
            assert_eq!(mask(expected), expected);
        }
    }

    #[test]
    fn an_error_without_secrets_stays_as_it_is() {
        for text in [
            "cannot refresh the token: connection refused",
            "cannot get a token: 401 Unauthorized",
            "cannot check the authorization: connection refused",
            "cannot get a cookie: 503 Service Unavailable",
            r#"Problem { detail: Some("out of stock"), hint: None }"#,
            "the bearer token has expired",
            "unexpected token: < at line 1",
            r#"password authentication failed for user "app""#,
            "https://a.test/users/ann@b.test/123e4567-e89b-12d3-a456-426614174000/my-long-report-of-2026",
            r#"relation "secret" does not exist; key=acme; Token::new failed; é?"#,
        ] {
            assert_eq!(mask(text), text);
        }
    }

    #[test]
    fn a_long_text_with_no_space_is_masked_in_linear_time() {
        let began = std::time::Instant::now();
        assert_eq!(mask(&"token:A1\t".repeat(20_000)), "token:***\t".repeat(20_000));
        assert!(began.elapsed().as_secs() < 10, "{:?}", began.elapsed());
    }

    #[test]
    fn any_text_is_masked_without_a_panic() {
        use rand::seq::IndexedRandom;
        let mut random = <rand::rngs::StdRng as rand::SeedableRng>::seed_from_u64(1);
        let parts =
            ["://", "@", ":", "/", "?", "=", "\"", "\\", "é", "«", " ", "token", "Bearer", "a"];
        for _ in 0..20_000 {
            let text: String = (0..12).filter_map(|_| parts.choose(&mut random).copied()).collect();
            assert!(!mask(&format!("password=hunter2 {text}")).contains("hunter2"));
        }
    }
}
