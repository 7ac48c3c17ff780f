-- Counts and searches of `worker_state`, for `status`, `check` and the lists of rows.
--
-- Most rows have one slot and run. A few plain scans set those aside, so that the view need only judge the rest.

-- Whether a row is of a kind and within a scope, where NULL is any.
CREATE OR REPLACE FUNCTION _is_chosen(kind text, scope text, of_kind text, within text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (of_kind IS NULL OR kind = of_kind COLLATE "C") AND (within IS NULL OR starts_with(scope || '/', within || '/'));

-- Up to `most` rows whose slot 0 was never claimed. The join needs only two indexes. As a function it is left to
-- one process, while in a parallel join each would read all the slots.
CREATE OR REPLACE FUNCTION _unclaimed_ids(of_kind text, within text, most integer) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN QUERY SELECT id FROM worker
    WHERE _is_chosen(kind, scope, of_kind, within) AND NOT EXISTS (SELECT FROM slot WHERE worker_id = id AND slot = 0) LIMIT most;
END $$;

-- Up to `most` ids, among which are those of all rows that may not be running, or may be stuck. One may come twice.
CREATE OR REPLACE FUNCTION _doubtful_ids(of_kind text, within text, most integer) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_sort = on SET enable_nestloop = off AS $$
DECLARE
    live CONSTANT bigint[] := ARRAY(SELECT id FROM lease l WHERE _is_live(l));
BEGIN
    RETURN QUERY
    SELECT worker_id FROM slot WHERE slot = 0 AND (failures > 0 OR (lease_id = ANY (live)) IS NOT TRUE) AND _is_chosen(kind, '', of_kind, NULL)
    UNION ALL SELECT id FROM worker WHERE (suspended OR target IS DISTINCT FROM 1) AND _is_chosen(kind, scope, of_kind, within)
    UNION ALL SELECT * FROM _unclaimed_ids(of_kind, within, most)
    UNION ALL SELECT worker_id FROM incident WHERE duration IS NULL
    LIMIT most;
END $$;

-- The kinds and the keys of those rows. They are NULL if there are too many to look up.
CREATE OR REPLACE FUNCTION _doubtful_rows(of_kind text, within text, OUT kinds text[], OUT keys text[])
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    most CONSTANT integer := 10000;
    few CONSTANT integer := 1000;
    ids bigint[] := ARRAY(SELECT id FROM worker WHERE kind = of_kind COLLATE "C" LIMIT few);
BEGIN
    -- Judging all of a small kind costs less than a scan of every kind's slots.
    IF of_kind IS NULL OR cardinality(ids) = few THEN
        ids := ARRAY(SELECT _doubtful_ids(of_kind, within, most));
    END IF;
    IF cardinality(ids) < most THEN
        SELECT coalesce(array_agg(DISTINCT kind), '{}'), coalesce(array_agg(key), '{}') INTO kinds, keys FROM worker WHERE id = ANY (ids);
    END IF;
END $$;

-- Only under RETURN QUERY can a function's statement run in parallel.
CREATE OR REPLACE FUNCTION _count_by_kind(of_kind text, within text) RETURNS TABLE (kind text, total bigint)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN QUERY SELECT w.kind, count(*) FROM worker w WHERE _is_chosen(w.kind, w.scope, of_kind, within) GROUP BY w.kind;
END $$;

-- Whether each failing slot of a row waits for the retry time that its error named. The next try may come a little
-- after that time, and its report takes a moment.
CREATE OR REPLACE FUNCTION _waits_to_retry(of_kind text, of_key text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET plan_cache_mode = auto AS $$
BEGIN
    RETURN (
        SELECT bool_and((s.retry_at > now() - interval '5 minutes'
                         AND greatest(s.retry_at, s.next_tick_at) > now() - interval '10 seconds') IS TRUE)
        FROM worker w JOIN slot s ON s.worker_id = w.id JOIN lease l ON l.id = s.lease_id
        WHERE w.kind = of_kind COLLATE "C" AND w.key = of_key COLLATE "C"
          AND s.failures > 0 AND _is_wanted(s.slot, w.target) AND _is_live(l)
          AND NOT EXISTS (SELECT FROM stored_mail m
                          WHERE w.target IS NULL AND m.worker_id = w.id AND m.state = 'waiting' AND m.deadline IS NULL)) IS TRUE;
END $$;

-- If three or more replicas have died one after another, how many, and up to `most` of the rows that most of them held. Those
-- with mail or a table row under suspicion come first. Otherwise NULL.
--
-- Replicas that die together count as one. One died after another if it renewed its lease after that, or took over a row.
CREATE OR REPLACE FUNCTION _crash_loop(of_kind text, within text, most integer) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    death record;
    since timestamptz;
    counted_at timestamptz := '-infinity';
    deaths integer := 0;
    in_turn integer := 0;
    most_losses integer;
    held bigint[];
BEGIN
    FOR death IN SELECT at, claimed_at AS renewed_at FROM claim_log
                 WHERE kind = 'pgfleet.manager' AND at > _deaths_count_from() AND _in_chain(key, coalesce(within, '')) ORDER BY at LOOP
        since := coalesce(since, death.at);
        deaths := deaths + 1;
        IF death.renewed_at > counted_at THEN
            in_turn := in_turn + 1;
            counted_at := death.at;
        END IF;
    END LOOP;
    IF deaths < 3 THEN
        RETURN NULL;
    END IF;
    SELECT losses, array_agg(DISTINCT worker_id) INTO most_losses, held FROM slot s
    WHERE losses >= 3 AND lost_at > _deaths_count_from() AND (SELECT _is_chosen(kind, scope, of_kind, within) FROM worker WHERE id = s.worker_id)
    GROUP BY losses ORDER BY losses DESC LIMIT 1;
    IF held IS NULL AND (in_turn < 3 OR of_kind IS NOT NULL) THEN
        RETURN NULL;
    END IF;
    RETURN jsonb_build_object(
        'deaths', deaths, 'since', since, 'held_by', least(coalesce(most_losses, 0), deaths), 'held_rows', coalesce(cardinality(held), 0),
        'held', ARRAY(
            SELECT jsonb_build_array(kind, key) FROM worker w WHERE id = ANY (held)
            ORDER BY (SELECT crashes FROM stored_mail WHERE worker_id = w.id AND state IN ('set_aside', 'suspect', 'waiting') AND crashes > 0 LIMIT 1)
                DESC NULLS LAST, kind, key
            LIMIT most));
END $$;

-- Whether a silent replica holds a row that no other could take over.
CREATE OR REPLACE FUNCTION _silence_strands_rows(of_kind text, within text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    silent CONSTANT bigint[] := ARRAY(SELECT id FROM lease l WHERE _is_live(l) AND _is_silent(l.expires_at, l.ttl));
    heirs CONSTANT lease[] := ARRAY(SELECT l FROM lease l WHERE NOT _is_silent(l.expires_at, l.ttl) AND _is_live(l) AND NOT _is_draining(l));
BEGIN
    RETURN silent <> '{}' AND EXISTS (
        SELECT FROM (SELECT DISTINCT w.kind, w.scope, w.requires FROM slot s JOIN worker w ON w.id = s.worker_id
                     WHERE s.lease_id = ANY (silent) AND _is_chosen(w.kind, w.scope, of_kind, within)) held
        WHERE NOT EXISTS (SELECT FROM unnest(heirs) h WHERE _is_eligible(h.kinds, h.scope, h.labels, held.kind, held.scope, held.requires)));
END $$;

-- What has been set aside before `until`: how much, on how many rows, and the first `most` of those. Otherwise NULL.
-- It hops from row to row, so that a flood on one does not hide the others.
CREATE OR REPLACE FUNCTION _count_set_aside(of_kind text, within text, until timestamptz, most integer) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    mailbox bigint := -9223372036854775808;
    of_row record;
    pile record;
    since timestamptz;
    mail bigint := 0;
    rows bigint := 0;
    is_capped boolean := false;
    named jsonb[];
BEGIN
    LOOP
        SELECT w.id, w.kind, w.key INTO of_row FROM stored_mail m,
        LATERAL (SELECT id, kind, key, scope FROM worker WHERE id = m.worker_id
                 UNION ALL SELECT id, kind, key, scope FROM retired_worker WHERE id = m.worker_id LIMIT 1) w
        WHERE m.state = 'set_aside' AND m.worker_id > mailbox AND m.set_aside_at <= until AND _is_chosen(w.kind, w.scope, of_kind, within)
        ORDER BY m.worker_id LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF rows = 1000 OR mail >= 100000 THEN
            is_capped := true;
            EXIT;
        END IF;
        mailbox := of_row.id;
        SELECT of_row.kind AS kind, of_row.key AS key, count(*) AS mail, min(set_aside_at) AS since, count(*) = 10000 AS is_capped INTO pile
        FROM (SELECT set_aside_at FROM stored_mail WHERE state = 'set_aside' AND worker_id = mailbox AND set_aside_at <= until
              ORDER BY set_aside_at LIMIT 10000) first;
        SELECT mail + pile.mail, rows + 1, least(since, pile.since), is_capped OR pile.is_capped INTO mail, rows, since, is_capped;
        IF rows <= most THEN
            named := named || to_jsonb(pile);
        END IF;
    END LOOP;
    RETURN CASE WHEN rows > 0 THEN jsonb_build_object('mail', mail, 'rows', rows, 'since', since, 'is_capped', is_capped, 'named', named) END;
END $$;

-- An error without its last part, which names the mail and the try; see actors/src/worker/mail/blame.rs.
CREATE OR REPLACE FUNCTION _cause_in(error text) RETURNS text LANGUAGE sql IMMUTABLE RETURN split_part(error, '; that was ', 1);

-- Counts the rows by kind and state, and those with a problem by its cause. The three errors that most rows share are
-- causes of their own. Up to `most` rows are picked, in turns among causes and kinds, so that a flood of one does not hide another.
-- If too many are amiss to look up, the counts by state are still exact, but the picks stand for their times, errors and reasons.
--
-- It is planned for the values at hand, so a column that is not needed is not worked out. Rows and slots lie roughly
-- in the order of their ids, so merging them is twice as fast as hashing. The groups are few, and need no sort.
CREATE OR REPLACE FUNCTION _count_rows(of_kind text, within text, grace interval, overlook_retries boolean, most integer) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET jit = off SET plan_cache_mode = force_custom_plan
SET enable_hashjoin = off SET enable_sort = off SET work_mem = '64MB' AS $$
DECLARE
    recent_from CONSTANT timestamptz := now() - nullif(grace, '0');
    has_stuck_jobs CONSTANT boolean := EXISTS (SELECT FROM incident WHERE duration IS NULL);
    on_demand CONSTANT text[] := ARRAY(SELECT kind FROM on_demand_kind);
    stopped_scopes CONSTANT text[] := ARRAY(SELECT key FROM worker WHERE kind = 'pgfleet.manager' AND suspended);
    has_ceilings CONSTANT boolean := EXISTS (SELECT FROM lease WHERE ceilings <> '{}');
    kinds text[];
    keys text[];
BEGIN
    SELECT * INTO kinds, keys FROM _doubtful_rows(of_kind, within);
    RETURN (
        WITH groups AS MATERIALIZED (
            SELECT kind, state, is_stuck, wait_reason, is_overlooked, is_problem, error, needs_labels, is_in_stopped_scope,
                   count(*) AS rows, min(coalesce(stuck_since, since)) AS since,
                   (array_agg(key) FILTER (WHERE is_problem))[:most] AS picks
            FROM (
                SELECT kind, key, state, CASE WHEN has_stuck_jobs THEN stuck_since END AS stuck_since, requires <> '{}' AS needs_labels,
                       stopped_scopes <> '{}' AND EXISTS (SELECT FROM unnest(stopped_scopes) s WHERE _in_chain(s, scope)) AS is_in_stopped_scope,
                       CASE WHEN keys IS NOT NULL OR has_ceilings THEN wait_reason END AS wait_reason,
                       CASE WHEN keys IS NOT NULL THEN since END AS since,
                       CASE WHEN keys IS NOT NULL AND state = 'failing' THEN _cause_in(last_error) END AS error,
                       overlook_retries AND state = 'failing' AND wait_reason IS NULL
                           AND _waits_to_retry(kind, key) AS is_overlooked,
                       -- A row may have been inserted with a time in the future, which would hide it for ever.
                       recent_from IS NOT NULL AND state <> 'running'
                           AND tstzrange(recent_from, now() + interval '1 minute') @> since
                       -- The rows of an on-demand kind start all the time.
                       OR on_demand <> '{}' AND kind = ANY (on_demand) AND state = 'short'
                           AND tstzrange(now() - interval '5 seconds', now() + interval '1 minute') @> since AS is_recent
                FROM worker_state
                WHERE _is_chosen(kind, scope, of_kind, within) AND (keys IS NULL OR kind = ANY (kinds) AND key = ANY (keys))
                -- Each row is judged once, however often its state is used.
                OFFSET 0
            ) r,
            LATERAL (SELECT stuck_since IS NOT NULL AS is_stuck) sorted,
            LATERAL (SELECT state IN ('failing', 'short', 'unserved') AND NOT is_recent AND NOT is_overlooked
                            OR is_stuck AND (stuck_since >= recent_from) IS NOT TRUE AS is_problem) judged
            WHERE state <> 'running' OR is_stuck
            GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9
        ), detailed AS MATERIALIZED (
            SELECT CASE WHEN is_stuck THEN 'stuck' WHEN state = 'failing' THEN state
                        WHEN is_in_stopped_scope AND coalesce(g.wait_reason, sample.wait_reason) = 'standby' THEN 'manager_suspended'
                        ELSE coalesce(g.wait_reason, sample.wait_reason, 'pending') END AS cause,
                   coalesce(g.error, sample.error) AS error, kind, rows, coalesce(g.since, sample.since) AS since, picks
            FROM groups g, LATERAL (
                SELECT min(s.wait_reason) AS wait_reason, min(s.since) AS since,
                       CASE WHEN count(DISTINCT _cause_in(last_error)) = 1 THEN min(_cause_in(last_error)) END AS error
                FROM worker_state s WHERE keys IS NULL AND s.kind = g.kind AND s.key = ANY (g.picks)) sample
            WHERE is_problem
        ), problems AS (
            SELECT cause, kind, rows, since, picks,
                   CASE WHEN cause = 'failing' AND error = ANY (ARRAY(
                       SELECT error FROM detailed WHERE cause = 'failing' AND error IS NOT NULL
                       GROUP BY error HAVING sum(rows) > 1 ORDER BY sum(rows) DESC, error LIMIT 3)) THEN error END AS error
            FROM detailed
        ), by_kind AS MATERIALIZED (
            SELECT cause, error, kind, sum(rows) AS rows, min(since) AS since,
                   CASE WHEN count(*) = 1 THEN min(picks) ELSE (array_agg(picks[1]))[:most] END AS picks
            FROM problems GROUP BY 1, 2, 3
        ), picked AS MATERIALIZED (
            SELECT cause, error, jsonb_build_array(kind, pick.key) AS name,
                   row_number() OVER (PARTITION BY cause, error ORDER BY pick.turn, kind) AS turn
            FROM by_kind, unnest(picks) WITH ORDINALITY AS pick (key, turn) ORDER BY turn, cause DESC, error LIMIT most
        ), totals AS MATERIALIZED (
            SELECT * FROM _count_by_kind(of_kind, within)
            WHERE NOT starts_with(kind, 'pgfleet.') OR kind IN (SELECT unnest(l.kinds) FROM lease l WHERE _is_live(l))
            -- An on-demand kind that is asked for exists, even while it has no row.
            UNION ALL
            SELECT of_kind, 0 WHERE of_kind = ANY (on_demand)
               AND NOT EXISTS (SELECT FROM worker WHERE kind = of_kind COLLATE "C" AND _is_chosen(kind, scope, of_kind, within))
        )
        SELECT jsonb_build_object(
            'rows', (SELECT coalesce(sum(total), 0) FROM totals),
            'problem_rows', coalesce(sum(rows) FILTER (WHERE is_problem), 0),
            'stuck_rows', coalesce(sum(rows) FILTER (WHERE is_problem AND is_stuck), 0),
            'rows_without_room', coalesce(sum(rows) FILTER (WHERE is_problem AND wait_reason = 'no_room'), 0),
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
            'problems', ARRAY(SELECT name FROM picked),
            'symptoms', ARRAY(
                SELECT jsonb_build_object(
                    'cause', cause, 'error', error, 'rows', sum(rows), 'since', min(since),
                    'is_sampled', keys IS NULL AND cause <> 'stuck' AND sum(rows) > most,
                    'kinds', array_agg(kind ORDER BY rows DESC, kind),
                    'examples', ARRAY(SELECT name FROM picked p WHERE p.cause = k.cause AND p.error IS NOT DISTINCT FROM k.error ORDER BY turn))
                FROM by_kind k GROUP BY cause, error ORDER BY error IS NULL, sum(rows) DESC, error),
            'suspended_managers', ARRAY(
                SELECT jsonb_build_object('scope', key, 'reason', suspended_reason, 'since', switched_at) FROM worker
                WHERE kind = 'pgfleet.manager' AND suspended AND _in_chain(key, coalesce(within, '')) ORDER BY key LIMIT 100),
            'crash_loop', _crash_loop(of_kind, within, most),
            'set_aside', _count_set_aside(of_kind, within, coalesce(recent_from, 'infinity'), most),
            'paused_limits', ARRAY(
                SELECT jsonb_build_object('name', name, 'until', paused_until) FROM limit_use
                WHERE key = '' AND paused_until IS NOT NULL AND of_kind IS NULL AND within IS NULL ORDER BY name LIMIT most),
            'silence_strands_rows', _silence_strands_rows(of_kind, within),
            'last_held_at', (SELECT max(at) FROM claim_log))
        FROM groups);
END $$;

-- The kinds and keys of the first `most` rows after `after` that pass every filter which is not NULL.
CREATE OR REPLACE FUNCTION _find_rows(
    of_kind text, within text, search text, held_by text, states text[], only_stuck boolean, only_problems boolean,
    after text[], most integer
) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET jit = off SET plan_cache_mode = force_custom_plan
SET enable_hashjoin = off SET work_mem = '64MB' AS $$
DECLARE
    kinds text[];
    keys text[];
BEGIN
    IF only_stuck THEN
        SELECT coalesce(array_agg(DISTINCT w.kind), '{}'), coalesce(array_agg(w.key), '{}') INTO kinds, keys
        FROM worker w WHERE w.id = ANY (ARRAY(SELECT worker_id FROM incident WHERE duration IS NULL));
    ELSIF only_problems OR 'running' <> ALL (states) THEN
        SELECT * INTO kinds, keys FROM _doubtful_rows(of_kind, within);
    END IF;
    RETURN to_jsonb(ARRAY(
        SELECT jsonb_build_array(kind, key) FROM (
            SELECT kind, key FROM (
                SELECT kind, key FROM worker_state
                WHERE _is_chosen(kind, scope, of_kind, within) AND (keys IS NULL OR kind = ANY (kinds) AND key = ANY (keys))
                  AND (search IS NULL OR strpos(lower(key), lower(search COLLATE "C")) > 0)
                  AND (after IS NULL OR (kind, key) > (after[1], after[2]))
                  AND (held_by IS NULL OR held_by = ANY (holders))
                  AND (states IS NULL OR state = ANY (states))
                  AND (NOT only_stuck OR stuck_since IS NOT NULL)
                  AND (NOT only_problems OR state IN ('failing', 'short', 'unserved') OR stuck_since IS NOT NULL)
                -- A walk in the order of the keys would take many times as long if few rows match.
                OFFSET 0) matching
            ORDER BY kind, key LIMIT most) found));
END $$;

-- A monitor may read the view and not the tables. So where the view would read them with its owner's
-- rights for this caller, the next two do the same. Otherwise they return NULL.
CREATE OR REPLACE FUNCTION _may_survey_as_owner() RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN has_column_privilege(_caller(), 'worker_state'::regclass, 'state', 'SELECT')
       AND has_column_privilege(_caller(), 'worker_state'::regclass, 'last_error', 'SELECT')
       AND NOT EXISTS (SELECT FROM pg_class, pg_options_to_table(reloptions)
                       WHERE oid = 'worker_state'::regclass AND CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END);
END $$;

CREATE OR REPLACE FUNCTION _count_rows_as_owner(text, text, interval, boolean, integer) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path FROM CURRENT
AS 'SELECT _count_rows($1, $2, $3, $4, $5) WHERE _may_survey_as_owner()';

CREATE OR REPLACE FUNCTION _find_rows_as_owner(text, text, text, text, text[], boolean, boolean, text[], integer) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path FROM CURRENT
AS 'SELECT _find_rows($1, $2, $3, $4, $5, $6, $7, $8, $9) WHERE _may_survey_as_owner()';
