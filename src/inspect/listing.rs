//! Runs a [`Query`]: which view each record comes from, and how its pages follow each other.
//!
//! A page goes on from the sort key of the last record before it, so a late page costs what the
//! first does, and rows that come or go meanwhile shift no other.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::database::Views;
use super::filter::Filter;
use super::query::Survey;
use super::{
    Checkpoint, ClaimEvent, Inspector, Instance, Mail, Query, Record, Replica, Row, Run, json,
};
use crate::Error;

/// The view finds a page of rows in a given state by working out one row after another, which takes
/// many seconds if few of a million match. A survey reads all rows in a fraction of that time, but
/// does so for every page. So it serves the small pages that people look at, and not an export.
const LARGEST_SURVEYED_PAGE: u32 = 500;

/// Some records of a listing. Each page is read at a moment of its own.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Page<R> {
    /// The database's time, which ages are counted from.
    #[serde(with = "json")]
    pub at: Timestamp,
    /// The records.
    pub items: Vec<R>,
    /// Present if more follow. Give it to [`Query::after`].
    pub next: Option<PageToken>,
}

/// A place in a listing. It displays as text that is safe in a URL, and parses from that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PageToken(String);

impl fmt::Display for PageToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn bad_token() -> Error {
    Error::Invalid("that is not a page token of this listing; start from its first page".into())
}

impl FromStr for PageToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_hex = |part: &str| {
            part.len().is_multiple_of(2) && part.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        text.split('.').all(is_hex).then(|| Self(text.into())).ok_or_else(bad_token)
    }
}

/// The expressions that a listing is sorted by, with their types. Together they are unique, and none is NULL.
pub(super) type SortKey = &'static [(&'static str, &'static str)];

/// Where a record comes from. Nothing outside the crate can name it, which seals [`Record`].
pub trait Listed: Sized + Send {
    #[doc(hidden)]
    const VIEW: &str;
    /// Its columns, in which `{schema}` stands for the schema.
    #[doc(hidden)]
    const COLUMNS: &str;
    /// The column that may hold secrets, and is read only when asked for.
    #[doc(hidden)]
    const SECRET: Option<&str> = None;
    /// Which rows of the view are such records.
    #[doc(hidden)]
    const CONDITION: &str = "true";
    #[doc(hidden)]
    const SORT_KEY: SortKey;
    #[doc(hidden)]
    const IS_DESCENDING: bool = false;

    /// Fills in what the view does not have.
    #[doc(hidden)]
    fn complete(_: &Views, _: &mut [Self]) -> impl Future<Output = Result<(), Error>> + Send {
        async { Ok(()) }
    }
}

pub(super) const KIND: (&str, &str) = ("kind", "text");
pub(super) const KEY: (&str, &str) = ("key", "text");
const SLOT: (&str, &str) = ("coalesce(slot, -1)", "integer");
const TOKEN: (&str, &str) = ("token", "bigint");
const AT: (&str, &str) = ("at", "timestamptz");
const OUTCOME: (&str, &str) = ("outcome", "text");
const RUN_ON: (&str, &str) = ("coalesce(replica, '')", "text");
pub(super) const RUNS_BY_TIME: SortKey = &[AT, KIND, KEY, SLOT, OUTCOME, RUN_ON];
pub(super) const MAIL_ID: (&str, &str) = ("mail.id", "bigint");

impl Listed for Row {
    const VIEW: &str = "worker_state";
    const COLUMNS: &str = "kind, key, scope, date_part('epoch', poll_rate) AS poll_rate, target, \
        suspended, suspended_reason, state, since, holders, failures, last_error, last_error_at, \
        retry_at, last_run_at, requires, weight, wait_reason, next_run_at, stuck_since, stuck_in, \
        configured_at, \
        (SELECT json_build_object('cron', parts -> 0, 'time_zone', parts -> 1) \
         FROM {schema}._schedule_of(config) parts WHERE parts IS NOT NULL) AS schedule";
    const SECRET: Option<&str> = Some("config");
    const SORT_KEY: SortKey = &[KIND, KEY];
}

impl Listed for Replica {
    const VIEW: &str = "replica";
    const COLUMNS: &str = "id, name, scope, kinds, state, instances, started_at, renewed_at, \
        expires_at, version, labels, relative_size, weight, load, max_weight, sick_in, \
        date_part('epoch', crash_grace) AS crash_grace";
    const SORT_KEY: SortKey = &[("name", "text"), ("id", "bigint")];
}

impl Listed for Instance {
    const VIEW: &str = "instance";
    const COLUMNS: &str = "kind, key, slot, token, replica, replica_id, claimed_at, failures, \
        last_error, last_error_at, replica_labels, removed, stuck_since";
    const SORT_KEY: SortKey = &[KIND, KEY, SLOT, TOKEN];
}

impl Listed for ClaimEvent {
    const VIEW: &str = "history";
    const COLUMNS: &str = "at, event, kind, key, slot, token, replica, reason";
    const SORT_KEY: SortKey = &[AT, TOKEN, ("event", "text")];
    const IS_DESCENDING: bool = true;
}

impl Listed for Run {
    const VIEW: &str = "run";
    const COLUMNS: &str = "kind, key, slot, outcome, at, date_part('epoch', duration) AS duration, \
        count, first_at, replica, error, stuck_in, firing_time, missed, trace_id";
    const SORT_KEY: SortKey = &[KIND, KEY, AT, SLOT, OUTCOME, RUN_ON];
}

impl Listed for Checkpoint {
    const VIEW: &str = "checkpoint";
    const COLUMNS: &str = "kind, key, slot, saved_at";
    const SECRET: Option<&str> = Some("value");
    const SORT_KEY: SortKey = &[KIND, KEY, SLOT];
}

impl Listed for Mail {
    const VIEW: &str = "mail";
    const COLUMNS: &str = "kind, key, id::text, state, sent_at, \
        date_part('epoch', age) AS age, deliver_at, timer, deadline, set_aside_at, reason, tries";
    const SECRET: Option<&str> = Some("body");
    const SORT_KEY: SortKey = &[KIND, KEY, MAIL_ID];
}

impl Views {
    /// `SELECT ... FROM ...` for a record, with more columns after its own.
    pub(super) fn select_from<R: Listed>(&self, more_columns: &str) -> String {
        let columns = R::COLUMNS.replace("{schema}", &self.schema.to_string());
        format!("SELECT {columns}{more_columns} FROM {}.{}", self.schema, R::VIEW)
    }
}

/// The rows that `names` names, which is a jsonb array of kinds and keys. `select` reads the view.
pub(super) fn rows_named(names: &str, select: &str) -> String {
    format!(
        "SELECT found.* FROM jsonb_array_elements({names}) named,
         LATERAL ({select} WHERE kind = named ->> 0 AND key = named ->> 1 OFFSET 0) found"
    )
}

impl Inspector {
    /// One page of records. [`Query`] has the types, their filters and their order.
    pub async fn list<R: Record>(&self, query: &Query<R>) -> Result<Page<R>, Error> {
        #[derive(Deserialize)]
        struct Place {
            page_token: PageToken,
        }
        let (sql, filter) = self.statement(query)?;
        let mut answer = self.db.select(&sql, &filter).await?;
        let has_more = answer.objects.len() > query.limit as usize;
        answer.objects.truncate(query.limit as usize);
        let next = has_more.then(|| answer.parse_one::<Place>()).transpose()?;
        let mut items = answer.parse()?;
        R::complete(&self.db, &mut items).await?;
        Ok(Page { at: answer.now, items, next: next.map(|place| place.page_token) })
    }

    /// It selects one record more than the page holds, which shows whether any follow.
    fn statement<R: Record>(&self, query: &Query<R>) -> Result<(String, Filter), Error> {
        let expressions = || query.sort_key.iter().map(|(expression, _)| *expression);
        let mut filter = query.filter.clone().and_always(R::CONDITION);
        // A token holds the database's own bytes, as a key need not be UTF-8.
        let token = comma_separated(expressions().map(|expression| {
            format!("encode(convert_to({expression}::text, getdatabaseencoding()), 'hex')")
        }));
        let secret = R::SECRET.filter(|_| query.with_secret).map(|column| format!(", {column}"));
        let more = format!("{}, concat_ws('.', {token}) AS page_token", secret.unwrap_or_default());
        let select = self.db.select_from::<R>(&more);

        let after =
            query.after.as_ref().map(|token| sort_values(query.sort_key, token, &mut filter));
        let (after, most) = (after.transpose()?, query.limit + 1);
        if R::VIEW == Row::VIEW && query.survey.pays_off() && query.limit <= LARGEST_SURVEYED_PAGE {
            let names = query.survey.call(&self.db, after, most, &mut filter);
            return Ok((rows_named(&names, &select) + " ORDER BY kind, key", filter));
        }
        let (beyond, direction) = if query.is_descending { ("<", "DESC") } else { (">", "ASC") };
        if let Some(values) = after {
            let columns: Vec<_> = expressions().collect();
            let compare = |count: usize, operator: &str| {
                format!(
                    "({}) {operator} ({})",
                    columns[..count].join(", "),
                    values[..count].join(", ")
                )
            };
            // The second says nothing more, but an index can serve it when the first spans a join.
            let indexed = if columns[0] == KIND.0 { 2 } else { 1 };
            filter = (filter.and_always(&compare(columns.len(), beyond)))
                .and_always(&compare(indexed, &format!("{beyond}=")));
        }
        let order = comma_separated(expressions().map(|column| format!("{column} {direction}")));
        Ok((format!("{select} WHERE {filter} ORDER BY {order} LIMIT {most}"), filter))
    }
}

fn comma_separated(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(", ")
}

/// A token's values, as SQL.
fn sort_values(
    sort_key: SortKey,
    token: &PageToken,
    filter: &mut Filter,
) -> Result<Vec<String>, Error> {
    let token: PageToken = token.0.parse()?;
    if token.0.split('.').count() != sort_key.len() {
        return Err(bad_token());
    }
    let value = |(hex, (_, sql_type)): (&str, &(&str, &str))| {
        let hex = filter.parameter(Some(hex));
        // The function's result would bring the collation C, and a replica's name has the database's.
        format!(
            "(SELECT convert_from(decode({hex}, 'hex'), getdatabaseencoding())::{sql_type}{})",
            if *sql_type == "text" { r#" COLLATE "default""# } else { "" }
        )
    };
    Ok(token.0.split('.').zip(sort_key).map(value).collect())
}

impl Survey {
    fn pays_off(&self) -> bool {
        let needs_states = self.states.is_some() || self.only_stuck || self.only_problems;
        (needs_states || self.replica.is_some()) && !self.is_incomplete
    }

    /// SQL for the names of the rows that it finds.
    fn call(
        &self,
        db: &Views,
        after: Option<Vec<String>>,
        most: u32,
        filter: &mut Filter,
    ) -> String {
        let [kind, scope, search, replica, states] =
            [&self.kind, &self.scope, &self.search, &self.replica, &self.states]
                .map(|value| filter.parameter(value.as_ref()));
        let after = after.map_or("NULL".into(), |values| format!("ARRAY[{}]", values.join(", ")));
        let Self { only_stuck, only_problems, .. } = self;
        db.survey(
            "_find_rows",
            &format!(
                "{kind}, {scope}, {search}, {replica}, string_to_array({states}, ','), \
                 {only_stuck}, {only_problems}, {after}, {most}"
            ),
        )
    }
}

impl Views {
    /// SQL that calls a function of survey.sql, with the rights that `worker_state` would read with.
    pub(super) fn survey(&self, function: &str, arguments: &str) -> String {
        let schema = &self.schema;
        format!(
            "(SELECT coalesce({schema}.{function}_as_owner({arguments}), {schema}.{function}({arguments})))"
        )
    }
}
