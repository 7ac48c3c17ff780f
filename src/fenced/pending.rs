//! The checkpoint and the answers to mail, which wait in memory and travel with the commit.
//!
//! A rollback to a savepoint must undo them, as it does any write. So before the pass can send one, the
//! transaction gets a numbered *marker* for what waits. Markers are kept in a local setting, which
//! Postgres rolls back with the savepoint, and a write counts only if its marker is still there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pgfleet_actors::store::MailId;
use pgfleet_actors::worker::mail::{ChangedTimer, Taken};

use super::wire::Message;
use crate::Error;
use crate::pg::Params;

/// Selects the markers that stand.
pub(super) const READ_MARKERS: &str = "SELECT pg_catalog.current_setting('pgfleet.markers', true)";

/// An empty text stands for NULL.
pub(super) const SEND_AHEAD: &str = "SELECT WHERE pg_catalog.set_config('pgfleet.replies', $1, true) IS NULL \
     OR pg_catalog.set_config('pgfleet.expected', $2, true) IS NULL \
     OR pg_catalog.set_config('pgfleet.checkpoint', $3, true) IS NULL";

/// The most that may wait in one transaction. Postgres takes no message over 1 GiB.
const MOST_BYTES: usize = 256 << 20;

/// The longest JSON that may go into a statement's text: any integer of 64 bits.
const LONGEST_INLINE: usize = 20;

#[derive(Default)]
pub(super) struct Pending {
    /// How many markers were sent. What is added next belongs to the marker of this number.
    markers: u32,
    has_unmarked: bool,
    /// By marker. The last one is saved.
    checkpoints: BTreeMap<u32, Arc<str>>,
    answers: BTreeMap<MailId, Answer>,
    /// Of the checkpoints and the replies.
    bytes: usize,
    /// A second answer to some mail, which fails the commit.
    repeat: Option<Answer>,
    /// They are only kept until the transaction ends.
    pub(super) changed_timers: Vec<ChangedTimer>,
}

struct Answer {
    marker: u32,
    mail: Taken,
    reply: Arc<str>,
}

impl Pending {
    pub(super) fn checkpoint(&self) -> Option<Arc<str>> {
        self.checkpoints.values().next_back().cloned()
    }

    pub(super) fn set_checkpoint(&mut self, json: Arc<str>) -> Result<(), String> {
        let replaced = self.checkpoints.get(&self.markers).map_or(0, |last| last.len());
        self.make_room(json.len(), replaced)?;
        self.checkpoints.insert(self.markers, json);
        Ok(())
    }

    fn make_room(&mut self, added: usize, replaced: usize) -> Result<(), String> {
        let bytes = self.bytes - replaced + added;
        if bytes > MOST_BYTES {
            return Err("the checkpoints and replies in this transaction would pass 256 MiB; \
                        save its checkpoint once, and answer fewer mails in it"
                .into());
        }
        (self.bytes, self.has_unmarked) = (bytes, true);
        Ok(())
    }

    pub(super) fn has_answer(&self, mail: &Taken) -> bool {
        self.answers.contains_key(&mail.id)
    }

    pub(super) fn answer(&mut self, mail: &Taken, reply: Arc<str>) -> Result<(), Error> {
        self.make_room(reply.len(), 0).map_err(Error::Invalid)?;
        let answer = Answer { marker: self.markers, mail: mail.clone(), reply };
        if self.has_answer(mail) || mail.is_answered() {
            self.repeat.get_or_insert(answer);
            return Err(Error::AlreadyAnswered);
        }
        self.answers.insert(mail.id, answer);
        Ok(())
    }

    pub(super) fn has_second_answer(&self) -> bool {
        self.repeat.is_some() || self.answered().any(Taken::is_answered)
    }

    fn all_answers(&self) -> impl Iterator<Item = &Answer> {
        self.answers.values().chain(&self.repeat)
    }

    pub(super) fn answered(&self) -> impl Iterator<Item = &Taken> {
        self.all_answers().map(|answer| &answer.mail)
    }

    /// The statement that sets a marker, if anything lacks one. It must be sent, and need not be awaited.
    pub(super) fn take_marker(&mut self) -> Option<String> {
        if !std::mem::take(&mut self.has_unmarked) {
            return None;
        }
        let marker = self.markers;
        self.markers += 1;
        Some(format!(
            "SELECT WHERE pg_catalog.set_config('pgfleet.markers', \
             pg_catalog.concat(pg_catalog.current_setting('pgfleet.markers', true), ' {marker}'), true) IS NULL"
        ))
    }

    pub(super) fn has_markers(&self) -> bool {
        self.markers > 0
    }

    /// Takes the count before [`READ_MARKERS`] is sent, and gives what then forgets the writes whose
    /// markers are not in its answer.
    pub(super) fn forget_undone(&self) -> impl FnOnce(&mut Self, &str) + use<> {
        let sent = self.markers;
        move |this, markers| {
            let standing: BTreeSet<u32> = markers.split(' ').flat_map(str::parse).collect();
            let stands = |marker: u32| marker >= sent || standing.contains(&marker);
            this.checkpoints.retain(|marker, _| stands(*marker));
            this.answers.retain(|_, answer| stands(answer.marker));
            this.repeat.take_if(|answer| !stands(answer.marker));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.checkpoints.is_empty() && self.all_answers().next().is_none()
    }

    /// The arguments of the SQL function `_commit` from `mail_ids` to `is_sent_ahead`, and a message to send first.
    ///
    /// The commit's message can have no parameters. Postgres and sqlx log the text of a statement that fails
    /// or is slow, and JSON may hold a secret. So unless all of it is short and has no string, it is sent
    /// ahead in parameters, and waits in local settings.
    pub(super) fn arguments(&self, expected: Option<&str>) -> (Option<Message>, String) {
        let ids: Vec<_> = self.answered().map(|mail| mail.id.0.to_string()).collect();
        let ids = literal((!ids.is_empty()).then(|| format!("{{{}}}", ids.join(","))).as_deref());
        let replies: Vec<_> = self.all_answers().map(|answer| &*answer.reply).collect();
        let array = replies.iter().any(|reply| *reply != "null").then(|| array_of(&replies));
        let checkpoint = self.checkpoint();
        let values = [array.as_deref(), expected, checkpoint.as_deref()];
        if replies.into_iter().chain(expected).chain(checkpoint.as_deref()).all(is_plain) {
            return (None, format!("{ids}, {}, false", values.map(literal).join(", ")));
        }
        let mut params = Params::default();
        for value in values {
            params.add(value.unwrap_or_default());
        }
        (Some(Message { sql: SEND_AHEAD.into(), params }), format!("{ids}, NULL, NULL, NULL, true"))
    }
}

/// JSON without a string has neither an apostrophe nor a backslash.
fn is_plain(json: &str) -> bool {
    json.len() <= LONGEST_INLINE && !json.contains('"')
}

fn literal(plain: Option<&str>) -> String {
    plain.map_or("NULL".into(), |text| format!("'{text}'"))
}

fn array_of(replies: &[&str]) -> String {
    let element = |reply: &&str| reply.replace('\\', r"\\").replace('"', "\\\"");
    format!("{{\"{}\"}}", replies.iter().map(element).collect::<Vec<_>>().join("\",\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_checkpoints_that_a_savepoint_could_bring_back_count_towards_the_limit() {
        let (mut pending, json) = (Pending::default(), Arc::<str>::from("1".repeat(1 << 20)));
        for _ in 0..256 {
            pending.set_checkpoint(json.clone()).unwrap();
            pending.set_checkpoint(json.clone()).unwrap();
            pending.take_marker().unwrap();
        }
        assert!(pending.set_checkpoint(json).unwrap_err().contains("256 MiB"));
    }
}
