-- Tidying: old history, runs and summaries, the feed's old entries, wakes that pile up, old asks, idle budgets, and what removed rows left behind.
--
-- A round begins once a minute. Each call of `_tidy` does one batch of each job, and notes in
-- `horizon` where the next call goes on, so no backlog makes a statement long. Rounds go by
-- visibility and not by age, as a long transaction's entry is already old when it commits.

-- A snapshot from the future means that the data came from another server.
CREATE OR REPLACE FUNCTION _round_is_due(marked pg_snapshot, marked_at timestamptz) RETURNS boolean LANGUAGE sql STABLE
RETURN marked_at NOT BETWEEN statement_timestamp() - interval '1 minute' AND statement_timestamp() + interval '1 minute'
    OR pg_snapshot_xmax(marked) > pg_snapshot_xmax(pg_current_snapshot());

-- How long history is kept, in microseconds, if the caller asks for `own`. A longer time that another
-- replica has asked for stands for a day, so that its history survives its restart.
CREATE OR REPLACE FUNCTION _retention(own bigint, longest bigint, asked_at timestamptz) RETURNS bigint LANGUAGE sql STABLE
RETURN CASE WHEN asked_at > statement_timestamp() - interval '1 day' THEN greatest(own, longest) ELSE own END;

-- Whether the caller's retention is the one that applies, and has not been stored within the last hour.
CREATE OR REPLACE FUNCTION _must_ask_for(own bigint, longest bigint, asked_at timestamptz) RETURNS boolean LANGUAGE sql STABLE
RETURN own = _retention(own, longest, asked_at) AND (own <> longest OR asked_at < statement_timestamp() - interval '1 hour');

-- Drops entries that `seen` sees, which every reader has had a minute to read, and entries with
-- another server's transaction ids. Returns where to go on, or NULL if none is left.
CREATE OR REPLACE FUNCTION _prune_changes(seen pg_snapshot, start xid8, most integer) RETURNS xid8
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    dropped bigint;
    reached xid8;
BEGIN
    DELETE FROM change WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM change WHERE xid >= pg_snapshot_xmax(pg_current_snapshot()) AND xid <> pg_current_xact_id() LIMIT most));
    IF FOUND THEN
        RETURN start;
    END IF;
    WITH gone AS (
        DELETE FROM change WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM change
            WHERE xid >= start AND xid < pg_snapshot_xmax(seen) AND pg_visible_in_snapshot(xid, seen) ORDER BY xid LIMIT most))
        RETURNING xid, CASE WHEN what IN ('mail', 'ask') THEN _mailed_rows(ids) END AS mailed_rows
    ), without_row AS (
        SELECT mailed FROM (SELECT DISTINCT unnest(mailed_rows) AS mailed FROM gone OFFSET 0) mailbox
        WHERE (SELECT true FROM worker WHERE id = mailed) IS NULL AND (SELECT true FROM stored_mail WHERE worker_id = mailed LIMIT 1)
    ), orphaned AS (
        -- Mail may commit after its removed row has been swept.
        INSERT INTO worker_removal SELECT mailed FROM without_row WHERE (SELECT true FROM worker_removal WHERE id = mailed) IS NULL
        ON CONFLICT DO NOTHING
    ), stranded AS (
        -- A sender that did not yet know that the kind is on demand has not locked the row.
        INSERT INTO summons SELECT mailed FROM without_row WHERE _has_waiting_mail(mailed)
    )
    SELECT (SELECT count(*) FROM gone), (SELECT xid FROM gone ORDER BY xid DESC LIMIT 1) INTO dropped, reached;
    RETURN CASE WHEN dropped = most THEN reached END;
END $$;

-- Wakes pile up on a row that does not run. This replaces a row's old ones, and those with another
-- server's transaction ids, with one new wake. It returns the last wake that it looked at, or NULLs
-- at the end of the table.
CREATE OR REPLACE FUNCTION _merge_wakes(seen pg_snapshot, INOUT last_id bigint, INOUT last_xid xid8, most integer)
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    WITH page AS MATERIALIZED (
        SELECT ctid AS place, worker_id, xid FROM wake_request
        WHERE (worker_id, xid) > (last_id, last_xid) ORDER BY worker_id, xid LIMIT most
    ), piles AS (
        SELECT array_agg(place) AS places FROM page
        WHERE pg_visible_in_snapshot(xid, seen) OR xid >= pg_snapshot_xmax(pg_current_snapshot())
        GROUP BY worker_id
        HAVING count(*) > 1 OR bool_or(NOT pg_visible_in_snapshot(xid, seen))
            OR (SELECT true FROM worker WHERE id = worker_id) IS NULL
    ), gone AS (
        DELETE FROM wake_request WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM wake_request WHERE ctid = ANY (ARRAY(SELECT unnest(places) FROM piles)) FOR UPDATE SKIP LOCKED))
        RETURNING worker_id
    ), merged AS (
        INSERT INTO wake_request (worker_id)
        SELECT worker_id FROM (SELECT DISTINCT worker_id FROM gone OFFSET 0) woken
        WHERE (SELECT true FROM worker WHERE id = woken.worker_id)
        ON CONFLICT DO NOTHING
    ), orphaned AS (
        -- A request to fire comes with a wake, and may commit after its removed row has been swept.
        INSERT INTO worker_removal
        SELECT worker_id FROM (SELECT DISTINCT worker_id FROM gone OFFSET 0) woken
        WHERE (SELECT true FROM worker WHERE id = woken.worker_id) IS NULL
          AND (SELECT true FROM fire_request WHERE worker_id = woken.worker_id LIMIT 1)
          AND (SELECT true FROM worker_removal WHERE id = woken.worker_id) IS NULL
        ON CONFLICT DO NOTHING
    )
    SELECT worker_id, xid INTO last_id, last_xid FROM page ORDER BY worker_id, xid OFFSET most - 1;
END $$;

-- Deletes the checkpoints, slots, runs, requested firings and mail of removed rows that no
-- longer have a claim. A retired row loses only its slots. Returns the id to go on after, or NULL at the end of the table.
CREATE OR REPLACE FUNCTION _sweep_removals(after bigint, most integer) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    page bigint[] := ARRAY(SELECT id FROM worker_removal WHERE id > after ORDER BY id LIMIT most FOR UPDATE SKIP LOCKED);
    -- A row is back if it was taken back, or loaded from a backup.
    back bigint[];
    retired bigint[];
    unheld bigint[];
    most_bytes CONSTANT integer := 33554432;
    gone bigint[];
    mail tid[];
    is_full boolean;
    deleted bigint;
BEGIN
    -- A claim that was begun before its row's removal may still commit. Once this has passed, none can.
    BEGIN
        PERFORM _lock_claims() WHERE page <> '{}';
        -- Only a rollback frees the lock at once.
        RAISE SQLSTATE 'PF0UN';
    EXCEPTION WHEN SQLSTATE 'PF0UN' THEN
        NULL;
    END;
    -- One snapshot finds a row that moves between the two tables.
    SELECT ARRAY(SELECT id FROM worker WHERE id = ANY (page)), ARRAY(SELECT id FROM retired_worker WHERE id = ANY (page)) INTO back, retired;
    unheld := ARRAY(SELECT unnest(page) EXCEPT SELECT unnest(back)
                    EXCEPT SELECT worker_id FROM slot WHERE worker_id = ANY (page) AND lease_id IS NOT NULL);
    gone := ARRAY(SELECT unnest(unheld) EXCEPT SELECT unnest(retired));
    -- A body takes time to delete in step with its size on disk.
    SELECT array_agg(ctid), max(bytes_before + bytes) >= most_bytes INTO mail, is_full
    FROM (SELECT ctid, bytes, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before
          FROM (SELECT ctid, pg_column_size(body) AS bytes FROM stored_mail WHERE worker_id = ANY (gone) LIMIT most) sized) summed
    WHERE bytes_before < most_bytes;
    DELETE FROM stored_mail WHERE ctid = ANY (ARRAY(SELECT ctid FROM stored_mail WHERE ctid = ANY (mail) FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    IF is_full AND deleted > 0 THEN
        RETURN after;
    ELSIF deleted < most THEN
        DELETE FROM incident WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM incident WHERE worker_id = ANY (gone) LIMIT most FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS deleted = ROW_COUNT;
    END IF;
    IF deleted = most THEN
        RETURN after;
    END IF;
    DELETE FROM recent_success WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM recent_success WHERE worker_id = ANY (gone) FOR UPDATE SKIP LOCKED));
    DELETE FROM slot WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM slot WHERE worker_id = ANY (unheld) AND lease_id IS NULL FOR UPDATE SKIP LOCKED));
    DELETE FROM saved_checkpoint WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM saved_checkpoint WHERE worker_id = ANY (gone) FOR UPDATE SKIP LOCKED));
    DELETE FROM fire_request WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM fire_request WHERE worker_id = ANY (gone) LIMIT most FOR UPDATE SKIP LOCKED));
    DELETE FROM worker_removal WHERE id = ANY (back || ARRAY(
        SELECT row_id FROM unnest(gone) AS row_id
        WHERE (SELECT true FROM fire_request WHERE worker_id = row_id LIMIT 1) IS NULL
          AND (SELECT true FROM stored_mail WHERE worker_id = row_id LIMIT 1) IS NULL
        UNION SELECT unnest(retired)
        EXCEPT SELECT worker_id FROM slot WHERE worker_id = ANY (page)
        EXCEPT SELECT worker_id FROM saved_checkpoint WHERE worker_id = ANY (gone)));
    RETURN page[most];
END $$;

-- Deletes old summaries and incidents, and what a race has left of claims and leases that are gone.
-- It takes more summaries than the last minute brought, however many replicas and kinds there are.
CREATE OR REPLACE FUNCTION _sweep_records(most integer) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM kind_summary WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM kind_summary WHERE at < now() - interval '62 minutes'
        LIMIT most + (SELECT count(*) FROM kind_summary WHERE at > now() - interval '1 minute') FOR UPDATE SKIP LOCKED));
    DELETE FROM incident WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM incident
        WHERE at < now() - interval '30 days' AND (duration IS NOT NULL OR (_held_slot(token)).token IS NULL)
        LIMIT most FOR UPDATE SKIP LOCKED));
    DELETE FROM move_request WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM move_request WHERE (_held_slot(token)).token IS NULL LIMIT most FOR UPDATE SKIP LOCKED));
    DELETE FROM lease_load WHERE lease_id <> ALL (ARRAY(SELECT id FROM lease));
END $$;

-- It runs as its owner, as replicas may not change the settings.
CREATE OR REPLACE FUNCTION _restore_setting() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _require_replica();
    INSERT INTO setting SELECT WHERE NOT EXISTS (SELECT FROM setting) ON CONFLICT (one) DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION _tidy(retention bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    batch CONSTANT integer := 20000;
    before_any_id CONSTANT bigint := -9223372036854775807;
    too_old timestamptz;
    h horizon;
BEGIN
    -- A schema that was loaded without its data, or emptied by a test cleaner, lacks this row.
    INSERT INTO horizon (marked_at) SELECT '-infinity' WHERE NOT EXISTS (SELECT FROM horizon) ON CONFLICT (one) DO NOTHING;
    SELECT * INTO h FROM horizon WHERE one FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    PERFORM _answer_summons(1000);
    too_old := _after_start(-_retention(retention, h.longest_retention, h.retention_asked_at));
    -- Every replica reads this row each second, so it is written no more often than need be.
    IF _must_ask_for(retention, h.longest_retention, h.retention_asked_at) THEN
        UPDATE horizon SET longest_retention = retention, retention_asked_at = now() WHERE one;
    END IF;
    DELETE FROM claim_log WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM claim_log WHERE at >= h.history_floor AND at < too_old ORDER BY at LIMIT batch FOR UPDATE SKIP LOCKED));

    IF num_nonnulls(h.next_change, h.last_wake_id, h.last_removal, h.asks_due_at) = 0 THEN
        IF NOT _round_is_due(h.marked, h.marked_at) THEN
            RETURN;
        END IF;
        PERFORM _restore_setting(), _sweep_records(batch);
        h.pruned := h.marked;
        h.marked := pg_current_snapshot();
        h.marked_at := now();
        h.history_floor := least((SELECT min(at) FROM claim_log), now() - interval '1 minute');
        h.next_change := '0';
        h.last_wake_id := before_any_id;
        h.last_wake_xid := '0';
        h.last_removal := before_any_id;
        h.asks_due_at := now();
    END IF;
    -- Another server's snapshot would see entries that no reader here has read.
    IF pg_snapshot_xmax(h.pruned) > pg_snapshot_xmax(pg_current_snapshot()) THEN
        h.pruned := pg_current_snapshot();
    END IF;

    IF h.next_change IS NOT NULL THEN
        h.next_change := _prune_changes(h.pruned, h.next_change, batch);
    END IF;
    -- Once a round, and after the pruning, which would take this transaction's news for another server's.
    PERFORM _declare_query_rows() WHERE h.marked_at = now();
    IF h.last_wake_id IS NOT NULL THEN
        SELECT * INTO h.last_wake_id, h.last_wake_xid FROM _merge_wakes(h.pruned, h.last_wake_id, h.last_wake_xid, batch);
    END IF;
    IF h.last_removal IS NOT NULL THEN
        h.last_removal := _sweep_removals(h.last_removal, batch);
    END IF;
    IF h.asks_due_at IS NOT NULL AND NOT _sweep_asks(h.asks_due_at, batch) AND NOT _sweep_budgets(batch) THEN
        h.asks_due_at := NULL;
    END IF;
    UPDATE horizon SET pruned = h.pruned, marked = h.marked, marked_at = h.marked_at, history_floor = h.history_floor,
                       next_change = h.next_change, last_wake_id = h.last_wake_id, last_wake_xid = h.last_wake_xid,
                       last_removal = h.last_removal, asks_due_at = h.asks_due_at
    WHERE one;
END $$;
