-- Counting the tries at mail, and giving up on it.
--
-- A holder stores a failed try afterwards. A try that kills it can only be stored beforehand, which it does for
-- mail that was waiting when the row last lost a holder. That goes in the slot, as the pass's own transaction
-- may have a snapshot from before, and could then not answer mail that had been updated.

-- It names no mail, or a holder that has seen that id before would take it for old news.
CREATE OR REPLACE FUNCTION _announce_mailbox(of_row bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO change (what, ids) VALUES ('mail', ARRAY[of_row]);
END $$;

-- How much of a row's mail was set aside after tries at it, up to the most that is without an operator.
CREATE OR REPLACE FUNCTION _count_given_up(of_row bigint) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM (SELECT FROM stored_mail WHERE worker_id = of_row AND state = 'set_aside' AND failures + crashes > 0 LIMIT 100) mail
$$;

-- Sets waiting mail aside, or refuses it if it is an ask. The caller has locked it.
CREATE OR REPLACE FUNCTION _give_up(of_row bigint, of_mail bigint, reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE stored_mail SET state = 'set_aside', set_aside_at = now(), refusal = reason
    WHERE worker_id = of_row AND state = 'waiting' AND id = of_mail AND asker IS NULL;
    PERFORM _close_mails(ARRAY[of_row], ARRAY[of_mail], NULL, ARRAY[reason]) WHERE NOT FOUND;
    PERFORM _announce_mailbox(of_row);
END $$;

-- Each note has a claim's `token`, and either the mail that is `under_way`, or a `mail`, its `failures` and perhaps the
-- `reason` for giving up on it. It returns for each whether it gave up on mail.
CREATE OR REPLACE FUNCTION _note_tries(notes jsonb) RETURNS boolean[]
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    note record;
    of_row bigint;
    is_ask boolean;
    gives_up boolean;
    outcomes boolean[] := '{}';
BEGIN
    FOR note IN SELECT * FROM jsonb_to_recordset(notes) AS n (token bigint, under_way bigint[], mail bigint, failures integer, reason text) LOOP
        gives_up := false;
        IF note.mail IS NULL THEN
            UPDATE slot SET under_way = nullif(note.under_way, '{}') WHERE token = note.token AND lease_id IS NOT NULL;
        ELSE
            of_row := (_held_slot(note.token)).worker_id;
            UPDATE stored_mail SET failures = note.failures
            WHERE ctid = (SELECT ctid FROM stored_mail WHERE worker_id = of_row AND state = 'waiting' AND id = note.mail FOR UPDATE SKIP LOCKED)
            RETURNING asker IS NOT NULL INTO is_ask;
            IF FOUND AND note.reason IS NOT NULL THEN
                gives_up := is_ask OR _count_given_up(of_row) < 100;
                PERFORM _give_up(of_row, note.mail, note.reason) WHERE gives_up;
            END IF;
        END IF;
        outcomes := outcomes || gives_up;
    END LOOP;
    RETURN outcomes;
END $$;

-- Counts a crash for each try that is under way in these slots, if its lease is one of those that died.
-- A second crash counts only for mail that was alone.
CREATE OR REPLACE FUNCTION _count_crashes(places tid[], died bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE stored_mail SET crashes = crashes + 1 WHERE ctid = ANY (ARRAY(
        SELECT m.ctid FROM slot s, unnest(s.under_way) AS tried, unnest('{waiting,suspect}'::text[]) AS box,
        LATERAL (SELECT ctid FROM stored_mail WHERE worker_id = s.worker_id AND state = box AND id = tried
                   AND (crashes = 0 OR cardinality(s.under_way) = 1) FOR UPDATE SKIP LOCKED) m
        WHERE s.ctid = ANY (places) AND s.under_way IS NOT NULL AND s.lease_id = ANY (died)));
END $$;
