//! The checkpoint and the answers to mail, which wait in memory and travel with the commit.
//!
//! A rollback to a savepoint must undo them, as it does any write. So before the pass can send one, the
//! transaction gets a numbered *marker* for what waits. Markers are kept in a local setting, which
//! Postgres rolls back with the savepoint, and a write counts only if its marker is still there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pgfleet_actors::store::MailId;
use pgfleet_actors::worker::mail::Taken;

use super::wire::Message;
use crate::Error;
use crate::pg::{Params, Value};

/// Selects the markers that stand.
pub(super) const READ_MARKERS: &str = "SELECT pg_catalog.current_setting('pgfleet.markers', true)";

/// The most that the replies in one transaction may add up to. Postgres takes no message over 1 GiB.
const MOST_REPLY_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Pending {
    /// How many markers were sent. What is added next belongs to the marker of this number.
    markers: u32,
    has_unmarked: bool,
    /// By marker. The last one is saved.
    checkpoints: BTreeMap<u32, Arc<str>>,
    answers: BTreeMap<MailId, Answer>,
    reply_bytes: usize,
    /// A second answer to some mail, which fails the commit.
    repeat: Option<Answer>,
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

    pub(super) fn set_checkpoint(&mut self, json: Arc<str>) {
        self.checkpoints.insert(self.markers, json);
        self.has_unmarked = true;
    }

    pub(super) fn has_answer(&self, mail: &Taken) -> bool {
        self.answers.contains_key(&mail.id)
    }

    pub(super) fn answer(&mut self, mail: &Taken, reply: Arc<str>) -> Result<(), Error> {
        if self.reply_bytes + reply.len() > MOST_REPLY_BYTES {
            let why =
                "the replies in this transaction would pass 256 MiB; answer fewer mails in each";
            return Err(Error::Invalid(why.into()));
        }
        self.has_unmarked = true;
        let answer = Answer { marker: self.markers, mail: mail.clone(), reply };
        if self.has_answer(mail) || mail.is_answered() {
            self.repeat.get_or_insert(answer);
            return Err(Error::AlreadyAnswered);
        }
        self.reply_bytes += answer.reply.len();
        self.answers.insert(mail.id, answer);
        Ok(())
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

    /// The arguments of the SQL function `_commit` from `expected` to `replies`, and a message to send first.
    pub(super) fn arguments(&self, expected: Option<&str>) -> (Option<Message>, String) {
        let mut values = Values::default();
        let expected = values.json("expected", expected);
        let checkpoint = values.json("checkpoint", self.checkpoint().as_deref());
        let ids: Vec<_> = self.answered().map(|mail| mail.id.0.to_string()).collect();
        let ids = if ids.is_empty() { "NULL".into() } else { format!("'{{{}}}'", ids.join(",")) };
        let replies = values.replies(self.all_answers().map(|answer| &*answer.reply).collect());
        (values.into_message(), format!("{expected}, {checkpoint}, {ids}, {replies}"))
    }
}

/// Puts JSON into the commit's message, which can have no parameters.
///
/// Postgres and sqlx log the text of a statement that fails or is slow, and a string may be a secret.
/// So JSON with a string in it is sent ahead as a parameter, and waits in a local setting.
#[derive(Default)]
struct Values {
    settings: Vec<String>,
    params: Params,
}

impl Values {
    fn json(&mut self, name: &str, json: Option<&str>) -> String {
        match json {
            None => "NULL".into(),
            Some(json) => self.value(name, json.into(), json.contains('"'), "jsonb"),
        }
    }

    fn replies(&mut self, replies: Vec<&str>) -> String {
        if replies.iter().all(|reply| *reply == "null") {
            return "NULL".into();
        }
        let element = |reply: &&str| reply.replace('\\', r"\\").replace('"', "\\\"");
        let array =
            format!("{{\"{}\"}}", replies.iter().map(element).collect::<Vec<_>>().join("\",\""));
        self.value("replies", array, replies.iter().any(|reply| reply.contains('"')), "jsonb[]")
    }

    /// JSON without a string has neither an apostrophe nor a backslash.
    fn value(&mut self, name: &str, text: String, has_string: bool, of_type: &str) -> String {
        if !has_string {
            return format!("'{text}'");
        }
        let param = self.params.push(Value::Text(Some(text)));
        self.settings
            .push(format!("pg_catalog.set_config('pgfleet.{name}', {param}, true) IS NULL"));
        format!("pg_catalog.current_setting('pgfleet.{name}')::pg_catalog.{of_type}")
    }

    fn into_message(self) -> Option<Message> {
        let sql = format!("SELECT WHERE {}", self.settings.join(" OR "));
        (!self.settings.is_empty()).then_some(Message { sql, params: self.params })
    }
}
