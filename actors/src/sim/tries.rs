//! Counting the tries at mail, and giving up on it.

use super::listing::Change;
use super::mail::{State, StoredMail};
use super::tables::Tables;
use super::{Holding, Step};
use crate::model::Token;
use crate::store::{Answer, MOST_SET_ASIDE, Tries, TryNote};

impl Tables {
    /// Returns whether it gave up on mail.
    pub(super) fn note_try(&mut self, token: Token, note: &TryNote) -> bool {
        if !self.honours(token) {
            return false;
        }
        let row = self.claims[&token].holding.row;
        let (id, failures, give_up) = match note {
            TryNote::Failed { mail, failures, give_up } => (*mail, *failures, give_up),
            TryNote::UnderWay(mail) => {
                self.mail.under_way.insert(token, mail.clone());
                return false;
            }
        };
        let was_given_up = |StoredMail { state, tries, .. }: &StoredMail| {
            matches!(state, State::SetAside(_)) && tries.failures + tries.crashes > 0
        };
        let given_up = self.mail_of(row).filter(|(_, mail)| was_given_up(mail)).count();
        let mail = self.mail.mail.get_mut(&(row, id)).filter(|mail| mail.state == State::Waiting);
        let Some(mail) = mail else { return false };
        mail.tries.failures = failures;
        let has_room = mail.ask.is_some() || given_up < MOST_SET_ASIDE as usize;
        let Some(reason) = give_up.clone().filter(|_| has_room) else { return false };
        self.answer_mail(token, id, &Answer::Refusal(reason));
        self.announce(Change::Mail { row, id: None, is_ask: false });
        true
    }

    /// For a claim that has just ended in this way.
    pub(super) fn end_tries(&mut self, claim: &Holding, step: Step) {
        let under_way = self.mail.under_way.remove(&claim.token).unwrap_or_default();
        if !matches!(step, Step::Expired | Step::SessionClosed) || claim.slot != Some(0) {
            return;
        }
        let own = self.mail.mail.iter_mut().filter(|((row, _), _)| *row == claim.row);
        for ((_, id), StoredMail { tries, state, .. }) in own {
            let counts = under_way.contains(id) && (tries.crashes == 0 || under_way.len() == 1);
            let crashes = tries.crashes + u32::from(*state == State::Waiting && counts);
            *tries = Tries { crashes, follows_crash: true, ..*tries };
        }
    }
}
