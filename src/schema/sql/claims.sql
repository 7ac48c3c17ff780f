-- Claiming.

-- Those of `ids` that have a free slot and that `holder` may run. It locks nothing.
--
-- `slot` is the one that it would claim, and is NULL if every free slot is offered to another lease.
-- A claim on a row with no limit is on no slot, and has minus its lease's id there to be unique.
CREATE OR REPLACE FUNCTION _claimable(holder bigint, ids bigint[])
RETURNS TABLE (
    id bigint, place bigint, kind text, key text, weight integer, slot bigint,
    holders bigint, other_leases bigint[], open_slots bigint, is_offered boolean
) LANGUAGE sql STABLE AS $$
    SELECT wanted.id, wanted.place, w.kind, w.key, w.weight,
           CASE WHEN w.target IS NULL THEN -holder
                WHEN o.own_slot IS NOT NULL THEN o.own_slot
                WHEN c.holders + o.open = 0 THEN 0
                WHEN c.holders + o.open < w.target THEN
                    (SELECT min(s) FROM generate_series(0, c.holders + o.open) AS s WHERE s <> ALL (c.slots || o.slots)) END,
           c.holders, CASE WHEN w.target IS NOT NULL THEN array_remove(c.leases || o.leases, holder) END,
           CASE WHEN w.target IS NULL THEN 1 ELSE greatest(w.target - c.holders - o.open, 0) END, o.own_slot IS NOT NULL
    -- Each OFFSET 0 keeps its subquery a look-up for each id, whatever the statistics say.
    FROM (SELECT kinds, scope, labels FROM lease WHERE id = holder OFFSET 0) own,
    unnest(ids) WITH ORDINALITY AS wanted (id, place),
    LATERAL (SELECT kind, key, scope, requires, weight, target FROM worker WHERE id = wanted.id AND NOT suspended OFFSET 0) w,
    LATERAL (SELECT count(*) AS holders, array_agg(slot) AS slots, array_agg(lease_id) AS leases,
                    bool_or(lease_id = holder OR worker_id <> wanted.id) AS is_blocked
             FROM claim WHERE kind = w.kind AND key = w.key) c,
    LATERAL (SELECT count(expires_at) AS open, array_agg(slot) AS slots, array_agg(to_lease) AS leases,
                    min(slot) FILTER (WHERE to_lease = holder AND expires_at IS NOT NULL) AS own_slot
             FROM offer
             -- The first test is true if there is any offer at all. It is made once, and usually spares each row
             -- its look-up. Unlike EXISTS, `min` can be answered from an index without a scan.
             WHERE (SELECT min(worker_id) FROM offer) IS NOT NULL AND worker_id = wanted.id AND slot < w.target AND _offer_counts(expires_at)) o
    WHERE (w.target IS NULL OR c.holders < w.target) AND c.is_blocked IS NOT TRUE
      AND (w.kind = 'pgfleet.manager' OR _is_eligible(own.kinds, own.scope, own.labels, w.kind, w.scope, w.requires))
$$;

CREATE OR REPLACE FUNCTION _may_claim(holder bigint, of_epoch bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM lease l WHERE l.id = holder AND _is_live(l) AND NOT draining AND epoch <= of_epoch);
END $$;

-- Those of `ids` that may have a free slot, or NULL if there are none.
--
-- Most attempts are for runs of rows that are all held. Two range scans strike those out
-- for a quarter of what a look-up of each costs. A row that the scans do not reach stays in.
CREATE OR REPLACE FUNCTION _unfilled(ids bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    lowest bigint;
    highest bigint;
    most bigint := 3 * cardinality(ids);
BEGIN
    SELECT min(id), max(id) INTO lowest, highest FROM unnest(ids) AS id;
    SELECT array_agg(id) INTO ids FROM (
        SELECT id
        FROM (SELECT id, true, NULL::integer, NULL::boolean FROM unnest(ids) AS id
              UNION ALL (SELECT id, NULL, target, NULL FROM worker
                         WHERE id BETWEEN lowest AND highest ORDER BY id LIMIT most)
              UNION ALL (SELECT worker_id, NULL, NULL, true FROM claim
                         WHERE worker_id BETWEEN lowest AND highest ORDER BY worker_id LIMIT most)
             ) AS seen (id, is_asked, target, is_held)
        GROUP BY id HAVING bool_or(is_asked) AND (count(is_held) >= max(target)) IS NOT TRUE) unfilled;
    RETURN ids;
END $$;

-- The first half of an attempt, and all of one that is declined: the rows that are free, as JSON,
-- and if there are any, the members. `blocked` has the rows that wait for a claim on an earlier life.
CREATE OR REPLACE FUNCTION _vacancies(
    holder bigint, of_epoch bigint, ids bigint[], OUT may_claim boolean, OUT vacancies text, OUT blocked bigint[], OUT members text
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    vacant bigint[];
BEGIN
    blocked := '{}';
    may_claim := _may_claim(holder, of_epoch);
    ids := CASE WHEN may_claim THEN _unfilled(ids) END;
    IF ids IS NOT NULL THEN
        SELECT json_agg(json_build_array(id, coalesce(other_leases, '{}'), open_slots, is_offered) ORDER BY id), array_agg(id)
        INTO vacancies, vacant FROM _claimable(holder, ids);
        blocked := ARRAY(
            SELECT declined.id FROM (SELECT unnest(ids) EXCEPT SELECT unnest(vacant)) AS declined (id),
            LATERAL (SELECT kind, key FROM worker WHERE id = declined.id OFFSET 0) w
            WHERE (SELECT true FROM claim WHERE kind = w.kind AND key = w.key AND worker_id <> declined.id LIMIT 1));
    END IF;
    IF vacancies IS NOT NULL THEN
        members := _members();
    END IF;
END $$;

-- Locks the claims and the lease, and returns the replica's name if it may still claim.
CREATE OR REPLACE FUNCTION _admit(holder bigint, of_epoch bigint) RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _prepare_tokens(), _commit_durably();
    -- Only a sweep's lock conflicts with this one.
    RETURN (SELECT name FROM lease
            WHERE id = holder AND _is_live_at(ended, expires_at, clock_timestamp()) AND NOT draining
              AND epoch <= coalesce(of_epoch, epoch)
            FOR KEY SHARE SKIP LOCKED);
END $$;

-- Makes the claims of an admitted lease, and returns the range of their tokens.
--
-- `picks` has a number for each of `ids`, and `counts` says how many rows to claim of each number.
-- Within a kind it stops at the first row that the lease's ceiling has no room for.
CREATE OR REPLACE FUNCTION _make_claims(
    holder bigint, claimant text, ids bigint[], picks integer[], counts integer[], OUT first_token bigint, OUT last_token bigint
) LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    own_ceilings jsonb := (SELECT ceilings FROM lease WHERE id = holder);
BEGIN
    WITH ranked AS (
        SELECT *, picks[place] AS pick, row_number() OVER (PARTITION BY picks[place] ORDER BY holders, place) AS rank
        FROM _claimable(holder, ids) WHERE slot IS NOT NULL
    ), chosen AS (
        SELECT *, sum(weight) OVER (PARTITION BY kind ORDER BY pick, rank) AS weight_so_far
        FROM ranked WHERE rank <= counts[pick]
    ), won AS MATERIALIZED (
        SELECT * FROM chosen
        WHERE CASE WHEN own_ceilings ? kind THEN
                  weight_so_far + coalesce((SELECT l.weight FROM lease_load l WHERE l.lease_id = holder AND l.kind = chosen.kind), 0)
                      <= (own_ceilings -> kind)::numeric
              ELSE true END
    ), made AS (
        INSERT INTO claim (worker_id, lease_id, slot, kind, key) SELECT id, holder, slot, kind, key FROM won ORDER BY id
        RETURNING *
    ), described AS MATERIALIZED (
        SELECT made.token, made.kind, made.slot, coalesce(w.weight, 1) AS weight, o.token AS offer_token,
               CASE WHEN o.reason = 'failing' OR o.reason = 'moved' AND o.to_lease = holder THEN o.reason END AS arrival
        FROM made
        -- The first look-up is skipped if no row that was won has a weight, and the second if no offer exists.
        LEFT JOIN LATERAL (SELECT weight FROM worker
                           WHERE EXISTS (SELECT FROM won WHERE weight <> 1) AND id = made.worker_id OFFSET 0) w ON true
        LEFT JOIN LATERAL (SELECT * FROM offer
                           WHERE (SELECT min(worker_id) FROM offer) IS NOT NULL AND worker_id = made.worker_id AND slot = made.slot
                           LIMIT 1) o ON true
    ), placed AS (
        INSERT INTO claim_placement
        SELECT token, weight, arrival FROM described WHERE weight <> 1 OR arrival IS NOT NULL
    ), taken AS (
        DELETE FROM offer WHERE token = ANY (ARRAY(SELECT offer_token FROM described WHERE offer_token IS NOT NULL))
    ), logged AS (
        INSERT INTO claim_log (token, slot, event, kind, key, replica) SELECT token, slot, 'claimed', kind, key, claimant FROM made
    ), by_kind AS MATERIALIZED (
        SELECT kind, sum(weight) AS weight, count(*) FILTER (WHERE slot >= 0) AS slots, count(*) AS claims
        FROM described WHERE kind <> 'pgfleet.manager' GROUP BY kind
    ), counted AS (
        INSERT INTO lease_load AS l SELECT holder, kind, weight, slots, claims FROM by_kind ORDER BY kind
        ON CONFLICT (lease_id, kind) DO UPDATE
        SET weight = l.weight + excluded.weight, slots = l.slots + excluded.slots, changes = l.changes + excluded.changes
    )
    SELECT coalesce(min(token), 0), coalesce(max(token), 0) INTO first_token, last_token FROM made;
    -- An attempt on a single row sends no NOTIFY. A larger one does, since it may change which free
    -- rows the other replicas should take.
    IF first_token > 0 AND cardinality(ids) = 1 AND (SELECT kind <> 'pgfleet.manager' FROM worker WHERE id = ids[1]) THEN
        INSERT INTO change (what, ids) VALUES ('claimed', ids);
    ELSIF first_token > 0 THEN
        INSERT INTO change (what) VALUES ('members');
    END IF;
END $$;

-- The second half of an attempt. Returns the range of the new tokens, or NULLs if the lease may not claim.
CREATE OR REPLACE FUNCTION _claim_picks(
    holder bigint, of_epoch bigint, mark text, ids bigint[], picks integer[], counts integer[],
    OUT first_token bigint, OUT last_token bigint
)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    claimant text := _admit(holder, of_epoch);
    seen pg_snapshot;
    changed bigint[];
BEGIN
    IF claimant IS NULL THEN
        RETURN;
    END IF;
    -- A ceiling must count the weights that the replica has not heard of yet.
    IF (SELECT ceilings <> '{}' FROM lease WHERE id = holder) THEN
        seen := _snapshot_in(mark, _server_run());
        changed := ARRAY(SELECT id FROM _news_since(seen) WHERE what = 'row' LIMIT 50001);
        IF seen IS NULL OR cardinality(changed) > 50000 THEN
            RETURN;
        END IF;
        PERFORM _reweigh(holder, changed);
    END IF;
    SELECT * INTO first_token, last_token FROM _make_claims(holder, claimant, ids, picks, counts);
END $$;

-- A page of a lease's claims, each with what its slot's earlier holders left. Those above `known` come
-- with their row's details, and the page ends early once their configs fill `most_bytes`.
CREATE OR REPLACE FUNCTION _claims_page(
    holder bigint, first_token bigint, last_token bigint, known bigint, most bigint, most_bytes bigint
) RETURNS TABLE (
    token bigint, worker_id bigint, slot bigint, weight integer, arrival text, offered text,
    failures bigint, only_builds boolean, failed_on bigint[], since_run bigint, retry_in bigint, woken text,
    has_mail boolean, poll_rate bigint, config text, move_to bigint
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    mark text := pg_current_snapshot() || '@' || _server_run();
    -- These tables are often empty, and then need no look-up for each claim.
    any_placed boolean := EXISTS (SELECT FROM claim_placement p WHERE p.token BETWEEN first_token AND last_token);
    any_offered boolean := EXISTS (SELECT FROM offer o WHERE o.token BETWEEN first_token AND last_token);
    any_moved boolean := EXISTS (SELECT FROM move_request m WHERE m.token BETWEEN first_token AND last_token);
    any_woken boolean := (SELECT min(k.worker_id) FROM wake_request k) IS NOT NULL;
    any_fired boolean := (SELECT min(f.worker_id) FROM fire_request f) IS NOT NULL;
    any_mailed boolean := (SELECT min(s.worker_id) FROM stored_mail s) IS NOT NULL;
BEGIN
    FOR token, worker_id, slot, weight, arrival, offered, failures, only_builds, failed_on, since_run, retry_in,
        woken, has_mail, poll_rate, config, move_to
    IN
        SELECT c.token, c.worker_id, c.slot, coalesce(p.weight, 1), p.arrival,
               CASE WHEN any_offered THEN (SELECT o.reason FROM offer o WHERE o.token = c.token) END,
               coalesce(t.failures, 0), t.only_builds IS TRUE, coalesce(t.failed_on, '{}'),
               _micros(statement_timestamp() - t.last_run_at), _micros(t.retry_at - statement_timestamp()),
               -- A requested firing counts as a wake, since an earlier holder may have answered only the wake.
               coalesce(CASE WHEN any_woken THEN (SELECT mark FROM wake_request k WHERE k.worker_id = c.worker_id LIMIT 1) END,
                        CASE WHEN any_fired THEN (SELECT mark FROM fire_request f WHERE f.worker_id = c.worker_id LIMIT 1) END),
               any_mailed AND c.slot = 0 AND (
                   SELECT true FROM stored_mail s WHERE s.worker_id = c.worker_id AND s.state = 'waiting'
                     AND (s.deadline <= statement_timestamp()) IS NOT TRUE LIMIT 1) IS NOT NULL,
               _micros(w.poll_rate), _config_text(w.key, w.config),
               CASE WHEN any_moved AND w.key IS NOT NULL THEN
                   (SELECT m.to_lease FROM move_request m WHERE m.token = c.token ORDER BY m.asked_at DESC LIMIT 1) END
        FROM (SELECT * FROM claim c
              WHERE c.token BETWEEN first_token AND last_token AND c.lease_id = holder AND NOT starts_with(c.kind, 'pgfleet.')
              ORDER BY c.token LIMIT most) c
        LEFT JOIN LATERAL (SELECT * FROM claim_placement p WHERE any_placed AND p.token = c.token OFFSET 0) p ON true
        LEFT JOIN LATERAL (SELECT * FROM track_record t WHERE t.worker_id = c.worker_id AND t.slot = c.slot OFFSET 0) t ON true
        LEFT JOIN LATERAL (SELECT w.key, w.poll_rate, w.config FROM worker w WHERE c.token > known AND w.id = c.worker_id OFFSET 0) w ON true
        ORDER BY c.token
    LOOP
        RETURN NEXT;
        most_bytes := most_bytes - coalesce(octet_length(config), 0);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;

-- Those of `ids` whose slot 0 has no claim, and whose highest claimed slot is this lease's.
CREATE OR REPLACE FUNCTION _without_first_slot(holder bigint, ids bigint[]) RETURNS SETOF bigint
LANGUAGE sql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' SET enable_seqscan = off SET jit = off AS $$
    SELECT worker_id FROM claim WHERE worker_id = ANY (ids)
    GROUP BY worker_id HAVING min(slot) > 0 AND max(slot) = max(slot) FILTER (WHERE lease_id = holder)
$$;

-- After this, every attempt and offer of an earlier epoch has either committed or never will.
CREATE OR REPLACE FUNCTION _raise_epoch(holder bigint, new_epoch bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM _lock_claims();
    UPDATE lease SET epoch = new_epoch WHERE id = holder AND epoch < new_epoch;
END $$;

-- Each `+ 0` keeps the planner from using that column's index, which is the slow way here.
CREATE OR REPLACE FUNCTION _standing(holder bigint) RETURNS text LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coalesce((
        SELECT CASE WHEN _is_draining(l) THEN 'draining'
                    WHEN EXISTS (
                        SELECT FROM worker w, claim c
                        WHERE w.kind = 'pgfleet.manager' AND w.key = l.scope AND NOT w.suspended
                          AND c.kind = 'pgfleet.manager' AND c.key = l.scope AND c.lease_id = l.id AND c.worker_id + 0 = w.id + 0
                          AND CASE WHEN w.target IS NULL THEN c.slot < 0 ELSE c.slot + 0 BETWEEN 0 AND w.target - 1 END
                    ) THEN 'managing'
                    ELSE 'unclaimed' END
        FROM lease l WHERE l.id = holder AND _is_live(l)
    ), 'expired');
END $$;

CREATE OR REPLACE FUNCTION _claim_manager(holder bigint) RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own_scope text := (SELECT scope FROM lease WHERE id = holder);
    manager bigint;
    stale bigint[];
    claimant text;
BEGIN
    IF _standing(holder) <> 'unclaimed' THEN
        RETURN _standing(holder);
    END IF;
    INSERT INTO worker (kind, key, scope, target)
    SELECT 'pgfleet.manager', own_scope, own_scope, NULL
    WHERE NOT EXISTS (SELECT FROM worker WHERE kind = 'pgfleet.manager' AND key = own_scope)
    ON CONFLICT (kind, key) DO NOTHING;
    SELECT id INTO manager FROM worker WHERE kind = 'pgfleet.manager' AND key = own_scope;

    -- Nothing runs under a manager claim but other claims, so a revoked one can go at once.
    stale := ARRAY(SELECT token FROM claim
                   WHERE kind = 'pgfleet.manager' AND key = own_scope AND (lease_id = holder OR worker_id <> manager));
    IF stale = '{}' AND NOT EXISTS (SELECT FROM _claimable(holder, ARRAY[manager])) THEN
        RETURN 'unclaimed';
    END IF;
    claimant := _admit(holder, NULL);
    IF claimant IS NOT NULL THEN
        PERFORM _free(stale, 'released', '{standby}', false);
        PERFORM _make_claims(holder, claimant, ARRAY[manager], '{1}', '{1}');
    END IF;
    RETURN _standing(holder);
END $$;
