//! Requests and responses, apart from any web framework.

use std::borrow::Cow;

use maud::Markup;

/// The most bytes of a form.
pub(super) const LARGEST_BODY: usize = 16 * 1024;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub(super) struct Request<'a> {
    pub method: &'a str,
    /// The path with the app's prefix.
    pub whole_path: &'a str,
    /// The path after that prefix.
    pub path: &'a str,
    pub query: &'a str,
    pub host: Option<&'a [u8]>,
    pub origin: Option<&'a [u8]>,
    pub sec_fetch_site: Option<&'a [u8]>,
    /// `None` if it was too long, or broke off.
    pub body: Option<&'a [u8]>,
}

impl Request<'_> {
    /// Whether the browser says that one of our own pages sent it. No page can forge these headers.
    /// Browsers send the first only over TLS or to loopback, and the second with every POST.
    pub fn is_from_own_page(&self) -> bool {
        match (self.sec_fetch_site, self.origin, self.host) {
            (Some(site), ..) => site == b"same-origin",
            (None, Some(origin), Some(host)) => (origin.strip_prefix(b"http://"))
                .or_else(|| origin.strip_prefix(b"https://"))
                .is_some_and(|authority| authority.eq_ignore_ascii_case(host)),
            _ => false,
        }
    }
}

pub(super) struct Response {
    pub status: u16,
    pub headers: Vec<(&'static str, Cow<'static, str>)>,
    pub body: String,
}

impl Response {
    pub fn new(
        status: u16,
        content_type: &'static str,
        caching: &'static str,
        body: String,
    ) -> Self {
        let headers = [
            ("content-type", content_type),
            ("cache-control", caching),
            ("content-security-policy", POLICY),
            ("x-content-type-options", "nosniff"),
            ("cross-origin-resource-policy", "same-origin"),
            // With `no-referrer`, a form's Origin would be `null`.
            ("referrer-policy", "same-origin"),
        ];
        Self { status, headers: headers.map(|(name, value)| (name, value.into())).into(), body }
    }

    pub fn html(status: u16, page: Markup) -> Self {
        Self::new(status, "text/html; charset=utf-8", "no-store", page.into_string())
    }

    pub fn text(status: u16, text: &str) -> Self {
        Self::new(status, "text/plain; charset=utf-8", "no-store", text.into())
    }

    pub fn see_other(location: String) -> Self {
        Self::text(303, "").with("location", location)
    }

    pub fn with(mut self, header: &'static str, value: impl Into<Cow<'static, str>>) -> Self {
        self.headers.push((header, value.into()));
        self
    }
}
