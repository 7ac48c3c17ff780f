-- Idempotency keys. A key is stored with its mail, which stays for 24 hours after its answer, in the state `answered`.
--
-- A requested firing's key has a row of its own, which is `requested` until the sweep finds the request gone.

-- What a repeat must have in common with the first message, or NULL if there is no key. The due time is no part
-- of it, since a caller that tries again may work that out anew.
CREATE OR REPLACE FUNCTION _fingerprint(idempotency_key text, body jsonb, is_ask boolean, timer text) RETURNS bytea LANGUAGE sql STABLE
RETURN CASE WHEN idempotency_key IS NOT NULL THEN sha256(convert_to(jsonb_build_array(is_ask, timer, body)::text, 'SQL_ASCII')) END;

CREATE OR REPLACE FUNCTION _key_ends() RETURNS timestamptz LANGUAGE sql VOLATILE RETURN clock_timestamp() + interval '24 hours';

-- Half of an asker's id is enough to address it, and not enough to collect its replies.
CREATE OR REPLACE FUNCTION _notify_askers(askers bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify(current_schema(), 'reply ' || (asker & 4294967295)) FROM (SELECT DISTINCT unnest(askers) AS asker) waiting WHERE _may_notify();
END $$;

-- Returns NULL if the row does not know the key. Otherwise a tell gets the first mail's id, and an ask gets a new
-- id, under which it will find the first ask's reply.
CREATE OR REPLACE FUNCTION _take_repeat(
    of_kind text, of_key text, of_row bigint, new_key text, new_fingerprint bytea, new_body jsonb, from_asker bigint, new_deadline timestamptz
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    most_repeats CONSTANT integer := 1000;
    first stored_mail;
    new_id bigint;
BEGIN
    SELECT * INTO first FROM stored_mail WHERE worker_id = of_row AND idempotency_key = new_key;
    IF first.fingerprint <> new_fingerprint THEN
        PERFORM _refuse_mail('key_reused', of_kind, of_key);
    ELSIF NOT FOUND OR from_asker IS NULL THEN
        RETURN coalesce(first.sent_as, first.id);
    END IF;
    new_id := _row_id_from(nextval('mail_id'));
    IF first.state = 'answered' THEN
        INSERT INTO ask_reply (asker, id, deadline, refusal, reply) VALUES (from_asker, new_id, new_deadline, first.refusal, first.body);
        PERFORM _notify_askers(ARRAY[from_asker]);
        RETURN new_id;
    END IF;
    -- The ask waits for as long as any of its askers does, so one that has lapsed goes back into the mailbox.
    PERFORM _summon_rows(ARRAY[of_kind], ARRAY[of_key]);
    UPDATE stored_mail
    SET state = 'waiting', body = new_body, deadline = greatest(new_deadline, CASE state WHEN 'waiting' THEN deadline END),
        repeat_askers = from_asker || repeat_askers[:most_repeats - 1], repeat_ids = new_id || repeat_ids[:most_repeats - 1]
    WHERE worker_id = of_row AND idempotency_key = new_key AND state <> 'answered';
    IF NOT FOUND THEN
        -- It was answered just now.
        RETURN _take_repeat(of_kind, of_key, of_row, new_key, new_fingerprint, new_body, from_asker, new_deadline);
    END IF;
    INSERT INTO change (what, ids) VALUES ('ask', ARRAY[of_row, first.id]);
    RETURN new_id;
END $$;

-- Deletes mail that will not be answered, but keeps its key.
CREATE OR REPLACE FUNCTION _discard_mail(places tid[]) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE stored_mail SET state = 'answered', deadline = _key_ends(), timer = NULL, body = 'null', refusal = 'an operator dropped it'
    WHERE ctid = ANY (places) AND idempotency_key IS NOT NULL;
    DELETE FROM stored_mail WHERE ctid = ANY (places);
END $$;

-- The time of the firing that was first requested with this key, or NULL.
CREATE OR REPLACE FUNCTION _firing_of_key(of_kind text, of_key text, new_key text) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    of_row CONSTANT bigint := _live_or_retired_id(of_kind, of_key);
BEGIN
    -- No mail has an empty fingerprint.
    IF _take_repeat(of_kind, of_key, of_row, new_key, '', NULL, NULL, NULL) IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT deliver_at FROM stored_mail WHERE worker_id = of_row AND idempotency_key = new_key);
END $$;

-- Whether that time is known, for a role that may fire and cannot read the mail.
CREATE OR REPLACE FUNCTION _has_had_firing_key(of_kind text, of_key text, new_key text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _require_right_to_fire();
    RETURN _firing_of_key(of_kind, of_key, new_key) IS NOT NULL;
END $$;

-- Returns false if another transaction has just committed the same key.
CREATE OR REPLACE FUNCTION _store_firing_key(of_row bigint, new_key text, firing_time timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO stored_mail (worker_id, state, id, deadline, body, deliver_at, idempotency_key, fingerprint)
    VALUES (of_row, 'requested', _row_id_from(nextval('mail_id')), now(), 'null', firing_time, new_key, '') ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- Starts the 24 hours of the keys whose firings have committed. The next round looks at the others again.
CREATE OR REPLACE FUNCTION _review_firing_keys(places tid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE stored_mail m SET (state, deadline) = (
        SELECT CASE count(*) WHEN 0 THEN 'answered' ELSE m.state END, CASE count(*) WHEN 0 THEN _key_ends() ELSE now() END
        FROM fire_request r WHERE r.worker_id = m.worker_id AND r.asked_at = m.deliver_at)
    WHERE ctid = ANY (places);
END $$;
