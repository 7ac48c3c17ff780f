-- Kinds whose rows come with their mail, and are retired when none has come for a while.
--
-- A sender locks the row FOR KEY SHARE until it commits. A retirement locks it FOR UPDATE, and only then looks at the mailbox.
-- So either it sees the mail, or the sender finds the row retired and brings it back.
--
-- Above READ COMMITTED, a transaction cannot see what the other side has committed since its snapshot. It then leaves the
-- row's id in `summons`, and a replica looks for it.

-- A kind is on demand from when a replica that has it so joins, until live replicas run it and none has it so.
CREATE OR REPLACE FUNCTION _store_on_demand_kinds() RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    wanted text[];
    added text[];
BEGIN
    -- A replica that joins has this lock until it commits.
    PERFORM pg_advisory_xact_lock('lease'::regclass::oid::integer, 0);
    wanted := ARRAY(SELECT DISTINCT unnest(on_demand) FROM lease l WHERE _is_live(l));
    DELETE FROM on_demand_kind WHERE kind <> ALL (wanted) AND kind = ANY (ARRAY(SELECT unnest(kinds) FROM lease l WHERE _is_live(l)));
    WITH stored AS (INSERT INTO on_demand_kind SELECT unnest(wanted) ON CONFLICT DO NOTHING RETURNING kind)
    SELECT array_agg(kind) INTO added FROM stored;
    -- Retired rows may have mail from while their kind was not on demand.
    IF added IS NOT NULL AND EXISTS (SELECT FROM retired_worker WHERE kind = ANY (added)) THEN
        INSERT INTO summons SELECT worker_id FROM (SELECT DISTINCT worker_id FROM stored_mail WHERE state = 'waiting') mailbox
        WHERE (SELECT kind FROM retired_worker WHERE id = worker_id) = ANY (added);
    END IF;
END $$;

-- Retires the rows of these claims that have no mail. A row that is locked has a sender, or a pass that is committing.
CREATE OR REPLACE FUNCTION _retire_idle(tokens bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _retire_rows(ARRAY(
        SELECT id FROM worker
        WHERE id = ANY (ARRAY(SELECT worker_id FROM slot WHERE token = ANY (tokens) AND lease_id IS NOT NULL))
          AND array_position(ARRAY(SELECT kind FROM on_demand_kind), kind) IS NOT NULL
        FOR UPDATE SKIP LOCKED));
END $$;

-- Declares rows with the default fields, or brings them back with their own.
CREATE OR REPLACE FUNCTION _declare_as_they_were(kinds text[], keys text[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM set_config('pgfleet.as_it_was', 'on', true);
    INSERT INTO worker (kind, key) SELECT * FROM unnest(kinds, keys) AS named (kind, key)
    ORDER BY kind COLLATE "C", key COLLATE "C" ON CONFLICT (kind, key) DO NOTHING;
    PERFORM set_config('pgfleet.as_it_was', '', true);
END $$;

-- Locks the rows of these names, and first declares those that are missing.
CREATE OR REPLACE FUNCTION _lock_or_declare(kinds text[], keys text[]) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    -- A trigger of the app's may drop a row each time.
    FOR attempt IN 1..10 LOOP
        SELECT array_agg(kind), array_agg(key) INTO kinds, keys FROM unnest(kinds, keys) AS named (kind, key)
        WHERE (SELECT true FROM worker w WHERE w.kind = named.kind COLLATE "C" AND w.key = named.key COLLATE "C" FOR KEY SHARE) IS NULL;
        EXIT WHEN kinds IS NULL;
        PERFORM _declare_as_they_were(kinds, keys);
    END LOOP;
END $$;

-- Makes sure that those of these rows that are of on-demand kinds are in `worker`, and will run for the mail that the caller stores next.
-- It passes over a name that `worker` would refuse.
CREATE OR REPLACE FUNCTION _summon_rows(kinds text[], keys text[]) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    SELECT array_agg(kind ORDER BY kind, key), array_agg(key ORDER BY kind, key) INTO kinds, keys
    FROM (SELECT DISTINCT kind COLLATE "C", key COLLATE "C" FROM unnest(kinds, keys) AS named (kind, key)
          WHERE kind COLLATE "C" = ANY (ARRAY(SELECT kind FROM on_demand_kind)) AND octet_length(key) <= 512) wanted;
    IF kinds IS NULL THEN
        RETURN;
    ELSIF _keeps_snapshot() THEN
        -- The rows that the snapshot has need no lock, and taking one would fail if they have been retired since.
        WITH seen AS MATERIALIZED (
            SELECT *, (SELECT id FROM worker w WHERE w.kind = named.kind COLLATE "C" AND w.key = named.key COLLATE "C")
            FROM unnest(kinds, keys) AS named (kind, key)
        ), noted AS (INSERT INTO summons SELECT id FROM seen WHERE id IS NOT NULL)
        SELECT array_agg(kind), array_agg(key) INTO kinds, keys FROM seen WHERE id IS NULL;
    END IF;
    PERFORM _lock_or_declare(kinds, keys);
END $$;

-- Brings back those of these retired rows that nobody has locked. If a constraint or a trigger of the app's
-- keeps one away, its mail is set aside, so that the others are not held up.
CREATE OR REPLACE FUNCTION _bring_back(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    kinds text[];
    keys text[];
BEGIN
    SELECT array_agg(kind), array_agg(key), array_agg(id) INTO kinds, keys, ids
    FROM (SELECT * FROM retired_worker WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED) locked;
    IF ids IS NOT NULL THEN
        PERFORM _declare_as_they_were(kinds, keys);
        IF EXISTS (SELECT FROM retired_worker WHERE id = ANY (ids)) THEN
            RAISE 'a trigger on the table worker has dropped it';
        END IF;
    END IF;
EXCEPTION WHEN lock_not_available OR transaction_rollback OR insufficient_resources THEN
    NULL; -- Most likely another statement has inserted one of the names, and waits for the lock that this frees.
WHEN OTHERS THEN
    IF cardinality(ids) > 1 THEN
        PERFORM _bring_back(ids[:cardinality(ids) / 2]), _bring_back(ids[cardinality(ids) / 2 + 1:]);
    ELSE
        UPDATE stored_mail SET state = 'set_aside', set_aside_at = now(), refusal = 'its row could not come back: ' || SQLERRM
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM stored_mail WHERE worker_id = ids[1] AND state = 'waiting' AND asker IS NULL FOR UPDATE SKIP LOCKED));
    END IF;
END $$;

-- Makes sure that those of these rows that are of on-demand kinds will run for the mail that they have, at READ COMMITTED.
-- It hardly waits, and leaves a row that it cannot lock in `summons`.
CREATE OR REPLACE FUNCTION _summon_by_id(ids bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '10ms' AS $$
DECLARE
    on_demand text[] := ARRAY(SELECT kind FROM on_demand_kind);
BEGIN
    IF on_demand = '{}' THEN
        RETURN;
    END IF;
    ids := ARRAY(SELECT id FROM worker WHERE id = ANY (ids) AND array_position(on_demand, kind) IS NOT NULL
                 UNION SELECT id FROM retired_worker WHERE id = ANY (ids) AND array_position(on_demand, kind) IS NOT NULL);
    PERFORM _bring_back(ids);
    INSERT INTO summons SELECT unnest(ids) EXCEPT SELECT id FROM (SELECT id FROM worker WHERE id = ANY (ids) FOR KEY SHARE SKIP LOCKED) locked;
END $$;

-- Brings back one batch of the rows in `summons` that have mail. An entry stays while its row cannot be locked.
CREATE OR REPLACE FUNCTION _answer_summons(most integer) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    ids bigint[];
BEGIN
    WITH taken AS (
        DELETE FROM summons WHERE ctid = ANY (ARRAY(SELECT ctid FROM summons ORDER BY worker_id LIMIT most FOR UPDATE SKIP LOCKED))
        RETURNING worker_id
    )
    SELECT array_agg(DISTINCT worker_id) INTO ids FROM taken;
    IF ids IS NOT NULL THEN
        PERFORM _summon_by_id(ARRAY(SELECT id FROM unnest(ids) AS id WHERE _has_waiting_mail(id)));
    END IF;
END $$;
