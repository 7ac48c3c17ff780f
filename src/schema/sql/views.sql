-- The public views. They judge leases by the clock, so they are true with no replica up to sweep.

CREATE OR REPLACE VIEW replica AS
SELECT l.id, l.name, l.scope, l.kinds,
       CASE WHEN NOT _is_live(l) THEN 'expired'
            WHEN _is_draining(l) THEN 'draining'
            WHEN l.active_since IS NOT NULL THEN 'active'
            ELSE 'standby' END AS state,
       coalesce(held.claims, 0) AS instances,
       l.started_at, l.expires_at - l.ttl AS renewed_at, l.expires_at, l.version,
       l.labels, l.size AS relative_size, coalesce(held.weight, '{}') AS weight, coalesce(held.load, '{}') AS load,
       l.ceilings AS max_weight,
       ARRAY(SELECT kind COLLATE "C" FROM jsonb_array_elements_text(l.health -> 'sick_in') AS kind
             WHERE _is_live(l) ORDER BY 1) AS sick_in,
       l.crash_grace
FROM lease l
LEFT JOIN LATERAL (
    SELECT sum(d.claims)::bigint AS claims, jsonb_object_agg(d.kind, d.weight) AS weight,
           jsonb_object_agg(d.kind, trim_scale(round(d.weight::numeric / l.size, 6))) AS load
    FROM lease_load d WHERE d.lease_id = l.id AND d.weight > 0 AND _is_live(l)
) held ON true;
COMMENT ON VIEW replica IS 'The replicas: active, standby, draining, or expired and not yet swept.';

CREATE OR REPLACE VIEW instance AS
SELECT w.kind, w.key, CASE WHEN s.slot >= 0 THEN s.slot::integer END AS slot, s.token,
       l.name AS replica, l.id AS replica_id, s.claimed_at, s.failures, s.last_error, s.last_error_at,
       l.labels AS replica_labels, w.removed,
       (SELECT max(i.at) FROM incident i
        WHERE i.worker_id = s.worker_id AND i.token = s.token AND i.duration IS NULL) AS stuck_since
FROM (SELECT id, kind, key, false AS removed FROM worker UNION ALL SELECT id, kind, key, true FROM worker_removal) w
JOIN slot s ON s.worker_id = w.id
JOIN lease l ON l.id = s.lease_id AND _is_live(l)
-- A row that was restored under its old id is in both tables.
WHERE NOT w.removed OR (SELECT id FROM worker WHERE id = w.id) IS NULL;
COMMENT ON VIEW instance IS 'The claims of live replicas.';

CREATE OR REPLACE VIEW checkpoint AS
SELECT w.kind, w.key, s.slot::integer AS slot, s.value, s.saved_at
FROM saved_checkpoint s JOIN (SELECT id, kind, key FROM worker UNION ALL SELECT id, kind, key FROM retired_worker) w ON w.id = s.worker_id;
COMMENT ON VIEW checkpoint IS 'The checkpoint of each row and slot that has one, also of retired rows.';

CREATE OR REPLACE VIEW mail AS
SELECT w.kind, w.key, coalesce(m.sent_as, m.id) AS id, m.state, m.sent_at,
       greatest(statement_timestamp() - coalesce(m.deliver_at, m.sent_at), '0') AS age, m.deadline, m.set_aside_at, m.refusal AS reason, m.body,
       m.deliver_at, m.timer, m.idempotency_key, m.traceparent, m.failures + m.crashes AS tries
FROM stored_mail m JOIN (SELECT id, kind, key FROM worker UNION ALL SELECT id, kind, key FROM retired_worker) w ON w.id = m.worker_id
WHERE m.state IN ('waiting', 'delayed', 'set_aside') AND (m.deadline <= statement_timestamp()) IS NOT TRUE;
COMMENT ON VIEW mail IS 'The mail that is waiting for an answer, is delayed, or was set aside.';

-- A held slot's event has its row's name in one table and its time in another. Each side of the join is a union of
-- bare tables, so that indexes serve a search by name and a page by time alike. An entry of the log joins itself.
CREATE OR REPLACE VIEW history AS
SELECT e.at, e.event, w.kind, w.key, CASE WHEN e.slot >= 0 THEN e.slot::integer END AS slot, e.token,
       coalesce(e.replica, l.name) AS replica, e.reason
FROM (
    SELECT 0::bigint AS id, ctid AS entry, at, event, slot, token, replica, reason, NULL::bigint AS lease_id FROM claim_log
    UNION ALL SELECT 0::bigint, ctid, claimed_at, 'claimed', slot, token, replica, NULL, NULL FROM claim_log
    UNION ALL SELECT worker_id, '(0,0)', claimed_at, 'claimed', slot, token, NULL, NULL, lease_id FROM slot
) e
JOIN (
    SELECT 0::bigint AS id, ctid AS entry, kind, key, false AS removed FROM claim_log
    UNION ALL SELECT id, '(0,0)', kind, key, false FROM worker
    UNION ALL SELECT id, '(0,0)', kind, key, true FROM worker_removal
) w USING (id, entry)
LEFT JOIN lease l ON l.id = e.lease_id
WHERE e.at IS NOT NULL AND w.kind <> 'pgfleet.manager' AND (e.id = 0 OR e.lease_id IS NOT NULL)
  AND (NOT w.removed OR (SELECT id FROM worker WHERE id = w.id) IS NULL);
COMMENT ON VIEW history IS 'Each claim as it was claimed, and then released or expired.';

-- The union is of bare tables, so that the planner can look one row's runs up, and read all of them in one scan.
CREATE OR REPLACE VIEW run AS
SELECT w.kind, w.key, CASE WHEN r.slot >= 0 THEN r.slot::integer END AS slot, r.outcome, coalesce(r.at, one.began) AS at,
       CASE WHEN r.outcome <> 'recovered' THEN coalesce(r.duration, one.micros * interval '1 microsecond') END AS duration,
       r.count, coalesce(r.first_at, one.began) AS first_at, coalesce(r.replica, one.replica) AS replica, r.error, r.stuck_in,
       one.firing_time, one.missed, r.trace_id
FROM worker w
JOIN (
    SELECT worker_id, slot, outcome, at, duration, count, first_at, replica, error, stuck_in, NULL::timestamptz[] AS began,
           NULL::bigint[] AS micros, NULL::text[] AS replicas, NULL::timestamptz[] AS firing_times, NULL::integer[] AS missed,
           trace_id
    FROM incident
    UNION ALL
    SELECT worker_id, slot, 'succeeded', NULL, NULL, 1::bigint, NULL, NULL, NULL, NULL, began, micros, replicas, firing_times, missed,
           NULL
    FROM recent_success
) r ON r.worker_id = w.id
LEFT JOIN LATERAL unnest(r.began, r.micros, r.replicas, r.firing_times, r.missed)
    AS one (began, micros, replica, firing_time, missed) ON true;
COMMENT ON VIEW run IS 'Each row''s recent failures, recoveries and overlong jobs, and the runs of slow rows and schedules.';

CREATE OR REPLACE VIEW activity AS
SELECT at, span * interval '1 microsecond' AS span, replica, lease_id AS replica_id,
       coalesce(idle.key COLLATE "C", kind) AS kind, coalesce(idle.value::bigint, instances) AS instances, claims, passes, failures,
       duration * interval '1 microsecond' AS total_duration, max_duration * interval '1 microsecond' AS max_duration,
       polling * interval '1 microsecond' AS thread_time,
       lateness * interval '1 microsecond' AS total_lateness, max_lateness * interval '1 microsecond' AS max_lateness,
       coalesce(timed, passes) AS timed
FROM kind_summary LEFT JOIN LATERAL jsonb_each(idle_kinds) idle ON true;
COMMENT ON VIEW activity IS 'What each kind''s passes did on each replica, in short spans of the last hour.';

CREATE OR REPLACE VIEW row_activity AS
SELECT s.at, s.span * interval '1 microsecond' AS span, s.replica, s.lease_id AS replica_id, s.kind, w.key, r.passes,
       r.duration * interval '1 microsecond' AS total_duration, r.max_duration * interval '1 microsecond' AS max_duration,
       r.polling * interval '1 microsecond' AS thread_time, coalesce(r.timed, r.passes) AS timed
FROM kind_summary s,
     unnest(s.row_ids, s.row_passes, s.row_duration, s.row_max_duration, s.row_polling, s.row_timed)
         AS r (id, passes, duration, max_duration, polling, timed),
     LATERAL (SELECT key FROM worker WHERE id = r.id OFFSET 0) w;
COMMENT ON VIEW row_activity IS 'The slowest and the costliest rows of each entry of the view activity.';

-- Whether a row with this target should have this slot.
CREATE OR REPLACE FUNCTION _is_wanted(slot bigint, target integer) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN CASE WHEN target IS NULL THEN slot < 0 ELSE slot BETWEEN 0 AND target - 1 END;

-- It serves one row and a million alike. Slot 0 is joined, and settles most rows. The rest is in subqueries, which run
-- only for the rows and the columns that need them. Each LATERAL with no FROM only names expressions.
CREATE OR REPLACE VIEW worker_state AS
SELECT w.kind, w.key, w.scope, w.poll_rate, w.target, w.suspended, w.suspended_reason, w.config, w.configured_at,
       judged.state,
       CASE judged.state
           WHEN 'suspended' THEN w.switched_at
           WHEN 'disabled' THEN w.switched_at
           WHEN 'failing' THEN coalesce((
               SELECT min(s.failing_since) FROM slot s
               WHERE s.worker_id = w.id AND s.lease_id = ANY (leases.live) AND _is_wanted(s.slot, w.target)),
               greatest(w.switched_at, (SELECT min(coalesce(m.deliver_at, m.sent_at)) FROM stored_mail m WHERE m.worker_id = w.id AND m.state = 'waiting')))
           WHEN 'running' THEN (
               SELECT max(greatest(s.claimed_at, CASE WHEN _is_wanted(s.slot, w.target) THEN s.last_error_at END)) FROM slot s
               WHERE s.worker_id = w.id AND s.lease_id = ANY (leases.live))
           ELSE greatest(
               w.switched_at,
               CASE WHEN own.has_more_slots
                    THEN (SELECT max(greatest(s.claimed_at, s.freed_at, CASE WHEN NOT _is_live(l) THEN l.expires_at END))
                          FROM slot s LEFT JOIN lease l ON l.id = s.lease_id WHERE s.worker_id = w.id)
                    ELSE greatest(first.claimed_at, first.freed_at,
                                  (SELECT l.expires_at FROM lease l WHERE l.id = first.lease_id AND NOT _is_live(l))) END,
               -- A row with no limit keeps no free slot, and falls short whenever a replica joins.
               CASE WHEN w.target IS NULL THEN (
                   SELECT max(at) FROM (SELECT at FROM claim_log h WHERE h.kind = w.kind AND h.key = w.key
                                        UNION ALL SELECT unnest(eligible.active_since)) changes) END)
       END AS since,
       CASE WHEN own.has_more_slots THEN ARRAY(SELECT l.name FROM slot s JOIN lease l ON l.id = s.lease_id AND _is_live(l)
                                               WHERE s.worker_id = w.id ORDER BY s.slot)
            WHEN own.first_is_held THEN ARRAY[leases.names[array_position(leases.live, first.lease_id)]]
            ELSE '{}' END AS holders,
       greatest(record.failures, own.has_stranded_mail::integer) AS failures,
       CASE WHEN own.has_stranded_mail
            THEN 'mail is waiting, and a row with no limit takes none; give it a target, or drop the mail'
            ELSE record.last_error END AS last_error,
       CASE WHEN own.has_stranded_mail THEN w.switched_at ELSE record.last_error_at END AS last_error_at,
       record.retry_at, record.last_run_at, w.requires, w.weight,
       -- Of the replicas that do not hold the row, the one that comes nearest to taking it gives the reason.
       CASE WHEN NOT w.suspended AND w.target IS DISTINCT FROM 0 AND cardinality(own.holders) < greatest(wanted.holders, 1)
       THEN coalesce((
           SELECT (ARRAY['missing_labels', 'standby', 'no_room', 'pending'])[max(
                      CASE WHEN NOT l.labels @> w.requires THEN 1
                           WHEN l.active_since IS NULL THEN 2
                           WHEN (l.ceilings -> w.kind)::numeric - w.weight < coalesce(
                               (SELECT d.weight FROM lease_load d WHERE d.lease_id = l.id AND d.kind = w.kind), 0) THEN 3
                           ELSE 4 END)]
           FROM lease l
           WHERE l.id = ANY (leases.serving) AND w.kind = ANY (l.kinds) AND _in_chain(l.scope, w.scope)
             AND l.id <> ALL (own.holders)), 'no_replica')
       END AS wait_reason,
       nullif(CASE WHEN w.suspended OR w.target = 0 THEN NULL
                   WHEN _schedule_of(w.config) IS NULL
                       THEN CASE WHEN w.poll_rate >= interval '1 minute' OR record.failures > 0 THEN record.next_tick_at END
                   WHEN record.failures > 0 THEN record.next_try_at
                   -- A time that was worked out for an earlier expression says nothing.
                   ELSE (SELECT to_timestamp(jsonb_path_query_first(k.value, '$.due_at ? (@ >= 0 && @ < 1e11)')::bigint)
                         FROM saved_checkpoint k
                         WHERE k.worker_id = w.id AND k.slot = 0 AND k.value -> 'schedule' = _schedule_of(w.config))
              END, 'infinity') AS next_run_at,
       CASE WHEN EXISTS (SELECT FROM incident i WHERE i.worker_id = w.id AND i.duration IS NULL)
            THEN (stuck.job).at END AS stuck_since,
       (stuck.job).stuck_in
FROM worker w
LEFT JOIN slot first ON first.worker_id = w.id AND first.slot = 0
-- The live replicas. Those that serve are not draining.
CROSS JOIN (
    SELECT coalesce(array_agg(id), '{}') AS live, array_agg(name) AS names,
           array_agg(id) FILTER (WHERE NOT _is_draining(l)) AS serving,
           ARRAY(SELECT DISTINCT unnest(kinds) FROM lease l WHERE _is_live(l)) AS kinds,
           ARRAY(SELECT DISTINCT unnest(kinds) FROM lease l
                 WHERE _is_live(l) AND NOT _is_draining(l) AND scope = '') AS kinds_in_every_scope
    FROM lease l WHERE _is_live(l)
) leases
-- The track record of the slots that the row should have.
LEFT JOIN LATERAL (
    SELECT max(failures) AS failures, max(last_error_at) AS last_error_at,
           (array_agg(last_error ORDER BY failures > 0 DESC, last_error_at DESC NULLS LAST))[1] AS last_error,
           max(retry_at) AS retry_at, max(last_run_at) AS last_run_at,
           min(next.at) AS next_tick_at, min(next.at) FILTER (WHERE failures > 0) AS next_try_at
    FROM slot s,
    -- A later holder of a healthy row counts from the last run instead.
    LATERAL (SELECT greatest(s.retry_at, coalesce(
        CASE WHEN s.failures > 0 OR s.next_tick_at = 'infinity' OR s.lease_id IS NOT NULL AND s.report > 0 THEN s.next_tick_at END,
        s.last_run_at + _micros(w.poll_rate) * interval '1 microsecond')) AS at) next
    WHERE s.worker_id = w.id AND _is_wanted(s.slot, w.target) AND (s.slot >= 0 OR s.lease_id = ANY (leases.live))
) record ON true,
LATERAL (
    SELECT first.lease_id = ANY (leases.live) AS first_is_held,
           EXISTS (SELECT FROM slot s WHERE s.worker_id = w.id AND s.slot <> 0) AS has_more_slots,
           ARRAY(SELECT s.lease_id FROM slot s WHERE s.worker_id = w.id AND s.lease_id = ANY (leases.live)) AS holders,
           w.target IS NULL AND (SELECT true FROM stored_mail m
                                 WHERE m.worker_id = w.id AND m.state = 'waiting' AND m.deadline IS NULL
                                 LIMIT 1) IS NOT NULL AS has_stranded_mail
) own,
-- For each replica that may run the row, since when it is active, or NULL if it stands by.
LATERAL (
    SELECT ARRAY(SELECT l.active_since FROM lease l WHERE l.id = ANY (leases.serving)
                   AND _is_eligible(l.kinds, l.scope, l.labels, w.kind, w.scope, w.requires)) AS active_since
) eligible,
LATERAL (SELECT coalesce(w.target, cardinality(array_remove(eligible.active_since, NULL))) AS holders) wanted,
-- The state. The third and fourth cases only save work.
LATERAL (
    SELECT CASE
        WHEN w.suspended THEN 'suspended'
        WHEN w.target = 0 THEN 'disabled'
        WHEN w.target = 1 AND own.first_is_held THEN CASE WHEN first.failures > 0 THEN 'failing' ELSE 'running' END
        WHEN w.kind <> ALL (leases.kinds) THEN 'unserved'
        ELSE coalesce(
            CASE WHEN own.first_is_held OR own.has_more_slots THEN (
                -- A slot with no holder cannot recover, and its old error would hide why it has none.
                SELECT CASE WHEN own.has_stranded_mail OR bool_or(s.failures > 0 AND _is_wanted(s.slot, w.target)) THEN 'failing'
                            WHEN count(*) < wanted.holders THEN 'short'
                            ELSE 'running' END
                FROM slot s WHERE s.worker_id = w.id AND s.lease_id = ANY (leases.live) HAVING count(*) > 0) END,
            CASE WHEN w.kind = ANY (leases.kinds_in_every_scope) AND w.requires = '{}' OR eligible.active_since <> '{}'
                 THEN 'short' ELSE 'unserved' END)
        END AS state
) judged,
-- The job that has been stuck for longest.
LATERAL (
    SELECT (SELECT i FROM incident i
            WHERE i.worker_id = w.id AND i.duration IS NULL
              AND (SELECT s.lease_id FROM slot s WHERE s.token = i.token) = ANY (leases.live)
            ORDER BY i.at LIMIT 1) AS job
) stuck
-- This leaves out manager rows, and those for a query that no replica has any more.
WHERE NOT starts_with(w.kind, 'pgfleet.') OR w.kind IN (SELECT unnest(kinds) FROM lease l WHERE _is_live(l));
COMMENT ON VIEW worker_state IS 'Each row with its state: running, short, failing, suspended, disabled or unserved.';
