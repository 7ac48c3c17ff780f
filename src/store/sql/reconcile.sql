-- What a reconcile reads.

-- All of an idle reconcile. It is STABLE, so everything in it is read under the snapshot that it
-- returns. It writes nothing: it only says when a sweep is due.
CREATE OR REPLACE FUNCTION _look(
    holder bigint, since text, was_managing boolean, with_members boolean, retention bigint,
    OUT mark text, OUT standing text, OUT missed boolean, OUT changed bigint[], OUT freed bigint[], OUT woken bigint[],
    OUT members text, OUT leases_due boolean, OUT tidying_due boolean
)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    run text := _server_run();
    present pg_snapshot := pg_current_snapshot();
    previous pg_snapshot := _snapshot_in(since, run);
    -- The extra second lets history go in batches.
    too_old timestamptz := statement_timestamp() - retention * interval '1 microsecond' - interval '1 second';
    -- A reader that has more news than this waiting lists afresh instead.
    most_news CONSTANT bigint := 250000;
    pruned pg_snapshot;
    lease_exists boolean;
    members_changed boolean;
BEGIN
    mark := present || '@' || run;
    SELECT h.pruned, l.any_expired IS TRUE, l.has_own IS TRUE,
           h.one IS NULL OR _round_is_due(h.marked, h.marked_at)
               OR num_nonnulls(h.next_change, h.last_wake_id, h.last_removal) > 0
               OR (SELECT min(at) FROM claim_log WHERE at >= h.history_floor AND at < too_old) IS NOT NULL
    INTO pruned, leases_due, lease_exists, tidying_due
    FROM (SELECT bool_or(NOT _is_live(l)) AS any_expired, bool_or(l.id = holder) AS has_own FROM lease l) l
    LEFT JOIN horizon h ON h.one;

    -- A snapshot from the future was taken before commits that a crash has lost.
    missed := previous IS NULL OR pg_snapshot_xmax(previous) > pg_snapshot_xmax(present);
    IF NOT missed AND mark <> since THEN
        SELECT array_agg(id) FILTER (WHERE what = 'row'),
               array_agg(id) FILTER (WHERE what = 'freed' AND id IS NOT NULL),
               array_agg(id) FILTER (WHERE what = 'wake'),
               bool_or(what IN ('members', 'freed')), count(*) >= most_news OR bool_or(what = 'truncate') IS TRUE
        INTO changed, freed, woken, members_changed, missed
        FROM (SELECT what, id
              FROM (SELECT what, ids FROM change WHERE xid >= pg_snapshot_xmax(previous) AND xid < pg_snapshot_xmax(present)
                    UNION ALL
                    SELECT what, ids FROM change WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(previous)))) unseen
              LEFT JOIN LATERAL unnest(unseen.ids) AS id ON true
              LIMIT most_news) news;
        IF NOT missed AND pg_snapshot_xmin(previous) < pg_snapshot_xmax(pruned) THEN
            missed := NOT _sees_all(previous, pruned);
        END IF;
    END IF;

    -- A manager's standing cannot change without news or an expiry, which spares an idle look a join.
    IF was_managing AND lease_exists AND NOT (with_members OR missed OR leases_due)
        AND changed IS NULL AND members_changed IS NOT TRUE THEN
        standing := 'managing';
        RETURN;
    END IF;
    standing := _standing(holder);

    IF with_members OR missed OR members_changed THEN
        SELECT coalesce(json_agg(json_build_object(
                   'lease', l.id, 'renewals', l.renewals, 'kinds', l.kinds, 'pinned', l.pinned,
                   'held', coalesce((SELECT held FROM holding WHERE lease_id = l.id), '{}')) ORDER BY l.id), '[]')
        INTO members
        FROM lease l
        WHERE _is_live(l) AND NOT _is_draining(l) AND l.id = ANY (ARRAY(
            SELECT lease_id FROM claim WHERE kind = 'pgfleet.manager' AND key = (SELECT scope FROM lease WHERE id = holder)));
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

-- Those of `ids` that the lease may run, by ascending id. It ends early once their configs fill
-- `most_bytes`. Unlike = ANY, array_position cannot tempt the planner away from the index on id.
--
-- Text that is not UTF-8 would fail the whole answer. Such a row gets `!` and the reason in place of
-- its config, so that it alone fails.
CREATE OR REPLACE FUNCTION _rows_by_id(holder bigint, ids bigint[], most_bytes bigint)
RETURNS TABLE (id bigint, kind text, key text, poll_rate bigint, target integer, suspended boolean, config text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
    must_check boolean := getdatabaseencoding() <> 'UTF8';
BEGIN
    FOR id, kind, key, poll_rate, target, suspended, config IN
        SELECT w.id, w.kind, w.key, _micros(w.poll_rate), w.target, w.suspended, w.config::text FROM worker w
        WHERE w.id = ANY (ids) AND array_position(own.kinds, w.kind) > 0 AND _in_chain(w.scope, own.scope)
        ORDER BY w.id
    LOOP
        IF must_check AND NOT _converts_to_utf8(key) THEN
            key := encode(convert_to(key, 'SQL_ASCII'), 'escape');
            config := format('!the row''s key is not valid UTF-8: %s; change it with UPDATE', key);
        ELSIF must_check AND NOT _converts_to_utf8(config) THEN
            config := '!the row''s config is not valid UTF-8; set it again';
        END IF;
        RETURN NEXT;
        most_bytes := most_bytes - octet_length(config);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION _converts_to_utf8(value text) RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN convert_to(value, 'UTF8') IS NOT NULL;
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
    RETURN false;
END $$;

-- Any text as bytes for the CLI to show: UTF-8, but for the bytes that a SQL_ASCII database let in.
CREATE OR REPLACE FUNCTION _utf8_bytes(value text) RETURNS bytea LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF getdatabaseencoding() IN ('UTF8', 'SQL_ASCII') THEN
        RETURN convert_to(value, 'SQL_ASCII');
    ELSIF _converts_to_utf8(value) THEN
        RETURN convert_to(value, 'UTF8');
    END IF;
    -- The three bytes are U+FFFD, the replacement character.
    RETURN (SELECT string_agg(CASE WHEN _converts_to_utf8(letter) THEN convert_to(letter, 'UTF8') ELSE decode('efbfbd', 'hex') END,
                              '' ORDER BY place)
            FROM string_to_table(value, NULL) WITH ORDINALITY AS letters (letter, place));
END $$;
