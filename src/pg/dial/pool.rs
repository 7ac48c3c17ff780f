//! A deadpool pool whose connections come from a [`Connector`].

use std::{
    error::Error as _,
    io,
    pin::Pin,
    task::{Context, Poll},
};

use deadpool_postgres::{Connect, Manager, ManagerConfig, Pool, Runtime};
use futures_util::future::BoxFuture;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::JoinHandle,
};
use tokio_postgres::{Client, Config, Error, NoTls};

use super::ConnectError;
use crate::pg::{Connector, describe};

impl Connector {
    /// A pool that makes its connections through [`Self::connect`], on the runtime that calls
    /// `get`. [`pool_cause`](crate::pg::pool_cause) tells why a `get` failed.
    pub(crate) fn pool(&self, role: &'static str, max_size: usize) -> Pool {
        let connect = Pooled { connector: self.clone(), role };
        let manager = Manager::from_connect(Config::new(), connect, ManagerConfig::default());
        Pool::builder(manager)
            .max_size(max_size)
            .post_recycle(crate::pg::lent::rollback_hook())
            .runtime(Runtime::Tokio1)
            .build()
            .expect("building fails only without a runtime")
    }
}

struct Pooled {
    connector: Connector,
    role: &'static str,
}

impl Connect for Pooled {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), Error>> {
        let role = self.role;
        Box::pin(async move {
            let (client, connection) = match self.connector.connect(role).await {
                Ok(connected) => connected,
                Err(cause) => return Err(wrap(cause).await),
            };
            let task = tokio::spawn(async move {
                if let Err(error) = connection.await {
                    tracing::debug!(role, error = describe(&error), "a pooled connection ended");
                }
            });
            Ok((client, task))
        })
    }
}

/// deadpool takes only a `tokio_postgres::Error`, which has no public constructor. A handshake
/// over a stream that fails with `cause` yields one that has `cause` as its source.
async fn wrap(cause: ConnectError) -> Error {
    let mut config = Config::new();
    match config.user("").connect_raw(Failed(Some(cause)), NoTls).await {
        Err(error) => error,
        Ok(_) => unreachable!("every read and write of the stream fails"),
    }
}

/// The cause that [`wrap`] put into `error`, if it did.
pub(crate) fn connect_error(error: &Error) -> Option<&ConnectError> {
    let io = error.source()?.downcast_ref::<io::Error>()?;
    io.get_ref()?.downcast_ref()
}

struct Failed(Option<ConnectError>);

impl Failed {
    fn fail<T>(&mut self) -> Poll<io::Result<T>> {
        Poll::Ready(Err(match self.0.take() {
            Some(cause) => io::Error::other(cause),
            None => io::ErrorKind::NotConnected.into(),
        }))
    }
}

impl AsyncRead for Failed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.fail()
    }
}

impl AsyncWrite for Failed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.fail()
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.fail()
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.fail()
    }
}
