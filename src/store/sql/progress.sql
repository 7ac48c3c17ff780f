-- How schedules and cursors record their progress, through any driver.

-- One of the server's long-lived background processes, which a crash replaces.
--
-- A plain role cannot see what type a process is, and others have no database or user either: an
-- autovacuum worker that starts, or on Postgres 18 a client that logs in. The long-lived ones are listed last.
-- If this one ends without a crash, as an archiver can, the batches under way are refused and repeated.
CREATE OR REPLACE FUNCTION _crash_witness() RETURNS integer LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT pid FROM pg_stat_get_activity(NULL) WITH ORDINALITY
            WHERE datid IS NULL AND usesysid IS NULL ORDER BY ordinality DESC LIMIT 1);
END $$;

-- Changes when the server fails over, restarts or recovers from a crash, or the table is replaced.
-- `witness` is an earlier result of `_crash_witness`, or NULL for the present one.
CREATE OR REPLACE FUNCTION _table_epoch(of_table regclass, witness integer) RETURNS text
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN concat_ws('/', extract(epoch FROM pg_postmaster_start_time()),
        (SELECT min(pid) FROM pg_stat_get_activity(coalesce(witness, _crash_witness()))
         WHERE datid IS NULL AND usesysid IS NULL),
        (SELECT oid || '/' || relfilenode FROM pg_class WHERE oid = of_table));
END $$;

-- Replaces the checkpoint with the receipt's `to`, but only if it is still the receipt's `from`, which is
-- left out if there was none. So of all the attempts at one firing or batch only one can commit, even if an
-- abandoned attempt is still running on another thread. A requested firing leaves the checkpoint as it is,
-- and takes its request instead.
CREATE OR REPLACE FUNCTION _record_progress(of_token bigint, receipt jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    held claim;
    followed jsonb := receipt -> 'table';
    request text := receipt #>> '{schedule,request}';
BEGIN
    -- Outside the handler's transaction, this would commit without the handler's writes.
    IF NOT _is_named() THEN
        PERFORM _refuse_unnamed();
    END IF;
    SELECT * INTO held FROM claim c WHERE c.token = of_token AND EXISTS (SELECT FROM worker WHERE id = c.worker_id);
    IF NOT FOUND THEN
        -- A handler may remove its own row, which leaves nothing to record.
        IF _changed_here((SELECT worker_id FROM claim WHERE token = of_token)) THEN
            RETURN;
        END IF;
        held := _claim_of(of_token);
    END IF;
    IF followed IS NOT NULL
        AND followed ->> 'epoch' <> _table_epoch((followed ->> 'name')::regclass, (followed ->> 'witness')::integer) THEN
        RAISE 'pgfleet: the server restarted or the table was rewritten during the batch' USING ERRCODE = 'PF002';
    END IF;
    INSERT INTO saved_checkpoint AS s (worker_id, slot, value, due_at)
    VALUES (held.worker_id, _slot_of(held), receipt -> 'to', (receipt #>> '{schedule,due_at}')::timestamptz)
    ON CONFLICT (worker_id, slot) DO UPDATE SET value = excluded.value, saved_at = now(), due_at = excluded.due_at
    WHERE s.value = receipt -> 'from' OR s.xmin = pg_current_xact_id()::xid;
    IF NOT FOUND THEN
        RAISE 'pgfleet: another transaction has recorded this firing or batch, or changed its checkpoint' USING ERRCODE = 'PF002';
    END IF;
    -- The setting lets one transaction record the same receipt twice, as it may any other.
    IF request IS NOT NULL AND current_setting('pgfleet.request_taken', true) IS DISTINCT FROM of_token || request THEN
        DELETE FROM fire_request WHERE worker_id = held.worker_id AND asked_at = request::timestamptz;
        IF NOT FOUND THEN
            RAISE 'pgfleet: another transaction has recorded this firing, or dropped its request' USING ERRCODE = 'PF002';
        END IF;
        PERFORM set_config('pgfleet.request_taken', of_token || request, true);
    END IF;
END $$;

-- Notes that a schedule's firing has begun, by replacing its checkpoint `before` with `after`. It does so
-- only while the time is from `due` up to `until`. The caller commits at once, so this holds the fence.
CREATE OR REPLACE FUNCTION _begin_firing(
    of_token bigint, before jsonb, after jsonb, due timestamptz, until timestamptz,
    OUT has_begun boolean, OUT clock timestamptz, OUT role text
) LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    clock := clock_timestamp();
    role := current_setting('role');
    UPDATE saved_checkpoint SET value = after, saved_at = now(), due_at = due
    WHERE worker_id = (SELECT worker_id FROM claim WHERE token = of_token) AND slot = 0 AND value = before
      AND clock >= due AND clock < until;
    has_begun := FOUND;
    IF has_begun THEN
        PERFORM _hold(of_token, false);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION record_progress(receipt text) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    token bigint := substring(receipt FROM '^\{"token":(\d{1,19}),');
BEGIN
    IF token IS NULL THEN
        RAISE 'pgfleet: that is not a receipt; pass the text of firing.receipt() or batch.receipt() unchanged'
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    PERFORM fence(token);
    PERFORM _record_progress(token, receipt::jsonb);
END $$;
COMMENT ON FUNCTION record_progress IS 'Fences this transaction, and records in it the firing or batch of this receipt.';
