//! Decides which free rows a replica takes, and which of its own it gives up. These are plain
//! values: they read no clock and make no call.
//!
//! There is no global plan. Each replica knows its own rows and every member's load, and works out
//! its own part.
//!
//! | Module | Decides |
//! | --- | --- |
//! | [`vacancy`] | Which rows have a free slot |
//! | [`take`] | Which free rows are this replica's to take |
//! | [`give`] | Which rows to offer to which member |
//! | [`turns`] | Which of some like rows those are |
//! | [`balancer`], [`settle`] | When to look for rows to give up |
//! | [`health`] | When a failing row leaves, and whether this replica is sick |

pub(crate) mod balancer;
pub(crate) mod give;
pub(crate) mod health;
mod load_table;
mod settle;
pub(crate) mod take;
mod turns;
pub(crate) mod vacancy;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{Labels, LeaseId, has_labels, in_chain};
use crate::store::Member;

/// What decides where a row may run, and how many times. Rows that agree in it share one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Profile {
    pub(crate) kind: Arc<str>,
    pub(crate) scope: Arc<str>,
    pub(crate) requires: Labels,
    /// `None` is no limit.
    pub(crate) target: Option<u32>,
    pub(crate) suspended: bool,
}

/// How many rows have a profile, and their weight together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub(crate) rows: u64,
    pub(crate) weight: u64,
}

/// The rows that this replica is eligible for, summed up by profile.
pub(crate) type Census = BTreeMap<Arc<Profile>, Amount>;

/// What every decision starts from.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) me: LeaseId,
    /// By ascending lease.
    pub(crate) members: &'a [Member],
    pub(crate) census: &'a Census,
}

impl Profile {
    /// Whether any replica should run such a row.
    pub(crate) fn is_wanted(&self) -> bool {
        !self.suspended && self.target != Some(0)
    }

    /// Whether a claim on `slot` is within the target. Only rows with no limit have no slots.
    pub(crate) fn allows(&self, slot: Option<u32>) -> bool {
        match (self.target, slot) {
            (Some(target), Some(slot)) => slot < target,
            (None, None) => true,
            _ => false,
        }
    }

    /// Whether `member` is eligible for such a row.
    fn suits(&self, member: &Member) -> bool {
        member.runs(&self.kind)
            && in_chain(&self.scope, &member.scope)
            && has_labels(&member.labels, &self.requires)
    }
}

#[cfg(test)]
pub(crate) mod fixtures {
    use super::*;
    use crate::store::Load;

    pub(crate) const KIND: &str = "sync";

    /// Members of size 1 in the root scope, with these weights of [`KIND`] in as many rows.
    pub(crate) fn members(weights: &[u64]) -> Vec<Member> {
        let member = |(lease, &weight)| Member {
            lease: LeaseId(lease),
            kinds: vec![KIND.into()],
            loads: [(KIND.into(), Load { weight, slots: weight, ..Load::default() })].into(),
            size: 1,
            ..Member::default()
        };
        (0..).zip(weights).map(member).collect()
    }

    pub(crate) fn make_sick(member: &mut Member, is_trial_due: bool) {
        member.health.sick_in.insert(KIND.into());
        member.health.trial_due_at_changes.extend(is_trial_due.then(|| (KIND.into(), 0)));
    }

    pub(crate) fn profile() -> Profile {
        let (kind, scope) = (KIND.into(), "".into());
        Profile { kind, scope, requires: Labels::new(), target: Some(1), suspended: false }
    }
}
