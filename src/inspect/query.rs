//! What a listing asks for: which records, and which page of them.

use std::fmt::Display;
use std::marker::PhantomData;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::filter::Filter;
use super::listing::{Listed, RUNS_BY_TIME, SortKey};
use super::{
    Checkpoint, ClaimChange, ClaimEvent, Cursor, Instance, LimitUse, Mail, MailState, Outcome,
    PageToken, Replica, ReplicaState, RetiredRow, Row, Run, State, WaitReason,
};

/// A type that [`Inspector::list`](super::Inspector::list) can list. Only this crate implements it.
pub trait Record: Listed + Serialize + DeserializeOwned + Send {}

/// A [`Record`] that belongs to one row.
pub trait RowRecord: Record {}

impl Record for Replica {}
impl Record for LimitUse {}

macro_rules! row_records {
    ($($record:ty),+) => { $(impl Record for $record {} impl RowRecord for $record {})+ };
}
row_records!(Row, RetiredRow, Instance, ClaimEvent, Run, Checkpoint, Mail, Cursor);

/// The most records on a page.
const LARGEST_PAGE: u32 = 10_000;

/// Selects records of one type. Each filter narrows it further, and one that is given no words
/// changes nothing.
///
/// | Record | Order |
/// | --- | --- |
/// | [`Row`], [`RetiredRow`], [`Cursor`], [`Instance`], [`Checkpoint`] | kind and key, and then slot |
/// | [`LimitUse`] | name and key |
/// | [`Run`] | kind and key, and then oldest first; or [`latest_first`](Query::latest_first) |
/// | [`Mail`] | kind and key, and then oldest first |
/// | [`ClaimEvent`] | latest first |
/// | [`Replica`] | name |
#[derive(Clone, Debug)]
#[must_use]
pub struct Query<R> {
    pub(super) filter: Filter,
    /// The same conditions, as a survey of all rows takes them.
    pub(super) survey: Survey,
    /// Whether the column that may hold secrets is read.
    pub(super) with_secret: bool,
    pub(super) sort_key: SortKey,
    pub(super) is_descending: bool,
    pub(super) limit: u32,
    pub(super) after: Option<PageToken>,
    record: PhantomData<fn() -> R>,
}

/// The arguments of the SQL function `_find_rows`.
#[derive(Clone, Debug, Default)]
pub(super) struct Survey {
    pub(super) kind: Option<String>,
    pub(super) scope: Option<String>,
    pub(super) search: Option<String>,
    pub(super) replica: Option<String>,
    pub(super) states: Option<String>,
    pub(super) only_stuck: bool,
    pub(super) only_problems: bool,
    /// Whether the query has a condition that these cannot express.
    pub(super) is_incomplete: bool,
}

/// The words with commas between them, if there are any.
fn joined(words: impl IntoIterator<Item: Display>) -> Option<String> {
    let words: Vec<_> = words.into_iter().map(|word| word.to_string()).collect();
    (!words.is_empty()).then(|| words.join(","))
}

impl<R: Record> Default for Query<R> {
    fn default() -> Self {
        Self::new()
    }
}

impl<R: Record> Query<R> {
    /// The first 100 of all such records.
    pub fn new() -> Self {
        Self {
            filter: Filter::default(),
            survey: Survey::default(),
            with_secret: false,
            sort_key: R::SORT_KEY,
            is_descending: R::IS_DESCENDING,
            limit: 100,
            after: None,
            record: PhantomData,
        }
    }

    /// The size of the page. It is brought within 1 to 10,000.
    pub fn limit(mut self, records: u32) -> Self {
        self.limit = records.clamp(1, LARGEST_PAGE);
        self
    }

    /// The page that follows the one which gave this token.
    pub fn after(mut self, token: PageToken) -> Self {
        self.after = Some(token);
        self
    }

    /// Adds a condition, and keeps its value in `place` of the survey. With no place, or one that is
    /// taken, the survey cannot answer the query.
    fn and(
        mut self,
        condition: &str,
        value: Option<String>,
        place: fn(&mut Survey) -> Option<&mut Option<String>>,
    ) -> Self {
        if value.is_some() {
            match place(&mut self.survey) {
                Some(free @ None) => free.clone_from(&value),
                _ => self.survey.is_incomplete = true,
            }
        }
        self.filter = self.filter.and(condition, value);
        self
    }

    fn only(self, condition: &str, value: impl Into<String>) -> Self {
        self.and(condition, Some(value.into()), |_| None)
    }

    fn among(self, column: &str, words: impl IntoIterator<Item: Display>) -> Self {
        self.and(&format!("{column} = ANY (string_to_array(?, ','))"), joined(words), |_| None)
    }

    fn within(self, scope: String) -> Self {
        let scope = Some(scope).filter(|scope| !scope.is_empty());
        self.and("starts_with(scope || '/', ? || '/')", scope, |survey| Some(&mut survey.scope))
    }

    fn no_older_than(self, age: Duration) -> Self {
        let millis = age.min(Duration::from_secs(1000 * 366 * 24 * 3600)).as_millis();
        self.only("at >= now() - ?::interval", format!("{} seconds", millis as f64 / 1000.0))
    }

    fn no_earlier_than(self, time: Timestamp) -> Self {
        self.only("at >= ?::timestamptz", time.max(Timestamp::UNIX_EPOCH).to_string())
    }

    fn with_secret(mut self) -> Self {
        self.with_secret = true;
        self
    }
}

impl<R: RowRecord> Query<R> {
    /// Only rows of this kind.
    pub fn kind(self, kind: impl Into<String>) -> Self {
        self.and("kind = ?", Some(kind.into()), |survey| Some(&mut survey.kind))
    }

    /// Only rows with this key.
    pub fn key(self, key: impl Into<String>) -> Self {
        self.only("key = ?", key)
    }

    /// Only rows whose key begins with this.
    pub fn key_prefix(self, prefix: impl Into<String>) -> Self {
        self.only("starts_with(key, ?)", prefix)
    }

    /// Only rows whose key contains this. The case of the letters A to Z does not matter.
    pub fn search(self, text: impl Into<String>) -> Self {
        let condition = r#"strpos(lower(key), lower(? COLLATE "C")) > 0"#;
        self.and(condition, Some(text.into()), |survey| Some(&mut survey.search))
    }
}

impl Query<Row> {
    /// Only rows in one of these states.
    pub fn states(self, states: impl IntoIterator<Item = State>) -> Self {
        let condition = "state = ANY (string_to_array(?, ','))";
        self.and(condition, joined(states), |survey| Some(&mut survey.states))
    }

    /// Only rows whose pass or constructor is overlong.
    pub fn stuck(mut self) -> Self {
        self.survey.only_stuck = true;
        self.filter = self.filter.and_always("stuck_since IS NOT NULL");
        self
    }

    /// Only rows that are stuck, failing, short or unserved.
    pub fn problems(mut self) -> Self {
        self.survey.only_problems = true;
        let condition = "(state IN ('failing', 'short', 'unserved') OR stuck_since IS NOT NULL)";
        self.filter = self.filter.and_always(condition);
        self
    }

    /// Only rows that wait for a holder for one of these reasons.
    pub fn wait_reasons(self, reasons: impl IntoIterator<Item = WaitReason>) -> Self {
        self.among("wait_reason", reasons)
    }

    /// Only rows in this scope or below it.
    pub fn scope(self, scope: impl Into<String>) -> Self {
        self.within(scope.into())
    }

    /// Only rows that a replica of this name holds.
    pub fn replica(self, name: impl Into<String>) -> Self {
        self.and("? = ANY (holders)", Some(name.into()), |survey| Some(&mut survey.replica))
    }

    /// Reads each row's config too.
    pub fn with_config(self) -> Self {
        self.with_secret()
    }
}

impl Query<Replica> {
    /// Only replicas of this name.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.only("name = ?", name)
    }

    /// Only replicas that run this kind.
    pub fn runs_kind(self, kind: impl Into<String>) -> Self {
        self.only("? = ANY (kinds)", kind)
    }

    /// Only replicas in one of these states.
    pub fn states(self, states: impl IntoIterator<Item = ReplicaState>) -> Self {
        self.among("state", states)
    }

    /// Only replicas in this scope or below it.
    pub fn scope(self, scope: impl Into<String>) -> Self {
        self.within(scope.into())
    }
}

impl Query<LimitUse> {
    /// Only the limit with this name.
    // A second `name` would make `Query::new().name(..)` ambiguous.
    pub fn limit_name(self, name: impl Into<String>) -> Self {
        self.only("name = ?", name)
    }

    /// Only this key. The empty one gives one record for each limit.
    pub fn budget_key(self, key: impl Into<String>) -> Self {
        self.only("key = ?", key)
    }
}

impl Query<Instance> {
    /// Only the claims of replicas of this name.
    pub fn replica(self, name: impl Into<String>) -> Self {
        self.only("replica = ?", name)
    }
}

impl Query<ClaimEvent> {
    /// Only the claims of replicas of this name.
    pub fn replica(self, name: impl Into<String>) -> Self {
        self.only("replica = ?", name)
    }

    /// Only these events.
    pub fn events(self, events: impl IntoIterator<Item = ClaimChange>) -> Self {
        self.among("event", events)
    }

    /// Only this far back.
    pub fn since(self, age: Duration) -> Self {
        self.no_older_than(age)
    }

    /// Only at this time or later.
    pub fn not_before(self, time: Timestamp) -> Self {
        self.no_earlier_than(time)
    }

    /// Lists the oldest first.
    pub fn oldest_first(mut self) -> Self {
        self.is_descending = false;
        self
    }
}

impl Query<Run> {
    /// Only what happened on replicas of this name.
    pub fn replica(self, name: impl Into<String>) -> Self {
        self.only("replica = ?", name)
    }

    /// Lists the latest first, whatever their rows. Each page then reads all that the filters match.
    pub fn latest_first(mut self) -> Self {
        (self.sort_key, self.is_descending) = (RUNS_BY_TIME, true);
        self
    }

    /// Only these outcomes.
    pub fn outcomes(self, outcomes: impl IntoIterator<Item = Outcome>) -> Self {
        self.among("outcome", outcomes)
    }

    /// Only entries that last happened within this time.
    pub fn since(self, age: Duration) -> Self {
        self.no_older_than(age)
    }

    /// Only entries that last happened at this time or later.
    pub fn not_before(self, time: Timestamp) -> Self {
        self.no_earlier_than(time)
    }
}

impl Query<Checkpoint> {
    /// Only this slot.
    pub fn slot(self, slot: u32) -> Self {
        self.only("slot = ?::bigint", slot.to_string())
    }

    /// Reads each checkpoint's value too.
    pub fn with_value(self) -> Self {
        self.with_secret()
    }
}

impl Query<Mail> {
    /// Only mail in one of these states.
    pub fn states(self, states: impl IntoIterator<Item = MailState>) -> Self {
        self.among("state", states)
    }
}

#[cfg(any(feature = "ui-axum-0_8", feature = "ui-actix-web"))]
impl Query<Mail> {
    /// Only mail that is not due yet, the soonest first. Each page then reads all that the filters match.
    pub(crate) fn delayed_by_due_time(mut self) -> Self {
        // The sum stops the planner from walking the index of every row's timers.
        self.sort_key = &[("(deliver_at + interval '0')", "timestamptz"), super::listing::MAIL_ID];
        self.states([MailState::Delayed])
    }

    /// Only mail that is set aside, the latest first. Each page then reads all that the filters match.
    pub(crate) fn set_aside_latest_first(mut self) -> Self {
        self.sort_key = &[("set_aside_at", "timestamptz"), super::listing::MAIL_ID];
        self.is_descending = true;
        self.states([MailState::SetAside])
    }

    /// Reads each body too.
    pub fn with_body(self) -> Self {
        self.with_secret()
    }
}
