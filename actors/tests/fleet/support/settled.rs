//! Whether a fleet is settled, found by trying every move of one row. It shares no code with the
//! planner, and adds the loads up from the claims and the rows.

use std::collections::BTreeMap;

use pgfleet_actors::sim::Holding;
use pgfleet_actors::store::KindHealth;

use super::{World, is_eligible};

/// How far a giver must be above the mean of the two for a move to count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slack {
    None,
    /// For a fleet in which weights have changed.
    Tenth,
}

impl World {
    /// The weight of a kind that each holder has, by name.
    pub fn weights(&self, kind: &str) -> BTreeMap<String, u64> {
        let rows: BTreeMap<_, _> =
            self.db.rows().into_iter().map(|row| (row.id, row.weight)).collect();
        let mut weights = BTreeMap::new();
        for claim in self.claims().iter().filter(|claim| &*claim.kind == kind) {
            let weight = rows.get(&claim.row).copied().unwrap_or(0);
            *weights.entry(claim.holder.to_string()).or_default() += u64::from(weight);
        }
        weights
    }

    /// Names a move that would lower the higher of two loads, among the claims that `counts`.
    pub fn check_settled(
        &self,
        slack: Slack,
        counts: impl Fn(&Holding) -> bool,
    ) -> Result<(), String> {
        let rows: BTreeMap<_, _> = self.db.rows().into_iter().map(|row| (row.id, row)).collect();
        let (claims, members) = (self.claims(), self.db.members());
        let claims: Vec<_> =
            claims.iter().filter_map(|own| Some((own, rows.get(&own.row)?))).collect();
        let mut weights = BTreeMap::<_, u64>::new();
        for (claim, row) in &claims {
            *weights.entry((claim.lease, &*row.kind)).or_default() += u64::from(row.weight);
        }
        for member in &members {
            let held = |kind: &str| weights.get(&(member.lease, kind)).copied().unwrap_or(0);
            if member.loads.iter().any(|(kind, load)| load.weight != held(kind)) {
                return Err(format!("the loads are not those of the claims: {member:?}"));
            }
        }
        for (claim, row) in claims.iter().filter(|(own, _)| own.slot.is_some() && counts(own)) {
            let (kind, weight) = (&*row.kind, u64::from(row.weight));
            let giver = members.iter().find(|member| member.lease == claim.lease);
            let giver = giver.ok_or_else(|| format!("{claim:?} is not a member's"))?;
            for taker in members.iter().filter(|_| !giver.pinned.iter().any(|own| own == kind)) {
                let [given, taken] =
                    [giver, taker].map(|m| weights.get(&(m.lease, kind)).map_or(0, |w| *w));
                // Each load is multiplied by both sizes, which keeps it whole.
                let (per_giver, per_taker) = (u64::from(taker.size), u64::from(giver.size));
                let (high, low) = (given * per_giver, taken * per_taker);
                let after = ((given - weight) * per_giver).max((taken + weight) * per_taker);
                if after < high.max(low)
                    && (slack == Slack::None || 20 * high >= 11 * (high + low))
                    && is_eligible(row, &taker.kinds, &taker.scope, &taker.labels)
                    && taker.health_in(kind) == KindHealth::Healthy
                    && taker.ceilings.get(kind).is_none_or(|&ceiling| taken + weight <= ceiling)
                    && !claims.iter().any(|(own, _)| (own.row, own.lease) == (row.id, taker.lease))
                {
                    let (from, key, to) = (&claim.holder, &row.key, self.db.name_of(taker.lease));
                    return Err(format!(
                        "{kind}/{key} of weight {weight} should move from {from} with {given}/{} \
                         to {to:?} with {taken}/{}",
                        giver.size, taker.size
                    ));
                }
            }
        }
        Ok(())
    }
}
