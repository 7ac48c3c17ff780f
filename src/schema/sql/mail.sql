-- Mailboxes: reading mail and answering it.
--
-- Mail is deleted when it is answered, and a holder reads the ids that the feed has named. So
-- mail that commits late is never skipped, and senders need no lock.
--
-- Each look-up names one state and one id. With a list of either, the planner may scan a whole mailbox.

-- Reads a page of each claim's mailbox: up to `counts` mails with ids from `firsts` to `lasts`, apart from those that are
-- `taken`. It leaves out the last mailboxes if their bodies would make the answer too large.
--
-- It returns a row for each mail, in order, with its mailbox's place in the arrays. A row with no body stands for an
-- empty page, or else ends a full one, and then says that the rest have ids from `id` to `last_id`.
--
-- A transaction whose news has not come yet may have mail both in the range and before it. So `follows` has the id of any
-- mail from the same transaction that waits before the range.
--
-- A page ends before any timer but its first mail, since the handling of earlier mail may replace or cancel that timer.
--
-- Bodies travel as bytes, since one that is not UTF-8 would fail the whole answer as text.
CREATE OR REPLACE FUNCTION _read_mail(tokens bigint[], firsts bigint[], lasts bigint[], counts integer[], taken bigint[])
RETURNS TABLE (
    place bigint, is_lost boolean, id bigint, body bytea, age bigint, time_left bigint, follows bigint, last_id bigint,
    sent_as bigint, timer bytea, traceparent text, failures integer, crashes integer, follows_crash boolean, is_copy boolean
) LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    is_utf8 CONSTANT boolean := getdatabaseencoding() = 'UTF8';
    -- What a mail takes up besides its body.
    overhead CONSTANT integer := 64;
    most_page_bytes CONSTANT integer := 262144;
    answer_room bigint := 4194304;
    page_bytes integer := 0;
    page_mails integer;
    mail record;
BEGIN
    -- The loop only counts bytes. A window function would unpack every body to do that.
    FOR mail IN
        SELECT asked.n, asked.last, asked.most, claim.worker_id, m.*
        FROM unnest(tokens, firsts, lasts, counts) WITH ORDINALITY AS asked (token, first, last, most, n)
        LEFT JOIN LATERAL (SELECT c.worker_id, c.lost_at FROM slot c WHERE c.token = asked.token AND c.lease_id IS NOT NULL
                             AND c.slot + 0 = 0 AND (SELECT true FROM worker w WHERE w.id = c.worker_id) OFFSET 0) claim ON true
        LEFT JOIN LATERAL (
            SELECT m.id, m.body, m.sent_as, m.timer, m.traceparent, _micros(statement_timestamp() - coalesce(m.deliver_at, m.sent_at)) AS age,
                   _micros(m.deadline - statement_timestamp()) AS time_left, m.failures, m.crashes, m.lane IS NOT NULL AS is_copy,
                   (coalesce(m.deliver_at, m.sent_at) <= claim.lost_at) IS TRUE AS follows_crash,
                   CASE WHEN m.follows < asked.first THEN (
                       SELECT e.id FROM stored_mail e WHERE e.worker_id = m.worker_id AND e.state = 'waiting' AND e.id = m.follows) END AS follows
            FROM stored_mail m
            WHERE m.worker_id = claim.worker_id AND m.state = 'waiting' AND m.id BETWEEN asked.first AND asked.last
              AND (m.deadline <= statement_timestamp()) IS NOT TRUE AND m.id NOT IN (SELECT unnest(taken))
            ORDER BY m.id LIMIT asked.most + 1) m ON true
    LOOP
        IF mail.n IS DISTINCT FROM place THEN
            answer_room := answer_room - page_bytes;
            EXIT WHEN answer_room <= 0;
            place := mail.n;
            is_lost := mail.worker_id IS NULL;
            last_id := NULL;
            page_bytes := 0;
            page_mails := 0;
        END IF;
        CONTINUE WHEN last_id IS NOT NULL;
        id := mail.id;
        age := mail.age;
        time_left := mail.time_left;
        follows := mail.follows;
        sent_as := mail.sent_as;
        timer := CASE WHEN mail.timer IS NOT NULL THEN _utf8_bytes(mail.timer) END;
        traceparent := mail.traceparent;
        failures := mail.failures;
        crashes := mail.crashes;
        follows_crash := mail.follows_crash;
        is_copy := mail.is_copy;
        IF page_mails < mail.most AND page_bytes < most_page_bytes AND (timer IS NULL OR page_mails = 0) THEN
            body := CASE WHEN is_utf8 THEN convert_to(mail.body::text, 'SQL_ASCII') ELSE _utf8_bytes(mail.body::text) END;
            page_bytes := page_bytes + coalesce(octet_length(body), 0) + overhead;
            page_mails := page_mails + 1;
        ELSE
            body := NULL;
            last_id := (SELECT m.id FROM stored_mail m WHERE m.worker_id = mail.worker_id AND m.state = 'waiting' AND m.id <= mail.last
                        ORDER BY m.id DESC LIMIT 1);
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- Where mail that can be answered is stored, or NULL. An ask or a timer that has lapsed can still be answered, once, as
-- its worker may have taken it in time.
CREATE OR REPLACE FUNCTION _find_mail(of_row bigint, of_mail bigint) RETURNS TABLE (place tid) LANGUAGE sql STABLE AS $$
    SELECT coalesce((SELECT ctid FROM stored_mail WHERE worker_id = of_row AND state = 'waiting' AND id = of_mail),
                    (SELECT ctid FROM stored_mail WHERE worker_id = of_row AND state = 'lapsed' AND id = of_mail))
    OFFSET 0
$$;

-- Deletes mail, and keeps the reply or the refusal for each asker that still waits, and with an ask's key.
-- Returns how many it deleted. A reply that is NULL, or left out, is JSON's null.
CREATE OR REPLACE FUNCTION _close_mails(row_ids bigint[], ids bigint[], replies jsonb[], refusals text[]) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    closed bigint;
    askers bigint[];
BEGIN
    WITH gone AS (
        DELETE FROM stored_mail m
        USING unnest(row_ids, ids, replies, refusals) AS answer (row_id, id, reply, refusal), _find_mail(answer.row_id, answer.id)
        WHERE m.ctid = place AND m.state <> 'set_aside'
        RETURNING m.worker_id, m.state, m.id, m.sent_as, m.asker, m.deadline, m.repeat_askers, m.repeat_ids, m.idempotency_key, m.fingerprint,
                  answer.refusal, coalesce(CASE WHEN m.asker IS NOT NULL THEN answer.reply END, 'null') AS reply
    ), remembered AS (
        INSERT INTO stored_mail (worker_id, state, id, sent_as, deadline, refusal, body, idempotency_key, fingerprint)
        SELECT worker_id, 'answered', id, sent_as, _key_ends(), refusal, reply, idempotency_key, fingerprint FROM gone WHERE idempotency_key IS NOT NULL
    ), kept AS (
        INSERT INTO ask_reply (asker, id, deadline, refusal, reply)
        SELECT unnest(asker || repeat_askers), unnest(id || repeat_ids), deadline, refusal, reply FROM gone WHERE asker IS NOT NULL AND state = 'waiting'
        ON CONFLICT DO NOTHING RETURNING asker
    )
    SELECT (SELECT count(*) FROM gone), array_agg(asker) INTO closed, askers FROM kept;
    IF askers IS NOT NULL THEN
        PERFORM _notify_askers(askers);
    END IF;
    RETURN closed;
END $$;

-- Answers mail in a fenced transaction, whose commit checks the claim.
CREATE OR REPLACE FUNCTION _answer_mails(of_token bigint, ids bigint[], replies jsonb[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    answered bigint;
BEGIN
    -- Told mail that is answered in order needs only this, at a third of the cost. The range keeps any plan to the batch.
    DELETE FROM stored_mail
    WHERE worker_id = (SELECT worker_id FROM slot WHERE token = of_token AND lease_id IS NOT NULL) AND state = 'waiting'
      AND id BETWEEN ids[1] AND ids[cardinality(ids)] AND (cardinality(ids) = 1 OR id IN (SELECT unnest(ids))) IS TRUE
      AND asker IS NULL AND idempotency_key IS NULL;
    GET DIAGNOSTICS answered = ROW_COUNT;
    -- An ask that lapses or is repeated during one try has moved, and the next finds it.
    FOR attempt IN 1..5 LOOP
        EXIT WHEN answered = cardinality(ids);
        answered := answered + _close_mails(array_fill((_held_slot(of_token)).worker_id, ARRAY[cardinality(ids)]), ids, replies, NULL);
    END LOOP;
    IF answered < cardinality(ids) THEN
        PERFORM _claim_of(of_token);
        RAISE 'pgfleet: % of the % mails in this transaction had been answered, dropped, replaced or cancelled already', cardinality(ids) - answered, cardinality(ids)
            USING ERRCODE = 'PF003';
    END IF;
END $$;

-- Stores answers and refusals that are in no transaction of the app's. It returns one word for each:
-- stored, claim_lost, gone or locked. It waits for no lock, as that would hold up the other rows.
CREATE OR REPLACE FUNCTION _answer_batch(tokens bigint[], ids bigint[], answers text[], refusals text[]) RETURNS text[]
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    outcomes text[];
    -- NULL for an answer that is not stored.
    row_ids bigint[];
BEGIN
    PERFORM _commit_durably();
    SELECT array_agg(outcome ORDER BY n), array_agg(CASE WHEN outcome = 'stored' THEN worker_id END ORDER BY n) INTO outcomes, row_ids
    FROM (SELECT n, worker_id,
                 CASE WHEN worker_id IS NULL THEN 'claim_lost'
                      WHEN place IS NULL THEN 'gone'
                      WHEN (SELECT true FROM stored_mail WHERE ctid = place FOR UPDATE SKIP LOCKED) IS NULL THEN 'locked'
                      WHEN row_number() OVER (PARTITION BY worker_id, answer.id ORDER BY n) > 1 THEN 'gone'
                      ELSE 'stored' END AS outcome
          FROM unnest(tokens, ids) WITH ORDINALITY AS answer (token, id, n)
          LEFT JOIN LATERAL (SELECT c.worker_id FROM slot c
                             WHERE c.token = answer.token AND c.lease_id IS NOT NULL AND (SELECT true FROM worker w WHERE w.id = c.worker_id)
                             FOR KEY SHARE SKIP LOCKED) claim ON true,
          _find_mail(worker_id, answer.id)) judged;
    IF array_remove(refusals, NULL) <> '{}' THEN
        UPDATE stored_mail m SET state = 'set_aside', set_aside_at = now(), refusal = answer.refusal
        FROM unnest(row_ids, ids, refusals) AS answer (row_id, id, refusal), _find_mail(answer.row_id, answer.id)
        WHERE answer.refusal IS NOT NULL AND m.ctid = place AND m.asker IS NULL AND m.state = 'waiting';
    END IF;
    PERFORM _close_mails(row_ids, ids, answers::jsonb[], refusals);
    RETURN outcomes;
END $$;

-- Mail that is loaded from a backup brings its `sent_at`, and its row is about to follow.
CREATE OR REPLACE TRIGGER forget_removal AFTER INSERT ON stored_mail
    FOR EACH ROW WHEN (NEW.sent_at <> now()) EXECUTE FUNCTION _forget_removal();
