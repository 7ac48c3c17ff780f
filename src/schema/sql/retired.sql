-- Retired rows. Such a row moves from `worker` to `retired_worker` and keeps its id, so its checkpoints,
-- mail and runs stay where they are.
--
-- It is retired by a DELETE and taken back by an INSERT, and triggers do the rest. So the caller's grants and row
-- security on `worker` decide what it may do, and the primary key of `worker` settles every race for a name.

CREATE OR REPLACE FUNCTION _has_waiting_mail(of_row bigint) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM stored_mail WHERE worker_id = of_row AND state = 'waiting' AND (deadline <= statement_timestamp()) IS NOT TRUE)
$$;

-- Those of these rows that are of an on-demand kind and have mail. It runs as its owner, as an app's role may not read the mail.
--
-- In a fenced transaction none counts, as its answers are stored only with the commit. A row that still has mail then is summoned.
CREATE OR REPLACE FUNCTION _in_demand(ids bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM worker WHERE id = ANY (ids) AND NOT starts_with(current_setting('application_name'), 'pgfleet:')
                   AND CASE WHEN kind = ANY (ARRAY(SELECT kind FROM on_demand_kind)) THEN _has_waiting_mail(id) END);
END $$;

-- Retires rows, apart from those that are in demand, and returns how many. It waits for their locks.
CREATE OR REPLACE FUNCTION _retire_rows(ids bigint[]) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    retired bigint;
BEGIN
    -- This waits for the senders, so the next statement sees their mail.
    ids := ARRAY(SELECT id FROM worker WHERE id = ANY (ids) AND kind NOT LIKE 'pgfleet.%' ORDER BY kind || '', key FOR UPDATE);
    PERFORM set_config('pgfleet.retiring', 'on', true);
    DELETE FROM worker WHERE id = ANY (ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(_in_demand(ids))));
    GET DIAGNOSTICS retired = ROW_COUNT;
    PERFORM set_config('pgfleet.retiring', '', true);
    RETURN retired;
END $$;

CREATE OR REPLACE FUNCTION retire(kind text, key text) RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN _retire_rows(ARRAY(SELECT id FROM worker w WHERE w.kind = retire.kind COLLATE "C" AND w.key = retire.key COLLATE "C")) > 0;
END $$;
COMMENT ON FUNCTION retire IS 'Stops a row and keeps its checkpoints, mail and runs until it is declared again. Returns whether it did.';

CREATE OR REPLACE FUNCTION _keep_retired() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO retired_worker (kind, key, scope, poll_rate, target, suspended, suspended_reason, config, id, switched_at,
                                configured_at, requires, weight, expression_set_at, earlier_expressions)
    SELECT kind, key, scope, poll_rate, target, suspended, suspended_reason, config, id, switched_at,
           configured_at, requires, weight, expression_set_at, earlier_expressions
    FROM old_rows;
    INSERT INTO summons SELECT id FROM old_rows
    WHERE CASE WHEN kind = ANY (ARRAY(SELECT kind FROM on_demand_kind)) THEN _keeps_snapshot() OR _has_waiting_mail(id) END;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER keep_retired AFTER DELETE ON worker REFERENCING OLD TABLE AS old_rows
    FOR EACH STATEMENT WHEN (current_setting('pgfleet.retiring', true) = 'on') EXECUTE FUNCTION _keep_retired();
ALTER TABLE worker ENABLE ALWAYS TRIGGER keep_retired;

-- Whether this transaction has retired the row. A pass that retires its own row still commits what it has done.
CREATE OR REPLACE FUNCTION _retired_here(of_row bigint) RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM retired_worker WHERE id = of_row) AND _changed_here(of_row);
END $$;

-- Whether a policy on `worker` may be meant to keep the caller from a retired row.
CREATE OR REPLACE FUNCTION _may_hide_retired_rows() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT relrowsecurity FROM pg_class WHERE oid = 'worker'::regclass) AND NOT has_table_privilege(_caller(), 'retired'::regclass, 'DELETE');
END $$;

-- For mail that is about to move to a row that has come back: drops it if it is a repeat, or else ends the timer that it replaces.
CREATE OR REPLACE FUNCTION _merge_named_mail(of_row bigint, mail stored_mail) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT _take_repeat(kind, key, id, mail.idempotency_key, mail.fingerprint, NULL, NULL, NULL) FROM worker WHERE id = of_row) IS NOT NULL THEN
        DELETE FROM stored_mail WHERE worker_id = mail.worker_id AND state = mail.state AND id = mail.id;
    ELSE
        PERFORM _end_timer(replaced) FROM _lock_timer(of_row, mail.timer) replaced WHERE replaced.id IS NOT NULL;
    END IF;
END $$;

-- Gives these new rows the ids of the retired rows of the same names, and so all that those left.
--
-- Each first becomes the retired row again, and is then updated to what was inserted, so that its times are stamped as in any
-- update. A suspension stands. A caller that sets `pgfleet.as_it_was` wants no such update, and is told there if a row came back.
CREATE OR REPLACE FUNCTION _take_back(inserted anyarray) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    new_ids bigint[];
    old_ids bigint[];
BEGIN
    WITH back AS (
        UPDATE worker w
        SET (id, scope, poll_rate, target, suspended, suspended_reason, config, switched_at, configured_at, requires, weight,
             expression_set_at, earlier_expressions)
          = (r.id, r.scope, r.poll_rate, r.target, r.suspended, r.suspended_reason, r.config,
             CASE WHEN r.suspended OR r.target = 0 THEN r.switched_at ELSE now() END, r.configured_at, r.requires, r.weight, r.expression_set_at, r.earlier_expressions)
        FROM unnest(inserted) n, LATERAL (SELECT * FROM retired_worker WHERE kind = n.kind AND key = n.key FOR UPDATE) r
        WHERE w.id BETWEEN n.id AND n.id
        RETURNING n.id AS new_id, r.id AS old_id
    )
    SELECT array_agg(new_id), array_agg(old_id) INTO new_ids, old_ids FROM back;
    DELETE FROM retired_worker WHERE id = ANY (old_ids);
    -- Above READ COMMITTED this would fail on an entry that has been swept since, so it is left to the sweep.
    DELETE FROM worker_removal WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM worker_removal WHERE id = ANY (old_ids) AND NOT _keeps_snapshot() FOR UPDATE SKIP LOCKED));
    -- The statement may have stored a cursor's start under the new id, or through a trigger of the app's, mail.
    DELETE FROM saved_checkpoint WHERE worker_id = ANY (ARRAY(SELECT unnest(new_ids) EXCEPT SELECT unnest(old_ids)));
    PERFORM _merge_named_mail(old_id, m) FROM unnest(new_ids, old_ids) AS pair (new_id, old_id), stored_mail m
    WHERE worker_id BETWEEN new_id AND new_id AND new_id <> old_id AND num_nonnulls(timer, idempotency_key) > 0;
    WITH moved AS (
        UPDATE stored_mail SET worker_id = old_id FROM unnest(new_ids, old_ids) AS pair (new_id, old_id)
        WHERE worker_id BETWEEN new_id AND new_id AND new_id <> old_id RETURNING old_id
    )
    INSERT INTO change (what, ids) SELECT DISTINCT 'mail', ARRAY[old_id] FROM moved;

    IF current_setting('pgfleet.as_it_was', true) <> '' THEN
        PERFORM set_config('pgfleet.as_it_was', 'came back', true);
    ELSIF old_ids IS NOT NULL AND _may_hide_retired_rows() THEN
        RAISE 'pgfleet: permission denied; the table worker has row security, so overwriting a retired row needs DELETE on the view retired'
            USING ERRCODE = 'insufficient_privilege';
    ELSE
        UPDATE worker w
        SET (scope, poll_rate, target, config, requires, weight) = (n.scope, n.poll_rate, n.target, n.config, n.requires, n.weight),
            suspended = w.suspended OR n.suspended, suspended_reason = coalesce(n.suspended_reason, w.suspended_reason)
        FROM unnest(inserted) n JOIN unnest(new_ids, old_ids) AS pair (id, old_id) USING (id)
        WHERE w.id BETWEEN old_id AND old_id;
    END IF;
END $$;

-- It runs after the statement, which then holds the names. So any retirement of them has committed.
CREATE OR REPLACE FUNCTION _find_retired() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    named worker[];
    probes bigint[];
BEGIN
    IF NOT _keeps_snapshot() AND (SELECT min(id) FROM retired_worker) IS NULL THEN
        RETURN NULL;
    ELSIF TG_OP = 'UPDATE' THEN
        named := ARRAY[NEW];
    ELSE
        named := ARRAY(SELECT n::worker FROM new_rows n
                       WHERE _keeps_snapshot() OR (SELECT true FROM retired_worker WHERE kind = n.kind AND key = n.key));
    END IF;
    -- This raises a serialization failure if the snapshot hides a retired row of such a name.
    IF _keeps_snapshot() THEN
        WITH probe AS (
            INSERT INTO retired_worker (kind, key, id) SELECT kind, key, id FROM unnest(named) ON CONFLICT DO NOTHING RETURNING id
        )
        SELECT array_agg(id) INTO probes FROM probe;
        DELETE FROM retired_worker WHERE id = ANY (probes);
    END IF;
    PERFORM _take_back(named) WHERE cardinality(named) > coalesce(cardinality(probes), 0);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER take_back AFTER INSERT ON worker REFERENCING NEW TABLE AS new_rows EXECUTE FUNCTION _find_retired();
CREATE OR REPLACE TRIGGER take_back_renamed AFTER UPDATE OF kind, key ON worker
    FOR EACH ROW WHEN ((NEW.kind, NEW.key) <> (OLD.kind, OLD.key)) EXECUTE FUNCTION _find_retired();

-- Deleting a retired row removes it, unless it is being taken back.
CREATE OR REPLACE FUNCTION _note_forgotten() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO worker_removal SELECT id, kind, key FROM old_rows r WHERE (SELECT true FROM worker WHERE id = r.id) IS NULL
    ON CONFLICT (id) DO UPDATE SET kind = excluded.kind, key = excluded.key;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER note_delete AFTER DELETE ON retired_worker REFERENCING OLD TABLE AS old_rows EXECUTE FUNCTION _note_forgotten();

-- Removes one retired row, or those of a whole kind if the key is NULL. Returns how many. It runs as its owner, so
-- that the right to delete from `worker` is enough, and checks that the caller has that right for every row.
CREATE OR REPLACE FUNCTION _remove_retired(of_kind text, of_key text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    removed bigint;
BEGIN
    IF NOT (has_table_privilege(_caller(), 'retired'::regclass, 'DELETE') OR has_table_privilege(_caller(), 'worker'::regclass, 'DELETE')) THEN
        RAISE 'pgfleet: permission denied; to remove a row, a role needs DELETE on the table worker' USING ERRCODE = 'insufficient_privilege';
    ELSIF of_key IS NULL THEN
        DELETE FROM retired_worker WHERE kind = of_kind;
    ELSE
        DELETE FROM retired_worker WHERE kind = of_kind AND key = of_key;
    END IF;
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed > 0 AND _may_hide_retired_rows() THEN
        RAISE 'pgfleet: permission denied; the table worker has row security, so removing a retired row needs DELETE on the view retired'
            USING ERRCODE = 'insufficient_privilege';
    END IF;
    RETURN removed;
END $$;

CREATE OR REPLACE VIEW retired AS
SELECT kind, key, retired_at, scope, poll_rate, target, suspended, suspended_reason, config, requires, weight FROM retired_worker;
COMMENT ON VIEW retired IS 'The rows that are retired. Deleting one removes it, with all that it kept.';
