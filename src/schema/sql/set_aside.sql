-- What an operator can do with mail: set it aside, send it again, and drop it.

-- The id of a row that must exist, or be retired.
CREATE OR REPLACE FUNCTION _mailbox_id(kind text, key text) RETURNS bigint LANGUAGE sql STABLE
RETURN coalesce(_live_or_retired_id(kind, key), _row_id(kind, key));

-- An id often comes from a subquery, and one that found nothing must not stand for all mail.
CREATE OR REPLACE FUNCTION _require_mail_id(id bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF id IS NULL THEN
        RAISE 'pgfleet: the mail''s id is NULL; leave that argument out to change all of the row''s set-aside mail'
            USING ERRCODE = 'null_value_not_allowed';
    END IF;
    RETURN id;
END $$;

-- A cursor's copy also goes by the id of its table row.
CREATE OR REPLACE FUNCTION _mail_id_of(of_row bigint, given bigint) RETURNS bigint LANGUAGE sql STABLE
RETURN coalesce((SELECT min(id) FROM stored_mail WHERE worker_id = of_row AND state IN ('set_aside', 'waiting')
                   AND CASE WHEN lane IS NOT NULL THEN body ->> 'id' = given::text END), _require_mail_id(given));

CREATE OR REPLACE FUNCTION set_aside_mail(kind text, key text, id bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    mailbox bigint := _mailbox_id(kind, key);
    -- The row's error has the cause, if it is about this id; see actors/src/worker/mail/blame.rs.
    reason CONSTANT text := concat_ws(': ', 'an operator set it aside', (
        SELECT substring(last_error FROM '^(.*); that was ') FROM slot WHERE worker_id = mailbox AND slot = 0 AND last_error LIKE '% ' || $3));
    chosen record;
BEGIN
    SELECT m.ctid, m.state, m.id INTO chosen FROM stored_mail m
    WHERE m.worker_id = mailbox AND m.state IN ('suspect', 'waiting') AND coalesce(m.sent_as, m.id) = $3 LIMIT 1 FOR UPDATE;
    IF NOT FOUND THEN
        RETURN 0;
    ELSIF chosen.state = 'waiting' THEN
        PERFORM _give_up(mailbox, chosen.id, reason);
    ELSE
        -- Only the cursor can move past its row, which it does at the tick that this brings.
        UPDATE stored_mail SET refusal = reason WHERE ctid = chosen.ctid;
        PERFORM _announce_mailbox(mailbox);
    END IF;
    RETURN 1;
END $$;
COMMENT ON FUNCTION set_aside_mail IS 'Sets aside waiting mail, or the table row that a cursor fails on. Returns 1, or 0 if there is none.';

CREATE OR REPLACE FUNCTION _resend_mail(kind text, key text, first_id bigint, last_id bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    mailbox bigint := _mailbox_id(kind, key);
    room bigint := _room_for_mail(mailbox, 'waiting');
    resent bigint;
BEGIN
    -- What has killed its holders gets one more try, if it is named.
    UPDATE stored_mail m SET crashes = 1
    WHERE first_id = last_id AND m.worker_id = mailbox AND m.state IN ('suspect', 'waiting') AND m.crashes > 1 AND coalesce(m.sent_as, m.id) = first_id;
    IF FOUND THEN
        PERFORM _announce_mailbox(mailbox);
        RETURN 1;
    END IF;
    PERFORM _refuse_mail('full', kind, key) WHERE room <= 0;
    UPDATE stored_mail SET state = 'waiting', set_aside_at = NULL, refusal = NULL, failures = 0, crashes = least(crashes, 1)
    WHERE ctid = ANY (ARRAY(
        SELECT m.ctid FROM stored_mail m
        WHERE m.worker_id = mailbox AND m.state = 'set_aside' AND coalesce(m.sent_as, m.id) BETWEEN first_id AND last_id
          AND (m.lane IS NULL OR m.refusal <> _waits_in_lane())
        ORDER BY m.id LIMIT room FOR UPDATE));
    GET DIAGNOSTICS resent = ROW_COUNT;
    PERFORM _advance_lanes(mailbox, _lanes(mailbox));
    IF resent > 0 THEN
        PERFORM _summon_rows(ARRAY[kind], ARRAY[key]);
        -- The next sender must count what has come back.
        DELETE FROM stored_mail m WHERE m.worker_id = mailbox AND m.state = 'counted';
        PERFORM _announce_mailbox(mailbox);
    END IF;
    RETURN resent;
END $$;

CREATE OR REPLACE FUNCTION resend_mail(kind text, key text) RETURNS bigint LANGUAGE sql
RETURN _resend_mail(kind, key, 0, 9223372036854775807);
COMMENT ON FUNCTION resend_mail(text, text) IS 'Puts a row''s set-aside mail back in its mailbox. Returns how many.';

CREATE OR REPLACE FUNCTION resend_mail(kind text, key text, id bigint) RETURNS bigint
LANGUAGE sql SET search_path FROM CURRENT
RETURN (SELECT _resend_mail(kind, key, chosen, chosen) FROM _mail_id_of(_mailbox_id(kind, key), id) AS chosen);
COMMENT ON FUNCTION resend_mail(text, text, bigint) IS 'Puts one set-aside mail back in its mailbox. Returns 1, or 0 if there is none.';

CREATE OR REPLACE FUNCTION drop_mail(kind text, key text) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    mailbox bigint := _mailbox_id(kind, key);
    dropped tid[] := ARRAY(SELECT m.ctid FROM stored_mail m WHERE m.worker_id = mailbox AND m.state = 'set_aside'
                             AND (m.lane IS NULL OR m.refusal <> _waits_in_lane())
                           ORDER BY m.id LIMIT _mailbox_limit() FOR UPDATE);
BEGIN
    PERFORM _discard_mail(dropped);
    PERFORM _advance_lanes(mailbox, _lanes(mailbox));
    RETURN cardinality(dropped);
END $$;
COMMENT ON FUNCTION drop_mail(text, text) IS 'Deletes a row''s set-aside mail, but no copy that only waits behind another. Returns how many.';

CREATE OR REPLACE FUNCTION drop_mail(kind text, key text, id bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    mailbox bigint := _mailbox_id(kind, key);
    mail_id bigint := _mail_id_of(mailbox, id);
    dropped record;
BEGIN
    SELECT m.ctid, m.state, m.lane INTO dropped FROM stored_mail m
    WHERE m.worker_id = mailbox AND m.state IN ('delayed', 'set_aside', 'waiting') AND coalesce(m.sent_as, m.id) = mail_id LIMIT 1 FOR UPDATE;
    IF NOT FOUND THEN
        RETURN 0;
    END IF;
    PERFORM _discard_mail(ARRAY[dropped.ctid]);
    -- Passes may have been failing on it, so the mail behind it gets a tick.
    PERFORM _announce_mailbox(mailbox) WHERE dropped.state = 'waiting';
    PERFORM _advance_lanes(mailbox, ARRAY[dropped.lane]) WHERE dropped.lane IS NOT NULL;
    RETURN 1;
END $$;
COMMENT ON FUNCTION drop_mail(text, text, bigint) IS 'Deletes one mail: waiting, delayed or set aside. Returns 1, or 0 if there is none.';
