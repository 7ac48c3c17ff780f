-- The change feed. Each entry carries the id of the transaction that wrote it, and a reader takes
-- those that its previous snapshot could not see. That needs no lock, is right whatever the order
-- of commits, and does not wait for unrelated transactions.

CREATE OR REPLACE FUNCTION _log_rows() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    touched bigint[];
BEGIN
    CASE TG_OP
    WHEN 'INSERT' THEN touched := ARRAY(SELECT id FROM new_rows);
    WHEN 'UPDATE' THEN touched := ARRAY(SELECT id FROM new_rows UNION SELECT id FROM old_rows);
    WHEN 'DELETE' THEN touched := ARRAY(SELECT id FROM old_rows);
    WHEN 'TRUNCATE' THEN INSERT INTO change (what) VALUES ('truncate');
    END CASE;
    IF touched <> '{}' THEN
        INSERT INTO change (what, ids) VALUES ('row', touched);
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER log_insert AFTER INSERT ON worker REFERENCING NEW TABLE AS new_rows EXECUTE FUNCTION _log_rows();
CREATE OR REPLACE TRIGGER log_update AFTER UPDATE ON worker REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
    EXECUTE FUNCTION _log_rows();
CREATE OR REPLACE TRIGGER log_delete AFTER DELETE ON worker REFERENCING OLD TABLE AS old_rows EXECUTE FUNCTION _log_rows();
CREATE OR REPLACE TRIGGER log_truncate AFTER TRUNCATE ON worker EXECUTE FUNCTION _log_rows();
ALTER TABLE worker
    ENABLE ALWAYS TRIGGER log_insert, ENABLE ALWAYS TRIGGER log_update,
    ENABLE ALWAYS TRIGGER log_delete, ENABLE ALWAYS TRIGGER log_truncate;

-- Postgres refuses to prepare a transaction that has notified, so that one is left to polling.
CREATE OR REPLACE FUNCTION _may_notify() RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT notify FROM setting) IS NOT FALSE AND coalesce(current_query(), '') !~* 'prepare[[:space:]]+transaction';
END $$;

-- The number of the present 10 ms, in the bits above the lowest 40. Only a sequence can be shared
-- without a lock, so this and what happened in those 10 ms must fit in one value.
CREATE OR REPLACE FUNCTION _notify_period() RETURNS bigint LANGUAGE sql VOLATILE
RETURN (_clock_micros() / 10000 % 8388607 + 1) << 40;

-- Whether this lease has had no NOTIFY of its own in the present 10 ms. If so, this notes that it gets one.
-- The oldest 40 leases have a bit each. Any further lease is notified every time.
CREATE OR REPLACE FUNCTION _is_time_to_notify(holder bigint) RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    period bigint := _notify_period();
    notified bigint := pg_sequence_last_value('notified_leases');
    place integer := (SELECT count(*) FROM lease WHERE id < holder);
BEGIN
    IF notified >> 40 IS DISTINCT FROM period >> 40 THEN
        notified := period;
    END IF;
    IF place < 40 THEN
        IF (notified >> place) & 1 = 1 THEN
            RETURN false;
        END IF;
        PERFORM setval('notified_leases', notified | (1::bigint << place));
    END IF;
    RETURN true;
END $$;

-- An entry for mail has the ids of rows, and then as many of mail. Or it has just one row's.
CREATE OR REPLACE FUNCTION _mailed_rows(ids bigint[]) RETURNS bigint[] LANGUAGE sql IMMUTABLE
RETURN ids[:(cardinality(ids) + 1) / 2];

-- A wake or mail is news only for the row's holders, so its NOTIFY names a lease, and the other
-- replicas ignore it. So does that of delayed mail, for the replica that will deliver it. Any other change is for all.
--
-- NOTIFY serialises the commits that carry it, so it is skipped when one went out a moment ago; a
-- notified reader looks again shortly after. Freed slots and asks always notify: they come in batches.
--
-- The first NOTIFY to all after a quiet time says 'lone'. The one after it is never skipped, so its readers
-- need not look again. `notified_at` holds twice the millisecond of the last one, plus 1 if that was lone.
CREATE OR REPLACE FUNCTION _notify() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    millis bigint;
    last_notified bigint;
    is_lone boolean;
    holder bigint;
    this_wake bigint;
BEGIN
    IF NEW.what = 'claimed' THEN
        RETURN NULL;
    END IF;
    -- This spares a storm of wakes on one row the look-ups below.
    IF NEW.what = 'wake' THEN
        this_wake := _notify_period() | (NEW.ids[1] & ((1::bigint << 40) - 1));
        IF this_wake = pg_sequence_last_value('notified_wake') THEN
            RETURN NULL;
        END IF;
        this_wake := setval('notified_wake', this_wake);
    END IF;
    IF NEW.what = 'delayed' THEN
        holder := _oldest_active_lease();
        PERFORM pg_notify(TG_TABLE_SCHEMA, 'lease ' || holder) WHERE holder IS NOT NULL AND _may_notify() AND _is_time_to_notify(holder);
        RETURN NULL;
    ELSIF NEW.what IN ('wake', 'mail', 'ask') THEN
        FOR holder IN SELECT DISTINCT lease_id FROM slot
                      WHERE worker_id = ANY (CASE NEW.what WHEN 'wake' THEN NEW.ids[:1] ELSE _mailed_rows(NEW.ids) END)
                        AND lease_id IS NOT NULL AND (NEW.what = 'wake' OR slot = 0) LOOP
            IF NEW.what = 'ask' THEN
                PERFORM pg_notify(TG_TABLE_SCHEMA, 'ask ' || holder) WHERE _may_notify();
            ELSIF _is_time_to_notify(holder) THEN
                PERFORM pg_notify(TG_TABLE_SCHEMA, 'lease ' || holder) WHERE _may_notify();
            END IF;
        END LOOP;
        -- The replica that is to claim an on-demand row must not wait for its next turn to reconcile.
        IF NEW.what = 'ask' AND (NOT FOUND OR cardinality(NEW.ids) > 2) THEN
            PERFORM pg_notify(TG_TABLE_SCHEMA, 'ask') FROM worker w
            WHERE EXISTS (SELECT FROM on_demand_kind) AND id = ANY (_mailed_rows(NEW.ids))
              AND array_position(ARRAY(SELECT kind FROM on_demand_kind), kind) IS NOT NULL AND NOT _is_held(id) AND _may_notify() LIMIT 1;
        END IF;
        RETURN NULL;
    END IF;
    millis := _clock_micros() / 1000;
    last_notified := coalesce(pg_sequence_last_value('notified_at'), 0);
    IF NEW.what = 'freed' OR last_notified % 2 = 1 OR abs(millis - last_notified / 2) >= 10 THEN
        is_lone := NEW.what <> 'freed' AND abs(millis - last_notified / 2) >= 100;
        PERFORM setval('notified_at', millis * 2 + is_lone::integer),
                pg_notify(TG_TABLE_SCHEMA, CASE WHEN is_lone THEN 'lone' ELSE '' END) WHERE _may_notify();
    END IF;
    RETURN NULL;
END $$;
-- Deferred, so that "a moment ago" is judged at the commit. Such a trigger cannot be replaced.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'change'::regclass AND tgname = 'notify') THEN
        CREATE CONSTRAINT TRIGGER notify AFTER INSERT ON change DEFERRABLE INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION _notify();
    END IF;
END $$;

CREATE OR REPLACE FUNCTION wake(kind text, key text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    woken bigint;
BEGIN
    SELECT w.id INTO woken FROM worker w WHERE w.kind = wake.kind COLLATE "C" AND w.key = wake.key COLLATE "C";
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    WITH request AS (INSERT INTO wake_request (worker_id) VALUES (woken) ON CONFLICT DO NOTHING RETURNING worker_id)
    INSERT INTO change (what, ids) SELECT 'wake', ARRAY[worker_id] FROM request;
    RETURN true;
END $$;
COMMENT ON FUNCTION wake IS 'Gives a row one extra tick once this transaction commits. Returns whether the row exists.';

-- Whether snapshot `later` sees every transaction that `earlier` does.
CREATE OR REPLACE FUNCTION _sees_all(later pg_snapshot, earlier pg_snapshot) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN pg_snapshot_xmin(later) >= pg_snapshot_xmax(earlier)
    OR pg_snapshot_xmax(later) >= pg_snapshot_xmax(earlier)
       AND NOT EXISTS (SELECT FROM pg_snapshot_xip(later) AS running WHERE pg_visible_in_snapshot(running, earlier));

-- The entries that `previous` could not see.
CREATE OR REPLACE FUNCTION _changes_since(previous pg_snapshot) RETURNS TABLE (what text, ids bigint[], kinds text[])
LANGUAGE sql STABLE AS $$
    SELECT what, ids, kinds FROM change WHERE xid >= pg_snapshot_xmax(previous) AND xid < pg_snapshot_xmax(pg_current_snapshot())
    UNION ALL
    SELECT what, ids, kinds FROM change WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(previous)))
$$;

-- The rows that are owed a tick. A requested firing counts, since an earlier holder may have answered only its wake.
CREATE OR REPLACE FUNCTION _woken_rows() RETURNS TABLE (worker_id bigint) LANGUAGE sql STABLE AS $$
    SELECT worker_id FROM wake_request UNION ALL SELECT worker_id FROM fire_request
$$;
