//! The last hour, as one bar for each minute.

use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};

use super::parts::{card, empty};
use crate::admin::text::{number, rounded, timed};
use crate::inspect::{Minute, Timings};

struct Chart {
    title: &'static str,
    tone: &'static str,
    value: fn(&Timings) -> f64,
    show: fn(f64) -> String,
}

fn seconds(value: f64) -> String {
    timed(Duration::try_from_secs_f64(value).unwrap_or_default())
}

const CHARTS: [Chart; 4] = [
    Chart {
        title: "Passes a second",
        tone: "accent",
        value: |timings| timings.passes_per_second,
        show: rounded,
    },
    Chart {
        title: "Failures",
        tone: "bad",
        value: |timings| timings.failures as f64,
        show: |value| number(value as u64),
    },
    Chart {
        title: "Longest work",
        tone: "accent",
        value: |timings| timings.max_duration.as_secs_f64(),
        show: seconds,
    },
    Chart {
        title: "Mean lateness",
        tone: "accent",
        value: |timings| timings.mean_lateness.as_secs_f64(),
        show: seconds,
    },
];

pub fn last_hour(minutes: &[Minute], now: Timestamp) -> Markup {
    if minutes.is_empty() {
        let why = "No timings. Each replica that runs rows stores them about every ten seconds.";
        return card("The last hour", html! {}, empty(why));
    }
    html! { section.charts aria-label="The last hour" { @for chart in &CHARTS { (chart.draw(minutes, now)) } } }
}

impl Chart {
    /// The drawing is 600 wide and 100 high, and is stretched to fit.
    fn draw(&self, minutes: &[Minute], now: Timestamp) -> Markup {
        // The minutes end up to a few seconds before or after `now`.
        let age = |minute: &Minute| (now.duration_since(minute.until).as_secs() + 30) / 60;
        let peak = minutes.iter().map(|minute| (self.value)(&minute.timings)).fold(0.0, f64::max);
        let value_at = |minutes_ago| {
            minutes
                .iter()
                .find(|minute| age(minute) == minutes_ago)
                .map_or(0.0, |minute| (self.value)(&minute.timings))
        };
        let latest = (self.show)(value_at(0));
        let summary = format!(
            "{}: {latest} in the last minute, and at most {} in the last hour",
            self.title,
            (self.show)(peak)
        );
        html! {
            figure.card.chart.(self.tone) {
                figcaption { span { (self.title) } strong { (latest) } " " span.dim { "in the last minute" } }
                svg viewBox="0 0 600 100" preserveAspectRatio="none" role="img" aria-label=(summary) {
                    // A minute in which nothing ran has a flat bar, so that a fall shows.
                    @for minutes_ago in 0..=minutes.first().map_or(0, age) {
                        @let value = value_at(minutes_ago);
                        @let height = (value / peak * 100.0).max(2.0);
                        rect.zero[value == 0.0] x=(591 - minutes_ago * 10) width="8"
                            y=(format!("{:.1}", 100.0 - height)) height=(format!("{height:.1}")) {
                            title { (minutes_ago) "m ago: " ((self.show)(value)) }
                        }
                    }
                }
                footer { span { "1h ago" } span { "peak " ((self.show)(peak)) } span { "now" } }
            }
        }
    }
}
