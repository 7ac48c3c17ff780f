//! Makes connections, as libpq would. `docs/connecting.md` and `conninfo/parameters.md` are the contract.
//!
//! [`Connector`] tries one address at a time, each under its own deadline, because tokio-postgres's
//! loop over hosts waits for ever on a silent one.

pub(super) mod error;
mod host_order;
mod log;
mod options;
mod passfile;
mod password;
mod pool;
mod server_kind;
#[cfg(all(test, unix))]
mod tests;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;

use std::{fmt, net::IpAddr, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio_postgres::{Client, Config, Socket, config::SslMode as Wire, error::SqlState};

use self::error::{ConnectError, HostError, HostFailure};
use self::host_order::Order;
use self::log::BackgroundLog;
use self::password::Callback;
use self::tls::Tls;
use super::conninfo::ConnStringError;
use super::conninfo::params::{ConnParams, Env};
use super::conninfo::settings::{Host, Settings, SslMode, Wanted};
use crate::BoxError;

pub(crate) type PasswordSource =
    Arc<dyn Fn() -> BoxFuture<'static, Result<String, BoxError>> + Send + Sync>;
pub(crate) type ConnectionTask = tokio_postgres::Connection<Socket, tls::Stream>;

/// Makes connections. Clones share their memory of which host works, and the last password.
#[derive(Clone)]
pub(crate) struct Connector {
    shared: Arc<Shared>,
    password_callback: Option<Arc<Callback>>,
}

struct Shared {
    settings: Settings,
    tls: Tls,
    log: BackgroundLog,
    /// Of indices into `settings.hosts`.
    host_order: Order<usize>,
    /// One for each host. A socket has no address.
    address_orders: Vec<Order<Option<IpAddr>>>,
    /// The last error that said that there are too many connections.
    no_room: watch::Sender<String>,
}

impl Connector {
    /// Reads the string, the `PG*` variables and the certificate files. Nothing connects yet.
    pub(crate) fn new(connection_string: &str) -> Result<Self, ConnStringError> {
        let mut env: Env = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
            .collect();
        if let Some(home) = std::env::home_dir() {
            env.insert("HOME".into(), home.to_string_lossy().into());
        }
        Self::with_env(connection_string, &env)
    }

    fn with_env(connection_string: &str, env: &Env) -> Result<Self, ConnStringError> {
        let params = ConnParams::gather(connection_string, env)?;
        let settings = Settings::new(&params)?;
        // Sockets never use TLS, so its files need not be in order for them.
        let only_sockets = settings.hosts.iter().all(Host::is_socket);
        let mode = if only_sockets { SslMode::Disable } else { settings.ssl_mode };
        let shared = Shared {
            tls: Tls::new(&params, mode)?,
            log: BackgroundLog::new(),
            host_order: Order::new(),
            address_orders: settings.hosts.iter().map(|_| Order::new()).collect(),
            no_room: watch::Sender::default(),
            settings,
        };
        Ok(Self { shared: Arc::new(shared), password_callback: None })
    }

    /// `source` is called once at each connect, under `connect_timeout`, and replaces any other
    /// password. While it is slow or fails, the last password that it gave is tried.
    pub(crate) fn password_source(mut self, source: PasswordSource) -> Self {
        self.password_callback = Some(Callback::new(source, self.shared.log.clone()));
        self
    }

    /// Connects to the first host that suits. `role` is the `application_name` unless the user
    /// set one. The caller drives the [`ConnectionTask`].
    pub(crate) async fn connect(
        &self,
        role: &str,
    ) -> Result<(Client, ConnectionTask), ConnectError> {
        self.shared.log.start();
        // Boxed, as each attempt's state would otherwise swell every caller's future.
        let connect = |password| Box::pin(self.try_hosts(role, password));
        let connected = match &self.password_callback {
            None => connect(None).await,
            Some(callback) => {
                let limit = self.shared.settings.timeout;
                callback.connect(limit, |password| connect(Some(password))).await
            }
        };
        connected.inspect_err(|error| {
            if error.is_for_lack_of_room() {
                self.shared.no_room.send_replace(error.to_string());
            }
        })
    }

    /// Waits until this or a clone is next refused because there are too many connections.
    pub(crate) async fn next_refusal_for_room(&self) -> String {
        let mut refusals = self.shared.no_room.subscribe();
        let _ = refusals.changed().await;
        refusals.borrow().clone()
    }

    async fn try_hosts(
        &self,
        role: &str,
        password: Option<String>,
    ) -> Result<(Client, ConnectionTask), ConnectError> {
        let Shared { settings, host_order, .. } = &*self.shared;
        let mut config = settings.config.clone();
        if config.get_application_name().is_none() {
            config.application_name(role);
        }
        if let Some(password) = password {
            config.password(password);
        }
        let passfile = self.read_files(config.get_password().is_none()).await;

        let mut failures = Vec::new();
        for &wanted in settings.wanted.passes() {
            failures.clear();
            for index in host_order.arrange((0..settings.hosts.len()).collect(), settings.shuffle) {
                let mut config = config.clone();
                if let Some(password) = passfile::find(&passfile, &settings.hosts[index], &config) {
                    config.password(password);
                }
                let attempt = host_order.begin(index);
                match self.shared.try_host(index, &config, wanted).await {
                    Ok(connected) => {
                        attempt.worked();
                        return Ok(connected);
                    }
                    Err(more) => failures.extend(more),
                }
            }
        }
        Err(ConnectError::Hosts(failures))
    }

    /// Rereads the certificates and returns the password file, since both may have been renewed.
    async fn read_files(&self, needs_password: bool) -> String {
        let shared = self.shared.clone();
        let read = tokio::task::spawn_blocking(move || {
            shared.tls.reload(&shared.log);
            let path = shared.settings.passfile.as_deref().filter(|_| needs_password);
            path.map(|path| passfile::read(path, &shared.log)).unwrap_or_default()
        });
        within(self.shared.settings.timeout, read)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }
}

impl Shared {
    async fn try_host(
        &self,
        index: usize,
        config: &Config,
        wanted: Wanted,
    ) -> Result<(Client, ConnectionTask), Vec<HostFailure>> {
        let Settings { timeout, shuffle, .. } = self.settings;
        let (host, order) = (&self.settings.hosts[index], &self.address_orders[index]);
        let failure = |address: Option<IpAddr>, cause| HostFailure {
            address: match address.filter(|address| address.to_string() != host.name) {
                Some(address) => format!("{host} ({address})"),
                None => host.to_string(),
            },
            cause,
        };
        let addresses = resolve(host, timeout)
            .await
            .map_err(|error| vec![failure(None, HostError::Resolve(error))])?;
        let mut failures = Vec::new();
        for address in order.arrange(addresses, shuffle) {
            let attempt = order.begin(address);
            let handshake = async {
                let (client, mut connection) = self.negotiate(aim(config, host, address)).await?;
                options::check(config.get_options(), &client, &mut connection).await?;
                wanted.check(&client, &mut connection).await?;
                Ok((client, connection))
            };
            match within(timeout, handshake)
                .await
                .unwrap_or_else(|limit| Err(HostError::Timeout(limit)))
            {
                Ok(connected) => {
                    attempt.worked();
                    return Ok(connected);
                }
                Err(cause) => failures.push(failure(address, cause)),
            }
        }
        Err(failures)
    }

    /// Connects with or without TLS. Only `allow` and `prefer` go on to try the other way, and only
    /// if the server refuses the first.
    async fn negotiate(&self, mut config: Config) -> Result<(Client, ConnectionTask), HostError> {
        let is_socket = config.get_hostaddrs().is_empty();
        let mode = if is_socket { SslMode::Disable } else { self.settings.ssl_mode };
        config.ssl_mode(match mode {
            SslMode::Disable | SslMode::Allow => Wire::Disable,
            SslMode::Prefer => Wire::Prefer,
            _ => Wire::Require,
        });
        let (first, used_tls) = match self.tls.connect(&config).await {
            (Ok(connected), _) => return Ok(connected),
            (Err(error), used_tls) => (error, used_tls),
        };
        let same_either_way = [
            SqlState::CANNOT_CONNECT_NOW,
            SqlState::INVALID_CATALOG_NAME,
            SqlState::TOO_MANY_CONNECTIONS,
        ];
        config.ssl_mode(match (mode, first.code()) {
            (_, Some(code)) if same_either_way.contains(code) => {
                return Err(HostError::Postgres(first));
            }
            (SslMode::Allow, Some(_)) => Wire::Require,
            (SslMode::Prefer, Some(_)) if used_tls && is_refused_by_rule(&first) => Wire::Disable,
            (SslMode::Prefer, None) if used_tls && tls::advice(&first).is_some() => {
                return Err(HostError::Handshake(first));
            }
            _ => return Err(HostError::Postgres(first)),
        });
        match self.tls.connect(&config).await.0 {
            Ok(connected) => Ok(connected),
            Err(second) => {
                let (tls, plain) = if used_tls { (first, second) } else { (second, first) };
                Err(HostError::WithAndWithoutTls { tls, plain })
            }
        }
    }
}

/// Whether the server turned the connection down before it asked for a password. Its code is also
/// that of a failed LDAP or PAM login, but the file's name is the same in every language.
fn is_refused_by_rule(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some_and(|refusal| refusal.message().contains("pg_hba.conf"))
}

async fn resolve(host: &Host, timeout: Option<Duration>) -> std::io::Result<Vec<Option<IpAddr>>> {
    if host.is_socket() || host.address.is_some() {
        return Ok(vec![host.address]);
    }
    let found = within(timeout, tokio::net::lookup_host((host.name.as_str(), host.port))).await;
    let found = found.map_err(|_| std::io::ErrorKind::TimedOut)??;
    let addresses: Vec<_> = found.map(|address| Some(address.ip())).collect();
    if addresses.is_empty() {
        return Err(std::io::ErrorKind::NotFound.into());
    }
    Ok(addresses)
}

/// A configuration that names this one address.
fn aim(config: &Config, host: &Host, address: Option<IpAddr>) -> Config {
    let mut config = config.clone();
    config.port(host.port);
    match (address, host.name.strip_prefix('@')) {
        (Some(address), _) => config.host(&host.name).hostaddr(address),
        // Linux's abstract sockets have names that begin with a zero byte.
        #[cfg(unix)]
        (None, Some(name)) => config.host_path(format!("\0{name}")),
        (None, _) => config.host(&host.name),
    };
    config
}

/// The future's output, or the limit that it overran.
async fn within<F: Future>(limit: Option<Duration>, future: F) -> Result<F::Output, Duration> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, future).await.map_err(|_| limit),
        None => Ok(future.await),
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = &self.shared.settings;
        f.debug_struct("Connector")
            .field("hosts", &settings.hosts)
            .field("ssl_mode", &settings.ssl_mode)
            .finish_non_exhaustive()
    }
}
