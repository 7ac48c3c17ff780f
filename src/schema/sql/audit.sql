-- What a replica reads every five minutes, to check that the change feed has told it everything.

-- Looks at the next `most` rows whose ids are above `after`. Returns those that the lease is eligible
-- for, each with the transaction that wrote it, and where to go on from, which is NULL at the end.
CREATE OR REPLACE FUNCTION _row_versions(
    holder bigint, after bigint, most bigint, OUT ids bigint[], OUT versions xid[], OUT last_seen bigint
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE is_eligible), '{}'), coalesce(array_agg(version) FILTER (WHERE is_eligible), '{}'),
           CASE WHEN count(*) = most THEN max(id) END
    INTO ids, versions, last_seen
    FROM (SELECT id, xmin AS version,
                 _is_eligible(own.kinds, own.scope, own.labels, kind, scope, requires) AS is_eligible
          FROM worker WHERE id > after ORDER BY id LIMIT most) page;
END $$;

-- Sums up the lease's next `most` claims whose tokens are above `after`.
--
-- The first page also says whether a wake, a requested firing or mail waits for one of the lease's rows.
-- It does not look through a long backlog of those, and just says yes.
CREATE OR REPLACE FUNCTION _claims_checksum(
    holder bigint, after bigint, most bigint, OUT claims bigint, OUT tokens bigint, OUT has_requests boolean, OUT last_seen bigint
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT count(*), coalesce(bit_xor(token), 0), CASE WHEN count(*) = most THEN max(token) END INTO claims, tokens, last_seen
    FROM (SELECT token FROM claim WHERE lease_id = holder AND NOT starts_with(kind, 'pgfleet.') AND token > after
          ORDER BY token LIMIT most) page;
    SELECT count(*) = most / 5 OR bool_or((SELECT true FROM claim c WHERE c.worker_id = r.worker_id AND c.lease_id = holder LIMIT 1)) IS TRUE
    INTO has_requests
    FROM (SELECT worker_id FROM wake_request UNION ALL SELECT worker_id FROM fire_request
          UNION ALL SELECT worker_id FROM stored_mail WHERE state = 'waiting' LIMIT most / 5) r
    WHERE after = 0;
END $$;
