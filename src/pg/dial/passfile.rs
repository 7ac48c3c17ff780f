//! libpq's password file: lines of `host:port:database:user:password`.

use std::{fs, io, path::Path};

use tokio_postgres::Config;

use super::log::BackgroundLog;
use crate::pg::conninfo::settings::{Host, default_host};

/// The file's text. As in libpq, a file that is missing or that others can read counts as empty.
pub(crate) fn read(path: &Path, log: &BackgroundLog) -> String {
    let read = || {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o077 != 0 {
            return Err(io::Error::other("others have access to it; run chmod 600"));
        }
        fs::read(path)
    };
    match read() {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => {
            if error.kind() != io::ErrorKind::NotFound {
                let path = path.to_owned();
                log.write(move || tracing::warn!(?path, %error, "ignoring the password file"));
            }
            String::new()
        }
    }
}

/// The password on the first line that matches.
pub(crate) fn find(text: &str, host: &Host, config: &Config) -> Option<String> {
    let name = if host.name == default_host() { "localhost" } else { &host.name };
    let port = host.port.to_string();
    let wanted = [name, &port, config.get_dbname()?, config.get_user()?];
    text.lines().filter(|line| !line.starts_with('#')).find_map(|mut line| {
        for wanted in wanted {
            let (value, rest) = field(line);
            if value != wanted && !line.starts_with("*:") {
                return None;
            }
            line = rest?;
        }
        Some(field(line).0)
    })
}

/// The first field, unescaped, and what follows its colon.
fn field(line: &str) -> (String, Option<&str>) {
    let mut value = String::new();
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            ':' => return (value, Some(chars.as_str())),
            '\\' => value.push(chars.next().unwrap_or('\\')),
            c => value.push(c),
        }
    }
    (value, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let text = "#a:1:db:me:comment\na:1:db:me\na:1:db:you:theirs\r\na:1:db:me:fir\\:s\\\\t:x\n\
                    \\:\\:1:*:*:*:six\nlocalhost:1:*:me:socket\n\\*:1:*:*:star\n*:2:*:*:any\r\n";
        let mut config = Config::new();
        config.dbname("db").user("me");
        for (name, port, expected) in [
            ("a", 1, Some("fir:s\\t")),
            ("::1", 1, Some("six")),
            (default_host(), 1, Some("socket")),
            ("b", 2, Some("any")),
            ("b", 1, None),
            ("#a", 1, None),
        ] {
            let host = Host { name: name.into(), address: None, port };
            assert_eq!(find(text, &host, &config).as_deref(), expected, "{host}");
        }
    }
}
