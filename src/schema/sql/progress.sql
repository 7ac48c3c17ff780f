-- How schedules and cursors record their progress, through any driver.

-- One of the server's long-lived background processes, which a crash replaces.
--
-- A plain role cannot see what type a process is, and others have no database or user either: an
-- autovacuum worker that starts, or on Postgres 18 a client that logs in. The long-lived ones are listed last.
-- If this one ends without a crash, as an archiver can, the batches under way are refused and repeated.
CREATE OR REPLACE FUNCTION _background_pid() RETURNS integer LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT pid FROM pg_stat_get_activity(NULL) WITH ORDINALITY
            WHERE datid IS NULL AND usesysid IS NULL ORDER BY ordinality DESC LIMIT 1);
END $$;

-- Changes when the server fails over, restarts or recovers from a crash, or the table is replaced.
-- `background_pid` is an earlier result of `_background_pid`, or NULL for the present one.
CREATE OR REPLACE FUNCTION _table_incarnation(of_table regclass, background_pid integer) RETURNS text
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN concat_ws('/', extract(epoch FROM pg_postmaster_start_time()),
        (SELECT min(pid) FROM pg_stat_get_activity(coalesce(background_pid, _background_pid()))
         WHERE datid IS NULL AND usesysid IS NULL),
        (SELECT oid || '/' || relfilenode FROM pg_class WHERE oid = of_table));
END $$;

-- Replaces the checkpoint with the receipt's `to`, but only if it is still the receipt's `from`, which is
-- left out if there was none. So of all the attempts at one firing or batch only one can commit, even if an
-- abandoned attempt is still running on another thread.
--
-- A transaction that has rewound the cursor may be waiting for this one's writes. This one gives up before that is a deadlock.
CREATE OR REPLACE FUNCTION _record_progress(of_token bigint, receipt jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET lock_timeout = '500ms' AS $$
DECLARE
    held slot;
    followed jsonb := receipt -> 'table';
BEGIN
    SELECT * INTO held FROM slot c WHERE c.token = of_token AND c.lease_id IS NOT NULL AND (SELECT true FROM worker WHERE id = c.worker_id);
    IF NOT FOUND THEN
        -- A handler may remove its own row, which leaves nothing to record.
        held := _held_slot(of_token);
        IF _changed_here(held.worker_id) AND NOT _retired_here(held.worker_id) THEN
            RETURN;
        END IF;
        held := _claim_of(of_token);
    END IF;
    IF followed IS NOT NULL
        AND followed ->> 'incarnation' <> _table_incarnation((followed ->> 'name')::regclass, (followed ->> 'background_pid')::integer) THEN
        RAISE 'pgfleet: the server restarted or the table was rewritten during the batch' USING ERRCODE = 'PF002';
    END IF;
    IF strpos(current_setting('pgfleet.rewound', true), ' ' || held.worker_id || ' ') > 0 THEN
        RAISE 'pgfleet: a batch cannot rewind its own cursor; send that from another transaction' USING ERRCODE = '55000';
    END IF;
    INSERT INTO saved_checkpoint AS s (worker_id, slot, value)
    VALUES (held.worker_id, _slot_of(held), receipt -> 'to')
    ON CONFLICT (worker_id, slot) DO UPDATE SET value = excluded.value, saved_at = now()
    WHERE s.value = receipt -> 'from' OR s.xmin = pg_current_xact_id()::xid;
    IF NOT FOUND THEN
        RAISE 'pgfleet: another transaction has recorded this firing or batch, or changed its checkpoint' USING ERRCODE = 'PF002';
    END IF;
    IF receipt -> 'to' ? 'request' THEN
        PERFORM _take_request(held.worker_id, receipt #>> '{to,request}');
    ELSIF receipt -> 'to' ?| '{staged,replayed}' THEN
        PERFORM _record_copies(held.worker_id, (receipt #>> '{to,staged}')::bigint, (receipt #>> '{to,replayed}')::bigint);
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

-- Each slot has a checkpoint of its own, so a second instance of a schedule or a cursor would do everything again.
-- A row that has such a target already, or is loaded from a backup, is let be: its holders refuse the other slots.
CREATE OR REPLACE FUNCTION _check_target() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    sort text := _sort_of(NEW.config);
BEGIN
    IF sort IS NOT NULL AND (CASE TG_OP WHEN 'INSERT' THEN NEW.switched_at = now()
                             ELSE NEW.id = OLD.id AND (NEW.target, sort) IS DISTINCT FROM (OLD.target, _sort_of(OLD.config)) END) THEN
        RAISE 'the row of kind % with key % has the config of a %, which runs on one replica at a time; give it a target of 1, or 0 to disable it',
            to_json(NEW.kind), to_json(NEW.key), sort USING ERRCODE = 'check_violation';
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER check_target AFTER INSERT OR UPDATE OF target, config ON worker
    FOR EACH ROW WHEN (NEW.target IS NULL OR NEW.target > 1) EXECUTE FUNCTION _check_target();

-- `schedule` or `cursor`, if the config has only the fields of one.
CREATE OR REPLACE FUNCTION _sort_of(config jsonb) RETURNS text LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF jsonb_typeof(config -> 'follow') IS DISTINCT FROM 'string' THEN
        RETURN CASE WHEN _schedule_of(config) IS NOT NULL THEN 'schedule' END;
    END IF;
    RETURN CASE WHEN config - '{follow,schema,id_column,xid_column,filter,shard,start,batch_size}'::text[] = '{}' THEN 'cursor' END;
END $$;
