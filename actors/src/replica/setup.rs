//! A replica's settings, and their check.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::model::{Labels, check_labels, check_period, check_scope, check_size, check_text};
use crate::store::AskerId;
use crate::worker::Factory;
use crate::worker::limits::LimitSetup;
use crate::worker::mail::MailSetup;
use crate::{Error, Kind, ManagerConfig, RunnerConfig};

/// Everything that a replica starts from.
pub struct Setup {
    /// A label for people.
    pub name: String,
    /// The scope whose chain it lists.
    pub scope: String,
    /// Text that describes it, which rows can require.
    pub labels: Labels,
    /// Its size against other replicas.
    pub size: u32,
    /// Its timings.
    pub config: ManagerConfig,
    /// How it runs under the manager row.
    pub runner: RunnerConfig,
    /// The kinds that it runs. With none, it takes no lease.
    pub kinds: Vec<(Kind, Arc<dyn Factory>)>,
    /// Where the app's code runs.
    pub runtime: Handle,
    /// Seeds all its jitter.
    pub seed: u64,
}

impl Setup {
    /// Refuses impossible settings, naming the cause.
    pub fn check(&self) -> Result<(), Error> {
        self.problem().map_err(Error::Invalid)
    }

    fn problem(&self) -> Result<(), String> {
        if self.name.is_empty() {
            return Err("the replica's name is empty".into());
        }
        check_text("the replica's name", &self.name, 512)?;
        check_scope(&self.scope)?;
        check_labels("the replica's labels", &self.labels)?;
        check_size(self.size)?;
        self.config.check()?;
        check_period("retry_delay", self.runner.retry_delay)?;
        let mut names = BTreeSet::new();
        for (kind, factory) in &self.kinds {
            let name = kind.name();
            kind.check().map_err(|why| format!("kind {name:?}: {why}"))?;
            if kind.is_on_demand() && factory.builds_schedules() {
                return Err(format!(
                    "kind {name:?}: a schedule must fire without mail, so it cannot be on demand"
                ));
            }
            if !names.insert(name) {
                return Err(format!("kind {name:?} is registered twice"));
            }
        }
        Ok(())
    }

    /// The part that the tasks for shared limits need.
    pub fn limits(&self) -> LimitSetup {
        let (borrower, retry) = (self.seed.cast_signed(), self.config.database_retry);
        LimitSetup { borrower, takes_lease: !self.kinds.is_empty(), retry }
    }

    /// The part that the mail tasks need.
    pub fn mail(&self) -> MailSetup {
        MailSetup {
            name: self.name.clone(),
            kinds: self.kinds.iter().map(|(kind, _)| kind.clone()).collect(),
            retry: self.config.database_retry,
            asker: AskerId(self.seed.cast_signed()),
        }
    }
}
