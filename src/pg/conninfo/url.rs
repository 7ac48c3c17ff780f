//! The URL form. General URL parsers do not fit: libpq allows several hosts, an empty host and `#`.

use super::syntax::{Pair, is_word};
use super::{ConnStringError, keys, refuse};

const SCHEMES: &[&str] = &[
    "postgres",
    "postgresql",
    "pg",
    "pgsql",
    "psql",
    "postgis",
    "timescale",
    "timescaledb",
    "ecto",
];

pub(crate) fn split(scheme: &str, rest: &str) -> Result<Vec<Pair>, ConnStringError> {
    let jdbc = scheme.strip_prefix("jdbc:");
    let dialect = jdbc.unwrap_or(scheme).split('+').next().unwrap_or_default();
    if !SCHEMES.contains(&dialect.to_ascii_lowercase().as_str()) {
        refuse!("the URL scheme is `{scheme}`, not `postgres` or `postgresql`");
    }
    let (credentials, rest) = credentials(rest)?;
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, dbname) = location.split_once('/').unwrap_or((location, ""));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports) = hosts(authority)?;

    // A password that is not valid percent-encoding was evidently not encoded.
    let password =
        if is_encoded(password) { decode(password, "the password")? } else { password.into() };
    let mut pairs: Vec<_> = [
        ("user", decode(user, "the user")?),
        ("password", password),
        ("host", decode(&hosts, "the host")?),
        ("port", decode(&ports, "the port")?),
        ("dbname", decode(dbname, "the database")?),
    ]
    .into_iter()
    .filter(|(_, value)| !value.is_empty())
    .map(|(name, value)| Pair {
        name: name.to_owned(),
        value,
        // Without its `@host`, `user:password` reads as a host and a port.
        doubtful: credentials.is_empty() || query.contains('@'),
    })
    .collect();

    // What stands in place of a port is likely a password, which may go on past the `?`.
    let mut after_secret = ports.contains(|c: char| !c.is_ascii_digit() && c != ',');
    let parts: Vec<_> = query.split('&').filter(|part| !part.is_empty()).collect();
    let last_at = parts.iter().rposition(|part| part.contains('@'));
    for (index, part) in parts.iter().enumerate() {
        let place = format!("parameter {} after the `?`", index + 1);
        let Some((name, value)) = part.split_once('=') else {
            refuse!("{place} has no `=`; write a `&` inside a value as %26");
        };
        let name = decode(name, &place)?;
        // libpq keeps a `+`. Form encoders mean a space by it, as is plain in `-c+name`.
        let value = if jdbc.is_some() || (name == "options" && value.starts_with("-c+")) {
            decode(&value.replace('+', " "), &place)?
        } else {
            decode(value, &place)?
        };
        let doubtful = after_secret || last_at.is_some_and(|last| index <= last);
        after_secret |= keys::is_secret(&name);
        pairs.push(Pair { name, value, doubtful });
    }
    if jdbc.is_some() {
        read_ssl_as_jdbc_does(&mut pairs);
    }
    Ok(pairs)
}

/// To the JDBC driver `ssl=true` means `verify-full`, unless an `sslmode` says otherwise.
fn read_ssl_as_jdbc_does(pairs: &mut [Pair]) {
    if pairs.iter().any(|pair| keys::fold(&pair.name) == "sslmode") {
        return;
    }
    for pair in pairs {
        if keys::fold(&pair.name) == "ssl" && pair.value.eq_ignore_ascii_case("true") {
            "verify-full".clone_into(&mut pair.value);
        }
    }
}

/// Splits off `user:password` at the last `@` before the parameters, so that a password need not
/// be escaped. A string with two readings is refused, as the wrong one would show pieces of the
/// password as a host or a database.
fn credentials(text: &str) -> Result<(&str, &str), ConnStringError> {
    let query = text.match_indices('?').map(|(at, _)| at).find(|&at| {
        let query = text[at + 1..].split('?').next().unwrap_or_default();
        let pairs = query.split('&').filter_map(|part| part.split_once('='));
        pairs.map(|(name, _)| name).take_while(|name| is_word(name)).any(keys::is_known)
    });
    let head = &text[..query.unwrap_or(text.len())];
    let Some(at) = head.rfind('@') else {
        return Ok(("", text));
    };
    let before = &head[..at];
    let parameter = before.find('?').filter(|&mark| before[mark..].contains('='));
    let Some(end) = before.find('/').into_iter().chain(parameter).min() else {
        return Ok((before, &text[at + 1..]));
    };
    // The authority may end at `end`, which would put the `@` in the database or a parameter.
    let authority = &before[..end];
    if !before.contains(':') {
        let at = authority.rfind('@');
        return Ok(at.map_or(("", text), |at| (&text[..at], &text[at + 1..])));
    }
    let is_port = |text: &str| text.split(',').next().unwrap_or(text).parse::<u16>().is_ok();
    match authority.split_once(':') {
        Some((user, start))
            if !user.starts_with('[') && !start.contains('@') && !is_port(start) =>
        {
            Ok((before, &text[at + 1..]))
        }
        _ => refuse!(
            "cannot tell where the URL's password ends; \
             inside a password or a name, write `@` as %40, `/` as %2F and `?` as %3F"
        ),
    }
}

/// Turns `a:1,[::1]:2` into the lists `a,::1` and `1,2`.
fn hosts(authority: &str) -> Result<(String, String), ConnStringError> {
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for entry in authority.split(',') {
        let (host, port) = match entry.strip_prefix('[').map(|rest| rest.split_once(']')) {
            None => entry.split_once(':').unwrap_or((entry, "")),
            Some(Some((host, port))) if !host.is_empty() && port.is_empty() => (host, port),
            Some(Some((host, port))) if !host.is_empty() && port.starts_with(':') => {
                (host, &port[1..])
            }
            Some(_) => refuse!("an IPv6 host must look like [::1] or [::1]:5432"),
        };
        hosts.push(host);
        ports.push(port);
    }
    Ok((hosts.join(","), ports.join(",")))
}

fn decode(text: &str, place: &str) -> Result<String, ConnStringError> {
    match percent_encoding::percent_decode_str(text).decode_utf8() {
        Ok(decoded) if is_encoded(text) => Ok(decoded.into()),
        _ => refuse!("{place} is not percent-encoded UTF-8; write a `%` as %25"),
    }
}

/// Whether each `%` begins an escape. The decoder would keep one that does not.
fn is_encoded(text: &str) -> bool {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    text.split('%').skip(1).all(is_escape)
}
