-- Leases, and the claims that they keep.

-- The one test of a live lease. Whoever has waited for the lease's lock passes the clock's reading
-- from after that wait.
CREATE OR REPLACE FUNCTION _is_live_at(ended boolean, expires_at timestamptz, moment timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN NOT ended AND expires_at > moment;

CREATE OR REPLACE FUNCTION _is_live(lease) RETURNS boolean LANGUAGE sql STABLE
RETURN _is_live_at($1.ended, $1.expires_at, statement_timestamp());

-- It runs as its owner, so that reading the views takes no grant on the table.
CREATE OR REPLACE FUNCTION _is_draining(lease) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER
RETURN $1.draining OR EXISTS (SELECT FROM drain_request WHERE lease_id = $1.id);

-- The members: the live replicas, of any scope, that neither stand by nor drain.
CREATE OR REPLACE FUNCTION _member_ids() RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT l.id FROM lease l
    WHERE l.id = ANY (ARRAY(SELECT lease_id FROM claim WHERE kind = 'pgfleet.manager')) AND _is_live(l) AND NOT _is_draining(l)
$$;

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

-- Frees claims, each for its reason, or all for the one that is given. One that a fenced transaction
-- has locked is skipped, so that it stalls no other. Only a holder's own release opens its offers.
CREATE OR REPLACE FUNCTION _free(tokens bigint[], how text, reasons text[], by_holder boolean) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    freed bigint[];
    rows_freed bigint[];
BEGIN
    PERFORM _commit_durably();
    WITH locked AS MATERIALIZED (
        SELECT c.*, coalesce(wanted.reason, reasons[1]) AS reason, coalesce(p.weight, 1) AS weight
        FROM (SELECT DISTINCT ON (token) * FROM unnest(tokens, reasons) AS given (token, reason)) wanted,
        LATERAL (SELECT ctid AS place, * FROM claim WHERE token = wanted.token FOR UPDATE SKIP LOCKED) c
        LEFT JOIN LATERAL (SELECT * FROM claim_placement WHERE token = c.token OFFSET 0) p ON true
    ), deleted AS (
        DELETE FROM claim WHERE ctid = ANY (ARRAY(SELECT place FROM locked))
    ), logged AS (
        INSERT INTO claim_log (token, slot, event, kind, key, replica, reason)
        SELECT token, slot, how, kind, key, (SELECT name FROM lease WHERE id = lease_id), reason FROM locked
    ), counted AS (
        INSERT INTO lease_load AS l
        SELECT lease_id, kind, -sum(weight), -count(*) FILTER (WHERE slot >= 0), count(*), count(*)
        FROM locked WHERE kind <> 'pgfleet.manager' GROUP BY lease_id, kind ORDER BY lease_id, kind
        ON CONFLICT (lease_id, kind) DO UPDATE
        SET weight = greatest(l.weight + excluded.weight, 0), slots = greatest(l.slots + excluded.slots, 0),
            changes = l.changes + excluded.changes, freed_claims = l.freed_claims + excluded.freed_claims
    ), records AS MATERIALIZED (
        SELECT t.ctid AS place, locked.slot, locked.lease_id
        FROM locked, LATERAL (SELECT ctid, failures FROM track_record WHERE worker_id = locked.worker_id AND slot = locked.slot OFFSET 0) t
        WHERE (locked.slot < 0 OR locked.reason = 'failing') AND (locked.slot < 0 OR t.failures > 0)
    ), forgotten AS (
        -- Nobody inherits the record of a claim that is on no slot.
        DELETE FROM track_record WHERE ctid = ANY (ARRAY(SELECT place FROM records WHERE slot < 0))
    ), forgotten_runs AS (
        DELETE FROM recent_success WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM recent_success WHERE worker_id = locked.worker_id AND slot = locked.slot) FROM locked WHERE slot < 0))
    ), tried AS (
        UPDATE track_record t SET failed_on = t.failed_on || (
            SELECT lease_id FROM (SELECT * FROM claim WHERE worker_id = t.worker_id OFFSET 0) c WHERE c.slot = t.slot)
        WHERE t.ctid = ANY (ARRAY(SELECT place FROM records WHERE slot >= 0))
    )
    -- A row's present life may be a later one than the claim's. Readers count these ids, so each claim has one.
    SELECT array_agg(token), array_agg(coalesce((SELECT w.id FROM worker w WHERE w.id = worker_id),
                                                (SELECT w.id FROM worker w WHERE w.kind = locked.kind AND w.key = locked.key), worker_id))
    INTO freed, rows_freed FROM locked;
    IF freed IS NULL THEN
        RETURN;
    END IF;

    DELETE FROM claim_placement WHERE token = ANY (freed);
    DELETE FROM move_request WHERE token = ANY (freed);
    UPDATE offer SET expires_at = clock_timestamp() + interval '2 seconds'
    WHERE by_holder AND token = ANY (freed) AND to_lease = ANY (ARRAY(SELECT _member_ids()));
    DELETE FROM offer WHERE token = ANY (freed) AND expires_at IS NULL;
    INSERT INTO change (what, ids) VALUES ('freed', rows_freed);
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
    ), 'released', '{drain}', false);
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
    new_version text, new_labels jsonb, new_size integer, new_ceilings jsonb, new_format integer, OUT new_id bigint, OUT new_tag text
)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM _commit_durably();
    IF replaces IS NOT NULL THEN
        PERFORM _drain(replaces);
    END IF;
    PERFORM _prepare_lease_id();
    INSERT INTO lease (name, scope, kinds, pinned, ttl, expires_at, version, labels, size, ceilings, format)
    VALUES (new_name, new_scope, new_kinds, new_pinned, ttl_micros * interval '1 microsecond', _from_now(ttl_micros),
            new_version, new_labels, new_size, new_ceilings, new_format)
    RETURNING id, tag INTO new_id, new_tag;
END $$;

-- Renewal and sweep meet on the row's lock. The clock is read once the lock is held.
CREATE OR REPLACE FUNCTION _renew(holder bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM _commit_durably() FROM lease WHERE id = holder FOR NO KEY UPDATE;
    UPDATE lease SET expires_at = clock_timestamp() + ttl, renewals = renewals + 1
    WHERE id = holder AND _is_live_at(ended, expires_at, clock_timestamp());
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
    -- In the order in which an offer to this lease locks them, so that the two cannot deadlock.
    PERFORM FROM lease_load WHERE lease_id = holder ORDER BY kind FOR UPDATE;
    on_rows := ARRAY(SELECT token FROM claim WHERE lease_id = holder AND NOT starts_with(kind, 'pgfleet.')
                     LIMIT most FOR UPDATE SKIP LOCKED);
    PERFORM _free(on_rows || ARRAY(
        SELECT token FROM claim WHERE kind = 'pgfleet.manager' AND key = own_scope AND lease_id = holder
    ), how, ARRAY[why], false);
    IF EXISTS (SELECT FROM claim WHERE lease_id = holder AND NOT starts_with(kind, 'pgfleet.'))
        OR EXISTS (SELECT FROM claim WHERE kind = 'pgfleet.manager' AND key = own_scope AND lease_id = holder) THEN
        UPDATE lease SET ended = true WHERE id = holder AND NOT ended;
    ELSE
        DELETE FROM lease WHERE id = holder;
        DELETE FROM lease_load WHERE lease_id = holder;
        DELETE FROM offer WHERE from_lease = holder AND expires_at IS NULL;
        DELETE FROM drain_request WHERE lease_id = holder;
    END IF;
    RETURN cardinality(on_rows);
END $$;

-- Ends the expired leases, and frees one batch of their claims. Returns whether more may be left.
CREATE OR REPLACE FUNCTION _sweep() RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    expired record;
    room integer := 10000;
BEGIN
    FOR expired IN SELECT id, end_reason FROM lease l WHERE NOT _is_live(l) ORDER BY id FOR UPDATE SKIP LOCKED LOOP
        room := room - _end_lease(expired.id, 'expired', expired.end_reason, room);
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
