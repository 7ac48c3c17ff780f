-- What a reconcile and an audit read.

-- All of an idle reconcile. It is STABLE, so everything in it is read under the snapshot that it
-- returns. It writes nothing: it only says when a sweep is due.
--
-- If few rows have changed, `changed_rows` has what `_list_rows` gives for them, which saves every replica a statement.
-- If there is little mail, the arrays `ask_*` have what a read would give of each small ask for the holder.
--
-- No delayed mail is due before `next_due`. The caller gives that back as `last_due`, so that nobody walks over the
-- index entries of delivered mail. `due_in` is set if the caller is the one to deliver it.
CREATE OR REPLACE FUNCTION _listing(
    holder bigint, since text, with_members boolean, retention bigint, count_freed boolean, last_due timestamptz DEFAULT NULL,
    OUT mark text, OUT standing text, OUT missed boolean, OUT leases_due boolean, OUT tidying_due boolean,
    OUT changed bigint[], OUT changed_rows bytea, OUT freed bigint[], OUT freed_total bigint, OUT claimed bigint[],
    OUT woken bigint[], OUT mailed_rows bigint[], OUT mail_ids bigint[], OUT ask_bodies bytea[], OUT ask_ages bigint[],
    OUT ask_times_left bigint[], OUT ask_traceparents text[], OUT members text, OUT loads text, OUT next_due timestamptz, OUT due_in bigint
) LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    run text := _server_run();
    present pg_snapshot := pg_current_snapshot();
    previous pg_snapshot := _snapshot_in(since, run);
    -- A reader that has more news than this waiting lists afresh instead.
    most_news CONSTANT bigint := 250000;
    pruned pg_snapshot;
    is_active boolean;
    members_changed boolean;
    loads_changed boolean;
    has_asks boolean;
BEGIN
    mark := present || '@' || run;
    SELECT h.pruned, l.any_expired IS TRUE, l.own_is_active IS TRUE,
           h.one IS NULL OR _round_is_due(h.marked, h.marked_at)
               OR num_nonnulls(h.next_change, h.last_wake_id, h.last_removal, h.asks_due_at) > 0
               OR (SELECT min(worker_id) FROM summons) IS NOT NULL OR _must_ask_for(retention, h.longest_retention, h.retention_asked_at)
               -- The extra second lets history go in batches.
               OR (SELECT min(at) FROM claim_log WHERE at >= h.history_floor AND at < statement_timestamp()
                       - (_retention(retention, h.longest_retention, h.retention_asked_at) + 1000000) * interval '1 microsecond') IS NOT NULL
    INTO pruned, leases_due, is_active, tidying_due
    FROM (SELECT bool_or(NOT _is_live(l)) AS any_expired, bool_or(l.id = holder AND l.active_since IS NOT NULL) AS own_is_active FROM lease l) l
    LEFT JOIN horizon h ON h.one;

    -- A snapshot from the future was taken before commits that a crash has lost.
    missed := previous IS NULL OR pg_snapshot_xmax(previous) > pg_snapshot_xmax(present);
    IF NOT missed AND mark <> since THEN
        SELECT array_agg(id) FILTER (WHERE what IN ('row', 'move')), array_agg(id) FILTER (WHERE what = 'freed'),
               array_agg(id) FILTER (WHERE what = 'claimed'), array_agg(id) FILTER (WHERE what = 'wake'),
               array_agg(id) FILTER (WHERE is_mail), array_agg(mail_id) FILTER (WHERE is_mail),
               bool_or(what = 'members'), bool_or(has_loads), bool_or(what = 'ask'), count(*) >= most_news OR bool_or(what = 'truncate') IS TRUE,
               _due_time(min(id) FILTER (WHERE what = 'delayed'), NULL)
        INTO changed, freed, claimed, woken, mailed_rows, mail_ids, members_changed, loads_changed, has_asks, missed, next_due
        FROM (SELECT what, id, is_mail, CASE WHEN is_mail THEN ids[(cardinality(ids) + 1) / 2 + place] END AS mail_id, kinds IS NOT NULL AS has_loads
              FROM (SELECT *, what IN ('mail', 'ask') AS is_mail FROM _changes_since(previous)) unseen
              LEFT JOIN LATERAL unnest(CASE WHEN is_mail THEN _mailed_rows(ids) ELSE ids END) WITH ORDINALITY AS named (id, place)
                  ON true LIMIT most_news) news;
        IF NOT missed AND pg_snapshot_xmin(previous) < pg_snapshot_xmax(pruned) THEN
            missed := NOT _sees_all(previous, pruned);
        END IF;
    END IF;

    IF has_asks AND cardinality(mail_ids) <= 500 THEN
        SELECT array_agg(CASE WHEN octet_length(body) <= 4096 THEN body END), array_agg(age), array_agg(time_left), array_agg(traceparent)
        INTO ask_bodies, ask_ages, ask_times_left, ask_traceparents
        FROM unnest(mailed_rows, mail_ids) AS named (row_id, mail_id) LEFT JOIN LATERAL (
            SELECT _utf8_bytes(body::text) AS body, _micros(statement_timestamp() - sent_at) AS age,
                   _micros(deadline - statement_timestamp()) AS time_left, traceparent
            FROM stored_mail
            WHERE (SELECT lease_id FROM slot WHERE worker_id = row_id AND slot = 0) = holder
              AND worker_id = row_id AND state = 'waiting' AND id = mail_id AND asker IS NOT NULL
              AND pg_column_size(body) <= 2048 AND pg_column_compression(body) IS NULL
            OFFSET 0) ask ON true;
    END IF;

    next_due := CASE WHEN missed OR with_members THEN '-infinity' ELSE least(next_due, last_due) END;
    IF next_due <= statement_timestamp() THEN
        next_due := (SELECT min(deliver_at) FROM stored_mail WHERE state = 'delayed' AND deliver_at >= next_due);
    END IF;
    IF next_due IS NOT NULL AND (next_due < statement_timestamp() - interval '1 second' OR holder = _oldest_active_lease()) THEN
        due_in := _micros(next_due - statement_timestamp());
    END IF;

    -- Deleting a lease deletes its counts. Add the XOR of the lease ids, so that this still changes the total.
    IF count_freed OR missed THEN
        freed_total := (SELECT coalesce(sum(freed_claims), 0) FROM lease_load) + (SELECT coalesce(bit_xor(id), 0) FROM lease);
    END IF;

    -- An active lease's standing cannot change without news or an expiry, which spares an idle look a join.
    IF is_active AND NOT (with_members OR missed OR leases_due) AND changed IS NULL AND members_changed IS NOT TRUE THEN
        standing := 'managing';
    ELSE
        standing := _standing(holder);
    END IF;

    IF with_members OR missed OR members_changed THEN
        SELECT * INTO members, loads FROM _members();
    ELSIF loads_changed THEN
        loads := _loads_as_json(ARRAY(SELECT DISTINCT unnest(kinds) FROM _changes_since(previous)));
    END IF;
    IF NOT missed AND cardinality(changed) <= 100 THEN
        changed := ARRAY(SELECT DISTINCT unnest(changed));
        changed_rows := _list_rows(holder, changed, changed);
    END IF;
END $$;

-- The rows in these spans that are of the lease's kinds and in its chain, grouped by what they share, and
-- the ids of those that it holds. It is JSON as bytes, since a name that is not UTF-8 would fail all of it as text.
CREATE OR REPLACE FUNCTION _list_rows(holder bigint, firsts bigint[], lasts bigint[]) RETURNS bytea
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
BEGIN
    RETURN (SELECT _utf8_bytes(json_build_object(
                'groups', coalesce(json_agg(alike), '[]'),
                'held', ARRAY(SELECT worker_id FROM _slots_in(firsts, lasts) WHERE lease_id = holder))::text)
            FROM (SELECT kind COLLATE "POSIX" AS kind, scope, requires, target, suspended, json_agg(id) AS ids,
                         json_agg(w.xmin::text::bigint) AS versions, json_agg(key) AS keys, json_agg(weight) AS weights
                  FROM unnest(firsts, lasts) AS span (first, last) JOIN worker w ON id BETWEEN first AND last
                  WHERE _is_eligible(own.kinds, own.scope, '{}', kind, scope, '{}')
                  -- The index on the kind has another collation, so the planner cannot think of walking it for its order.
                  GROUP BY scope, kind COLLATE "POSIX", requires, target, suspended) alike);
END $$;

-- The end of the next span of `most` rows above `after`, or NULL if fewer are left.
CREATE OR REPLACE FUNCTION _span_end(after bigint, most bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    RETURN (SELECT id FROM worker WHERE id > after ORDER BY id OFFSET most - 1 LIMIT 1);
END $$;

-- What a replica compares with its memory, for the next span of rows above `after`: those that it is eligible
-- for, each with the transaction that wrote it; its claims; and whether a wake or mail waits for one of those.
CREATE OR REPLACE FUNCTION _audit(
    holder bigint, after bigint, most_rows bigint, with_rows boolean,
    OUT span_end bigint, OUT ids bigint[], OUT versions xid[], OUT held bigint[], OUT tokens bigint[], OUT has_requests boolean
) LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    own lease := (SELECT l FROM lease l WHERE l.id = holder);
    -- It does not look through a longer backlog of wakes, and just says yes.
    most CONSTANT integer := 10000;
    last_id bigint;
BEGIN
    span_end := _span_end(after, most_rows);
    last_id := coalesce(span_end, 9223372036854775807);
    SELECT array_agg(id), array_agg(xmin) INTO ids, versions FROM worker
    WHERE with_rows AND id BETWEEN after + 1 AND last_id AND _is_eligible(own.kinds, own.scope, own.labels, kind, scope, requires);
    SELECT array_agg(worker_id), array_agg(token) INTO held, tokens FROM slot
    WHERE worker_id BETWEEN after + 1 AND last_id AND lease_id = holder;
    SELECT count(*) = most OR bool_or(worker_id IN (SELECT unnest(held))) IS TRUE INTO has_requests
    FROM (SELECT * FROM _woken_rows() WHERE worker_id BETWEEN after + 1 AND last_id LIMIT most) requests;
    -- Delayed mail and keys are in the same index. If there are many, each mailbox is looked up instead.
    SELECT CASE WHEN count(*) < most THEN bool_or(state = 'waiting' AND worker_id IN (SELECT unnest(held))) IS TRUE
                ELSE EXISTS (SELECT FROM unnest(held) AS mailbox WHERE _has_waiting_mail(mailbox)) END OR has_requests INTO has_requests
    FROM (SELECT worker_id, state FROM stored_mail WHERE worker_id BETWEEN after + 1 AND last_id LIMIT most) mail;
END $$;
