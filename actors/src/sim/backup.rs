//! Taking the database back in time, as a restore or a failover to a lagging standby does.

use tokio::time::Instant;

use super::tables::Tables;
use super::{Database, Entry, Step};

/// A copy of the tables as they once were.
#[derive(Clone)]
pub struct Backup(Tables);

impl Database {
    /// Copies the tables.
    pub fn back_up(&self) -> Backup {
        let mut tables = self.tables();
        let history = std::mem::take(&mut tables.history);
        let copy = Tables { listeners: Vec::new(), ..tables.clone() };
        tables.history = history;
        Backup(copy)
    }

    /// Puts a copy back. Ids go on rising, every open transaction ends, every mark from before
    /// becomes unreadable, and nobody is notified. The history is kept, and notes each claim that
    /// is lost or revived.
    pub fn restore(&self, Backup(copy): &Backup) {
        let mut tables = self.tables();
        let mut history = std::mem::take(&mut tables.history);
        for (step, with, without) in [(Step::Lost, &*tables, copy), (Step::Revived, copy, &tables)]
        {
            let claims =
                with.claims.iter().filter(|(token, _)| !without.claims.contains_key(token));
            let at = Instant::now();
            history.extend(claims.map(|(_, claim)| Entry {
                at,
                step,
                claim: claim.holding.clone(),
                terms: None,
            }));
        }
        *tables = Tables {
            history,
            listeners: std::mem::take(&mut tables.listeners),
            locks: Default::default(),
            open_sessions: std::mem::take(&mut tables.open_sessions),
            connections: tables.connections,
            sweep_limit: tables.sweep_limit,
            sequence: tables.sequence,
            run: tables.run + 1,
            ..copy.clone()
        };
    }
}
