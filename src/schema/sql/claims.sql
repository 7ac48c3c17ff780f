-- Looking at slots, claiming them, and reading the claims back.
--
-- A join on `x BETWEEN y AND y`, unlike one on `x = y`, can only be planned as a look-up for each y.
--
-- Rows are declared in runs and tried in runs, so these functions take spans of ids: each from one of
-- `firsts` to the same place in `lasts`. Reading a span costs a tenth of looking each of its rows up.

-- The planner cannot look into the next two functions. It expects many rows, and so joins them by
-- hashing, whatever the tables' statistics say.
CREATE OR REPLACE FUNCTION _slots_in(firsts bigint[], lasts bigint[]) RETURNS TABLE (
    ctid tid, worker_id bigint, slot bigint, lease_id bigint, token bigint, claimed_at timestamptz, recipient bigint
) LANGUAGE plpgsql STABLE ROWS 5000 SET search_path FROM CURRENT AS $$
BEGIN
    RETURN QUERY
    SELECT s.ctid, s.worker_id, s.slot, s.lease_id, s.token, s.claimed_at, CASE WHEN s.offer_ends > now() THEN s.offered_to END
    FROM unnest(firsts, lasts) AS span (first, last) JOIN slot s ON s.worker_id BETWEEN first AND last;
END $$;

CREATE OR REPLACE FUNCTION _rows_in(firsts bigint[], lasts bigint[]) RETURNS TABLE (
    id bigint, kind text, key text, scope text, requires jsonb, weight integer, target integer, suspended boolean
) LANGUAGE plpgsql STABLE ROWS 5000 SET search_path FROM CURRENT AS $$
BEGIN
    RETURN QUERY
    SELECT w.id, w.kind, w.key, w.scope, w.requires, w.weight, w.target, w.suspended
    FROM unnest(firsts, lasts) AS span (first, last) JOIN worker w ON w.id BETWEEN first AND last;
END $$;

-- The rows that were removed and declared again, each with its earlier ids and whether a claim still stands on those.
CREATE OR REPLACE FUNCTION _earlier_lives(firsts bigint[], lasts bigint[]) RETURNS TABLE (id bigint, earlier bigint, is_held boolean)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF EXISTS (SELECT FROM worker_removal) THEN
        RETURN QUERY
        WITH asked AS MATERIALIZED (SELECT w.id, w.kind, w.key FROM _rows_in(firsts, lasts) w),
             -- If there are fewer removals than rows, their keys spare most rows a look-up.
             removed AS MATERIALIZED (SELECT r.key FROM worker_removal r LIMIT (SELECT count(*) FROM asked))
        SELECT w.id, life, _is_held(life)
        FROM asked w, unnest(ARRAY(SELECT r.id FROM worker_removal r WHERE r.kind = w.kind AND r.key = w.key AND r.id <> w.id)) AS life
        WHERE (SELECT count(*) FROM removed) = (SELECT count(*) FROM asked) OR w.key COLLATE "C" IN (TABLE removed);
    END IF;
END $$;

-- The slots that are held or on offer, and the members' loads in some kinds. It neither locks nor
-- writes, and is all that a declined attempt costs.
CREATE OR REPLACE FUNCTION _read_slots(
    firsts bigint[], lasts bigint[], kinds text[],
    OUT ids bigint[], OUT slots bigint[], OUT holders bigint[], OUT recipients bigint[], OUT blocked bigint[], OUT loads text
) LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    SELECT array_agg(worker_id), array_agg(slot), array_agg(lease_id),
           array_agg(CASE WHEN offer_ends > statement_timestamp() THEN offered_to END)
    INTO ids, slots, holders, recipients
    FROM unnest(firsts, lasts) AS span (first, last) JOIN slot ON worker_id BETWEEN first AND last
    WHERE lease_id IS NOT NULL OR offer_ends > statement_timestamp();
    blocked := ARRAY(SELECT id FROM _earlier_lives(firsts, lasts) WHERE is_held);
    loads := _loads_as_json(kinds);
END $$;

-- Locks the claims and the lease, and returns whether the lease may still claim.
CREATE OR REPLACE FUNCTION _admit(holder bigint, of_epoch bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _lock_claims(), _commit_durably();
    -- Only a sweep's lock conflicts with this one.
    PERFORM FROM lease
    WHERE id = holder AND _is_live_at(ended, expires_at, clock_timestamp()) AND NOT draining AND epoch <= of_epoch
    FOR KEY SHARE SKIP LOCKED;
    RETURN FOUND;
END $$;

-- Claims a slot of some of `ids`, and returns a token below which none is new, or NULL if it claimed nothing.
--
-- `picks` has a number for each id, and `counts` says how many rows to claim of each number.
-- Within a kind it stops at the first row that the lease's ceiling has no room for.
CREATE OR REPLACE FUNCTION _claim_picks(
    holder bigint, of_epoch bigint, mark text, firsts bigint[], lasts bigint[], ids bigint[], picks integer[], counts integer[]
) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE id = holder);
    seen pg_snapshot := _snapshot_in(mark, _server_run());
    changed bigint[];
    blocked bigint[];
    ended bigint[];
    first_token bigint;
    none_is_locked boolean;
    gained jsonb;
BEGIN
    IF NOT _admit(holder, of_epoch) THEN
        RETURN NULL;
    END IF;
    -- A ceiling must count the weights that the replica has not heard of yet.
    IF own.ceilings <> '{}' THEN
        changed := ARRAY(SELECT unnest(c.ids) FROM _changes_since(seen) c WHERE what = 'row' LIMIT 50001);
        IF seen IS NULL OR cardinality(changed) > 50000 THEN
            RETURN NULL;
        END IF;
        PERFORM _reweigh(holder, changed);
    END IF;
    SELECT array_agg(id) FILTER (WHERE is_held), array_agg(earlier) FILTER (WHERE NOT is_held) INTO blocked, ended
    FROM _earlier_lives(firsts, lasts);
    -- Under the claims' lock it is certain that those will never be held again, so nobody need find them by name.
    UPDATE worker_removal SET key = NULL
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM worker_removal WHERE id = ANY (ended) FOR UPDATE SKIP LOCKED));
    first_token := _draw_tokens(cardinality(ids));
    -- Only `set_checkpoint` keeps a free slot locked, and it takes this lock first.
    none_is_locked := pg_try_advisory_xact_lock('slot'::regclass::oid::integer, 1);

    WITH stored AS MATERIALIZED (
        SELECT ctid, worker_id, slot, lease_id, recipient FROM _slots_in(firsts, lasts)
    ), known AS (
        SELECT worker_id, array_agg(slot) AS taken, count(lease_id) AS holders, bool_or(lease_id = holder) AS is_own,
               min(slot) FILTER (WHERE lease_id IS NULL AND recipient = holder) AS offered
        FROM stored WHERE coalesce(lease_id, recipient) IS NOT NULL GROUP BY worker_id
    ), looked_at AS (
        SELECT w.id, w.kind, w.weight, asked.pick, asked.place, coalesce(k.holders, 0) AS holders,
               CASE WHEN w.suspended OR k.is_own OR coalesce(k.holders, 0) >= w.target THEN NULL
                    WHEN NOT _is_eligible(own.kinds, own.scope, own.labels, w.kind, w.scope, w.requires) THEN NULL
                    WHEN w.id IN (SELECT unnest(blocked)) THEN NULL
                    WHEN w.target IS NULL THEN -holder
                    WHEN k.offered < w.target THEN k.offered
                    WHEN k.taken IS NULL THEN 0
                    ELSE (SELECT min(n) FROM generate_series(0, least(cardinality(k.taken), w.target - 1)) AS n
                          WHERE n <> ALL (k.taken)) END AS slot
        FROM unnest(ids, picks) WITH ORDINALITY AS asked (id, pick, place)
        JOIN _rows_in(firsts, lasts) w USING (id)
        LEFT JOIN known k ON k.worker_id = w.id
        -- Each row's slot is worked out once.
        OFFSET 0
    ), ranked AS (
        SELECT *, row_number() OVER (PARTITION BY pick ORDER BY holders, place) AS rank FROM looked_at WHERE slot IS NOT NULL
    ), picked AS MATERIALIZED (
        SELECT id, r.slot, kind, weight, pick, rank, s.ctid AS stored_at, first_token - 1 + place AS token
        FROM ranked r LEFT JOIN stored s ON s.worker_id = r.id AND s.slot = r.slot WHERE rank <= counts[pick]
    ), won AS (
        SELECT * FROM picked WHERE NOT own.ceilings ? kind OR id IN (
            SELECT id FROM (SELECT id, kind, sum(weight) OVER (PARTITION BY kind ORDER BY pick, rank) AS so_far FROM picked) summed
            WHERE so_far <= (own.ceilings -> kind)::numeric
                  - coalesce((SELECT l.weight FROM lease_load l WHERE l.lease_id = holder AND l.kind = summed.kind), 0))
    ), inserted AS (
        INSERT INTO slot (worker_id, slot, kind, token, lease_id, weight)
        SELECT id, slot, kind, token, holder, weight FROM won WHERE stored_at IS NULL ORDER BY id
        RETURNING slot, kind, weight
    ), updated AS (
        UPDATE slot s
        SET token = won.token, lease_id = holder, weight = won.weight, claimed_at = clock_timestamp(), report = 0, offer_ends = NULL,
            move_reason = CASE WHEN s.offer_ends IS NULL THEN NULL
                               WHEN s.move_reason = 'failing' OR s.offered_to = holder THEN s.move_reason END
        FROM won
        WHERE won.stored_at IS NOT NULL AND s.ctid = won.stored_at AND s.lease_id IS NULL
          AND (none_is_locked OR EXISTS (SELECT FROM slot WHERE ctid = s.ctid FOR UPDATE SKIP LOCKED))
        RETURNING s.slot, s.kind, s.weight
    )
    SELECT jsonb_agg(by_kind) INTO gained FROM (
        SELECT holder AS lease_id, kind, sum(weight) AS weight, count(*) FILTER (WHERE slot >= 0) AS slots,
               count(*) AS claims, count(*) AS changes
        FROM (TABLE inserted UNION ALL TABLE updated) made GROUP BY kind) by_kind;
    IF gained IS NULL THEN
        RETURN NULL;
    END IF;
    -- An attempt on a single row sends no NOTIFY. A larger one does, since it may change which free
    -- rows the other replicas should take.
    IF cardinality(ids) = 1 THEN
        PERFORM _add_to_loads(gained, 'claimed', ids);
    ELSE
        PERFORM _add_to_loads(gained, 'loads', NULL);
    END IF;
    RETURN first_token;
END $$;

-- A lease's claims from `first_token` on, by ascending row, each with what its slot's earlier holders left.
-- Those above `known` come with their row's details. It ends early once their configs fill `most_bytes`.
-- The spans must be in order. Its settings have the slots and the rows of each span merged.
CREATE OR REPLACE FUNCTION _read_claims(
    holder bigint, firsts bigint[], lasts bigint[], first_token bigint, known bigint, most_bytes bigint
) RETURNS TABLE (
    worker_id bigint, slot bigint, token bigint, weight integer, is_offered boolean, move_reason text,
    failures bigint, only_builds boolean, failed_on bigint[], since_run bigint, retry_in bigint,
    woken text, has_mail boolean, poll_rate bigint, config text, move_to bigint
) LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_nestloop = off SET enable_hashjoin = off AS $$
DECLARE
    mark text := pg_current_snapshot() || '@' || _server_run();
    -- These tables are often empty, and then need no look-up for each claim.
    any_woken boolean := (SELECT min(r.worker_id) FROM _woken_rows() r) IS NOT NULL;
    any_mailed boolean := (SELECT min(m.worker_id) FROM stored_mail m) IS NOT NULL;
    any_moved boolean := (SELECT min(m.token) FROM move_request m) IS NOT NULL;
BEGIN
    FOR worker_id, slot, token, weight, is_offered, move_reason, failures, only_builds, failed_on, since_run, retry_in,
        woken, has_mail, poll_rate, config, move_to
    IN
        SELECT s.worker_id, s.slot, s.token, s.weight, s.offer_ends IS NOT NULL, s.move_reason,
               s.failures, s.only_builds, s.failed_on,
               _micros(statement_timestamp() - s.last_run_at), _micros(s.retry_at - statement_timestamp()),
               CASE WHEN any_woken THEN (SELECT mark FROM _woken_rows() r WHERE r.worker_id = s.worker_id LIMIT 1) END,
               any_mailed AND s.slot = 0 AND (
                   SELECT true FROM stored_mail m WHERE m.worker_id = s.worker_id AND m.state = 'waiting'
                     AND (m.deadline <= statement_timestamp()) IS NOT TRUE LIMIT 1) IS NOT NULL,
               _micros(s.poll_rate), CASE WHEN s.token > known THEN _config_text(s.key, s.config) END,
               CASE WHEN any_moved THEN
                   (SELECT m.to_lease FROM move_request m WHERE m.token = s.token ORDER BY m.asked_at DESC LIMIT 1) END
        FROM unnest(firsts, lasts) AS span (first, last),
        LATERAL (SELECT s.*, w.key, w.poll_rate, w.config
                 FROM slot s LEFT JOIN worker w ON w.id = s.worker_id AND w.id BETWEEN first AND last
                 WHERE s.worker_id BETWEEN first AND last AND s.lease_id = holder
                   -- The sum keeps the planner off the index of tokens.
                   AND s.token + 0 >= first_token
                 ORDER BY s.worker_id) s
    LOOP
        RETURN NEXT;
        most_bytes := most_bytes - coalesce(octet_length(config), 0);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;

-- After this, every attempt and offer of an earlier epoch has either committed or never will.
CREATE OR REPLACE FUNCTION _raise_epoch(holder bigint, new_epoch bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _lock_claims();
    UPDATE lease SET epoch = new_epoch WHERE id = holder AND epoch < new_epoch;
END $$;

-- Frees claims, and returns the tokens of those that still stand: one that another transaction has locked
-- is skipped, so that it stalls no other. A holder gives a `reason`, and opens its offers. A sweep gives NULL.
CREATE OR REPLACE FUNCTION _free(tokens bigint[], reason text) RETURNS bigint[]
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    recipients bigint[] := ARRAY(SELECT _member_ids() WHERE reason IS NOT NULL);
    died bigint[] := ARRAY(SELECT id FROM lease WHERE reason IS NULL AND ended AND end_reason IS DISTINCT FROM 'shutdown');
    places tid[];
    freed_tokens bigint[];
    freed_rows bigint[];
    on_no_slot bigint[];
    lost jsonb;
    gone record;
BEGIN
    -- The update alone would not wait for a fence, nor fail a later one. This lock does both.
    WITH freed AS MATERIALIZED (
        SELECT ctid, worker_id, slot, token, kind, weight, lease_id, claimed_at, (SELECT key FROM worker WHERE id = worker_id) AS key
        FROM slot WHERE token = ANY (tokens) AND lease_id IS NOT NULL FOR UPDATE SKIP LOCKED
    ), leases AS MATERIALIZED (
        SELECT array_agg(id) AS ids, array_agg(name) AS names, array_agg(end_reason) AS end_reasons FROM lease
    ), logged AS (
        INSERT INTO claim_log (claimed_at, token, slot, kind, key, replica, reason, event)
        SELECT claimed_at, token, slot, kind, coalesce(key, (SELECT key FROM worker_removal WHERE id = worker_id), ''), names[holder],
               CASE WHEN reason IN ('claim lost', 'removed') AND key IS NULL
                    THEN coalesce((SELECT 'retired' FROM retired_worker WHERE id = worker_id), 'removed')
                    ELSE coalesce(reason, end_reasons[holder]) END,
               CASE WHEN reason IS NOT NULL OR end_reasons[holder] = 'shutdown' THEN 'released' ELSE 'expired' END
        FROM freed, leases, LATERAL (SELECT array_position(ids, lease_id) AS holder) of_claim
    )
    SELECT array_agg(ctid), array_agg(token), array_agg(token) FILTER (WHERE slot < 0),
           -- A removed row may have been declared again. Readers count these ids, so each claim has one.
           array_agg(coalesce(CASE WHEN key IS NULL THEN
               (SELECT (SELECT w.id FROM worker w WHERE w.kind = r.kind AND w.key = r.key)
                FROM worker_removal r WHERE r.id = worker_id) END, worker_id)),
           (SELECT jsonb_agg(by_kind) FROM (
                SELECT lease_id, kind, -sum(weight) AS weight, -count(*) FILTER (WHERE slot >= 0) AS slots,
                       -count(*) AS claims, count(*) AS changes, count(*) AS freed_claims
                FROM freed GROUP BY lease_id, kind) by_kind)
    INTO places, freed_tokens, on_no_slot, freed_rows, lost FROM freed;

    IF lost IS NOT NULL THEN
        PERFORM _count_crashes(places, died) WHERE died <> '{}';
        UPDATE slot
        SET lease_id = NULL, freed_at = clock_timestamp(), under_way = NULL,
            lost_at = CASE WHEN lease_id = ANY (died) THEN clock_timestamp() ELSE lost_at END,
            losses = CASE WHEN lease_id <> ALL (died) THEN losses WHEN lost_at > _deaths_count_from() THEN losses + 1 ELSE 1 END,
            offer_ends = CASE WHEN offer_ends IS NOT NULL AND offered_to = ANY (recipients)
                              THEN clock_timestamp() + interval '2 seconds' END,
            failed_on = CASE WHEN reason = 'failing' AND failures > 0 THEN failed_on || lease_id ELSE failed_on END
        WHERE ctid = ANY (places);
        PERFORM _commit_durably(), _add_to_loads(lost, 'freed', freed_rows);
        DELETE FROM move_request WHERE token = ANY (freed_tokens);
    END IF;
    -- Nobody inherits the record of a claim on a row with no limit.
    IF on_no_slot IS NOT NULL THEN
        FOR gone IN DELETE FROM slot WHERE token = ANY (on_no_slot) RETURNING worker_id, slot LOOP
            DELETE FROM recent_success WHERE worker_id = gone.worker_id AND slot = gone.slot;
        END LOOP;
    END IF;
    IF cardinality(freed_tokens) = cardinality(tokens) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT token FROM slot WHERE token = ANY (tokens) AND lease_id IS NOT NULL);
END $$;

-- Returns the claims that still stand. Their workers are dropped, so an app's transaction that has one
-- locked through `fence` is an orphan; it is ended, and the next release goes through.
CREATE OR REPLACE FUNCTION _release(tokens bigint[], reason text) RETURNS bigint[]
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    standing bigint[] := _free(tokens, reason);
BEGIN
    IF standing <> '{}' THEN
        PERFORM _terminate(ARRAY(SELECT (SELECT tag FROM lease WHERE id = s.lease_id) || ':' || s.token || ':'
                                 FROM unnest(standing) AS given, _held_slot(given) s));
    END IF;
    RETURN standing;
END $$;
