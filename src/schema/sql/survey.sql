-- The states of all rows at once, for `status`, `check` and searches by state.
--
-- The view `worker_state` looks each row's claims up, which suits a few rows and takes many seconds for a
-- million. These functions read each table once instead. A test holds them to the view's answers.

-- Each row of a kind, in a scope and with some text in its key, where NULL is any. `is_recent` says
-- that a row which is failing, short or unserved came to be so after `recent_from`. `skip_plain` saves the
-- work on most rows that are running and not stuck, by leaving them out.
CREATE OR REPLACE FUNCTION _row_states(of_kind text, within text, search text, recent_from timestamptz, skip_plain boolean) RETURNS TABLE (
    id bigint, kind text, key text, state text, stuck_since timestamptz, lacks_room boolean, waits_to_retry boolean,
    is_recent boolean, first_holder bigint, other_holders bigint[]
) LANGUAGE sql STABLE AS $$
    WITH live AS MATERIALIZED (
        SELECT coalesce(array_agg(l.id), '{}') AS ids FROM lease l WHERE _is_live(l)
    ), lapsed AS MATERIALIZED (
        SELECT array_agg(l.id) AS ids FROM lease l WHERE NOT _is_live(l) AND l.expires_at >= recent_from
    ), serving AS MATERIALIZED (
        SELECT l.id, l.scope, l.kinds, l.labels,
               (SELECT max(c.claimed_at) FROM claim c
                WHERE c.kind = 'pgfleet.manager' AND c.key = l.scope AND c.lease_id = l.id) AS active_since,
               (SELECT jsonb_object_agg(most.key, most.value::numeric - coalesce(d.weight, 0))
                FROM jsonb_each(l.ceilings) most LEFT JOIN lease_load d ON d.lease_id = l.id AND d.kind = most.key) AS room
        FROM lease l WHERE _is_live(l) AND NOT _is_draining(l)
    ), chosen AS (
        SELECT w.id, w.kind, w.key, w.scope, w.requires, w.weight, w.target, w.suspended, w.switched_at, first.lease_id AS first_holder
        FROM worker w
        -- Nearly every claim is on slot 0, so those are joined without being grouped. The sum makes the planner
        -- expect few, and so hash them and not the rows, which are much wider.
        LEFT JOIN (SELECT worker_id, lease_id FROM claim
                   WHERE slot + 0 = 0 AND lease_id = ANY ((SELECT ids FROM live)::bigint[])) first ON first.worker_id = w.id
        WHERE w.kind <> 'pgfleet.manager' AND (of_kind IS NULL OR w.kind = of_kind)
          AND (within IS NULL OR starts_with(w.scope || '/', within || '/'))
          AND (search IS NULL OR strpos(lower(w.key), lower(search COLLATE "C")) > 0)
          AND (NOT skip_plain OR first.lease_id IS NULL OR w.target IS DISTINCT FROM 1 OR w.suspended
               -- The planner takes an array for small, and so always hashes it.
               OR w.id IN (SELECT unnest(ARRAY(SELECT worker_id FROM track_record WHERE failures > 0
                                               UNION ALL SELECT worker_id FROM incident WHERE duration IS NULL))))
        OFFSET 0
    ), joined AS (
        SELECT w.*, others.leases AS other_holders,
               (w.first_holder IS NOT NULL)::integer + coalesce(cardinality(others.leases), 0) AS held,
               CASE WHEN w.target IS NOT NULL THEN w.target
                    ELSE (SELECT count(r.active_since)::integer FROM serving r
                          WHERE _is_eligible(r.kinds, r.scope, r.labels, w.kind, w.scope, w.requires)) END AS wanted,
               failing.worker_id IS NOT NULL AS is_failing, failing.since AS failing_since, failing.waits,
               w.target IS NULL AND EXISTS (
                   SELECT FROM stored_mail m WHERE m.worker_id = w.id AND m.state = 'waiting' AND m.deadline IS NULL OFFSET 0) AS has_stranded_mail,
               stuck.since AS stuck_since
        FROM chosen w
        LEFT JOIN (SELECT worker_id, array_agg(lease_id) AS leases FROM claim
                   WHERE slot <> 0 AND lease_id = ANY ((SELECT ids FROM live)::bigint[]) GROUP BY worker_id) others ON others.worker_id = w.id
        LEFT JOIN (SELECT t.worker_id, t.slot < 0 AS has_no_limit, min(t.failing_since) AS since,
                          -- The next try may come a little after that time, and its report takes a moment.
                          bool_and((t.retry_at > now() - interval '5 minutes'
                                    AND greatest(t.retry_at, t.next_tick_at) > now() - interval '10 seconds') IS TRUE) AS waits
                   FROM track_record t
                   WHERE t.failures > 0 AND (t.slot <= 0 OR t.slot < (SELECT target FROM worker WHERE id = t.worker_id))
                     AND EXISTS (SELECT FROM claim c WHERE c.worker_id = t.worker_id AND c.slot = t.slot
                                                       AND c.lease_id + 0 = ANY ((SELECT ids FROM live)::bigint[]) OFFSET 0)
                   GROUP BY 1, 2) failing ON failing.worker_id = w.id AND failing.has_no_limit = (w.target IS NULL)
        LEFT JOIN (SELECT i.worker_id, min(i.at) AS since FROM incident i
                   WHERE i.duration IS NULL AND (SELECT lease_id FROM claim WHERE token = i.token) = ANY ((SELECT ids FROM live)::bigint[])
                   GROUP BY 1) stuck ON stuck.worker_id = w.id
    )
    SELECT w.id, w.kind, w.key,
           CASE WHEN w.suspended THEN 'suspended'
                WHEN w.target = 0 THEN 'disabled'
                WHEN w.held > 0 THEN CASE WHEN w.is_failing OR w.has_stranded_mail THEN 'failing' WHEN w.held < w.wanted THEN 'short' ELSE 'running' END
                -- These two settle most rows without a look at each replica.
                WHEN w.kind <> ALL (ARRAY(SELECT DISTINCT unnest(kinds) FROM serving)) THEN 'unserved'
                WHEN w.requires = '{}' AND w.kind = ANY (ARRAY(SELECT DISTINCT unnest(kinds) FROM serving WHERE scope = '')) THEN 'short'
                WHEN EXISTS (SELECT FROM serving r WHERE _is_eligible(r.kinds, r.scope, r.labels, w.kind, w.scope, w.requires)) THEN 'short'
                ELSE 'unserved' END,
           w.stuck_since,
           CASE WHEN w.held < w.wanted AND NOT w.suspended AND w.kind = ANY (ARRAY(SELECT DISTINCT jsonb_object_keys(room) FROM serving))
                THEN (SELECT bool_and(((r.room -> w.kind)::numeric < w.weight) IS TRUE) FROM serving r
                      WHERE r.active_since IS NOT NULL AND _is_eligible(r.kinds, r.scope, r.labels, w.kind, w.scope, w.requires)
                        AND r.id IS DISTINCT FROM w.first_holder AND array_position(w.other_holders, r.id) IS NULL) END IS TRUE,
           w.waits IS TRUE AND w.held >= w.wanted AND NOT w.has_stranded_mail,
           -- A row may have been inserted with a time in the future, which would hide it for ever.
           CASE WHEN recent_from IS NULL OR w.switched_at > now() + interval '1 minute' THEN false
                WHEN w.switched_at >= recent_from THEN true
                WHEN w.held > 0 AND w.is_failing THEN w.failing_since >= recent_from
                -- These two are looked up, since after a deploy every row is in the history, and few are amiss.
                WHEN (SELECT ids FROM lapsed) IS NOT NULL AND EXISTS (
                    SELECT FROM claim c WHERE c.kind = w.kind AND c.key = w.key AND c.lease_id + 0 = ANY ((SELECT ids FROM lapsed)::bigint[]) OFFSET 0) THEN true
                WHEN (SELECT max(at) FROM claim_log) >= recent_from AND EXISTS (
                    SELECT FROM claim_log h WHERE h.kind = w.kind AND h.key = w.key AND h.at + interval '0' >= recent_from OFFSET 0) THEN true
                WHEN w.target IS NULL THEN EXISTS (
                    SELECT FROM serving r
                    WHERE r.active_since >= recent_from AND _is_eligible(r.kinds, r.scope, r.labels, w.kind, w.scope, w.requires))
                END IS TRUE,
           w.first_holder, w.other_holders
    FROM joined w
$$;

-- Counts the rows by kind and state, and picks up to `most` of those with a problem. The picks take turns
-- among kinds and sorts of problem, so that a flood of one does not hide another.
--
-- Whatever the statistics say, a join here is a hash join, with memory for a million rows.
CREATE OR REPLACE FUNCTION _count_rows(of_kind text, within text, grace interval, overlook_retries boolean, most integer) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET jit = off SET plan_cache_mode = force_custom_plan
SET enable_nestloop = off SET enable_mergejoin = off SET enable_sort = off SET work_mem = '64MB' SET hash_mem_multiplier = 2 AS $$
DECLARE
    recent_from CONSTANT timestamptz := now() - nullif(grace, '0');
BEGIN
    RETURN (
        WITH groups AS MATERIALIZED (
            SELECT kind, state, is_stuck, lacks_room, is_overlooked, is_problem, count(*) AS rows,
                   (array_agg(id) FILTER (WHERE is_problem))[:most] AS picks
            FROM _row_states(of_kind, within, NULL, recent_from, true) r,
            LATERAL (SELECT r.stuck_since IS NOT NULL AS is_stuck,
                            overlook_retries AND r.waits_to_retry AND r.state = 'failing' AS is_overlooked) sorted,
            LATERAL (SELECT r.state IN ('failing', 'short', 'unserved') AND NOT r.is_recent AND NOT is_overlooked
                            OR is_stuck AND (r.stuck_since >= recent_from) IS NOT TRUE AS is_problem) judged
            GROUP BY 1, 2, 3, 4, 5, 6
        ), totals AS MATERIALIZED (
            SELECT kind, count(*) AS total FROM worker
            WHERE (of_kind IS NULL OR kind = of_kind) AND (within IS NULL OR starts_with(scope || '/', within || '/'))
            GROUP BY kind HAVING kind <> 'pgfleet.manager'
        )
        SELECT jsonb_build_object(
            'rows', (SELECT coalesce(sum(total), 0) FROM totals),
            'problem_rows', coalesce(sum(rows) FILTER (WHERE is_problem), 0),
            'stuck_rows', coalesce(sum(rows) FILTER (WHERE is_problem AND is_stuck), 0),
            'rows_without_room', coalesce(sum(rows) FILTER (WHERE is_problem AND lacks_room), 0),
            'rows_waiting_to_retry', coalesce(sum(rows) FILTER (WHERE is_overlooked AND NOT is_problem), 0),
            'kinds', ARRAY(
                SELECT to_jsonb(k) FROM (
                    SELECT kind, total AS rows, total - coalesce(sum(rows) FILTER (WHERE state <> 'running'), 0) AS running,
                           coalesce(sum(rows) FILTER (WHERE state = 'failing'), 0) AS failing,
                           coalesce(sum(rows) FILTER (WHERE state = 'short'), 0) AS short,
                           coalesce(sum(rows) FILTER (WHERE state = 'unserved'), 0) AS unserved,
                           coalesce(sum(rows) FILTER (WHERE state = 'suspended'), 0) AS suspended,
                           coalesce(sum(rows) FILTER (WHERE state = 'disabled'), 0) AS disabled,
                           coalesce(sum(rows) FILTER (WHERE is_stuck), 0) AS stuck
                    FROM totals LEFT JOIN groups USING (kind) GROUP BY kind, total) k
                ORDER BY kind COLLATE "C"),
            'problems', ARRAY(
                SELECT (SELECT jsonb_build_array(w.kind, w.key) FROM worker w WHERE w.id = picked.id)
                FROM (SELECT pick.id FROM groups, unnest(picks) WITH ORDINALITY AS pick (id, turn)
                      ORDER BY turn, NOT is_stuck, state, kind COLLATE "C" LIMIT most) picked),
            'suspended_managers', ARRAY(
                SELECT jsonb_build_object('scope', key, 'reason', suspended_reason, 'since', switched_at) FROM worker
                WHERE kind = 'pgfleet.manager' AND suspended AND _in_chain(key, coalesce(within, '')) ORDER BY key LIMIT 100),
            'set_aside_mail', (
                SELECT count(*) FROM (SELECT worker_id FROM stored_mail WHERE state = 'set_aside' LIMIT 10000) m
                WHERE (SELECT true FROM worker w WHERE w.id = m.worker_id AND w.kind = coalesce(of_kind, w.kind)
                                                   AND (within IS NULL OR starts_with(w.scope || '/', within || '/')))))
        FROM groups);
END $$;

-- The kinds and keys of the first `most` rows after `after` that pass every filter which is not NULL.
CREATE OR REPLACE FUNCTION _find_rows(
    of_kind text, within text, search text, held_by text, states text[], only_stuck boolean, only_problems boolean,
    after text[], most integer
) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET jit = off SET plan_cache_mode = force_custom_plan
SET enable_nestloop = off SET enable_mergejoin = off SET work_mem = '64MB' SET hash_mem_multiplier = 2 AS $$
DECLARE
    leases CONSTANT bigint[] := ARRAY(SELECT id FROM lease WHERE name = held_by);
    skip_plain CONSTANT boolean := only_stuck OR only_problems OR ('running' <> ALL (states)) IS TRUE;
BEGIN
    RETURN (
        SELECT coalesce(jsonb_agg(jsonb_build_array(kind, key)), '[]')
        FROM (SELECT r.kind, r.key FROM _row_states(of_kind, within, search, NULL, skip_plain) r
              WHERE (held_by IS NULL OR r.first_holder = ANY (leases) OR r.other_holders && leases)
                AND (states IS NULL OR r.state = ANY (states))
                AND (NOT only_stuck OR r.stuck_since IS NOT NULL)
                AND (NOT only_problems OR r.state IN ('failing', 'short', 'unserved') OR r.stuck_since IS NOT NULL)
                AND (after IS NULL OR (r.kind COLLATE "C", r.key COLLATE "C") > (after[1], after[2]))
              ORDER BY r.kind COLLATE "C", r.key COLLATE "C" LIMIT most) found);
END $$;

-- A monitor may read the view and not the tables. So where the view would read them with its owner's
-- rights for this caller, the next two do the same. Otherwise they return NULL.
CREATE OR REPLACE FUNCTION _may_survey_as_owner() RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN has_column_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), 'worker_state'::regclass, 'state', 'SELECT')
       AND NOT EXISTS (SELECT FROM pg_class, pg_options_to_table(reloptions)
                       WHERE oid = 'worker_state'::regclass AND CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END);
END $$;

CREATE OR REPLACE FUNCTION _count_rows_as_owner(text, text, interval, boolean, integer) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path FROM CURRENT
AS 'SELECT _count_rows($1, $2, $3, $4, $5) WHERE _may_survey_as_owner()';

CREATE OR REPLACE FUNCTION _find_rows_as_owner(text, text, text, text, text[], boolean, boolean, text[], integer) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path FROM CURRENT
AS 'SELECT _find_rows($1, $2, $3, $4, $5, $6, $7, $8, $9) WHERE _may_survey_as_owner()';
