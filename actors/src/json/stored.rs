//! What `jsonb` makes of JSON, so that a value which Postgres would refuse is refused before it is sent.

/// The length of valid JSON as Postgres writes it, or why Postgres cannot store it.
///
/// Postgres puts a space after each comma and colon, and writes no exponents.
pub(crate) fn stored_len(json: &str) -> Result<usize, &'static str> {
    let (mut rest, mut len) = (json, 0_usize);
    while let Some(first) = rest.bytes().next() {
        let (read, written) = match first {
            b'"' => string_lens(rest)?,
            b'0'..=b'9' => number_lens(rest)?,
            b',' | b':' => (1, 2),
            _ => (1, usize::from(!first.is_ascii_whitespace())),
        };
        (rest, len) = (rest.get(read..).unwrap_or_default(), len.saturating_add(written));
    }
    Ok(len)
}

/// The lengths of the string that `json` begins with: as it is, and as Postgres writes it.
fn string_lens(json: &str) -> Result<(usize, usize), &'static str> {
    let mut strings = serde_json::Deserializer::from_str(json).into_iter::<String>();
    let text = strings.next().and_then(Result::ok).ok_or("half of a surrogate pair")?;
    let escaped_len = |byte| match byte {
        0 => Err("a NUL character"),
        b'"' | b'\\' | b'\x08' | b'\x0c' | b'\n' | b'\r' | b'\t' => Ok(2),
        1..b' ' => Ok(6),
        _ => Ok(1),
    };
    Ok((strings.byte_offset(), 2 + text.bytes().map(escaped_len).sum::<Result<usize, _>>()?))
}

/// The same for a number without its sign.
fn number_lens(json: &str) -> Result<(usize, usize), &'static str> {
    const OUT_OF_RANGE: &str = "a number with too many digits";
    let number = json.split([',', ']', '}', ' ', '\t', '\n', '\r']).next().unwrap_or(json);
    let (digits, power) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let power: isize = power.parse().map_err(|_| OUT_OF_RANGE)?;
    let before_point = whole.len().saturating_add_signed(power).max(1);
    let after_point = fraction.len().saturating_add_signed(power.saturating_neg());
    // The limits of the type `numeric`.
    if before_point > 131_072 || after_point > 16_383 {
        return Err(OUT_OF_RANGE);
    }
    Ok((number.len(), before_point + after_point + usize::from(after_point > 0)))
}
