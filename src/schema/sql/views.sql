-- The public views. They judge leases by the clock, so they are true with no replica up to sweep.

CREATE OR REPLACE VIEW replica AS
SELECT l.id, l.name, l.scope, l.kinds,
       CASE WHEN NOT _is_live(l) THEN 'expired'
            WHEN _is_draining(l) THEN 'draining'
            WHEN EXISTS (SELECT FROM claim c WHERE c.kind = 'pgfleet.manager' AND c.key = l.scope AND c.lease_id = l.id) THEN 'active'
            ELSE 'standby' END AS state,
       CASE WHEN _is_live(l) THEN coalesce(held.instances, 0) ELSE 0 END AS instances,
       l.started_at, l.expires_at - l.ttl AS renewed_at, l.expires_at, l.version,
       l.labels, l.size AS relative_size, coalesce(carried.weight, '{}') AS weight, coalesce(carried.load, '{}') AS load,
       l.ceilings AS max_weight,
       ARRAY(SELECT jsonb_array_elements_text(l.health -> 'sick_in') WHERE _is_live(l)) AS sick_in,
       l.crash_grace
FROM lease l
LEFT JOIN LATERAL (
    SELECT jsonb_object_agg(d.kind, d.weight) AS weight,
           jsonb_object_agg(d.kind, trim_scale(round(d.weight::numeric / l.size, 6))) AS load
    FROM lease_load d WHERE d.lease_id = l.id AND d.weight > 0 AND d.kind <> 'pgfleet.manager' AND _is_live(l)
) carried ON true
LEFT JOIN (SELECT lease_id, count(*) AS instances FROM claim WHERE kind <> 'pgfleet.manager' GROUP BY lease_id) held
    ON held.lease_id = l.id;
COMMENT ON VIEW replica IS 'The replicas: active, standby, draining, or expired and not yet swept.';

CREATE OR REPLACE VIEW instance AS
SELECT c.kind, c.key, CASE WHEN c.slot >= 0 THEN c.slot::integer END AS slot, c.token,
       l.name AS replica, l.id AS replica_id, c.claimed_at,
       coalesce(t.failures, 0) AS failures, t.last_error, t.last_error_at,
       l.labels AS replica_labels, NOT EXISTS (SELECT FROM worker w WHERE w.id = c.worker_id) AS removed,
       (SELECT max(i.at) FROM incident i WHERE i.worker_id = c.worker_id AND i.token = c.token AND i.duration IS NULL) AS stuck_since
FROM claim c
JOIN lease l ON l.id = c.lease_id AND _is_live(l)
LEFT JOIN track_record t ON t.worker_id = c.worker_id AND t.slot = c.slot
WHERE c.kind <> 'pgfleet.manager';
COMMENT ON VIEW instance IS 'The claims of live replicas.';

CREATE OR REPLACE VIEW checkpoint AS
SELECT w.kind, w.key, s.slot::integer AS slot, s.value, s.saved_at
FROM saved_checkpoint s JOIN worker w ON w.id = s.worker_id;
COMMENT ON VIEW checkpoint IS 'The checkpoint of each row and slot that has one.';

CREATE OR REPLACE VIEW mail AS
SELECT w.kind, w.key, m.id, m.state, m.sent_at,
       greatest(statement_timestamp() - m.sent_at, '0') AS age, m.deadline, m.set_aside_at, m.refusal AS reason, m.body
FROM stored_mail m JOIN worker w ON w.id = m.worker_id
WHERE m.state IN ('waiting', 'set_aside') AND (m.deadline <= statement_timestamp()) IS NOT TRUE;
COMMENT ON VIEW mail IS 'The mail that is waiting for an answer, or was set aside.';

CREATE OR REPLACE VIEW history AS
SELECT at, event, kind, key, CASE WHEN slot >= 0 THEN slot::integer END AS slot, token, replica, reason
FROM claim_log WHERE kind <> 'pgfleet.manager';
COMMENT ON VIEW history IS 'Each claim as it was claimed, and then released or expired.';

CREATE OR REPLACE VIEW run AS
SELECT w.kind, w.key, CASE WHEN r.slot >= 0 THEN r.slot::integer END AS slot,
       r.outcome, r.at, r.duration, r.count, r.first_at, r.replica, r.error, r.stuck_in, r.firing_time, r.missed
FROM worker w,
LATERAL (
    SELECT slot, outcome, at, CASE WHEN outcome <> 'recovered' THEN duration END AS duration, count, first_at, replica, error, stuck_in,
           NULL::timestamptz AS firing_time, NULL::integer AS missed
    FROM incident WHERE worker_id = w.id
    UNION ALL
    SELECT s.slot, 'succeeded', one.began, one.micros * interval '1 microsecond', 1, one.began, one.replica, NULL, NULL,
           one.firing_time, one.missed
    FROM recent_success s, unnest(s.began, s.micros, s.replicas, s.firing_times, s.missed) AS one (began, micros, replica, firing_time, missed)
    WHERE s.worker_id = w.id
) r;
COMMENT ON VIEW run IS 'Each row''s recent failures, recoveries and overlong jobs, and the runs of slow rows and schedules.';

CREATE OR REPLACE VIEW activity AS
SELECT at, span * interval '1 microsecond' AS span, replica, lease_id AS replica_id, kind, instances, claims, passes, failures,
       duration * interval '1 microsecond' AS total_duration, max_duration * interval '1 microsecond' AS max_duration,
       polling * interval '1 microsecond' AS thread_time,
       lateness * interval '1 microsecond' AS total_lateness, max_lateness * interval '1 microsecond' AS max_lateness
FROM kind_summary;
COMMENT ON VIEW activity IS 'What each kind''s passes did on each replica, in short spans of the last hour.';

CREATE OR REPLACE VIEW row_activity AS
SELECT s.at, s.span * interval '1 microsecond' AS span, s.replica, s.lease_id AS replica_id, s.kind, w.key, r.passes,
       r.duration * interval '1 microsecond' AS total_duration, r.max_duration * interval '1 microsecond' AS max_duration,
       r.polling * interval '1 microsecond' AS thread_time
FROM kind_summary s,
     unnest(s.row_ids, s.row_passes, s.row_duration, s.row_max_duration, s.row_polling) AS r (id, passes, duration, max_duration, polling),
     LATERAL (SELECT key FROM worker WHERE id = r.id OFFSET 0) w;
COMMENT ON VIEW row_activity IS 'The slowest and the costliest rows of each entry of the view activity.';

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
       coalesce(c.holders, '{}') AS holders, greatest(t.failures, mail.is_stranded::integer) AS failures,
       CASE WHEN mail.is_stranded
            THEN 'mail is waiting, and a row with no limit takes none; give it a target, or drop the mail'
            ELSE t.last_error END AS last_error,
       CASE WHEN mail.is_stranded THEN w.switched_at ELSE t.last_error_at END AS last_error_at, t.retry_at, t.last_run_at,
       w.requires, w.weight, s.wait_reason,
       -- It is all one subquery, so that a reader who does not ask for it pays nothing.
       (SELECT nullif(CASE WHEN t.failures > 0 OR this.schedule IS NULL THEN (
                   SELECT min(greatest(r.retry_at, coalesce(
                              -- A later holder of a healthy row counts from the last run instead.
                              CASE WHEN r.failures > 0 OR r.next_tick_at = 'infinity'
                                        OR (SELECT true FROM claim WHERE token = r.token) THEN r.next_tick_at END,
                              r.last_run_at + _micros(w.poll_rate) * interval '1 microsecond')))
                   FROM track_record r
                   WHERE r.worker_id = w.id AND (r.failures > 0 OR this.schedule IS NULL)
                     AND CASE WHEN w.target IS NULL THEN -r.slot IN (SELECT l.id FROM lease l WHERE _is_live(l))
                              ELSE r.slot BETWEEN 0 AND w.target - 1 END)
               -- A time that was worked out for an earlier expression says nothing.
               ELSE (SELECT to_timestamp(jsonb_path_query_first(k.value, '$.due_at ? (@ >= 0 && @ < 1e11)')::bigint) FROM saved_checkpoint k
                     WHERE k.worker_id = w.id AND k.slot = 0 AND k.value -> 'schedule' = this.schedule)
               END, 'infinity')
        FROM (SELECT _schedule_of(w.config) AS schedule OFFSET 0) this
        WHERE NOT w.suspended AND w.target IS DISTINCT FROM 0
          AND (this.schedule IS NOT NULL OR w.poll_rate >= interval '1 minute' OR t.failures > 0)) AS next_run_at,
       stuck.at AS stuck_since, stuck.stuck_in
FROM worker w
LEFT JOIN LATERAL (
    SELECT i.at, i.stuck_in FROM incident i
    WHERE i.worker_id = w.id AND i.duration IS NULL
      AND (SELECT _is_live(l) FROM claim c JOIN lease l ON l.id = c.lease_id WHERE c.token = i.token)
    ORDER BY i.at LIMIT 1
) stuck ON true,
LATERAL (
    SELECT array_agg(l.name ORDER BY c.slot) FILTER (WHERE _is_live(l) AND c.worker_id = w.id) AS holders,
           array_agg(c.slot) FILTER (WHERE _is_live(l) AND c.worker_id = w.id) AS held_slots,
           -- Only for a row that can have a holder and still lack one, since most rows cannot.
           array_agg(l.id) FILTER (WHERE w.target IS DISTINCT FROM 1 AND c.worker_id = w.id) AS holder_ids,
           max(c.claimed_at) FILTER (WHERE _is_live(l)) AS claimed_at,
           max(l.expires_at) FILTER (WHERE NOT _is_live(l)) AS expired_at
    FROM claim c JOIN lease l ON l.id = c.lease_id WHERE c.kind = w.kind AND c.key = w.key
) c,
LATERAL (
    SELECT max(failures) AS failures, max(last_error_at) AS last_error_at,
           -- A slot with no holder cannot recover, and its old error would hide why it has none.
           bool_or(failures > 0 AND slot = ANY (c.held_slots)) AS is_failing,
           min(failing_since) FILTER (WHERE slot = ANY (c.held_slots)) AS failing_since,
           (array_agg(last_error ORDER BY failures > 0 DESC, last_error_at DESC NULLS LAST))[1] AS last_error,
           max(retry_at) AS retry_at, max(last_run_at) AS last_run_at
    FROM track_record t
    WHERE t.worker_id = w.id
      AND CASE WHEN w.target IS NULL THEN -t.slot IN (SELECT l.id FROM lease l WHERE _is_live(l))
               ELSE t.slot BETWEEN 0 AND w.target - 1 END
) t,
LATERAL (SELECT w.target IS NULL AND EXISTS (
    SELECT FROM stored_mail m WHERE m.worker_id = w.id AND m.state = 'waiting' AND m.deadline IS NULL OFFSET 0) AS is_stranded) mail,
LATERAL (
    -- At the top of the view, this WITH would make a query with a LIMIT work out every row.
    WITH serving AS MATERIALIZED (
        -- A replica that stands by has no claim on its manager row.
        SELECT l.id, l.scope, l.kinds, l.labels,
               (SELECT max(c.claimed_at) FROM claim c
                WHERE c.kind = 'pgfleet.manager' AND c.key = l.scope AND c.lease_id = l.id) AS active_since,
               -- How much more weight it may claim, for each kind in which it has a ceiling.
               (SELECT jsonb_object_agg(most.key, most.value::numeric - coalesce(d.weight, 0))
                FROM jsonb_each(l.ceilings) most LEFT JOIN lease_load d ON d.lease_id = l.id AND d.kind = most.key) AS room
        FROM lease l WHERE _is_live(l) AND NOT _is_draining(l)
    ), eligible AS NOT MATERIALIZED (
        SELECT * FROM serving r WHERE _is_eligible(r.kinds, r.scope, r.labels, w.kind, w.scope, w.requires)
    )
    SELECT CASE
        WHEN w.suspended THEN 'suspended'
        WHEN w.target = 0 THEN 'disabled'
        WHEN c.holders IS NULL THEN CASE WHEN EXISTS (SELECT FROM eligible) THEN 'short' ELSE 'unserved' END
        WHEN t.is_failing OR mail.is_stranded THEN 'failing'
        WHEN cardinality(c.holders) < coalesce(w.target, (SELECT count(active_since) FROM eligible)) THEN 'short'
        ELSE 'running' END AS state,
        -- A row with no limit falls short whenever a replica joins.
        (SELECT max(active_since) FROM eligible WHERE w.target IS NULL) AS joined_at,
        CASE WHEN w.suspended OR w.target = 0 THEN NULL
             WHEN cardinality(c.holders) >= coalesce(w.target, (SELECT count(active_since) FROM eligible)) THEN NULL
        ELSE coalesce(
            -- Of the replicas that do not hold the row, the one that comes nearest to taking it gives the reason.
            (SELECT (ARRAY['missing_labels', 'standby', 'no_room', 'pending'])[max(
                        CASE WHEN NOT r.labels @> w.requires THEN 1
                             WHEN r.active_since IS NULL THEN 2
                             WHEN (r.room -> w.kind)::numeric < w.weight THEN 3
                             ELSE 4 END)]
             FROM serving r
             WHERE w.kind = ANY (r.kinds) AND _in_chain(r.scope, w.scope) AND array_position(c.holder_ids, r.id) IS NULL),
            'no_replica')
        END AS wait_reason
    OFFSET 0
) s
WHERE w.kind <> 'pgfleet.manager';
COMMENT ON VIEW worker_state IS 'Each row with its state: running, short, failing, suspended, disabled or unserved.';
