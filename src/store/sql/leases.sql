-- Leases, and the claims that they keep.

CREATE OR REPLACE FUNCTION _is_live(lease) RETURNS boolean LANGUAGE sql STABLE
RETURN NOT $1.ended AND $1.expires_at > statement_timestamp();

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
RETURN pg_advisory_xact_lock('claim'::regclass::oid::integer, 0);

-- Ends the transactions whose application_name begins with `prefix`, and returns whether there were
-- any. The library logs the warning about one that it may not end.
CREATE OR REPLACE FUNCTION _terminate(prefix text) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET client_min_messages = warning AS $$
DECLARE
    backend record;
    own_role text := current_setting('role');
    any_found boolean := false;
BEGIN
    PERFORM pg_stat_clear_snapshot();
    FOR backend IN
        SELECT pid, usename FROM pg_stat_activity
        WHERE starts_with(application_name, prefix) AND datname = current_database() AND pid <> pg_backend_pid()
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
                    backend.pid, coalesce(backend.usename, '?'), session_user);
            END;
        END;
    END LOOP;
    RETURN any_found;
END $$;

-- Adds `sign` to the lease's count for each of `kinds`.
CREATE OR REPLACE FUNCTION _count(holder bigint, kinds text[], sign integer) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE holding h SET held = (
        SELECT coalesce(jsonb_object_agg(kind, total) FILTER (WHERE total <> 0), '{}')
        FROM (SELECT kind, sum(amount) AS total
              FROM (SELECT key, value::bigint FROM jsonb_each_text(h.held)
                    UNION ALL SELECT unnest(kinds), sign) AS counts (kind, amount)
              GROUP BY kind) AS totals)
    WHERE lease_id = holder AND kinds <> '{}';
END $$;

-- Frees claims. One that a fenced transaction has locked is skipped, so that it stalls no other.
CREATE OR REPLACE FUNCTION _free(tokens bigint[], how text, why text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    freed record;
BEGIN
    PERFORM _commit_durably();
    FOR freed IN
        WITH gone AS (
            DELETE FROM claim
            WHERE ctid = ANY (ARRAY(SELECT ctid FROM claim WHERE token = ANY (tokens) FOR UPDATE SKIP LOCKED))
            RETURNING *
        ), logged AS (
            INSERT INTO claim_log (token, slot, event, kind, key, replica, reason)
            SELECT token, slot, how, kind, key, (SELECT name FROM lease WHERE id = lease_id), why FROM gone
        )
        SELECT lease_id,
               array_agg(kind) FILTER (WHERE slot >= 0 AND kind <> 'pgfleet.manager') AS kinds,
               array_agg(worker_id) FILTER (WHERE slot < 0) AS slotless,
               -- The row's present life, which may be a later one than the claim's.
               array_agg((SELECT w.id FROM worker w WHERE w.kind = gone.kind AND w.key = gone.key)) AS ids
        FROM gone GROUP BY lease_id ORDER BY lease_id
    LOOP
        PERFORM _count(freed.lease_id, freed.kinds, -1);
        DELETE FROM track_record WHERE worker_id = ANY (freed.slotless) AND slot = -freed.lease_id;
        INSERT INTO change (what, ids) VALUES ('freed', array_remove(freed.ids, NULL));
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION _drain(holder bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own_scope text;
BEGIN
    PERFORM _lock_claims();
    UPDATE lease SET draining = true WHERE id = holder RETURNING scope INTO own_scope;
    PERFORM _free(ARRAY(
        SELECT token FROM claim WHERE kind = 'pgfleet.manager' AND key = own_scope AND lease_id = holder
    ), 'released', 'drain');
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
    new_version text, OUT new_id bigint, OUT new_tag text
)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM _commit_durably();
    IF replaces IS NOT NULL THEN
        PERFORM _drain(replaces);
    END IF;
    PERFORM _prepare_lease_id();
    INSERT INTO lease (name, scope, kinds, pinned, ttl, expires_at, version)
    VALUES (new_name, new_scope, new_kinds, new_pinned, ttl_micros * interval '1 microsecond', _from_now(ttl_micros), new_version)
    RETURNING id, tag INTO new_id, new_tag;
    INSERT INTO holding (lease_id) VALUES (new_id);
END $$;

-- Renewal and sweep meet on the row's lock. The clock is read once the lock is held.
CREATE OR REPLACE FUNCTION _renew(holder bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM _commit_durably() FROM lease WHERE id = holder FOR NO KEY UPDATE;
    UPDATE lease SET expires_at = clock_timestamp() + ttl, renewals = renewals + 1
    WHERE id = holder AND NOT ended AND expires_at > clock_timestamp();
    RETURN FOUND;
END $$;

-- Ends a lease that the caller has locked, frees up to `most` of its claims on rows, and returns how
-- many it freed. The lease stays, ended, until a later call has freed the rest and those that are
-- locked. A frozen holder may sit on the app's own locks too, so its transactions are ended first.
CREATE OR REPLACE FUNCTION _end_lease(holder bigint, how text, why text, most integer) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    own_scope text := (SELECT scope FROM lease WHERE id = holder);
    on_rows bigint[];
BEGIN
    PERFORM _terminate(tag || ':') FROM lease WHERE id = holder;
    on_rows := ARRAY(SELECT token FROM claim WHERE lease_id = holder AND kind <> 'pgfleet.manager'
                     LIMIT most FOR UPDATE SKIP LOCKED);
    PERFORM _free(on_rows || ARRAY(
        SELECT token FROM claim WHERE kind = 'pgfleet.manager' AND key = own_scope AND lease_id = holder
    ), how, why);
    IF EXISTS (SELECT FROM claim WHERE lease_id = holder AND kind <> 'pgfleet.manager')
        OR EXISTS (SELECT FROM claim WHERE kind = 'pgfleet.manager' AND key = own_scope AND lease_id = holder) THEN
        UPDATE lease SET ended = true WHERE id = holder AND NOT ended;
    ELSE
        DELETE FROM lease WHERE id = holder;
        DELETE FROM holding WHERE lease_id = holder;
        DELETE FROM drain_request WHERE lease_id = holder;
    END IF;
    RETURN cardinality(on_rows);
END $$;

-- Ends the expired leases, and frees one batch of their claims. Returns whether more may be left.
CREATE OR REPLACE FUNCTION _sweep() RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    expired bigint;
    room integer := 10000;
BEGIN
    FOR expired IN SELECT id FROM lease l WHERE NOT _is_live(l) ORDER BY id FOR UPDATE SKIP LOCKED LOOP
        room := room - _end_lease(expired, 'expired', NULL, room);
    END LOOP;
    RETURN room = 0;
END $$;

-- Gives a lease back, and frees one batch of its claims. Returns whether more may be left.
CREATE OR REPLACE FUNCTION _give_back(holder bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    room CONSTANT integer := 10000;
BEGIN
    PERFORM FROM lease WHERE id = holder FOR UPDATE;
    RETURN _end_lease(holder, 'released', 'shutdown', room) = room;
END $$;
