-- What a cursor needs to know about the table named by $1. No row if there is none.
SELECT json_build_object(
    'name', format('%I.%I', n.nspname, c.relname),
    'identity', concat_ws('/', (pg_control_system()).system_identifier,
                          (SELECT oid FROM pg_database WHERE datname = current_database()), c.oid),
    'columns', (
        SELECT coalesce(json_object_agg(a.attname, json_build_object(
                   'type_name', format_type(a.atttypid, -1),
                   'not_null', a.attnotnull,
                   'sequence_at', (
                       SELECT coalesce(pg_sequence_last_value(s.seqrelid), s.seqstart - 1) FROM pg_sequence s
                       WHERE s.seqrelid = pg_get_serial_sequence($1::text, a.attname)::regclass
                         AND has_sequence_privilege(s.seqrelid, 'SELECT, USAGE')))), '{}')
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
WHERE c.oid = to_regclass($1::text) AND c.relkind IN ('r', 'p')
