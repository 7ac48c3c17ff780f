//! The statements that make an existing table fit for a cursor while it stays in use.
//!
//! None rewrites or scans the table under a lock that blocks writers. Each step leaves a state that
//! the next check recognizes, so the work can be taken up again after any of them.

use postgres_protocol::escape::escape_literal;

use super::catalog::Catalog;
use crate::BoxError;
use crate::cursor::executor::{Executor, array};
use crate::pg::{Params, quote};

/// New rows are numbered from here, so that the existing ones fit below them and come first.
const FIRST_NEW_ID: i64 = 1_000_000_000_000;

pub(crate) struct Ddl<'a> {
    catalog: &'a Catalog,
    steps: Vec<String>,
}

impl<'a> Ddl<'a> {
    pub(crate) fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, steps: Vec::new() }
    }

    /// Each step is one or more whole statements.
    pub(crate) fn into_steps(self) -> Vec<String> {
        self.steps
    }

    /// For statements that block writers. Those queue behind one that waits for its lock, too.
    fn briefly(&mut self, statements: &str) {
        self.steps.push(format!(
            "BEGIN; SET LOCAL lock_timeout = '2s'; SET LOCAL statement_timeout = '3s'; {statements} COMMIT;"
        ));
    }

    /// The default is not volatile, so Postgres stores one value for all existing rows.
    pub(crate) fn add_xid(&mut self, column: &str) {
        let (table, xid) = (&self.catalog.name, quote(column));
        self.briefly(&format!(
            "ALTER TABLE {table} ADD COLUMN {xid} xid8 NOT NULL DEFAULT pg_current_xact_id();"
        ));
    }

    /// A serial or identity column would rewrite the table, so existing rows get 0 at first. The
    /// grant keeps every writer working, whether it inserts into the table, a part or a view.
    pub(crate) async fn add_id(
        &mut self,
        database: &mut Executor<'_>,
        column: &str,
    ) -> Result<(), BoxError> {
        let mut params = Params::default();
        let sql = format!(
            "SELECT format('%s.%I', relnamespace::regnamespace, name),
                    format('%s.%I', relnamespace::regnamespace, name || '_backfill'), relowner::regrole::text
             FROM pg_class c, concat(relname, '_', {}::text, '_seq') usual, LATERAL (
                 SELECT CASE WHEN octet_length(usual || '_backfill') > 63 OR EXISTS (
                                 SELECT FROM pg_class o WHERE o.relnamespace = c.relnamespace
                                   AND o.relname IN (usual::name, (usual || '_backfill')::name))
                             THEN concat('cursor_', c.oid, '_', relnatts, '_seq') ELSE usual END) chosen (name)
             WHERE c.oid = {}::oid",
            params.add(column),
            params.add(self.catalog.oid)
        );
        let row = database.query_one(&sql, &params).await?;
        let (sequence, backfill, owner): (&str, &str, &str) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        let (table, id) = (&self.catalog.name, quote(column));
        self.briefly(&format!(
            "CREATE SEQUENCE {sequence} START {FIRST_NEW_ID}; CREATE SEQUENCE {backfill}; \
             GRANT USAGE ON SEQUENCE {sequence} TO PUBLIC; \
             ALTER TABLE {table} ADD COLUMN {id} bigint NOT NULL DEFAULT 0, ALTER COLUMN {id} SET DEFAULT nextval({}); \
             ALTER SEQUENCE {sequence} OWNER TO {owner}; ALTER SEQUENCE {sequence} OWNED BY {table}.{id};",
            escape_literal(sequence)
        ));
        self.number_old_rows(column, backfill);
        Ok(())
    }

    /// While the sequence `backfill` exists, this step has not finished.
    pub(crate) fn number_old_rows(&mut self, column: &str, backfill: &str) {
        let next = format!("nextval({})", escape_literal(backfill));
        self.fill(column, "= 0", &next, &format!("DROP SEQUENCE {backfill}; "));
    }

    pub(crate) fn fill_xid(&mut self, column: &str) {
        let (table, xid) = (&self.catalog.name, quote(column));
        let default =
            format!("ALTER TABLE {table} ALTER COLUMN {xid} SET DEFAULT pg_current_xact_id();");
        self.briefly(&default);
        self.fill(column, "IS NULL", "pg_current_xact_id()", "");
        // If psql has carried on after the first step failed, the constraint alone would refuse every insert.
        self.set_not_null(column, &default);
    }

    /// Updates 100 pages in each transaction, which needs no index. It skips locked rows, so it
    /// cannot deadlock with the app, and goes round again for those and for rows that have moved.
    /// It gives up after eight rounds, since a trigger may turn every update down.
    fn fill(&mut self, column: &str, is_empty: &str, value: &str, then: &str) {
        let (table, column) = (&self.catalog.name, quote(column));
        let name = escape_literal(table);
        let update = |table: &str, column: &str, value: &str, page: &str| {
            format!(
                "UPDATE ONLY {table} t SET {column} = {value} WHERE ctid = ANY (ARRAY(SELECT ctid FROM ONLY {table} t \
                 WHERE ctid >= ({page}, 0)::text::tid AND ctid < ({page} + 100, 0)::text::tid AND t.{column} {is_empty} \
                 FOR NO KEY UPDATE SKIP LOCKED))"
            )
        };
        let pages = |table: &str, update: &str| {
            format!(
                "FOR _page IN 0..pg_relation_size({table}) / 8192 BY 100 LOOP {update}; COMMIT; END LOOP;"
            )
        };
        let (declare, round) = if !self.catalog.is_partitioned() && self.catalog.parts.is_empty() {
            ("", pages(&name, &update(table, &column, value, "_page")))
        } else {
            let [column, value] = [&*column, value].map(|sql| sql.replace('%', "%%"));
            let update = escape_literal(&update("%1$s", &column, &value, "%2$s"));
            let each_part = format!(
                "FOR _part IN WITH RECURSIVE p (id) AS (SELECT {name}::regclass::oid UNION \
                 SELECT inhrelid FROM pg_inherits, p WHERE inhparent = id) SELECT id FROM p ORDER BY id LOOP {} END LOOP;",
                pages("_part", &format!("EXECUTE format({update}, _part, _page)"))
            );
            ("DECLARE _part regclass; ", each_part)
        };
        let body = format!(
            "{declare}BEGIN FOR _try IN 1..9 LOOP EXIT WHEN NOT EXISTS (SELECT FROM {table} t WHERE t.{column} {is_empty}); \
             IF _try = 9 THEN RAISE 'a trigger, rule or lock blocks the update'; END IF; {round} \
             PERFORM pg_sleep(0.1 * _try); END LOOP; {then}END"
        );
        self.run_block(&body);
    }

    fn run_block(&mut self, body: &str) {
        let mut tag = "$$".to_owned();
        while body.contains(&tag) {
            tag.insert(1, 'x');
        }
        self.steps.push(format!("DO {tag} {body} {tag};"));
    }

    /// A valid constraint spares `SET NOT NULL` its scan, and validating one blocks no writer.
    /// `along_with` runs in the transaction that adds the constraint.
    pub(crate) fn set_not_null(&mut self, column: &str, along_with: &str) {
        let (table, column) = (&self.catalog.name, quote(column));
        let alter = format!("ALTER TABLE {table}");
        let first = self.steps.len();
        self.briefly(&format!(
            "{along_with}{alter} DROP CONSTRAINT IF EXISTS cursor_not_null; \
             {alter} ADD CONSTRAINT cursor_not_null CHECK ({column} IS NOT NULL) NOT VALID;"
        ));
        // Left in place, it would refuse every update of a row that has a NULL.
        self.run_block(&format!(
            "BEGIN BEGIN {alter} VALIDATE CONSTRAINT cursor_not_null; RETURN; EXCEPTION WHEN check_violation THEN NULL; END; \
             SET LOCAL lock_timeout = '2s'; {alter} DROP CONSTRAINT cursor_not_null; COMMIT; \
             RAISE 'some rows still have a NULL'; END"
        ));
        self.briefly(&format!(
            "{alter} ALTER COLUMN {column} SET NOT NULL; {alter} DROP CONSTRAINT cursor_not_null;"
        ));
        // The next check would begin these again, so an error must have all three or none.
        let together = self.steps.split_off(first).join(" ");
        self.steps.push(together);
    }

    /// A partitioned table cannot be indexed concurrently. Its partitions can, and an index on the
    /// table then adopts theirs. An index that a failed attempt left invalid is dropped first.
    pub(crate) async fn add_index(
        &mut self,
        database: &mut Executor<'_>,
        column: &str,
    ) -> Result<(), BoxError> {
        let Catalog { name: table, oid, parts, .. } = self.catalog;
        let mut tables: Vec<_> = parts.iter().map(|part| (part.oid, &part.name)).collect();
        if !self.catalog.is_partitioned() {
            tables.push((*oid, table));
        }
        let mut params = Params::default();
        let sql = format!(
            "SELECT indrelid, indisvalid, format('%s.%I', relnamespace::regnamespace, relname)
             FROM pg_index JOIN pg_class c ON c.oid = indexrelid, format(' USING btree (%I)', {}::text) ending
             WHERE indrelid = ANY ({}::oid[]) AND NOT indisunique AND NOT relispartition
               AND right(pg_get_indexdef(indexrelid), length(ending)) = ending ORDER BY c.oid",
            params.add(column),
            params.add(array(tables.iter().map(|(oid, _)| oid)))
        );
        for row in database.query(&sql, &params).await? {
            let (of_table, index): (u32, &str) = (row.try_get(0)?, row.try_get(2)?);
            match row.try_get(1)? {
                true => tables.retain(|(oid, _)| *oid != of_table),
                false => self.steps.push(format!("DROP INDEX CONCURRENTLY {index};")),
            }
        }
        let column = quote(column);
        for (_, name) in tables {
            self.steps.push(format!("CREATE INDEX CONCURRENTLY ON {name} ({column});"));
        }
        if self.catalog.is_partitioned() {
            self.briefly(&format!("CREATE INDEX ON {table} ({column});"));
        }
        Ok(())
    }
}
