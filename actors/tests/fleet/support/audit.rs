//! Reads the history as it grows, and checks promise 1 and each claim's placement without trusting the database's own tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use pgfleet_actors::model::{Labels, Row, Token};
use pgfleet_actors::sim::{Database, Entry, Holding, Step, Terms};

#[derive(Default)]
pub(super) struct Audit {
    read: usize,
    last_token: Option<Token>,
    claims: BTreeMap<(Arc<str>, Arc<str>), Vec<Holding>>,
}

impl Audit {
    pub(super) fn catch_up(&mut self, db: &Database) -> Result<(), String> {
        db.history(self.read).into_iter().try_for_each(|entry| {
            self.read += 1;
            self.check(&entry).map_err(|why| format!("{why}: {entry:?}"))
        })
    }

    fn check(&mut self, Entry { step, claim, terms, .. }: &Entry) -> Result<(), &'static str> {
        let others = self.claims.entry((claim.kind.clone(), claim.key.clone())).or_default();
        let Step::Claimed(target) = *step else {
            others.retain(|other| other.token != claim.token);
            others.extend((*step == Step::Revived).then(|| claim.clone()));
            return Ok(());
        };
        let clashes = |other: &Holding| {
            other.lease == claim.lease || (claim.slot.is_some() && other.slot == claim.slot)
        };
        if self.last_token.replace(claim.token) >= Some(claim.token) {
            return Err("a token did not rise");
        }
        if target.is_some_and(|target| others.len() >= target as usize) {
            return Err("a claim went over the target");
        }
        if others.iter().any(|other| other.row != claim.row) {
            return Err("a row started while its earlier life was claimed");
        }
        if others.iter().any(clashes) {
            return Err("a slot has two claims, or a lease two slots");
        }
        others.push(claim.clone());
        terms.as_deref().map_or(Ok(()), check_placement)
    }
}

fn check_placement(Terms { row, holder, weight_held }: &Terms) -> Result<(), &'static str> {
    if !is_eligible(row, &holder.kinds, &holder.scope, &holder.labels) {
        return Err("a row was claimed by a replica that is not eligible");
    }
    if weight_held.as_ref() > holder.ceilings.get(&*row.kind) {
        return Err("a claim took a replica over its ceiling");
    }
    Ok(())
}

/// The rule of eligibility, written apart from the library's own.
pub fn is_eligible(row: &Row, kinds: &[String], scope: &str, labels: &Labels) -> bool {
    let parts = |scope| str::split_terminator(scope, '/');
    kinds.iter().any(|kind| **kind == *row.kind)
        && parts(&row.scope).zip(parts(scope)).all(|(one, other)| one == other)
        && row.requires.iter().all(|(name, value)| labels.get(name) == Some(value))
}
