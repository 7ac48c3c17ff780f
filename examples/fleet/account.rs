//! What the show prints.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crate::replica::News;

const BOLD: &str = "1";
const DIM: &str = "2";

/// A replica's rows, each with how far it has counted.
pub struct Holding {
    pub replica: &'static str,
    pub rows: Vec<(String, i64)>,
}

/// News that shares a line. What is given up comes before what is claimed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Line {
    Failed { error: String },
    Stopped { reason: String },
    Claimed,
    Declined { streak: u32, retry_in: String },
}

pub struct Account {
    began: Instant,
    colour: bool,
    shows_declines: bool,
    /// The keys of each replica's lines that are not yet printed.
    pending: BTreeMap<(Line, &'static str), Vec<String>>,
}

impl Account {
    pub fn new() -> Self {
        let colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        Self { began: Instant::now(), colour, shows_declines: true, pending: BTreeMap::new() }
    }

    pub fn scene(&self, title: &str) {
        println!("{}", self.paint(BOLD, title));
    }

    /// They go on, but would only crowd the later scenes.
    pub fn hide_declines(&mut self) {
        self.shows_declines = false;
    }

    pub fn note(&mut self, replica: &'static str, news: News) {
        let (line, key) = match news {
            News::Claimed { key } => (Line::Claimed, key),
            News::Stopped { key, reason } => (Line::Stopped { reason }, key),
            News::Failed { key, error } => (Line::Failed { error }, key),
            News::Declined { .. } if !self.shows_declines => return,
            News::Declined { streak, retry_in } => {
                let retry_in = format!("{:.1}s", retry_in.as_secs_f64());
                (Line::Declined { streak, retry_in }, String::new())
            }
        };
        self.pending.entry((line, replica)).or_default().push(key);
    }

    pub fn flush(&mut self) {
        for ((line, replica), mut keys) in std::mem::take(&mut self.pending) {
            keys.sort();
            let (count, keys) = (keys.len(), keys.join(" "));
            let text = match line {
                Line::Claimed => format!("claims    {keys}"),
                Line::Stopped { reason } => format!("gives up  {keys} ({reason})"),
                Line::Failed { error } => format!("fails     {keys}: {error}"),
                Line::Declined { streak, retry_in } => {
                    let rows = if count == 1 { "row" } else { "rows" };
                    let text = format!(
                        "declined  {count} {rows}, streak {streak}, next try in {retry_in}"
                    );
                    self.paint(DIM, &text)
                }
            };
            self.line(replica, &text);
        }
    }

    pub fn ended(&self, replica: &str, exit: ExitStatus) {
        self.line(replica, &format!("ends      {exit}"));
    }

    pub fn board(&self, holdings: &[Holding]) {
        println!();
        for Holding { replica, rows } in holdings {
            let bar = self
                .paint(colour_of(replica), &format!("{replica}  {:12}", "█".repeat(rows.len())));
            let counts: Vec<_> = rows.iter().map(|(key, n)| format!("{key}={n:<3}")).collect();
            let lines: Vec<_> = counts.chunks(6).map(|line| line.join(" ")).collect();
            for (i, line) in lines.iter().enumerate() {
                let lead = if i == 0 { bar.clone() } else { " ".repeat(replica.len() + 14) };
                println!("  {lead}  {}", line.trim_end());
            }
        }
        println!();
    }

    pub fn handoff(&self, keys: &str, from: &str, to: &str, took: Duration, signal: &str) {
        let [from, to] = [from, to].map(|name| self.paint(colour_of(name), name));
        let took = match took.as_millis() {
            millis @ ..1000 => format!("{millis} ms"),
            _ => format!("{:.1} s", took.as_secs_f64()),
        };
        println!("  {from} → {to}, {} after {signal}: {keys}", self.paint(BOLD, &took));
    }

    fn line(&self, replica: &str, text: &str) {
        let time = self.paint(DIM, &format!("{:5.1}s", self.began.elapsed().as_secs_f64()));
        println!("{time}  {}  {text}", self.paint(colour_of(replica), replica));
    }

    fn paint(&self, style: &str, text: &str) -> String {
        if self.colour { format!("\x1b[{style}m{text}\x1b[0m") } else { text.into() }
    }
}

fn colour_of(replica: &str) -> &'static str {
    match replica {
        "web-1" => "36",
        "web-2" => "35",
        _ => "32",
    }
}
