-- The rows, and the functions that change them.

-- Whether any slot of a row is held. The row may have been removed.
CREATE OR REPLACE FUNCTION _is_held(of_row bigint) RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM slot WHERE worker_id = of_row AND lease_id IS NOT NULL);
END $$;

-- Whether the transaction's statements all see one snapshot, as they do above READ COMMITTED.
CREATE OR REPLACE FUNCTION _keeps_snapshot() RETURNS boolean LANGUAGE sql STABLE
RETURN current_setting('transaction_isolation') IN ('repeatable read', 'serializable');

-- The role that has called a function which runs as its owner.
CREATE OR REPLACE FUNCTION _caller() RETURNS name LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none'), session_user);

-- Whether a row has this id, counting those that the running statement has inserted.
CREATE OR REPLACE FUNCTION _id_is_taken(of_row bigint) RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM worker WHERE id = of_row);
END $$;

-- A row that is loaded from a backup keeps its id, since its checkpoints are loaded under that id.
-- Such a row is known by the `switched_at` that it brings. Any other row gets a new id. So does a
-- copy of a row that still exists, is retired, or that was removed here and has left a claim, a checkpoint or mail.
--
-- It is STABLE so that it still sees a row that the same statement has deleted.
CREATE OR REPLACE FUNCTION _stamp_insert() RETURNS trigger
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    IF NEW.switched_at <> now() AND NEW.id > 0 THEN
        IF NOT (EXISTS (SELECT FROM worker WHERE id = NEW.id) OR _id_is_taken(NEW.id)
                OR EXISTS (SELECT FROM retired_worker WHERE id = NEW.id)
                OR EXISTS (SELECT FROM worker_removal WHERE id = NEW.id)
                   AND (_is_held(NEW.id)
                        OR EXISTS (SELECT FROM saved_checkpoint WHERE worker_id = NEW.id)
                        OR EXISTS (SELECT FROM stored_mail WHERE worker_id = NEW.id))) THEN
            RETURN NEW;
        END IF;
    END IF;
    -- This is what `_next_row_id` does, without the cost of switching to its owner and settings for each row.
    NEW.id := _row_id_from(nextval('row_id'));
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER stamp_insert BEFORE INSERT ON worker FOR EACH ROW EXECUTE FUNCTION _stamp_insert();

-- Renaming a row removes one worker and declares another.
CREATE OR REPLACE FUNCTION _stamp_update() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    -- Only `_take_back` changes an id, and it brings all of the retired row's times.
    IF NEW.id <> OLD.id AND pg_trigger_depth() > 1 THEN
        IF EXISTS (SELECT FROM retired_worker WHERE id = NEW.id AND kind = OLD.kind AND key = OLD.key) THEN
            RETURN NEW;
        END IF;
    END IF;
    NEW.id := OLD.id;
    IF (NEW.kind, NEW.key) <> (OLD.kind, OLD.key) THEN
        NEW.id := _next_row_id();
        INSERT INTO worker_removal VALUES (OLD.id, OLD.kind, OLD.key) ON CONFLICT (id) DO UPDATE SET kind = excluded.kind, key = excluded.key;
    END IF;
    IF (NEW.id, NEW.suspended) <> (OLD.id, OLD.suspended)
        OR NOT NEW.suspended AND (NEW.target, OLD.target) IS DISTINCT FROM (0, 0)
           AND (NEW.scope, NEW.requires, NEW.target) IS DISTINCT FROM (OLD.scope, OLD.requires, OLD.target) THEN
        NEW.switched_at := now();
    END IF;
    -- As text, since jsonb takes 5.0 and 5 for equal, and a worker may not.
    IF (NEW.id, NEW.config::text) IS DISTINCT FROM (OLD.id, OLD.config::text) THEN
        NEW.configured_at := statement_timestamp();
        -- A schedule whose other fields change still owes the firings since its expression was set.
        NEW.expression_set_at := CASE WHEN NEW.id = OLD.id AND _schedule_of(NEW.config) = _schedule_of(OLD.config)
                                      THEN coalesce(OLD.expression_set_at, OLD.configured_at) END;
        IF NEW.id <> OLD.id THEN
            NEW.earlier_expressions := NULL;
        ELSIF NEW.expression_set_at IS NULL AND _schedule_of(OLD.config) IS NOT NULL THEN
            NEW.earlier_expressions := jsonb_path_query_array(
                coalesce(OLD.earlier_expressions, '[]') || jsonb_build_object(
                    'schedule', _schedule_of(OLD.config), 'since', coalesce(OLD.expression_set_at, OLD.configured_at)),
                '$[last - 15 to last]');
        END IF;
    ELSIF NEW.configured_at <> OLD.configured_at THEN
        NEW.expression_set_at := NULL;
        NEW.earlier_expressions := NULL;
    END IF;
    IF OLD.suspended AND NOT NEW.suspended THEN
        NEW.suspended_reason := NULL;
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER stamp_update BEFORE UPDATE ON worker FOR EACH ROW EXECUTE FUNCTION _stamp_update();

-- A row that was loaded from a backup may have an entry already. Updating that locks it, so that it is not swept meanwhile.
CREATE OR REPLACE FUNCTION _note_removals() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        INSERT INTO worker_removal SELECT id, kind, key FROM old_rows
        ON CONFLICT (id) DO UPDATE SET kind = excluded.kind, key = excluded.key;
    ELSE
        -- TRUNCATE also removes the rows that a transaction's snapshot hides, whose claims would be left without a name.
        IF _keeps_snapshot() AND current_setting('session_replication_role') <> 'replica' THEN
            RAISE 'pgfleet: the table worker can be truncated only at READ COMMITTED; use DELETE instead'
                USING ERRCODE = 'invalid_transaction_state';
        END IF;
        INSERT INTO worker_removal SELECT id, kind, key FROM worker
        -- Logical replication brings its source's entries, which must not find their ids taken.
        WHERE current_setting('session_replication_role') <> 'replica' OR _is_held(id)
        ON CONFLICT (id) DO UPDATE SET kind = excluded.kind, key = excluded.key;
        DELETE FROM retired_worker WHERE current_setting('session_replication_role') <> 'replica';
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER note_delete AFTER DELETE ON worker REFERENCING OLD TABLE AS old_rows EXECUTE FUNCTION _note_removals();
CREATE OR REPLACE TRIGGER note_truncate BEFORE TRUNCATE ON worker EXECUTE FUNCTION _note_removals();
ALTER TABLE worker ENABLE ALWAYS TRIGGER note_delete, ENABLE ALWAYS TRIGGER note_truncate;

-- A checkpoint that is loaded from a backup brings its `saved_at`, and its row is about to follow.
CREATE OR REPLACE FUNCTION _forget_removal() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM worker_removal WHERE id = NEW.worker_id;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER forget_removal AFTER INSERT ON saved_checkpoint
    FOR EACH ROW WHEN (NEW.saved_at <> now()) EXECUTE FUNCTION _forget_removal();

-- The id of a row that must exist.
CREATE OR REPLACE FUNCTION _row_id(of_kind text, of_key text) RETURNS bigint LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    found_id bigint := (SELECT id FROM worker WHERE kind = of_kind COLLATE "C" AND key = of_key COLLATE "C");
BEGIN
    PERFORM _refuse_unknown_row(of_kind, of_key) WHERE found_id IS NULL;
    RETURN found_id;
END $$;

CREATE OR REPLACE FUNCTION _refuse_unknown_row(kind text, key text) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF has_table_privilege('retired_worker'::regclass, 'SELECT') THEN
        IF EXISTS (SELECT FROM retired_worker r WHERE r.kind = $1 COLLATE "C" AND r.key = $2 COLLATE "C") THEN
            RAISE 'pgfleet: the row of kind % with key % is retired; declare it to bring it back', to_json(kind), to_json(key)
                USING ERRCODE = 'no_data_found';
        END IF;
    END IF;
    RAISE 'pgfleet: there is no row of kind % with key %', to_json(kind), to_json(key) USING ERRCODE = 'no_data_found';
END $$;

-- Whether two scopes are the same, or one lies above the other.
CREATE OR REPLACE FUNCTION _in_chain(a text, b text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN a = '' OR b = '' OR starts_with(a || '/', b || '/') OR starts_with(b || '/', a || '/');

-- Whether a replica with the first three may run a row with the last three. array_position, unlike
-- = ANY, cannot tempt the planner to find rows by their kind instead of their id.
CREATE OR REPLACE FUNCTION _is_eligible(kinds text[], lease_scope text, labels jsonb, kind text, row_scope text, requires jsonb)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN array_position(kinds, kind) IS NOT NULL AND labels @> requires AND _in_chain(lease_scope, row_scope);

CREATE OR REPLACE FUNCTION _interval(micros bigint) RETURNS interval LANGUAGE sql IMMUTABLE
RETURN make_interval(days => (micros / 86400000000)::integer) + (micros % 86400000000) * interval '1 microsecond';

CREATE OR REPLACE FUNCTION _micros(span interval) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN (date_part('epoch', span) * 1e6)::bigint;

-- A NULL leaves a field alone, also of a retired row, so a target with no limit is given as -1. Rows are locked in one order, so
-- that replicas which declare the same rows do not deadlock.
CREATE OR REPLACE FUNCTION _declare(
    kinds text[], keys text[], scopes text[], poll_rates bigint[], targets integer[], configs text[],
    if_absent boolean[], exactly text, required text[], weights integer[]
) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    new_kinds text[];
    new_keys text[];
    created bigint;
    touched bigint := 0;
BEGIN
    -- It goes round again if a row is retired meanwhile. A trigger or a policy of the app's may keep one away for good.
    FOR attempt IN 1..10 LOOP
        PERFORM set_config('pgfleet.as_it_was', 'on', true);
        WITH inserted AS (
            INSERT INTO worker (kind, key, scope, poll_rate, target, config, requires, weight)
            SELECT d.kind, d.key, coalesce(d.scope, ''), coalesce(_interval(d.poll_rate), '1 second'),
                   nullif(coalesce(d.target, 1), -1), coalesce(d.config, '{}')::jsonb,
                   coalesce(d.requires, '{}')::jsonb, coalesce(d.weight, 1)
            FROM unnest(kinds, keys, scopes, poll_rates, targets, configs, required, weights)
                     AS d (kind, key, scope, poll_rate, target, config, requires, weight)
            WHERE (SELECT true FROM worker w WHERE w.kind = d.kind AND w.key = d.key) IS NULL
            ORDER BY d.kind COLLATE "C", d.key COLLATE "C"
            ON CONFLICT (kind, key) DO NOTHING
            RETURNING kind, key
        )
        SELECT count(*), array_agg(kind), array_agg(key) INTO created, new_kinds, new_keys FROM inserted;
        touched := touched + created;
        EXIT WHEN created = cardinality(kinds) AND current_setting('pgfleet.as_it_was') <> 'came back';

        WITH updated AS (
            INSERT INTO worker (kind, key, scope, poll_rate, target, config, requires, weight)
            SELECT d.kind, d.key, w.scope, w.poll_rate, w.target, w.config, w.requires, w.weight
            FROM (SELECT * FROM unnest(kinds, keys, scopes, poll_rates, targets, configs, required, weights, if_absent)
                      AS d (kind, key, scope, poll_rate, target, config, requires, weight, if_absent)
                  WHERE NOT d.if_absent ORDER BY d.kind COLLATE "C", d.key COLLATE "C") d,
            LATERAL (
                SELECT coalesce(d.scope, w.scope) AS scope, coalesce(_interval(d.poll_rate), w.poll_rate) AS poll_rate,
                       nullif(coalesce(d.target, w.target), -1) AS target, coalesce(d.config::jsonb, w.config) AS config,
                       coalesce(d.requires::jsonb, w.requires) AS requires, coalesce(d.weight, w.weight) AS weight
                FROM worker w
                WHERE w.kind = d.kind AND w.key = d.key
                  AND (d.scope <> w.scope OR d.poll_rate <> _micros(w.poll_rate)
                       OR d.target <> coalesce(w.target, -1) OR d.config::jsonb::text <> w.config::text
                       OR d.requires::jsonb <> w.requires OR d.weight <> w.weight)
                FOR NO KEY UPDATE
            ) w
            -- The rows are locked, so this always updates; it spares a join whose plan could go wrong.
            ON CONFLICT (kind, key) DO UPDATE
            SET scope = excluded.scope, poll_rate = excluded.poll_rate, target = excluded.target, config = excluded.config,
                requires = excluded.requires, weight = excluded.weight
            RETURNING kind, key
        )
        SELECT touched + count(*) INTO touched FROM (TABLE updated EXCEPT SELECT * FROM unnest(new_kinds, new_keys)) existing;
        EXIT WHEN NOT EXISTS (SELECT FROM (SELECT * FROM unnest(kinds, keys) EXCEPT SELECT * FROM unnest(new_kinds, new_keys)) d (kind, key)
                              WHERE (SELECT true FROM worker w WHERE w.kind = d.kind AND w.key = d.key) IS NULL);
    END LOOP;
    PERFORM set_config('pgfleet.as_it_was', '', true);

    IF exactly IS NOT NULL THEN
        touched := touched + _retire_rows(ARRAY(SELECT id FROM worker WHERE kind = exactly AND key = ANY (ARRAY(
            SELECT w.key FROM worker w WHERE w.kind = exactly EXCEPT SELECT unnest(keys)))));
    END IF;
    RETURN touched;
END $$;

-- Messages for many rows insert, update and delete in turn, so no order of rows keeps them from
-- deadlocking. On the library's own connections they take turns. In the app's transaction they
-- do not, as that may stay open for hours.
CREATE OR REPLACE FUNCTION _take_turn() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock('worker'::regclass::oid::integer, 0);

-- Acts on one row, or on a whole kind if the key is NULL. Returns how many rows that changed, or
-- NULL if the one row does not exist. To fire, `reason` is the idempotency key.
CREATE OR REPLACE FUNCTION _act(action text, of_kind text, of_key text, reason text, amount bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    ids bigint[];
    seen tid;
    touched bigint;
    forgotten bigint := CASE WHEN action = 'remove' THEN _remove_retired(of_kind, of_key) ELSE 0 END;
BEGIN
    IF of_key IS NULL THEN
        ids := ARRAY(SELECT id FROM worker WHERE kind = of_kind);
    ELSE
        SELECT ARRAY[id], ctid INTO ids, seen FROM worker WHERE kind = of_kind AND key = of_key;
        IF NOT FOUND AND action <> 'remove' THEN
            RETURN CASE WHEN action <> 'fire' OR reason IS NULL THEN NULL WHEN _has_had_firing_key(of_kind, of_key, reason) THEN 1 END;
        END IF;
    END IF;
    CASE action
    WHEN 'remove' THEN
        DELETE FROM worker WHERE id = ANY (ids);
    WHEN 'retire' THEN
        RETURN _retire_rows(ids);
    WHEN 'suspend' THEN
        UPDATE worker SET suspended = true, suspended_reason = reason
        WHERE id = ANY (ids)
          AND (NOT suspended OR of_key IS NOT NULL AND reason IS NOT NULL AND reason IS DISTINCT FROM suspended_reason);
    WHEN 'resume' THEN
        UPDATE worker SET suspended = false, suspended_reason = NULL
        WHERE id = ANY (ids) AND suspended AND (reason IS NULL OR reason = suspended_reason);
    WHEN 'poll_rate' THEN
        UPDATE worker SET poll_rate = _interval(amount) WHERE id = ANY (ids) AND _micros(poll_rate) <> amount;
    WHEN 'target' THEN
        UPDATE worker SET target = amount WHERE id = ANY (ids) AND target IS DISTINCT FROM amount;
    WHEN 'wake' THEN
        PERFORM wake(kind, key) FROM worker WHERE id = ANY (ids);
    WHEN 'fire' THEN
        RETURN _fire_rows(of_kind, of_key, ids, reason);
    WHEN 'withdraw_firings' THEN
        RETURN (SELECT coalesce(sum(withdraw_firings(kind, key)), 0) FROM worker WHERE id = ANY (ids));
    END CASE;
    GET DIAGNOSTICS touched = ROW_COUNT;
    IF action = 'remove' THEN
        -- A row may have been retired since the first look.
        touched := forgotten + touched + _remove_retired(of_kind, of_key);
    END IF;
    IF touched > 0 OR of_key IS NULL THEN
        RETURN touched;
    ELSIF seen IS DISTINCT FROM (SELECT ctid FROM worker WHERE kind = of_kind AND key = of_key) THEN
        -- The row may have been retired or have come back meanwhile.
        RETURN _act(action, of_kind, of_key, reason, amount);
    END IF;
    RETURN CASE WHEN action <> 'remove' THEN 0 END;
END $$;
