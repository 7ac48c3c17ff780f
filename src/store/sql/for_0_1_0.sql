-- The functions that only replicas of version 0.1.0 call.

CREATE OR REPLACE FUNCTION _join(
    new_name text, new_scope text, new_kinds text[], new_pinned text[], ttl_micros bigint, replaces bigint,
    OUT new_id bigint, OUT new_tag text
) LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    SELECT * INTO new_id, new_tag
    FROM _join(new_name, new_scope, new_kinds, new_pinned, ttl_micros, replaces, '0.1.0', '{}', 1, '{}');
END $$;

-- Each reconcile frees one batch, and the news of that brings the next reconcile forward.
CREATE OR REPLACE FUNCTION _sweep_leases() RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _sweep();
END $$;

-- The other replicas sweep what one batch leaves.
CREATE OR REPLACE FUNCTION _leave(holder bigint) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _give_back(holder);
END $$;

-- A page of the lease's rows by ascending id: those among `ids`, or with NULL for `ids`, the first `most`
-- above `after`. It ends early once their configs fill `most_bytes`. The lease has no labels, so it
-- never sees a row that requires one.
CREATE OR REPLACE FUNCTION _rows(holder bigint, ids bigint[], after bigint, most bigint, most_bytes bigint)
RETURNS TABLE (id bigint, kind text, key text, poll_rate bigint, target integer, suspended boolean, config text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
BEGIN
    IF ids IS NULL THEN
        ids := ARRAY(SELECT w.id FROM worker w
                     WHERE w.id > after AND _is_eligible(own.kinds, own.scope, own.labels, w.kind, w.scope, w.requires)
                     ORDER BY w.id LIMIT most);
    END IF;
    FOR id, kind, key, poll_rate, target, suspended, config IN
        SELECT w.id, w.kind, w.key, _micros(w.poll_rate), w.target, w.suspended, _config_text(w.key, w.config) FROM worker w
        WHERE w.id = ANY (ids) AND _is_eligible(own.kinds, own.scope, own.labels, w.kind, w.scope, w.requires)
        ORDER BY w.id
    LOOP
        IF starts_with(config, '!') THEN
            key := encode(convert_to(key, 'SQL_ASCII'), 'escape');
        END IF;
        RETURN NEXT;
        most_bytes := most_bytes - octet_length(config);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;

-- The members of the lease's scope, with counts that leave out the rows that it cannot see. A member
-- with a ceiling on a kind may refuse its share, so it is not shown as running that kind.
CREATE OR REPLACE FUNCTION _members_by_count(holder bigint) RETURNS text LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
                   'lease', l.id, 'renewals', l.renewals, 'pinned', l.pinned,
                   'kinds', ARRAY(SELECT kind FROM unnest(l.kinds) AS kind WHERE NOT l.ceilings ? kind),
                   'held', (SELECT coalesce(json_object_agg(kind, plain_slots), '{}') FROM lease_load
                            WHERE lease_id = l.id AND plain_slots > 0)) ORDER BY l.id), '[]')
        FROM lease l WHERE l.id = ANY (ARRAY(SELECT _member_ids())) AND l.scope = (SELECT scope FROM lease WHERE id = holder));
END $$;

-- `_listing`, with the members in the form above.
CREATE OR REPLACE FUNCTION _look(
    holder bigint, since text, was_managing boolean, with_members boolean, retention bigint,
    OUT mark text, OUT standing text, OUT missed boolean, OUT changed bigint[], OUT freed bigint[], OUT woken bigint[],
    OUT members text, OUT leases_due boolean, OUT tidying_due boolean
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT * INTO mark, standing, missed, changed, freed, woken, members, leases_due, tidying_due
    FROM _listing(holder, since, was_managing, with_members, retention, false);
    IF members IS NOT NULL THEN
        members := _members_by_count(holder);
    END IF;
END $$;

-- The first half of an attempt: which rows are free, and whether any of them would be claimed. `room`
-- says how many to claim of each kind, and those that are `overdue` are claimed beyond that.
CREATE OR REPLACE FUNCTION _find_free(
    holder bigint, of_epoch bigint, ids bigint[], overdue boolean[], room jsonb, OUT free bigint[], OUT worth_locking boolean
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    unfilled bigint[] := CASE WHEN _may_claim(holder, of_epoch) THEN _unfilled(ids) END;
BEGIN
    SELECT array_agg(id), array_agg(late) INTO ids, overdue
    FROM (SELECT id, bool_or(late) AS late
          FROM (SELECT *, false FROM unnest(ids, overdue) UNION ALL SELECT unnest(unfilled), NULL, true) AS seen (id, late, is_unfilled)
          WHERE unfilled IS NOT NULL GROUP BY id HAVING bool_or(is_unfilled)) asked;
    SELECT coalesce(array_agg(id), '{}'),
           coalesce(bool_or(slot IS NOT NULL AND (overdue[place] OR is_offered OR slot < 0 OR (room ->> kind)::bigint > 0)), false)
    INTO free, worth_locking FROM _claimable(holder, ids);
END $$;

-- The second half. Returns the range of the new tokens, or NULLs if the lease may not claim.
CREATE OR REPLACE FUNCTION _claim(
    holder bigint, of_epoch bigint, ids bigint[], overdue boolean[], room jsonb, OUT first_token bigint, OUT last_token bigint
)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    claimant text := _admit(holder, of_epoch);
BEGIN
    IF claimant IS NULL THEN
        RETURN;
    END IF;
    ids := ARRAY(
        SELECT id
        FROM (SELECT *, row_number() OVER (PARTITION BY kind, slot < 0 ORDER BY is_urgent DESC, holders, id) AS rank
              FROM (SELECT *, overdue[place] IS TRUE OR is_offered OR slot < 0 AS is_urgent
                    FROM _claimable(holder, ids) WHERE slot IS NOT NULL) claimable) ranked
        WHERE is_urgent OR rank <= (room ->> kind)::bigint);
    SELECT * INTO first_token, last_token
    FROM _make_claims(holder, claimant, ids, array_fill(1, ARRAY[cardinality(ids)]), ARRAY[cardinality(ids)]);
END $$;

-- A page of a lease's claims, each with what its slot's earlier holders left.
CREATE OR REPLACE FUNCTION _claims(holder bigint, first_token bigint, last_token bigint, most bigint)
RETURNS TABLE (token bigint, worker_id bigint, slot bigint, failures bigint, since_run bigint, retry_in bigint, woken text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT c.token, c.worker_id, c.slot, coalesce(t.failures, 0),
           _micros(statement_timestamp() - t.last_run_at), _micros(t.retry_at - statement_timestamp()),
           (SELECT pg_current_snapshot() || '@' || _server_run() FROM wake_request k WHERE k.worker_id = c.worker_id LIMIT 1)
    FROM claim c
    LEFT JOIN LATERAL (SELECT * FROM track_record t WHERE t.worker_id = c.worker_id AND t.slot = c.slot OFFSET 0) t ON true
    WHERE c.token BETWEEN first_token AND last_token AND c.lease_id = holder AND NOT starts_with(c.kind, 'pgfleet.')
    ORDER BY c.token LIMIT most;
END $$;

CREATE OR REPLACE FUNCTION _declare(
    kinds text[], keys text[], scopes text[], poll_rates bigint[], targets integer[], configs text[],
    if_absent boolean[], exactly text
) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN _declare(kinds, keys, scopes, poll_rates, targets, configs, if_absent, exactly, NULL, NULL);
END $$;
