-- Claiming, reporting and releasing.

-- Those of `ids` that `holder` could claim, each with its lowest free slot. It locks nothing.
CREATE OR REPLACE FUNCTION _claimable(holder bigint, ids bigint[], overdue boolean[])
RETURNS TABLE (id bigint, kind text, key text, slot bigint, holders bigint, urgent boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT wanted.id, w.kind, w.key,
           CASE WHEN w.target IS NULL THEN -holder
                WHEN c.holders = 0 THEN 0
                ELSE (SELECT min(s) FROM generate_series(0, c.holders) AS s WHERE NOT EXISTS (
                    SELECT FROM claim WHERE kind = w.kind AND key = w.key AND slot = s OFFSET 0)) END,
           c.holders, wanted.overdue OR w.target IS NULL
    FROM unnest(ids, overdue) AS wanted (id, overdue),
    -- OFFSET 0 keeps this a look-up for each id, whatever the statistics say.
    LATERAL (SELECT kind, key, target FROM worker WHERE id = wanted.id AND NOT suspended OFFSET 0) w,
    LATERAL (SELECT count(*) AS holders, bool_or(lease_id = holder OR worker_id <> wanted.id) AS blocked
             FROM claim WHERE kind = w.kind AND key = w.key) c
    WHERE (w.target IS NULL OR c.holders < w.target) AND c.blocked IS NOT TRUE;
END;

-- The first half of an attempt, and all of one that is declined: which rows are free, and whether
-- there is room for any of them.
CREATE OR REPLACE FUNCTION _find_free(
    holder bigint, of_epoch bigint, ids bigint[], overdue boolean[], room jsonb, OUT free bigint[], OUT worth_locking boolean
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    lowest bigint;
    highest bigint;
    most bigint := 3 * cardinality(ids);
BEGIN
    -- An idle fleet's attempts are for runs of rows that are all held. Two range scans strike those
    -- out for a quarter of what a look-up of each costs. A row that the scans do not reach stays in.
    SELECT min(id), max(id) INTO lowest, highest FROM unnest(ids) AS id;
    SELECT array_agg(id), array_agg(late) INTO ids, overdue FROM (
        SELECT id, bool_or(late) AS late
        FROM (SELECT *, NULL::integer, NULL::boolean FROM unnest(ids, overdue)
              UNION ALL (SELECT id, NULL, target, NULL FROM worker
                         WHERE id BETWEEN lowest AND highest ORDER BY id LIMIT most)
              UNION ALL (SELECT worker_id, NULL, NULL, true FROM claim
                         WHERE worker_id BETWEEN lowest AND highest ORDER BY worker_id LIMIT most)
             ) AS seen (id, late, target, held)
        GROUP BY id HAVING bool_or(late) IS NOT NULL AND (count(held) >= max(target)) IS NOT TRUE) unfilled;

    SELECT coalesce(array_agg(id), '{}'), coalesce(bool_or(urgent OR (room ->> kind)::bigint > 0), false)
    INTO free, worth_locking
    FROM _claimable(holder, ids, overdue)
    WHERE EXISTS (SELECT FROM lease l WHERE l.id = holder AND _is_live(l) AND NOT draining AND epoch <= of_epoch);
END $$;

-- Locks the claims and the lease, and returns the replica's name if it may still claim.
CREATE OR REPLACE FUNCTION _admit(holder bigint, of_epoch bigint) RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _prepare_tokens(), _commit_durably();
    -- Only a sweep's lock conflicts with this one.
    RETURN (SELECT name FROM lease
            WHERE id = holder AND NOT ended AND expires_at > clock_timestamp() AND NOT draining
              AND epoch <= coalesce(of_epoch, epoch)
            FOR KEY SHARE SKIP LOCKED);
END $$;

-- The second half. Returns the range of the new tokens, or NULLs if the lease may not claim.
CREATE OR REPLACE FUNCTION _claim(
    holder bigint, of_epoch bigint, ids bigint[], overdue boolean[], room jsonb, OUT first_token bigint, OUT last_token bigint
)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    claimant text := _admit(holder, of_epoch);
    kinds text[];
BEGIN
    IF claimant IS NULL THEN
        RETURN;
    END IF;
    WITH ranked AS (
        SELECT *, row_number() OVER (PARTITION BY kind, slot < 0 ORDER BY urgent DESC, holders, id) AS place
        FROM _claimable(holder, ids, overdue)
    ), won AS (
        INSERT INTO claim (worker_id, lease_id, slot, kind, key)
        SELECT id, holder, slot, kind, key FROM ranked WHERE urgent OR place <= (room ->> kind)::bigint
        RETURNING *
    ), logged AS (
        INSERT INTO claim_log (token, slot, event, kind, key, replica)
        SELECT token, slot, 'claimed', kind, key, claimant FROM won
    )
    SELECT coalesce(min(token), 0), coalesce(max(token), 0), array_agg(kind) FILTER (WHERE slot >= 0)
    INTO first_token, last_token, kinds FROM won;
    IF kinds IS NOT NULL THEN
        PERFORM _count(holder, kinds, 1);
        INSERT INTO change (what) VALUES ('members');
    END IF;
END $$;

-- A page of a lease's claims, each with what its slot's earlier holders left.
CREATE OR REPLACE FUNCTION _claims(holder bigint, first_token bigint, last_token bigint, most bigint)
RETURNS TABLE (token bigint, worker_id bigint, slot bigint, failures bigint, since_run bigint, retry_in bigint, woken text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT c.token, c.worker_id, c.slot, coalesce(t.failures, 0),
           _micros(statement_timestamp() - t.last_run_at), _micros(t.retry_at - statement_timestamp()),
           (SELECT pg_current_snapshot() || '@' || _server_run() FROM wake_request k WHERE k.worker_id = c.worker_id LIMIT 1)
    FROM claim c
    LEFT JOIN LATERAL (SELECT * FROM track_record t WHERE t.worker_id = c.worker_id AND t.slot = c.slot OFFSET 0) t ON true
    WHERE c.token BETWEEN first_token AND last_token AND c.lease_id = holder AND c.kind <> 'pgfleet.manager'
    ORDER BY c.token LIMIT most;
END $$;

-- After this, every attempt of an earlier epoch has either committed or never will.
CREATE OR REPLACE FUNCTION _raise_epoch(holder bigint, new_epoch bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM _lock_claims();
    UPDATE lease SET epoch = new_epoch WHERE id = holder AND epoch < new_epoch;
END $$;

CREATE OR REPLACE FUNCTION _standing(holder bigint) RETURNS text LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coalesce((
        SELECT CASE WHEN _is_draining(l) THEN 'draining'
                    WHEN EXISTS (
                        SELECT FROM worker w, claim c
                        WHERE w.kind = 'pgfleet.manager' AND w.key = l.scope AND NOT w.suspended
                          AND c.kind = 'pgfleet.manager' AND c.key = l.scope AND c.lease_id = l.id AND c.worker_id + 0 = w.id + 0
                          AND CASE WHEN w.target IS NULL THEN c.slot < 0 ELSE c.slot + 0 BETWEEN 0 AND w.target - 1 END
                    ) THEN 'managing'
                    ELSE 'unclaimed' END
        FROM lease l WHERE l.id = holder AND _is_live(l)
    ), 'expired');
END $$;

CREATE OR REPLACE FUNCTION _claim_manager(holder bigint) RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own_scope text := (SELECT scope FROM lease WHERE id = holder);
    manager bigint;
    stale bigint[];
    claimant text;
BEGIN
    IF _standing(holder) <> 'unclaimed' THEN
        RETURN _standing(holder);
    END IF;
    INSERT INTO worker (kind, key, scope, target)
    SELECT 'pgfleet.manager', own_scope, own_scope, NULL
    WHERE NOT EXISTS (SELECT FROM worker WHERE kind = 'pgfleet.manager' AND key = own_scope)
    ON CONFLICT (kind, key) DO NOTHING;
    SELECT id INTO manager FROM worker WHERE kind = 'pgfleet.manager' AND key = own_scope;

    -- Nothing runs under a manager claim but other claims, so a revoked one can go at once.
    stale := ARRAY(SELECT token FROM claim
                   WHERE kind = 'pgfleet.manager' AND key = own_scope AND (lease_id = holder OR worker_id <> manager));
    IF stale = '{}' AND NOT EXISTS (SELECT FROM _claimable(holder, ARRAY[manager], '{true}')) THEN
        RETURN 'unclaimed';
    END IF;
    claimant := _admit(holder, NULL);
    IF claimant IS NOT NULL THEN
        PERFORM _free(stale, 'released', 'standby');
        WITH won AS (
            INSERT INTO claim (worker_id, lease_id, slot, kind, key)
            SELECT id, holder, slot, kind, key FROM _claimable(holder, ARRAY[manager], '{true}')
            RETURNING *
        ), logged AS (
            INSERT INTO claim_log (token, slot, event, kind, key, replica)
            SELECT token, slot, 'claimed', kind, key, claimant FROM won
        )
        INSERT INTO change (what) SELECT 'members' FROM won;
    END IF;
    RETURN _standing(holder);
END $$;

-- Times are in microseconds from now. A NULL keeps what is stored, except for `retry_in`. It hardly
-- waits for a lock, since a release waits for it.
CREATE OR REPLACE FUNCTION _report(reports jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '250ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    run text := _server_run();
    -- How many answered wakes to delete for each row. Tidying merges the rest of a backlog into one.
    most integer := ceil(50000.0 / greatest(jsonb_array_length(reports), 1));
BEGIN
    INSERT INTO track_record AS t
    SELECT c.worker_id, c.slot, r.token, r.sequence, r.failures, CASE WHEN r.failures > 0 THEN now() END,
           CASE WHEN r.error IS NOT NULL THEN now() END, _from_now(-r.since_run), _from_now(r.retry_in), r.error
    FROM jsonb_to_recordset(reports)
             AS r (token bigint, sequence bigint, failures bigint, error text, since_run bigint, retry_in bigint),
    LATERAL (SELECT worker_id, slot FROM claim WHERE token = r.token FOR KEY SHARE) c
    WHERE r.failures IS NOT NULL
    ON CONFLICT (worker_id, slot) DO UPDATE
    SET token = excluded.token, sequence = excluded.sequence, failures = excluded.failures,
        failing_since = CASE WHEN excluded.failures > 0 THEN coalesce(t.failing_since, now()) END,
        last_error = coalesce(excluded.last_error, t.last_error),
        last_error_at = coalesce(excluded.last_error_at, t.last_error_at),
        last_run_at = coalesce(excluded.last_run_at, t.last_run_at),
        retry_at = excluded.retry_at
    WHERE (excluded.token, excluded.sequence) > (t.token, t.sequence);

    DELETE FROM wake_request WHERE ctid = ANY (ARRAY(
        SELECT answered.ctid
        FROM (SELECT token, _snapshot_in(woken, run) AS seen
              FROM jsonb_to_recordset(reports) AS r (token bigint, woken text) WHERE woken IS NOT NULL OFFSET 0) r,
        LATERAL (SELECT k.ctid FROM wake_request k
                 WHERE k.worker_id = (SELECT worker_id FROM claim WHERE token = r.token)
                   AND k.xid < pg_snapshot_xmax(r.seen) AND pg_visible_in_snapshot(k.xid, r.seen)
                 LIMIT most FOR UPDATE SKIP LOCKED) answered));
END $$;

-- Returns the claims that still stand. Their workers are dropped, so an app's transaction that has one
-- locked through `fence` is an orphan; it is ended, and the next release goes through.
CREATE OR REPLACE FUNCTION _release(tokens bigint[], reasons text[]) RETURNS bigint[]
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM _free(array_agg(token), 'released', reason) FROM unnest(tokens, reasons) AS r (token, reason) GROUP BY reason;
    PERFORM _terminate((SELECT tag FROM lease WHERE id = lease_id) || ':' || token || ':')
    FROM claim WHERE token = ANY (tokens);
    RETURN ARRAY(SELECT token FROM claim WHERE token = ANY (tokens));
END $$;
