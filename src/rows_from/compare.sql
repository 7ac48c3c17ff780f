-- One statement, so that the query and the rows are read under one snapshot. Otherwise a row that
-- was declared after the query had run would be taken for one that has left its result.
WITH result AS MATERIALIZED ({result}),
differences AS (
    SELECT coalesce(r.key, w.key) AS key, coalesce(r.copies, 0) AS copies, w.xmin::text AS version {values}
    FROM (SELECT key, count(*) AS copies {one_of_each} FROM result GROUP BY key) r
    FULL JOIN (SELECT xmin, * FROM {schema}.worker WHERE kind = {kind}) w ON w.key = r.key
    -- A cast could fail on one row and so stop all. Text that only looks different is sorted out later.
    WHERE w.id IS NULL OR r.copies IS DISTINCT FROM 1 {or_differs}
),
-- Up to 500 differences, or about a megabyte.
batches AS (
    SELECT array_agg(difference) AS differences
    FROM (SELECT difference, sum(2000 + pg_column_size(difference)) OVER (ROWS UNBOUNDED PRECEDING) / 1000000 AS batch
          FROM (SELECT to_jsonb(d.*) AS difference FROM differences d OFFSET 0) all_of_them) numbered
    GROUP BY batch
),
problems AS MATERIALIZED (
    SELECT p.* FROM batches,
    {schema}._apply_good_differences({kind}, {scope}, differences, (SELECT clock_timestamp() + interval '500 milliseconds')) p
)
SELECT ({digest}), count(*), coalesce(bool_or(may_pass), false),
       ARRAY(SELECT format('key %s: %s', coalesce(to_json(left(key, 80))::text, 'NULL'), left(problem, 200))
             FROM problems ORDER BY may_pass IS TRUE, key LIMIT 5)
FROM problems
