//! The statements that are built around an app's query.

use pgfleet_actors::model::{ROWS_FROM_PREFIX, check_kind};
use postgres_protocol::escape::escape_literal;

use super::statement::only_statement;
use crate::Error;
use crate::schema::Schema;

/// The columns that a query may have besides `key`, each with the text that a NULL stands for.
const OPTIONAL: [(&str, &str); 5] = [
    ("config", "{}"),
    ("poll_rate", "00:00:01"),
    ("weight", "1"),
    ("requires", "{}"),
    ("scope", ""),
];

/// An app's query for the rows of one kind.
pub(super) struct Query {
    pub(super) kind: String,
    /// The scope of the replica that has it.
    scope: String,
    schema: Schema,
    /// The query as an item of FROM, named `q`.
    from: String,
}

/// Which of the optional columns a query has.
pub(super) struct Columns(Vec<(&'static str, &'static str)>);

impl Query {
    pub(super) fn new(kind: &str, text: &str, scope: &str, schema: &Schema) -> Result<Self, Error> {
        let refusal = |why: &str| Error::Invalid(format!("rows_from of kind {kind:?}: {why}"));
        check_kind(kind).map_err(|why| refusal(&why))?;
        if kind.starts_with("pgfleet.") {
            return Err(refusal("that kind is reserved"));
        }
        if text.contains('\0') {
            return Err(refusal("the query holds a NUL character"));
        }
        let from = format!("(\n{}\n) q", only_statement(text).map_err(refusal)?);
        let query = Self { kind: kind.into(), scope: scope.into(), schema: schema.clone(), from };
        check_kind(&query.own_kind())
            .map_err(|_| refusal("the kind and the replica's scope are over 109 bytes together"))?;
        Ok(query)
    }

    /// The kind of the row that runs it. `_declare_query_rows` takes this apart again.
    pub(super) fn own_kind(&self) -> String {
        let at = if self.scope.is_empty() { "" } else { "@" };
        format!("{ROWS_FROM_PREFIX}{}{at}{}", self.kind.replace('@', "@@"), self.scope)
    }

    /// Selects the names of its columns, without running it.
    pub(super) fn describe(&self) -> String {
        format!(
            "SELECT ARRAY(SELECT json_object_keys(row_to_json(r.*)))
             FROM (SELECT q.* FROM (SELECT) one LEFT JOIN {} ON false) r",
            self.from
        )
    }

    /// Selects a text that changes whenever the result or one of the kind's rows does.
    pub(super) fn digest(&self, columns: &Columns) -> String {
        self.digest_of(&format!("({}) result", self.result(columns)), columns)
    }

    fn digest_of(&self, result: &str, columns: &Columns) -> String {
        let (schema, kind) = (&self.schema, escape_literal(&self.kind));
        let names: Vec<_> = std::iter::once("key").chain(columns.0.iter().map(|c| c.0)).collect();
        let hash = names.iter().fold("0".to_owned(), |seed, name| {
            format!("hashtextextended(coalesce({name}, chr(1)), {seed})")
        });
        format!(
            "SELECT concat_ws(' ', '{}', {schema}._query_scopes({kind}),
                 (SELECT ROW(count(*), sum({hash})) FROM {result}),
                 (SELECT ROW(count(*), sum(hashint8extended(id, xmin::text::bigint)))
                  FROM {schema}.worker WHERE kind = {kind}))",
            names.join(" ")
        )
    }

    /// Each column as text, which any type converts to.
    fn result(&self, columns: &Columns) -> String {
        let others = columns.each(|name, _| format!(", q.{name}::text COLLATE \"C\" AS {name}"));
        format!("SELECT q.key::text COLLATE \"C\" AS key {others} FROM {}", self.from)
    }

    /// Waits until no replica of another scope is applying its query for this kind.
    pub(super) fn take_turn(&self) -> String {
        let name = escape_literal(&format!("{ROWS_FROM_PREFIX}{}.{}", self.schema, self.kind));
        format!("SELECT pg_advisory_xact_lock(hashtextextended({name}, 0))")
    }

    /// Brings the rows in step. It selects the digest from before that, how many rows it had to
    /// pass over, whether trying again may help, and the first few of them.
    pub(super) fn compare(&self, columns: &Columns) -> String {
        let differs =
            |name, default| format!(" OR coalesce(r.{name}, '{default}') <> w.{name}::text");
        let part = |name: &str| match name {
            "result" => self.result(columns),
            "digest" => self.digest_of("result", columns),
            "values" => columns.each(|name, _| format!(", r.{name}")),
            "one_of_each" => columns.each(|name, _| format!(", min({name}) AS {name}")),
            "or_differs" => columns.each(differs),
            "schema" => self.schema.to_string(),
            "kind" => escape_literal(&self.kind),
            "scope" => escape_literal(&self.scope),
            sql => sql.to_owned(),
        };
        // In one pass, so that braces in the app's text are left alone.
        include_str!("compare.sql").split(['{', '}']).map(part).collect()
    }
}

impl Columns {
    pub(super) fn new(names: &[String]) -> Result<Self, String> {
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        if !has("key") {
            return Err(format!(
                "it has no column \"key\", only {names:?}; write it as in `SELECT id AS key`"
            ));
        }
        for (place, name) in names.iter().enumerate() {
            if name != "key" && OPTIONAL.iter().all(|(known, _)| known != name) {
                return Err(format!(
                    "its column {name:?} is none of key, config, poll_rate, weight, requires and scope"
                ));
            }
            if names[..place].contains(name) {
                return Err(format!("it has the column {name:?} twice"));
            }
        }
        Ok(Self(OPTIONAL.into_iter().filter(|(name, _)| has(name)).collect()))
    }

    fn each(&self, sql: impl Fn(&'static str, &'static str) -> String) -> String {
        self.0.iter().map(|&(name, default)| sql(name, default)).collect()
    }
}
