-- The rows of one fleet that follow one of the tables $1, each with that table, and the rows
-- that may be cursors but whose table cannot be told, each with NULL. $2 is the identity of a table here.
WITH related AS (
    SELECT t.oid, t.relname, n.nspname, regexp_replace($2::text, '\d+$', t.oid::text) AS identity
    FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace WHERE t.oid = ANY ($1::oid[])
), candidate AS (
    SELECT w.kind, w.key, w.config, follow, schema, c.value ->> 'identity' AS identity,
           -- By name, since the replicas' search path is unknown, and resolving a schema may need a privilege.
           ARRAY(SELECT t.oid FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace
                 WHERE t.relname = follow::name AND n.nspname = coalesce(schema::name, n.nspname)
                   AND t.relkind IN ('r', 'p')) AS named,
           -- The config named a table when this was stored, although that may have been dropped since.
           c.value ->> 'table'
               = coalesce(quote_ident(schema), split_part(c.value ->> 'table', '.', 1)) || '.' || quote_ident(follow) AS has_run
    FROM {{rows}} w
    CROSS JOIN LATERAL (VALUES (w.config ->> 'follow', w.config ->> 'schema')) config (follow, schema)
    LEFT JOIN {{schema}}.checkpoint c ON (c.kind, c.key, c.slot) = (w.kind, w.key, 0)
    -- A config that is a string may have been encoded twice.
    WHERE w.kind IN (SELECT kind FROM {{rows}} w
                     WHERE config ? 'follow' OR jsonb_typeof(config) = 'string' AND config #>> '{}' ~ '"follow" *:')
       OR c.value ->> 'identity' IN (SELECT identity FROM related)
)
SELECT kind, key, oid, cardinality(named) > 1 AS is_ambiguous, NULL AS config, NULL AS is_surely_cursor
FROM (SELECT kind, key, named, oid FROM candidate CROSS JOIN unnest(named) n (oid) JOIN related USING (oid)
      UNION SELECT kind, key, named, oid FROM candidate JOIN related USING (identity)) follower
UNION ALL
SELECT kind, key, NULL, NULL, config::text,
       kind IN (SELECT kind FROM candidate WHERE named <> '{}')
       OR EXISTS (SELECT FROM related WHERE strpos(lower(coalesce(follow, config::text)), lower(relname)) > 0)
FROM candidate WHERE named = '{}' AND has_run IS NOT TRUE
