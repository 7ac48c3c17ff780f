//! Requests and responses, apart from any web framework.

use std::borrow::Cow;

use maud::Markup;

/// The most bytes of a form.
pub(super) const LARGEST_BODY: usize = 16 * 1024;

/// The pages' links are relative, so they lead out of the prefix if the browser's address is the bare prefix. Only
/// the browser knows, as a proxy or the app may have added or removed a slash. The script's own link would be lost too.
pub(super) const ENTER_PREFIX: &str = r#"location.pathname.endsWith("/")||location.replace(location.origin+location.pathname+"/overview")"#;

/// The hash is that of [`ENTER_PREFIX`].
const POLICY: &str = "default-src 'none'; script-src 'self' 'sha256-bh5x6D2GdjAcL7KD8/J6kvLCkEDW8PuBkvZ6syBYC9s='; \
    style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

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

/// Where the browser says that a request came from. No page can forge these headers.
#[derive(PartialEq, Eq)]
pub(super) enum Source {
    OwnPage,
    Elsewhere,
    /// The origin is not the `Host`, which a proxy may have replaced.
    Unknown,
}

impl Request<'_> {
    /// Browsers send `Sec-Fetch-Site` only over TLS or to loopback, and `Origin` with every POST.
    pub fn source(&self) -> Source {
        let authority = self.origin.and_then(|origin| {
            origin.strip_prefix(b"http://").or_else(|| origin.strip_prefix(b"https://"))
        });
        match (self.sec_fetch_site, authority, self.host) {
            (Some(b"same-origin"), ..) => Source::OwnPage,
            (None, Some(origin), Some(host)) if origin.eq_ignore_ascii_case(host) => {
                Source::OwnPage
            }
            (None, Some(_), _) => Source::Unknown,
            _ => Source::Elsewhere,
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
