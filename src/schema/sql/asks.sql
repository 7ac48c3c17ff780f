-- The asker's side of mail. An asker is one running fleet, known by a random id.
--
-- These functions run as their owner and every role may call them, so they check the caller
-- themselves: whoever may call `tell` may ask.

CREATE OR REPLACE FUNCTION _require_sender() RETURNS void LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF NOT has_function_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user),
                                  'tell(text, text, jsonb)'::regprocedure, 'EXECUTE') THEN
        RAISE 'pgfleet: permission denied; to ask, a role needs EXECUTE on the function tell' USING ERRCODE = 'insufficient_privilege';
    END IF;
END $$;

-- Stores asks, with their time-outs in microseconds. It returns one row for each: the ids of its row
-- and its mail, or else why it was not stored.
CREATE OR REPLACE FUNCTION _send_asks(from_asker bigint, kinds text[], keys text[], bodies text[], timeouts bigint[])
RETURNS TABLE (row_id bigint, mail_id bigint, problem text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    body jsonb;
BEGIN
    PERFORM _require_sender(), _commit_durably();
    FOR place IN 1..cardinality(kinds) LOOP
        body := bodies[place]::jsonb;
        mail_id := NULL;
        SELECT w.id,
               CASE WHEN w.target IS NULL THEN 'no_limit'
                    WHEN _is_too_long(body) THEN 'too_long'
                    WHEN w.suspended THEN 'suspended'
                    WHEN w.target = 0 THEN 'unserved'
                    -- A holder that drains may still answer, or the next one will.
                    WHEN (SELECT _is_live(l) FROM lease l WHERE l.id = (SELECT lease_id FROM slot WHERE worker_id = w.id AND slot = 0)) THEN NULL
                    WHEN NOT EXISTS (SELECT FROM lease l WHERE _is_live(l) AND NOT _is_draining(l)
                                       AND _is_eligible(l.kinds, l.scope, l.labels, w.kind, w.scope, w.requires)) THEN 'unserved' END
        INTO row_id, problem
        FROM worker w WHERE w.kind = kinds[place] AND w.key = keys[place] AND w.kind <> 'pgfleet.manager';
        IF NOT FOUND THEN
            problem := 'no_row';
        ELSIF problem IS NULL THEN
            mail_id := _store_mail(row_id, body, from_asker, statement_timestamp() + timeouts[place] * interval '1 microsecond');
            problem := CASE WHEN mail_id IS NULL THEN 'full' END;
        END IF;
        RETURN NEXT;
    END LOOP;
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

-- Deletes the replies that the asker has received, and returns some of its others. A reply stays
-- until then, as this answer may be lost on its way.
CREATE OR REPLACE FUNCTION _collect_replies(of_asker bigint, received bigint[])
RETURNS TABLE (mail_id bigint, is_refusal boolean, text_bytes bytea, may_have_more boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    replies_left integer := 500;
    bytes_left bigint := 4194304;
    found_reply record;
BEGIN
    PERFORM _require_sender();
    IF received <> '{}' THEN
        -- If a crash undoes this, the sweep deletes them.
        PERFORM set_config('synchronous_commit', 'off', true);
        DELETE FROM ask_reply WHERE asker = of_asker AND id = ANY (received);
    END IF;
    FOR found_reply IN SELECT id, refusal, reply FROM ask_reply WHERE asker = of_asker ORDER BY id LIMIT replies_left LOOP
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

-- Sweeps one batch of the asks and replies whose deadlines were before `due`. Returns whether more may be left.
CREATE OR REPLACE FUNCTION _sweep_asks(due timestamptz, most integer) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    expired tid[];
    forgotten tid[];
    replies bigint;
BEGIN
    SELECT array_agg(ctid) FILTER (WHERE state = 'waiting'), array_agg(ctid) FILTER (WHERE state = 'lapsed') INTO expired, forgotten
    FROM (SELECT ctid, state FROM stored_mail WHERE deadline < due LIMIT most FOR UPDATE SKIP LOCKED) page;
    PERFORM _lapse_asks(expired);
    DELETE FROM stored_mail WHERE ctid = ANY (forgotten);
    DELETE FROM ask_reply WHERE ctid = ANY (ARRAY(SELECT ctid FROM ask_reply WHERE deadline < due LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS replies = ROW_COUNT;
    RETURN replies = most OR cardinality(expired || forgotten) IS NOT DISTINCT FROM most;
END $$;
