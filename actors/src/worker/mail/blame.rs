//! Puts a pass's failure down to the mail or the cursor's rows that it was handling.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Mailbox;
use super::taken::storable_reason;
use crate::Fault;
use crate::store::{MOST_SET_ASIDE, MailRange, TryNote};
use crate::worker::{HeldClaim, WorkerContext};

/// In an error, this comes before the number of tries.
const TRY: &str = "; that was try ";

/// The rows of a table that a cursor's handler has been given.
#[derive(Clone, Debug)]
pub struct RowsInHand {
    /// The table's name.
    pub table: Arc<str>,
    /// The lowest id.
    pub first_id: i64,
    /// How many ids.
    pub count: usize,
    /// The earlier tries that failed, or that killed their holders.
    pub earlier_tries: u32,
    /// Whether the pass has spent its time on nothing else.
    pub have_had_all_time: bool,
    /// Whether they were given to the handler, which those that kill holders are not.
    pub are_tried: bool,
}

/// A failure that was put down to something.
pub struct Blame {
    /// The error, with what it was put down to.
    pub message: String,
    /// Ends when the try has been counted. That happens whether or not this is awaited.
    pub stored: BoxFuture<'static, ()>,
}

/// Counts the try, or has a batch come one at a time. It is `None` if the pass was handling nothing.
pub fn blame(context: &WorkerContext, cause: &str, fault: Fault) -> Option<Blame> {
    let held = context.claim();
    if held.mailbox.is_unused() {
        return None;
    }
    let named = |message| Some(Blame { message, stored: async {}.boxed() });
    let limit = held.mailbox.client.set_aside_after(&held.kind);
    let mut state = held.mailbox.state();
    if let Some(rows) = state.suspects.rows.take() {
        let counts = fault == Fault::Own || fault == Fault::TimeOut && rows.have_had_all_time;
        state.suspects.timed_out_rows = (counts && fault == Fault::TimeOut).then(|| rows.clone());
        let RowsInHand { table, first_id: id, earlier_tries, .. } = &rows;
        let tries = counts.then_some(earlier_tries.saturating_add(rows.are_tried.into()));
        let limit = limit.filter(|_| rows.are_tried);
        return named(match rows.count {
            1 => describe(held, cause, (&format!("row {id} of {table}"), *id), tries, limit),
            _ => cause.to_owned(),
        });
    }
    // A pass that was cut off after other mail, or after a wait, has not given this mail all its time.
    let counts = fault == Fault::Own
        || fault == Fault::TimeOut && !state.has_answered && !state.suspects.has_waited_long;
    let in_hand = state.mail_to_blame();
    let (&(id, sent_as, tries), &(last, ..)) = in_hand.first().zip(in_hand.last())?;
    if state.suspects.has_had_several && state.suspects.blocking.is_none() {
        // Mail that always meets a statement's time-out must be named too.
        if counts || held.failures.load(Relaxed) > 0 {
            state.suspects.add(MailRange { first: id, last });
        }
        return named(format!(
            "{cause}; the pass had a batch, which is unanswered from mail {} on",
            sent_as.0
        ));
    }
    let failures = tries.failures.saturating_add((!tries.kill_holders()).into());
    let total = counts.then_some(failures.saturating_add(tries.crashes));
    let message = describe(
        held,
        cause,
        (&format!("mail {}", sent_as.0), sent_as.0),
        total,
        limit.filter(|_| tries.crashes == 0),
    );
    if !counts {
        return named(message);
    }
    state.suspects.add(id.into());
    let gives_up = limit.is_some_and(|limit| failures >= limit || tries.kill_holders());
    let give_up = gives_up.then(|| storable_reason(cause));
    let note = TryNote::Failed { mail: id, failures, give_up };
    let stored = held.mailbox.client.note(held.token, note, Some((context.clone(), sent_as)));
    Some(Blame { message, stored: stored.map(drop).boxed() })
}

fn describe(
    held: &HeldClaim,
    cause: &str,
    (what, id): (&str, i64),
    tries: Option<u32>,
    limit: Option<u32>,
) -> String {
    let tried = tries.map_or(format!("; that was at {what}"), |n| format!("{TRY}{n} at {what}"));
    let bound = match tries.zip(limit).is_some_and(|(tries, limit)| tries > limit) {
        true => format!("; a row sets at most {MOST_SET_ASIDE} aside by itself"),
        false => String::new(),
    };
    let has_dash = held.kind.starts_with('-') || held.key.starts_with('-') || id < 0;
    let (dashes, kind, key) =
        (if has_dash { "-- " } else { "" }, shell_word(&held.kind), shell_word(&held.key));
    format!(
        "{cause}{tried}{bound}; to go on without it, run: pgfleet mail set-aside {dashes}{kind} {key} {id}"
    )
}

/// The error without the part that changes with each try.
pub(crate) fn without_tries(error: &str) -> &str {
    error.rsplit_once(TRY).map_or(error, |(cause, _)| cause)
}

/// The text as one word for a shell, with no control character in it.
fn shell_word(text: &str) -> String {
    if !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-_./:@".contains(c)) {
        text.to_owned()
    } else if !text.contains(char::is_control) {
        format!("'{}'", text.replace('\'', r"'\''"))
    } else {
        let escaped = text.bytes().map(|byte| format!("\\x{byte:02x}"));
        format!("$'{}'", escaped.collect::<String>())
    }
}

impl Mailbox {
    /// Says what a cursor's handler has, until the next call or the end of the pass.
    pub fn set_rows_in_hand(&self, rows: Option<RowsInHand>) {
        self.state().suspects.rows = rows;
    }

    /// The rows on which the claim's last worker timed out, once.
    pub fn take_timed_out_rows(&self) -> Option<RowsInHand> {
        self.state().suspects.timed_out_rows.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_key_is_one_word_for_a_shell() {
        let words = ["balances/0", "", "it's $(x)", "a\n"].map(shell_word);
        assert_eq!(words, ["balances/0", "''", r"'it'\''s $(x)'", r"$'\x61\x0a'"]);
    }
}
