-- The public views. They judge leases by the clock, so they are true with no replica up to sweep.

CREATE OR REPLACE VIEW replica AS
SELECT l.id, l.name, l.scope, l.kinds,
       CASE WHEN NOT _is_live(l) THEN 'expired'
            WHEN _is_draining(l) THEN 'draining'
            WHEN EXISTS (SELECT FROM claim c WHERE c.kind = 'pgfleet.manager' AND c.key = l.scope AND c.lease_id = l.id) THEN 'active'
            ELSE 'standby' END AS state,
       CASE WHEN _is_live(l) THEN coalesce(held.instances, 0) ELSE 0 END AS instances,
       l.started_at, l.expires_at - l.ttl AS renewed_at, l.expires_at, l.version
FROM lease l
LEFT JOIN (SELECT lease_id, count(*) AS instances FROM claim WHERE kind <> 'pgfleet.manager' GROUP BY lease_id) held
    ON held.lease_id = l.id;
COMMENT ON VIEW replica IS 'The replicas: active, standby, draining, or expired and not yet swept.';

CREATE OR REPLACE VIEW instance AS
SELECT c.kind, c.key, CASE WHEN c.slot >= 0 THEN c.slot::integer END AS slot, c.token,
       l.name AS replica, l.id AS replica_id, c.claimed_at,
       coalesce(t.failures, 0) AS failures, t.last_error, t.last_error_at
FROM claim c
JOIN lease l ON l.id = c.lease_id AND _is_live(l)
LEFT JOIN track_record t ON t.worker_id = c.worker_id AND t.slot = c.slot
WHERE c.kind <> 'pgfleet.manager';
COMMENT ON VIEW instance IS 'The claims of live replicas.';

CREATE OR REPLACE VIEW checkpoint AS
SELECT w.kind, w.key, s.slot::integer AS slot, s.value, s.saved_at
FROM saved_checkpoint s JOIN worker w ON w.id = s.worker_id;
COMMENT ON VIEW checkpoint IS 'The checkpoint of each row and slot that has one.';

CREATE OR REPLACE VIEW history AS
SELECT at, event, kind, key, CASE WHEN slot >= 0 THEN slot::integer END AS slot, token, replica, reason
FROM claim_log WHERE kind <> 'pgfleet.manager';
COMMENT ON VIEW history IS 'Each claim as it was claimed, and then released or expired.';

CREATE OR REPLACE VIEW worker_state AS
SELECT w.kind, w.key, w.scope, w.poll_rate, w.target, w.suspended, w.suspended_reason, w.config,
       w.configured_at, s.state,
       CASE WHEN s.state IN ('suspended', 'disabled') THEN w.switched_at
            WHEN s.state = 'failing' THEN greatest(t.failing_since, w.switched_at)
            WHEN s.state = 'running' THEN greatest(c.claimed_at, t.last_error_at)
            ELSE greatest(w.switched_at, c.expired_at, s.joined_at,
                          -- The sum keeps the planner from walking the whole index on `at`.
                          (SELECT max(h.at + interval '0') FROM claim_log h WHERE h.kind = w.kind AND h.key = w.key))
       END AS since,
       coalesce(c.holders, '{}') AS holders, coalesce(t.failures, 0) AS failures,
       t.last_error, t.last_error_at, t.retry_at, t.last_run_at
FROM worker w,
LATERAL (
    SELECT array_agg(l.name ORDER BY c.slot) FILTER (WHERE _is_live(l) AND c.worker_id = w.id) AS holders,
           max(c.claimed_at) FILTER (WHERE _is_live(l)) AS claimed_at,
           max(l.expires_at) FILTER (WHERE NOT _is_live(l)) AS expired_at
    FROM claim c JOIN lease l ON l.id = c.lease_id WHERE c.kind = w.kind AND c.key = w.key
) c,
LATERAL (
    SELECT max(failures) AS failures, min(failing_since) AS failing_since, max(last_error_at) AS last_error_at,
           (array_agg(last_error ORDER BY failures > 0 DESC, last_error_at DESC NULLS LAST))[1] AS last_error,
           max(retry_at) AS retry_at, max(last_run_at) AS last_run_at
    FROM track_record t
    WHERE t.worker_id = w.id
      AND CASE WHEN w.target IS NULL THEN -t.slot IN (SELECT l.id FROM lease l WHERE _is_live(l))
               ELSE t.slot BETWEEN 0 AND w.target - 1 END
) t,
LATERAL (
    -- At the top of the view, this WITH would make a query with a LIMIT work out every row.
    WITH serving AS MATERIALIZED (
        -- A replica that stands by has no claim on its manager row.
        SELECT l.scope, l.kinds,
               (SELECT max(c.claimed_at) FROM claim c
                WHERE c.kind = 'pgfleet.manager' AND c.key = l.scope AND c.lease_id = l.id) AS active_since
        FROM lease l WHERE _is_live(l) AND NOT _is_draining(l)
    )
    SELECT CASE
        WHEN w.suspended THEN 'suspended'
        WHEN w.target = 0 THEN 'disabled'
        WHEN c.holders IS NULL THEN
            CASE WHEN EXISTS (SELECT FROM serving r WHERE w.kind = ANY (r.kinds) AND _in_chain(r.scope, w.scope))
                 THEN 'short' ELSE 'unserved' END
        WHEN t.failures > 0 THEN 'failing'
        WHEN cardinality(c.holders) < coalesce(w.target, (
            SELECT count(r.active_since) FROM serving r WHERE w.kind = ANY (r.kinds) AND _in_chain(r.scope, w.scope)
        )) THEN 'short'
        ELSE 'running' END AS state,
        -- A row with no limit falls short whenever a replica joins.
        (SELECT max(r.active_since) FROM serving r
         WHERE w.target IS NULL AND w.kind = ANY (r.kinds) AND _in_chain(r.scope, w.scope)) AS joined_at
    OFFSET 0
) s
WHERE w.kind <> 'pgfleet.manager';
COMMENT ON VIEW worker_state IS 'Each row with its state: running, short, failing, suspended, disabled or unserved.';
