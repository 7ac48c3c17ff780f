//! The figures of another commit, from this same benchmark built on that commit's library.
//!
//! `--against` builds it in `target/against`, and runs each case first there and then here, apart from those
//! that `Case::runs_only_here` names. The table gains that commit's figure and the ratio of the two, and marks a
//! figure that is 15% worse. Only a missed must fails the run. The musts that are gains over the last release are
//! measured and judged only in a run against that release.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use tokio::process::Command;

use crate::report::Figure;
use crate::{Arguments, Case};

pub struct Other<'a> {
    pub commit: &'a str,
    program: &'a Path,
    arguments: &'a Arguments,
}

/// What is needed of the other's `results.json`.
#[derive(Deserialize)]
struct Results {
    figures: Vec<OtherFigure>,
}

#[derive(Deserialize)]
pub struct OtherFigure {
    name: String,
    median: f64,
    mean: Option<f64>,
}

impl<'a> Other<'a> {
    pub fn new(arguments: &'a Arguments) -> Option<Self> {
        let (commit, program) = (arguments.against.as_deref()?, arguments.other.as_deref()?);
        Some(Self { commit, program, arguments })
    }

    /// Returns the figures that the case measured, and whether it worked to its end.
    pub async fn run(&self, case: Case) -> Result<(Vec<OtherFigure>, bool)> {
        eprintln!("==> {case:?} on {}", self.commit);
        let Arguments { quick, short, peer, out, .. } = self.arguments;
        let name = format!("{case:?}").to_lowercase();
        let out = out.join("against").join(&name);
        let results = out.join("results.json");
        // An earlier run's figures must not pass for this one's.
        let _ = fs::remove_file(&results);

        let mut command = Command::new(self.program);
        command.args([&name, "--is-other", "--out"]).arg(&out).kill_on_drop(true);
        command.args(quick.then_some("--quick")).args(short.then_some("--short"));
        if let Some(peer) = peer {
            command.arg("--peer").arg(peer);
        }
        let status = command.status().await;
        let status = status.with_context(|| format!("cannot start {}", self.program.display()))?;
        let Ok(json) = fs::read(results) else { return Ok((Vec::new(), false)) };
        Ok((serde_json::from_slice::<Results>(&json)?.figures, status.success()))
    }
}

/// Gives each figure of a case its counterpart. Names such as "The same" repeat, so the order decides.
pub fn pair(ours: &mut [Figure], theirs: &[OtherFigure]) {
    for (ours, theirs) in ours.iter_mut().zip(theirs) {
        ours.other = (ours.name == theirs.name).then(|| theirs.mean.unwrap_or(theirs.median));
    }
}
