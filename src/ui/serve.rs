//! The dashboard on a port of its own, where it must keep strangers out by itself.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request};
use axum::handler::HandlerWithoutStateExt;
use axum::http::HeaderMap;
use axum::http::uri::Authority;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::http::Response;
use super::{Access, Dashboard};
use crate::Error;

impl Dashboard {
    /// Serves the dashboard over plain HTTP until the future is dropped, as `pgfleet ui` does. It is
    /// for an app that has no web server.
    ///
    /// With a password, browsers ask for it, and any user name goes with it. With none, the listener
    /// must be on loopback, and a request's `Host` must name loopback too.
    pub async fn serve(
        &self,
        listener: TcpListener,
        password: Option<String>,
        access: Access,
    ) -> Result<(), Error> {
        let cannot_serve = |error| Error::Invalid(format!("cannot serve the dashboard: {error}"));
        let address = listener.local_addr().map_err(cannot_serve)?;
        let password: Option<Arc<str>> =
            password.filter(|password| !password.is_empty()).map(Into::into);
        if password.is_none() && !address.ip().to_canonical().is_loopback() {
            return Err(Error::Invalid(format!(
                "other machines could reach {address}, so the dashboard needs a password"
            )));
        }
        let dashboard = self.clone();
        let handler = move |ConnectInfo(peer): ConnectInfo<SocketAddr>, request: Request| async move {
            let (head, body) = request.into_parts();
            let user = match admit(&head.headers, password.as_deref()) {
                Ok(Some(name)) => format!("{name} at {}", peer.ip()),
                Ok(None) => peer.ip().to_string(),
                Err(refusal) => return refusal.into_response(),
            };
            dashboard.respond_in_axum(&head, body, &access.user(user)).await
        };
        let service = handler.into_make_service_with_connect_info::<SocketAddr>();
        axum::serve(listener, service).await.map_err(cannot_serve)
    }
}

/// The name that the user gave, if any.
fn admit(headers: &HeaderMap, password: Option<&str>) -> Result<Option<String>, Response> {
    let Some(password) = password else {
        // Another site can point its own name at loopback, and its pages could then read ours.
        let why =
            "Without a password, the dashboard answers only as localhost, 127.0.0.1 or [::1].";
        return names_loopback(headers).then_some(None).ok_or_else(|| Response::text(403, why));
    };
    match credentials(headers) {
        Some((name, given)) if given.as_bytes().ct_eq(password.as_bytes()).into() => {
            Ok(Some(name).filter(|name| !name.is_empty()))
        }
        _ => Err(Response::text(401, "The dashboard needs its password, with any user name.")
            .with("www-authenticate", r#"Basic realm="pgfleet", charset="UTF-8""#)),
    }
}

/// Any port will do, as a tunnel may change it.
fn names_loopback(headers: &HeaderMap) -> bool {
    let authority = headers.get("host").and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    })
}

fn credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get("authorization")?.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (name.into(), password.into()))
}
