//! The dashboard in axum.

use std::future::ready;

use axum::body::{Body, to_bytes};
use axum::extract::{OriginalUri, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any};

use super::{Access, Dashboard, http};

impl Dashboard {
    /// A read-only service for axum 0.8's `Router::nest_service`, under any prefix.
    pub fn axum_0_8(&self) -> MethodRouter {
        self.axum_0_8_with(|_| ready(Access::read_only()))
    }

    /// The same, with a callback that says what each request may see and do. It gets the headers,
    /// and whatever the app's middleware has put in the extensions.
    ///
    /// ```no_run
    /// use pgfleet::ui::{Access, Dashboard};
    ///
    /// # #[derive(Clone)] struct User { name: String, is_on_call: bool }
    /// # fn routes(fleet: pgfleet::Fleet) -> axum::Router {
    /// let dashboard = Dashboard::new(&fleet).axum_0_8_with(|request| async move {
    ///     match request.extensions.get::<User>() {
    ///         Some(user) => Access::read_only().allow_actions(user.is_on_call).user(&user.name),
    ///         None => Access::denied(),
    ///     }
    /// });
    /// axum::Router::new().nest_service("/admin/fleet", dashboard)
    /// # }
    /// ```
    pub fn axum_0_8_with<F>(
        &self,
        access: impl Fn(Parts) -> F + Clone + Send + Sync + 'static,
    ) -> MethodRouter
    where
        F: Future<Output = Access> + Send,
    {
        let dashboard = self.clone();
        any(move |request: Request| async move {
            let (head, body) = request.into_parts();
            let access = access(head.clone()).await;
            dashboard.respond_in_axum(&head, body, &access).await
        })
    }

    pub(super) async fn respond_in_axum(
        &self,
        head: &Parts,
        body: Body,
        access: &Access,
    ) -> Response {
        let body = to_bytes(body, http::LARGEST_BODY).await.ok();
        let header = |name: &str| head.headers.get(name).map(|value| value.as_bytes());
        let whole = head.extensions.get::<OriginalUri>().map_or(&head.uri, |original| &original.0);
        let request = http::Request {
            method: head.method.as_str(),
            whole_path: whole.path(),
            path: head.uri.path(),
            query: head.uri.query().unwrap_or_default(),
            host: header("host").or(whole.authority().map(|host| host.as_str().as_bytes())),
            origin: header("origin"),
            sec_fetch_site: header("sec-fetch-site"),
            body: body.as_deref(),
        };
        self.respond(&request, access).await.into_response()
    }
}

impl IntoResponse for http::Response {
    fn into_response(self) -> Response {
        let head = Response::builder().status(self.status);
        let head =
            self.headers.iter().fold(head, |head, (name, value)| head.header(*name, &**value));
        head.body(self.body.into())
            .unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
    }
}
