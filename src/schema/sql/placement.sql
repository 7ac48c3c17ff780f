-- The members' loads, and moving rows between them. The replicas decide what moves; see actors/src/planner.
--
-- A replica gives a row up by offering it to a named member. From then on the row counts in that
-- member's load. The giver stops the row's instance and releases the claim, which opens the offer:
-- for two seconds, only the recipient can claim the slot.

-- Whether an offer is still to be opened, or is open.
CREATE OR REPLACE FUNCTION _offer_counts(expires_at timestamptz) RETURNS boolean LANGUAGE sql STABLE
RETURN expires_at IS NULL OR expires_at > statement_timestamp();

-- Each lease's load by kind, with a row on offer counted for its recipient. `leaving` is the weight
-- that it has offered and still holds, and `arriving` the weight that others still hold for it.
CREATE OR REPLACE FUNCTION _loads() RETURNS TABLE (
    lease_id bigint, kind text, weight numeric, leaving numeric, arriving numeric, slots numeric,
    changes numeric, offers_made numeric, offers_received numeric
) LANGUAGE sql STABLE AS $$
    WITH offers AS MATERIALIZED (
        SELECT from_lease, to_lease, kind, (expires_at IS NULL)::integer AS is_held,
               sum(weight) AS weight, count(*) AS slots
        FROM offer WHERE _offer_counts(expires_at) GROUP BY 1, 2, 3, 4
    )
    SELECT lease_id, kind, greatest(sum(weight), 0), sum(leaving), sum(arriving), greatest(sum(slots), 0),
           sum(changes), sum(made), sum(received)
    FROM (SELECT lease_id, kind, weight, 0::bigint, 0::bigint, slots, changes, 0::bigint, 0::bigint FROM lease_load
          UNION ALL
          SELECT to_lease, kind, weight, 0, weight * is_held, slots, 0, 0, slots FROM offers
          UNION ALL
          SELECT from_lease, kind, -weight * is_held, weight * is_held, 0, -slots * is_held, 0, slots, 0
          FROM offers
         ) AS parts (lease_id, kind, weight, leaving, arriving, slots, changes, made, received)
    GROUP BY lease_id, kind
$$;

-- The members, as JSON.
CREATE OR REPLACE FUNCTION _members() RETURNS text
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        WITH loads AS MATERIALIZED (
            SELECT lease_id, sum(offers_made) AS open_offers, json_object_agg(kind, json_build_object(
                       'weight', weight, 'leaving', leaving, 'arriving', arriving,
                       'slots', slots, 'changes', changes)) AS by_kind
            FROM _loads() l GROUP BY lease_id
        )
        SELECT coalesce(json_agg(json_build_object(
                   'lease', l.id, 'renewals', l.renewals, 'scope', l.scope, 'labels', l.labels, 'size', l.size,
                   'kinds', l.kinds, 'pinned', l.pinned, 'ceilings', l.ceilings, 'health', l.health,
                   'loads', coalesce(loads.by_kind, '{}'), 'open_offers', coalesce(loads.open_offers, 0)) ORDER BY l.id), '[]')
        FROM lease l LEFT JOIN loads ON loads.lease_id = l.id WHERE l.id = ANY (ARRAY(SELECT _member_ids())));
END $$;

-- Keeps what a replica tells the others of how its kinds fare there.
CREATE OR REPLACE FUNCTION _publish_health(holder bigint, health jsonb) RETURNS void
LANGUAGE sql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
    UPDATE lease SET health = $2 WHERE id = holder;
    INSERT INTO change (what) VALUES ('members');
$$;

-- Makes the lease's claims on these rows count with the weight that the rows have
-- now. The holder calls this, since a trigger would keep its load locked while the app's transaction is open.
CREATE OR REPLACE FUNCTION _reweigh(holder bigint, ids bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    -- A call that its sender gave up on may still be under way, and must not count the same change.
    PERFORM _lock_claims();
    WITH changed AS MATERIALIZED (
        SELECT c.token, c.kind, w.weight, w.weight - coalesce(p.weight, 1) AS gained
        FROM (SELECT DISTINCT unnest(ids)) AS given (id),
        LATERAL (SELECT token, kind FROM claim WHERE worker_id = given.id AND lease_id = holder OFFSET 0 FOR KEY SHARE SKIP LOCKED) c
        CROSS JOIN LATERAL (SELECT weight FROM worker WHERE id = given.id OFFSET 0) w
        LEFT JOIN LATERAL (SELECT * FROM claim_placement WHERE token = c.token OFFSET 0) p ON true
        WHERE c.kind <> 'pgfleet.manager' AND w.weight <> coalesce(p.weight, 1)
    ), placed AS (
        INSERT INTO claim_placement SELECT token, weight FROM changed
        ON CONFLICT (token) DO UPDATE SET weight = excluded.weight
    ), on_offer AS (
        UPDATE offer o SET weight = (SELECT weight FROM worker WHERE id = o.worker_id)
        WHERE token = ANY (ARRAY(SELECT token FROM changed))
    ), counted AS (
        INSERT INTO lease_load AS l
        SELECT holder, kind, sum(gained), 0, 0 FROM changed GROUP BY kind ORDER BY kind
        ON CONFLICT (lease_id, kind) DO UPDATE SET weight = l.weight + excluded.weight
    )
    INSERT INTO change (what) SELECT 'members' WHERE EXISTS (SELECT FROM changed);
END $$;

-- The leases that hold these rows, or have an offer of one.
CREATE OR REPLACE FUNCTION _holders(ids bigint[]) RETURNS TABLE (worker_id bigint, lease_id bigint)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT c.worker_id, c.lease_id FROM claim c WHERE c.worker_id = ANY (ids)
    UNION SELECT o.worker_id, o.to_lease FROM offer o WHERE o.worker_id = ANY (ids) AND _offer_counts(o.expires_at);
END $$;

-- The members that could be given a row, each with the weight that it has room for and its load.
CREATE OR REPLACE FUNCTION _recipients(of_kind text) RETURNS TABLE (
    id bigint, name text, kinds text[], scope text, labels jsonb, size integer, weight numeric, room numeric
) LANGUAGE sql STABLE AS $$
    SELECT l.id, l.name, l.kinds, l.scope, l.labels, l.size, coalesce(d.weight, 0),
           coalesce((l.ceilings -> of_kind)::numeric - coalesce(d.weight + d.leaving, 0), 'infinity')
    FROM lease l LEFT JOIN (SELECT * FROM _loads() WHERE kind = of_kind OFFSET 0) d ON d.lease_id = l.id
    WHERE l.id = ANY (ARRAY(SELECT _member_ids()))
$$;

-- Whether a lease holds a row, or has an offer of it.
CREATE OR REPLACE FUNCTION _has_row(holder bigint, of_row bigint) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM claim WHERE worker_id = of_row AND lease_id = holder)
        OR EXISTS (SELECT FROM offer WHERE worker_id = of_row AND to_lease = holder AND _offer_counts(expires_at))
$$;

-- Records offers, and returns the rows whose offers it refused. It makes none, and returns NULL, if the
-- lease may not, or if one of `seen_leases` has had other changes than the giver has seen.
CREATE OR REPLACE FUNCTION _offer(
    holder bigint, of_epoch bigint, seen_leases bigint[], seen_changes bigint[], ids bigint[], recipients bigint[], reasons text[]
) RETURNS bigint[]
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    accepted bigint[];
BEGIN
    IF _admit(holder, of_epoch) IS NULL THEN
        RETURN NULL;
    END IF;
    -- This is a statement of its own, so that it sees the offers that `_admit` has waited for.
    IF EXISTS (
        SELECT FROM unnest(seen_leases, seen_changes) AS seen (id, changes)
        WHERE seen.changes <> (SELECT coalesce(sum(l.changes), 0) FROM lease_load l WHERE l.lease_id = seen.id)
    ) THEN
        RETURN NULL;
    END IF;
    -- In the order in which a release locks them, so that the two cannot deadlock.
    PERFORM FROM lease_load WHERE lease_id = ANY (recipients || holder) ORDER BY lease_id, kind FOR UPDATE;
    PERFORM _reweigh(holder, ids);

    WITH wanted AS MATERIALIZED (
        SELECT c.token, c.worker_id, c.slot, given.to_lease, w.weight, w.kind, w.scope, w.requires, given.reason, given.place
        FROM unnest(ids, recipients, reasons) WITH ORDINALITY AS given (id, to_lease, reason, place),
        LATERAL (SELECT * FROM claim WHERE worker_id = given.id AND lease_id = holder OFFSET 0 FOR KEY SHARE SKIP LOCKED) c,
        LATERAL (SELECT weight, kind, scope, requires FROM worker WHERE id = given.id OFFSET 0) w
        WHERE c.slot >= 0
    ), answered AS (
        DELETE FROM move_request WHERE ctid = ANY (ARRAY(
            SELECT m.ctid FROM wanted, LATERAL (
                SELECT ctid FROM move_request
                WHERE token = wanted.token AND asked_at <= (
                    SELECT max(asked_at) FROM move_request WHERE token = wanted.token AND to_lease = wanted.to_lease)
                OFFSET 0) m))
    ), members AS MATERIALIZED (
        SELECT kinds.kind, r.* FROM (SELECT DISTINCT kind FROM wanted) kinds, LATERAL _recipients(kinds.kind) r
        WHERE r.id = ANY (recipients)
    ), allowed AS (
        SELECT wanted.*, m.room, sum(wanted.weight) OVER (PARTITION BY to_lease, wanted.kind ORDER BY place) AS weight_so_far
        FROM wanted JOIN members m ON m.id = wanted.to_lease AND m.kind = wanted.kind
        WHERE _is_eligible(m.kinds, m.scope, m.labels, wanted.kind, wanted.scope, wanted.requires)
          AND NOT _has_row(to_lease, worker_id) AND (SELECT true FROM offer o WHERE o.token = wanted.token) IS NULL
          -- A `move` that the giver has not heard of yet goes first.
          AND (reason = 'moved' OR (SELECT true FROM move_request q WHERE q.token = wanted.token LIMIT 1) IS NULL)
    ), made AS (
        INSERT INTO offer (token, worker_id, slot, from_lease, to_lease, weight, kind, reason)
        SELECT token, worker_id, slot, holder, to_lease, weight, kind, reason
        FROM allowed WHERE weight_so_far <= room
        ON CONFLICT DO NOTHING RETURNING *
    ), counted AS (
        INSERT INTO lease_load AS l
        SELECT lease_id, kind, 0, 0, count(*) FROM made, unnest(ARRAY[from_lease, to_lease]) AS lease_id GROUP BY 1, 2
        ON CONFLICT (lease_id, kind) DO UPDATE SET changes = l.changes + excluded.changes
    )
    SELECT array_agg(worker_id) INTO accepted FROM made;
    INSERT INTO change (what) SELECT 'members' WHERE accepted IS NOT NULL;
    RETURN ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(accepted));
END $$;

-- It only leaves a request for the row's holder, so the caller's transaction may stay open.
CREATE OR REPLACE FUNCTION move(kind text, key text, replica text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    w worker;
    held record;
    best record;
    bound_for bigint;
    why_not_eligible text;
    problem text;
BEGIN
    SELECT * INTO w FROM worker r WHERE r.kind = $1 COLLATE "C" AND r.key = $2 COLLATE "C";
    IF NOT FOUND THEN
        PERFORM _refuse_unknown_row($1, $2);
    END IF;
    SELECT c.token, bool_or(l.name = $3) OVER () AS is_there INTO held
    FROM claim c JOIN lease l ON l.id = c.lease_id WHERE c.worker_id = w.id AND _is_live(l) ORDER BY c.slot LIMIT 1;
    bound_for := coalesce((SELECT to_lease FROM offer WHERE token = held.token),
                          (SELECT to_lease FROM move_request WHERE token = held.token ORDER BY asked_at DESC LIMIT 1));
    IF bound_for IS NULL AND held.is_there THEN
        RETURN false;
    ELSIF EXISTS (SELECT FROM lease l WHERE l.id = bound_for AND l.name = coalesce($3, l.name)) THEN
        RETURN true;
    END IF;
    SELECT * INTO best FROM (
        SELECT r.id, r.name, r.scope, r.room >= asked.weight + w.weight AS has_room, (r.weight + asked.weight + w.weight) / r.size AS load,
               _is_eligible(r.kinds, r.scope, r.labels, w.kind, w.scope, w.requires) AS is_eligible,
               w.kind = ANY (r.kinds) AS runs_kind, _in_chain(r.scope, w.scope) AS is_in_chain,
               ARRAY(SELECT to_json(needed.key || '=' || needed.value)::text FROM jsonb_each_text(w.requires) needed
                     WHERE r.labels ->> needed.key IS DISTINCT FROM needed.value ORDER BY needed.key) AS missing_labels
        FROM _recipients(w.kind) r,
        LATERAL (SELECT coalesce(sum(q.weight), 0) AS weight FROM move_request q WHERE q.to_lease = r.id AND q.kind = w.kind) asked
        WHERE r.name = coalesce($3, r.name) AND NOT _has_row(r.id, w.id)
    ) candidates
    -- If none is eligible, the one that comes nearest gives the reason.
    ORDER BY is_eligible DESC, runs_kind DESC, is_in_chain DESC, cardinality(missing_labels), has_room DESC, load, id
    LIMIT 1;
    why_not_eligible := CASE
        WHEN NOT best.runs_kind THEN 'does not run the row''s kind'
        WHEN NOT best.is_in_chain THEN format('is in scope %s, outside the chain of the row''s scope %s', to_json(best.scope), to_json(w.scope))
        WHEN cardinality(best.missing_labels) = 1 THEN 'lacks the label ' || best.missing_labels[1]
        ELSE 'lacks the labels ' || array_to_string(best.missing_labels, ', ') END;

    problem := CASE
        WHEN w.kind = 'pgfleet.manager' THEN 'it is a manager row'
        WHEN w.target IS NULL THEN 'its target has no limit, so it runs on every replica that can run it'
        WHEN w.suspended THEN 'it is suspended'
        WHEN held.token IS NULL THEN 'no live replica holds it'
        WHEN bound_for IS NOT NULL THEN 'it is already on its way to another replica; try again when it has arrived'
        WHEN best.id IS NULL AND $3 IS NULL THEN 'no other replica is active'
        WHEN best.id IS NULL THEN format('no active replica is named %s, or the row is on its way there', to_json($3))
        WHEN NOT best.is_eligible AND $3 IS NULL THEN format('no other active replica is eligible: the nearest, %s, %s', to_json(best.name), why_not_eligible)
        WHEN NOT best.is_eligible THEN format('replica %s is not eligible: it %s', to_json($3), why_not_eligible)
        WHEN NOT best.has_room AND $3 IS NULL THEN 'no other eligible replica has room for its weight'
        WHEN NOT best.has_room THEN format('replica %s has no room for its weight', to_json($3)) END;
    IF problem IS NOT NULL THEN
        RAISE 'pgfleet: the row of kind % with key % cannot move: %', to_json($1), to_json($2), problem
            USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    INSERT INTO move_request (token, to_lease, weight, kind) VALUES (held.token, best.id, w.weight, w.kind);
    INSERT INTO change (what, ids) VALUES ('move', ARRAY[w.id]);
    RETURN true;
END $$;
COMMENT ON FUNCTION move(text, text, text) IS
    'Asks a row''s holder to give it to the replica of this name, or to the least loaded. Returns false if it runs there already.';
