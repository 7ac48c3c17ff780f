//! Delayed mail, timers that are replaced and cancelled, and mail that is sent again with its key.

use pgfleet_actors::messages::{Ask, CancelTimer, Tell};
use tokio::time::Instant;

use super::chaos::{Fleet, KINDS};
use super::life::CART;
use crate::support::millis;

impl Fleet<'_> {
    /// Half of it goes to on-demand rows, whether or not they are there.
    pub fn set_or_cancel_timer(&mut self) {
        // Few rows and names, so that timers meet.
        let n = self.dice.below(self.rows.min(KINDS.len()));
        let (kind, key) = match self.dice.one_in(2) {
            true => (CART, self.random_cart()),
            false => (KINDS[n], n.to_string()),
        };
        let (mail, name) = (
            self.passes.mail.clone(),
            self.dice.pick(&[Some("a"), Some("a"), Some("a"), Some("b"), None]),
        );
        if let Some(name) = name.filter(|_| self.dice.one_in(3)) {
            self.note("cancellations", (&key, name));
            let found = self.w.db.apply(CancelTimer::new(kind, &key, name));
            let row = self.lives.id(&key);
            let was_owed = row.is_some_and(|row| mail.end_timer(row, name, "timers cancelled"));
            assert!(
                !was_owed || found == Ok(1),
                "the timer {name} of {key} was not found: {found:?}"
            );
            return;
        }
        let longest = self.dice.pick(&[millis(0), millis(20), self.ttl / 3, self.ttl * 2]);
        let (delay, body) = (self.dice.up_to(longest), mail.new_body(None, Vec::new(), true));
        self.note("sendings of delayed mail", (&key, name, delay, body));
        let tell = name.into_iter().fold(Tell::new(kind, &key, body).after(delay), Tell::timer);
        if self.w.db.apply(tell).is_ok() {
            self.follow_lives();
            let row = self.lives.id(&key).expect("it has taken mail");
            mail.note_delayed(body, row, name, Instant::now() + delay);
        }
    }

    /// Sends a new message with a key, or an earlier one again, through any replica and its faults.
    pub fn send_with_key(&mut self) {
        let mail = self.passes.mail.clone();
        if self.keyed.is_empty() || self.dice.one_in(3) {
            let new = (self.random_cart(), mail.new_keyed_body(), self.dice.one_in(2));
            self.keyed.push(new);
        }
        let (cart, body, is_ask) = self.dice.pick(&self.keyed);
        self.note("sendings with a key", (&cart, body, is_ask));
        mail.note_repeat(body);
        let replica = &self.seats[self.dice.below(self.seats.len())].replica;
        if is_ask {
            let ask = Ask::new(CART, cart, body).timeout(millis(1) + self.dice.up_to(self.ttl));
            tokio::spawn(
                mail.await_reply(body, replica.ask(ask.idempotency_key(body.to_string()))),
            );
        } else {
            let stored =
                replica.manager.send(Tell::new(CART, cart, body).idempotency_key(body.to_string()));
            tokio::spawn(async move {
                if let Ok(Ok(_)) = stored.await {
                    mail.note_stored(body);
                }
            });
        }
    }
}
