//! The dashboard on a port of its own, where it must keep strangers out by itself.

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request};
use axum::handler::HandlerWithoutStateExt;
use axum::response::IntoResponse;
use tokio::net::TcpListener;

use super::login::Login;
use super::{Access, Dashboard};
use crate::Error;

impl Dashboard {
    /// Serves the dashboard over plain HTTP until the future is dropped, as `pgfleet ui` does. It is
    /// for an app that has no web server. Whoever logs in gets `access`.
    ///
    /// A password needs 12 characters or more. Browsers ask for it, and any user name goes with it.
    /// With `None` it makes a random one, and prints a link that logs in on standard output. Behind
    /// a proxy, put the proxy's address before that link's `/login`.
    ///
    /// Each wrong password is logged at WARN with its address, which can try ten a second. Nobody is locked out: a
    /// first login from a guesser's address waits its turn, and the link and a browser that has logged in never wait.
    pub async fn serve(
        &self,
        listener: TcpListener,
        password: Option<String>,
        access: Access,
    ) -> Result<(), Error> {
        let cannot_serve = |error| Error::Invalid(format!("cannot serve the dashboard: {error}"));
        let login = Arc::new(Login::new(password)?);
        if let Some(link) = login.link() {
            let address = reachable(listener.local_addr().map_err(cannot_serve)?);
            writeln!(stdout(), "the dashboard is at http://{address}/{link}")
                .map_err(cannot_serve)?;
        }
        let dashboard = self.clone();
        let handler = move |ConnectInfo(peer): ConnectInfo<SocketAddr>, request: Request| async move {
            let (head, body) = request.into_parts();
            let user = match login.admit(&head, peer.ip()).await {
                Ok(user) => user,
                Err(refusal) => return refusal.into_response(),
            };
            let response = match Login::redirect(&head) {
                Some(redirect) => redirect,
                None => dashboard.respond_in_axum(&head, body, Some(&access.user(user))).await,
            };
            response.with("set-cookie", login.set_cookie(&head)).into_response()
        };
        let service = handler.into_make_service_with_connect_info::<SocketAddr>();
        axum::serve(listener, service).await.map_err(cannot_serve)
    }
}

/// Browsers do not open the address that stands for all of a machine's.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    address
}
