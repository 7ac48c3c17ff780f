//! A throwaway Postgres server.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, fs, io, thread};

use postgres_protocol::escape::escape_identifier;

use super::binaries;
use super::keeper::{Keeper, Stop};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const PORT_ATTEMPTS: usize = 20;

/// A Postgres server of a test's own, in a private temporary folder.
///
/// Dropping it stops the server and removes the folder. So does the end of the process, even by
/// `kill -9`, so it may live in a `static`. Under root the server runs as `nobody`.
///
/// The binaries come from the folder in `PGFLEET_PG_BIN` if that is set. Otherwise they are looked
/// for on `PATH`, in `pg_config --bindir`, and where the usual packages put them.
///
/// Every method blocks until it is done, and none needs or disturbs an async runtime.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let postgres = pgfleet::testing::TempPostgres::start()?;
/// let (client, connection) = tokio_postgres::connect(postgres.url(), tokio_postgres::NoTls).await?;
/// tokio::spawn(connection);
/// client.batch_execute("CREATE TABLE greeting (body text)").await?;
/// # Ok(())
/// # }
/// ```
///
/// To start one server for a whole test binary, keep it in a `static LazyLock`, and give each test its own fleet with
/// [`Builder::schema`](crate::Builder::schema).
pub struct TempPostgres {
    keeper: Keeper,
    bin_dir: PathBuf,
    url: String,
    port: u16,
    pid: Option<u32>,
}

impl TempPostgres {
    /// Starts a server with UTF8 encoding, the C locale, room for 300 connections and `fsync` off.
    pub fn start() -> io::Result<Self> {
        Self::builder().start()
    }

    /// Prepares a server with other settings.
    pub fn builder() -> TempPostgresBuilder {
        TempPostgresBuilder::default()
    }

    /// The superuser's URL: `postgres://postgres:PASSWORD@127.0.0.1:PORT/postgres`, with a random
    /// password.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The TCP port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The folder of the Unix socket, which asks for the same password.
    pub fn socket_dir(&self) -> &Path {
        self.keeper.dir()
    }

    /// The postmaster's process id, or `None` between a [`crash`](Self::crash) and a restart.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// The folder of the server's binaries, which usually holds `psql` and `pg_dump` too.
    pub fn bin_dir(&self) -> &Path {
        &self.bin_dir
    }

    /// Everything that the server has logged so far.
    pub fn log(&self) -> io::Result<String> {
        self.keeper.log()
    }

    /// Stops the server at once, with no clean shutdown: the next start goes through crash recovery.
    pub fn crash(&mut self) -> io::Result<()> {
        self.stop(Stop::Immediate)
    }

    /// Starts the server again on the same port and data, after a clean shutdown if it is running.
    pub fn restart(&mut self) -> io::Result<()> {
        self.stop(Stop::Clean)?;
        self.launch(Ok)
    }

    fn stop(&mut self, how: Stop) -> io::Result<()> {
        self.pid = None;
        self.keeper.stop(how)
    }

    /// Launches the server, trying again while someone else has the port.
    fn launch(&mut self, next_port: impl Fn(u16) -> io::Result<u16>) -> io::Result<()> {
        let mut attempts = 1;
        loop {
            self.port = next_port(self.port)?;
            match self.launch_once() {
                Err(e) if e.kind() == io::ErrorKind::AddrInUse && attempts < PORT_ATTEMPTS => {
                    attempts += 1;
                }
                outcome => return outcome,
            }
        }
    }

    fn launch_once(&mut self) -> io::Result<()> {
        let logged_before = self.log()?.len();
        let pid = self.keeper.launch(self.port)?;
        let deadline = Instant::now() + START_TIMEOUT;
        while self.keeper.is_alive()? && Instant::now() < deadline {
            if self.is_ready(pid) {
                self.pid = Some(pid);
                return Ok(());
            }
            thread::sleep(Duration::from_millis(10));
        }
        self.stop(Stop::Immediate)?;

        let log = self.log()?;
        let log = log.get(logged_before..).unwrap_or(&log);
        let kind = if log.contains("Address already in use") {
            io::ErrorKind::AddrInUse
        } else {
            io::ErrorKind::Other
        };
        Err(io::Error::new(kind, format!("Postgres did not start:\n{log}")))
    }

    /// Reads the pid file, as `pg_ctl` does. A connection could reach whoever won the port instead.
    fn is_ready(&self, pid: u32) -> bool {
        let file = fs::read_to_string(self.keeper.dir().join("data/postmaster.pid"));
        let file = file.unwrap_or_default();
        let mut lines = file.lines().map(str::trim);
        lines.next() == Some(&pid.to_string()) && lines.next_back() == Some("ready")
    }
}

impl fmt::Debug for TempPostgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TempPostgres")
            .field("port", &self.port)
            .field("pid", &self.pid)
            .field("socket_dir", &self.socket_dir())
            .finish_non_exhaustive()
    }
}

/// Settings and files for a [`TempPostgres`].
#[derive(Clone, Default)]
#[must_use]
pub struct TempPostgresBuilder {
    settings: Vec<(String, String)>,
    files: Vec<(String, Vec<u8>)>,
}

impl TempPostgresBuilder {
    /// Sets a parameter in `postgresql.conf`. The value needs no quotes, and the last one given wins.
    pub fn setting(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Flushes commits to disk as a production server does, for measurements. Committed data
    /// survives a [`crash`](TempPostgres::crash) without this.
    pub fn durable(self) -> Self {
        self.setting("fsync", "on").setting("full_page_writes", "on")
    }

    /// Puts a file such as `server.key` or `pg_hba.conf` in the data folder, readable by the
    /// server's user alone.
    pub fn file(mut self, name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        self.files.push((name.into(), contents.into()));
        self
    }

    /// Starts the server and waits until it takes connections. An error quotes the server's log.
    pub fn start(self) -> io::Result<TempPostgres> {
        self.validate().map_err(|message| io::Error::new(io::ErrorKind::InvalidInput, message))?;
        let bin_dir = binaries::find()?;
        let password = format!("{:032x}", rand::random::<u128>());
        let mut keeper = Keeper::spawn(&bin_dir)?;
        keeper.initdb(&password)?;

        let data = Path::new("data");
        keeper.write(&data.join("postgresql.conf"), self.conf(keeper.dir()).as_bytes())?;
        for (name, contents) in &self.files {
            keeper.write(&data.join(name), contents).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot write {name:?}: {error}"))
            })?;
        }

        let mut server = TempPostgres { keeper, bin_dir, url: String::new(), port: 0, pid: None };
        server.launch(|_| free_port())?;
        server.url = format!("postgres://postgres:{password}@127.0.0.1:{}/postgres", server.port);
        Ok(server)
    }

    fn validate(&self) -> Result<(), String> {
        for (name, _) in &self.settings {
            let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
            if name.is_empty() || !name.chars().all(allowed) {
                return Err(format!("{name:?} is not the name of a setting"));
            }
            if name.eq_ignore_ascii_case("port") {
                return Err("`port` cannot be set: a free one is chosen".to_owned());
            }
        }
        for (name, _) in &self.files {
            if Path::new(name).file_name() != Some(name.as_ref()) {
                return Err(format!("{name:?} is not a plain file name"));
            }
            if name == "postgresql.conf" {
                return Err("postgresql.conf cannot be replaced: use `setting`".to_owned());
            }
        }
        Ok(())
    }

    fn conf(&self, socket_dir: &Path) -> String {
        let socket_dir = escape_identifier(&socket_dir.to_string_lossy());
        let defaults = [
            ("listen_addresses", "127.0.0.1"),
            ("unix_socket_directories", &socket_dir),
            ("max_connections", "300"),
            ("timezone", "UTC"),
            ("log_timezone", "UTC"),
            ("fsync", "off"),
            ("full_page_writes", "off"),
            // These segments then live in the data folder, and go with it.
            ("dynamic_shared_memory_type", "mmap"),
        ];
        let chosen = self.settings.iter().map(|(name, value)| (&**name, &**value));
        defaults
            .into_iter()
            .chain(chosen)
            .map(|(name, value)| {
                let value = value.replace('\\', r"\\").replace('\'', "''").replace('\n', r"\n");
                format!("{name} = '{value}'\n")
            })
            .collect()
    }
}

impl fmt::Debug for TempPostgresBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Values and contents may be secrets.
        let settings: Vec<_> = self.settings.iter().map(|(name, _)| name).collect();
        let files: Vec<_> = self.files.iter().map(|(name, _)| name).collect();
        f.debug_struct("TempPostgresBuilder")
            .field("settings", &settings)
            .field("files", &files)
            .finish()
    }
}

/// A port below the range that the system hands out, so that no outgoing connection takes it
/// between a crash and the restart.
fn free_port() -> io::Result<u16> {
    (0..1000)
        .map(|_| rand::random_range(10_000..32_768))
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .ok_or_else(|| io::Error::other("cannot listen on any port of 127.0.0.1"))
}
