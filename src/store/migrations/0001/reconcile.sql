-- What a reconcile reads, and the tidying that it sets off.

-- All of an idle reconcile. It is STABLE, so everything in it is read under the snapshot that it
-- returns. It writes nothing: it only says when a sweep is due.
CREATE FUNCTION _look(
    holder bigint, since text, was_managing boolean, with_members boolean, retention bigint,
    OUT mark text, OUT standing text, OUT missed boolean, OUT changed bigint[], OUT freed bigint[], OUT woken bigint[],
    OUT members text, OUT leases_due boolean, OUT tidying_due boolean
) LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    present pg_snapshot := pg_current_snapshot();
    previous pg_snapshot := since::pg_snapshot;
    -- The extra second lets history go in batches.
    too_old timestamptz := statement_timestamp() - retention * interval '1 microsecond' - interval '1 second';
    pruned pg_snapshot;
    truncated boolean;
    members_changed boolean;
BEGIN
    mark := present::text;
    SELECT h.pruned, EXISTS (SELECT FROM lease l WHERE NOT _is_live(l)),
           statement_timestamp() NOT BETWEEN h.marked_at - interval '1 minute' AND h.marked_at + interval '1 minute'
               OR pg_snapshot_xmax(h.marked) > pg_snapshot_xmax(present)
               OR (SELECT min(at) FROM claim_log WHERE at >= h.history_floor AND at < too_old) IS NOT NULL
    INTO pruned, leases_due, tidying_due FROM horizon h WHERE one;

    -- A snapshot from the future was taken on another server, or before commits that were lost.
    missed := previous IS NULL OR pg_snapshot_xmax(previous) > pg_snapshot_xmax(present);
    IF NOT missed AND mark <> since THEN
        SELECT array_agg(id) FILTER (WHERE what = 'row'),
               array_agg(id) FILTER (WHERE what = 'freed' AND id IS NOT NULL),
               array_agg(id) FILTER (WHERE what = 'wake'),
               bool_or(what IN ('members', 'freed')), bool_or(what = 'truncate')
        INTO changed, freed, woken, members_changed, truncated
        FROM (SELECT what, ids FROM change WHERE xid >= pg_snapshot_xmax(previous) AND xid < pg_snapshot_xmax(present)
              UNION ALL
              SELECT what, ids FROM change WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(previous)))) unseen
        LEFT JOIN LATERAL unnest(unseen.ids) AS id ON true;
        missed := truncated IS TRUE;
        IF NOT missed AND pg_snapshot_xmin(previous) < pg_snapshot_xmax(pruned) THEN
            missed := NOT _sees_all(previous, pruned);
        END IF;
    END IF;

    -- A manager's standing cannot change without news or an expiry, which spares an idle look a join.
    IF was_managing AND NOT (with_members OR missed OR leases_due) AND changed IS NULL AND members_changed IS NOT TRUE THEN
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

-- A page of the lease's rows by ascending id: those among `ids`, or with NULL for `ids`, all above
-- `after`. It ends early once its configs fill `most_bytes`. Unlike = ANY, array_position cannot
-- tempt the planner away from the index on id.
CREATE FUNCTION _rows(holder bigint, ids bigint[], after bigint, most bigint, most_bytes bigint)
RETURNS TABLE (id bigint, kind text, key text, poll_rate bigint, target integer, suspended boolean, config text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
BEGIN
    IF ids IS NULL THEN
        ids := ARRAY(SELECT w.id FROM worker w
                     WHERE w.id > after AND array_position(own.kinds, w.kind) > 0 AND _in_chain(w.scope, own.scope)
                     ORDER BY w.id LIMIT most);
    END IF;
    FOR id, kind, key, poll_rate, target, suspended, config IN
        SELECT w.id, w.kind, w.key, _micros(w.poll_rate), w.target, w.suspended, w.config::text FROM worker w
        WHERE w.id = ANY (ids) AND array_position(own.kinds, w.kind) > 0 AND _in_chain(w.scope, own.scope)
        ORDER BY w.id
    LOOP
        RETURN NEXT;
        most_bytes := most_bytes - octet_length(config);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;

-- Drops the entries that every reader has had a minute to see, and what removed rows left behind.
-- It goes by visibility and not by age, as a long transaction's entry is old when it commits.
CREATE FUNCTION _prune(seen pg_snapshot) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
    rows_changed boolean;
BEGIN
    WITH gone AS (DELETE FROM change WHERE pg_visible_in_snapshot(xid, seen) RETURNING what)
    SELECT bool_or(what IN ('row', 'truncate')) INTO rows_changed FROM gone;
    IF rows_changed THEN
        DELETE FROM track_record WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM track_record t WHERE (SELECT true FROM worker WHERE id = t.worker_id) IS NULL FOR UPDATE SKIP LOCKED));
        DELETE FROM saved_checkpoint WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM saved_checkpoint s WHERE (SELECT true FROM worker WHERE id = s.worker_id) IS NULL FOR UPDATE SKIP LOCKED));
    END IF;

    -- Wakes pile up on a row that does not run. One stands for them all.
    WITH gone AS (
        DELETE FROM wake_request WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM wake_request
            WHERE worker_id = ANY (ARRAY(
                SELECT k.worker_id FROM wake_request k
                WHERE pg_visible_in_snapshot(k.xid, seen) OR k.xid > pg_snapshot_xmax(pg_current_snapshot())
                GROUP BY k.worker_id
                HAVING count(*) > 1 OR bool_or(NOT pg_visible_in_snapshot(k.xid, seen))
                    OR (SELECT true FROM worker WHERE id = k.worker_id) IS NULL))
            FOR UPDATE SKIP LOCKED))
        RETURNING worker_id
    )
    INSERT INTO wake_request (worker_id)
    SELECT DISTINCT worker_id FROM gone WHERE (SELECT true FROM worker WHERE id = gone.worker_id)
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION _tidy(retention bigint) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off AS $$
DECLARE
    h horizon := (SELECT horizon FROM horizon);
    too_old timestamptz := _from_now(-retention);
    restored boolean := pg_snapshot_xmax(h.marked) > pg_snapshot_xmax(pg_current_snapshot());
BEGIN
    DELETE FROM claim_log WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM claim_log WHERE at >= h.history_floor AND at < too_old ORDER BY at LIMIT 20000 FOR UPDATE SKIP LOCKED));

    IF restored OR now() NOT BETWEEN h.marked_at - interval '1 minute' AND h.marked_at + interval '1 minute' THEN
        PERFORM FROM horizon WHERE marked_at = h.marked_at FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            RETURN;
        END IF;
        -- Transaction ids from another cluster mean nothing here.
        IF restored THEN
            DELETE FROM change;
            h.marked := pg_current_snapshot();
        END IF;
        PERFORM _prune(h.marked);
        UPDATE horizon SET pruned = h.marked, marked = pg_current_snapshot(), marked_at = now(),
                           history_floor = least((SELECT min(at) FROM claim_log), now() - interval '1 minute')
        WHERE one;
    END IF;
END $$;

-- These run again and again on tables that grow from nothing to 100,000 rows in a second, long
-- before ANALYZE sees it. They are planned once, on the indexes, whatever the statistics say. The
-- library's own calls also never queue on a lock for longer than their caller waits.
DO $$
DECLARE
    name text;
    unattended text[] := '{_join, _renew, _drain, _leave, _sweep_leases, _find_free, _claim, _claims, _raise_epoch,
                           _claim_manager, _report, _release, _look, _rows}';
BEGIN
    FOREACH name IN ARRAY unattended || '{_declare, _act}'::text[] LOOP
        EXECUTE format('ALTER FUNCTION %I SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
                        SET plan_cache_mode = force_generic_plan', name);
    END LOOP;
    FOREACH name IN ARRAY unattended || '{_tidy}'::text[] LOOP
        EXECUTE format('ALTER FUNCTION %I SET lock_timeout = %L', name, '3s');
    END LOOP;
END $$;
