//! The dashboard in actix-web.

use std::future::ready;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, Scope, web};

use super::{Access, Dashboard, http};

impl Dashboard {
    /// A read-only service under `prefix`, for `App::service` or another scope's.
    pub fn actix_web(&self, prefix: &str) -> Scope {
        self.actix_web_with(prefix, |_| ready(Access::read_only()))
    }

    /// The same, with a callback that says what each request may see and do.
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
        let dashboard = self.clone();
        let handler = move |head: HttpRequest, body: web::Payload| {
            let (dashboard, access) = (dashboard.clone(), access.clone());
            async move {
                let access = access(head.clone()).await;
                dashboard.respond_in_actix_web(&head, body, &access).await
            }
        };
        web::scope(prefix.trim_end_matches('/')).default_service(web::to(handler))
    }

    async fn respond_in_actix_web(
        &self,
        head: &HttpRequest,
        body: web::Payload,
        access: &Access,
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
