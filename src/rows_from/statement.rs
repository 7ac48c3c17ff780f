//! Takes one statement out of the text that an app has written, so that it can stand in parentheses.

/// `text` up to its semicolon, if it has one. Only comments may follow that.
pub(super) fn only_statement(text: &str) -> Result<&str, &'static str> {
    let (mut rest, mut end, mut is_empty) = (text, None, true);
    while let Some(first) = rest.chars().next() {
        let is_comment = rest.starts_with("--") || rest.starts_with("/*");
        if first == ';' {
            end.get_or_insert(text.len() - rest.len());
        } else if !is_comment && !first.is_whitespace() {
            if end.is_some() {
                return Err("the query has more than one statement");
            }
            is_empty = false;
        }
        rest = after_token(rest).ok_or("the query has a quote or a comment that does not end")?;
    }
    if is_empty { Err("the query is empty") } else { Ok(&text[..end.unwrap_or(text.len())]) }
}

/// What follows the comment, quoted text, word or single character that `text` begins with.
fn after_token(text: &str) -> Option<&str> {
    let is_of_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || !c.is_ascii();
    let after = |from: usize, closing: &str| Some(text[from..].split_once(closing)?.1);
    match text.as_bytes() {
        [b'-', b'-', ..] => after(2, "\n").or(Some("")),
        [b'/', b'*', ..] => after_block_comment(text),
        [b'\'' | b'"', ..] => after(1, &text[..1]),
        [b'e' | b'E', b'\'', ..] => after_escaped_string(&text[2..]),
        [b'$', ..] => match text[1..].split_once('$') {
            Some((tag, _)) if tag.chars().all(is_of_word) => {
                after(tag.len() + 2, &text[..tag.len() + 2])
            }
            _ => Some(&text[1..]),
        },
        _ if text.starts_with(is_of_word) => {
            Some(text.trim_start_matches(|c| is_of_word(c) || c == '$'))
        }
        _ => text.get(1..),
    }
}

/// These comments nest.
fn after_block_comment(text: &str) -> Option<&str> {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        match text.as_bytes().get(at..at + 2)? {
            b"/*" => (at, depth) = (at + 2, depth + 1),
            b"*/" => (at, depth) = (at + 2, depth - 1),
            _ => at += 1,
        }
    }
    text.get(at..)
}

fn after_escaped_string(inside: &str) -> Option<&str> {
    let mut at = 0;
    loop {
        match inside.as_bytes().get(at..)? {
            [b'\\', ..] | [b'\'', b'\'', ..] => at += 2,
            [b'\'', ..] => return inside.get(at + 1..),
            _ => at += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_semicolon_outside_quotes_and_comments_ends_the_statement() {
        for statement in [
            "SELECT 1",
            "SELECT ';--', 'it''s;', \"a;b\" ",
            r"SELECT E'\';''\';', date'\' ",
            "SELECT $$;$$, $é$ $$; $é$, a$b$ ",
            "SELECT /* ; /* ' */ ; */ 1 -- it's; so\n",
        ] {
            for ending in ["", ";", ";;\n", "; -- it's done", "; /* ; */ "] {
                assert_eq!(only_statement(&format!("{statement}{ending}")), Ok(statement));
            }
        }
    }

    #[test]
    fn what_is_not_one_whole_statement_is_refused() {
        for text in ["", " -- a", ";", "SELECT 1; SELECT 2", "SELECT '", "a /*", r"E'\", "$a$ $"] {
            assert!(only_statement(text).is_err(), "{text}");
        }
    }
}
