-- Quick takeover. A replica with a `crash_grace` renews its lease on a session that holds an advisory
-- lock. The server frees that lock when the session ends, and other replicas test it.

-- Each session of a lease has a key of its own, since an earlier backend may linger with its lock.
CREATE OR REPLACE FUNCTION _session_key(tag text, number bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended(tag, number);

-- It never waits. Its lock is shared, so that two replicas that look do not take each other for the holder.
CREATE OR REPLACE FUNCTION _session_is_open(tag text, number bigint) RETURNS boolean LANGUAGE sql VOLATILE
RETURN NOT pg_try_advisory_xact_lock_shared(_session_key(tag, number));

-- Renews a lease, and records the caller's session in it. With no grace the session is not watched.
-- A renewal that arrives late cannot put an earlier session back.
CREATE OR REPLACE FUNCTION _renew_on_session(holder bigint, number bigint, grace_micros bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    own record;
BEGIN
    IF NOT _renew(holder) THEN
        RETURN false;
    END IF;
    SELECT tag, session INTO own FROM lease WHERE id = holder;
    IF own.session < number THEN
        IF grace_micros IS NOT NULL THEN
            IF pg_try_advisory_lock(_session_key(own.tag, number)) THEN
                -- Otherwise the server would close the session of a holder that is only frozen or cut off.
                PERFORM set_config('idle_session_timeout', '0', false);
            ELSE
                -- Any role can take an advisory lock, so that must not cost the lease.
                RAISE WARNING 'another session holds this replica''s advisory lock, so its crash_grace has no effect until it reconnects'
                    USING ERRCODE = '01PF1';
                grace_micros := NULL;
            END IF;
        END IF;
        UPDATE lease SET session = number, crash_grace = grace_micros * interval '1 microsecond' WHERE id = holder;
    END IF;
    RETURN true;
END $$;

-- The watched sessions of the live leases, as JSON: the lease, the number, the grace and whether it is open.
CREATE OR REPLACE FUNCTION _sessions() RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT coalesce(json_agg(json_build_array(id, session, _micros(crash_grace), _session_is_open(tag, session))), '[]')
            FROM lease l WHERE crash_grace IS NOT NULL AND _is_live(l));
END $$;

-- Ends the lease, and sweeps, if that session is still its recorded one and still gone.
-- `expires_at` stays as it is.
--
-- A renewal that records a new session meets this on the lease's row lock.
CREATE OR REPLACE FUNCTION _end_abandoned(holder bigint, number bigint, run text) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    own_tag text;
BEGIN
    SELECT tag INTO own_tag FROM lease l
    WHERE id = holder AND session = number AND crash_grace IS NOT NULL AND _is_live(l) FOR UPDATE SKIP LOCKED;
    -- A restore may have put back a session that its holder has since replaced.
    IF NOT FOUND OR _session_is_open(own_tag, number) OR _server_run() IS DISTINCT FROM run THEN
        RETURN false;
    END IF;
    UPDATE lease SET end_reason = 'session closed' WHERE id = holder;
    PERFORM _sweep();
    RETURN true;
END $$;
