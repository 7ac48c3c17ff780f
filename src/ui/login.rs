//! Who may use a dashboard that is served on a port of its own.
//!
//! Delaying only the answer to a wrong password would not slow a guesser who sends many at once and
//! takes any quick answer for the right one. So the passwords of one address wait in a queue to be
//! checked, and a wrong one holds that queue up. Nobody is ever refused for another's guesses.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Duration;

use axum::http::request::Parts;
use axum::http::uri::Authority;
use base64::prelude::{BASE64_STANDARD, Engine};
use rand::distr::{Alphanumeric, SampleString};
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::http::Response;
use super::place::{Place, decode, href};
use crate::Error;

const SHORTEST_PASSWORD: usize = 12;

/// How long a wrong password holds up the next one.
const PAUSE: Duration = Duration::from_millis(100);

/// Addresses share this many queues. That bounds the memory, and the guesses of many addresses.
const QUEUES: usize = 64;

/// The page that the printed link leads to.
const PAGE: &str = "login";

#[derive(serde::Serialize, serde::Deserialize)]
struct Link {
    password: String,
}

pub(super) struct Login {
    /// The password, if one was chosen.
    chosen: Option<String>,
    /// Too long to guess, so a request that has it need not queue. Each browser that logs in gets it
    /// as a cookie. It is also the password if none was chosen.
    token: String,
    hasher: RandomState,
    queues: Vec<Queue>,
}

struct Queue {
    /// When the next password may be checked.
    next_at: Mutex<Instant>,
    /// Behind a proxy all have one address. So a request first waits here, by its user name, and the
    /// guesses under one name take only one place ahead of the others.
    by_user: [Mutex<()>; QUEUES],
}

impl Login {
    pub fn new(chosen: Option<String>) -> Result<Self, Error> {
        if chosen.as_ref().is_some_and(|password| password.chars().count() < SHORTEST_PASSWORD) {
            return Err(Error::Invalid(format!(
                "the dashboard's password must have at least {SHORTEST_PASSWORD} characters; \
                 give a longer one, or none to get a random one"
            )));
        }
        let queue = |_| Queue {
            next_at: Instant::now().into(),
            by_user: std::array::from_fn(|_| ().into()),
        };
        Ok(Self {
            chosen,
            token: Alphanumeric.sample_string(&mut rand::rng(), 24),
            hasher: RandomState::new(),
            queues: (0..QUEUES).map(queue).collect(),
        })
    }

    /// The relative link that logs in, if the password is the random one.
    pub fn link(&self) -> Option<String> {
        self.chosen.is_none().then(|| href(PAGE, &Link { password: self.token.clone() }))
    }

    /// Who the request comes from, for the log, or else the answer that turns it away.
    pub async fn admit(&self, head: &Parts, peer: IpAddr) -> Result<String, Response> {
        let (user, given) = credentials(head).unzip();
        let user = user.unwrap_or_default();
        if self.check(&user, given.as_deref(), cookie(head), peer).await {
            return Ok(if user.is_empty() {
                peer.to_string()
            } else {
                format!("{user} at {peer}")
            });
        }
        Err(match self.chosen {
            None => Response::text(401, "To log in, open the link that was printed at the start."),
            Some(_) => Response::text(401, "The dashboard needs its password, with any user name.")
                .with("www-authenticate", r#"Basic realm="pgfleet", charset="UTF-8""#),
        })
    }

    /// Takes the password out of the address bar, if the request is for the printed link.
    pub fn redirect(head: &Parts) -> Option<Response> {
        is_link(head).then(|| Response::see_other(Place::Overview.href()))
    }

    /// The value of `Set-Cookie` for a request that was admitted. With no `Path`, the cookie applies
    /// to whatever prefix a proxy has put the dashboard under.
    pub fn set_cookie(&self, head: &Parts) -> String {
        format!("{}={}; HttpOnly; SameSite=Lax", cookie_name(head), self.token)
    }

    async fn check(
        &self,
        user: &str,
        given: Option<&str>,
        cookie: Option<&str>,
        peer: IpAddr,
    ) -> bool {
        let has_token = is(cookie, &self.token) || is(given, &self.token);
        let is_right = self.chosen.as_ref().map_or(has_token, |password| is(given, password));
        if is_right && has_token {
            return true;
        }
        if given.is_none() {
            return false;
        }
        let queue = &self.queues[self.hasher.hash_one(peer) as usize % QUEUES];
        let _place = queue.by_user[self.hasher.hash_one(user) as usize % QUEUES].lock().await;
        let mut next_at = queue.next_at.lock().await;
        // The pause is stored, so that hanging up does not cut it short.
        sleep_until(*next_at).await;
        if !is_right {
            // Not the user name, where people type their password by mistake.
            tracing::warn!(%peer, "dashboard login failed: wrong password");
            *next_at = Instant::now() + PAUSE;
            sleep_until(*next_at).await;
        }
        is_right
    }
}

fn is(given: Option<&str>, secret: &str) -> bool {
    given.is_some_and(|given| given.as_bytes().ct_eq(secret.as_bytes()).into())
}

fn is_link(head: &Parts) -> bool {
    head.uri.path().strip_prefix('/') == Some(PAGE)
}

/// The user name and the password.
fn credentials(head: &Parts) -> Option<(String, String)> {
    if let Some(query) = head.uri.query().filter(|_| is_link(head)) {
        return Some((String::new(), decode::<Link>(query.as_bytes()).ok()?.password));
    }
    let (scheme, encoded) = head.headers.get("authorization")?.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (name.into(), password.into()))
}

/// All ports of a host share its cookies, so two dashboards on `localhost` need two names.
fn cookie_name(head: &Parts) -> String {
    let host = head.headers.get("host").and_then(|host| Authority::try_from(host.as_bytes()).ok());
    format!("pgfleet-{}", host.and_then(|host| host.port_u16()).unwrap_or(0))
}

fn cookie(head: &Parts) -> Option<&str> {
    let name = cookie_name(head) + "=";
    // Other apps' cookies need not be text.
    let headers = head.headers.get_all("cookie").into_iter();
    let mut cookies = headers.flat_map(|header| header.as_bytes().split(|&byte| byte == b';'));
    cookies.find_map(|cookie| str::from_utf8(cookie).ok()?.trim().strip_prefix(&name))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;

    use super::*;

    const RIGHT: &str = "correct horse";
    const PROXY: [u8; 4] = [10, 0, 0, 1];

    /// A login with 200 wrong passwords in its queue.
    async fn flooded(chosen: Option<&str>, user: fn(u32) -> String) -> Arc<Login> {
        let login = Arc::new(Login::new(chosen.map(Into::into)).unwrap());
        for n in 0..200 {
            let login = login.clone();
            tokio::spawn(
                async move { login.check(&user(n), Some("no"), None, PROXY.into()).await },
            );
        }
        tokio::time::sleep(PAUSE / 2).await;
        login
    }

    /// How long the right password waits.
    async fn wait(login: &Login, user: &str, cookie: Option<&str>, peer: [u8; 4]) -> Duration {
        let (began, right) = (Instant::now(), login.chosen.as_ref().unwrap_or(&login.token));
        assert!(login.check(user, Some(right), cookie, peer.into()).await);
        began.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn the_right_password_among_guesses_is_found_no_sooner_than_its_turn() {
        let login = flooded(Some(RIGHT), |_| "admin".into()).await;
        assert!(wait(&login, "admin", None, PROXY).await > PAUSE * 199);
    }

    #[tokio::test(start_paused = true)]
    async fn hanging_up_does_not_cut_the_pause_short() {
        let login = Login::new(Some(RIGHT.into())).unwrap();
        tokio::time::sleep(PAUSE).await;
        assert_eq!(login.check("kim", Some("no"), None, PROXY.into()).now_or_never(), None);
        assert!(wait(&login, "kim", None, PROXY).await >= PAUSE);
    }

    #[tokio::test(start_paused = true)]
    async fn guesses_hold_up_neither_the_link_nor_a_browser_that_has_logged_in() {
        let login = flooded(None, |n| n.to_string()).await;
        assert_eq!(wait(&login, "", None, PROXY).await, Duration::ZERO);
        let login = flooded(Some(RIGHT), |n| n.to_string()).await;
        assert_eq!(wait(&login, "kim", Some(&login.token), PROXY).await, Duration::ZERO);
    }

    /// The queues are picked at random, so one of a few may share the guesser's.
    #[tokio::test(start_paused = true)]
    async fn guesses_hardly_hold_up_another_address_or_user_name() {
        let (mut other_address, mut other_user) = (Duration::MAX, Duration::MAX);
        for _ in 0..6 {
            let login = flooded(Some(RIGHT), |n| n.to_string()).await;
            other_address = other_address.min(wait(&login, "kim", None, [10, 0, 0, 2]).await);
            let login = flooded(Some(RIGHT), |_| "admin".into()).await;
            other_user = other_user.min(wait(&login, "kim", None, PROXY).await);
        }
        assert!(other_address <= PAUSE && other_user <= PAUSE, "{other_address:?} {other_user:?}");
    }
}
