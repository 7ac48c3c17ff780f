-- Numbers that are never given out twice, even if the database goes back in time.
--
-- A restore, a failover or a move can take a sequence back, and the new server cannot know what the
-- old one had given out. So the server's clock is the floor of row ids, lease ids and tokens. That
-- holds if the old server has stopped, and the new one's clock has passed its last reading.
--
-- The functions that change a sequence run as their owner, so that no role needs a grant on one.

CREATE OR REPLACE FUNCTION _clock_micros() RETURNS bigint LANGUAGE sql VOLATILE
RETURN (date_part('epoch', clock_timestamp()) * 1e6)::bigint;

-- Whether the session has a replica's rights, under its login or the role that it switched to. Any
-- role can call a function that runs as its owner, so those that only replicas need ask this.
CREATE OR REPLACE FUNCTION _is_replica() RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN has_table_privilege(session_user, 'slot'::regclass, 'INSERT')
        OR has_table_privilege(nullif(current_setting('role'), 'none'), 'slot'::regclass, 'INSERT') IS TRUE;
END $$;

CREATE OR REPLACE FUNCTION _require_replica() RETURNS void LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF NOT _is_replica() THEN
        RAISE 'pgfleet: permission denied; this role lacks the grants of a replica' USING ERRCODE = 'insufficient_privilege';
    END IF;
END $$;

-- The millisecond, followed by 20 bits of a counter. Rows are declared in the app's transactions,
-- so this must take no lock.
CREATE OR REPLACE FUNCTION _row_id_from(counter bigint) RETURNS bigint LANGUAGE sql VOLATILE
RETURN _clock_micros() / 1000 * 1048576 + counter % 1048576;

CREATE OR REPLACE FUNCTION _next_row_id() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    RETURN _row_id_from(nextval('row_id'));
END $$;

-- Returns the first of so many new tokens, to a caller that has locked the claims. Making a claim takes
-- more than a microsecond, so tokens do not run ahead of the clock.
CREATE OR REPLACE FUNCTION _draw_tokens(how_many bigint) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _require_replica();
    RETURN setval('last_token', greatest(nextval('last_token'), _clock_micros()) + how_many) - how_many + 1;
END $$;

-- Moves the next lease's id up to the clock.
CREATE OR REPLACE FUNCTION _prepare_lease_id() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _require_replica(), pg_advisory_xact_lock('lease'::regclass::oid::integer, 0);
    PERFORM setval('lease_id_seq', greatest(nextval('lease_id_seq'), _clock_micros()));
END $$;

-- Text that changes whenever commits may have been lost: with another server, with a restart, and
-- with tables that were dropped or truncated to be loaded again.
CREATE OR REPLACE FUNCTION _server_run() RETURNS text LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN concat_ws('.', (date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint,
                     pg_relation_filenode('slot'), pg_relation_filenode('change'));
END $$;

-- A mark is a point in the order of commits, written as `snapshot@run`. This returns its snapshot,
-- or NULL if that was taken in another run and so means nothing here.
CREATE OR REPLACE FUNCTION _snapshot_in(mark text, run text) RETURNS pg_snapshot LANGUAGE sql STABLE
RETURN CASE WHEN split_part(mark, '@', 2) = run THEN split_part(mark, '@', 1)::pg_snapshot END;
