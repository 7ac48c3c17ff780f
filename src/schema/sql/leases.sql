-- Leases: taking, renewing and ending them, and their places under the manager row.

-- The one test of a live lease. Whoever has waited for the lease's lock passes the clock's reading
-- from after that wait.
CREATE OR REPLACE FUNCTION _is_live_at(ended boolean, expires_at timestamptz, moment timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN NOT ended AND expires_at > moment;

CREATE OR REPLACE FUNCTION _is_live(lease) RETURNS boolean LANGUAGE sql STABLE
RETURN _is_live_at($1.ended, $1.expires_at, statement_timestamp());

-- Whether half of a lease has passed. A healthy replica renews it after a third.
CREATE OR REPLACE FUNCTION _is_silent(expires_at timestamptz, ttl interval) RETURNS boolean LANGUAGE sql STABLE
RETURN expires_at - ttl / 2 < now();

-- It runs as its owner, so that reading the views takes no grant on the table.
CREATE OR REPLACE FUNCTION _is_draining(lease) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER
RETURN $1.draining OR EXISTS (SELECT FROM drain_request WHERE lease_id = $1.id);

-- A lease or a claim that a crash could forget would leave two holders, and a forgotten release none.
CREATE OR REPLACE FUNCTION _commit_durably() RETURNS text LANGUAGE sql
RETURN CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;

-- Claims are granted one statement at a time. So each sees all the earlier ones, none deadlocks,
-- and tokens rise in the order of commits. Whoever holds this lock returns only a few bytes, which
-- the server can send and commit even if the client has frozen.
CREATE OR REPLACE FUNCTION _lock_claims() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock('slot'::regclass::oid::integer, 0);

-- Ends the transactions whose application_name begins with one of `prefixes`, and returns whether there were
-- any. The library logs the warning about one that it may not end.
CREATE OR REPLACE FUNCTION _terminate(prefixes text[]) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET client_min_messages = warning AS $$
DECLARE
    backend record;
    own_role text := current_setting('role');
    any_found boolean := false;
BEGIN
    PERFORM pg_stat_clear_snapshot();
    -- This is the function behind pg_stat_activity, whose joins take milliseconds to plan.
    FOR backend IN
        SELECT pid, usesysid FROM pg_stat_get_activity(NULL)
        WHERE application_name ^@ ANY (prefixes) AND pid <> pg_backend_pid()
          AND datid = (SELECT oid FROM pg_database WHERE datname = current_database())
    LOOP
        any_found := true;
        BEGIN
            PERFORM pg_terminate_backend(backend.pid);
        EXCEPTION WHEN insufficient_privilege THEN
            -- A backend belongs to the role that logged in, and not to one that it switched to.
            BEGIN
                PERFORM set_config('role', 'none', true);
                PERFORM pg_terminate_backend(backend.pid);
                PERFORM set_config('role', own_role, true);
            EXCEPTION WHEN insufficient_privilege THEN
                RAISE WARNING USING ERRCODE = '01PF1', MESSAGE = format(
                    'process %s of role %I has a transaction open under a claim that has ended, and keeps its locks; '
                    'role %I may not end it, so end it by hand, and give the replicas one login or grant them pg_signal_backend',
                    backend.pid, coalesce(pg_get_userbyid(backend.usesysid), '?'), session_user);
            END;
        END;
    END LOOP;
    RETURN any_found;
END $$;

-- Whether a lease is among the first that its scope's manager row has room for.
CREATE OR REPLACE FUNCTION _has_manager_place(holder bigint) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (SELECT NOT w.suspended AND (w.target IS NULL OR w.target > (
                SELECT count(*) FROM lease o
                WHERE o.scope = l.scope AND NOT o.ended AND (o.active_since, o.id) < (coalesce(l.active_since, 'infinity'), l.id)))
            FROM worker w WHERE w.kind = 'pgfleet.manager' AND w.key = l.scope) IS TRUE
    FROM lease l WHERE l.id = holder
$$;

CREATE OR REPLACE FUNCTION _standing(holder bigint) RETURNS text LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coalesce((SELECT CASE WHEN _is_draining(l) THEN 'draining'
                                 WHEN active_since IS NOT NULL AND _has_manager_place(id) THEN 'managing'
                                 ELSE 'unclaimed' END
                     FROM lease l WHERE id = holder AND _is_live(l)), 'expired');
END $$;

-- Makes a lease active if its scope's manager row has room for it, and otherwise has it stand by.
CREATE OR REPLACE FUNCTION _claim_manager(holder bigint) RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE id = holder AND _is_live(l) AND NOT _is_draining(l));
BEGIN
    INSERT INTO worker (kind, key, scope, target)
    SELECT 'pgfleet.manager', own.scope, own.scope, NULL
    WHERE own.id IS NOT NULL AND NOT EXISTS (SELECT FROM worker WHERE kind = 'pgfleet.manager' AND key = own.scope)
    ON CONFLICT (kind, key) DO NOTHING;
    PERFORM _declare_query_rows();
    -- A standby that stays one takes no lock.
    IF _has_manager_place(own.id) = (own.active_since IS NULL) THEN
        IF _admit(holder, own.epoch) THEN
            UPDATE lease SET active_since = CASE WHEN _has_manager_place(id) THEN coalesce(active_since, clock_timestamp()) END
            WHERE id = holder;
            INSERT INTO change (what) VALUES ('members');
        END IF;
    END IF;
    RETURN _standing(holder);
END $$;

CREATE OR REPLACE FUNCTION _drain(holder bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _lock_claims(), _commit_durably();
    UPDATE lease SET draining = true, active_since = NULL WHERE id = holder AND NOT draining;
    INSERT INTO change (what) SELECT 'members' WHERE FOUND;
END $$;

CREATE OR REPLACE FUNCTION drain(replica text) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    told bigint;
BEGIN
    INSERT INTO drain_request SELECT id FROM lease l WHERE name = replica AND _is_live(l);
    GET DIAGNOSTICS told = ROW_COUNT;
    INSERT INTO change (what) SELECT 'members' WHERE told > 0;
    RETURN told;
END $$;
COMMENT ON FUNCTION drain IS 'Tells the live replicas of this name to hand their rows over. Returns how many there are.';

CREATE OR REPLACE FUNCTION _join(
    new_name text, new_scope text, new_kinds text[], new_pinned text[], ttl_micros bigint, replaces bigint,
    new_version text, new_labels jsonb, new_size integer, new_ceilings jsonb, new_format integer,
    new_on_demand text[] DEFAULT '{}', OUT new_id bigint, OUT new_tag text
)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _commit_durably();
    IF replaces IS NOT NULL THEN
        PERFORM _drain(replaces);
    END IF;
    PERFORM _prepare_lease_id();
    INSERT INTO lease (name, scope, kinds, pinned, ttl, expires_at, version, labels, size, ceilings, format, on_demand)
    VALUES (new_name, new_scope, new_kinds, new_pinned, ttl_micros * interval '1 microsecond', clock_timestamp() + ttl_micros * interval '1 microsecond',
            new_version, new_labels, new_size, new_ceilings, new_format, new_on_demand)
    RETURNING id, tag INTO new_id, new_tag;
    PERFORM _store_on_demand_kinds();
END $$;

-- Renewal and sweep meet on the row's lock. The clock is read once the lock is held.
CREATE OR REPLACE FUNCTION _renew(holder bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _commit_durably() FROM lease WHERE id = holder FOR NO KEY UPDATE;
    UPDATE lease SET expires_at = clock_timestamp() + ttl, renewals = renewals + 1
    WHERE id = holder AND _is_live_at(ended, expires_at, clock_timestamp());
    RETURN FOUND;
END $$;

-- Replicas that died before this are no sign that they keep dying.
CREATE OR REPLACE FUNCTION _deaths_count_from() RETURNS timestamptz LANGUAGE sql STABLE RETURN now() - interval '10 minutes';

-- Ends the leases that have expired or were given an `end_reason`, and frees one batch of their claims. Returns
-- whether more may be left. A lease stays, ended, until later calls have freed the rest and those that are locked.
CREATE OR REPLACE FUNCTION _sweep() RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    batch CONSTANT integer := 10000;
    ending bigint[] := ARRAY(SELECT id FROM lease l WHERE NOT _is_live(l) OR end_reason IS NOT NULL FOR UPDATE SKIP LOCKED);
    tokens bigint[];
    locked bigint[];
BEGIN
    IF ending = '{}' THEN
        RETURN false;
    END IF;
    INSERT INTO claim_log (claimed_at, token, slot, event, kind, key, replica)
    SELECT expires_at - ttl, id, 0, 'expired', 'pgfleet.manager', scope, name FROM lease
    WHERE id = ANY (ending) AND NOT ended AND NOT draining AND end_reason IS DISTINCT FROM 'shutdown';
    UPDATE lease SET ended = true WHERE id = ANY (ending) AND NOT ended;
    INSERT INTO change (what) SELECT 'members' WHERE FOUND;
    PERFORM _store_on_demand_kinds() WHERE FOUND AND EXISTS (SELECT FROM on_demand_kind);
    -- A frozen holder may sit on the app's own locks too, so its transactions are ended first.
    PERFORM _commit_durably(), _terminate(ARRAY(SELECT tag || ':' FROM lease WHERE id = ANY (ending)));
    -- In the order in which an offer locks them, so that the two cannot deadlock.
    PERFORM FROM lease_load WHERE lease_id = ANY (ending) ORDER BY lease_id, kind FOR UPDATE;
    -- This scans the table. Leases end seldom, and an index would slow every claim and release down.
    tokens := ARRAY(SELECT token FROM slot WHERE lease_id = ANY (ending) LIMIT batch);
    IF tokens <> '{}' THEN
        locked := _free(tokens, NULL);
        IF cardinality(tokens) = batch THEN
            RETURN true;
        END IF;
        ending := ARRAY(SELECT unnest(ending) EXCEPT SELECT (_held_slot(token)).lease_id FROM unnest(locked) AS token);
    END IF;
    DELETE FROM lease WHERE id = ANY (ending);
    DELETE FROM lease_load WHERE lease_id = ANY (ending);
    DELETE FROM drain_request WHERE lease_id = ANY (ending);
    RETURN false;
END $$;

-- Gives a lease back, and sweeps.
CREATE OR REPLACE FUNCTION _give_back(holder bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM FROM lease WHERE id = holder FOR UPDATE;
    UPDATE lease SET end_reason = 'shutdown' WHERE id = holder AND NOT ended;
    RETURN _sweep();
END $$;
