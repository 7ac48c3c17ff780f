//! The style sheet, the script and the icon, compiled in.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use super::http::Response;

/// Each one's name, type and content.
const ASSETS: [(&str, &str, &str); 3] = [
    ("app.css", "text/css; charset=utf-8", include_str!("assets/app.css")),
    (
        "app.js",
        "text/javascript; charset=utf-8",
        concat!(include_str!("assets/aim.js"), include_str!("assets/app.js")),
    ),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

static VERSION: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    ASSETS.hash(&mut hasher);
    format!("{:x}", hasher.finish())
});

pub(super) fn href(name: &str) -> String {
    format!("{name}?{}", *VERSION)
}

pub(super) fn find(name: &str, version: &str) -> Option<Response> {
    let (_, content_type, content) = ASSETS.into_iter().find(|asset| asset.0 == name)?;
    // During a deploy, the page may have come from a replica of another version.
    // It is private, as a proxy's cache would hand the login's cookie to others.
    let caching =
        if version == *VERSION { "private, max-age=31536000, immutable" } else { "no-store" };
    Some(Response::new(200, content_type, caching, content.into()))
}
