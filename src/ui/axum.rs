//! The dashboard in axum.

use axum::body::{Body, to_bytes};
use axum::extract::OriginalUri;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any};

use super::{Access, Dashboard, http};

impl Dashboard {
    /// A service for axum 0.8's `Router::nest_service`, under any prefix. It shows nothing without
    /// [`allow_anyone`](Self::allow_anyone).
    pub fn axum_0_8(&self) -> MethodRouter {
        let dashboard = self.clone();
        any(move |head: Parts, body: Body| async move {
            dashboard.respond_in_axum(&head, body, dashboard.anyone.as_ref()).await
        })
    }

    /// The same, but a callback says what each request may see and do. It gets the headers, and
    /// whatever the app's middleware has put in the extensions.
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
        any(move |head: Parts, body: Body| async move {
            let access = access(head.clone()).await;
            dashboard.respond_in_axum(&head, body, Some(&access)).await
        })
    }

    pub(super) async fn respond_in_axum(
        &self,
        head: &Parts,
        body: Body,
        access: Option<&Access>,
    ) -> http::Response {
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
        self.respond(&request, access).await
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
