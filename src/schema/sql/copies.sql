-- A cursor's bad rows. All that it stores of them is in `stored_mail`, in these states:
--
--   suspect    The next rows, among which is one that fails. Its id is the first of theirs, and its body their number.
--              It has a refusal if an operator has asked for that first row to be set aside.
--   staged     A copy of a row, until the transaction that moves the cursor past it makes it set-aside mail.
--   set_aside  A copy. On a sharded cursor, its lane is the row's shard value, and later rows of that lane join it.
--   waiting    A copy that was sent again. The cursor replays it before it reads its table.

CREATE OR REPLACE FUNCTION _waits_in_lane() RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'it waits behind an earlier row with the same shard value';

CREATE OR REPLACE FUNCTION _lanes(of_row bigint) RETURNS text[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT DISTINCT lane FROM stored_mail WHERE worker_id = of_row AND state IN ('set_aside', 'waiting') AND lane IS NOT NULL);

-- Puts the first copy of each lane in the mailbox, if it was only waiting for those before it.
CREATE OR REPLACE FUNCTION _advance_lanes(of_row bigint, lanes text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A batch that adds to a lane writes the checkpoint too. So one of the two waits for the other, or fails to serialize.
    UPDATE saved_checkpoint SET value = value WHERE lanes <> '{}' AND worker_id = of_row AND slot = 0 AND NOT xmin = pg_current_xact_id()::xid;
    UPDATE stored_mail SET state = 'waiting', set_aside_at = NULL, refusal = NULL WHERE ctid = ANY (ARRAY(
        SELECT first.ctid FROM unnest(lanes) AS own,
        LATERAL (SELECT ctid, refusal FROM stored_mail WHERE worker_id = of_row AND state = 'set_aside' AND lane = own COLLATE "C" ORDER BY id LIMIT 1) first
        WHERE first.refusal = _waits_in_lane()
          AND (SELECT true FROM stored_mail WHERE worker_id = of_row AND state = 'waiting' AND lane = own COLLATE "C" LIMIT 1) IS NULL));
    PERFORM _announce_mailbox(of_row) WHERE FOUND;
END $$;

-- What the holder of a cursor needs to know of all this, as JSON.
CREATE OR REPLACE FUNCTION _read_bad_rows(of_token bigint) RETURNS text LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    held CONSTANT slot := _claim_of(of_token);
BEGIN
    RETURN json_build_object(
        'suspects', (SELECT json_build_object('first_id', id, 'count', body, 'failures', failures, 'crashes', crashes, 'give_up', refusal)
                     FROM stored_mail WHERE worker_id = held.worker_id AND state = 'suspect' LIMIT 1),
        'follows_crash', (held.lost_at >= coalesce(
            (SELECT saved_at FROM saved_checkpoint WHERE worker_id = held.worker_id AND slot = 0), '-infinity')) IS TRUE,
        'was_rewound', EXISTS (SELECT FROM stored_mail WHERE worker_id = held.worker_id AND state = 'waiting' AND body = '"rewound"'),
        'given_up', _count_given_up(held.worker_id),
        'copies', (SELECT count(lane) FROM stored_mail WHERE worker_id = held.worker_id AND state IN ('set_aside', 'waiting')),
        'lanes', _lanes(held.worker_id));
END $$;

-- Replaces the cursor's suspects. A NULL id only deletes them.
CREATE OR REPLACE FUNCTION _note_suspects(of_token bigint, first_id bigint, how_many bigint, new_failures integer, new_crashes integer)
RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    of_row CONSTANT bigint := (_claim_of(of_token)).worker_id;
BEGIN
    DELETE FROM stored_mail WHERE worker_id = of_row AND state = 'suspect' AND id IS DISTINCT FROM first_id;
    INSERT INTO stored_mail (worker_id, state, id, body, failures, crashes)
    SELECT of_row, 'suspect', first_id, to_jsonb(how_many), new_failures, new_crashes WHERE first_id IS NOT NULL
    ON CONFLICT (worker_id, state, id) DO UPDATE SET body = excluded.body, failures = excluded.failures, crashes = excluded.crashes;
END $$;

-- Replaces the staged copies, and returns the id of the last. One with no reason waits in its lane.
-- A row is kept as text, since jsonb would change some values and refuse others.
CREATE OR REPLACE FUNCTION _stage_copies(of_token bigint, copies jsonb) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    of_row CONSTANT bigint := (_claim_of(of_token)).worker_id;
    mail_id bigint := (SELECT max(id) FROM stored_mail WHERE worker_id = of_row AND state = 'set_aside');
    copy record;
BEGIN
    DELETE FROM stored_mail WHERE worker_id = of_row AND state = 'staged';
    FOR copy IN SELECT * FROM jsonb_to_recordset(copies) AS c (id bigint, json text, lane text, reason text, failures integer, crashes integer) LOOP
        mail_id := _mail_id(_row_id_from(0), nextval('mail_id'), mail_id);
        INSERT INTO stored_mail (worker_id, state, id, deadline, body, lane, refusal, failures, crashes)
        VALUES (of_row, 'staged', mail_id, now() + interval '1 day', jsonb_build_object('id', copy.id, 'row', copy.json), copy.lane,
                coalesce(copy.reason, _waits_in_lane()), copy.failures, copy.crashes);
    END LOOP;
    RETURN mail_id;
END $$;

-- Part of recording a batch: sets aside the copies that were `staged` for it, or answers the one that it has `replayed`.
CREATE OR REPLACE FUNCTION _record_copies(of_row bigint, staged bigint, replayed bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lanes text[];
BEGIN
    WITH set_aside AS (
        UPDATE stored_mail SET state = 'set_aside', set_aside_at = now(), deadline = NULL
        WHERE worker_id = of_row AND state = 'staged'
          AND EXISTS (SELECT FROM stored_mail WHERE worker_id = of_row AND state = 'staged' AND id = staged)
        RETURNING lane
    ), answered AS (
        DELETE FROM stored_mail WHERE worker_id = of_row AND state = 'waiting' AND id = replayed RETURNING lane
    )
    SELECT array_agg(lane) INTO lanes FROM (TABLE set_aside UNION TABLE answered) changed;
    IF lanes IS NULL THEN
        RAISE 'pgfleet: the copy of a row in this batch has been replayed, dropped or set aside meanwhile' USING ERRCODE = 'PF003';
    END IF;
    PERFORM _advance_lanes(of_row, lanes);
END $$;
