-- Keeping a kind's rows in step with a query of the app's; see src/rows_from/.

-- Declares the row that runs each query of a live replica. Its kind is the prefix, then the app's kind with each
-- @ doubled, and then @ and the scope unless that is the root. Its key is the app's kind.
CREATE OR REPLACE FUNCTION _declare_query_rows() RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO worker (kind, key, scope, poll_rate)
    SELECT DISTINCT own_kind, replace(substring(own_kind FROM '^pgfleet\.rows_from\.((?:[^@]|@@)*)'), '@@', '@'), l.scope, interval '4 seconds'
    FROM lease l, unnest(l.kinds) AS own_kind
    WHERE starts_with(own_kind, 'pgfleet.rows_from.') AND _is_live(l)
      AND (SELECT true FROM worker WHERE kind = own_kind LIMIT 1) IS NULL
    ORDER BY own_kind
    ON CONFLICT (kind, key) DO NOTHING;
END $$;

-- The scopes whose replicas have, or once had, a query for this kind.
CREATE OR REPLACE FUNCTION _query_scopes(of_kind text) RETURNS text[] LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN ARRAY(SELECT scope FROM worker WHERE kind > 'pgfleet.rows_from.' AND kind < 'pgfleet.rows_from/' AND key = of_kind ORDER BY 1);
END $$;

-- Applies some of the differences between a query's result and the kind's rows, or fails. Each is an object with:
--   key
--   copies   how many result rows have that key
--   version  the row's xmin when it was compared, or null if there was no row
-- and, as text, each other column that the query has. A null there stands for the default.
CREATE OR REPLACE FUNCTION _apply_differences(of_kind text, own_scope text, differences jsonb[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    scopes text[] := _query_scopes(of_kind);
    leaving bigint[];
BEGIN
    IF EXISTS (SELECT FROM unnest(differences) d WHERE d ->> 'key' IS NULL) THEN
        RAISE 'a key must not be NULL';
    ELSIF EXISTS (SELECT FROM unnest(differences) d WHERE (d -> 'copies')::bigint > 1) THEN
        RAISE 'the result has this key more than once';
    END IF;

    PERFORM _declare(
        array_agg(of_kind), array_agg(d ->> 'key'),
        array_agg(CASE WHEN d ? 'scope' THEN coalesce(d ->> 'scope', '') WHEN d ->> 'version' IS NULL THEN nullif(own_scope, '') END),
        array_agg(CASE WHEN d ? 'poll_rate' THEN _micros(coalesce(d ->> 'poll_rate', '1 second')::interval) END),
        NULL,
        array_agg(CASE WHEN d ? 'config' THEN coalesce(d ->> 'config', '{}') END),
        array_agg(false), NULL,
        array_agg(CASE WHEN d ? 'requires' THEN coalesce(d ->> 'requires', '{}') END),
        array_agg(CASE WHEN d ? 'weight' THEN coalesce(d ->> 'weight', '1')::numeric::integer END))
    FROM unnest(differences) d WHERE d -> 'copies' = '1' HAVING count(*) > 0;

    -- A row that has changed since the comparison waits for the next. One outside this replica's scope is left to
    -- the query of the scope that it lies in. That may be yet to start, if this query could not have declared the row.
    leaving := ARRAY(
        SELECT w.id FROM unnest(differences) d,
        LATERAL (SELECT id FROM worker
                 WHERE kind = of_kind AND key = d ->> 'key' AND xmin = (d ->> 'version')::xid
                   AND (_lies_in(scope, own_scope) OR (d ? 'scope' OR _lies_in(own_scope, scope))
                        AND NOT EXISTS (SELECT FROM unnest(scopes) other WHERE _lies_in(scope, other)))
                 FOR UPDATE) w
        WHERE d -> 'copies' = '0');
    IF leaving <> '{}' THEN
        IF _retire_rows(leaving) < cardinality(leaving) THEN
            RAISE 'its kind is on demand, and mail is waiting for it' USING ERRCODE = 'object_in_use';
        END IF;
    END IF;
END $$;

-- Whether the first scope is the second, or lies below it.
CREATE OR REPLACE FUNCTION _lies_in(scope text, upper_scope text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN upper_scope = '' OR starts_with(scope || '/', upper_scope || '/');

-- Applies all the differences that it can, and returns the others. It finds those by halving, so the
-- table's constraints alone decide what is valid. No problem quotes a config.
--
-- A fenced commit locks its row for a moment, which is worth waiting for. An app's transaction may lock
-- thousands for hours, so after `patient_until` it hardly waits.
CREATE OR REPLACE FUNCTION _apply_good_differences(of_kind text, own_scope text, differences jsonb[], patient_until timestamptz)
RETURNS TABLE (key text, problem text, may_pass boolean)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    half integer := cardinality(differences) / 2;
BEGIN
    -- A lock on the whole table is no row's fault.
    LOCK TABLE worker IN ROW EXCLUSIVE MODE;
    BEGIN
        PERFORM set_config('lock_timeout', CASE WHEN clock_timestamp() < patient_until THEN '30ms' ELSE '1ms' END, true);
        PERFORM _apply_differences(of_kind, own_scope, differences);
        RETURN;
    EXCEPTION
        WHEN invalid_datetime_format OR datetime_field_overflow OR interval_field_overflow OR feature_not_supported THEN
            problem := 'its poll_rate is no interval';
        WHEN numeric_value_out_of_range THEN
            problem := 'a number in it is out of range';
        WHEN data_exception THEN
            problem := 'its config or requires is no JSON that Postgres can store, or its weight is no number';
        WHEN integrity_constraint_violation OR program_limit_exceeded OR raise_exception THEN
            problem := SQLERRM;
        WHEN lock_not_available OR deadlock_detected THEN
            SELECT 'another transaction has its row locked', true INTO problem, may_pass;
        WHEN object_in_use THEN
            SELECT SQLERRM, true INTO problem, may_pass;
    END;
    IF half = 0 THEN
        key := differences[1] ->> 'key';
        RETURN NEXT;
    ELSE
        RETURN QUERY SELECT * FROM _apply_good_differences(of_kind, own_scope, differences[:half], patient_until);
        RETURN QUERY SELECT * FROM _apply_good_differences(of_kind, own_scope, differences[half + 1:], patient_until);
    END IF;
END $$;
