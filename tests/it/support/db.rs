//! A database for each test.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use pgfleet::testing::{TempPostgres, TempPostgresBuilder};
use tokio_postgres::{Client, Config, NoTls};

static SHARED: LazyLock<TempPostgres> =
    LazyLock::new(|| TempPostgres::start().unwrap_or_else(|error| panic!("{error}")));

/// An empty database of a test's own.
///
/// Roles, transaction ids and `pg_stat_activity` span a server. A test that depends on those, or
/// that crashes or reconfigures the server, takes a [`private`](Self::private) one.
pub struct TestDb {
    private: Option<TempPostgres>,
    name: String,
    password: String,
    url: String,
}

impl TestDb {
    /// A database on the server that the whole test binary shares.
    pub async fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let db = Self::on(None, format!("test_{number}"));
        let admin = connect(SHARED.url()).await;
        if number == 1 {
            // Checking a password against its SCRAM hash would be half the cost of each connection.
            let md5 = postgres_protocol::password::md5(db.password.as_bytes(), "postgres");
            admin.batch_execute(&format!("ALTER ROLE postgres PASSWORD '{md5}'")).await.unwrap();
        }
        admin.batch_execute(&format!("CREATE DATABASE {}", db.name)).await.unwrap();
        db
    }

    /// A database on a server of its own.
    pub async fn private() -> Self {
        Self::private_with(TempPostgres::builder()).await
    }

    /// A database on a server of its own, with other settings.
    pub async fn private_with(builder: TempPostgresBuilder) -> Self {
        let started = tokio::task::spawn_blocking(|| builder.start()).await;
        let server = started.unwrap().unwrap_or_else(|error| panic!("{error}"));
        Self::on(Some(server), "postgres".to_owned())
    }

    fn on(private: Option<TempPostgres>, name: String) -> Self {
        let server = private.as_ref().unwrap_or_else(|| &SHARED);
        let config: Config = server.url().parse().unwrap();
        let password = String::from_utf8(config.get_password().unwrap().to_vec()).unwrap();
        Self { url: url("postgres", &password, server.port(), &name), private, name, password }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The password of the superuser, `postgres`.
    pub fn password(&self) -> &str {
        &self.password
    }

    pub fn port(&self) -> u16 {
        self.server().port()
    }

    /// The superuser's URL. It has no query string, so a test may append one.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The same URL through a proxy on another local port.
    pub fn url_via(&self, port: u16) -> String {
        url("postgres", &self.password, port, &self.name)
    }

    /// The URL for a role that the test created.
    pub fn url_as(&self, role: &str, password: &str) -> String {
        url(role, password, self.port(), &self.name)
    }

    /// A new connection as the superuser.
    pub async fn client(&self) -> Client {
        connect(&self.url).await
    }

    pub fn server(&self) -> &TempPostgres {
        self.private.as_ref().unwrap_or_else(|| &SHARED)
    }

    /// The private server, to crash or restart.
    pub fn server_mut(&mut self) -> &mut TempPostgres {
        let private = self.private.as_mut();
        private.expect("other tests use this server: take TestDb::private()")
    }
}

impl Drop for TestDb {
    /// Frees the disk and any connections still open. The server's removal is the backstop, so
    /// nobody waits for this.
    fn drop(&mut self) {
        if self.private.is_some() {
            return;
        }
        let statement = format!("DROP DATABASE {} WITH (FORCE)", self.name);
        thread::spawn(move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(async {
                let _ = connect(SHARED.url()).await.batch_execute(&statement).await;
            });
        });
    }
}

/// A plain client, with its connection spawned on the current runtime.
pub async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

fn url(role: &str, password: &str, port: u16, database: &str) -> String {
    let (role, password) = (escape(role), escape(password));
    format!("postgres://{role}:{password}@127.0.0.1:{port}/{database}")
}

fn escape(text: &str) -> String {
    let escape_byte = |byte: u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'_' | b'-' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape_byte).collect()
}
