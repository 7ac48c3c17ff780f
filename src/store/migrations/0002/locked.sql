-- Migration 2, second part: what needs the locks. Renewals wait for it, so it rewrites no table.

ALTER TABLE lease ADD COLUMN version text NOT NULL DEFAULT '0.1.0';
ALTER TABLE horizon
    ADD COLUMN next_change xid8, ADD COLUMN last_wake_id bigint, ADD COLUMN last_wake_xid xid8,
    ADD COLUMN last_removal bigint;

INSERT INTO worker_removal
SELECT id
FROM (SELECT current_setting('pgfleet.removals_seen')::pg_snapshot AS seen) first_part,
LATERAL (SELECT what, ids FROM change WHERE xid >= pg_snapshot_xmax(seen) AND xid < pg_snapshot_xmax(pg_current_snapshot())
         UNION ALL
         SELECT what, ids FROM change WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(seen)))) unseen,
unnest(unseen.ids) AS changed (id)
WHERE what = 'row' AND (SELECT true FROM worker w WHERE w.id = changed.id) IS NULL
ON CONFLICT DO NOTHING;

DROP FUNCTION _prune(pg_snapshot), _end_lease(bigint, text, text);
