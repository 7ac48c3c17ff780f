//! The dashboard in headless Chromium.

mod aim;
mod journeys;
mod proxies;
mod truth;
