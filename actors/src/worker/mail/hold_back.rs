//! Keeps mail from a pass that is still handling earlier mail, where the two must not be handled together.

use std::time::Duration;

use tokio::time::Instant;

/// A pass may be keeping the earlier mail until the next comes, so it gets that after one of these times.
pub(super) const TIMER_HOLD: Duration = Duration::from_secs(5);
pub(super) const SUSPECT_HOLD: Duration = Duration::from_secs(60);

/// Whether the next mail is being held back.
#[derive(Default)]
pub(super) struct HoldBack {
    is_on: bool,
    length: Duration,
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
    /// Whether the pass gets no mail for now. `hold` is for the next mail, if that was read and comes alone.
    pub(super) fn applies(
        &mut self,
        hold: Option<Duration>,
        handling: impl Fn() -> Handling,
    ) -> bool {
        if self.is_on || hold.is_some() {
            self.length = hold.unwrap_or(self.length);
            let (handling, now) = (handling(), Instant::now());
            self.since = (handling != Handling::Nothing).then(|| self.since.unwrap_or(now));
            self.is_on = handling == Handling::MailInTransaction
                || self.since.is_some_and(|since| now < since + self.length);
        }
        self.is_on
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_on
    }

    /// When it ends by itself.
    pub(super) fn ends_at(&self) -> Option<Instant> {
        self.since
            .map(|since| since + self.length)
            .filter(|&end| self.is_on && end > Instant::now())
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
