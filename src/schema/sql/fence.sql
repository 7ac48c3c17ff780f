-- The fence.

-- The slot that is held under this token, or NULL. It locks nothing.
CREATE OR REPLACE FUNCTION _held_slot(of_token bigint) RETURNS slot LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT s FROM slot s WHERE token = of_token AND lease_id IS NOT NULL);
END $$;

-- The same, but it fails if the claim has been freed, or its row is gone. This transaction may have retired the row itself.
CREATE OR REPLACE FUNCTION _claim_of(of_token bigint) RETURNS slot
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held slot := _held_slot(of_token);
BEGIN
    IF EXISTS (SELECT FROM worker WHERE id = held.worker_id) OR _retired_here(held.worker_id) THEN
        RETURN held;
    END IF;
    RAISE 'pgfleet: the claim with token % is lost', of_token USING ERRCODE = 'PF001';
END $$;

-- Whether this transaction has changed or removed the row.
CREATE OR REPLACE FUNCTION _changed_here(row_id bigint) RETURNS boolean LANGUAGE sql
RETURN EXISTS (SELECT FROM change WHERE xid = pg_current_xact_id_if_assigned() AND what = 'row' AND row_id = ANY (ids));

-- Whether a commit has waited in vain for a locked row within the last minute.
CREATE OR REPLACE FUNCTION _refused_lately() RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    RETURN abs(_clock_micros() / 1000000 - coalesce(pg_sequence_last_value('fence_refused_at'), 0)) < 60;
END $$;

CREATE OR REPLACE FUNCTION _note_refusal() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM setval('fence_refused_at', _clock_micros() / 1000000) WHERE _is_replica();
END $$;

-- The fence itself, which runs just before COMMIT, in the same round trip. Once it has the two
-- locks, neither a takeover nor the row's removal can commit first. It never queues for them: the
-- transaction that removes the row may be waiting for this one's writes, and must not deadlock.
--
-- It tries for half a second, as most locks are brief. But once such a wait has been in vain, no
-- commit waits for the next minute. Otherwise the rows that an open transaction has deleted would
-- keep all of the app's connections asleep here.
--
-- It returns the row's id, or NULL if this transaction has removed the row. Its callers set the search path.
CREATE OR REPLACE FUNCTION _check_fence(of_token bigint) RETURNS bigint LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    held bigint;
BEGIN
    FOR attempt IN 1..25 LOOP
        SELECT worker_id INTO held FROM slot WHERE token = of_token AND lease_id IS NOT NULL FOR KEY SHARE SKIP LOCKED;
        PERFORM FROM worker WHERE id = held FOR KEY SHARE SKIP LOCKED;
        IF FOUND THEN
            RETURN held;
        END IF;
        -- A pass may remove or retire its own row. It then has the row's lock, so nobody did so earlier.
        IF _changed_here(held) THEN
            RETURN CASE WHEN _retired_here(held) THEN held END;
        END IF;
        PERFORM _claim_of(of_token);
        EXIT WHEN _refused_lately();
        PERFORM pg_sleep(0.02);
        PERFORM _note_refusal() WHERE attempt = 25;
    END LOOP;
    RAISE 'pgfleet: another transaction is removing the row of token %, or has it locked', of_token
        USING ERRCODE = 'lock_not_available';
END $$;

-- The last statement before one of the library's COMMITs. It stores what waited in memory, and checks the fence.
-- If `expected` is given, the pass has read that checkpoint from memory, and it must be the stored one.
-- The fence comes last, as a write may wait for a lock, and must not hold a takeover up meanwhile.
CREATE OR REPLACE FUNCTION _commit(
    of_token bigint, mail_ids bigint[], replies jsonb[], expected jsonb, new_value jsonb, is_sent_ahead boolean, receipt jsonb,
    handled_timer bigint
) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    -- The transaction's mark; see src/fenced/mod.rs. If this fails, the rollback puts it back.
    -- Calls are assigned to it, as PERFORM would start an executor for each.
    ignored text := set_config('pgfleet.mark', '', false);
    is_stale boolean;
    of_row bigint;
BEGIN
    IF NOT starts_with(current_setting('application_name'), 'pgfleet:') THEN
        RAISE 'pgfleet: the pass ended its fenced transaction, or changed its application_name'
            USING ERRCODE = 'invalid_transaction_state';
    END IF;
    IF handled_timer IS NOT NULL OR current_setting('pgfleet.ended_timers', true) <> '' THEN
        PERFORM _spare_own_timers(of_token, mail_ids, handled_timer);
    END IF;
    -- The three values may hold secrets, which src/fenced/pending.rs keeps out of the statement's text.
    IF is_sent_ahead THEN
        replies := nullif(current_setting('pgfleet.replies'), '');
        expected := nullif(current_setting('pgfleet.expected'), '');
        new_value := nullif(current_setting('pgfleet.checkpoint'), '');
    END IF;
    IF mail_ids IS NOT NULL THEN
        ignored := _answer_mails(of_token, mail_ids, replies);
    END IF;
    IF receipt IS NOT NULL THEN
        ignored := _record_progress(of_token, receipt);
    END IF;
    -- A join or a correlated EXISTS that was planned while these tables were small would go on reading all of one.
    IF new_value IS NOT NULL THEN
        UPDATE saved_checkpoint SET value = new_value, saved_at = now()
        WHERE (worker_id, slot) = (SELECT worker_id, slot FROM slot WHERE token = of_token AND lease_id IS NOT NULL)
          AND (value <> expected) IS NOT TRUE;
        IF NOT FOUND THEN
            is_stale := expected IS NOT NULL;
            PERFORM _save_checkpoint(of_token, new_value) FROM _held_slot(of_token) s
            WHERE NOT is_stale AND ((SELECT true FROM worker WHERE id = s.worker_id) OR _retired_here(s.worker_id));
        END IF;
    ELSIF expected IS NOT NULL THEN
        is_stale := NOT EXISTS (SELECT FROM saved_checkpoint
                                WHERE (worker_id, slot) = (SELECT worker_id, slot FROM slot WHERE token = of_token) AND value = expected);
    END IF;
    of_row := _check_fence(of_token);
    IF is_stale AND of_row IS NOT NULL THEN
        RAISE 'pgfleet: the stored checkpoint is not the one that this pass read, as after a failover; read it again'
            USING ERRCODE = 'PF002';
    END IF;
END $$;

-- Prepares the commit's statements, unless the session is a pooler's: that makes up the process id in its handshake.
-- It returns whether it did. They may be planned again under any search path.
--
-- The bare one is for a commit that has nothing to store. It makes the fence's first try without calling a function,
-- which would cost a third more, and leaves every other case to `_commit`.
CREATE OR REPLACE FUNCTION _prepare_session(handshake_pid integer) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '500ms' AS $$
BEGIN
    IF handshake_pid <> pg_backend_pid() THEN
        RETURN false;
    END IF;
    EXECUTE format($prepare$
        PREPARE pgfleet_commit AS SELECT WHERE %1$I._commit($1, $2, $3, $4, $5, $6, $7, $8) IS NULL;
        PREPARE pgfleet_bare_commit (bigint) AS SELECT %1$I._commit($1, NULL, NULL, NULL, NULL, false, NULL, NULL)
        WHERE NOT EXISTS (
            SELECT FROM %1$I.worker
            WHERE id OPERATOR(pg_catalog.=) (
                    SELECT worker_id FROM %1$I.slot WHERE token OPERATOR(pg_catalog.=) $1 AND lease_id IS NOT NULL FOR KEY SHARE SKIP LOCKED)
              AND pg_catalog.starts_with(pg_catalog.current_setting('application_name'), 'pgfleet:')
            FOR KEY SHARE SKIP LOCKED)
        $prepare$, current_schema());
    RETURN true;
END $$;

-- Commits just before a fenced transaction begins on sqlx. It checks the connection and keeps its role.
--
-- It also makes the session read-only by default, unless that is a pooler's, which other clients share. sqlx sets
-- `extra_float_digits` as it logs in, and a pooler does not pass that on. `pg_settings` is slow, so the session keeps the answer.
CREATE OR REPLACE FUNCTION _begin_on_sqlx(is_fleets_database boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_direct text := nullif(pg_catalog.current_setting('pgfleet.is_direct', true), '');
    first_role text := pg_catalog.set_config('pgfleet.first_role', pg_catalog.current_setting('role'), false);
BEGIN
    IF pg_catalog.current_setting('transaction_read_only')::boolean THEN
        RAISE 'pgfleet: the server is read-only' USING ERRCODE = 'read_only_sql_transaction';
    ELSIF NOT is_fleets_database THEN
        RAISE 'pgfleet: this is not the fleet''s database, or its server has restarted' USING ERRCODE = 'invalid_catalog_name';
    ELSIF is_direct IS NULL THEN
        SELECT pg_catalog.set_config('pgfleet.is_direct', (source = 'client')::text, false) INTO is_direct
        FROM pg_catalog.pg_settings WHERE name = 'extra_float_digits';
    END IF;
    IF is_direct::boolean THEN
        PERFORM pg_catalog.set_config('default_transaction_read_only', 'on', false);
    END IF;
END $$;

-- Whether the transaction is ending in the statement that called `fence`, with no BEGIN, and has written
-- only what `record_progress` does. Whatever the caller writes next would then commit apart from it.
CREATE OR REPLACE FUNCTION _fence_stands_alone() RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF current_setting('pgfleet.fenced_at', true) IS DISTINCT FROM extract(epoch FROM statement_timestamp())::text
        OR current_query() ~* '(^|;)\s*(begin|start)\M' THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
        WHERE l.pid = pg_backend_pid() AND l.mode NOT IN ('AccessShareLock', 'SIReadLock') AND c.relkind IN ('r', 'p', 'f')
          AND c.oid <> ALL ('{slot,worker,pending_fence,saved_checkpoint,fire_request}'::regclass[]));
END $$;

-- It runs as its owner, since the transaction may have switched to a role with no rights here.
CREATE OR REPLACE FUNCTION _hold_at_commit() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    PERFORM _check_fence(NEW.token);
    IF _fence_stands_alone() THEN
        RAISE 'pgfleet: fence and record_progress must be called in the transaction that does the work; send BEGIN first'
            USING ERRCODE = 'no_active_sql_transaction';
    END IF;
    RETURN NULL;
END $$;
-- A deferred trigger cannot be replaced.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'pending_fence'::regclass AND tgname = 'fence') THEN
        CREATE CONSTRAINT TRIGGER fence AFTER INSERT ON pending_fence DEFERRABLE INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION _hold_at_commit();
        ALTER TABLE pending_fence ENABLE ALWAYS TRIGGER fence;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION fence(token bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held slot := _claim_of(token);
    queued tid;
BEGIN
    PERFORM set_config('application_name', tag || ':' || held.token || ':', true)
    FROM lease WHERE id = held.lease_id AND NOT starts_with(current_setting('application_name'), tag);
    -- A function of the app's that calls this is the whole of the work, even when it finds nothing to write.
    PERFORM set_config('pgfleet.fenced_at', extract(epoch FROM statement_timestamp())::text, true)
    WHERE current_query() ~* '\m(fence|record_progress)\M';
    -- An earlier SET CONSTRAINTS ALL IMMEDIATE would otherwise run the check now.
    SET CONSTRAINTS fence DEFERRED;
    INSERT INTO pending_fence VALUES (held.token) RETURNING ctid INTO queued;
    DELETE FROM pending_fence WHERE ctid = queued;
END $$;
COMMENT ON FUNCTION fence IS 'Lets this transaction commit only while the claim of this token stands. Otherwise raises PF001.';

-- Returns once the transaction of this application_name has ended, by force if need be.
--
-- A commit that is ended while it waits for a synchronous standby stands here, though a failover
-- could lose it. So this writes something too: its own commit then waits for the standby to have both.
CREATE OR REPLACE FUNCTION _settle(name text) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    FOR attempt IN 1..200 LOOP
        IF NOT _terminate(ARRAY[name]) THEN
            PERFORM _commit_durably();
            INSERT INTO change (what) VALUES ('settled');
            RETURN;
        END IF;
        PERFORM pg_sleep(0.01);
    END LOOP;
    RAISE 'pgfleet: an earlier transaction of this pass has not ended' USING ERRCODE = 'object_in_use';
END $$;
