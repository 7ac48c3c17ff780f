//! Stands in for a shop's API, which has one rate limit for all tenants. An app needs none of this.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::sync::Mutex;

pub const CALLS_A_SECOND: u32 = 8;

/// How many calls it has answered with 429.
pub static REFUSED: AtomicU32 = AtomicU32::new(0);

static LAST_SECOND: Mutex<VecDeque<Instant>> = Mutex::const_new(VecDeque::new());

#[derive(Deserialize)]
pub struct Payment {
    pub account: String,
    pub cents: i64,
}

pub enum Response {
    Page(Vec<Payment>),
    TooManyRequests { retry_after: Duration },
}

/// Each tenant has three pages of payments.
pub async fn fetch_page(tenant: &str, page: i64) -> Response {
    let (mut calls, second) = (LAST_SECOND.lock().await, Duration::from_secs(1));
    calls.retain(|at| at.elapsed() < second);
    if calls.len() >= CALLS_A_SECOND as usize {
        REFUSED.fetch_add(1, Relaxed);
        return Response::TooManyRequests { retry_after: second };
    }
    calls.push_back(Instant::now());
    let payment = |n: i64| Payment { account: format!("{tenant}/{n}"), cents: 100 * n };
    Response::Page(if page <= 3 { (1..=5).map(payment).collect() } else { Vec::new() })
}
