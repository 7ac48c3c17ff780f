//! Every parameter name that is understood, and what it stands for.

/// libpq's parameters that have an effect, each with its variable.
pub(crate) const LIBPQ: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("fallback_application_name", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("keepalives", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("keepalives_count", ""),
    ("tcp_user_timeout", ""),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("requiressl", "PGREQUIRESSL"),
    // These are read only to refuse the values that cannot be honoured.
    ("gssencmode", "PGGSSENCMODE"),
    ("replication", ""),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
];

/// Other drivers' names, in the spelling of [`fold`], and the key under which each is kept.
const ALIASES: &[(&str, &str)] = &[
    ("server", "host"),
    ("socket", "host"),
    ("database", "dbname"),
    ("db", "dbname"),
    ("username", "user"),
    ("userid", "user"),
    ("uid", "user"),
    ("pwd", "password"),
    ("timeout", "connect_timeout"),
    ("logintimeout", "connect_timeout"),
    ("tcpkeepalive", "keepalives"),
    ("keepalivesretries", "keepalives_count"),
    ("targetservertype", "target_session_attrs"),
    ("targetsessionattributes", "target_session_attrs"),
    ("sslca", "sslrootcert"),
    ("rootcertificate", "sslrootcert"),
    ("ssl", "ssl"),
    ("sslaccept", "sslaccept"),
    ("trustservercertificate", "trust_server_certificate"),
    ("sslidentity", "sslidentity"),
    ("schema", "schema"),
    ("currentschema", "search_path"),
];

/// Server settings that other drivers take as parameters. They travel in `options`.
pub(crate) const SERVER: &[&str] = &[
    "search_path",
    "timezone",
    "statement_timeout",
    "lock_timeout",
    "idle_in_transaction_session_timeout",
];

/// Parameters that tune another driver or its pool, in the spelling of [`fold`]. None of them
/// asks for a protection, so dropping them is safe.
const IGNORED: &str = "\
    clientencoding sslcompression sslpassword sslkeylogfile krbsrvname gsslib gssdelegation \
    maxprotocolversion \
    pgbouncer connectionlimit pooltimeout sockettimeout statementcachesize \
    maxconnectionlifetime maxidleconnectionlifetime \
    supa workaround uselibpqcompat querytimeout \
    pool poolsize pooling minpoolsize maxpoolsize minimumpoolsize maximumpoolsize \
    checkouttimeout reapingfrequency idletimeout preparedstatements encoding charset \
    serverversion connmaxage connhealthchecks \
    preparedstatementcachesize statementcachecapacity commandtimeout asyncfallback \
    poolmaxconns poolminconns poolmaxconnlifetime poolmaxconnidletime poolhealthcheckperiod \
    defaultqueryexecmode binaryparameters \
    prepare preparethreshold preparedstatementcachequeries preferquerymode \
    rewritebatchedinserts stringtype defaultrowfetchsize assumeminserverversion \
    useunicode characterencoding includeerrordetail";

pub(crate) enum Meaning {
    Key(&'static str),
    Ignored,
}

/// Drivers differ in case and separators: `sslmode`, `ssl-mode`, `SSL Mode`.
pub(crate) fn fold(name: &str) -> String {
    name.replace(['_', '-', ' '], "").to_ascii_lowercase()
}

fn canonical() -> impl Iterator<Item = &'static str> {
    LIBPQ.iter().map(|&(key, _)| key).chain(SERVER.iter().copied())
}

pub(crate) fn meaning(name: &str) -> Option<Meaning> {
    let name = fold(name);
    let alias = || ALIASES.iter().find(|(alias, _)| *alias == name);
    match canonical().find(|key| fold(key) == name) {
        Some(key) => Some(Meaning::Key(key)),
        None if IGNORED.split(' ').any(|key| key == name) => Some(Meaning::Ignored),
        None => alias().map(|&(_, key)| Meaning::Key(key)),
    }
}

pub(crate) fn is_known(name: &str) -> bool {
    meaning(name).is_some()
}

pub(crate) fn is_secret(name: &str) -> bool {
    matches!(fold(name).as_str(), "password" | "pwd" | "sslpassword")
}

/// The parameter that `name` is one slip away from.
pub(crate) fn nearest(name: &str) -> Option<&'static str> {
    let name = fold(name).into_bytes();
    canonical().find(|key| {
        let key = fold(key).into_bytes();
        let same = name.iter().zip(&key).take_while(|(a, b)| a == b).count();
        let (a, b) = (&name[same..], &key[same..]);
        let swapped = matches!((a, b), ([p, q, a @ ..], [r, s, b @ ..]) if (p, q, a) == (s, r, b));
        swapped || a.get(1..) == Some(b) || b.get(1..) == Some(a) || a.get(1..) == b.get(1..)
    })
}
