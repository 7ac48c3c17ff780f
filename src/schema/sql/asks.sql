-- The calls with which a fleet sends mail and gets its replies. As an asker, it is known by a random id.
--
-- These functions run as their owner and every role may call them, so they check the caller
-- themselves: whoever may call `tell` may call them.

CREATE OR REPLACE FUNCTION _require_sender() RETURNS void LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF NOT has_function_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user),
                                  'tell(text, text, jsonb)'::regprocedure, 'EXECUTE') THEN
        RAISE 'pgfleet: permission denied; to send mail, a role needs EXECUTE on the function tell' USING ERRCODE = 'insufficient_privilege';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION _could_be_claimed(of_kind text, in_scope text, requires jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM lease l WHERE _is_live(l) AND NOT _is_draining(l)
                     AND _is_eligible(l.kinds, l.scope, l.labels, of_kind, in_scope, requires));
END $$;

-- Stores a fleet's tells and asks. An ask has a time-out in microseconds. For each, the arrays have the ids of
-- its row and its mail, or else why it was not stored.
--
-- Asks do not wait for the disk, as nobody is told that they are stored. The commit of an answer flushes
-- its ask too, and `_collect_replies` flushes those that take longer.
CREATE OR REPLACE FUNCTION _send_mail(
    from_asker bigint, kinds text[], keys text[], bodies jsonb[], timeouts bigint[],
    OUT row_ids bigint[], OUT mail_ids bigint[], OUT problems text[]
) LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    clock CONSTANT bigint := _row_id_from(0);
    next_draw CONSTANT bigint := coalesce(pg_sequence_last_value('mail_id'), 0) + 1;
    mail record;
    problem text;
    mailbox bigint;
    room bigint;
    highest bigint;
    previous bigint;
    followed bigint[];
BEGIN
    PERFORM _require_sender(),
            CASE WHEN array_position(timeouts, NULL) IS NULL THEN set_config('synchronous_commit', 'off', true) ELSE _commit_durably() END;
    row_ids := array_fill(NULL::bigint, ARRAY[cardinality(kinds)]);
    mail_ids := row_ids;
    followed := row_ids;
    problems := row_ids::text[];
    FOR mail IN
        SELECT place::integer, timeout IS NOT NULL AS is_ask, _is_too_long(body) AS is_too_long, w.*, e.*,
               (SELECT _is_live(l) FROM lease l WHERE l.id = (SELECT lease_id FROM slot WHERE worker_id = w.id AND slot = 0)) AS is_held
        FROM unnest(kinds, keys, bodies, timeouts) WITH ORDINALITY AS named (kind, key, body, timeout, place)
        LEFT JOIN LATERAL (SELECT id, kind, scope, requires, target, suspended FROM worker
                           WHERE kind = named.kind AND key = named.key AND kind <> 'pgfleet.manager' OFFSET 0) w ON true,
        _mailbox_end(w.id, clock, next_draw) e
        ORDER BY w.id, place
    LOOP
        problem := CASE
            WHEN mail.id IS NULL THEN 'no_row'
            WHEN mail.target IS NULL THEN 'no_limit'
            WHEN mail.is_too_long THEN 'too_long'
            WHEN mail.is_ask AND mail.suspended THEN 'suspended'
            -- A holder that drains may still answer, or the next one will.
            WHEN mail.is_ask AND (mail.target = 0 OR mail.is_held IS NOT TRUE AND NOT _could_be_claimed(mail.kind, mail.scope, mail.requires))
                THEN 'unserved' END;
        IF problem IS NULL AND mail.id IS DISTINCT FROM mailbox THEN
            mailbox := mail.id;
            highest := mail.highest;
            previous := NULL;
            room := _room_at_least(cardinality(kinds), mailbox, next_draw, mail.recount_at);
        END IF;
        IF problem IS NOT NULL OR room <= 0 THEN
            problems[mail.place] := coalesce(problem, 'full');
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
        INSERT INTO stored_mail (worker_id, id, asker, deadline, body, follows)
        SELECT row_id, id, CASE WHEN timeout IS NOT NULL THEN from_asker END, statement_timestamp() + timeout * interval '1 microsecond', body, follows
        FROM unnest(row_ids, mail_ids, timeouts, bodies, followed) AS accepted (row_id, id, timeout, body, follows) WHERE id IS NOT NULL
    )
    INSERT INTO change (what, ids)
    SELECT CASE WHEN array_remove(timeouts, NULL) = '{}' THEN 'mail' ELSE 'ask' END, array_remove(row_ids || mail_ids, NULL)
    WHERE array_remove(mail_ids, NULL) <> '{}';
END $$;

-- Takes an ask out of its mailbox. It is kept for an hour more, for a worker that has taken it.
CREATE OR REPLACE FUNCTION _lapse_asks(places tid[]) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE stored_mail SET state = 'lapsed', deadline = now() + interval '1 hour', body = 'null' WHERE ctid = ANY (places);
END $$;

-- One that a worker's transaction is answering just now is passed over.
CREATE OR REPLACE FUNCTION _withdraw_asks(from_asker bigint, row_ids bigint[], mail_ids bigint[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _require_sender();
    PERFORM _lapse_asks(ARRAY(
        SELECT m.ctid FROM unnest(row_ids, mail_ids) AS asked (row_id, mail_id),
        LATERAL (SELECT ctid FROM stored_mail
                 WHERE worker_id = asked.row_id AND state = 'waiting' AND id = asked.mail_id AND asker = from_asker
                 FOR UPDATE SKIP LOCKED) m));
END $$;

-- Deletes the replies to the asks that have ended, and returns some of those whose ids are in these spans.
-- A reply stays until then, as this answer may be lost on its way. With `flush`, every earlier commit is made durable.
CREATE OR REPLACE FUNCTION _collect_replies(of_asker bigint, firsts bigint[], lasts bigint[], ended bigint[], flush boolean)
RETURNS TABLE (mail_id bigint, is_refusal boolean, text_bytes bytea, may_have_more boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    replies_left integer := 500;
    bytes_left bigint := 4194304;
    found_reply record;
BEGIN
    PERFORM _require_sender();
    IF flush OR ended <> '{}' THEN
        -- If a crash undoes a deletion, the sweep repeats it.
        PERFORM CASE WHEN flush THEN _commit_durably() ELSE set_config('synchronous_commit', 'off', true) END;
        -- A commit waits for the disk only if it has written something.
        INSERT INTO ask_reply (asker, id, deadline) SELECT of_asker, 0, now() WHERE flush ON CONFLICT DO NOTHING;
        DELETE FROM ask_reply WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM ask_reply WHERE asker = of_asker AND id = one) FROM unnest(ended || 0::bigint) AS one));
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

-- Sweeps one batch of the asks, replies and counts whose deadlines were before `due`. Returns whether more may be left.
CREATE OR REPLACE FUNCTION _sweep_asks(due timestamptz, most integer) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    -- A body or a reply takes time to delete in step with its size on disk.
    bytes_left bigint := 33554432;
    overdue record;
    expired tid[];
    forgotten tid[];
    replies tid[];
BEGIN
    FOR overdue IN
        SELECT * FROM (SELECT ctid, state, pg_column_size(body) AS bytes FROM stored_mail WHERE deadline < due FOR UPDATE SKIP LOCKED) mail
        UNION ALL
        SELECT * FROM (SELECT ctid, 'reply', coalesce(pg_column_size(reply), 0) FROM ask_reply WHERE deadline < due FOR UPDATE SKIP LOCKED) reply
    LOOP
        CASE overdue.state
        WHEN 'waiting' THEN expired := expired || overdue.ctid;
        WHEN 'reply' THEN replies := replies || overdue.ctid;
        ELSE forgotten := forgotten || overdue.ctid;
        END CASE;
        most := most - 1;
        bytes_left := bytes_left - overdue.bytes;
        EXIT WHEN most = 0 OR bytes_left <= 0;
    END LOOP;
    PERFORM _lapse_asks(expired);
    DELETE FROM stored_mail WHERE ctid = ANY (forgotten);
    DELETE FROM ask_reply WHERE ctid = ANY (replies);
    RETURN most = 0 OR bytes_left <= 0;
END $$;
