//! What came of an action.

use serde::{Deserialize, Serialize};

use super::{Action, Verb};
use crate::ui::place::{Place, href};

/// It travels in the address, so it is one of these words and no free text.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Done {
    Suspended,
    Resumed,
    Woken,
    Fired,
    Moving,
    Draining,
    Changed,
    Rewound,
    BroughtBack,
    SetAside,
    Resent,
    Dropped,
    /// The same form came again, long after a double click would have.
    Repeated,
}

impl Done {
    pub fn of(action: &Action) -> Self {
        let Action::Row(verb, ..) = action else { return Self::Draining };
        match verb {
            Verb::Suspend => Self::Suspended,
            Verb::Resume => Self::Resumed,
            Verb::Wake => Self::Woken,
            Verb::Fire => Self::Fired,
            Verb::Move => Self::Moving,
            Verb::Change => Self::Changed,
            Verb::Rewind => Self::Rewound,
            Verb::BringBack => Self::BroughtBack,
            Verb::SetAside => Self::SetAside,
            Verb::Resend => Self::Resent,
            Verb::Drop => Self::Dropped,
        }
    }

    pub fn href(self, place: &Place) -> String {
        let (page, notice) = (place.href(), href("", &[("done", self)]));
        if page.contains('?') { page + &notice.replace('?', "&") } else { page + &notice }
    }

    pub fn sentence(self) -> &'static str {
        match self {
            Self::Suspended => "Suspended. Its holders have been told to stop it.",
            Self::Resumed => "Resumed.",
            Self::Woken => "Woken. It ticks as soon as it is free to.",
            Self::Fired => "Asked to fire. The run shows below once it has ended.",
            Self::Moving => "Asked to move. Its holder hands it over after the current pass.",
            Self::Draining => "Told to drain. It hands its rows over, and claims no more.",
            Self::Changed => "Saved.",
            Self::Rewound => {
                "Rewound. Any of those rows that the cursor had passed are delivered again."
            }
            Self::BroughtBack => "Brought back. It goes on from where it was.",
            Self::SetAside => "Set aside. The row goes on without it at its next tick.",
            Self::Resent => {
                "Sent again. What is refused again, or found no room in the mailbox, shows below."
            }
            Self::Dropped => "Dropped.",
            Self::Repeated => "That form had been sent already, so nothing more was done.",
        }
    }
}
