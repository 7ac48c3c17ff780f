//! What a form sends.

use std::time::Duration;

use serde::Deserialize;

use super::{FormToken, Seen};
use crate::Target;
use crate::admin::text::{parse_period, parse_target, parse_weight};
use crate::ui::refusal::Refusal;

/// The fields of all forms, as typed.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    /// A [`Seen`], as JSON.
    pub seen: String,
    /// A random number, by which a form that comes twice is known.
    pub once: String,
    /// A [`FormToken`].
    pub token: String,

    pub reason: String,
    /// A move's receiver.
    pub to: String,
    pub poll_rate: String,
    pub target: String,
    pub weight: String,
    /// The lower target that the user has been warned of.
    pub confirmed_target: String,
    pub after_id: String,
    /// A checkbox, which is empty unless it is ticked.
    pub despite_pruning: String,
}

/// The settings to change. `None` leaves one as it is.
pub(super) struct Settings {
    pub poll_rate: Option<Duration>,
    pub target: Option<Target>,
    pub weight: Option<u32>,
}

fn changed<'a>(typed: &'a str, old: &str) -> Option<&'a str> {
    Some(typed.trim()).filter(|typed| *typed != old)
}

impl Fields {
    /// Makes these the fields of a new form that shows `now`. What its user has typed stays.
    pub fn renewed(mut self, now: &Seen, token: &FormToken) -> Self {
        let before = self.seen();
        for (field, name) in [
            (&mut self.poll_rate, Seen::POLL_RATE),
            (&mut self.target, Seen::TARGET),
            (&mut self.weight, Seen::WEIGHT),
        ] {
            if changed(field, before.get(name)).is_none() {
                *field = now.get(name).into();
            }
        }
        let once = format!("{:032x}", rand::random::<u128>());
        Self { seen: now.to_json(), once, token: token.current().into(), ..self }
    }

    pub fn seen(&self) -> Seen {
        Seen::from_json(&self.seen)
    }

    pub fn lowers_target(&self) -> bool {
        match (parse_target(self.target.trim()), parse_target(self.seen().get(Seen::TARGET))) {
            (Ok(Target::Replicas(new)), Ok(Target::Replicas(old))) => new < old,
            (Ok(Target::Replicas(_)), Ok(_)) => true,
            _ => false,
        }
    }

    pub fn lowers_target_unconfirmed(&self) -> bool {
        self.lowers_target() && self.confirmed_target != self.target
    }

    pub(super) fn settings(&self) -> Result<Settings, Refusal> {
        let seen = self.seen();
        Ok(Settings {
            poll_rate: parsed(
                "poll rate",
                &self.poll_rate,
                seen.get(Seen::POLL_RATE),
                parse_period,
            )?,
            target: parsed("target", &self.target, seen.get(Seen::TARGET), parse_target)?,
            weight: parsed("weight", &self.weight, seen.get(Seen::WEIGHT), parse_weight)?,
        })
    }

    pub(super) fn after_id(&self) -> Result<Option<i64>, Refusal> {
        let parse = |id: &str| {
            id.parse().map_err(|_| "give a whole number, with no marks between its digits".into())
        };
        parsed("id", &self.after_id, "", parse)
    }

    /// What was chosen or changed, for the log.
    pub(super) fn describe(&self) -> String {
        let seen = self.seen();
        let given = [
            ("reason", changed(&self.reason, "")),
            ("to", changed(&self.to, "")),
            ("poll_rate", changed(&self.poll_rate, seen.get(Seen::POLL_RATE))),
            ("target", changed(&self.target, seen.get(Seen::TARGET))),
            ("weight", changed(&self.weight, seen.get(Seen::WEIGHT))),
            ("after_id", changed(&self.after_id, "")),
            ("despite_pruning", changed(&self.despite_pruning, "")),
        ];
        given.iter().filter_map(|(name, value)| Some(format!(", {name} {:?}", (*value)?))).collect()
    }
}

/// A field's value, if it is not the old one.
fn parsed<T>(
    name: &str,
    typed: &str,
    old: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Refusal> {
    let refuse = |why| Refusal::invalid(format!("{typed:?} is no {name}: {why}"));
    changed(typed, old).map(parse).transpose().map_err(refuse)
}
