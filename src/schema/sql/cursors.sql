-- What the database does for cursors as they are declared and retired.

-- A cursor that starts at the present gets the moment of its declaration as its first checkpoint.
-- A row that is loaded from a backup brings its own.
CREATE OR REPLACE FUNCTION _note_cursor_start() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF _sort_of(NEW.config) = 'cursor' THEN
        INSERT INTO saved_checkpoint (worker_id, slot, value)
        VALUES (NEW.id, 0, jsonb_build_object('declared', jsonb_build_object(
            'cluster', (pg_control_system()).system_identifier::text,
            'snapshot', pg_current_snapshot()::text,
            'xid', pg_current_xact_id()::text::bigint,
            -- By name, since the replicas' search path is unknown. A column from this transaction does not count.
            'had_xid_column', EXISTS (
                SELECT FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace JOIN pg_attribute a ON a.attrelid = t.oid
                WHERE t.relname = (NEW.config ->> 'follow')::name AND n.nspname = coalesce((NEW.config ->> 'schema')::name, n.nspname)
                  AND a.attname = coalesce(NEW.config ->> 'xid_column', 'xid')::name AND a.attnotnull AND age(a.xmin) > 0))))
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER note_cursor_start AFTER INSERT ON worker FOR EACH ROW
    WHEN (NEW.config @> '{"start": "present"}' AND NEW.config ? 'follow' AND NEW.switched_at = now())
    EXECUTE FUNCTION _note_cursor_start();
CREATE OR REPLACE TRIGGER note_cursor_change AFTER UPDATE ON worker FOR EACH ROW
    WHEN (NEW.config @> '{"start": "present"}' AND NEW.config ? 'follow' AND (NEW.id, NEW.config) <> (OLD.id, OLD.config))
    EXECUTE FUNCTION _note_cursor_start();

-- A retired cursor holds pruning back, as it may go on one day. This runs as its owner, so that a role
-- which may read the other cursors and their checkpoints needs no further grant.
CREATE OR REPLACE FUNCTION _retired_cursors() RETURNS TABLE (id bigint, xmin xid, kind text, key text, config jsonb, suspended boolean)
LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 10 SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    caller name := _caller();
BEGIN
    RETURN QUERY SELECT r.id, r.xmin, r.kind, r.key, r.config, r.suspended FROM retired_worker r WHERE r.config ? 'follow';
    IF FOUND AND NOT (has_table_privilege(caller, 'worker'::regclass, 'SELECT') AND has_table_privilege(caller, 'checkpoint'::regclass, 'SELECT')) THEN
        RAISE 'pgfleet: permission denied; to read the retired cursors, a role needs SELECT on the table worker and the view checkpoint'
            USING ERRCODE = 'insufficient_privilege';
    END IF;
END $$;
