-- Checkpoints, and what else a pass can write behind the fence.

CREATE OR REPLACE FUNCTION _slot_of(held slot) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF held.slot < 0 THEN
        RAISE 'pgfleet: a row whose target has no limit has no checkpoint' USING ERRCODE = 'feature_not_supported';
    END IF;
    RETURN held.slot;
END $$;

CREATE OR REPLACE FUNCTION _put_checkpoint(of_row bigint, of_slot bigint, new_value jsonb) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO saved_checkpoint (worker_id, slot, value) VALUES (of_row, of_slot, new_value)
    ON CONFLICT (worker_id, slot) DO UPDATE SET value = excluded.value, saved_at = now();
END;

CREATE OR REPLACE FUNCTION _save_checkpoint(token bigint, value jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    held slot := _claim_of(token);
BEGIN
    PERFORM _put_checkpoint(held.worker_id, _slot_of(held), value);
END $$;

-- Another driver's COMMIT can arrive after the app gave up on it, and the fence would let it through.
-- A reader waits for it here, so that the step is not taken twice.
CREATE OR REPLACE FUNCTION _lock_checkpoint(token bigint) RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock('saved_checkpoint'::regclass::oid::integer, (token % 2147483647)::integer);

CREATE OR REPLACE FUNCTION save_checkpoint(token bigint, value jsonb) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    SELECT fence(token), _lock_checkpoint(token);
    -- A checkpoint may be all that a pass stores, so this call can stand alone.
    SELECT _save_checkpoint(token, value), set_config('pgfleet.fenced_at', '', true);
END;
COMMENT ON FUNCTION save_checkpoint IS 'Fences this transaction, and saves the checkpoint of the token''s slot in it.';

CREATE OR REPLACE FUNCTION _load_checkpoint(token bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held slot := _claim_of(token);
    own_slot bigint := _slot_of(held);
BEGIN
    RETURN (SELECT value FROM saved_checkpoint WHERE worker_id = held.worker_id AND slot = own_slot);
END $$;

-- Above READ COMMITTED the snapshot is older than the wait, so it may lack the commit that was waited for.
CREATE OR REPLACE FUNCTION load_checkpoint(token bigint) RETURNS jsonb
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    must_wait boolean := NOT pg_try_advisory_xact_lock('saved_checkpoint'::regclass::oid::integer, (token % 2147483647)::integer);
    held slot;
BEGIN
    PERFORM _lock_checkpoint(token);
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        IF current_setting('transaction_read_only') = 'off' THEN
            -- This raises 40001 if the snapshot does not see the newest checkpoint, even a first one.
            held := _claim_of(token);
            BEGIN
                INSERT INTO saved_checkpoint (worker_id, slot, value) VALUES (held.worker_id, _slot_of(held), 'null')
                ON CONFLICT DO NOTHING;
                -- Only a rollback frees the key at once, so that the next holder never waits for it.
                RAISE SQLSTATE 'PF0UN';
            EXCEPTION WHEN SQLSTATE 'PF0UN' THEN
                NULL;
            END;
        ELSIF must_wait THEN
            RAISE 'pgfleet: another transaction may have saved the checkpoint of token % meanwhile', token
                USING ERRCODE = 'serialization_failure';
        END IF;
    END IF;
    RETURN _load_checkpoint(token);
END $$;
COMMENT ON FUNCTION load_checkpoint IS
    'The checkpoint of the token''s slot, or NULL. Waits for any other transaction that loaded or saved it under this token.';

CREATE OR REPLACE FUNCTION set_checkpoint(kind text, key text, value jsonb, slot integer DEFAULT 0) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    found_row worker;
    held record;
BEGIN
    SELECT * INTO found_row FROM worker w WHERE w.kind = set_checkpoint.kind AND w.key = set_checkpoint.key FOR SHARE;
    IF NOT FOUND THEN
        PERFORM _refuse_unknown_row(kind, key);
    ELSIF found_row.target IS NULL OR slot IS NULL OR slot < 0
        OR value IS NOT NULL AND slot >= greatest(found_row.target, 1) THEN
        RAISE 'pgfleet: the row has no slot %', slot USING ERRCODE = 'invalid_parameter_value';
    ELSIF NOT found_row.suspended THEN
        RAISE 'pgfleet: suspend the row before setting its checkpoint' USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    PERFORM _check_schedule_checkpoint(found_row.id, found_row.config, value) WHERE slot = 0;
    -- While this is held, a claim looks out for locked slots.
    PERFORM pg_advisory_xact_lock_shared('slot'::regclass::oid::integer, 1);
    -- A claim whose lease has expired still passes the fence, and no replica may be up to sweep it.
    -- Only this row's go: the caller's transaction may stay open, and must not hold a takeover up.
    FOR held IN SELECT s.token, s.slot, s.claimed_at, s.lease_id, l.name
                FROM (SELECT found_row.id UNION SELECT r.id FROM worker_removal r WHERE r.kind = found_row.kind AND r.key = found_row.key) life (id),
                LATERAL _slots_in(ARRAY[life.id], ARRAY[life.id]) s JOIN lease l ON l.id = s.lease_id
    LOOP
        BEGIN
            -- This waits for a renewal that is committing. Only a rollback frees the lock at once.
            IF (SELECT _is_live(l) FROM lease l WHERE l.id = held.lease_id FOR SHARE) THEN
                RAISE 'pgfleet: the row is still held; try again when its instance has stopped' USING ERRCODE = 'object_in_use';
            END IF;
            RAISE SQLSTATE 'PF0UN';
        EXCEPTION WHEN SQLSTATE 'PF0UN' THEN
            NULL;
        END;
        PERFORM FROM slot s WHERE s.token = held.token AND s.lease_id IS NOT NULL FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        UPDATE slot s SET lease_id = NULL, offer_ends = NULL, under_way = NULL, freed_at = clock_timestamp() WHERE s.token = held.token;
        INSERT INTO claim_log (claimed_at, token, slot, kind, key, replica, event)
        VALUES (held.claimed_at, held.token, held.slot, found_row.kind, found_row.key, held.name, 'expired');
    END LOOP;
    IF value IS NULL THEN
        DELETE FROM saved_checkpoint s WHERE s.worker_id = found_row.id AND s.slot = set_checkpoint.slot;
    ELSE
        PERFORM _put_checkpoint(found_row.id, slot, value);
    END IF;
    -- This may be the repair, which should not wait out the backoff.
    UPDATE slot t SET failures = 0, failing_since = NULL, only_builds = false, failed_on = NULL, next_tick_at = NULL
    WHERE t.worker_id = found_row.id AND t.slot = set_checkpoint.slot;
END $$;
COMMENT ON FUNCTION set_checkpoint IS 'Sets the checkpoint of a suspended row that nobody holds. NULL clears it.';

CREATE OR REPLACE FUNCTION _suspend(token bigint, reason text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held slot := _claim_of(token);
BEGIN
    UPDATE worker SET suspended = true, suspended_reason = reason WHERE id = held.worker_id;
END $$;
