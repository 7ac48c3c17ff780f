-- What a cursor needs to know about the table named by $1. No row if there is none.
-- The words in double braces are filled in from layout.rs.
SELECT json_build_object(
    'name', format('%I.%I', n.nspname, c.relname),
    'identity', concat_ws('/', (pg_control_system()).system_identifier,
                          (SELECT oid FROM pg_database WHERE datname = current_database()), c.oid),
    'kind', c.relkind,
    'oid', c.oid::bigint,
    'present', pg_current_snapshot()::text,
    -- Nothing but CREATE TABLE writes the entry of a system column. A view has none.
    'created_by', (SELECT coalesce(max(xmin::text::bigint), 0) FROM pg_attribute WHERE attrelid = c.oid AND attname = 'ctid'),
    'hides_rows_from', CASE WHEN {{may_hide_rows}} THEN quote_ident(current_user) END,
    -- SQL_ASCII has no conversions, and its text need not be valid UTF-8.
    'text_encoding', CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END,
    'layout', {{layout}},
    'pieces', json_build_object('row_security', row_security_active(c.oid), 'parts', c.relhassubclass),
    'has_default_partition', ({{with_parts}}
        SELECT EXISTS (SELECT FROM pg_partitioned_table
                       WHERE partdefid <> 0 AND (partrelid = c.oid OR partrelid IN (SELECT oid FROM part)))),
    'parts', ({{with_parts}}
        SELECT coalesce(json_agg(json_build_object(
                   'oid', p.oid::bigint, 'name', format('%I.%I', pn.nspname, p.relname),
                   'is_foreign', p.relkind = 'f', 'linked_by', linked_by) ORDER BY p.oid), '[]')
        FROM part JOIN pg_class p ON p.oid = part.oid JOIN pg_namespace pn ON pn.oid = p.relnamespace
        WHERE p.relkind <> 'p'),
    'columns', (
        SELECT coalesce(json_object_agg(a.attname, json_build_object(
                   'type_name', format_type(a.atttypid, -1),
                   'base_type', (
                       WITH RECURSIVE under (oid) AS (
                           SELECT a.atttypid
                           UNION ALL SELECT typbasetype FROM under JOIN pg_type USING (oid) WHERE typtype = 'd')
                       SELECT typname FROM under JOIN pg_type USING (oid)
                       WHERE typtype = 'b' AND typnamespace = 'pg_catalog'::regnamespace),
                   'is_deterministic', NOT EXISTS (
                       SELECT FROM pg_collation WHERE oid = a.attcollation AND NOT collisdeterministic),
                   -- A child may have dropped the constraint, and from Postgres 18 it may be NOT VALID.
                   'not_null', a.attnotnull AND NOT EXISTS (
                       SELECT FROM pg_constraint
                       WHERE conrelid = c.oid AND contype = 'n' AND conkey = ARRAY[a.attnum] AND NOT convalidated
                   ) AND NOT (c.relkind = 'r' AND c.relhassubclass AND EXISTS ({{with_parts}}
                       SELECT FROM part JOIN pg_attribute pa ON pa.attrelid = part.oid
                       WHERE pa.attname = a.attname AND NOT pa.attnotnull)),
                   'is_unique', a.attidentity <> '' OR EXISTS (
                       SELECT FROM pg_attrdef
                       WHERE adrelid = c.oid AND adnum = a.attnum AND starts_with(pg_get_expr(adbin, c.oid), 'nextval(')
                   ) OR EXISTS (
                       SELECT FROM pg_index
                       WHERE indrelid = c.oid AND indisunique AND indnkeyatts = 1 AND indkey[0] = a.attnum AND indpred IS NULL),
                   'changed_by', a.xmin::text::bigint,
                   'is_set_null_by_key', EXISTS (
                       SELECT FROM pg_constraint
                       WHERE conrelid = c.oid AND a.attnum = ANY (conkey) AND 'n' IN (confdeltype, confupdtype)),
                   'backfill_sequence', (
                       SELECT format('%I.%I', n.nspname, b.relname)
                       FROM pg_depend d JOIN pg_class s ON s.oid = d.objid AND s.relkind = 'S'
                       JOIN pg_class b ON b.relnamespace = s.relnamespace AND b.relkind = 'S' AND b.oid <> s.oid
                                      AND b.relname = (s.relname || '_backfill')::name
                       WHERE d.classid = 'pg_class'::regclass AND d.refclassid = 'pg_class'::regclass
                         AND d.refobjid = c.oid AND d.refobjsubid = a.attnum LIMIT 1),
                   'rising_sequence', (
                       SELECT json_build_object(
                           'oid', s.seqrelid::bigint,
                           'is_granted', has_sequence_privilege(s.seqrelid, 'SELECT, USAGE'),
                           'last_value', CASE WHEN has_sequence_privilege(s.seqrelid, 'SELECT, USAGE')
                                              THEN pg_sequence_last_value(s.seqrelid) END,
                           'readable_as', CASE WHEN has_sequence_privilege(s.seqrelid, 'SELECT')
                                                AND has_schema_privilege(sn.oid, 'USAGE')
                                               THEN format('%I.%I', sn.nspname, sc.relname) END)
                       FROM pg_sequence s JOIN pg_class sc ON sc.oid = s.seqrelid
                       JOIN pg_namespace sn ON sn.oid = sc.relnamespace
                       WHERE s.seqincrement = 1 AND s.seqcache = 1 AND NOT s.seqcycle
                         AND s.seqrelid = CASE WHEN a.attidentity <> ''
                             THEN pg_get_serial_sequence($1::text, a.attname)::regclass::oid
                             ELSE (SELECT max(d.refobjid) FROM pg_attrdef def
                                   JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = def.oid
                                   WHERE def.adrelid = c.oid AND def.adnum = a.attnum
                                     AND pg_get_expr(def.adbin, c.oid) = format('nextval(%L::regclass)', d.refobjid::regclass))
                             END))), '{}')
        FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
    'indexes', (
        SELECT coalesce(json_agg(ARRAY(
                   SELECT a.attname FROM unnest(i.indkey::smallint[]) WITH ORDINALITY AS k (attnum, n)
                   LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.attnum
                   WHERE k.n <= i.indnkeyatts ORDER BY k.n)), '[]')
        FROM pg_index i JOIN pg_class ic ON ic.oid = i.indexrelid JOIN pg_am am ON am.oid = ic.relam
        WHERE i.indrelid = c.oid AND i.indisvalid AND i.indpred IS NULL AND am.amname = 'btree')
)::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = to_regclass($1::text) AND c.relkind IN ('r', 'p', 'v', 'm', 'f')
