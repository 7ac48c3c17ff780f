//! The words of the views, as enums. Each displays, parses and serializes as its word.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

macro_rules! words {
    ($(#[$about:meta])* $name:ident { $($(#[$meaning:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$meaning])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            /// Every word.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The word, as the views have it.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(word: &str) -> Result<Self, Error> {
                Self::ALL.iter().copied().find(|known| known.as_str() == word).ok_or_else(|| {
                    Error::Invalid(format!("{word:?} is not one of {}", [$($word),+].join(", ")))
                })
            }
        }
    };
}

words! {
    /// A row's state. A stuck row has one of these too: see [`Row::stuck_since`](super::Row::stuck_since).
    State {
        /// It is held as its target asks, and is not failing.
        Running = "running",
        /// The last pass on one of its held slots failed.
        Failing = "failing",
        /// It has fewer holders than its target.
        Short = "short",
        /// It has no holder, and no live replica is eligible for it.
        Unserved = "unserved",
        /// It is suspended.
        Suspended = "suspended",
        /// Its target is 0.
        Disabled = "disabled",
    }
}

words! {
    /// Why a row has fewer holders than it should.
    WaitReason {
        /// No other live replica runs its kind in its scope.
        NoReplica = "no_replica",
        /// None of those has the labels that it requires.
        MissingLabels = "missing_labels",
        /// Every eligible one stands by.
        Standby = "standby",
        /// Its weight fits under no eligible one's ceiling.
        NoRoom = "no_room",
        /// A replica can take it, and is about to.
        Pending = "pending",
    }
}

words! {
    /// The job that has run for too long.
    StuckIn {
        /// A pass.
        Pass = "pass",
        /// The worker's constructor.
        Constructor = "constructor",
    }
}

words! {
    /// A replica's state, as the database sees it.
    ReplicaState {
        /// It claims and runs rows.
        Active = "active",
        /// It waits for a claim on its scope's manager row.
        Standby = "standby",
        /// It hands its rows over, and claims no more.
        Draining = "draining",
        /// Its lease has ended, and has not been swept yet.
        Expired = "expired",
    }
}

words! {
    /// What happened to a claim.
    ClaimChange {
        /// It was made.
        Claimed = "claimed",
        /// Its holder gave it up.
        Released = "released",
        /// It ended with its holder's lease.
        Expired = "expired",
    }
}

words! {
    /// What an entry of a row's recent runs records.
    Outcome {
        /// A pass of a slow row, or a firing of a schedule, succeeded.
        Succeeded = "succeeded",
        /// A pass or a constructor failed.
        Failed = "failed",
        /// A streak of failures ended.
        Recovered = "recovered",
        /// A pass or a constructor became overlong.
        Stuck = "stuck",
    }
}

words! {
    /// Where unanswered mail is.
    MailState {
        /// It is in the mailbox, or a pass is handling it.
        Waiting = "waiting",
        /// It is not due yet.
        Delayed = "delayed",
        /// The worker refused it, or could not read it.
        SetAside = "set_aside",
    }
}

words! {
    /// How bad a [`Finding`](super::Finding) or a whole [`Verdict`](super::Verdict) is.
    Level {
        /// Nothing is wrong.
        Ok = "ok",
        /// It is worth knowing, but is meant to be so, is within the grace, or should mend by itself.
        Warning = "warning",
        /// Work is not being done. `pgfleet check` fails.
        Problem = "problem",
    }
}

words! {
    /// The cause that a [`Finding`](super::Finding) is about.
    Trouble {
        /// No row is of the kind, or in the scope, that was to be checked.
        NoRowMatches = "no_row_matches",
        /// Replicas die one after another.
        CrashLoop = "crash_loop",
        /// No replica is live.
        ReplicasStopped = "replicas_stopped",
        /// Replicas have missed a renewal, and their leases have yet to expire.
        ReplicasSilent = "replicas_silent",
        /// Every live replica is draining.
        ReplicasDraining = "replicas_draining",
        /// A manager row is suspended, so the replicas of its scope stand by.
        ManagerSuspended = "manager_suspended",
        /// Passes or constructors are overlong.
        Stuck = "stuck",
        /// Rows are failing.
        Failing = "failing",
        /// Rows wait, as no other live replica runs their kind in their scope.
        NoReplica = "no_replica",
        /// Rows wait for a replica with their labels.
        MissingLabels = "missing_labels",
        /// Rows wait, as every replica that could run them stands by.
        Standby = "standby",
        /// Rows fit under no replica's ceiling.
        NoRoom = "no_room",
        /// Rows wait for a replica that can take them.
        Pending = "pending",
        /// Mail, or rows of a cursor's table, were set aside.
        SetAside = "set_aside",
        /// Rows fail on some replicas, and work elsewhere.
        ReplicasSick = "replicas_sick",
        /// A shared limit is paused.
        LimitPaused = "limit_paused",
    }
}
