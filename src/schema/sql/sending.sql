-- Putting mail in a mailbox, and the limits on that. Senders take no lock.

-- The most mail that may wait for one row.
CREATE OR REPLACE FUNCTION _mailbox_limit() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 10000;

CREATE OR REPLACE FUNCTION _is_too_long(value jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN octet_length(value::text) > 1048576;

CREATE OR REPLACE FUNCTION _room_for_mail(of_row bigint) RETURNS bigint LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN _mailbox_limit() - (SELECT count(*) FROM stored_mail WHERE worker_id = of_row AND state = 'waiting');
END $$;

-- Puts mail in a row's mailbox, and returns its id, or NULL if the mailbox is full.
--
-- Mail is delivered in the order of its ids. An id is built as a row's is, so that it is never
-- given out twice. It is also above every id in the mailbox, even if the clock was set back.
--
-- Counting a long mailbox is slow, so it is done seldom. All mail draws from one sequence, so a
-- mailbox that had room for n cannot be full until that has moved on by n. Its last mail says when.
CREATE OR REPLACE FUNCTION _store_mail(of_row bigint, new_body jsonb, from_asker bigint, new_deadline timestamptz)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    millisecond CONSTANT bigint := 1048576;
    drawn CONSTANT bigint := nextval('mail_id');
    new_id bigint := _clock_micros() / 1000 * millisecond + drawn % millisecond;
    highest bigint;
    room bigint;
BEGIN
    SELECT id, recount_at - drawn INTO highest, room
    FROM stored_mail WHERE worker_id = of_row AND state = 'waiting' ORDER BY id DESC LIMIT 1;
    IF NOT FOUND THEN
        room := _mailbox_limit();
    -- A move to another server may have taken the sequence back.
    ELSIF room NOT BETWEEN 1 AND _mailbox_limit() THEN
        room := _room_for_mail(of_row);
    END IF;
    IF room <= 0 THEN
        RETURN NULL;
    ELSIF new_id <= highest THEN
        new_id := new_id + ((highest - new_id) / millisecond + 1) * millisecond;
    END IF;
    WITH stored AS (
        INSERT INTO stored_mail (worker_id, id, asker, deadline, recount_at, body)
        VALUES (of_row, new_id, from_asker, new_deadline, drawn + room, new_body)
    )
    INSERT INTO change (what, ids) VALUES (CASE WHEN from_asker IS NULL THEN 'mail' ELSE 'ask' END, ARRAY[of_row, new_id]);
    RETURN new_id;
END $$;

CREATE OR REPLACE FUNCTION _refuse_full_mailbox(kind text, key text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RAISE 'pgfleet: the mailbox of kind % with key % is full, at % messages; see whether the row is suspended, unserved or failing',
        to_json(kind), to_json(key), _mailbox_limit() USING ERRCODE = 'PF004';
END $$;

CREATE OR REPLACE FUNCTION tell(kind text, key text, body jsonb) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    recipient record;
    new_id bigint;
BEGIN
    SELECT w.id, w.target INTO recipient FROM worker w
    WHERE w.kind = tell.kind COLLATE "C" AND w.key = tell.key COLLATE "C" AND w.kind <> 'pgfleet.manager';
    IF NOT FOUND THEN
        PERFORM _refuse_unknown_row(kind, key);
    ELSIF recipient.target IS NULL THEN
        RAISE 'pgfleet: the row of kind % with key % has no limit, and so takes no mail; give it a target', to_json(kind), to_json(key)
            USING ERRCODE = 'object_not_in_prerequisite_state';
    ELSIF body IS NULL THEN
        RAISE 'pgfleet: the body of mail cannot be NULL; for JSON''s null, write ''null''' USING ERRCODE = 'null_value_not_allowed';
    ELSIF _is_too_long(body) THEN
        RAISE 'pgfleet: the body is % bytes long as Postgres writes it; the limit is 1 MiB', octet_length(body::text)
            USING ERRCODE = 'string_data_right_truncation';
    END IF;
    new_id := _store_mail(recipient.id, body, NULL, NULL);
    IF new_id IS NULL THEN
        PERFORM _refuse_full_mailbox(kind, key);
    END IF;
    RETURN new_id;
END $$;
COMMENT ON FUNCTION tell IS 'Sends mail to a row''s worker once this transaction commits. Returns the mail''s id.';
