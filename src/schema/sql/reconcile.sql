-- What a reconcile reads.

-- All of an idle reconcile. It is STABLE, so everything in it is read under the snapshot that it
-- returns. It writes nothing: it only says when a sweep is due.
--
-- If just one row has changed, `has_row` is true, and the columns after it are what `_rows_by_id` gives
-- for that row. That saves every replica a statement for the commonest change.
CREATE OR REPLACE FUNCTION _listing(
    holder bigint, since text, was_managing boolean, with_members boolean, retention bigint, count_freed boolean,
    OUT mark text, OUT standing text, OUT missed boolean, OUT changed bigint[], OUT freed bigint[], OUT woken bigint[],
    OUT members text, OUT leases_due boolean, OUT tidying_due boolean, OUT mailed_rows bigint[], OUT mail_ids bigint[],
    OUT claimed bigint[], OUT freed_listed bigint, OUT freed_total bigint, OUT has_row boolean,
    OUT id bigint, OUT version xid, OUT kind text, OUT key bytea, OUT scope bytea, OUT requires bytea, OUT weight integer,
    OUT target integer, OUT suspended boolean, OUT poll_rate bigint, OUT config text, OUT move_to bigint
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    run text := _server_run();
    present pg_snapshot := pg_current_snapshot();
    previous pg_snapshot := _snapshot_in(since, run);
    -- A reader that has more news than this waiting lists afresh instead.
    most_news CONSTANT bigint := 250000;
    pruned pg_snapshot;
    lease_exists boolean;
    members_changed boolean;
BEGIN
    mark := present || '@' || run;
    SELECT h.pruned, l.any_expired IS TRUE, l.has_own IS TRUE,
           h.one IS NULL OR _round_is_due(h.marked, h.marked_at)
               OR num_nonnulls(h.next_change, h.last_wake_id, h.last_removal, h.asks_due_at) > 0
               OR _must_ask_for(retention, h.longest_retention, h.retention_asked_at)
               -- The extra second lets history go in batches.
               OR (SELECT min(at) FROM claim_log WHERE at >= h.history_floor AND at < statement_timestamp()
                       - (_retention(retention, h.longest_retention, h.retention_asked_at) + 1000000) * interval '1 microsecond') IS NOT NULL
    INTO pruned, leases_due, lease_exists, tidying_due
    FROM (SELECT bool_or(NOT _is_live(l)) AS any_expired, bool_or(l.id = holder) AS has_own FROM lease l) l
    LEFT JOIN horizon h ON h.one;

    -- A snapshot from the future was taken before commits that a crash has lost.
    missed := previous IS NULL OR pg_snapshot_xmax(previous) > pg_snapshot_xmax(present);
    IF NOT missed AND mark <> since THEN
        SELECT array_agg(id) FILTER (WHERE what IN ('row', 'move')),
               array_agg(id) FILTER (WHERE what = 'freed' AND id IS NOT NULL),
               array_agg(id) FILTER (WHERE what = 'wake'),
               array_agg(id) FILTER (WHERE what = 'mail'), array_agg(mail_id) FILTER (WHERE what = 'mail'),
               array_agg(id) FILTER (WHERE what = 'claimed'),
               bool_or(what IN ('members', 'freed', 'claimed')), count(*) >= most_news OR bool_or(what = 'truncate') IS TRUE
        INTO changed, freed, woken, mailed_rows, mail_ids, claimed, members_changed, missed
        FROM (SELECT * FROM _news_since(previous) LIMIT most_news) news;
        freed_listed := cardinality(freed);
        IF NOT missed AND pg_snapshot_xmin(previous) < pg_snapshot_xmax(pruned) THEN
            missed := NOT _sees_all(previous, pruned);
        END IF;
    END IF;

    -- A lease that ends takes its counts along. With the ids mixed in, the total then never looks unchanged.
    IF count_freed OR missed THEN
        freed_total := (SELECT coalesce(sum(freed_claims), 0) FROM lease_load) + (SELECT coalesce(bit_xor(id), 0) FROM lease);
    END IF;

    has_row := NOT missed AND (cardinality(changed) = 1) IS TRUE;
    IF has_row THEN
        SELECT * INTO id, version, kind, key, scope, requires, weight, target, suspended, poll_rate, config, move_to
        FROM _rows_by_id(holder, changed, 1);
    END IF;

    -- A manager's standing cannot change without news or an expiry, which spares an idle look a join.
    IF was_managing AND lease_exists AND NOT (with_members OR missed OR leases_due)
        AND changed IS NULL AND members_changed IS NOT TRUE THEN
        standing := 'managing';
        RETURN;
    END IF;
    standing := _standing(holder);

    IF with_members OR missed OR members_changed THEN
        members := _members();
    END IF;
END $$;

-- Looks at the next `most` rows whose ids are above `after`. Returns the ids of those that the lease
-- may run, and where to go on from, which is NULL at the end of the table.
CREATE OR REPLACE FUNCTION _row_ids(holder bigint, after bigint, most bigint, OUT ids bigint[], OUT last_seen bigint)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE kind = ANY (own.kinds) AND _in_chain(scope, own.scope)), '{}'),
           CASE WHEN count(*) = most THEN max(id) END
    INTO ids, last_seen
    FROM (SELECT id, kind, scope FROM worker WHERE id > after ORDER BY id LIMIT most) page;
END $$;

-- Those of `ids` that are of the lease's kinds and in its chain, by ascending id. Only those that it
-- holds come with their details, and it ends early once their configs fill `most_bytes`.
--
-- Names travel as bytes, since one that is not UTF-8 would fail the whole answer as text.
CREATE OR REPLACE FUNCTION _rows_by_id(holder bigint, ids bigint[], most_bytes bigint) RETURNS TABLE (
    id bigint, version xid, kind text, key bytea, scope bytea, requires bytea, weight integer, target integer, suspended boolean,
    poll_rate bigint, config text, move_to bigint
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
    is_utf8 boolean := getdatabaseencoding() = 'UTF8';
    -- One scan for all the ids costs a third of a look-up for each, and new rows have no claims.
    holds_any boolean := EXISTS (SELECT FROM claim WHERE worker_id = ANY (ids) AND lease_id = holder);
BEGIN
    FOR id, version, kind, key, scope, requires, weight, target, suspended, poll_rate, config, move_to IN
        SELECT w.id, w.xmin, w.kind,
               CASE WHEN is_utf8 THEN convert_to(w.key, 'UTF8') ELSE _utf8_bytes(w.key) END,
               CASE WHEN w.scope <> '' THEN _utf8_bytes(w.scope) END,
               CASE WHEN w.requires <> '{}' THEN _utf8_bytes(w.requires::text) END,
               w.weight, w.target, w.suspended, CASE WHEN c.token IS NOT NULL THEN _micros(w.poll_rate) END,
               CASE WHEN c.token IS NOT NULL THEN _config_text(w.key, w.config) END,
               CASE WHEN c.token IS NOT NULL THEN
                   (SELECT m.to_lease FROM move_request m WHERE m.token = c.token ORDER BY m.asked_at DESC LIMIT 1) END
        FROM worker w
        LEFT JOIN LATERAL (SELECT token FROM claim WHERE holds_any AND worker_id = w.id AND lease_id = holder LIMIT 1) c ON true
        WHERE w.id = ANY (ids) AND _is_eligible(own.kinds, own.scope, '{}', w.kind, w.scope, '{}')
        ORDER BY w.id
    LOOP
        RETURN NEXT;
        most_bytes := most_bytes - coalesce(octet_length(config), 0);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;
