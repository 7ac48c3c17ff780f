-- Upgrades the schema under running replicas, without costing one its lease.
--
-- A statement that waits for a lock makes all later ones wait behind it, renewals too. So this first
-- waits, holding nothing, until the transactions that are in its way have ended. It then asks for its
-- locks with a short time-out, and if that passes, lets go of everything and begins again. It is one
-- statement, so that a slow client cannot lengthen the time for which `lease` is locked.
DO $upgrade$
DECLARE
    -- Any use of these is in the way, but only writing to those.
    altered CONSTANT text[] :=
        '{worker, saved_checkpoint, track_record, lease, holding, horizon, replica, instance, checkpoint, history, worker_state}';
    written CONSTANT text[] := '{claim}';
    callers_role CONSTANT text := current_setting('role');
    table_owner name := (SELECT rolname FROM pg_class c JOIN pg_roles r ON r.oid = relowner WHERE c.oid = to_regclass('lease'));
    stored integer;
    awaited text[];
    blockers text;
    next_notice timestamptz := clock_timestamp() + interval '1 second';
    most_millis integer;
    restore_views text;
BEGIN
    IF table_owner IS NULL THEN
        RAISE 'pgfleet: the search path (%) holds no fleet', current_setting('search_path')
        USING HINT = 'Check the schema''s name, and apply the SQL in one transaction. To create a fleet, apply the SQL from version 0.';
    END IF;
    -- What is added must belong to the role that owns the rest.
    PERFORM set_config('role', table_owner, true) WHERE table_owner <> current_user;

    <<attempts>>
    LOOP
        -- Transactions that begin during the wait are not waited for, or a busy fleet would never let it end.
        awaited := NULL;
        LOOP
            stored := (SELECT max(version) FROM migration);
            IF stored IS NULL AND to_regprocedure('_schema_version()') IS NOT NULL THEN
                stored := (SELECT version FROM _schema_version());
            END IF;
            EXIT attempts WHEN stored >= {latest};

            PERFORM pg_stat_clear_snapshot();
            SELECT array_agg(virtualtransaction),
                   array_to_string((array_agg(
                       CASE WHEN pid IS NULL THEN 'a prepared transaction'
                            ELSE format('process %s (%s)', pid, concat_ws(', ',
                                nullif(application_name, ''), nullif(backend_type, 'client backend'), 'role ' || usename,
                                'open for ' || round(extract(epoch FROM clock_timestamp() - xact_start)) || ' s')) END
                       ORDER BY xact_start))[:5], ', ')
            INTO awaited, blockers
            FROM (SELECT DISTINCT virtualtransaction, pid
                  FROM pg_locks l JOIN unnest(altered || written) AS name ON l.relation = to_regclass(name)
                  WHERE l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
                    AND granted AND pid IS DISTINCT FROM pg_backend_pid()
                    AND (name = ANY (altered) OR mode NOT IN ('AccessShareLock', 'RowShareLock'))
                    AND (awaited IS NULL OR virtualtransaction = ANY (awaited))) holders
            LEFT JOIN pg_stat_activity USING (pid);
            EXIT WHEN awaited IS NULL;
            IF clock_timestamp() >= next_notice THEN
                RAISE WARNING 'the migration is waiting for these transactions to end: %', blockers USING ERRCODE = '01PF1';
                next_notice := clock_timestamp() + interval '10 seconds';
            END IF;
            PERFORM pg_sleep(0.1);
        END LOOP;

        BEGIN
            -- Below the server's deadlock_timeout, so that no transaction of the app is chosen to fail.
            SET LOCAL lock_timeout = '800ms';
            PERFORM pg_advisory_xact_lock(hashtextextended('pgfleet migrate', 0));
            EXIT WHEN (SELECT max(version) FROM migration) >= {latest};
            most_millis := least(50, (SELECT extract(epoch FROM min(ttl)) * 1000 / 20 FROM lease));
            EXECUTE $slow$
{slow}
            $slow$;

            FOR try IN 0..5 LOOP
                BEGIN
                    -- Fenced transactions hold `worker`, so this is the long wait. No renewal is behind it.
                    PERFORM set_config('lock_timeout', (25 << try)::text, true);
                    LOCK worker IN ACCESS EXCLUSIVE MODE;
                    PERFORM set_config('lock_timeout', most_millis::text, true);
                    LOCK saved_checkpoint, track_record, lease IN ACCESS EXCLUSIVE MODE;
                    -- Replacing a view drops its options, such as a `security_invoker` that a team has set.
                    SELECT string_agg(format('ALTER VIEW %I SET (%s);', relname, array_to_string(reloptions, ', ')), ' ')
                    INTO restore_views FROM pg_class
                    WHERE oid IN (SELECT to_regclass(unnest(altered))) AND relkind = 'v' AND reloptions IS NOT NULL;
                    PERFORM set_config('pgfleet.worker_state_options', coalesce(array_to_string(reloptions, ', '), ''), true)
                    FROM pg_class WHERE oid = 'worker_state'::regclass;
                    SET LOCAL pgfleet.upgrading = on;
                    EXECUTE $locked$
{locked}
                    $locked$;
                    IF restore_views IS NOT NULL THEN
                        EXECUTE restore_views;
                    END IF;
                    SET LOCAL pgfleet.upgrading = off;
                    EXIT attempts;
                EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                    IF try = 5 THEN
                        RAISE;
                    END IF;
                    PERFORM pg_sleep(0.1);
                END;
            END LOOP;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() >= next_notice + interval '5 seconds' THEN
                RAISE WARNING 'the migration has not got its locks yet, and tries again' USING ERRCODE = '01PF1';
                next_notice := clock_timestamp();
            END IF;
            PERFORM pg_sleep(0.5 + random());
        END;
    END LOOP;
    PERFORM set_config('role', callers_role, true);
END $upgrade$;
