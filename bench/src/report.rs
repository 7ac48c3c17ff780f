//! The figures, their verdicts, and the table and JSON that hold them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;

/// How much worse than on the other commit a figure may be before the table marks it.
const REGRESSION: f64 = 0.15;

/// The commit of the last release, against which some figures have their must.
const RELEASE: &str = "b739746";

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Unit {
    Plain,
    Suffix(&'static str),
    /// A ratio below 1, shown as 1/N.
    Fraction,
}

pub const SECONDS: Unit = Unit::Suffix(" s");
pub const TIMES: Unit = Unit::Suffix("×");

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Meets,
    Misses,
}

/// One line of the table, with a sample from each repetition.
#[derive(Serialize)]
pub struct Figure {
    pub name: String,
    unit: Unit,
    samples: Vec<f64>,
    median: f64,
    mean: Option<f64>,
    must: Option<Bound>,
    verdict: Option<Verdict>,
    more_is_better: bool,
    /// The other commit's mean, or else its median.
    pub other: Option<f64>,
    /// The must for how many times better than the release's it is.
    #[serde(skip)]
    gain: Option<f64>,
}

pub fn mean(samples: &[f64]) -> f64 {
    samples.iter().sum::<f64>() / samples.len() as f64
}

/// Divides each sample by the one from the same repetition.
pub fn ratios(above: &[f64], below: &[f64]) -> Vec<f64> {
    above.iter().zip(below).map(|(above, below)| above / below).collect()
}

impl Figure {
    pub fn new(name: impl Into<String>, unit: Unit, samples: impl Into<Vec<f64>>) -> Self {
        let samples = samples.into();
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let median = sorted.get(sorted.len() / 2).copied().unwrap_or(f64::NAN);
        Self {
            name: name.into(),
            unit,
            samples,
            median,
            mean: None,
            must: None,
            verdict: None,
            more_is_better: false,
            other: None,
            gain: None,
        }
    }

    /// For windows that differ by design. The median would leave out the costly one, so the mean
    /// must keep the bounds too.
    pub fn with_mean(self, mean: f64) -> Self {
        Self { mean: Some(mean), ..self }
    }

    pub fn at_most(self, must: f64) -> Self {
        self.judge(Bound::AtMost(must))
    }

    pub fn at_least(self, must: f64) -> Self {
        self.more_is_better().judge(Bound::AtLeast(must))
    }

    pub fn more_is_better(self) -> Self {
        Self { more_is_better: true, ..self }
    }

    /// Judged only in a run against the release.
    pub fn beats_release(self, must: f64) -> Self {
        Self { gain: Some(must), ..self }
    }

    fn gain(&self) -> Option<Self> {
        let (must, other) = self.gain.zip(self.other)?;
        let gain = |ours: &f64| if self.more_is_better { ours / other } else { other / ours };
        let gains: Vec<_> = self.samples.iter().map(gain).collect();
        Some(Self::new("The same, times better than the release", TIMES, gains).at_least(must))
    }

    fn keeps(&self, bound: Bound) -> bool {
        self.mean.into_iter().chain([self.median]).all(|value| match bound {
            Bound::AtMost(limit) => value <= limit,
            Bound::AtLeast(limit) => value >= limit,
        })
    }

    fn judge(self, must: Bound) -> Self {
        let verdict = if self.keeps(must) { Verdict::Meets } else { Verdict::Misses };
        Self { must: Some(must), verdict: Some(verdict), ..self }
    }

    fn show(&self, value: f64) -> String {
        match self.unit {
            Unit::Plain => number(value),
            Unit::Suffix(suffix) => number(value) + suffix,
            Unit::Fraction => format!("1/{}", number(1.0 / value)),
        }
    }

    /// The cells for the other commit's figure, and for this one against it.
    fn comparison(&self) -> String {
        let Some(other) = self.other else { return " | |".into() };
        let ours = self.mean.unwrap_or(self.median);
        let is_worse = match self.more_is_better {
            true => ours < other * (1.0 - REGRESSION),
            false => ours > other * (1.0 + REGRESSION),
        };
        let ratio = if other == 0.0 { String::new() } else { number(ours / other) + "× " };
        format!(" {} | {ratio}{}|", self.show(other), if is_worse { "**worse** " } else { "" })
    }

    fn line(&self) -> String {
        let mut median = self.show(self.median);
        if let Some(mean) = self.mean {
            let _ = write!(median, ", mean {}", self.show(mean));
        }
        let end = |pick| self.show(self.samples.iter().copied().fold(self.median, pick));
        let range = match self.samples.len() {
            1 => String::new(),
            _ => format!("{} to {}", end(f64::min as fn(f64, f64) -> f64), end(f64::max)),
        };
        let must = match self.must {
            Some(Bound::AtMost(limit)) => format!("≤ {}", self.show(limit)),
            Some(Bound::AtLeast(limit)) => format!("≥ {}", self.show(limit)),
            None => String::new(),
        };
        let verdict = self.verdict.map_or("", |verdict| match verdict {
            Verdict::Meets => "meets",
            Verdict::Misses => "**misses**",
        });
        format!("| {} | {median} | {range} | {must} | {verdict} |", self.name)
    }
}

/// Three significant digits, or a whole number with commas.
pub fn number(value: f64) -> String {
    if value >= 999.5 && value.is_finite() {
        let whole = value.round() as u64;
        let thousands = (whole / 1000) as f64;
        return format!("{},{:03}", number(thousands), whole % 1000);
    }
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

pub fn count(value: u64) -> String {
    number(value as f64)
}

#[derive(Default, Serialize)]
pub struct Report {
    pub machine: String,
    /// The commit that the figures are compared with.
    against: Option<String>,
    pub figures: Vec<Figure>,
    /// What lies behind the figures, such as the cost of each statement.
    details: BTreeMap<String, Value>,
    #[serde(skip)]
    pub chart: Option<String>,
}

impl Report {
    pub fn new(machine: String, against: Option<String>) -> Self {
        Self { machine, against, ..Self::default() }
    }

    /// A sample that is not a number comes from a case that did no work.
    pub fn add(&mut self, figure: Figure) -> Result<()> {
        let measured = figure.samples.iter().chain([&figure.median]).all(|value| value.is_finite());
        ensure!(measured, "nothing was measured for \"{}\"", figure.name);
        self.figures.push(figure);
        Ok(())
    }

    /// In a run against the release, follows the figures from `first` on with their gains over it.
    pub fn add_gains(&mut self, first: usize) {
        if self.against.as_ref().is_some_and(|commit| commit.starts_with(RELEASE)) {
            for figure in self.figures.split_off(first) {
                let gain = figure.gain();
                self.figures.extend([figure].into_iter().chain(gain));
            }
        }
    }

    pub fn detail(&mut self, name: impl Into<String>, detail: impl Serialize) -> Result<()> {
        self.details.insert(name.into(), serde_json::to_value(detail)?);
        Ok(())
    }

    pub fn misses(&self) -> usize {
        self.figures.iter().filter(|figure| figure.verdict == Some(Verdict::Misses)).count()
    }

    pub fn table(&self) -> String {
        let mut head = "| Figure | Median | Range | Must | Verdict |".to_owned();
        let mut rule = "|".to_owned() + &" --- |".repeat(5);
        if let Some(commit) = &self.against {
            head += &format!(" On {commit} | Ratio |");
            rule += " --- | --- |";
        }
        let lines = self.figures.iter().map(|figure| match self.against {
            Some(_) => figure.line() + &figure.comparison(),
            None => figure.line(),
        });
        [head, rule].into_iter().chain(lines).map(|line| line + "\n").collect()
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        fs::write(folder.join("results.json"), serde_json::to_string_pretty(self)?)?;
        fs::write(folder.join("results.md"), self.table())?;
        if let Some(chart) = &self.chart {
            fs::write(folder.join("idle-cpu.svg"), chart)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_window_that_the_median_hides_still_misses() {
        let figure = || Figure::new("", Unit::Plain, [1.0, 19.0, 1.0]);
        assert_eq!(figure().at_most(5.0).verdict, Some(Verdict::Meets));
        assert_eq!(figure().with_mean(7.0).at_most(5.0).verdict, Some(Verdict::Misses));
    }

    #[test]
    fn a_figure_is_marked_once_it_is_15_percent_worse_than_on_the_other_commit() {
        let figure = |value| Figure { other: Some(100.0), ..Figure::new("", Unit::Plain, [value]) };
        let time = |value| figure(value).comparison();
        let rate = |value| figure(value).more_is_better().comparison();
        assert_eq!([114.0, 116.0].map(time), [" 100 | 1.14× |", " 100 | 1.16× **worse** |"]);
        assert_eq!([116.0, 84.0].map(rate), [" 100 | 1.16× |", " 100 | 0.84× **worse** |"]);
    }

    #[test]
    fn a_gain_is_judged_against_the_release_and_no_other_commit() {
        let verdicts = |commit: &str| {
            let figure = || Figure { other: Some(100.0), ..Figure::new("", Unit::Plain, [50.0]) };
            let mut report = Report::new(String::new(), Some(commit.into()));
            let (time, rate) = (figure(), figure().more_is_better());
            report.figures.extend([time, rate].map(|figure| figure.beats_release(1.5)));
            report.add_gains(0);
            report.figures.iter().map(|figure| figure.verdict).collect::<Vec<_>>()
        };
        assert_eq!(verdicts(RELEASE), [None, Some(Verdict::Meets), None, Some(Verdict::Misses)]);
        assert_eq!(verdicts("1234567"), [None, None]);
    }

    #[test]
    fn numbers_keep_three_digits_or_all_whole_ones() {
        let shown = [0.0, 0.001234, 1.5, 100.0, 999.7, 9_630.0, 1_000_000.0].map(number);
        assert_eq!(shown, ["0", "0.00123", "1.5", "100", "1,000", "9,630", "1,000,000"]);
    }
}
