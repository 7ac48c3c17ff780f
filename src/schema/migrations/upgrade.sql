-- A statement that waits for a lock makes all later ones wait behind it, the app's too. So this asks for
-- all its locks before any work, with a short time-out. If that passes, it lets go of everything, waits until
-- the transactions that are in its way have ended, and begins again with the lock that it did not get.
DECLARE
    tables CONSTANT text[] := '{worker, lease, claim, saved_checkpoint, track_record, horizon, holding, lease_load,
                               claim_placement, offer, sickness, recent_success, stored_mail, claim_log, worker_removal,
                               move_request, change}';
    views CONSTANT text[] := '{replica, instance, checkpoint, history, worker_state, mail, run, activity, row_activity}';
    callers_role CONSTANT text := current_setting('role');
    -- What is added must belong to the role that owns the rest.
    table_owner CONSTANT name := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = to_regclass('lease'));
    -- A reader locks a view before its tables, and would keep it while it waits for them.
    lock_order text[] := views || tables;
    locking text := lock_order[1];
    -- It stays below the server's deadlock_timeout, so that no transaction of the app is chosen to fail.
    lock_patience interval := '20 ms';
    locks_due_at timestamptz;
    next_warning timestamptz := clock_timestamp() + interval '1 second';
    stored_version integer;
    older_replicas text;
    tags text[];
    backend integer;
    view_options text;
    awaited text[];
    blockers text;
BEGIN
    IF table_owner IS NULL THEN
        RAISE 'pgfleet: schema % holds no fleet', quote_ident(current_setting('pgfleet.schema'))
        USING HINT = 'Check the schema''s name. To create a fleet, apply the SQL from version 0.';
    END IF;
    LOOP
        BEGIN
            PERFORM set_config('role', table_owner, true), set_config('lock_timeout', '50ms', true);
            PERFORM pg_advisory_xact_lock(hashtextextended('pgfleet migrate', 0));
            stored_version := coalesce((SELECT max(version) FROM migration), 1);
            -- The table is empty in a schema that was dumped without its data.
            IF to_regprocedure('_schema_version()') IS NOT NULL AND NOT EXISTS (SELECT FROM migration) THEN
                stored_version := (SELECT version FROM _schema_version());
            END IF;
            EXIT WHEN stored_version >= {latest};
            IF stored_version <> {from} THEN
                RAISE 'pgfleet: this SQL upgrades version {from} of the schema, but the schema is at version %', stored_version
                USING HINT = format('Apply the output of `pgfleet migrate --print --from %s`.', stored_version);
            END IF;

            -- The first look spares a running fleet the locks. The second finds a replica that has joined meanwhile.
            FOR look IN 1..2 LOOP
                older_replicas := (
{older_replicas}
                );
                IF older_replicas IS NOT NULL THEN
                    RAISE 'pgfleet: %', older_replicas USING ERRCODE = 'PF010';
                END IF;
                EXIT WHEN look = 2;

                -- A replica that froze in a fenced transaction would keep its locks for ever.
                tags := ARRAY(SELECT tag || ':%' FROM lease);
                PERFORM set_config('role', callers_role, true), pg_stat_clear_snapshot();
                FOR backend IN SELECT pid FROM pg_stat_activity WHERE application_name LIKE ANY (tags) AND datname = current_database() LOOP
                    BEGIN
                        PERFORM pg_terminate_backend(backend);
                    EXCEPTION WHEN insufficient_privilege THEN
                        NULL; -- If it is in the way, the warning below names it.
                    END;
                END LOOP;
                PERFORM set_config('role', table_owner, true);

                locks_due_at := clock_timestamp() + lock_patience;
                FOREACH locking IN ARRAY lock_order LOOP
                    CONTINUE WHEN to_regclass(locking) IS NULL;
                    PERFORM set_config('lock_timeout', greatest(ceil(extract(epoch FROM locks_due_at - clock_timestamp()) * 1000), 1)::text, true);
                    -- This changes nothing. LOCK would take a view's tables too.
                    EXECUTE format('ALTER TABLE %I OWNER TO %I', locking,
                                   (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = to_regclass(locking)));
                END LOOP;
                SET LOCAL lock_timeout = '50ms';
            END LOOP;

            UPDATE lease SET ended = true;
            SET LOCAL pgfleet.upgrading = on;
            EXECUTE $migrations$
{migrations}
            $migrations$;
            -- Replacing a view drops its options, such as a `security_invoker` that a team has set.
            SELECT string_agg(format('ALTER VIEW %I SET (%s);', relname, array_to_string(reloptions, ', ')), ' ') INTO view_options
            FROM pg_class WHERE oid IN (SELECT to_regclass(unnest(views))) AND reloptions IS NOT NULL;
            EXECUTE $definitions$
{definitions}
            $definitions$ || coalesce(view_options, '');
            SET LOCAL pgfleet.upgrading = off;
            -- The transaction may have waited for long, and what was stored meanwhile is older than the migration.
            UPDATE migration SET applied_at = clock_timestamp() WHERE version > stored_version;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            lock_patience := '700 ms';
            lock_order := locking || array_remove(lock_order, locking);
        END;

        -- Transactions that begin during the wait are not waited for, or a busy app would never let it end.
        awaited := NULL;
        LOOP
            PERFORM pg_sleep(0.1 + random() / 10), pg_stat_clear_snapshot();
            SELECT array_agg(virtualtransaction),
                   array_to_string((array_agg(
                       CASE WHEN pid IS NULL THEN 'a prepared transaction'
                            ELSE format('process %s (%s)', pid, concat_ws(', ',
                                nullif(application_name, ''), nullif(backend_type, 'client backend'), 'role ' || usename,
                                'open for ' || round(extract(epoch FROM clock_timestamp() - xact_start)) || ' s')) END
                       ORDER BY xact_start))[:5], ', ')
            INTO awaited, blockers
            FROM (SELECT DISTINCT virtualtransaction, pid
                  FROM pg_locks l JOIN unnest(lock_order) AS name ON l.relation = to_regclass(name)
                  WHERE l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
                    AND granted AND pid IS DISTINCT FROM pg_backend_pid()
                    AND (awaited IS NULL OR virtualtransaction = ANY (awaited))) holders
            LEFT JOIN pg_stat_activity USING (pid);
            IF clock_timestamp() >= next_warning THEN
                RAISE WARNING 'the migration is waiting for %', coalesce('these transactions to end: ' || blockers, 'its locks')
                USING ERRCODE = '01PF1';
                next_warning := clock_timestamp() + interval '10 seconds';
            END IF;
            EXIT WHEN awaited IS NULL;
        END LOOP;
    END LOOP;
END;
