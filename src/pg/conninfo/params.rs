//! Gathers parameters under libpq's names: from the string, then the service file, then variables.

use std::{collections::HashMap, fs, path::PathBuf};

use super::keys::{self, Meaning};
use super::syntax::{self, Pair, is_word};
use super::{ConnStringError, refuse};

/// The environment's variables.
pub(crate) type Env = HashMap<String, String>;

/// Where libpq looks for `pg_service.conf`. The folder is fixed when it is built: these are those of
/// Debian, the PostgreSQL project's RPMs, Fedora, Alpine, Homebrew and a build from source.
const SYSTEM_FOLDERS: [&str; 7] = [
    "/etc/postgresql-common",
    "/etc/sysconfig/pgsql",
    "/etc",
    "/etc/postgresql",
    "/opt/homebrew/etc/postgresql",
    "/usr/local/etc/postgresql",
    "/usr/local/pgsql/etc",
];

struct Param {
    value: String,
    /// The variable that it came from, or else its key.
    source: &'static str,
    doubtful: bool,
}

pub(crate) struct ConnParams<'a> {
    values: HashMap<&'static str, Param>,
    env: &'a Env,
}

impl<'a> ConnParams<'a> {
    pub fn gather(input: &str, env: &'a Env) -> Result<Self, ConnStringError> {
        let values = name(syntax::split(input)?)?;
        let mut params = Self { values, env };
        if let Some(service) = params.get("service").or(params.var("PGSERVICE")) {
            for (key, param) in name(params.service(service)?)? {
                params.values.entry(key).or_insert(param);
            }
        }
        // `ssl=` in the string stands for `sslmode`, and so takes precedence over its variable.
        let has_ssl = params.get("ssl").is_some();
        for &(key, source) in keys::LIBPQ {
            if let Some(value) = params.var(source).filter(|_| key != "sslmode" || !has_ssl) {
                params.values.entry(key).or_insert(Param {
                    value: value.to_owned(),
                    source,
                    doubtful: false,
                });
            }
        }
        Ok(params)
    }

    /// As in libpq, an empty value hides the variable and stands for the default.
    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.values.get(key)?.value.as_str();
        (!value.is_empty()).then_some(value)
    }

    /// The value among `choices`, whatever its case and separators.
    pub fn choice<T: Copy>(
        &self,
        key: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, ConnStringError> {
        let Some(value) = self.values.get(key).map(|param| keys::fold(&param.value)) else {
            return Ok(None);
        };
        let spells = |names: &str| names.split('|').any(|name| keys::fold(name) == value);
        if let Some(&(_, choice)) = choices.iter().find(|(names, _)| spells(names)) {
            return Ok(Some(choice));
        }
        let names: Vec<_> =
            choices.iter().filter_map(|(names, _)| names.split('|').next()).collect();
        Err(self.invalid(key, &format!("expected {}", names.join(" or "))))
    }

    /// Whether `key` is there with an empty value, which for a few keys is not the default.
    pub fn is_empty(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|param| param.value.is_empty())
    }

    /// A word such as `on`, or as in libpq any number, of which only zero means off.
    pub fn flag(&self, key: &str) -> Result<Option<bool>, ConnStringError> {
        match self.get(key).map(|value| value.trim().parse::<i32>()) {
            None => Ok(None),
            Some(Ok(number)) => Ok(Some(number != 0)),
            Some(Err(_)) => self.choice(key, &[("1|true|on|yes", true), ("0|false|off|no", false)]),
        }
    }

    /// A whole number up to `max`. A negative one counts as zero, as in libpq.
    pub fn number(&self, key: &str, max: i32) -> Result<Option<u32>, ConnStringError> {
        match self.get(key).map(|value| value.trim().parse::<i32>()) {
            None => Ok(None),
            Some(Ok(number)) if number <= max => Ok(Some(number.try_into().unwrap_or(0))),
            Some(_) => Err(self.invalid(key, &format!("expected a whole number up to {max}"))),
        }
    }

    /// Refuses the value of `key`, and quotes it if it cannot be a piece of a password.
    pub fn invalid(&self, key: &str, why: &str) -> ConnStringError {
        ConnStringError(match self.values.get(key) {
            Some(param) if !param.doubtful && is_word(&param.value) => {
                format!("`{}={}` is refused: {why}", param.source, param.value)
            }
            Some(param) => format!("the value of `{}` is refused: {why}", param.source),
            None => format!("`{key}` is missing: {why}"),
        })
    }

    /// One of libpq's files in the user's home, by its name on Unix and on Windows.
    pub fn user_file(&self, unix: &str, windows: &str) -> Option<PathBuf> {
        Some(if cfg!(windows) {
            [self.var("APPDATA")?, "postgresql", windows].iter().collect()
        } else {
            [self.var("HOME")?, unix].iter().collect()
        })
    }

    fn var(&self, name: &str) -> Option<&'a str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn service(&self, service: &str) -> Result<Vec<Pair>, ConnStringError> {
        let user = self.var("PGSERVICEFILE").map(PathBuf::from);
        let user = user.or_else(|| self.user_file(".pg_service.conf", ".pg_service.conf"));
        let built_in = if cfg!(unix) { &SYSTEM_FOLDERS[..] } else { &[] };
        let folders = self.var("PGSYSCONFDIR").map_or(built_in.to_vec(), |folder| vec![folder]);
        let system = folders.into_iter().map(|folder| [folder, "pg_service.conf"].iter().collect());
        let paths: Vec<PathBuf> = user.into_iter().chain(system).collect();
        let header = format!("[{service}]");
        for path in paths.iter().filter(|path| path.exists()) {
            let text = match fs::read_to_string(path) {
                Ok(text) => text,
                Err(error) => refuse!("cannot read the service file {path:?}: {error}"),
            };
            let mut lines = text.lines().map(str::trim).zip(1..);
            if !lines.any(|(line, _)| line == header) {
                continue;
            }
            let mut pairs = Vec::new();
            for (line, number) in lines.take_while(|(line, _)| !line.starts_with('[')) {
                match line.split_once('=') {
                    _ if line.is_empty() || line.starts_with('#') => {}
                    Some((name, value)) => pairs.push(Pair {
                        name: name.trim().to_owned(),
                        value: value.to_owned(),
                        doubtful: false,
                    }),
                    None => refuse!("line {number} of the service file {path:?} has no `=`"),
                }
            }
            return Ok(pairs);
        }
        refuse!("the `service` (or PGSERVICE) is in none of {paths:?}")
    }
}

/// Files each pair under its libpq name. A later pair replaces an earlier one.
fn name(pairs: Vec<Pair>) -> Result<HashMap<&'static str, Param>, ConnStringError> {
    let mut values = HashMap::new();
    let mut previous = "";
    for pair in pairs {
        let key = match keys::meaning(&pair.name) {
            Some(Meaning::Key("requiressl")) if pair.value == "1" => "ssl",
            Some(Meaning::Key(key)) => key,
            Some(Meaning::Ignored) => continue,
            None => return Err(unknown(&pair, previous)),
        };
        if pair.value.contains('\0') {
            refuse!("`{key}` contains a zero byte");
        }
        if runs_on(key, &pair.value) {
            refuse!(
                "the value of `{key}` runs on into a password or a URL; \
                 check the separator after it, and write an empty value as ''"
            );
        }
        previous = key;
        let param = Param { value: pair.value, source: key, doubtful: pair.doubtful };
        values.insert(key, param);
    }
    Ok(values)
}

/// Whether a value seems to have swallowed a password, which an error would then show. For example,
/// `user= password=x` makes `password=x` the user, whom the server's error names.
fn runs_on(key: &str, value: &str) -> bool {
    let value = match key {
        "password" => return false,
        // The server takes any text for an app's own setting, so it never quotes one in an error.
        "options" => {
            let words = value.replace("\\ ", "_");
            words.split_whitespace().filter(|word| !is_custom_setting(word)).collect()
        }
        _ => value.replace(' ', ""),
    };
    let value = value.to_ascii_lowercase();
    let is_label = matches!(key, "application_name" | "fallback_application_name");
    let has_url = value.split_once("://").is_some_and(|(_, rest)| !is_label || rest.contains('@'));
    has_url || value.contains("password=") || value.contains("pwd=")
}

/// Whether a word of `options` sets a name with a dot in it, as `app.hook=x` and `--app.hook=x` do.
fn is_custom_setting(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| is_word(name) && name.contains('.'))
}

fn unknown(pair: &Pair, previous: &str) -> ConnStringError {
    let hint =
        keys::nearest(&pair.name).map(|key| format!("; did you mean `{key}`?")).unwrap_or_default();
    ConnStringError(if !pair.doubtful && pair.name.split(' ').all(is_word) {
        format!("unknown parameter `{}`{hint}", pair.name)
    } else if previous.is_empty() {
        format!("unknown first parameter (not shown, as it may be part of a password){hint}")
    } else {
        format!(
            "unknown parameter after `{previous}` \
             (not shown, as it may be part of a password that needs escaping){hint}"
        )
    })
}
