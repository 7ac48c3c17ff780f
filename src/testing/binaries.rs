//! Finds the Postgres server binaries.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io, iter};

/// Where packages put each major version: a parent, the start of the version's folder name, and the rest.
const VERSIONED: [(&str, &str, &str); 5] = [
    ("/usr/lib/postgresql", "", "bin"),
    ("/usr", "pgsql-", "bin"),
    ("/opt/homebrew/opt", "postgresql@", "bin"),
    ("/usr/local/opt", "postgresql@", "bin"),
    ("/Applications/Postgres.app/Contents/Versions", "", "bin"),
];

/// The folder that holds `initdb` and `postgres`.
pub(super) fn find() -> io::Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let candidates = env::split_paths(&path)
        .chain(iter::once_with(ask_pg_config).flatten())
        .chain(
            VERSIONED
                .into_iter()
                .flat_map(|(parent, prefix, rest)| newest_first(Path::new(parent), prefix, rest)),
        )
        .chain([PathBuf::from("/usr/local/pgsql/bin")]);
    choose(env::var_os("PGFLEET_PG_BIN"), candidates)
}

fn choose(
    named: Option<OsString>,
    mut candidates: impl Iterator<Item = PathBuf>,
) -> io::Result<PathBuf> {
    let found = match named.filter(|dir| !dir.is_empty()) {
        // No fallback: a run meant for one version must not pass on another.
        Some(dir) => server_dir(Path::new(&dir)).ok_or_else(|| {
            format!("PGFLEET_PG_BIN is {dir:?}, which does not hold `initdb` and `postgres`")
        }),
        None => candidates.find_map(|dir| server_dir(&dir)).ok_or_else(|| {
            "found no Postgres server binaries. Install them (`apt-get install postgresql`, \
             `dnf install postgresql-server` or `brew install postgresql@17`), or set \
             PGFLEET_PG_BIN to the folder that holds `initdb` and `postgres`"
                .to_owned()
        }),
    };
    found.map_err(|message| io::Error::new(io::ErrorKind::NotFound, message))
}

/// Follows links, so that the client programs are found beside the server.
fn server_dir(dir: &Path) -> Option<PathBuf> {
    let initdb = dir.join("initdb").canonicalize().ok()?;
    let dir = initdb.parent()?;
    dir.join("postgres").is_file().then(|| dir.to_owned())
}

fn ask_pg_config() -> Option<PathBuf> {
    let output = Command::new("pg_config").arg("--bindir").output().ok()?;
    let dir = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| dir.trim_end().into())
}

fn newest_first(parent: &Path, prefix: &str, rest: &str) -> Vec<PathBuf> {
    let mut versions: Vec<(u32, PathBuf)> = fs::read_dir(parent)
        .into_iter()
        .flatten()
        .filter_map(|entry| {
            let entry = entry.ok()?;
            let name = entry.file_name();
            let major = name.to_str()?.strip_prefix(prefix)?.parse().ok()?;
            Some((major, entry.path().join(rest)))
        })
        .collect();
    versions.sort();
    versions.into_iter().rev().map(|(_, dir)| dir).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_binaries_the_error_says_how_to_install_them() {
        let empty = tempfile::tempdir().unwrap();
        let error = choose(None, iter::once(empty.path().to_owned())).unwrap_err();
        assert!(error.to_string().contains("apt-get install postgresql"));
    }

    #[test]
    fn a_wrong_variable_is_an_error_even_when_other_binaries_exist() {
        let empty = tempfile::tempdir().unwrap();
        let error = choose(Some(empty.path().into()), iter::once(find().unwrap())).unwrap_err();
        assert!(error.to_string().contains("PGFLEET_PG_BIN is"));
    }

    #[test]
    fn versions_are_ordered_as_numbers() {
        let parent = tempfile::tempdir().unwrap();
        for name in ["pgsql-9", "pgsql-18", "pgsql-14", "share"] {
            fs::create_dir(parent.path().join(name)).unwrap();
        }
        assert_eq!(
            newest_first(parent.path(), "pgsql-", "bin"),
            ["pgsql-18/bin", "pgsql-14/bin", "pgsql-9/bin"].map(|dir| parent.path().join(dir))
        );
    }
}
