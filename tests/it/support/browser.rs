//! Headless Chromium, driven through ChromeDriver. Both are looked for on `PATH`.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use fantoccini::actions::{InputSource, MOUSE_BUTTON_LEFT, MouseActions, PointerAction};
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::wait::{eventually, within};

/// A name for 127.0.0.1. Browsers trust loopback, and send it headers that a server on plain HTTP does not get.
pub const UNTRUSTED_HOST: &str = "fleet.test";

/// Dropping it ends the driver and the browser.
pub struct Browser {
    pub client: Client,
    _driver: Driver,
    _profile: TempDir,
}

struct Driver(Child);

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

fn chromium() -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    let on_path =
        |name| std::env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.exists());
    ["chromium", "chromium-browser"].into_iter().find_map(on_path)
}

fn control(text: &str) -> String {
    format!("(//a | //button)[starts-with(normalize-space(), '{text}')]")
}

impl Browser {
    pub async fn desktop() -> Self {
        Self::start(json!({})).await
    }

    pub async fn without_scripts() -> Self {
        Self::start(
            json!({ "prefs": { "profile.managed_default_content_settings.javascript": 2 } }),
        )
        .await
    }

    pub async fn phone() -> Self {
        Self::start(json!({ "mobileEmulation": { "deviceMetrics": { "width": 360, "height": 740, "touch": false } } })).await
    }

    async fn start(mut options: Value) -> Self {
        let profile = TempDir::new().unwrap();
        let mut command = Command::new("chromedriver");
        command
            .arg("--port=0")
            .env("TMPDIR", profile.path())
            .process_group(0)
            .stdout(Stdio::piped());
        let mut driver =
            Driver(command.spawn().expect("no chromedriver on PATH; scripts/test installs it"));
        let mut lines = BufReader::new(driver.0.stdout.take().unwrap()).lines();
        let port = loop {
            let line = within("chromedriver", lines.next_line()).await.unwrap().unwrap();
            if let Some((_, port)) = line.split_once("successfully on port ") {
                break port.trim_end_matches('.').to_owned();
            }
        };
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,900";
        let mut flags: Vec<String> = flags.split(' ').map(Into::into).collect();
        flags.push(format!("--user-data-dir={}", profile.path().join("profile").display()));
        flags.push(format!("--host-resolver-rules=MAP {UNTRUSTED_HOST} 127.0.0.1"));
        flags.push("--no-proxy-server".into());
        // Chromium does not start as root with its sandbox on.
        flags.extend(geteuid().is_root().then(|| "--no-sandbox".into()));
        options["args"] = flags.into();
        // Without one, the driver looks for Chrome by itself.
        if let Some(binary) = chromium() {
            options["binary"] = json!(binary);
        }
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities([("goog:chromeOptions".into(), options)].into_iter().collect());
        let client =
            within("Chromium", builder.connect(&format!("http://127.0.0.1:{port}"))).await.unwrap();
        Self { client, _driver: driver, _profile: profile }
    }

    pub async fn open(&self, url: &str) {
        self.client.goto(url).await.unwrap();
    }

    pub async fn url(&self) -> String {
        self.client.current_url().await.unwrap().into()
    }

    /// The value of an expression in the page, or null while that is being replaced.
    pub async fn evaluate(&self, expression: &str) -> Value {
        self.client.execute(&format!("return {expression}"), Vec::new()).await.unwrap_or_default()
    }

    /// Waits until the first element that `selector` finds is visible and has this text in it.
    pub async fn shows(&self, selector: &str, text: &str) {
        let visible = format!(
            "[document.querySelector({selector:?})].find(found => found?.checkVisibility())?.innerText"
        );
        let has_text = |seen: &Value| seen.as_str().is_some_and(|seen| seen.contains(text));
        eventually(
            &format!("{selector} to show {text:?}"),
            async || self.evaluate(&visible).await,
            has_text,
        )
        .await;
    }

    /// Clicks the first link or button whose text begins so, once there is one.
    pub async fn click(&self, text: &str) {
        let click = async || self.client.find(Locator::XPath(&control(text))).await?.click().await;
        eventually(&format!("a click on {text:?}"), click, Result::is_ok).await.unwrap();
    }

    /// Moves the pointer to such a link or button, and leaves it there.
    pub async fn point_at(&self, text: &str) {
        let element = self.client.wait().for_element(Locator::XPath(&control(text))).await.unwrap();
        self.mouse([PointerAction::MoveToElement { element, duration: None, x: 0.0, y: 0.0 }])
            .await;
    }

    pub async fn point_at_corner(&self) {
        self.mouse([PointerAction::MoveTo { duration: None, x: 1.0, y: 1.0 }]).await;
    }

    /// Clicks so many times wherever the pointer is, as fast as a hand does.
    pub async fn click_here(&self, times: usize) {
        let (button, duration) = (MOUSE_BUTTON_LEFT, Duration::from_millis(80));
        let click = |_| {
            [
                PointerAction::Down { button },
                PointerAction::Up { button },
                PointerAction::Pause { duration },
            ]
        };
        self.mouse((0..times).flat_map(click)).await;
    }

    async fn mouse(&self, steps: impl IntoIterator<Item = PointerAction>) {
        let steps = steps.into_iter().fold(MouseActions::new("mouse".into()), MouseActions::then);
        self.client.perform_actions(steps).await.unwrap();
    }

    /// Gives the page this size.
    pub async fn resize(&self, width: u32, height: u32) {
        self.client.set_window_size(width, height).await.unwrap();
    }

    /// Replaces what a field has.
    pub async fn fill(&self, name: &str, text: &str) {
        let selector = format!("main [name={name}]");
        let field = self.client.wait().for_element(Locator::Css(&selector)).await.unwrap();
        field.clear().await.unwrap();
        field.send_keys(text).await.unwrap();
    }

    /// Types into whatever has the focus.
    pub async fn press(&self, keys: &str) {
        self.client.active_element().await.unwrap().send_keys(keys).await.unwrap();
    }
}
