-- What a holder stores of its passes. Times travel as microseconds from the statement's start, which is
-- nearest to the moment at which the sender worked them out.

CREATE OR REPLACE FUNCTION _after_start(micros bigint) RETURNS timestamptz LANGUAGE sql STABLE
RETURN statement_timestamp() + micros * interval '1 microsecond';

-- Adds to one array of `recent_success`, and keeps the last 20. `stored` is NULL if its `how_many` runs lack that fact.
CREATE OR REPLACE FUNCTION _last_successes(stored anyarray, how_many integer, added anyarray) RETURNS anyarray
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN added IS NOT NULL THEN (coalesce(stored, array_fill(stored[1], ARRAY[how_many])) || added)[how_many + cardinality(added) - 19:] END
$$;

-- The first nine arrays have an entry for each report. One with no `failure_count` leaves the track record
-- alone, and a NULL `error` or `since_run` keeps the stored one. The next seven have an entry for each success,
-- with its report's place and its own place in that report. It hardly waits for a lock, since a release waits for it.
--
-- It unnests in select lists, as in FROM each array would first be copied.
CREATE OR REPLACE FUNCTION _report(
    tokens bigint[], sequences bigint[], failure_counts bigint[], builds_only boolean[], errors text[],
    since_runs bigint[], retry_ins bigint[], next_tick_ins bigint[], wake_marks text[],
    of_reports integer[], turns integer[], numbers bigint[], ages bigint[], durations bigint[], fired_for bigint[], missed_counts integer[],
    incidents jsonb
) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '250ms' AS $$
DECLARE
    run text := _server_run();
    -- For each report, or NULL if its claim is gone.
    row_ids bigint[];
    slots bigint[];
    replica_name text;
BEGIN
    PERFORM _store_incidents(incidents) WHERE incidents <> '[]';

    WITH recorded AS (
        UPDATE slot s
        SET report = r.sequence, failures = r.failures, only_builds = r.only_builds,
            failing_since = CASE WHEN r.failures > 0 THEN coalesce(s.failing_since, now()) END,
            failed_on = CASE WHEN r.failures > 0 THEN s.failed_on END,
            last_error = coalesce(r.error, s.last_error),
            last_error_at = CASE WHEN r.error IS NULL THEN s.last_error_at ELSE now() END,
            last_run_at = coalesce(_after_start(-r.since_run), s.last_run_at),
            retry_at = _after_start(r.retry_in), next_tick_at = coalesce(_after_start(r.next_tick_in), 'infinity')
        FROM (SELECT unnest(tokens), unnest(sequences), unnest(failure_counts), unnest(builds_only), unnest(errors),
                     unnest(since_runs), unnest(retry_ins), unnest(next_tick_ins), generate_subscripts(tokens, 1))
            AS r (token, sequence, failures, only_builds, error, since_run, retry_in, next_tick_in, place)
        -- With BETWEEN, the only plan is to look each token up.
        WHERE s.token BETWEEN r.token AND r.token AND s.lease_id IS NOT NULL AND r.failures IS NOT NULL AND r.sequence > s.report
        RETURNING r.place, s.worker_id, s.slot, s.lease_id
    ), claims AS (
        TABLE recorded
        UNION ALL
        SELECT r.place, s.worker_id, s.slot, s.lease_id FROM unnest(tokens) WITH ORDINALITY AS r (token, place), _held_slot(r.token) s
        WHERE (SELECT count(*) FROM recorded) < cardinality(tokens) AND r.place NOT IN (SELECT place FROM recorded)
        ORDER BY place
    )
    -- One batch is from one replica, whose leases all have its name.
    SELECT array_agg(worker_id), array_agg(slot), (SELECT name FROM lease WHERE id = max(lease_id))
    INTO row_ids, slots, replica_name FROM claims;

    INSERT INTO recent_success AS s
    SELECT row_ids[report], slots[report], tokens[report], number, ARRAY[_after_start(-age)], ARRAY[duration], ARRAY[replica_name],
           CASE WHEN missed IS NOT NULL THEN ARRAY[timestamptz 'epoch' + firing_time * interval '1 microsecond'] END,
           CASE WHEN missed IS NOT NULL THEN ARRAY[missed] END
    FROM (SELECT unnest(of_reports), unnest(turns), unnest(numbers), unnest(ages), unnest(durations),
                 unnest(fired_for), unnest(missed_counts))
        AS r (report, turn, number, age, duration, firing_time, missed)
    WHERE turn = 1 AND row_ids[report] IS NOT NULL
    ON CONFLICT (worker_id, slot) DO UPDATE
    SET token = excluded.token, number = excluded.number,
        began = _last_successes(s.began, cardinality(s.began), excluded.began),
        micros = _last_successes(s.micros, cardinality(s.began), excluded.micros),
        replicas = _last_successes(s.replicas, cardinality(s.began), excluded.replicas),
        firing_times = _last_successes(s.firing_times, cardinality(s.began), excluded.firing_times),
        missed = _last_successes(s.missed, cardinality(s.began), excluded.missed)
    WHERE (excluded.token, excluded.number) > (s.token, s.number);
    -- A row that mail keeps busy has many in one report. All but its first are one update.
    IF 2 = ANY (turns) THEN
        UPDATE recent_success s SET (token, number, began, micros, replicas, firing_times, missed) = (
            SELECT later.token, later.last_number,
                   _last_successes(s.began, cardinality(s.began), array_agg(_after_start(-ages[at]))),
                   _last_successes(s.micros, cardinality(s.began), array_agg(durations[at])),
                   _last_successes(s.replicas, cardinality(s.began), array_agg(replica_name)),
                   _last_successes(s.firing_times, cardinality(s.began),
                                   array_agg(timestamptz 'epoch' + r.firing_time * interval '1 microsecond') FILTER (WHERE r.missed IS NOT NULL)),
                   _last_successes(s.missed, cardinality(s.began), array_agg(r.missed) FILTER (WHERE r.missed IS NOT NULL))
            FROM (SELECT unnest(later.places) AS at, unnest(later.firing_times) AS firing_time, unnest(later.missed) AS missed) r
            WHERE (later.token, numbers[at]) > (s.token, s.number))
        FROM (SELECT row_ids[report] AS row_id, slots[report] AS slot, tokens[report] AS token, max(number) AS last_number,
                     array_agg(place ORDER BY turn) AS places, array_agg(firing_time ORDER BY turn) AS firing_times, array_agg(missed ORDER BY turn) AS missed
              FROM (SELECT unnest(of_reports), unnest(turns), unnest(numbers), generate_subscripts(turns, 1), unnest(fired_for), unnest(missed_counts))
                  AS r (report, turn, number, place, firing_time, missed)
              WHERE turn > 1 GROUP BY report) later
        WHERE s.worker_id BETWEEN later.row_id AND later.row_id AND s.slot = later.slot AND (later.token, later.last_number) > (s.token, s.number);
    END IF;

    -- Tidying merges what this leaves of a backlog into one wake.
    DELETE FROM wake_request WHERE ctid = ANY (ARRAY(
        SELECT answered.ctid FROM unnest(row_ids, wake_marks) AS r (id, mark), _snapshot_in(r.mark, run) AS seen,
        LATERAL (SELECT k.ctid FROM wake_request k
                 WHERE k.worker_id = r.id AND k.xid < pg_snapshot_xmax(seen) AND pg_visible_in_snapshot(k.xid, seen)
                 LIMIT ceil(50000.0 / cardinality(tokens)) FOR UPDATE SKIP LOCKED) answered
        WHERE r.mark IS NOT NULL AND array_remove(wake_marks, NULL) <> '{}'));
END $$;

-- Stores failures, recoveries and overlong jobs. A row keeps its last 50.
CREATE OR REPLACE FUNCTION _store_incidents(incidents jsonb) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    grown bigint[];
BEGIN
    WITH stored AS (
        INSERT INTO incident AS i
        SELECT s.worker_id, r.token, r.number, r.sequence, s.slot, r.count, _after_start(-r.first_ago), _after_start(-r.ago),
               r.micros * interval '1 microsecond', r.outcome, r.stuck_in, (SELECT name FROM lease WHERE id = s.lease_id), r.error,
               r.trace_id
        FROM jsonb_to_recordset(incidents) AS r (
            token bigint, sequence bigint, number bigint, outcome text, stuck_in text, count bigint,
            first_ago bigint, ago bigint, micros bigint, error text, trace_id text),
        _held_slot(r.token) s
        WHERE s.token IS NOT NULL
        ON CONFLICT (worker_id, token, number) DO UPDATE
        SET sequence = excluded.sequence, count = excluded.count, duration = excluded.duration, error = excluded.error,
            trace_id = excluded.trace_id, at = CASE WHEN excluded.count > i.count THEN excluded.at ELSE i.at END
        WHERE excluded.sequence > i.sequence
        -- Only a tuple that was inserted has no xmax.
        RETURNING worker_id, xmax = 0 AS is_new
    )
    SELECT array_agg(DISTINCT worker_id) INTO grown FROM stored WHERE is_new;

    -- A job that is still stuck is kept beyond the limit. One whose claim has made a later report has
    -- ended, although the report of that was lost.
    DELETE FROM incident WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM incident WHERE ctid = ANY (ARRAY(
            SELECT e.ctid FROM unnest(grown) AS of_row,
            LATERAL (SELECT ctid, token, duration, row_number() OVER (ORDER BY at DESC, number DESC) AS age,
                            sequence < max(sequence) OVER (PARTITION BY token) AS is_followed
                     FROM incident WHERE worker_id = of_row) e
            WHERE CASE WHEN e.duration IS NOT NULL THEN e.age > 50
                       ELSE e.is_followed OR e.age > 50 AND (_held_slot(e.token)).token IS NULL END))
        FOR UPDATE SKIP LOCKED));
END $$;

-- A crash may lose a summary, so it does not wait for the disk.
CREATE OR REPLACE FUNCTION _store_summary(holder bigint, span bigint, kinds jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '250ms' AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    INSERT INTO kind_summary
    SELECT s.* FROM lease l,
         jsonb_populate_recordset(
             jsonb_populate_record(NULL::kind_summary, jsonb_build_object('at', now(), 'lease_id', l.id, 'replica', l.name, 'span', span)),
             _store_summary.kinds) s
    WHERE l.id = holder;
END $$;
