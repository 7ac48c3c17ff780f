-- The fence, and what a pass can write behind it.

CREATE TABLE saved_checkpoint (
    worker_id bigint NOT NULL,
    slot      bigint NOT NULL,
    saved_at  timestamptz NOT NULL DEFAULT now(),
    value     jsonb NOT NULL CONSTRAINT checkpoint_is_at_most_1_mib CHECK (octet_length(value::text) <= 1048576),
    PRIMARY KEY (worker_id, slot)
);

-- The claim of this token, unless it is freed or revoked. It locks nothing.
CREATE FUNCTION _claim_of(of_token bigint) RETURNS claim
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held claim;
BEGIN
    SELECT * INTO held FROM claim WHERE token = of_token;
    IF NOT EXISTS (SELECT FROM worker WHERE id = held.worker_id) THEN
        RAISE 'pgfleet: the claim with token % is lost', of_token USING ERRCODE = 'PF001';
    END IF;
    RETURN held;
END $$;

-- The fence itself, which runs just before COMMIT, in the same round trip. Once it has the two
-- locks, neither a takeover nor the row's removal can commit first. It never queues for them: the
-- transaction that removes the row may be waiting for this one's writes, and must not deadlock.
--
-- `own` is for the library's transactions, which must still be the one that it began.
CREATE FUNCTION _hold(of_token bigint, own boolean) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET lock_timeout = '500ms' AS $$
DECLARE
    held bigint;
BEGIN
    IF own AND NOT starts_with(current_setting('application_name'), 'pgfleet:') THEN
        RAISE 'pgfleet: the pass ended its fenced transaction, or changed its application_name'
            USING ERRCODE = 'invalid_transaction_state';
    END IF;
    FOR attempt IN 1..25 LOOP
        SELECT worker_id INTO held FROM claim WHERE token = of_token FOR KEY SHARE SKIP LOCKED;
        PERFORM FROM worker WHERE id = held FOR KEY SHARE SKIP LOCKED;
        IF FOUND THEN
            RETURN;
        END IF;
        -- A pass may remove its own row. It then has the row's lock, so nobody removed it earlier.
        IF EXISTS (SELECT FROM change WHERE xid = pg_current_xact_id_if_assigned() AND what = 'row' AND held = ANY (ids)) THEN
            RETURN;
        END IF;
        PERFORM _claim_of(of_token);
        PERFORM pg_sleep(0.02);
    END LOOP;
    RAISE 'pgfleet: another transaction is removing the row of token %, or has it locked', of_token
        USING ERRCODE = 'lock_not_available';
END $$;

-- Always empty: inserting queues the trigger that fences the COMMIT.
CREATE UNLOGGED TABLE pending_fence (token bigint NOT NULL);

CREATE FUNCTION _hold_at_commit() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _hold(NEW.token, false);
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER fence AFTER INSERT ON pending_fence DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION _hold_at_commit();
ALTER TABLE pending_fence ENABLE ALWAYS TRIGGER fence;

CREATE FUNCTION fence(token bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held claim := _claim_of(token);
    queued tid;
BEGIN
    PERFORM set_config('application_name', tag || ':' || held.token || ':', true)
    FROM lease WHERE id = held.lease_id AND NOT starts_with(current_setting('application_name'), tag);
    INSERT INTO pending_fence VALUES (held.token) RETURNING ctid INTO queued;
    DELETE FROM pending_fence WHERE ctid = queued;
END $$;
COMMENT ON FUNCTION fence IS 'Lets this transaction commit only while the claim of this token stands. Otherwise raises PF001.';

CREATE FUNCTION _slot_of(held claim) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF held.slot < 0 THEN
        RAISE 'pgfleet: a row whose target has no limit has no checkpoint' USING ERRCODE = 'feature_not_supported';
    END IF;
    RETURN held.slot;
END $$;

CREATE FUNCTION _put_checkpoint(of_row bigint, of_slot bigint, new_value jsonb) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO saved_checkpoint (worker_id, slot, value) VALUES (of_row, of_slot, new_value)
    ON CONFLICT (worker_id, slot) DO UPDATE SET value = excluded.value, saved_at = now();
END;

CREATE FUNCTION _save_checkpoint(token bigint, value jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    held claim := _claim_of(token);
BEGIN
    PERFORM _put_checkpoint(held.worker_id, _slot_of(held), value);
END $$;

-- Another driver's COMMIT can arrive after the app gave up on it, and the fence would let it through.
-- A reader waits for it here, so that the step is not taken twice.
CREATE FUNCTION _lock_checkpoint(token bigint) RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock('saved_checkpoint'::regclass::oid::integer, (token % 2147483647)::integer);

CREATE FUNCTION save_checkpoint(token bigint, value jsonb) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    SELECT fence(token), _lock_checkpoint(token);
    SELECT _save_checkpoint(token, value);
END;
COMMENT ON FUNCTION save_checkpoint IS 'Fences this transaction, and saves the checkpoint of the token''s slot in it.';

CREATE FUNCTION _load_checkpoint(token bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held claim := _claim_of(token);
    own_slot bigint := _slot_of(held);
BEGIN
    RETURN (SELECT value FROM saved_checkpoint WHERE worker_id = held.worker_id AND slot = own_slot);
END $$;

CREATE FUNCTION load_checkpoint(token bigint) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _lock_checkpoint(token);
    RETURN _load_checkpoint(token);
END $$;
COMMENT ON FUNCTION load_checkpoint IS
    'The checkpoint of the token''s slot, or NULL. Waits for any other transaction that loaded or saved it under this token.';

CREATE FUNCTION set_checkpoint(kind text, key text, value jsonb, slot integer DEFAULT 0) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    found_row worker;
BEGIN
    SELECT * INTO found_row FROM worker w WHERE w.kind = set_checkpoint.kind AND w.key = set_checkpoint.key FOR SHARE;
    IF NOT FOUND THEN
        RAISE 'pgfleet: there is no row of kind % with key %', to_json(kind), to_json(key) USING ERRCODE = 'no_data_found';
    ELSIF found_row.target IS NULL OR slot IS NULL OR slot < 0
        OR value IS NOT NULL AND slot >= greatest(found_row.target, 1) THEN
        RAISE 'pgfleet: the row has no slot %', slot USING ERRCODE = 'invalid_parameter_value';
    ELSIF NOT found_row.suspended THEN
        RAISE 'pgfleet: suspend the row before setting its checkpoint' USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    -- A claim whose lease has expired still passes the fence, and no replica may be up to sweep it.
    -- Only this row's go: the caller's transaction may stay open, and must not hold a takeover up.
    WITH gone AS (
        DELETE FROM claim c USING lease l
        WHERE c.kind = found_row.kind AND c.key = found_row.key AND l.id = c.lease_id AND NOT _is_live(l)
        RETURNING c.token, c.slot, c.kind, c.key, l.name
    )
    INSERT INTO claim_log (token, slot, kind, key, replica, event) SELECT gone.*, 'expired' FROM gone;
    IF EXISTS (SELECT FROM claim c WHERE c.kind = found_row.kind AND c.key = found_row.key) THEN
        RAISE 'pgfleet: the row is still held; try again when its instance has stopped' USING ERRCODE = 'object_in_use';
    ELSIF value IS NULL THEN
        DELETE FROM saved_checkpoint s WHERE s.worker_id = found_row.id AND s.slot = set_checkpoint.slot;
    ELSE
        PERFORM _put_checkpoint(found_row.id, slot, value);
    END IF;
    -- This may be the repair, which should not wait out the backoff.
    UPDATE track_record t SET failures = 0, failing_since = NULL WHERE t.worker_id = found_row.id AND t.slot = set_checkpoint.slot;
END $$;
COMMENT ON FUNCTION set_checkpoint IS 'Sets the checkpoint of a suspended row that nobody holds. NULL clears it.';

CREATE FUNCTION _suspend(token bigint, reason text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held claim := _claim_of(token);
BEGIN
    UPDATE worker SET suspended = true, suspended_reason = reason WHERE id = held.worker_id;
END $$;

-- Returns once the transaction of this application_name has ended, by force if need be.
CREATE FUNCTION _settle(name text) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    FOR attempt IN 1..200 LOOP
        IF NOT _terminate(name) THEN
            RETURN;
        END IF;
        PERFORM pg_sleep(0.01);
    END LOOP;
    RAISE 'pgfleet: an earlier transaction of this pass has not ended' USING ERRCODE = 'object_in_use';
END $$;
