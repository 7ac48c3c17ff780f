-- The calls with which a fleet sends mail and gets its replies. As an asker, it is known by a random id.
--
-- These functions run as their owner and every role may call them, so they check the caller
-- themselves: whoever may call `tell` may call them.

CREATE OR REPLACE FUNCTION _require_sender() RETURNS void LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF NOT has_function_privilege(_caller(), 'tell'::regproc, 'EXECUTE') THEN
        RAISE 'pgfleet: permission denied; to send mail, a role needs EXECUTE on the function tell' USING ERRCODE = 'insufficient_privilege';
    END IF;
END $$;

-- Stores mail that is due at once and is no timer, in one statement. An idempotency key that is known raises unique_violation.
CREATE OR REPLACE FUNCTION _store_batch(
    from_asker bigint, kinds text[], keys text[], bodies jsonb[], deadlines timestamptz[], new_keys text[], traceparents text[],
    OUT row_ids bigint[], OUT mail_ids bigint[], OUT problems text[]
) LANGUAGE plpgsql AS $$
DECLARE
    clock CONSTANT bigint := _row_id_from(0);
    next_draw CONSTANT bigint := coalesce(pg_sequence_last_value('mail_id'), 0) + 1;
    mail record;
    mailbox bigint;
    room bigint;
    highest bigint;
    previous bigint;
    followed bigint[];
BEGIN
    row_ids := array_fill(NULL::bigint, ARRAY[cardinality(kinds)]);
    mail_ids := row_ids;
    followed := row_ids;
    problems := row_ids::text[];
    FOR mail IN
        SELECT place::integer, new_key, w.id, e.*,
               _mail_problem(w.id, w.kind, scope, requires, target, suspended, deadline IS NOT NULL, _is_too_long(body)) AS problem
        FROM unnest(kinds, keys, bodies, deadlines, new_keys) WITH ORDINALITY AS named (kind, key, body, deadline, new_key, place)
        LEFT JOIN LATERAL (SELECT id, kind, scope, requires, target, suspended FROM worker WHERE kind = named.kind AND key = named.key OFFSET 0) w ON true,
        _mailbox_end(w.id, 'waiting', clock, next_draw) e
        ORDER BY id, place
    LOOP
        IF mail.problem IS NULL AND mail.id IS DISTINCT FROM mailbox THEN
            mailbox := mail.id;
            highest := mail.highest;
            previous := NULL;
            room := _room_at_least(cardinality(kinds), mailbox, 'waiting', next_draw, mail.recount_at);
        END IF;
        IF mail.problem IS NOT NULL OR room <= 0 THEN
            -- It may be a repeat, which gets its first answer whatever has become of its row.
            IF mail.new_key IS NOT NULL THEN
                RAISE unique_violation;
            END IF;
            problems[mail.place] := CASE WHEN mail.id IS NULL AND _live_or_retired_id(kinds[mail.place], keys[mail.place]) IS NOT NULL THEN 'retired'
                                         ELSE coalesce(mail.problem, 'full') END;
            CONTINUE;
        END IF;
        highest := _mail_id(clock, nextval('mail_id'), highest);
        room := room - 1;
        row_ids[mail.place] := mailbox;
        mail_ids[mail.place] := highest;
        followed[mail.place] := previous;
        previous := highest;
    END LOOP;
    WITH stored AS (
        INSERT INTO stored_mail (worker_id, id, asker, deadline, body, follows, idempotency_key, fingerprint, traceparent)
        SELECT row_id, id, CASE WHEN deadline IS NOT NULL THEN from_asker END, deadline, body, follows, new_key,
               _fingerprint(new_key, body, deadline IS NOT NULL, NULL), traceparent
        FROM unnest(row_ids, mail_ids, deadlines, bodies, followed, new_keys, traceparents)
            AS accepted (row_id, id, deadline, body, follows, new_key, traceparent)
        WHERE id IS NOT NULL
    )
    INSERT INTO change (what, ids)
    SELECT CASE WHEN array_remove(deadlines, NULL) = '{}' THEN 'mail' ELSE 'ask' END, array_remove(row_ids || mail_ids, NULL)
    WHERE array_remove(mail_ids, NULL) <> '{}';
END $$;

-- Stores a fleet's tells and asks. An ask has a time-out, and delayed mail a time or a delay, all in microseconds.
-- For each, the arrays have the ids of its row and its mail, or else why it was not stored.
--
-- An app's open transaction may have a timer, a key or a row on demand locked. This does not wait for that: the
-- mail is `busy`, as is all later mail to its row, and the fleet sends it again.
CREATE OR REPLACE FUNCTION _send_mail(
    from_asker bigint, kinds text[], keys text[], bodies jsonb[], timeouts bigint[], due_times bigint[] DEFAULT NULL,
    delays bigint[] DEFAULT NULL, timers text[] DEFAULT NULL, new_keys text[] DEFAULT NULL, traceparents text[] DEFAULT NULL,
    OUT row_ids bigint[], OUT mail_ids bigint[], OUT problems text[]
) LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '2ms' AS $$
DECLARE
    deadlines timestamptz[];
    is_on_demand boolean;
    mail record;
    stored record;
    problem text;
    busy_row text[];
BEGIN
    SELECT ARRAY(SELECT statement_timestamp() + timeout * interval '1 microsecond' FROM unnest(timeouts) AS timeout),
           EXISTS (SELECT FROM on_demand_kind WHERE kind = ANY (kinds))
    INTO deadlines, is_on_demand FROM _require_sender(), _commit_durably();
    IF num_nonnulls(due_times, delays, timers) = 0 THEN
        BEGIN
            IF is_on_demand THEN
                PERFORM _summon_rows(kinds, keys);
            END IF;
            stored := _store_batch(from_asker, kinds, keys, bodies, deadlines, new_keys, traceparents);
            row_ids := stored.row_ids;
            mail_ids := stored.mail_ids;
            problems := stored.problems;
            RETURN;
        EXCEPTION WHEN unique_violation OR lock_not_available THEN
            NULL;
        END;
    END IF;

    row_ids := array_fill(NULL::bigint, ARRAY[cardinality(kinds)]);
    mail_ids := row_ids;
    problems := row_ids::text[];
    FOR mail IN
        SELECT * FROM unnest(kinds, keys, bodies, deadlines, due_times, delays, timers, new_keys, traceparents)
            WITH ORDINALITY AS named (kind, key, body, deadline, due, delay, timer, new_key, traceparent, place)
        ORDER BY kind COLLATE "C", key COLLATE "C", place
    LOOP
        BEGIN
            IF ARRAY[mail.kind, mail.key] = busy_row THEN
                RAISE lock_not_available;
            END IF;
            stored := _send_one(mail.kind, mail.key, mail.body, CASE WHEN mail.deadline IS NOT NULL THEN from_asker END, mail.deadline,
                                _due_time(mail.due, mail.delay), mail.timer, mail.new_key, mail.traceparent);
            row_ids[mail.place] := stored.row_id;
            mail_ids[mail.place] := stored.mail_id;
        EXCEPTION WHEN lock_not_available THEN
            busy_row := ARRAY[mail.kind, mail.key];
            problems[mail.place] := 'busy';
        WHEN OTHERS THEN
            GET STACKED DIAGNOSTICS problem = CONSTRAINT_NAME;
            IF NOT starts_with(SQLERRM, 'pgfleet: ') OR problem = '' THEN
                RAISE;
            END IF;
            problems[mail.place] := problem;
        END;
    END LOOP;
END $$;

-- Takes an ask out of its mailbox. It is kept for an hour more, for a worker that has taken it.
CREATE OR REPLACE FUNCTION _lapse_asks(places tid[]) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE stored_mail SET state = 'lapsed', deadline = now() + interval '1 hour', body = 'null' WHERE ctid = ANY (places);
END $$;

-- One that has been repeated, or that a worker's transaction is answering just now, is passed over.
CREATE OR REPLACE FUNCTION _withdraw_asks(from_asker bigint, row_ids bigint[], mail_ids bigint[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _require_sender();
    PERFORM _lapse_asks(ARRAY(
        SELECT m.ctid FROM unnest(row_ids, mail_ids) AS asked (row_id, mail_id),
        LATERAL (SELECT ctid FROM stored_mail
                 WHERE worker_id = asked.row_id AND state = 'waiting' AND id = asked.mail_id AND asker = from_asker AND repeat_ids IS NULL
                 FOR UPDATE SKIP LOCKED) m));
END $$;

-- Deletes the replies to the asks that have ended, and returns some of those whose ids are in these spans.
-- A reply stays until then, as this answer may be lost on its way.
CREATE OR REPLACE FUNCTION _collect_replies(of_asker bigint, firsts bigint[], lasts bigint[], ended bigint[])
RETURNS TABLE (mail_id bigint, is_refusal boolean, text_bytes bytea, may_have_more boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    replies_left integer := 500;
    bytes_left bigint := 4194304;
    found_reply record;
BEGIN
    PERFORM _require_sender();
    IF ended <> '{}' THEN
        -- If a crash undoes a deletion, the sweep repeats it.
        PERFORM set_config('synchronous_commit', 'off', true);
        DELETE FROM ask_reply WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM ask_reply WHERE asker = of_asker AND id = one) FROM unnest(ended) AS one));
    END IF;
    FOR found_reply IN
        SELECT r.* FROM unnest(firsts, lasts) AS span (first, last),
        LATERAL (SELECT id, refusal, reply FROM ask_reply WHERE asker = of_asker AND id BETWEEN first AND last OFFSET 0) r
    LOOP
        mail_id := found_reply.id;
        is_refusal := found_reply.refusal IS NOT NULL;
        text_bytes := _utf8_bytes(coalesce(found_reply.refusal, found_reply.reply::text));
        replies_left := replies_left - 1;
        bytes_left := bytes_left - octet_length(text_bytes);
        may_have_more := replies_left = 0 OR bytes_left <= 0;
        RETURN NEXT;
        EXIT WHEN may_have_more;
    END LOOP;
END $$;

-- Sweeps one batch of the asks, replies, keys and counts whose deadlines were before `due`. Returns whether more may be left.
CREATE OR REPLACE FUNCTION _sweep_asks(due timestamptz, most integer) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    -- A body or a reply takes time to delete in step with its size on disk.
    bytes_left bigint := 33554432;
    overdue record;
    expired tid[];
    forgotten tid[];
    replies tid[];
    firing_keys tid[];
BEGIN
    FOR overdue IN
        SELECT * FROM (SELECT ctid, state, pg_column_size(body) AS bytes FROM stored_mail WHERE deadline < due FOR UPDATE SKIP LOCKED) mail
        UNION ALL
        SELECT * FROM (SELECT ctid, 'reply', coalesce(pg_column_size(reply), 0) FROM ask_reply WHERE deadline < due FOR UPDATE SKIP LOCKED) reply
    LOOP
        CASE overdue.state
        WHEN 'waiting' THEN expired := expired || overdue.ctid;
        WHEN 'reply' THEN replies := replies || overdue.ctid;
        WHEN 'requested' THEN firing_keys := firing_keys || overdue.ctid;
        ELSE forgotten := forgotten || overdue.ctid;
        END CASE;
        most := most - 1;
        bytes_left := bytes_left - overdue.bytes;
        EXIT WHEN most = 0 OR bytes_left <= 0;
    END LOOP;
    PERFORM _lapse_asks(expired), _review_firing_keys(firing_keys);
    DELETE FROM stored_mail WHERE ctid = ANY (forgotten);
    DELETE FROM ask_reply WHERE ctid = ANY (replies);
    RETURN most = 0 OR bytes_left <= 0;
END $$;
