-- What the database knows of schedules: which rows are ones, and the requests for extra firings.

-- A schedule's expression and zone, in the form that its checkpoint has them. It is NULL for any other
-- config, even one that has a `cron` among fields of its own.
CREATE OR REPLACE FUNCTION _schedule_of(config jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
DECLARE
    zone_and_rest text[];
BEGIN
    IF jsonb_typeof(config -> 'cron') IS DISTINCT FROM 'string' THEN
        RETURN NULL;
    ELSIF config - '{cron,time_zone,missed,grace,data}'::text[] <> '{}' THEN
        RETURN NULL;
    END IF;
    zone_and_rest := regexp_match(config ->> 'cron', '^[[:space:]]*(?:CRON_)?TZ=([^[:space:]]*)[[:space:]]*(.*[^[:space:]])');
    RETURN jsonb_build_array(coalesce(zone_and_rest[2], config ->> 'cron'), coalesce(config ->> 'time_zone', zone_and_rest[1], 'UTC'));
END $$;

-- Whether fewer than 100 of the row's requests are waiting. It locks nothing, so concurrent callers
-- may pass that a little. It runs as its owner, as an app's role may not read the requests.
CREATE OR REPLACE FUNCTION _has_room_to_fire(of_row bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM fire_request WHERE worker_id = of_row OFFSET 99);
END $$;

-- It runs as its owner and every role may call it, so it checks the caller itself. A role that may wake
-- any row and rewrite its expression can already make it fire, and so gains no power here.
CREATE OR REPLACE FUNCTION fire(kind text, key text) RETURNS timestamptz
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
    fired bigint;
    is_schedule boolean;
    firing_time timestamptz;
BEGIN
    IF NOT (has_function_privilege(caller, 'wake(text, text)'::regprocedure, 'EXECUTE')
            AND has_column_privilege(caller, 'worker'::regclass, 'config', 'UPDATE')) THEN
        RAISE 'pgfleet: permission denied; to fire, a role needs UPDATE on the table worker and EXECUTE on the function wake'
            USING ERRCODE = 'insufficient_privilege';
    ELSIF (SELECT relrowsecurity FROM pg_class WHERE oid = 'worker'::regclass)
        AND NOT has_table_privilege(caller, 'fire_request'::regclass, 'INSERT') THEN
        RAISE 'pgfleet: permission denied; the table worker has row security, so only a role with a replica''s grants may fire'
            USING ERRCODE = 'insufficient_privilege';
    END IF;

    SELECT w.id, _schedule_of(w.config) IS NOT NULL INTO fired, is_schedule
    FROM worker w WHERE w.kind = fire.kind COLLATE "C" AND w.key = fire.key COLLATE "C";
    IF NOT FOUND THEN
        PERFORM _refuse_unknown_row(kind, key);
    ELSIF NOT is_schedule THEN
        RAISE 'pgfleet: the row of kind % with key % is not a schedule: a schedule''s config has a cron, and no other field '
              'but time_zone, missed, grace and data. To give any row an extra tick, wake it', to_json(kind), to_json(key)
            USING ERRCODE = 'object_not_in_prerequisite_state';
    ELSIF NOT _has_room_to_fire(fired) THEN
        RAISE 'pgfleet: the row of kind % with key % already has 100 requested firings waiting, which is the limit; '
              'see whether it is suspended, unserved or failing', to_json(kind), to_json(key)
            USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;

    -- Handlers tell firings apart by their times. So no two requests share one, and none is on a whole
    -- second, as the regular firings are.
    WHILE firing_time IS NULL LOOP
        INSERT INTO fire_request (worker_id, asked_at)
        SELECT fired, at FROM clock_timestamp() AS at WHERE at <> date_trunc('second', at)
        ON CONFLICT DO NOTHING RETURNING asked_at INTO firing_time;
    END LOOP;
    PERFORM wake(kind, key);
    RETURN firing_time;
END $$;
COMMENT ON FUNCTION fire IS 'Gives a schedule one extra firing once this transaction commits. Returns the time of that firing.';

-- Fires one row, or those of `ids` that are schedules and have room. Returns how many.
CREATE OR REPLACE FUNCTION _fire_rows(of_kind text, of_key text, ids bigint[]) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    schedules bigint[];
BEGIN
    IF of_key IS NOT NULL THEN
        PERFORM fire(of_kind, of_key);
        RETURN 1;
    END IF;
    schedules := ARRAY(SELECT id FROM worker WHERE id = ANY (ids) AND _schedule_of(config) IS NOT NULL);
    IF ids <> '{}' AND schedules = '{}' THEN
        RAISE 'pgfleet: no row of kind % is a schedule. To give any row an extra tick, wake it', to_json(of_kind)
            USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    RETURN (SELECT count(fire(kind, key)) FROM worker WHERE id = ANY (schedules) AND _has_room_to_fire(id));
END $$;
