-- The change feed. Each entry carries the id of the transaction that wrote it, and a reader takes
-- those that its previous snapshot could not see. That needs no lock, is right whatever the order
-- of commits, and does not wait for unrelated transactions.

CREATE TABLE change (
    xid  xid8 NOT NULL DEFAULT pg_current_xact_id(),
    what text NOT NULL, -- row, freed, wake, members or truncate
    ids  bigint[]
);
ALTER TABLE change ALTER ids SET STORAGE EXTERNAL;
-- Under a publication FOR ALL TABLES, a table with neither a key nor this refuses every DELETE.
ALTER TABLE change REPLICA IDENTITY FULL;
CREATE INDEX ON change (xid);

-- How far things have been tidied away. It has one row.
CREATE TABLE horizon (
    one           boolean PRIMARY KEY DEFAULT true CHECK (one),
    -- The entries that this snapshot sees are gone.
    pruned        pg_snapshot NOT NULL DEFAULT pg_current_snapshot(),
    -- Those that this one sees go next.
    marked        pg_snapshot NOT NULL DEFAULT pg_current_snapshot(),
    marked_at     timestamptz NOT NULL DEFAULT now(),
    -- No history is older. It keeps the sweep off dead rows that an old snapshot preserves.
    history_floor timestamptz NOT NULL DEFAULT '-infinity'
);
INSERT INTO horizon DEFAULT VALUES;

CREATE TABLE setting (
    one    boolean PRIMARY KEY DEFAULT true CHECK (one),
    notify boolean NOT NULL DEFAULT true
);
INSERT INTO setting DEFAULT VALUES;
COMMENT ON COLUMN setting.notify IS 'Whether changes send NOTIFY. Without it, replicas find them at their next reconcile.';

CREATE FUNCTION _log_rows() RETURNS trigger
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
CREATE TRIGGER log_insert AFTER INSERT ON worker REFERENCING NEW TABLE AS new_rows EXECUTE FUNCTION _log_rows();
CREATE TRIGGER log_update AFTER UPDATE ON worker REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
    EXECUTE FUNCTION _log_rows();
CREATE TRIGGER log_delete AFTER DELETE ON worker REFERENCING OLD TABLE AS old_rows EXECUTE FUNCTION _log_rows();
CREATE TRIGGER log_truncate AFTER TRUNCATE ON worker EXECUTE FUNCTION _log_rows();
ALTER TABLE worker
    ENABLE ALWAYS TRIGGER log_insert, ENABLE ALWAYS TRIGGER log_update,
    ENABLE ALWAYS TRIGGER log_delete, ENABLE ALWAYS TRIGGER log_truncate;

-- When the last NOTIFY went out, in milliseconds. A sequence is written without a lock.
CREATE SEQUENCE notified_at;

-- NOTIFY serialises the commits that carry it, so it is skipped when one went out a moment ago; a
-- notified reader looks again shortly after. Freed slots always notify: they come in few batches.
CREATE FUNCTION _notify() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    millis bigint := date_part('epoch', clock_timestamp()) * 1000;
BEGIN
    IF NEW.what = 'freed' OR abs(millis - coalesce(pg_sequence_last_value('notified_at'), 0)) >= 10 THEN
        IF (SELECT notify FROM setting) THEN
            PERFORM setval('notified_at', millis), pg_notify(TG_TABLE_SCHEMA, '');
        END IF;
    END IF;
    RETURN NULL;
END $$;
-- Deferred, so that "a moment ago" is judged at the commit.
CREATE CONSTRAINT TRIGGER notify AFTER INSERT ON change DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION _notify();

-- The wakes that have not had their tick. Each caller's key is its own, so none waits for another.
CREATE TABLE wake_request (
    worker_id bigint NOT NULL,
    xid       xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (worker_id, xid)
);

CREATE FUNCTION wake(kind text, key text) RETURNS boolean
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
CREATE FUNCTION _sees_all(later pg_snapshot, earlier pg_snapshot) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN pg_snapshot_xmin(later) >= pg_snapshot_xmax(earlier)
    OR pg_snapshot_xmax(later) >= pg_snapshot_xmax(earlier)
       AND NOT EXISTS (SELECT FROM pg_snapshot_xip(later) AS running WHERE pg_visible_in_snapshot(running, earlier));
