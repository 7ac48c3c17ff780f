-- Leases, and the claims that they keep.

CREATE TABLE lease (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name       text NOT NULL,
    scope      text COLLATE "C" NOT NULL,
    kinds      text[] NOT NULL,
    pinned     text[] NOT NULL,
    -- Begins the application_name of its fenced transactions.
    tag        text NOT NULL DEFAULT 'pgfleet:' || right(replace(gen_random_uuid()::text, '-', ''), 15),
    ttl        interval NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    renewals   bigint NOT NULL DEFAULT 0,
    -- Claim attempts from before this epoch are void.
    epoch      bigint NOT NULL DEFAULT 0,
    -- Set by the first sweep, so that not even a clock that goes back can revive it.
    ended      boolean NOT NULL DEFAULT false,
    draining   boolean NOT NULL DEFAULT false
);

-- Leases that `drain` was called on. Its caller's transaction may stay open, so it locks no lease.
CREATE TABLE drain_request (lease_id bigint NOT NULL);
ALTER TABLE drain_request REPLICA IDENTITY FULL;

-- How many slots a lease holds, by kind. Apart from the lease, so that no claim delays a renewal.
CREATE TABLE holding (
    lease_id bigint PRIMARY KEY,
    held     jsonb NOT NULL DEFAULT '{}'
);

-- A claim is inserted and deleted but never updated, so FOR KEY SHARE is enough to hold it in
-- place. It has no foreign key to its row: removing the row revokes it, as `worker_id` then names
-- nothing, but the slot stays taken until the instance has stopped.
CREATE TABLE claim (
    token      bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    worker_id  bigint NOT NULL,
    lease_id   bigint NOT NULL,
    -- On a row with no limit, minus the lease's id.
    slot       bigint NOT NULL,
    claimed_at timestamptz NOT NULL DEFAULT now(),
    kind       text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    PRIMARY KEY (kind, key, slot)
);
CREATE INDEX ON claim (worker_id);

CREATE TABLE claim_log (
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    token   bigint NOT NULL,
    slot    bigint NOT NULL,
    event   text NOT NULL, -- claimed, released or expired
    kind    text COLLATE "C" NOT NULL,
    key     text COLLATE "C" NOT NULL,
    replica text,
    reason  text
);
ALTER TABLE claim_log REPLICA IDENTITY FULL;
CREATE INDEX ON claim_log (at);
CREATE INDEX ON claim_log (kind, key);

-- How a slot is doing, for its next holder and for the views.
CREATE TABLE track_record (
    worker_id     bigint NOT NULL,
    slot          bigint NOT NULL,
    -- The report that wrote it, so that a late one cannot overwrite a newer.
    token         bigint NOT NULL,
    sequence      bigint NOT NULL,
    failures      bigint NOT NULL,
    failing_since timestamptz,
    last_error_at timestamptz,
    last_run_at   timestamptz,
    retry_at      timestamptz,
    last_error    text,
    PRIMARY KEY (worker_id, slot)
);

CREATE FUNCTION _is_live(lease) RETURNS boolean LANGUAGE sql STABLE
RETURN NOT $1.ended AND $1.expires_at > statement_timestamp();

-- It runs as its owner, so that reading the views takes no grant on the table.
CREATE FUNCTION _is_draining(lease) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER
RETURN $1.draining OR EXISTS (SELECT FROM drain_request WHERE lease_id = $1.id);

-- A lease or a claim that a crash could forget would leave two holders.
CREATE FUNCTION _commit_durably() RETURNS text LANGUAGE sql
RETURN CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;

-- Claims are granted one statement at a time. So each sees all the earlier ones, none deadlocks,
-- and tokens rise in the order of commits. Whoever holds this lock returns only a few bytes, which
-- the server can send and commit even if the client has frozen.
CREATE FUNCTION _lock_claims() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock('claim'::regclass::oid::integer, 0);

-- Ends the transactions whose application_name begins with `prefix`, as far as this role may.
CREATE FUNCTION _terminate(prefix text) RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    backend integer;
    any_found boolean := false;
BEGIN
    PERFORM pg_stat_clear_snapshot();
    FOR backend IN
        SELECT pid FROM pg_stat_activity
        WHERE starts_with(application_name, prefix) AND datname = current_database() AND pid <> pg_backend_pid()
    LOOP
        any_found := true;
        BEGIN
            PERFORM pg_terminate_backend(backend);
        EXCEPTION WHEN insufficient_privilege THEN
            NULL;
        END;
    END LOOP;
    RETURN any_found;
END $$;

-- Adds `sign` to the lease's count for each of `kinds`.
CREATE FUNCTION _count(holder bigint, kinds text[], sign integer) RETURNS void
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
CREATE FUNCTION _free(tokens bigint[], how text, why text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    freed record;
BEGIN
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

CREATE FUNCTION _drain(holder bigint) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    own_scope text;
BEGIN
    PERFORM _lock_claims();
    UPDATE lease SET draining = true WHERE id = holder RETURNING scope INTO own_scope;
    PERFORM _free(ARRAY(
        SELECT token FROM claim WHERE kind = 'pgfleet.manager' AND key = own_scope AND lease_id = holder
    ), 'released', 'drain');
END $$;

CREATE FUNCTION drain(replica text) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    told bigint;
BEGIN
    INSERT INTO drain_request SELECT id FROM lease l WHERE name = replica AND _is_live(l);
    GET DIAGNOSTICS told = ROW_COUNT;
    INSERT INTO change (what) SELECT 'members' WHERE told > 0;
    RETURN told;
END $$;
COMMENT ON FUNCTION drain IS 'Tells the live replicas of this name to hand their rows over. Returns how many there are.';

CREATE FUNCTION _join(
    new_name text, new_scope text, new_kinds text[], new_pinned text[], ttl_micros bigint, replaces bigint,
    OUT new_id bigint, OUT new_tag text
) LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _commit_durably();
    IF replaces IS NOT NULL THEN
        PERFORM _drain(replaces);
    END IF;
    INSERT INTO lease (name, scope, kinds, pinned, ttl, expires_at)
    VALUES (new_name, new_scope, new_kinds, new_pinned, ttl_micros * interval '1 microsecond', _from_now(ttl_micros))
    RETURNING id, tag INTO new_id, new_tag;
    INSERT INTO holding (lease_id) VALUES (new_id);
END $$;

-- Renewal and sweep meet on the row's lock. The clock is read once the lock is held.
CREATE FUNCTION _renew(holder bigint) RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _commit_durably() FROM lease WHERE id = holder FOR NO KEY UPDATE;
    UPDATE lease SET expires_at = clock_timestamp() + ttl, renewals = renewals + 1
    WHERE id = holder AND NOT ended AND expires_at > clock_timestamp();
    RETURN FOUND;
END $$;

-- Ends a lease that the caller has locked. It stays, ended, for as long as one of its claims is
-- locked. A frozen holder may sit on the app's own locks too, so its transactions are ended first.
CREATE FUNCTION _end_lease(holder bigint, how text, why text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _terminate(tag || ':') FROM lease WHERE id = holder;
    PERFORM _free(ARRAY(SELECT token FROM claim WHERE lease_id = holder), how, why);
    IF EXISTS (SELECT FROM claim WHERE lease_id = holder) THEN
        UPDATE lease SET ended = true WHERE id = holder AND NOT ended;
    ELSE
        DELETE FROM lease WHERE id = holder;
        DELETE FROM holding WHERE lease_id = holder;
        DELETE FROM drain_request WHERE lease_id = holder;
    END IF;
END $$;

CREATE FUNCTION _sweep_leases() RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    expired bigint;
BEGIN
    FOR expired IN SELECT id FROM lease l WHERE NOT _is_live(l) ORDER BY id FOR UPDATE SKIP LOCKED LOOP
        PERFORM _end_lease(expired, 'expired', NULL);
    END LOOP;
END $$;

CREATE FUNCTION _leave(holder bigint) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM FROM lease WHERE id = holder FOR UPDATE;
    PERFORM _end_lease(holder, 'released', 'shutdown');
END $$;
