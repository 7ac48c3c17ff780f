-- Moving rows between replicas.
--
-- A replica gives a row up by offering its slot to a named member. From then on the row counts in that
-- member's load. The giver stops the row's instance and releases the claim, which opens the offer:
-- for two seconds, only the recipient can claim the slot.

-- The leases that hold a row, or have an offer of it.
CREATE OR REPLACE FUNCTION _leases_with(of_row bigint) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT one FROM slot, unnest(ARRAY[lease_id, CASE WHEN offer_ends > statement_timestamp() THEN offered_to END]) AS one
    WHERE worker_id = of_row AND one IS NOT NULL
$$;

-- Records offers, and returns the rows whose offers it refused. It makes none, and returns NULL, if the
-- lease may not, or if one of `seen_leases` has had other changes than the giver has seen.
CREATE OR REPLACE FUNCTION _offer(
    holder bigint, of_epoch bigint, seen_leases bigint[], seen_changes bigint[], ids bigint[], recipients bigint[], reasons text[]
) RETURNS bigint[] LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    places tid[];
    accepted bigint[];
    counted jsonb;
BEGIN
    IF NOT _admit(holder, of_epoch) THEN
        RETURN NULL;
    END IF;
    -- This is a statement of its own, so that it sees the offers that `_admit` has waited for.
    IF EXISTS (
        SELECT FROM unnest(seen_leases, seen_changes) AS seen (id, changes)
        WHERE seen.changes <> (SELECT coalesce(sum(l.changes), 0) FROM lease_load l WHERE l.lease_id = seen.id)
    ) THEN
        RETURN NULL;
    END IF;
    PERFORM _reweigh(holder, ids);
    places := ARRAY(SELECT (SELECT ctid FROM slot WHERE worker_id = given AND lease_id = holder AND slot >= 0 FOR NO KEY UPDATE)
                    FROM unnest(ids) AS given);
    DELETE FROM move_request WHERE token = ANY (ARRAY(
        SELECT token FROM unnest(places, reasons) AS given (place, reason) JOIN slot ON ctid = place WHERE reason = 'moved'));

    WITH made AS (
        UPDATE slot s SET offered_by = holder, offered_to = recipient, offer_ends = 'infinity', move_reason = reason
        FROM unnest(places, recipients, reasons) AS given (place, recipient, reason)
        WHERE s.ctid = place AND s.offer_ends IS NULL AND recipient = ANY (ARRAY(SELECT _member_ids()))
          AND recipient <> ALL (ARRAY(SELECT _leases_with(s.worker_id)))
          -- A `move` that the giver has not heard of yet goes first.
          AND (SELECT true FROM move_request q WHERE q.token = s.token LIMIT 1) IS NULL
        RETURNING s.worker_id, s.kind, recipient
    )
    SELECT ARRAY(SELECT worker_id FROM made), jsonb_agg(by_kind) INTO accepted, counted
    FROM (SELECT lease_id, kind, count(*) AS changes FROM made, unnest(ARRAY[holder, recipient]) AS lease_id GROUP BY 1, 2) by_kind;
    PERFORM _add_to_loads(counted, 'loads', NULL);
    RETURN ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(accepted));
END $$;

-- It only leaves a request for the row's holder, so the caller's transaction may stay open.
CREATE OR REPLACE FUNCTION move(kind text, key text, replica text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    of_row bigint := _row_id($1, $2);
    w worker := (SELECT r FROM worker r WHERE r.id = of_row);
    held record;
    bound_for bigint;
    nearest record;
    problem text;
BEGIN
    SELECT s.token, CASE WHEN s.offer_ends IS NOT NULL THEN s.offered_to END AS offered_to, bool_or(l.name = $3) OVER () AS is_there
    INTO held FROM slot s JOIN lease l ON l.id = s.lease_id WHERE s.worker_id = w.id AND _is_live(l) ORDER BY s.slot LIMIT 1;
    bound_for := coalesce(held.offered_to, (SELECT to_lease FROM move_request WHERE token = held.token ORDER BY asked_at DESC LIMIT 1));
    IF bound_for IS NULL AND held.is_there THEN
        RETURN false;
    ELSIF bound_for = 0 AND $3 IS NULL OR EXISTS (SELECT FROM lease l WHERE l.id = bound_for AND l.name = coalesce($3, l.name)) THEN
        RETURN true;
    END IF;

    -- The candidate that comes nearest to taking the row, and what stands in its way.
    SELECT l.id, l.name, objection.* INTO nearest
    FROM lease l LEFT JOIN _loads(ARRAY[w.kind]) d ON d.lease_id = l.id,
    LATERAL (SELECT ARRAY(SELECT to_json(needed.key || '=' || needed.value)::text FROM jsonb_each_text(w.requires) needed
                          WHERE l.labels ->> needed.key IS DISTINCT FROM needed.value ORDER BY needed.key) AS missing,
                    (SELECT sum(q.weight) FROM move_request q WHERE q.to_lease = l.id AND q.kind = w.kind) AS asked) facts,
    LATERAL (SELECT CASE WHEN w.kind <> ALL (l.kinds) THEN 'does not run the row''s kind'
                         WHEN NOT _in_chain(l.scope, w.scope) THEN
                             format('is in scope %s, outside the chain of the row''s scope %s', to_json(l.scope), to_json(w.scope))
                         WHEN cardinality(missing) = 1 THEN 'lacks the label ' || missing[1]
                         WHEN cardinality(missing) > 1 THEN 'lacks the labels ' || array_to_string(missing, ', ') END AS not_eligible,
                    (coalesce(d.weight + d.leaving, 0) + coalesce(asked, 0) + w.weight > (l.ceilings -> w.kind)::numeric) IS TRUE AS is_full
            ) objection
    WHERE l.id IN (SELECT _member_ids() EXCEPT SELECT _leases_with(w.id)) AND l.name = coalesce($3, l.name)
    ORDER BY w.kind <> ALL (l.kinds), NOT _in_chain(l.scope, w.scope), cardinality(missing), is_full, l.id LIMIT 1;

    problem := CASE
        WHEN w.kind = 'pgfleet.manager' THEN 'it is a manager row'
        WHEN w.target IS NULL THEN 'its target has no limit, so it runs on every replica that can run it'
        WHEN w.suspended THEN 'it is suspended'
        WHEN held.token IS NULL THEN 'no live replica holds it'
        WHEN bound_for IS NOT NULL THEN 'it is already on its way to another replica; try again when it has arrived'
        WHEN nearest.id IS NULL AND $3 IS NULL THEN 'no other replica is active'
        WHEN nearest.id IS NULL AND $3 IN (SELECT name FROM lease WHERE id IN (SELECT _leases_with(w.id))) THEN
            format('another of its slots is on its way to replica %s', to_json($3))
        WHEN nearest.id IS NULL THEN format('no active replica is named %s', to_json($3))
        WHEN nearest.not_eligible IS NOT NULL AND $3 IS NULL THEN
            format('no other active replica is eligible: the nearest, %s, %s', to_json(nearest.name), nearest.not_eligible)
        WHEN nearest.not_eligible IS NOT NULL THEN format('replica %s is not eligible: it %s', to_json($3), nearest.not_eligible)
        WHEN nearest.is_full AND $3 IS NULL THEN 'no other eligible replica has room for its weight'
        WHEN nearest.is_full THEN format('replica %s has no room for its weight', to_json($3)) END;
    IF problem IS NOT NULL THEN
        RAISE 'pgfleet: the row of kind % with key % cannot move: %', to_json($1), to_json($2), problem
            USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    INSERT INTO move_request (token, to_lease, weight, kind)
    VALUES (held.token, CASE WHEN $3 IS NULL THEN 0 ELSE nearest.id END, w.weight, w.kind);
    INSERT INTO change (what, ids) VALUES ('move', ARRAY[w.id]);
    RETURN true;
END $$;
COMMENT ON FUNCTION move(text, text, text) IS
    'Asks a row''s holder to give it to the replica of this name, or to the least loaded. Returns false if it runs there already.';
