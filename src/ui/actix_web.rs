//! The dashboard in actix-web.

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, Scope, web};
use futures_util::FutureExt;

use super::{Access, Dashboard, http};

impl Dashboard {
    /// A service under `prefix`, for `App::service` or another scope's. It shows nothing without
    /// [`allow_anyone`](Self::allow_anyone).
    pub fn actix_web(&self, prefix: &str) -> Scope {
        let anyone = self.anyone.clone();
        self.scope(prefix, move |_| std::future::ready(anyone.clone()))
    }

    /// The same, but a callback says what each request may see and do.
    ///
    /// ```no_run
    /// use actix_web::{App, HttpMessage, HttpServer};
    /// use pgfleet::ui::{Access, Dashboard};
    ///
    /// # struct User { name: String, is_on_call: bool }
    /// # fn server(fleet: pgfleet::Fleet) {
    /// // Outside the closure, so that the server's threads share it.
    /// let dashboard = Dashboard::new(&fleet);
    /// let server = HttpServer::new(move || {
    ///     App::new().service(dashboard.actix_web_with("/admin/fleet", |request| async move {
    ///         match request.extensions().get::<User>() {
    ///             Some(user) => Access::read_only().allow_actions(user.is_on_call).user(&user.name),
    ///             None => Access::denied(),
    ///         }
    ///     }))
    /// });
    /// # }
    /// ```
    pub fn actix_web_with<F>(
        &self,
        prefix: &str,
        access: impl Fn(HttpRequest) -> F + Clone + 'static,
    ) -> Scope
    where
        F: Future<Output = Access>,
    {
        self.scope(prefix, move |request| access(request).map(Some))
    }

    fn scope<F>(&self, prefix: &str, access: impl Fn(HttpRequest) -> F + Clone + 'static) -> Scope
    where
        F: Future<Output = Option<Access>>,
    {
        let dashboard = self.clone();
        let handler = move |head: HttpRequest, body: web::Payload| {
            let (dashboard, access) = (dashboard.clone(), access.clone());
            async move {
                let access = access(head.clone()).await;
                dashboard.respond_in_actix_web(&head, body, access.as_ref()).await
            }
        };
        web::scope(prefix.trim_end_matches('/')).default_service(web::to(handler))
    }

    async fn respond_in_actix_web(
        &self,
        head: &HttpRequest,
        body: web::Payload,
        access: Option<&Access>,
    ) -> HttpResponse {
        let body = body.to_bytes_limited(http::LARGEST_BODY).await.ok().and_then(Result::ok);
        let header = |name: &str| head.headers().get(name).map(|value| value.as_bytes());
        let request = http::Request {
            method: head.method().as_str(),
            whole_path: head.path(),
            path: head.match_info().unprocessed(),
            query: head.query_string(),
            host: header("host").or(head.uri().authority().map(|host| host.as_str().as_bytes())),
            origin: header("origin"),
            sec_fetch_site: header("sec-fetch-site"),
            body: body.as_deref(),
        };
        let http::Response { status, headers, body } = self.respond(&request, access).await;
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = HttpResponse::build(status);
        for (name, value) in &headers {
            response.insert_header((*name, &**value));
        }
        response.body(body)
    }
}
