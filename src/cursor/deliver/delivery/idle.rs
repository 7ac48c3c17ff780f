//! Whether an idle cursor can go by the poll that its table's cursors share.

use tokio::time::Instant;

use super::Delivery;
use crate::Tick;
use crate::cursor::checkpoint::position::Position;
use crate::cursor::deliver::poll::Round;
use crate::cursor::restore::copies;

/// What the look that the table's cursors share says to a tick.
pub(crate) enum SharedLook {
    /// The cursor has nothing to do.
    NoNews,
    /// The cursor must list its rows. If it catches up, that holds for this round.
    MayHaveNews(Option<Round>),
}

impl Delivery {
    /// A tick that was asked for never goes by an earlier look.
    pub(crate) async fn shared_look(&mut self, tick: &Tick) -> SharedLook {
        let may_rest =
            tick.claim.context.claim().is_regular_tick() && self.waits_only_for_new_rows();
        let Some(watch) = &mut self.watch else { return SharedLook::MayHaveNews(None) };
        let caught_up_in = watch.caught_up_in.take();
        if !may_rest {
            return SharedLook::MayHaveNews(caught_up_in);
        }
        match watch.round(&self.source, tick).await {
            round @ Some(_) if round == caught_up_in => {
                self.audit.earn(watch.share());
                if self.audit.is_due() {
                    self.only_audits = true;
                    return SharedLook::MayHaveNews(round);
                }
                watch.caught_up_in = round;
                SharedLook::NoNews
            }
            round => SharedLook::MayHaveNews(round),
        }
    }

    pub(crate) fn note_caught_up(&mut self, round: Option<Round>) {
        if let Some(watch) = &mut self.watch {
            watch.caught_up_in = round;
        }
    }

    /// Whether a listing that found no row would also change nothing that has to be stored.
    fn waits_only_for_new_rows(&self) -> bool {
        let is_catching_up = self.strays.is_some()
            || !self.position.inherited.is_empty()
            || copies::any_ahead(&self.position);
        let should_note_growth = self.may_have_grown && self.idle_save_at <= Instant::now();
        self.is_between_windows() && !is_catching_up && !should_note_growth
    }

    pub(super) fn is_between_windows(&self) -> bool {
        let Position { seen, window, .. } = &self.position;
        seen.is_some() && window.is_none() && self.backlog.is_none() && self.ceiling.is_none()
    }
}
