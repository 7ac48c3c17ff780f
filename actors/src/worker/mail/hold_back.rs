//! Keeps mail from a pass that is still handling earlier mail, where the two must not be handled together.

use std::time::Duration;

use tokio::time::Instant;

/// A pass may be keeping the earlier mail until this one comes, so it gets it after this long.
const LONGEST: Duration = Duration::from_secs(5);

/// Whether the next mail is being held back.
#[derive(Default)]
pub(super) struct HoldBack {
    is_on: bool,
    /// It lasts through passes that succeed and answer nothing.
    since: Option<Instant>,
}

/// How far a pass is with the mail that it has taken.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Handling {
    Nothing,
    Mail,
    MailInTransaction,
}

impl HoldBack {
    /// Whether the pass gets no mail for now. `comes_alone` is about the next mail, if that was read.
    pub(super) fn applies(&mut self, comes_alone: bool, handling: impl Fn() -> Handling) -> bool {
        if self.is_on || comes_alone {
            let (handling, now) = (handling(), Instant::now());
            self.since = (handling != Handling::Nothing).then(|| self.since.unwrap_or(now));
            self.is_on = handling == Handling::MailInTransaction
                || self.since.is_some_and(|since| now < since + LONGEST);
        }
        self.is_on
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_on
    }

    /// When it ends by itself.
    pub(super) fn ends_at(&self) -> Option<Instant> {
        self.since.map(|since| since + LONGEST).filter(|&end| self.is_on && end > Instant::now())
    }

    /// Gives the pass its full time again, as it has answered mail or failed.
    pub(super) fn restart(&mut self) {
        self.since = None;
    }

    /// Returns when the next pass would get the mail.
    pub(super) fn end_pass(&mut self) -> Option<Instant> {
        let ends_at = self.ends_at();
        self.is_on = false;
        ends_at
    }
}
