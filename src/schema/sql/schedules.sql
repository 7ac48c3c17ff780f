-- What the database knows of schedules: which rows are ones, what may be entered for them, and the
-- requests for extra firings.

-- A schedule's expression and zone, in the form that its checkpoint has them. It is NULL for any other
-- config, even one that has a `cron` among fields of its own.
CREATE OR REPLACE FUNCTION _schedule_of(config jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
DECLARE
    zone_and_rest text[];
BEGIN
    IF jsonb_typeof(config -> 'cron') IS DISTINCT FROM 'string' THEN
        RETURN NULL;
    ELSIF config - '{cron,time_zone,missed,grace,spread,data}'::text[] <> '{}' THEN
        RETURN NULL;
    END IF;
    zone_and_rest := regexp_match(config ->> 'cron', '^[[:space:]]*(?:CRON_)?TZ=([^[:space:]]*)[[:space:]]*(.*[^[:space:]])');
    RETURN jsonb_build_array(coalesce(zone_and_rest[2], config ->> 'cron'), coalesce(config ->> 'time_zone', zone_and_rest[1], 'UTC'));
END $$;

-- Refuses a year that is over, unless the row has that expression already, comes back with it, or is loaded from
-- a backup: an app may declare the same row at every start. A year lasts until it has ended in every time zone.
CREATE OR REPLACE FUNCTION _check_years() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    schedule jsonb := _schedule_of(NEW.config);
    years text := (regexp_split_to_array(btrim(schedule ->> 0), '[[:space:]]+'))[7];
    this_year numeric := extract(year FROM NEW.configured_at AT TIME ZONE 'UTC' - interval '12 hours');
BEGIN
    IF (CASE TG_OP WHEN 'INSERT' THEN NEW.switched_at = now() AND schedule IS DISTINCT FROM (
                       SELECT _schedule_of(config) FROM retired_worker WHERE kind = NEW.kind AND key = NEW.key)
                   ELSE NEW.id = OLD.id AND schedule IS DISTINCT FROM _schedule_of(OLD.config) END)
        AND (SELECT bool_and((substring(entry FROM '^(?:[0-9]{4}-(?=.)|(?!.*/))([0-9]{4})(?:/[0-9]+)?$')::integer < this_year) IS TRUE)
             FROM string_to_table(years, ',') AS entry) THEN
        RAISE 'the schedule of kind % with key % would never fire, as its last year is over; write a later year, or * for every year',
            to_json(NEW.kind), to_json(NEW.key) USING ERRCODE = 'check_violation';
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER check_years AFTER INSERT OR UPDATE OF config ON worker
    FOR EACH ROW WHEN (NEW.config ->> 'cron' ~ '[0-9]{4}') EXECUTE FUNCTION _check_years();

-- Refuses to set a schedule's checkpoint to what its holder could not read. It also refuses to clear it, which
-- would repeat firings. A row whose checkpoint has another form is a plain worker with a `cron` of its own.
CREATE OR REPLACE FUNCTION _check_schedule_checkpoint(of_row bigint, config jsonb, new_value jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    stored jsonb := (SELECT value FROM saved_checkpoint WHERE worker_id = of_row AND slot = 0);
    with_offset CONSTANT text :=
        '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ]([01][0-9]|2[0-3])(:[0-5][0-9]){1,2}((?<=:..:..)\.[0-9]{1,9})?(Z|[+-][0-9]{2}(:?[0-9]{2})?)$';
    example text := jsonb_build_object('after', to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'));
    is_valid boolean;
BEGIN
    IF _schedule_of(config) IS NULL OR NOT stored ? 'after' OR coalesce(stored, new_value) IS NULL THEN
        RETURN;
    ELSIF new_value IS NULL THEN
        RAISE 'pgfleet: clearing a schedule''s checkpoint would repeat its firings; set the time after which it is to go on, as in %',
            example USING ERRCODE = 'invalid_parameter_value';
    END IF;
    BEGIN
        is_valid := (SELECT bool_and(CASE WHEN written ~* with_offset THEN isfinite(written::timestamptz) ELSE false END)
                     FROM unnest(ARRAY[new_value ->> 'after', coalesce(new_value ->> 'pending', new_value ->> 'after')]) AS written);
    EXCEPTION WHEN data_exception THEN
        is_valid := false;
    END;
    IF NOT is_valid THEN
        RAISE 'pgfleet: a schedule''s checkpoint needs times with an offset, such as Z or +02:00, as in %', example
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $$;

-- Whether fewer than 100 of the row's requests are waiting. It locks nothing, so concurrent callers
-- may pass that a little. It runs as its owner, as an app's role may not read the requests.
CREATE OR REPLACE FUNCTION _has_room_to_fire(of_row bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM fire_request WHERE worker_id = of_row OFFSET 99);
END $$;

-- `fire` and `withdraw_firings` run as their owner and every role may call them, so this checks the caller. A role
-- that may wake any row and rewrite its expression can already make it fire or stop, and so gains no power here.
CREATE OR REPLACE FUNCTION _require_right_to_fire() RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    caller name := _caller();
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
END $$;

CREATE OR REPLACE FUNCTION fire(kind text, key text, idempotency_key text DEFAULT NULL) RETURNS timestamptz
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    fired bigint;
    firing_time timestamptz;
BEGIN
    PERFORM _require_right_to_fire(), _check_name('the idempotency key', idempotency_key);
    IF idempotency_key IS NOT NULL THEN
        firing_time := _firing_of_key(kind, key, idempotency_key);
        IF firing_time IS NOT NULL THEN
            RETURN firing_time;
        END IF;
    END IF;
    fired := _row_id(kind, key);
    IF (SELECT _schedule_of(config) FROM worker WHERE id = fired) IS NULL THEN
        RAISE 'pgfleet: the row of kind % with key % is not a schedule: a schedule''s config has a cron, and no other field '
              'but time_zone, missed, grace, spread and data. To give any row an extra tick, wake it', to_json(kind), to_json(key)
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
    IF idempotency_key IS NOT NULL AND NOT _store_firing_key(fired, idempotency_key, firing_time) THEN
        DELETE FROM fire_request WHERE worker_id = fired AND asked_at = firing_time;
        RETURN _firing_of_key(kind, key, idempotency_key);
    END IF;
    PERFORM wake(kind, key);
    RETURN firing_time;
END $$;
COMMENT ON FUNCTION fire IS 'Gives a schedule one extra firing once this transaction commits. Returns the time of that firing.';

-- Fires one row, or those of `ids` that are schedules and have room. Returns how many.
CREATE OR REPLACE FUNCTION _fire_rows(of_kind text, of_key text, ids bigint[], idempotency_key text) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    schedules bigint[];
BEGIN
    IF of_key IS NOT NULL THEN
        PERFORM fire(of_kind, of_key, idempotency_key);
        RETURN 1;
    END IF;
    schedules := ARRAY(SELECT id FROM worker WHERE id = ANY (ids) AND _schedule_of(config) IS NOT NULL);
    IF ids <> '{}' AND schedules = '{}' THEN
        RAISE 'pgfleet: no row of kind % is a schedule. To give any row an extra tick, wake it', to_json(of_kind)
            USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    RETURN (SELECT count(fire(kind, key, idempotency_key)) FROM worker WHERE id = ANY (schedules) AND _has_room_to_fire(id));
END $$;

CREATE OR REPLACE FUNCTION withdraw_firings(kind text, key text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    of_row bigint;
    withdrawn bigint;
BEGIN
    PERFORM _require_right_to_fire();
    of_row := _row_id(kind, key);
    DELETE FROM fire_request WHERE worker_id = of_row;
    GET DIAGNOSTICS withdrawn = ROW_COUNT;
    -- One of them may have been failing, and the regular firings should not wait out its backoff.
    PERFORM wake(kind, key) WHERE withdrawn > 0;
    RETURN withdrawn;
END $$;
COMMENT ON FUNCTION withdraw_firings IS 'Withdraws the requested firings of a schedule that have not committed. Returns how many.';

-- Deletes the request that a firing answers, in the transaction that records the firing.
CREATE OR REPLACE FUNCTION _take_request(of_row bigint, request text) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    -- The setting lets one transaction record the same receipt twice, as it may any other.
    IF current_setting('pgfleet.request_taken', true) IS DISTINCT FROM of_row || request THEN
        DELETE FROM fire_request WHERE worker_id = of_row AND asked_at = request::timestamptz;
        IF NOT FOUND THEN
            RAISE 'pgfleet: the request for this firing was withdrawn' USING ERRCODE = 'PF002';
        END IF;
        PERFORM set_config('pgfleet.request_taken', of_row || request, true);
    END IF;
END $$;

-- Notes that firings have begun, by replacing each one's checkpoint `before` with `after`. It does so only while
-- the time is from `due` up to `until`, and the expression is still the one from `set_at`. It returns their tokens.
--
-- The caller commits at once, so this takes the fence's two locks. A row on which it would have to wait is left out.
CREATE OR REPLACE FUNCTION _begin_firings(firings jsonb, OUT begun bigint[], OUT clock timestamptz)
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
BEGIN
    clock := clock_timestamp();
    WITH stored AS (
        UPDATE saved_checkpoint c SET value = f.after, saved_at = now()
        FROM jsonb_to_recordset(firings) AS f (token bigint, before jsonb, after jsonb, set_at timestamptz, due timestamptz, until timestamptz),
        LATERAL (SELECT worker_id FROM slot WHERE token = f.token AND lease_id IS NOT NULL FOR KEY SHARE SKIP LOCKED) s,
        LATERAL (SELECT id FROM worker WHERE id = s.worker_id AND coalesce(expression_set_at, configured_at) = f.set_at
                 FOR KEY SHARE SKIP LOCKED) w,
        LATERAL (SELECT ctid FROM saved_checkpoint WHERE worker_id = w.id AND slot = 0 AND value = f.before
                 FOR NO KEY UPDATE SKIP LOCKED) locked
        WHERE c.ctid = locked.ctid AND clock >= f.due AND clock < f.until
        RETURNING f.token
    )
    SELECT coalesce(array_agg(token), '{}') INTO begun FROM stored;
END $$;
