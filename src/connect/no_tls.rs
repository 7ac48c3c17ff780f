//! Stands in for the `tls` module when that feature is off.

use tokio_postgres::{Client, Config, Error, NoTls, tls::NoTlsStream};

use super::{
    ConnStringError, Connection, error::refuse, log::BackgroundLog, params::Params,
    settings::SslMode,
};

pub(super) type Stream = NoTlsStream;

/// No handshake is tried, so none needs explaining.
pub(super) fn advice(_: &Error) -> Option<&'static str> {
    None
}

pub(super) struct Tls;

impl Tls {
    pub fn new(_: &Params, mode: SslMode) -> Result<Self, ConnStringError> {
        if mode > SslMode::Prefer {
            refuse!("the `sslmode` requires TLS, but pgfleet was built without its `tls` feature");
        }
        Ok(Self)
    }

    pub fn reload(&self, _: &BackgroundLog) {}

    pub async fn connect(&self, config: &Config) -> (Result<(Client, Connection), Error>, bool) {
        (config.connect(NoTls).await, false)
    }
}
