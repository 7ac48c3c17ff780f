//! TLS through rustls, set up from libpq's parameters.

mod advice;
mod files;
mod verify;

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio_postgres::{
    Client, Config, Error, Socket,
    tls::{MakeTlsConnect, TlsConnect},
};
use tokio_postgres_rustls::MakeRustlsConnect;

pub(super) use self::advice::advice;
use self::files::Files;
use super::ConnectionTask;
use super::log::BackgroundLog;
use crate::pg::conninfo::ConnStringError;
use crate::pg::conninfo::params::ConnParams;
use crate::pg::conninfo::settings::SslMode;

pub(crate) type Stream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
type Handshake = <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect;

pub(crate) struct Tls {
    files: Files,
    current: Mutex<MakeRustlsConnect>,
}

impl Tls {
    pub fn new(params: &ConnParams, mode: SslMode) -> Result<Self, ConnStringError> {
        let files = Files::find(params, mode)?;
        let current = Mutex::new(MakeRustlsConnect::new(files.load()?));
        Ok(Self { files, current })
    }

    /// Picks up renewed certificates. Files caught in mid-replacement leave the last good ones in
    /// use. This blocks.
    pub fn reload(&self, log: &BackgroundLog) {
        match self.files.load() {
            Ok(config) => {
                *self.current.lock() = MakeRustlsConnect::new(config);
            }
            Err(error) => log.write(move || {
                tracing::warn!(%error, "keeping the certificates that were read before");
            }),
        }
    }

    /// Connects, and tells whether the server agreed to TLS.
    pub async fn connect(
        &self,
        config: &Config,
    ) -> (Result<(Client, ConnectionTask), Error>, bool) {
        let inner = self.current.lock().clone();
        let began = AtomicBool::new(false);
        let result = config.connect(Watched { inner, began: &began }).await;
        (result, began.into_inner())
    }
}

/// Notes when a TLS handshake begins, which tokio-postgres does not tell.
struct Watched<'a, T> {
    inner: T,
    began: &'a AtomicBool,
}

impl<'a> MakeTlsConnect<Socket> for Watched<'a, MakeRustlsConnect> {
    type Stream = Stream;
    type TlsConnect = Watched<'a, Handshake>;
    type Error = std::convert::Infallible;

    fn make_tls_connect(&mut self, host: &str) -> Result<Self::TlsConnect, Self::Error> {
        Ok(Watched {
            inner: MakeTlsConnect::<Socket>::make_tls_connect(&mut self.inner, host)?,
            began: self.began,
        })
    }
}

impl<T: TlsConnect<Socket>> TlsConnect<Socket> for Watched<'_, T> {
    type Stream = T::Stream;
    type Error = T::Error;
    type Future = T::Future;

    fn connect(self, socket: Socket) -> Self::Future {
        self.began.store(true, Ordering::Relaxed);
        self.inner.connect(socket)
    }
}
