//! Makes the control messages about one row take effect in the order in which they arrived.
//!
//! A message waits for the last earlier one about each of its rows, and for no other. That one has
//! waited for those before it, since a message keeps its place even if its caller has given up.
//! Mail waits for earlier mail only until that is in the sender's queue, which keeps the order from there on.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::Error;
use crate::store::command::Command;

/// The least time between two warnings of dropped messages.
const WARNING_GAP: Duration = Duration::from_secs(60);

/// The messages that have arrived and are not yet stored.
#[derive(Clone, Default)]
pub(super) struct PendingMessages(Rc<RefCell<Pending>>);

#[derive(Default)]
struct Pending {
    next_number: u64,
    /// By the message's number. The value says whether mail may follow it. Dropping a sender tells
    /// those who wait that the message is done.
    messages: BTreeMap<u64, watch::Sender<bool>>,
    kinds: BTreeMap<String, Latest>,
    /// The pending messages but asks, those that an outage has failed during the shutdown, and those
    /// that were dropped with no caller to tell.
    unconfirmed: usize,
    is_shutting_down: bool,
    last_warned_at: Option<Instant>,
}

/// The numbers of the latest pending messages about one kind.
#[derive(Default)]
struct Latest {
    whole_kind: Option<u64>,
    /// Only those that came after `whole_kind`.
    keys: BTreeMap<String, u64>,
}

/// The kinds and keys that a command is about. No key stands for the whole kind.
fn subjects(command: &Command) -> impl Iterator<Item = (&str, Option<&str>)> {
    let (single, rows) = match command {
        Command::Act(selection, _) => (Some((&*selection.kind, selection.key.as_deref())), &[][..]),
        Command::Move { kind, key, .. } | Command::CancelTimer { kind, key, .. } => {
            (Some((&**kind, Some(&**key))), &[][..])
        }
        // No row has an empty kind.
        Command::Limit { name, .. } => (Some(("", Some(&**name))), &[][..]),
        Command::Tell(mail) => (Some((&*mail.kind, Some(&*mail.key))), &[][..]),
        Command::Declare { exactly: Some(kind), .. } | Command::Rewind { kind, .. } => {
            (Some((&**kind, None)), &[][..])
        }
        Command::Declare { rows, exactly: None } => (None, &rows[..]),
    };
    single.into_iter().chain(rows.iter().map(|row| (&*row.kind, Some(&*row.key))))
}

impl PendingMessages {
    /// Gives a command its place, behind those that have arrived so far.
    pub(super) fn enter(&self, command: Command, is_ask: bool) -> Place {
        let mut pending = self.0.borrow_mut();
        let (number, earlier) = pending.enter(&command);
        pending.unconfirmed += usize::from(!is_ask);
        Place { pending: self.0.clone(), number, command, is_ask, earlier }
    }

    pub(super) fn begin_shutdown(&self) {
        self.0.borrow_mut().is_shutting_down = true;
    }

    /// Takes in the failure of a message that was sent with `do_send`.
    pub(super) fn note_unheard(&self, error: &Error) {
        let mut pending = self.0.borrow_mut();
        let was_turned_away = matches!(error, Error::QueueFull | Error::Stopped);
        if !was_turned_away && !error.is_retryable() {
            return;
        }
        // During a shutdown, one that had a place is counted when it leaves that.
        pending.unconfirmed += usize::from(was_turned_away || !pending.is_shutting_down);
        if pending.last_warned_at.is_none_or(|at| at.elapsed() >= WARNING_GAP) {
            pending.last_warned_at = Some(Instant::now());
            tracing::warn!(%error, "messages that were sent with do_send may be lost");
        }
    }

    /// Waits for the messages that have arrived so far.
    pub(super) fn answered(&self) -> impl Future<Output = ()> + use<> {
        let all = self.0.borrow().messages.values().map(watch::Sender::subscribe).collect();
        wait_for(all, false)
    }

    /// How many messages a shutdown that ends now would leave unconfirmed.
    pub(super) fn unconfirmed(&self) -> usize {
        self.0.borrow().unconfirmed
    }
}

async fn wait_for(messages: Vec<watch::Receiver<bool>>, is_mail: bool) {
    for mut message in messages {
        let _ = message.wait_for(|&mail_may_follow| is_mail && mail_may_follow).await;
    }
}

/// One message's place in the order.
pub(super) struct Place {
    pending: Rc<RefCell<Pending>>,
    number: u64,
    command: Command,
    is_ask: bool,
    earlier: Vec<watch::Receiver<bool>>,
}

impl Place {
    pub(super) fn command(&self) -> &Command {
        &self.command
    }

    pub(super) async fn wait_for_turn(&mut self) {
        wait_for(std::mem::take(&mut self.earlier), matches!(self.command, Command::Tell(_))).await;
    }

    pub(super) fn let_mail_follow(&self) {
        self.pending.borrow().messages.get(&self.number).map(|own| own.send_replace(true));
    }

    pub(super) fn leave(self, outcome: &Result<u64, Error>) {
        let mut pending = self.pending.borrow_mut();
        pending.leave(self.number, &self.command);
        let is_lost = pending.is_shutting_down && outcome.as_ref().is_err_and(Error::is_retryable);
        pending.unconfirmed -= usize::from(!self.is_ask && !is_lost);
    }
}

impl Pending {
    /// Returns the command's number, and the messages that it must wait for.
    fn enter(&mut self, command: &Command) -> (u64, Vec<watch::Receiver<bool>>) {
        let number = self.next_number;
        self.next_number += 1;
        let mut earlier = BTreeSet::new();
        for (kind, key) in subjects(command) {
            let latest = self.kinds.entry(kind.to_owned()).or_default();
            earlier.extend(latest.whole_kind);
            match key {
                Some(key) => earlier.extend(latest.keys.insert(key.to_owned(), number)),
                None => {
                    earlier.extend(std::mem::take(&mut latest.keys).into_values());
                    latest.whole_kind = Some(number);
                }
            }
        }
        let earlier = earlier.iter().filter_map(|number| self.messages.get(number));
        let earlier = earlier.map(watch::Sender::subscribe).collect();
        self.messages.insert(number, watch::Sender::new(false));
        (number, earlier)
    }

    fn leave(&mut self, number: u64, command: &Command) {
        self.messages.remove(&number);
        for (kind, key) in subjects(command) {
            let Some(latest) = self.kinds.get_mut(kind) else { continue };
            latest.whole_kind.take_if(|latest| *latest == number);
            if let Some(key) = key.filter(|key| latest.keys.get(*key) == Some(&number)) {
                latest.keys.remove(key);
            }
            if latest.whole_kind.is_none() && latest.keys.is_empty() {
                self.kinds.remove(kind);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::{Declare, Wake};

    #[test]
    fn nothing_is_kept_of_messages_that_are_done() {
        let many = Declare::many([Declare::new("a", "x"), Declare::new("b", "x")]);
        let commands: [Command; 4] = [
            Wake::new("a", "x").into(),
            many.into(),
            Wake::kind("a").into(),
            Wake::new("a", "y").into(),
        ];
        let mut pending = Pending::default();
        let waits = commands.each_ref().map(|command| pending.enter(command).1.len());
        assert_eq!(waits, [0, 1, 1, 1]);
        (0..).zip(&commands).for_each(|(number, command)| pending.leave(number, command));
        assert!(pending.messages.is_empty() && pending.kinds.is_empty());
    }
}
