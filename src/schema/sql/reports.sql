-- What a holder stores of its passes, and its releases.

-- Times are in microseconds from now. A NULL keeps what is stored, except for `retry_in` and
-- `next_tick_in`. It hardly waits for a lock, since a release waits for it.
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
           CASE WHEN r.error IS NOT NULL THEN now() END, _from_now(-r.since_run), _from_now(r.retry_in), r.error,
           r.only_builds, NULL, coalesce(_from_now(r.next_tick_in), 'infinity')
    FROM jsonb_to_recordset(reports) AS r (
        token bigint, sequence bigint, failures bigint, only_builds boolean, error text, since_run bigint, retry_in bigint,
        next_tick_in bigint),
    LATERAL (SELECT worker_id, slot FROM claim WHERE token = r.token FOR KEY SHARE) c
    WHERE r.failures IS NOT NULL
    ON CONFLICT (worker_id, slot) DO UPDATE
    SET token = excluded.token, sequence = excluded.sequence, failures = excluded.failures,
        failing_since = CASE WHEN excluded.failures > 0 THEN coalesce(t.failing_since, now()) END,
        last_error = coalesce(excluded.last_error, t.last_error),
        last_error_at = coalesce(excluded.last_error_at, t.last_error_at),
        last_run_at = coalesce(excluded.last_run_at, t.last_run_at),
        retry_at = excluded.retry_at, only_builds = excluded.only_builds, next_tick_at = excluded.next_tick_at,
        failed_on = CASE WHEN excluded.failures > 0 THEN t.failed_on END
    WHERE (excluded.token, excluded.sequence) > (t.token, t.sequence);

    PERFORM _store_runs(reports);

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
DECLARE
    standing bigint[];
BEGIN
    PERFORM _free(tokens, 'released', reasons, true);
    standing := ARRAY(SELECT token FROM claim WHERE token = ANY (tokens));
    PERFORM _terminate((SELECT tag FROM lease WHERE id = lease_id) || ':' || token || ':')
    FROM claim WHERE token = ANY (standing);
    RETURN standing;
END $$;
