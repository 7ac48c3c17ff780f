//! What decides which rows a `SELECT` on the table returns: row security, partitions and children.
//!
//! The layout is a text that changes whenever one of those does. A cursor notes it when it checks
//! the table, and trusts a later read only if the layout is still the same. Each piece of SQL here
//! is about the row `c` of `pg_class`.

/// Whether a policy may hide rows from the current role. It cannot if a permissive one shows every
/// row and no restrictive one narrows that.
pub(crate) const MAY_HIDE_ROWS: &str = "
    (row_security_active(c.oid) AND (
        SELECT bool_or(p.polpermissive AND shows_all) AND bool_and(p.polpermissive OR shows_all)
        FROM pg_policy p, LATERAL (SELECT pg_get_expr(p.polqual, p.polrelid) = 'true') q (shows_all)
        WHERE p.polrelid = c.oid AND p.polcmd IN ('r', '*') AND p.polqual IS NOT NULL AND EXISTS (
            SELECT FROM unnest(p.polroles) r WHERE CASE r WHEN 0 THEN true ELSE pg_has_role(r, 'USAGE') END)
    ) IS NOT TRUE)";

/// Defines `part`: each partition or child at any depth, with the transactions that linked it to
/// the table. One that is being detached is left out, as it is from any query on the table.
pub(crate) const WITH_PARTS: &str = "
    WITH RECURSIVE part (oid, linked_by) AS (
        SELECT inhrelid, ARRAY[xmin::text::bigint] FROM pg_inherits
        WHERE inhparent = c.oid AND NOT inhdetachpending
        UNION ALL
        SELECT inhrelid, linked_by || i.xmin::text::bigint FROM part JOIN pg_inherits i ON inhparent = part.oid
        WHERE NOT inhdetachpending)";

/// Which of the costlier pieces a table's layout has. An idle tick leaves the others out.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
pub(crate) struct Pieces {
    row_security: bool,
    parts: bool,
}

impl Pieces {
    pub(crate) const ALL: Self = Self { row_security: true, parts: true };
    pub(crate) const NONE: Self = Self { row_security: false, parts: false };

    /// The layout. It is the same text with or without a piece that the table does not have.
    pub(crate) fn sql(self) -> String {
        let mut sql = "c.oid, c.xmin, c.relhassubclass, row_security_active(c.oid)".to_owned();
        if self.row_security {
            sql += &format!(
                ", CASE WHEN row_security_active(c.oid) THEN concat({MAY_HIDE_ROWS},
                       ARRAY(SELECT xmin::text FROM pg_policy WHERE polrelid = c.oid ORDER BY oid)) END"
            );
        }
        if self.parts {
            sql += &format!(
                ", CASE WHEN c.relhassubclass THEN ({WITH_PARTS}
                       SELECT sum(hashtextextended(concat(oid, linked_by), 0)) FROM part) END"
            );
        }
        format!("concat_ws('/', {sql})")
    }
}
