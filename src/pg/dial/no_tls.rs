//! Stands in for the `tls` module when that feature is off.

use tokio_postgres::{Client, Config, Error, NoTls, tls::NoTlsStream};

use super::ConnectionTask;
use super::log::BackgroundLog;
use crate::pg::conninfo::params::ConnParams;
use crate::pg::conninfo::settings::SslMode;
use crate::pg::conninfo::{ConnStringError, refuse};

pub(crate) type Stream = NoTlsStream;

/// No handshake is tried, so none needs explaining.
pub(crate) fn advice(_: &Error) -> Option<&'static str> {
    None
}

pub(crate) struct Tls;

impl Tls {
    pub fn new(_: &ConnParams, mode: SslMode) -> Result<Self, ConnStringError> {
        if mode > SslMode::Prefer {
            refuse!("the `sslmode` requires TLS, but pgfleet was built without its `tls` feature");
        }
        Ok(Self)
    }

    pub fn reload(&self, _: &BackgroundLog) {}

    pub async fn connect(
        &self,
        config: &Config,
    ) -> (Result<(Client, ConnectionTask), Error>, bool) {
        (config.connect(NoTls).await, false)
    }
}
