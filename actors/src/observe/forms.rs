//! The parts of the serialized form of a status and an event that a derive does not give.
//!
//! That form is a promise: it may gain fields and words, and nothing in it may change.

use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::{Health, ReplicaState};

pub(crate) fn seconds<S: Serializer>(duration: &Duration, output: S) -> Result<S::Ok, S::Error> {
    output.serialize_f64(duration.as_secs_f64())
}

pub(crate) fn state<S: Serializer>(state: &ReplicaState, output: S) -> Result<S::Ok, S::Error> {
    one_field("state", state, output)
}

pub(crate) fn health<S: Serializer>(health: &Health, output: S) -> Result<S::Ok, S::Error> {
    one_field("health", health, output)
}

pub(crate) fn missed<S: Serializer>(missed: &u64, output: S) -> Result<S::Ok, S::Error> {
    one_field("missed", missed, output)
}

/// Gives a name to the value of a variant that has none, so that it can stand beside the tag.
fn one_field<S: Serializer>(
    name: &str,
    value: &impl Serialize,
    output: S,
) -> Result<S::Ok, S::Error> {
    output.collect_map([(name, value)])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::StopReason;
    use crate::{BackoffStatus, Event, InstanceStatus, Status};

    #[test]
    fn a_status_keeps_its_json_form() {
        let instance = |slot| InstanceStatus {
            kind: "sync".into(),
            key: "acme".into(),
            slot,
            token: 7,
            ticks: 40,
            failures: 2,
            busy: true,
            stopping: false,
        };
        let retry_in = Duration::from_millis(1500);
        let declined =
            BackoffStatus { kind: "sync".into(), key: "apex".into(), streak: 3, retry_in };
        let status = Status {
            name: "web-1".into(),
            state: ReplicaState::Active,
            health: Health::Healthy,
            rows_listed: 2,
            instances: vec![instance(Some(0))],
            backing_off: vec![declined],
            reconciles: 41,
            claims_won: 1,
            claims_declined: 3,
        };
        let expected = json!({
            "name": "web-1", "state": "active", "health": "healthy", "rows_listed": 2,
            "instances": [{
                "kind": "sync", "key": "acme", "slot": 0, "token": 7, "ticks": 40, "failures": 2,
                "busy": true, "stopping": false,
            }],
            "backing_off": [{"kind": "sync", "key": "apex", "streak": 3, "retry_in": 1.5}],
            "reconciles": 41, "claims_won": 1, "claims_declined": 3,
        });
        assert_eq!(json!(status), expected);
        assert_eq!(json!(instance(None)).get("slot"), Some(&json!(null)));
    }

    #[test]
    fn each_event_keeps_its_json_form() {
        let (kind, key) = (|| "k".to_owned(), || "x".to_owned());
        let (time, reason) = (Duration::from_millis(1500), StopReason::LeaseLost);
        for (event, expected) in [
            (
                Event::Claimed { kind: kind(), key: key(), token: 7 },
                r#"{"event":"claimed","kind":"k","key":"x","token":7}"#,
            ),
            (
                Event::Declined { kind: kind(), key: key(), streak: 3, retry_in: time },
                r#"{"event":"declined","kind":"k","key":"x","streak":3,"retry_in":1.5}"#,
            ),
            (
                Event::Stopped { kind: kind(), key: key(), token: 7, reason },
                r#"{"event":"stopped","kind":"k","key":"x","token":7,"reason":"lease lost"}"#,
            ),
            (
                Event::Failed { kind: kind(), key: key(), failures: 2, error: "no".into() },
                r#"{"event":"failed","kind":"k","key":"x","failures":2,"error":"no"}"#,
            ),
            (
                Event::Overlong { kind: kind(), key: key(), elapsed: time },
                r#"{"event":"overlong","kind":"k","key":"x","elapsed":1.5}"#,
            ),
            (Event::State(ReplicaState::Draining), r#"{"event":"state","state":"draining"}"#),
            (Event::Health(Health::Stalled), r#"{"event":"health","health":"stalled"}"#),
            (Event::Lagged(9), r#"{"event":"lagged","missed":9}"#),
        ] {
            assert_eq!(serde_json::to_string(&event).unwrap(), expected);
        }
    }

    #[test]
    fn each_state_health_and_stop_reason_keeps_its_word() {
        use ReplicaState::{Active, ControlOnly, Draining, Joining};
        use StopReason::*;
        assert_eq!(
            json!([ControlOnly, Joining, ReplicaState::Standby, Active, Draining]),
            json!(["control_only", "joining", "standby", "active", "draining"])
        );
        use Health::{Dead, Healthy, Reconnecting, Stalled, Stopped};
        assert_eq!(
            json!([Healthy, Reconnecting, Stalled, Stopped, Dead]),
            json!(["healthy", "reconnecting", "stalled", "stopped", "dead"])
        );
        assert_eq!(
            json!([Shutdown, Drain, Rebalance, Moved, Failing, Ineligible, Removed, Suspended]),
            json!([
                "shutdown",
                "drain",
                "rebalance",
                "moved",
                "failing",
                "ineligible",
                "removed",
                "suspended"
            ])
        );
        assert_eq!(
            json!([Surplus, Standby, ConfigChanged, TimedOut, LeaseLost, ClaimLost, FleetDied]),
            json!([
                "surplus",
                "standby",
                "config changed",
                "timed out",
                "lease lost",
                "claim lost",
                "fleet died"
            ])
        );
    }
}
