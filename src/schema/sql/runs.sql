-- What whoever is on call needs: each row's recent runs, and each replica's summaries of its timings.

-- Adds to one array of `recent_success`, and keeps the last 20. `stored` is NULL if its `how_many` runs lack that fact.
CREATE OR REPLACE FUNCTION _last_successes(stored anyarray, how_many integer, added anyarray) RETURNS anyarray
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN added IS NOT NULL THEN
        (coalesce(stored, array_fill(stored[1], ARRAY[how_many])) || added)[how_many + cardinality(added) - 19:] END
$$;

-- Stores the runs of a batch of reports, whose times are in microseconds before now. A row keeps its
-- last 50 incidents, and each of its slots the last 20 successes.
CREATE OR REPLACE FUNCTION _store_runs(reports jsonb) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    -- The statement's start is nearest to the moment at which the sender worked the times out.
    sent CONSTANT timestamptz := statement_timestamp();
    micro CONSTANT interval := '1 microsecond';
    grown bigint[];
BEGIN
    WITH given AS MATERIALIZED (
        SELECT c.worker_id, c.slot, r.token, r.sequence, c.lease_id, jsonb_array_elements(r.runs) AS run
        FROM jsonb_to_recordset(reports) AS r (token bigint, sequence bigint, runs jsonb),
        LATERAL (SELECT * FROM claim WHERE token = r.token FOR KEY SHARE) c
        WHERE r.runs <> '[]'
    ), holder AS MATERIALIZED (
        -- One batch is from one replica, whose leases all have its name.
        SELECT name FROM lease WHERE id = (SELECT max(lease_id) FROM given)
    ), successes AS (
        INSERT INTO recent_success AS s
        SELECT g.worker_id, g.slot, g.token, max(g.number), array_agg(sent - g.ago * micro), array_agg(g.micros),
               array_fill((TABLE holder), ARRAY[count(*)::integer]),
               CASE WHEN count(g.missed) > 0 THEN array_agg(timestamptz 'epoch' + g.firing_time * micro) END,
               CASE WHEN count(g.missed) > 0 THEN array_agg(g.missed) END
        FROM (SELECT worker_id, slot, token, (run -> 'number')::bigint AS number, (run -> 'ago')::bigint AS ago, (run -> 'micros')::bigint AS micros,
                     (run -> 'firing_time')::bigint AS firing_time, (run -> 'missed')::integer AS missed
              FROM given WHERE run ->> 'outcome' = 'succeeded' ORDER BY worker_id, slot, token, number) g
        LEFT JOIN LATERAL (SELECT token, number FROM recent_success WHERE worker_id = g.worker_id AND slot = g.slot OFFSET 0) stored ON true
        WHERE ((g.token, g.number) > (stored.token, stored.number)) IS NOT FALSE
        GROUP BY g.worker_id, g.slot, g.token
        ON CONFLICT (worker_id, slot) DO UPDATE
        SET token = excluded.token, number = excluded.number,
            began = _last_successes(s.began, cardinality(s.began), excluded.began),
            micros = _last_successes(s.micros, cardinality(s.began), excluded.micros),
            replicas = _last_successes(s.replicas, cardinality(s.began), excluded.replicas),
            firing_times = _last_successes(s.firing_times, cardinality(s.began), excluded.firing_times),
            missed = _last_successes(s.missed, cardinality(s.began), excluded.missed)
        WHERE (excluded.token, excluded.number) > (s.token, s.number)
    ), incidents AS (
        INSERT INTO incident AS i
        SELECT g.worker_id, g.token, run.number, g.sequence, g.slot, run.count, sent - run.first_ago * micro, sent - run.ago * micro,
               run.micros * micro, run.outcome, run.stuck_in, (TABLE holder), run.error
        FROM given g, jsonb_to_record(g.run) AS run (
            number bigint, outcome text, stuck_in text, count bigint, first_ago bigint, ago bigint, micros bigint, error text)
        WHERE g.run ->> 'outcome' <> 'succeeded'
        ON CONFLICT (worker_id, token, number) DO UPDATE
        SET sequence = excluded.sequence, count = excluded.count, duration = excluded.duration, error = excluded.error,
            at = CASE WHEN excluded.count > i.count THEN excluded.at ELSE i.at END
        WHERE excluded.sequence > i.sequence
        -- Only a tuple that was inserted has no xmax.
        RETURNING worker_id, xmax = 0 AS is_new
    )
    SELECT array_agg(DISTINCT worker_id) INTO grown FROM incidents WHERE is_new;
    IF grown IS NULL THEN
        RETURN;
    END IF;

    -- A job that is still stuck is kept beyond the limit. One whose claim has made a later report has
    -- ended, although the report of that was lost.
    DELETE FROM incident WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM incident WHERE ctid = ANY (ARRAY(
            SELECT e.ctid FROM unnest(grown) AS of_row,
            LATERAL (SELECT ctid, token, duration, row_number() OVER (ORDER BY at DESC, number DESC) AS age,
                            sequence < max(sequence) OVER (PARTITION BY token) AS is_followed
                     FROM incident WHERE worker_id = of_row) e
            WHERE CASE WHEN e.duration IS NOT NULL THEN e.age > 50
                       ELSE e.is_followed OR e.age > 50 AND (SELECT true FROM claim WHERE token = e.token) IS NULL END))
        FOR UPDATE SKIP LOCKED));
END $$;

-- A crash may lose a summary, so it does not wait for the disk.
CREATE OR REPLACE FUNCTION _store_summary(holder bigint, span bigint, kinds jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '250ms' SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    INSERT INTO kind_summary
    SELECT s.* FROM lease l,
         jsonb_populate_recordset(
             jsonb_populate_record(NULL::kind_summary, jsonb_build_object('at', now(), 'lease_id', l.id, 'replica', l.name, 'span', span)),
             _store_summary.kinds) s
    WHERE l.id = holder;
END $$;

-- Summaries are kept for a little over an hour, and incidents for 30 days. It runs once a minute, and takes more
-- summaries than that minute brought, however many replicas and kinds there are.
CREATE OR REPLACE FUNCTION _sweep_runs(most integer) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM kind_summary WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM kind_summary WHERE at < now() - interval '62 minutes'
        LIMIT most + (SELECT count(*) FROM kind_summary WHERE at > now() - interval '1 minute') FOR UPDATE SKIP LOCKED));
    DELETE FROM incident WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM incident i
        WHERE at < now() - interval '30 days' AND (duration IS NOT NULL OR (SELECT true FROM claim WHERE token = i.token) IS NULL)
        LIMIT most FOR UPDATE SKIP LOCKED));
END $$;
