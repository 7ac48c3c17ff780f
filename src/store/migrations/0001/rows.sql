-- The rows, and the functions that change them.
--
-- Public, and kept in later versions: the tables `worker` and `setting`, the views, and the
-- functions whose names do not begin with an underscore. Everything else is internal.

CREATE TABLE migration (
    version         integer PRIMARY KEY,
    -- The oldest library schema version that still works once this migration is applied.
    compatible_from integer NOT NULL,
    applied_at      timestamptz NOT NULL DEFAULT now()
);

-- The column does not own the sequence, so that TRUNCATE ... RESTART IDENTITY cannot hand a new row
-- the claims and checkpoints of an old one. The function spares writers a grant on it.
CREATE SEQUENCE row_id;
CREATE FUNCTION _next_row_id() RETURNS bigint LANGUAGE sql SECURITY DEFINER RETURN nextval('row_id');

CREATE TABLE worker (
    kind             text COLLATE "C" NOT NULL,
    key              text COLLATE "C" NOT NULL,
    scope            text COLLATE "C" NOT NULL DEFAULT '',
    poll_rate        interval NOT NULL DEFAULT '1 second',
    target           integer DEFAULT 1,
    suspended        boolean NOT NULL DEFAULT false,
    suspended_reason text,
    config           jsonb NOT NULL DEFAULT '{}',
    id               bigint NOT NULL UNIQUE DEFAULT _next_row_id(),
    switched_at      timestamptz NOT NULL DEFAULT now(),
    configured_at    timestamptz NOT NULL DEFAULT statement_timestamp(),
    PRIMARY KEY (kind, key),
    CONSTRAINT kind_is_1_to_128_bytes CHECK (octet_length(kind) BETWEEN 1 AND 128),
    CONSTRAINT kind_prefix_pgfleet_is_reserved CHECK (kind NOT LIKE 'pgfleet.%' OR kind = 'pgfleet.manager'),
    CONSTRAINT key_is_at_most_512_bytes CHECK (octet_length(key) <= 512),
    CONSTRAINT scope_is_at_most_512_bytes CHECK (octet_length(scope) <= 512),
    CONSTRAINT scope_has_no_empty_part CHECK (scope = '' OR '/' || scope || '/' NOT LIKE '%//%'),
    CONSTRAINT poll_rate_is_1_ms_to_366_days CHECK (extract(epoch FROM poll_rate) BETWEEN 0.001 AND 31622400),
    CONSTRAINT target_is_0_to_10000 CHECK (target BETWEEN 0 AND 10000),
    CONSTRAINT config_is_at_most_1_mib CHECK (octet_length(config::text) <= 1048576)
);
COMMENT ON TABLE worker IS 'One row for each worker that pgfleet keeps running.';
COMMENT ON COLUMN worker.target IS 'How many replicas run the row at once. NULL is one on every replica.';
COMMENT ON COLUMN worker.configured_at IS 'When the row was declared, or its config last changed.';
COMMENT ON COLUMN worker.id IS 'Internal. Tells a row from an earlier one of the same kind and key.';
COMMENT ON COLUMN worker.switched_at IS 'Internal. When the scope, target or suspension last changed.';

-- A row that is copied back from a backup, or from another fleet, brings an id that must not count.
CREATE FUNCTION _stamp_insert() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    NEW.id := nextval('row_id');
    RETURN NEW;
END $$;
CREATE TRIGGER stamp_insert BEFORE INSERT ON worker FOR EACH ROW EXECUTE FUNCTION _stamp_insert();

-- Renaming a row removes one worker and declares another.
CREATE FUNCTION _stamp_update() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    NEW.id := CASE WHEN (NEW.kind, NEW.key) = (OLD.kind, OLD.key) THEN OLD.id ELSE _next_row_id() END;
    IF (NEW.id, NEW.scope, NEW.target, NEW.suspended) IS DISTINCT FROM (OLD.id, OLD.scope, OLD.target, OLD.suspended) THEN
        NEW.switched_at := now();
    END IF;
    IF (NEW.id, NEW.config) IS DISTINCT FROM (OLD.id, OLD.config) THEN
        NEW.configured_at := statement_timestamp();
    END IF;
    IF OLD.suspended AND NOT NEW.suspended THEN
        NEW.suspended_reason := NULL;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER stamp_update BEFORE UPDATE ON worker FOR EACH ROW EXECUTE FUNCTION _stamp_update();

-- Whether two scopes are the same, or one lies above the other.
CREATE FUNCTION _in_chain(a text, b text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN a = '' OR b = '' OR starts_with(a || '/', b || '/') OR starts_with(b || '/', a || '/');

CREATE FUNCTION _interval(micros bigint) RETURNS interval LANGUAGE sql IMMUTABLE
RETURN make_interval(days => (micros / 86400000000)::integer) + (micros % 86400000000) * interval '1 microsecond';

CREATE FUNCTION _micros(span interval) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN (date_part('epoch', span) * 1e6)::bigint;

-- A moment so many microseconds from now. Unlike a day, an hour is as long in every time zone.
CREATE FUNCTION _from_now(micros bigint) RETURNS timestamptz LANGUAGE sql VOLATILE
RETURN clock_timestamp() + micros * interval '1 microsecond';

-- A NULL leaves a field alone, and a target of -1 is no limit. Rows are locked in one order, so
-- that replicas which declare the same rows do not deadlock.
CREATE FUNCTION _declare(
    kinds text[], keys text[], scopes text[], poll_rates bigint[], targets integer[], configs text[],
    if_absent boolean[], exactly text
) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    created bigint;
    changed bigint := 0;
    removed bigint := 0;
BEGIN
    INSERT INTO worker (kind, key, scope, poll_rate, target, config)
    SELECT d.kind, d.key, coalesce(d.scope, ''), coalesce(_interval(d.poll_rate), '1 second'),
           nullif(coalesce(d.target, 1), -1), coalesce(d.config, '{}')::jsonb
    FROM unnest(kinds, keys, scopes, poll_rates, targets, configs) AS d (kind, key, scope, poll_rate, target, config)
    WHERE (SELECT true FROM worker w WHERE w.kind = d.kind AND w.key = d.key) IS NULL
    ORDER BY d.kind COLLATE "C", d.key COLLATE "C"
    ON CONFLICT (kind, key) DO NOTHING;
    GET DIAGNOSTICS created = ROW_COUNT;

    IF created < cardinality(kinds) THEN
        INSERT INTO worker (kind, key, scope, poll_rate, target, config)
        SELECT d.kind, d.key, w.scope, w.poll_rate, w.target, w.config
        FROM (SELECT * FROM unnest(kinds, keys, scopes, poll_rates, targets, configs, if_absent)
                  AS d (kind, key, scope, poll_rate, target, config, if_absent)
              WHERE NOT d.if_absent ORDER BY d.kind COLLATE "C", d.key COLLATE "C") d,
        LATERAL (
            SELECT coalesce(d.scope, w.scope) AS scope, coalesce(_interval(d.poll_rate), w.poll_rate) AS poll_rate,
                   nullif(coalesce(d.target, w.target), -1) AS target, coalesce(d.config::jsonb, w.config) AS config
            FROM worker w
            WHERE w.kind = d.kind AND w.key = d.key
              AND (d.scope <> w.scope OR d.poll_rate <> _micros(w.poll_rate)
                   OR d.target <> coalesce(w.target, -1) OR d.config::jsonb <> w.config)
            FOR NO KEY UPDATE
        ) w
        -- The rows are locked, so this always updates; it spares a join whose plan could go wrong.
        ON CONFLICT (kind, key) DO UPDATE
        SET scope = excluded.scope, poll_rate = excluded.poll_rate, target = excluded.target, config = excluded.config;
        GET DIAGNOSTICS changed = ROW_COUNT;
    END IF;

    IF exactly IS NOT NULL THEN
        DELETE FROM worker WHERE kind = exactly AND key = ANY (ARRAY(
            SELECT w.key FROM worker w WHERE w.kind = exactly EXCEPT SELECT unnest(keys)));
        GET DIAGNOSTICS removed = ROW_COUNT;
    END IF;
    RETURN created + changed + removed;
END $$;

-- Messages for many rows insert, update and delete in turn, so no order of rows keeps them from
-- deadlocking. On the library's own connections they take turns. In the app's transaction they
-- do not, as that may stay open for hours.
CREATE FUNCTION _take_turn() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock('worker'::regclass::oid::integer, 0);

-- Acts on one row, or on a whole kind if the key is NULL. Returns how many rows that changed, or
-- NULL if the one row does not exist.
CREATE FUNCTION _act(action text, of_kind text, of_key text, reason text, amount bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    ids bigint[];
    touched bigint;
BEGIN
    IF of_key IS NULL THEN
        ids := ARRAY(SELECT id FROM worker WHERE kind = of_kind);
    ELSE
        ids := ARRAY(SELECT id FROM worker WHERE kind = of_kind AND key = of_key);
        IF ids = '{}' THEN
            RETURN NULL;
        END IF;
    END IF;
    CASE action
    WHEN 'remove' THEN
        DELETE FROM worker WHERE id = ANY (ids);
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
    END CASE;
    GET DIAGNOSTICS touched = ROW_COUNT;
    RETURN touched;
END $$;
