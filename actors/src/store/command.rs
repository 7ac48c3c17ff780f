//! The changes to rows that control messages ask of the store.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::Outgoing;
use crate::Error;
use crate::model::{
    Labels, MANAGER_KIND, Target, Terms, check_key, check_kind, check_labels, check_limit_name,
    check_name, check_period, check_scope, check_target, check_terms, check_text, check_weight,
};

/// One change to the table of rows, made in one transaction.
#[derive(Clone, Debug)]
pub enum Command {
    /// Creates rows or takes them back from retirement, and sets the fields that they name.
    Declare {
        /// The rows.
        rows: Vec<Declaration>,
        /// Also retires every other row of this kind.
        exactly: Option<String>,
    },
    /// Acts on rows that exist.
    Act(Selection, Action),
    /// Asks a row's holder to give it to another replica.
    Move {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
        /// The name of that replica. With none, the store picks the one with the lowest load.
        to: Option<String>,
    },
    /// Puts mail in a row's mailbox.
    Tell(Arc<Outgoing>),
    /// Cancels a row's timer, if it has one of this name.
    CancelTimer {
        /// The row's kind.
        kind: String,
        /// The row's key.
        key: String,
        /// The timer's name.
        timer: String,
    },
    /// Takes a cursor and all its shards back.
    Rewind {
        /// The cursor's kind.
        kind: String,
        /// Its key, or what its shards' keys begin with.
        name: String,
        /// The rows above this id come again. With none, all do.
        after_id: Option<i64>,
        /// Goes on even if some of those rows were deleted.
        despite_pruning: bool,
    },
    /// Sets a shared limit.
    Limit {
        /// Its name.
        name: String,
        /// With none, it is removed.
        terms: Option<Terms>,
    },
}

/// A row to create or update. A field that is `None` keeps its value, or takes its default.
#[derive(Clone, Debug)]
pub struct Declaration {
    /// The row's kind.
    pub kind: String,
    /// The row's key.
    pub key: String,
    /// The row's scope.
    pub scope: Option<String>,
    /// The row's `poll_rate`.
    pub poll_rate: Option<Duration>,
    /// The row's target.
    pub target: Option<Target>,
    /// The labels that the row's holder must have.
    pub requires: Option<Labels>,
    /// The row's weight.
    pub weight: Option<u32>,
    /// The row's config as JSON, or why it could not be serialized.
    pub config: Result<Option<String>, String>,
    /// Leaves an existing row as it is.
    pub if_absent: bool,
}

/// One row, or all of a kind.
#[derive(Clone, Debug)]
pub struct Selection {
    /// The kind.
    pub kind: String,
    /// The key; `None` selects the whole kind.
    pub key: Option<String>,
    /// A named row that does not exist is an error.
    pub must_exist: bool,
}

/// What to do with the selected rows.
#[derive(Clone, Debug)]
pub enum Action {
    /// Delete them, and those that are retired.
    Remove,
    /// Retire them, apart from manager rows and on-demand rows that have mail.
    Retire,
    /// Suspend them, with this reason. Only a named row has an earlier reason replaced.
    Suspend(Option<String>),
    /// Resume them; if a reason is given, only those suspended for it.
    Resume(Option<String>),
    /// Set their `poll_rate`.
    SetPollRate(Duration),
    /// Set their target.
    SetTarget(Target),
    /// Give each an extra tick.
    Wake,
    /// Give each an extra firing, and wake it. A named row must be a schedule with room for the
    /// request. Of a whole kind, other rows are passed over, unless none is a schedule. A row that
    /// knows this idempotency key counts, and gets no other firing.
    Fire(Option<String>),
    /// Withdraw the requested firings of each, and wake those that had any. It counts the requests.
    WithdrawFirings,
}

impl Command {
    /// About how much memory its text takes.
    pub(crate) fn bytes(&self) -> usize {
        let of_row = |row: &Declaration| {
            let config = row.config.as_ref().ok().and_then(Option::as_ref);
            size_of::<Declaration>() + row.key.len() + config.map_or(0, String::len)
        };
        match self {
            Self::Declare { rows, .. } => rows.iter().map(of_row).sum(),
            Self::Act(_, Action::Suspend(Some(reason)) | Action::Resume(Some(reason))) => {
                reason.len()
            }
            Self::Act(..)
            | Self::Move { .. }
            | Self::CancelTimer { .. }
            | Self::Rewind { .. }
            | Self::Limit { .. } => 0,
            Self::Tell(mail) => mail.bytes(),
        }
    }

    /// Refuses values that are past a limit, naming the row.
    pub fn check(&self) -> Result<(), Error> {
        match self {
            Self::Declare { rows, exactly } => {
                if let Some(kind) = exactly {
                    check_kind(kind).map_err(|why| refusal(kind, None, &why))?;
                }
                let mut seen = BTreeSet::new();
                rows.iter().try_for_each(|row| {
                    let checked = if exactly.as_ref().is_some_and(|kind| *kind != row.kind) {
                        Err("it is not of the kind whose keys are being declared".into())
                    } else if !seen.insert((&row.kind, &row.key)) {
                        Err("it is declared twice in one message".into())
                    } else {
                        row.check()
                    };
                    checked.map_err(|why| refusal(&row.kind, Some(&row.key), &why))
                })
            }
            Self::Act(Selection { kind, key, .. }, action) => check_kind(kind)
                .and_then(|()| key.as_deref().map_or(Ok(()), check_key))
                .and_then(|()| action.check())
                .map_err(|why| refusal(kind, key.as_deref(), &why)),
            Self::Move { kind, key, to } => check_kind(kind)
                .and_then(|()| check_key(key))
                .and_then(|()| check_text("the replica's name", to.as_deref().unwrap_or(""), 512))
                .map_err(|why| refusal(kind, Some(key), &why)),
            Self::Tell(mail) => mail.check(),
            Self::Limit { name, terms } => {
                check_limit_name(name).map_err(Error::Invalid)?;
                terms
                    .map_or(Ok(()), check_terms)
                    .map_err(|why| Error::Invalid(format!("limit {name:?}: {why}")))
            }
            Self::Rewind { kind, name, .. } => {
                check_kind(kind).and(check_key(name)).map_err(|why| refusal(kind, Some(name), &why))
            }
            Self::CancelTimer { kind, key, timer } => (check_kind(kind).and(check_key(key)))
                .and(check_name("the timer's name", Some(timer)))
                .map_err(|why| refusal(kind, Some(key), &why)),
        }
    }
}

impl Declaration {
    fn check(&self) -> Result<(), String> {
        check_kind(&self.kind)?;
        check_key(&self.key)?;
        if self.kind == MANAGER_KIND && self.target.is_none() {
            return Err("a manager row is declared with its target".into());
        }
        self.scope.as_deref().map_or(Ok(()), check_scope)?;
        self.poll_rate.map_or(Ok(()), |rate| check_period("poll_rate", rate))?;
        self.target.map_or(Ok(()), check_target)?;
        self.requires.as_ref().map_or(Ok(()), |labels| check_labels("requires", labels))?;
        self.weight.map_or(Ok(()), check_weight)?;
        if self.kind == MANAGER_KIND && self.requires.as_ref().is_some_and(|all| !all.is_empty()) {
            return Err("a manager row cannot require labels".into());
        }
        match &self.config {
            Err(why) => Err(format!("config does not serialize to JSON: {why}")),
            Ok(Some(json)) if json.len() > 1 << 20 => {
                Err(format!("config is {} bytes long; the limit is 1 MiB", json.len()))
            }
            Ok(_) => Ok(()),
        }
    }
}

impl Action {
    fn check(&self) -> Result<(), String> {
        match self {
            Self::Suspend(Some(reason)) | Self::Resume(Some(reason)) => {
                check_text("the reason", reason, usize::MAX)
            }
            Self::Fire(key) => check_name("the idempotency key", key.as_deref()),
            Self::SetPollRate(rate) => check_period("poll_rate", *rate),
            Self::SetTarget(target) => check_target(*target),
            _ => Ok(()),
        }
    }
}

pub(crate) fn refusal(kind: &str, key: Option<&str>, why: &str) -> Error {
    // The name may itself be what is too long.
    let short = |text: &str| text.chars().take(80).collect::<String>();
    Error::Invalid(match key {
        Some(key) => format!("row {:?} of kind {:?}: {why}", short(key), short(kind)),
        None => format!("kind {:?}: {why}", short(kind)),
    })
}
