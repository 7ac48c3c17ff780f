use std::time::Duration;

use super::*;
use crate::pg::conninfo::params::ConnParams;
use crate::pg::conninfo::settings::{Settings, SslMode, default_host};

fn settings(string: &str, vars: &[(&str, &str)]) -> Settings {
    let env = env(vars);
    let settings = ConnParams::gather(string, &env).and_then(|params| Settings::new(&params));
    settings.unwrap_or_else(|error| panic!("{string}: {error}"))
}

/// `user|password|hosts|database`
fn summary(Settings { config, hosts, .. }: &Settings) -> String {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let password = String::from_utf8_lossy(config.get_password().unwrap_or_default());
    let (user, dbname) = (config.get_user().unwrap(), config.get_dbname().unwrap());
    format!("{user}|{password}|{}|{dbname}", hosts.join(","))
}

#[track_caller]
fn assert_reads(cases: &[(&str, &str)]) {
    for (string, expected) in cases {
        assert_eq!(summary(&settings(string, &[("PGUSER", "env")])), *expected, "{string}");
    }
}

#[test]
fn urls_are_read_as_libpq_reads_them() {
    assert_reads(&[
        ("postgres://u:p@h:1/d", "u|p|h:1|d"),
        ("postgresql://h", "env||h:5432|env"),
        ("postgres://u@h/", "u||h:5432|u"),
        ("postgres://:p@h", "env|p|h:5432|env"),
        ("postgres://u%40x:%2F%C3%A9+@h/d%20b", "u@x|/é+|h:5432|d b"),
        ("postgres://u:a:b#c?d@h/d", "u|a:b#c?d|h:5432|d"),
        ("postgres://[::1]:1,b,[::2]/d", "env||[::1]:1,b:5432,[::2]:5432|d"),
        ("postgres://%2Frun%2Fpg:1/d", "env||/run/pg/.s.PGSQL.1|d"),
        ("postgres:///d?host=/run/pg&port=1", "env||/run/pg/.s.PGSQL.1|d"),
        ("postgres://u:p@/d?host=/sql/a:b:c", "u|p|/sql/a:b:c/.s.PGSQL.5432|d"),
        ("postgres://a@h/d?user=b&dbname=e&password=x+y&", "b|x+y|h:5432|e"),
        ("postgres://h:1/d?user=me@server", "me@server||h:1|d"),
        ("postgres://u@h/my@db", "u||h:5432|my@db"),
    ]);
}

#[test]
fn keywords_are_read_as_libpq_reads_them() {
    assert_reads(&[
        ("host=h port=1 user=u password=p dbname=d", "u|p|h:1|d"),
        ("host = h\n\tuser ='a b' password='i\\'m \\\\'", "a b|i'm \\|h:5432|a b"),
        ("password=a\\ b;c=d host=h", "env|a b;c=d|h:5432|env"),
        ("password=a;b host=h", "env|a;b|h:5432|env"),
        ("user=a;b host=h", "a;b||h:5432|a;b"),
        ("host=a host=b password=''", "env||b:5432|env"),
        ("host=a,::1 port=7", "env||a:7,[::1]:7|env"),
        ("host=a,b port=,7", "env||a:5432,b:7|env"),
        ("hostaddr=127.0.0.1", "env||127.0.0.1:5432|env"),
    ]);
    assert_eq!(settings("user=u", &[]).hosts[0].name, default_host());
}

#[test]
fn what_providers_and_frameworks_emit_is_accepted() {
    for string in [
        " \"postgres://u:p@h/d\"\n",
        "psql 'postgresql://u:p@h/d?sslmode=require&channel_binding=require'",
        "export DATABASE_URL=\"postgres://u:p@h/d\"",
        "postgresql+asyncpg://u:p@h/d?ssl=require&prepared_statement_cache_size=0",
        "jdbc:postgresql://h/d?user=u&password=p&ssl=true&prepareThreshold=0",
        "postgres://u:p@h/d?schema=public&pgbouncer=true&connection_limit=1&pool_timeout=0",
        "postgres://u:p@h/d?sslmode=require&supa=base-pooler.x&workaround=supabase-pooler.vercel",
        "postgres://u:p@h/d?serverVersion=16&charset=utf8",
        "POSTGRES://u:p@h/d?pool_max_conns=10&gssencmode=disable&client_encoding=utf8",
        "ecto://u:p@h/d?pool_size=10",
        "Server=h;Database=d;User Id=u;Password='p';Ssl Mode=Require;",
    ] {
        let settings = settings(string, &[]);
        assert_eq!(summary(&settings), "u|p|h:5432|d", "{string}");
        assert_eq!(settings.config.get_options(), None, "PgBouncer would refuse {string}");
    }
}

#[test]
fn a_password_needs_no_escaping_where_there_is_one_reading() {
    assert_reads(&[
        ("postgres://u:p@ss@h/d", "u|p@ss|h:5432|d"),
        ("postgres://u@srv:p@h/d", "u@srv|p|h:5432|d"),
        ("postgres://u:a/b+c=@h/d?sslmode=require", "u|a/b+c=|h:5432|d"),
        ("postgres://u:a?b=c@h/d?port=1&user=v", "v|a?b=c|h:1|d"),
        ("postgres://u:100%@h/d", "u|100%|h:5432|d"),
        ("Host=h;Password=\"a;\"\"b\"", "env|a;\"b|h:5432|env"),
    ]);
}

#[test]
fn server_settings_travel_in_options() {
    for (query, expected) in [
        ("options=endpoint%3Dep-1", "endpoint=ep-1"),
        ("options=-c+a%3Db", "-c a=b"),
        ("schema=My%20App", r#"-c search_path="My\ App""#),
        ("currentSchema=a,b&options=-cx=1", "-cx=1 -c search_path=a,b"),
        ("TimeZone=UTC", "-c timezone=UTC"),
    ] {
        let settings = settings(&format!("postgres://u@h?{query}"), &[]);
        assert_eq!(settings.config.get_options(), Some(expected));
    }
}

#[test]
fn no_spelling_weakens_the_sslmode() {
    for (string, variable, expected) in [
        ("", "", SslMode::Prefer),
        ("", "verify-ca", SslMode::VerifyCa),
        ("sslmode=allow", "require", SslMode::Allow),
        ("ssl=true", "disable", SslMode::Require),
        ("requiressl=1", "disable", SslMode::Require),
        ("ssl=false", "", SslMode::Disable),
        ("sslmode=verify-full ssl=true", "", SslMode::VerifyFull),
        ("sslmode=require ssl=false", "", SslMode::Require),
        ("sslmode=no-verify", "", SslMode::NoVerify),
        ("sslaccept=strict", "", SslMode::VerifyFull),
        ("sslrootcert=system", "", SslMode::VerifyFull),
        ("Host=h;SSL Mode=Require;Trust Server Certificate=false", "", SslMode::VerifyFull),
        ("Host=h;TrustServerCertificate=False", "", SslMode::VerifyFull),
        ("Host=h;SSL Mode=VerifyCA;Trust Server Certificate=false", "", SslMode::VerifyCa),
        ("Host=h;SSL Mode=Disable;Trust Server Certificate=false", "", SslMode::Disable),
        ("Host=h;SSL Mode=Require;Trust Server Certificate=true", "", SslMode::Require),
    ] {
        let vars = [("PGUSER", "u"), ("PGSSLMODE", variable)];
        assert_eq!(settings(string, &vars).ssl_mode, expected, "{string}");
    }
}

#[test]
fn ssl_true_verifies_the_server_in_a_jdbc_url_that_has_no_sslmode() {
    for (string, expected) in [
        ("jdbc:postgresql://h/d?ssl=true", SslMode::VerifyFull),
        ("jdbc:postgresql://h/d?ssl=TRUE&sslrootcert=system", SslMode::VerifyFull),
        ("jdbc:postgresql://h/d?ssl=true&sslmode=require", SslMode::Require),
        ("jdbc:postgresql://h/d?sslmode=verify-ca&ssl=true", SslMode::VerifyCa),
        ("jdbc:postgresql://h/d?ssl=false", SslMode::Disable),
        ("postgresql://h/d?ssl=true", SslMode::Require),
    ] {
        let vars = [("PGUSER", "u"), ("PGSSLMODE", "allow")];
        assert_eq!(settings(string, &vars).ssl_mode, expected, "{string}");
    }
}

#[test]
fn any_number_but_zero_turns_keepalives_on() {
    for (value, expected) in [("2", true), ("-1", true), ("' 1 '", true), ("00", false)] {
        let config = settings(&format!("user=u keepalives={value}"), &[]).config;
        assert_eq!(config.get_keepalives(), expected, "{value}");
    }
}

#[test]
fn the_string_beats_the_service_file_which_beats_variables() {
    let home = tempfile::tempdir().unwrap();
    let services = "[other]\nport=9\n[app]\n# note\nhost=filed\nuser=filed\n\n[last]\nport=8\n";
    write(home.path(), ".pg_service.conf", services);
    let vars = [
        ("HOME", home.path().to_str().unwrap()),
        ("PGHOST", "a"),
        ("PGPORT", "1"),
        ("PGUSER", "b"),
        ("PGPASSWORD", "c"),
        ("PGDATABASE", "d"),
    ];
    for (string, expected) in [
        ("", "b|c|a:1|d"),
        ("postgres://", "b|c|a:1|d"),
        ("postgres://h/e", "b|c|h:1|e"),
        ("port='' password=''", "b||a:5432|d"),
        ("service=app user=u", "u|c|filed:1|d"),
    ] {
        assert_eq!(summary(&settings(string, &vars)), expected, "{string}");
    }
}

#[test]
fn a_service_is_also_looked_for_in_libpqs_own_folder_unless_a_variable_names_another() {
    let refusal =
        |vars| Connector::with_env("service=no-such", &env(vars)).unwrap_err().to_string();
    assert_says(&refusal(&[]), "/etc/postgresql-common/pg_service.conf");
    let elsewhere = refusal(&[("PGSYSCONFDIR", "/nowhere")]);
    assert!(elsewhere.contains("/nowhere/pg_service.conf") && !elsewhere.contains("/etc/"));
}

#[test]
fn timeouts_are_short_unless_set() {
    let timeouts = |string| {
        let Settings { timeout, config, .. } = settings(string, &[("PGUSER", "u")]);
        (timeout, config.get_keepalives_idle().as_secs(), config.get_tcp_user_timeout().copied())
    };
    let secs = |count| Some(Duration::from_secs(count));
    assert_eq!(timeouts(""), (secs(5), 10, secs(20)));
    let set = "connect_timeout=9 keepalives_idle=8 tcp_user_timeout=7000";
    assert_eq!(timeouts(set), (secs(9), 8, secs(7)));
    assert_eq!(timeouts("connect_timeout=0 tcp_user_timeout=0"), (None, 10, None));
}

#[test]
fn a_refusal_names_what_is_refused() {
    for (string, expected) in [
        ("mysql://u:p@h/d", "scheme is `mysql`"),
        ("localhost", "expected a URL"),
        ("postgres://u:p@h/d?bogus=1", "unknown parameter `bogus`"),
        ("sslmdoe=require", "did you mean `sslmode`"),
        ("password='p' bogus=1", "unknown parameter `bogus`"),
        ("password=p sslmod=1", "after `password`"),
        ("postgres://h?sslmode", "has no `=`"),
        ("sslmode=requier", "`sslmode=requier` is refused: expected disable or"),
        ("sslmode=''", "`sslmode`"),
        ("postgres://u@h:65536", "`port=65536`"),
        ("postgres://[::1/d", "IPv6"),
        ("postgres://h/%zz", "the database is not percent-encoded"),
        ("postgres://h/%00", "zero byte"),
        ("postgres://u:12/34@h/d", "where the URL's password ends"),
        ("host='h", "never closed"),
        ("user= password=p", "`user` runs on"),
        ("host=a,b port=1,2,3", "3 entries for 2"),
        ("host=a,b hostaddr=::1", "`hostaddr` has 1"),
        ("hostaddr=h", "`hostaddr=h`"),
        ("connect_timeout=5s", "`connect_timeout=5s`"),
        ("target_session_attrs=x", "`target_session_attrs=x`"),
        ("sslnegotiation=direct", "needs sslmode=require"),
        ("sslrootcert=system sslmode=require", "needs sslmode=verify-full"),
        ("gssencmode=require", "`gssencmode=require`"),
        ("require_auth=md5", "`require_auth=md5`"),
        ("replication=database", "`replication=database`"),
        ("service=none", "`service`"),
    ] {
        let error = Connector::with_env(string, &env(&[("PGUSER", "u")])).unwrap_err();
        assert_says(&error.to_string(), expected);
    }
    let error = Connector::with_env("user=u", &env(&[("PGPORT", "x")])).unwrap_err();
    assert_says(&error.to_string(), "`PGPORT=x`");
}

#[test]
fn requiring_tls_needs_the_feature() {
    match Connector::with_env("host=h user=u sslmode=require", &Env::new()) {
        Ok(_) if cfg!(feature = "tls") => {}
        result => assert_says(&result.unwrap_err().to_string(), "without its `tls` feature"),
    }
}
