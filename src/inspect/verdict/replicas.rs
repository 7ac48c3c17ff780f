//! The causes that lie with the replicas.

use jiff::Timestamp;
use pgfleet_actors::model::in_chain;
use serde::Deserialize;

use super::{Evidence, ExampleRow, Finding};
use crate::MANAGER_KIND;
use crate::inspect::phrases::{age, ago, between, counted, listed};
use crate::inspect::{
    Check, Level, Overview, Replica, ReplicaState, SuspendedManager, Trouble, json,
};

/// Three or more replicas have died one after another in the last ten minutes.
#[derive(Deserialize)]
pub(super) struct CrashLoop {
    deaths: u64,
    #[serde(with = "json")]
    since: Timestamp,
    /// The most of them that held one row, or 0 if that is less than three.
    held_by: u64,
    /// How many rows so many of them held, and the names of some.
    held_rows: u64,
    held: Vec<(String, String)>,
}

/// What becomes of rows while there is no replica to run them.
const WITHOUT_REPLICAS: [Trouble; 6] = [
    Trouble::ManagerSuspended,
    Trouble::NoReplica,
    Trouble::MissingLabels,
    Trouble::Standby,
    Trouble::NoRoom,
    Trouble::Pending,
];

/// It takes the symptoms that they explain out of the evidence.
pub(super) fn findings(
    evidence: &mut Evidence,
    overview: &Overview,
    check: &Check,
) -> Vec<Finding> {
    let now = overview.at;
    let mut replicas = Vec::from_iter(&overview.replicas);
    replicas.retain(|replica| {
        check.kind.as_ref().is_none_or(|kind| replica.kinds.contains(kind))
            && in_chain(&replica.scope, check.scope.as_deref().unwrap_or_default())
    });
    let is_live = |replica: &&Replica| replica.state != ReplicaState::Expired;
    let (silent, heard): (Vec<&Replica>, Vec<_>) =
        replicas.iter().copied().filter(is_live).partition(|replica| replica.is_late(now));
    let all_drain = heard.iter().all(|replica| replica.state == ReplicaState::Draining);

    let mut findings = Vec::new();
    let mut crash_loop = evidence.crash_loop.as_ref().map(|crashes| crashes.finding(now));
    let Evidence { last_held_at, silence_strands_rows: strands_rows, .. } = *evidence;
    let mut add = |mut finding: Finding, explains: &[Trouble]| {
        for symptom in evidence.symptoms.extract_if(.., |symptom| explains.contains(&symptom.cause))
        {
            finding.level = Level::Problem;
            finding.rows += symptom.rows;
        }
        findings.push(finding);
    };
    // That no replica is left matters more than that some have died.
    if let Some(finding) = crash_loop.take_if(|_| !heard.is_empty()) {
        add(finding, &[Trouble::Pending]);
    }
    if !silent.is_empty() {
        let who = if heard.is_empty() { &replicas } else { &silent };
        let mut finding = silence(who, heard.is_empty(), strands_rows, now);
        // A grace runs from when the rows lose their holder. If it also ran from here, a check would fail, pass and fail again.
        if strands_rows && check.grace.is_zero() {
            finding.level = Level::Problem;
        }
        add(finding, if heard.is_empty() { &WITHOUT_REPLICAS } else { &[] });
    } else if !heard.is_empty() && all_drain {
        let next_step = "Start a new replica, or restart one of these. A replica that was drained claims nothing until then.";
        let summary = "every replica is draining".into();
        add(
            Finding::new(Level::Warning, Trouble::ReplicasDraining, summary, next_step),
            &WITHOUT_REPLICAS,
        );
    } else if heard.is_empty()
        && (!replicas.is_empty() || overview.replicas.is_empty() && overview.rows > 0)
    {
        add(stop(&replicas, last_held_at, now), &WITHOUT_REPLICAS);
    }
    if let Some(finding) = crash_loop {
        add(finding, &[Trouble::Pending]);
    }
    for manager in &overview.suspended_managers {
        add(suspension(manager, now), &[Trouble::ManagerSuspended]);
    }
    findings.extend(sickness(&heard));
    findings
}

/// Their names, each once. They are in the order of their names.
fn names<'a>(replicas: &[&'a Replica]) -> Vec<&'a str> {
    let mut names = Vec::from_iter(replicas.iter().map(|replica| &*replica.name));
    names.dedup();
    names
}

fn all_of(replicas: &[&Replica]) -> String {
    match replicas {
        [only] => format!("the last replica, {},", only.name),
        [_, _] => "both replicas".into(),
        _ => format!("all {} replicas", replicas.len()),
    }
}

fn silence(silent: &[&Replica], is_all: bool, strands_rows: bool, now: Timestamp) -> Finding {
    let since = silent.iter().map(|replica| replica.renewed_at).max();
    let (who, is_one) = match is_all {
        true => (all_of(silent), silent.len() == 1),
        false => (listed(&names(silent)), names(silent).len() == 1),
    };
    let summary = format!(
        "{who} {} been silent for {}",
        if is_one { "has" } else { "have" },
        age(since, now)
    );
    let left = between(now, silent.iter().map(|replica| replica.expires_at).max().unwrap_or(now));
    let then = if strands_rows {
        "Some have no other replica to go to"
    } else {
        "Other replicas then take them over"
    };
    let next_step = format!(
        "Check that the app is running there, and can reach the database. A silent replica's rows \
         count as running until its lease expires, in {left}. {then}."
    );
    Finding { since, ..Finding::new(Level::Warning, Trouble::ReplicasSilent, summary, next_step) }
}

/// Replicas that shut down leave no lease behind, and nor do those that another has outlived.
fn stop(expired: &[&Replica], last_held_at: Option<Timestamp>, now: Timestamp) -> Finding {
    let last_heard = expired.iter().map(|replica| replica.renewed_at).max();
    let (summary, next_step) = match (last_heard, last_held_at) {
        (Some(at), _) => (
            format!("{} stopped {}", all_of(expired), ago(at, now)),
            "Look in the app's logs for why, and start it again. If it is running, it cannot reach \
             this database. The rows will go on from where they were.",
        ),
        (None, Some(at)) => (
            format!("no replica is up, and no row has run for {}", between(at, now)),
            "Start the app again. The rows will go on from where they were.",
        ),
        (None, None) => (
            "no replica is up".into(),
            "Start the app, with a worker for each kind. If it is running, check that it uses this database and schema.",
        ),
    };
    let since = last_heard.or(last_held_at);
    Finding { since, ..Finding::new(Level::Warning, Trouble::ReplicasStopped, summary, next_step) }
}

fn suspension(manager: &SuspendedManager, now: Timestamp) -> Finding {
    let (scope, key) = match &*manager.scope {
        "" => ("the root scope".into(), "''"),
        scope => (format!("scope {scope}"), "SCOPE"),
    };
    let (since, reason) =
        (Some(manager.since), manager.reason.as_ref().map(|why| format!(" ({why})")));
    let summary = format!(
        "the manager row of {scope} has been suspended for {}{}, so its replicas stand by",
        age(since, now),
        reason.unwrap_or_default()
    );
    let next_step =
        format!("To let them work again, resume it: `pgfleet resume {MANAGER_KIND} {key}`.");
    Finding {
        since,
        examples: vec![ExampleRow { since, ..ExampleRow::named(MANAGER_KIND, &manager.scope) }],
        ..Finding::new(Level::Warning, Trouble::ManagerSuspended, summary, next_step)
    }
}

fn sickness(replicas: &[&Replica]) -> Option<Finding> {
    let sick =
        Vec::from_iter(replicas.iter().copied().filter(|replica| !replica.sick_in.is_empty()));
    let mut kinds = Vec::from_iter(sick.iter().flat_map(|replica| replica.sick_in.clone()));
    kinds.sort();
    kinds.dedup();
    let summary =
        format!("rows of {} fail on {}, and work elsewhere", listed(&kinds), listed(&names(&sick)));
    let next_step = "The rows move away by themselves. Look for what differs there, such as its network, disk or credentials.";
    (!sick.is_empty()).then(|| Finding {
        kinds,
        ..Finding::new(Level::Warning, Trouble::ReplicasSick, summary, next_step)
    })
}

impl CrashLoop {
    fn finding(&self, now: Timestamp) -> Finding {
        let Self { deaths, since, held_by, held_rows, held } = self;
        let summary =
            format!("replicas keep dying: {deaths} have died in the last {}", between(*since, now));
        let mut next_step =
            String::from("Look in their logs, and at their memory limit, for why they die.");
        if *held_rows > 0 {
            let holders = if held_by == deaths { "All".into() } else { held_by.to_string() };
            let rows = counted(*held_rows, "row");
            next_step += &format!(
                " {holders} of them held the same {rows}. Suspend a row to see whether it is the cause."
            );
        }
        Finding {
            since: Some(*since),
            rows: *held_rows,
            examples: held.iter().map(|(kind, key)| ExampleRow::named(kind, key)).collect(),
            ..Finding::new(Level::Problem, Trouble::CrashLoop, summary, next_step)
        }
    }
}
