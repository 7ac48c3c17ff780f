-- Taking a cursor and all its shards back. The fields of a checkpoint are in src/cursor/checkpoint/position.rs.

-- The rows of a cursor, retired or not: its own, or its shards NAME/0, NAME/1 and so on, or else NAME0, NAME1.
CREATE OR REPLACE FUNCTION _rows_of_cursor(of_kind text, name text) RETURNS TABLE (id bigint, key text, config jsonb)
LANGUAGE sql STABLE AS $$
    WITH named AS (
        SELECT id, key, config, key IN (name, name || '/' || (config #>> '{shard,index}')) AS is_usual
        FROM (SELECT id, kind, key, config FROM worker UNION ALL SELECT id, kind, key, config FROM retired_worker) w
        WHERE kind = of_kind COLLATE "C" AND starts_with(key, name)
          AND key IN (name, name || '/' || (config #>> '{shard,index}'), name || (config #>> '{shard,index}'))
    )
    SELECT id, key, config FROM named WHERE is_usual OR NOT EXISTS (SELECT FROM named WHERE is_usual) ORDER BY key COLLATE "C"
$$;

-- A checkpoint that was set by hand names no table. The replicas' search path is unknown, so the config's name must then be unique.
CREATE OR REPLACE FUNCTION _followed_table(stored jsonb, config jsonb) RETURNS regclass LANGUAGE sql STABLE
RETURN coalesce(to_regclass(stored ->> 'table'), (
    SELECT min(t.oid) FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace
    WHERE t.relname = (config ->> 'follow')::name AND n.nspname = coalesce((config ->> 'schema')::name, n.nspname) AND t.relkind IN ('r', 'p')
    HAVING count(*) = 1)::regclass);

-- The highest id that a checkpoint may have passed.
CREATE OR REPLACE FUNCTION _passed_to(stored jsonb) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN greatest((stored ->> 'highest_id')::bigint, (stored ->> 'after_id')::bigint);

CREATE OR REPLACE FUNCTION _count_ids(of_table regclass, id_column text, low bigint, high bigint, most numeric) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_ids bigint;
BEGIN
    EXECUTE format('SELECT count(*) FROM (SELECT FROM %s WHERE %I BETWEEN $1 AND $2 LIMIT $3) ids', of_table, id_column)
    INTO found_ids USING low, high, most::bigint;
    RETURN found_ids;
END $$;

-- Whether rows from `first_id` on that a cursor has delivered are gone, by its record of delivered ids. Of a span that is
-- only counted, it knows the ends. Below the record, it takes a table whose ids begin later for one that was pruned.
CREATE OR REPLACE FUNCTION _was_pruned(stored jsonb, of_table regclass, id_column text, first_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    unknown_to CONSTANT bigint := CASE WHEN stored ? 'delivered' THEN (stored #>> '{delivered,unknown_to}')::bigint ELSE _passed_to(stored) END;
BEGIN
    RETURN of_table IS NULL OR CASE WHEN unknown_to >= greatest(first_id, 1) THEN
        _count_ids(of_table, id_column, -9223372036854775807, greatest(first_id, 1), 1) = 0 ELSE false END OR EXISTS (
        SELECT FROM jsonb_array_elements_text(stored #> '{delivered,spans}') AS span,
        LATERAL (SELECT part[1]::bigint AS low, part[2]::bigint AS high, part[3]::numeric AS ids
                 FROM regexp_match(span, '^(-?\d+)\.\.(-?\d+)(?::(\d+))?') AS part) parsed,
        LATERAL (SELECT high::numeric - greatest(low, first_id) + 1 AS width) wanted
        WHERE CASE WHEN high < first_id THEN false
                   WHEN ids IS NULL THEN _count_ids(of_table, id_column, greatest(low, first_id), high, width) < width
                   WHEN _count_ids(of_table, id_column, high, high, 1) = 0 THEN true
                   WHEN _count_ids(of_table, id_column, low, greatest(low, first_id), 1) = 0 THEN true
                   WHEN low >= first_id AND ids <= width AND NOT stored ? 'shard' THEN _count_ids(of_table, id_column, low, high, ids) < ids END);
END $$;

-- The checkpoint that has passed what this one has up to `after_id`, and nothing above. So a row that commits late with a
-- lower id is still delivered. After a restore or a reshard that cannot be said, and all up to the id counts as passed.
CREATE OR REPLACE FUNCTION _rewound(stored jsonb, after_id bigint) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    last_id CONSTANT bigint := stored #>> '{window,last_id}';
BEGIN
    IF after_id IS NULL THEN
        RETURN '{}';
    ELSIF (_passed_to(stored) > after_id) IS NOT TRUE AND NOT stored ? 'declared' THEN
        RETURN stored;
    ELSIF stored ->> 'identity' IS NULL OR stored ?| '{inherited,new_since,in_doubt}' OR (stored ->> 'after_id')::bigint > after_id
        OR coalesce(stored #>> '{window,to}', stored ->> 'seen') IS NULL THEN
        RETURN jsonb_build_object('after_id', after_id);
    ELSIF after_id > last_id THEN
        RAISE 'pgfleet: the cursor is among rows that committed late; try again, or give an id of at most %', last_id USING ERRCODE = 'object_in_use';
    END IF;
    RETURN stored || jsonb_build_object(
        'seen', NULL, 'window', jsonb_build_object('to', coalesce(stored #>> '{window,to}', stored ->> 'seen'), 'last_id', after_id),
        'highest_id', after_id, 'delivered', jsonb_build_object('unknown_to', after_id, 'spans', '[]'::jsonb));
END $$;

-- A batch may have committed between an earlier write of the caller's, such as a DELETE, and now, and its rows would then count
-- twice. That is ruled out for a table that is empty or is locked against writers.
CREATE OR REPLACE FUNCTION _refuse_earlier_writes() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    written regclass;
    has_rows boolean;
BEGIN
    FOR written IN
        SELECT c.oid FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
        WHERE l.pid = pg_backend_pid() AND c.relkind = 'r' AND c.relpersistence <> 't'
          AND c.relnamespace NOT IN ('pg_catalog'::regnamespace, (SELECT relnamespace FROM pg_class WHERE oid = 'slot'::regclass))
        GROUP BY c.oid HAVING bool_or(l.mode = 'RowExclusiveLock')
           AND NOT bool_or(l.mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock'))
    LOOP
        has_rows := true;
        IF has_table_privilege(written, 'SELECT') THEN
            EXECUTE format('SELECT EXISTS (SELECT FROM ONLY %s)', written) INTO has_rows;
        END IF;
        IF has_rows THEN
            RAISE 'pgfleet: this transaction has changed %, and the cursor may have written there since; rewind first, and change the table afterwards', written
                USING ERRCODE = 'object_not_in_prerequisite_state';
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION rewind(kind text, name text, after_id bigint DEFAULT NULL, despite_pruning boolean DEFAULT false) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off AS $$
DECLARE
    first_id CONSTANT bigint := least(coalesce(after_id, -9223372036854775807), 9223372036854775806) + 1;
    ids bigint[];
    shard record;
BEGIN
    IF _keeps_snapshot() THEN
        RAISE 'pgfleet: a cursor can be rewound only at READ COMMITTED, as an older snapshot may show rows that were pruned' USING ERRCODE = '55000';
    END IF;
    -- This waits for the statements that are deleting passed rows. Later ones find the lock taken, or the rows changed.
    PERFORM pg_advisory_xact_lock('pg_class'::regclass::oid::integer, hashtext('pgfleet rewind'));
    LOOP
        ids := ARRAY(SELECT id FROM _rows_of_cursor(kind, name));
        PERFORM FROM worker w WHERE w.id = ANY (ids) ORDER BY w.key FOR NO KEY UPDATE;
        EXIT WHEN ids = ARRAY(SELECT id FROM _rows_of_cursor(kind, name));
    END LOOP;
    PERFORM _refuse_unknown_row(kind, name) WHERE ids = '{}';
    FOR shard IN SELECT * FROM _rows_of_cursor(kind, name) LOOP
        IF _sort_of(shard.config) IS DISTINCT FROM 'cursor' THEN
            RAISE 'pgfleet: the row of kind % with key % is not a cursor', to_json(kind), to_json(shard.key) USING ERRCODE = '55000';
        ELSIF shard.key = name AND name LIKE '%' || (shard.config #>> '{shard,index}') THEN
            RAISE 'pgfleet: % is the key of one shard; give the cursor''s name, %', to_json(name),
                to_json(rtrim(left(name, -length(shard.config #>> '{shard,index}')), '/')) USING ERRCODE = '55000';
        END IF;
    END LOOP;
    UPDATE worker SET weight = weight WHERE id = ANY (ids);
    UPDATE retired_worker SET weight = weight WHERE id = ANY (ids);
    -- From here until the commit, no batch of the cursor commits.
    INSERT INTO saved_checkpoint AS s (worker_id, slot, value) SELECT unnest(ids), 0, '{}' ON CONFLICT (worker_id, slot) DO UPDATE SET value = s.value;
    PERFORM _refuse_earlier_writes()
    WHERE EXISTS (SELECT FROM slot WHERE worker_id = ANY (ids) AND (lease_id IS NOT NULL OR freed_at >= now()));

    FOR shard IN
        SELECT r.id, r.key, c.value, _followed_table(c.value, r.config) AS followed, coalesce(r.config ->> 'id_column', 'id') AS id_column
        FROM _rows_of_cursor(kind, name) r JOIN saved_checkpoint c ON c.worker_id = r.id AND c.slot = 0
    LOOP
        IF despite_pruning IS NOT TRUE AND _passed_to(shard.value) >= first_id THEN
            IF _was_pruned(shard.value, shard.followed, shard.id_column, first_id) THEN
                RAISE 'pgfleet: rows that the cursor has passed are no longer in %, so it would not get them again; to rewind it anyway, '
                    'set despite_pruning', coalesce(shard.followed::text, 'its table') USING ERRCODE = '55000';
            END IF;
        END IF;
        PERFORM _put_checkpoint(shard.id, 0, _rewound(shard.value, after_id));
        -- The copy of a row that is no longer in the table is all that is left of it.
        DELETE FROM stored_mail WHERE worker_id = shard.id AND CASE
            WHEN lane IS NULL THEN state = 'suspect'
            WHEN (body ->> 'id')::bigint < first_id OR shard.followed IS NULL THEN false
            ELSE _count_ids(shard.followed, shard.id_column, (body ->> 'id')::bigint, (body ->> 'id')::bigint, 1) > 0 END;
        PERFORM _advance_lanes(shard.id, _lanes(shard.id));
        -- An idle cursor would never read its checkpoint again.
        PERFORM _store_mail(shard.id, '"rewound"', NULL, NULL, kind, shard.key);
    END LOOP;
    PERFORM set_config('pgfleet.rewound', concat(current_setting('pgfleet.rewound', true), ' ', array_to_string(ids, ' '), ' '), true);
    RETURN cardinality(ids);
END $$;
COMMENT ON FUNCTION rewind IS 'Has a cursor and all its shards deliver their rows again, or those above after_id. Returns how many shards.';
