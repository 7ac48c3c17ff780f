-- The members, and what each of them holds. The replicas decide what moves; see actors/src/planner.

-- The members: the live replicas, of any scope, that neither stand by nor drain.
CREATE OR REPLACE FUNCTION _member_ids() RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT id FROM lease l WHERE active_since IS NOT NULL AND _is_live(l) AND NOT _is_draining(l)
$$;

CREATE OR REPLACE FUNCTION _publish_health(holder bigint, health jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    UPDATE lease l SET health = $2 WHERE l.id = holder AND l.health <> $2;
    INSERT INTO change (what) SELECT 'members' WHERE FOUND;
END $$;

-- Adds `differences`, which are rows of `lease_load` as JSON, and tells the feed in which kinds.
CREATE OR REPLACE FUNCTION _add_to_loads(differences jsonb, what text, ids bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    WITH added AS (
        INSERT INTO lease_load AS l
        SELECT * FROM jsonb_populate_recordset((0, '', 0, 0, 0, 0, 0)::lease_load, differences) ORDER BY lease_id, kind
        ON CONFLICT (lease_id, kind) DO UPDATE
        SET weight = greatest(l.weight + excluded.weight, 0), slots = greatest(l.slots + excluded.slots, 0),
            claims = greatest(l.claims + excluded.claims, 0), changes = l.changes + excluded.changes,
            freed_claims = l.freed_claims + excluded.freed_claims
        RETURNING kind
    )
    INSERT INTO change (what, ids, kinds) SELECT $2, $3, array_agg(DISTINCT kind) FROM added HAVING count(*) > 0;
END $$;

-- The leases' loads in some kinds, with a row on offer counted for its recipient. `leaving` is the weight
-- that a lease has offered and still holds, and `arriving` the weight that others still hold for it.
CREATE OR REPLACE FUNCTION _loads(kinds text[]) RETURNS TABLE (
    lease_id bigint, kind text, weight numeric, leaving numeric, arriving numeric, slots numeric, changes numeric, open_offers numeric
) LANGUAGE sql STABLE AS $$
    WITH offers AS MATERIALIZED (
        SELECT offered_by, offered_to, kind, (lease_id IS NOT NULL)::integer AS is_held, sum(weight) AS weight, count(*) AS slots
        FROM slot WHERE offer_ends > statement_timestamp() AND kind = ANY (kinds) GROUP BY 1, 2, 3, 4
    )
    SELECT lease_id, kind, greatest(sum(weight), 0), sum(leaving), sum(arriving), greatest(sum(slots), 0), sum(changes), sum(made)
    FROM (SELECT lease_id, kind, weight, 0::bigint, 0::bigint, slots, changes, 0::bigint
          FROM lease_load WHERE kind = ANY (kinds)
          UNION ALL
          SELECT offered_to, kind, weight, 0, weight * is_held, slots, 0, 0 FROM offers
          UNION ALL
          SELECT offered_by, kind, -weight * is_held, weight * is_held, 0, -slots * is_held, 0, slots FROM offers
         ) AS parts (lease_id, kind, weight, leaving, arriving, slots, changes, made)
    GROUP BY lease_id, kind
$$;

CREATE OR REPLACE FUNCTION _loads_as_json(kinds text[]) RETURNS text LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT json_agg(l) FROM _loads(kinds) l);
END $$;

-- The members, and the loads in all kinds, as JSON.
CREATE OR REPLACE FUNCTION _members(OUT members text, OUT loads text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    SELECT coalesce(json_agg(m ORDER BY lease), '[]') INTO members
    FROM (SELECT id AS lease, renewals, scope, labels, size, kinds, pinned, ceilings, health
          FROM lease WHERE id = ANY (ARRAY(SELECT _member_ids()))) m;
    loads := _loads_as_json(ARRAY(SELECT DISTINCT kind FROM lease_load));
END $$;

-- Makes the lease's claims on these rows count with the weight that the rows have now. The holder
-- calls this, since a trigger would keep its load locked while the app's transaction is open.
CREATE OR REPLACE FUNCTION _reweigh(holder bigint, ids bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    places tid[];
    gained jsonb;
BEGIN
    -- A call that its sender gave up on may still be under way, and must not count the same change.
    PERFORM _lock_claims();
    places := ARRAY(SELECT ctid FROM slot s
                    WHERE worker_id = ANY (ids) AND lease_id = holder AND weight <> (SELECT weight FROM worker WHERE id = s.worker_id)
                    FOR NO KEY UPDATE);
    WITH changed AS (
        UPDATE slot s SET weight = coalesce((SELECT weight FROM worker WHERE id = s.worker_id), s.weight)
        FROM unnest(places) AS place JOIN slot before ON before.ctid = place WHERE s.ctid = place
        RETURNING s.kind, s.weight - before.weight AS weight
    )
    SELECT jsonb_agg(by_kind) INTO gained
    FROM (SELECT holder AS lease_id, kind, sum(weight) AS weight FROM changed GROUP BY kind) by_kind;
    PERFORM _add_to_loads(gained, 'loads', NULL);
END $$;
