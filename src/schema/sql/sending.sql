-- Putting mail in a mailbox, and the limits on that. Senders take no lock.

-- The most mail that may wait for one row.
CREATE OR REPLACE FUNCTION _mailbox_limit() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 10000;

CREATE OR REPLACE FUNCTION _is_too_long(value jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN octet_length(value::text) > 1048576;

CREATE OR REPLACE FUNCTION _room_for_mail(of_row bigint) RETURNS bigint LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN _mailbox_limit() - (SELECT count(*) FROM stored_mail
                               WHERE worker_id = of_row AND state = 'waiting' AND (deadline <= statement_timestamp()) IS NOT TRUE);
END $$;

CREATE OR REPLACE FUNCTION _is_still_full(of_row bigint, drawn bigint) RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT counted.sent_at BETWEEN statement_timestamp() - interval '2 seconds' AND statement_timestamp()
                   AND (SELECT (deadline <= statement_timestamp()) IS NOT TRUE FROM stored_mail
                        WHERE worker_id = of_row AND state = 'waiting' AND id = -counted.recount_at)
            FROM stored_mail counted WHERE worker_id = of_row AND state = 'counted' AND id <= drawn ORDER BY id DESC LIMIT 1);
END $$;

-- How many more mails fit in a mailbox, or a lower number that is at least `needed`. `drawn` is at most the caller's
-- number from the sequence `mail_id`, and `recount_at` is from `_mailbox_end`.
--
-- Counting is slow if the mailbox is long, or if an open snapshot keeps its answered mail. All mail draws
-- from one sequence, so a mailbox that had room for n cannot be full until that has moved on by n. A row with the
-- state `counted` says when that is. It is written for a mailbox that is long or busy, and now and then for any other.
--
-- For a full mailbox, `recount_at` is minus the id of its first mail. It counts as full while that waits, for 2 s at most.
CREATE OR REPLACE FUNCTION _room_at_least(needed bigint, of_row bigint, drawn bigint, recount_at bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    room bigint;
BEGIN
    IF recount_at - drawn >= needed THEN
        RETURN recount_at - drawn;
    ELSIF recount_at < 0 THEN
        IF _is_still_full(of_row, drawn) THEN
            RETURN 0;
        END IF;
    END IF;
    room := _room_for_mail(of_row);
    IF room <= 0 OR room > needed AND (room < _mailbox_limit() - 100 OR drawn < recount_at + 100 OR hashint8(drawn) % 32 = 0) THEN
        INSERT INTO stored_mail (worker_id, state, id, deadline, body, recount_at)
        VALUES (of_row, 'counted', nextval('mail_id'), now() + interval '10 minutes', 'null',
                CASE WHEN room > 0 THEN drawn + room ELSE coalesce(-(
                    SELECT min(id) FROM stored_mail
                    WHERE worker_id = of_row AND state = 'waiting' AND (deadline <= statement_timestamp()) IS NOT TRUE), 0) END)
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN room;
END $$;

-- Mail is delivered in the order of its ids. An id is built as a row's is, from the millisecond and `drawn`, so that it
-- is never given out twice. It is also above `highest`, even if the clock was set back.
CREATE OR REPLACE FUNCTION _mail_id(clock bigint, drawn bigint, highest bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN clock + drawn % 1048576 + greatest((highest - clock - drawn % 1048576 + 1048576) / 1048576, 0) * 1048576;

-- What a sender needs to know of a mailbox. `clock` is the lowest id of this millisecond.
CREATE OR REPLACE FUNCTION _mailbox_end(of_row bigint, clock bigint, drawn bigint) RETURNS TABLE (highest bigint, recount_at bigint)
LANGUAGE sql STABLE AS $$
    SELECT (SELECT id FROM stored_mail WHERE worker_id = of_row AND state = 'waiting' AND id >= clock ORDER BY id DESC LIMIT 1),
           (SELECT recount_at FROM stored_mail
            WHERE worker_id = of_row AND state = 'counted' AND id BETWEEN drawn - 2 * _mailbox_limit() AND drawn ORDER BY id DESC LIMIT 1)
$$;

-- Puts one mail in a row's mailbox, and returns its id, or NULL if the mailbox is full.
-- An app's `tell` that waits out a migration goes on to call this, so its parameters must stay.
CREATE OR REPLACE FUNCTION _store_mail(of_row bigint, new_body jsonb, from_asker bigint, new_deadline timestamptz)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    clock CONSTANT bigint := _row_id_from(0);
    drawn CONSTANT bigint := nextval('mail_id');
    -- The lowest id that this transaction has drawn.
    lowest bigint := nullif(current_setting('pgfleet.lowest_mail', true), '');
    new_id bigint;
BEGIN
    SELECT _mail_id(clock, drawn, highest) INTO new_id FROM _mailbox_end(of_row, clock, drawn)
    WHERE _room_at_least(1, of_row, drawn, recount_at) > 0;
    IF FOUND THEN
        WITH stored AS (
            INSERT INTO stored_mail (worker_id, id, asker, deadline, body, follows)
            VALUES (of_row, new_id, from_asker, new_deadline, new_body, (
                SELECT id FROM stored_mail WHERE lowest IS NOT NULL AND worker_id = of_row AND state = 'waiting' AND id >= lowest AND sent_at = now()
                ORDER BY id DESC LIMIT 1))
        )
        INSERT INTO change (what, ids) VALUES ('mail', ARRAY[of_row, new_id]);
        lowest := set_config('pgfleet.lowest_mail', least(lowest, new_id)::text, true);
    END IF;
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
