//! Checks the parameters and gives them types and defaults.

use std::{
    fmt,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::{
    Config,
    config::{ChannelBinding, SslNegotiation},
};

use super::params::ConnParams;
use super::{ConnStringError, keys, refuse};

const DEFAULT_PORT: u16 = 5432;
const CONNECT_TIMEOUT_SECS: u32 = 5;
const KEEPALIVE_IDLE_SECS: u32 = 10;
const KEEPALIVE_INTERVAL_SECS: u32 = 3;
const KEEPALIVE_COUNT: u32 = 3;
const TCP_USER_TIMEOUT_MILLIS: u32 = 20_000;

/// Ordered from the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    /// node-postgres's `no-verify`: as `require`, but blind to root files.
    NoVerify,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Host {
    /// A name, an IP address, or a socket's folder.
    pub name: String,
    /// From `hostaddr`: where to connect, in place of looking `name` up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn is_socket(&self) -> bool {
        cfg!(unix) && self.address.is_none() && self.name.starts_with(['/', '@'])
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port, .. } = self;
        if self.is_socket() {
            write!(f, "{name}/.s.PGSQL.{port}")
        } else if name.contains(':') {
            write!(f, "[{name}]:{port}")
        } else {
            write!(f, "{name}:{port}")
        }
    }
}

pub(crate) struct Settings {
    pub hosts: Vec<Host>,
    /// What is the same for every host.
    pub config: Config,
    pub passfile: Option<PathBuf>,
    /// For each address's whole handshake.
    pub timeout: Option<Duration>,
    pub ssl_mode: SslMode,
    pub wanted: Wanted,
    pub shuffle: bool,
}

impl Settings {
    pub fn new(params: &ConnParams) -> Result<Self, ConnStringError> {
        refuse_unsupported(params)?;
        let ssl_mode = ssl_mode(params)?;
        let timeout = params.number("connect_timeout", i32::MAX)?;
        let passfile = params.get("passfile").map(PathBuf::from);
        let wanted = [
            ("read-write", Wanted::ReadWrite),
            ("any", Wanted::Any),
            ("read-only", Wanted::ReadOnly),
            ("primary|master", Wanted::Primary),
            ("standby|secondary", Wanted::Standby),
            ("prefer-standby|prefer-secondary", Wanted::PreferStandby),
        ];
        let shuffle = [("disable|false", false), ("random|true", true)];
        Ok(Self {
            hosts: hosts(params)?,
            config: config(params, ssl_mode)?,
            passfile: passfile.or_else(|| params.user_file(".pgpass", "pgpass.conf")),
            timeout: positive(timeout, CONNECT_TIMEOUT_SECS).map(seconds),
            ssl_mode,
            wanted: params.choice("target_session_attrs", &wanted)?.unwrap_or(Wanted::ReadWrite),
            shuffle: params.choice("load_balance_hosts", &shuffle)?.unwrap_or(false),
        })
    }
}

/// Zero turns a setting off, or leaves it to the system.
fn positive(value: Option<u32>, default: u32) -> Option<u32> {
    Some(value.unwrap_or(default)).filter(|&value| value > 0)
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// Ignoring one of these would drop a protection that the user asked for.
fn refuse_unsupported(params: &ConnParams) -> Result<(), ConnStringError> {
    params.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
    if !params.is_empty("replication") {
        params.choice("replication", &[("false|0|off|no|f|n", ())])?;
    }
    params.choice("min_protocol_version", &[("3.0", ())])?;
    for (key, why) in [
        ("require_auth", "it is not supported; channel_binding=require insists on SCRAM"),
        ("requirepeer", "it is not supported"),
        ("sslcrldir", "it is not supported; put the lists in one `sslcrl` file"),
        ("sslidentity", "PKCS #12 is not supported; use `sslcert` and `sslkey`"),
    ] {
        if params.get(key).is_some() {
            return Err(params.invalid(key, why));
        }
    }
    Ok(())
}

fn ssl_mode(params: &ConnParams) -> Result<SslMode, ConnStringError> {
    let modes = [
        ("disable|disabled|false|0|off", SslMode::Disable),
        ("allow", SslMode::Allow),
        ("prefer|preferred", SslMode::Prefer),
        ("require|required|true|1|on", SslMode::Require),
        ("verify-ca", SslMode::VerifyCa),
        ("verify-full", SslMode::VerifyFull),
        ("no-verify", SslMode::NoVerify),
    ];
    let accept = [("strict", Some(SslMode::VerifyFull)), ("accept_invalid_certs", None)];
    let legacy = params.flag("requiressl")?.filter(|&on| on).map(|_| SslMode::Require);
    // Where the spellings disagree the strongest holds.
    let given = params.choice("sslmode", &modes)?.max(params.choice("ssl", &modes)?).or(legacy);
    let given = match given {
        Some(SslMode::Disable) => given,
        // Npgsql's way to ask for verification, where the mode does not.
        _ if given != Some(SslMode::VerifyCa)
            && params.flag("trust_server_certificate")? == Some(false) =>
        {
            Some(SslMode::VerifyFull)
        }
        _ => given.max(params.choice("sslaccept", &accept)?.flatten()),
    };
    if params.get("sslrootcert") != Some("system") {
        return Ok(given.unwrap_or(SslMode::Prefer));
    }
    if given.is_some_and(|mode| mode != SslMode::VerifyFull) {
        refuse!(
            "sslrootcert=system needs sslmode=verify-full, \
             since anyone can get a certificate from a public authority"
        );
    }
    Ok(SslMode::VerifyFull)
}

/// libpq's default is fixed when it is built: Linux distributions choose the first, others `/tmp`.
pub(crate) fn default_host() -> &'static str {
    const PACKAGED: &str = "/var/run/postgresql";
    match cfg!(unix) {
        true if Path::new(PACKAGED).is_dir() => PACKAGED,
        true => "/tmp",
        false => "localhost",
    }
}

fn hosts(params: &ConnParams) -> Result<Vec<Host>, ConnStringError> {
    let list = |key| -> Vec<&str> {
        let entries = params.get(key).into_iter().flat_map(|list| list.split(','));
        entries.map(str::trim).collect()
    };
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        refuse!("`host` has {} entries but `hostaddr` has {}", names.len(), addresses.len());
    }
    if ports.len() > 1 && ports.len() != count {
        refuse!("`port` has {} entries for {count} host(s)", ports.len());
    }
    let host = |index: usize| {
        let port = match ports.get(index).or(ports.first()) {
            None | Some(&"") => Some(DEFAULT_PORT),
            Some(port) => port.parse().ok().filter(|&port| port > 0),
        };
        let port = port.ok_or_else(|| params.invalid("port", "expected 1 to 65535"))?;
        let address = addresses.get(index).filter(|address| !address.is_empty());
        let address = address.map(|address| address.parse::<IpAddr>()).transpose();
        let address = address.map_err(|_| params.invalid("hostaddr", "expected an IP address"))?;
        let name = match (names.get(index).filter(|name| !name.is_empty()), address) {
            (Some(name), _) => host_name(name).ok_or_else(|| {
                params.invalid("host", "expected a name, an IP address or a socket's folder")
            })?,
            (None, Some(address)) => address.to_string(),
            (None, None) => default_host().to_owned(),
        };
        Ok(Host { name, address, port })
    };
    (0..count).map(host).collect()
}

/// Errors show the host, so text that cannot be one, such as `user:password@host`, stops here.
fn host_name(text: &str) -> Option<String> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let unscoped = bare.split('%').next().unwrap_or(bare);
    let valid = unscoped.parse::<IpAddr>().is_ok()
        || bare.starts_with(['/', '@'])
        || bare.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    (valid && !bare.is_empty() && !bare.contains(char::is_control)).then(|| bare.to_owned())
}

fn config(params: &ConnParams, ssl_mode: SslMode) -> Result<Config, ConnStringError> {
    let mut config = Config::new();
    let user = match params.get("user") {
        Some(user) => user.to_owned(),
        None => whoami::username()
            .map_err(|_| params.invalid("user", "this process's account has no name"))?,
    };
    config.dbname(params.get("dbname").unwrap_or(&user)).user(user);
    if let Some(password) = params.get("password") {
        config.password(password);
    }
    if let Some(name) = params.get("application_name").or(params.get("fallback_application_name")) {
        config.application_name(name);
    }
    if let Some(options) = options(params) {
        config.options(options);
    }

    let bindings = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    if let Some(binding) = params.choice("channel_binding", &bindings)? {
        config.channel_binding(binding);
    }
    if params.choice("sslnegotiation", &[("postgres", false), ("direct", true)])? == Some(true) {
        if ssl_mode <= SslMode::Prefer {
            refuse!("sslnegotiation=direct needs sslmode=require or stronger");
        }
        config.ssl_negotiation(SslNegotiation::Direct);
    }

    // The upper limits are Linux's.
    config.keepalives(params.flag("keepalives")?.unwrap_or(true));
    if let Some(idle) = positive(params.number("keepalives_idle", 32_767)?, KEEPALIVE_IDLE_SECS) {
        config.keepalives_idle(seconds(idle));
    }
    let interval = params.number("keepalives_interval", 32_767)?;
    if let Some(interval) = positive(interval, KEEPALIVE_INTERVAL_SECS) {
        config.keepalives_interval(seconds(interval));
    }
    if let Some(count) = positive(params.number("keepalives_count", 127)?, KEEPALIVE_COUNT) {
        config.keepalives_retries(count);
    }
    let timeout = params.number("tcp_user_timeout", i32::MAX)?;
    if let Some(millis) = positive(timeout, TCP_USER_TIMEOUT_MILLIS) {
        config.tcp_user_timeout(Duration::from_millis(millis.into()));
    }
    Ok(config)
}

/// The kind of server that `target_session_attrs` asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wanted {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

/// The `options` to send. PgBouncer refuses most, so there are none unless the user needs some:
/// Prisma's ubiquitous `schema=public` is the server's default.
fn options(params: &ConnParams) -> Option<String> {
    let schema = params.get("schema").filter(|&schema| schema != "public");
    let schema = schema.map(|name| ("search_path", escape_identifier(name)));
    let server = keys::SERVER.iter().filter_map(|&key| Some((key, params.get(key)?.to_owned())));
    let settings = schema.into_iter().chain(server).map(|(key, value)| {
        let mut option = format!("-c {key}=");
        for c in value.chars() {
            option.extend((c == '\\' || c.is_whitespace()).then_some('\\'));
            option.push(c);
        }
        option
    });
    let options: Vec<_> =
        params.get("options").map(str::to_owned).into_iter().chain(settings).collect();
    (!options.is_empty()).then(|| options.join(" "))
}
