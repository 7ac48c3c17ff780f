-- Putting mail in a mailbox, and the limits on that. Senders of plain mail take no lock.
--
-- A row has two boxes, which are named by their mail's state: `waiting` and `delayed`.

-- The most mail in each of them.
CREATE OR REPLACE FUNCTION _mailbox_limit() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 10000;

CREATE OR REPLACE FUNCTION _is_too_long(value jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN octet_length(value::text) > 1048576;

-- The state of the rows that hold a box's count; see `_room_at_least`.
CREATE OR REPLACE FUNCTION _count_of(box text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE box WHEN 'waiting' THEN 'counted' ELSE 'counted_delayed' END;

CREATE OR REPLACE FUNCTION _room_for_mail(of_row bigint, box text) RETURNS bigint LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN _mailbox_limit() - (SELECT count(*) FROM stored_mail
                               WHERE worker_id = of_row AND state = box AND (deadline <= statement_timestamp()) IS NOT TRUE);
END $$;

CREATE OR REPLACE FUNCTION _is_still_full(of_row bigint, box text, drawn bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT counted.sent_at BETWEEN statement_timestamp() - interval '2 seconds' AND statement_timestamp()
                   AND (SELECT (deadline <= statement_timestamp()) IS NOT TRUE FROM stored_mail
                        WHERE worker_id = of_row AND state = box AND id = -counted.recount_at)
            FROM stored_mail counted WHERE worker_id = of_row AND state = _count_of(box) AND id <= drawn ORDER BY id DESC LIMIT 1);
END $$;

-- How many more mails fit in a mailbox, or a lower number that is at least `needed`. `drawn` is at most the caller's
-- number from the sequence `mail_id`, and `recount_at` is from `_mailbox_end`.
--
-- Counting is slow if the mailbox is long, or if an open snapshot keeps its answered mail. All mail draws
-- from one sequence, so a mailbox that had room for n cannot be full until that has moved on by n. A row with the
-- state `counted` says when that is. It is written for a mailbox that is long or busy, and now and then for any other.
--
-- For a full mailbox, `recount_at` is minus the id of its first mail. It counts as full while that waits, for 2 s at most.
CREATE OR REPLACE FUNCTION _room_at_least(needed bigint, of_row bigint, box text, drawn bigint, recount_at bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    room bigint;
BEGIN
    IF recount_at - drawn >= needed THEN
        RETURN recount_at - drawn;
    ELSIF recount_at < 0 THEN
        IF _is_still_full(of_row, box, drawn) THEN
            RETURN 0;
        END IF;
    END IF;
    room := _room_for_mail(of_row, box);
    IF room <= 0 OR room > needed AND (room < _mailbox_limit() - 100 OR drawn < recount_at + 100 OR hashint8(drawn) % 32 = 0) THEN
        INSERT INTO stored_mail (worker_id, state, id, deadline, body, recount_at)
        VALUES (of_row, _count_of(box), nextval('mail_id'), now() + interval '10 minutes', 'null',
                CASE WHEN room > 0 THEN drawn + room ELSE coalesce(-(
                    SELECT min(id) FROM stored_mail
                    WHERE worker_id = of_row AND state = box AND (deadline <= statement_timestamp()) IS NOT TRUE), 0) END)
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN room;
END $$;

-- Mail is delivered in the order of its ids. An id is built as a row's is, from the millisecond and `drawn`, so that it
-- is never given out twice. It is also above `highest`, even if the clock was set back.
CREATE OR REPLACE FUNCTION _mail_id(clock bigint, drawn bigint, highest bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN clock + drawn % 1048576 + greatest((highest - clock - drawn % 1048576 + 1048576) / 1048576, 0) * 1048576;

-- What a sender needs to know of a mailbox. `clock` is the lowest id of this millisecond.
CREATE OR REPLACE FUNCTION _mailbox_end(of_row bigint, box text, clock bigint, drawn bigint) RETURNS TABLE (highest bigint, recount_at bigint)
LANGUAGE sql STABLE AS $$
    SELECT (SELECT id FROM stored_mail WHERE worker_id = of_row AND state = box AND id >= clock ORDER BY id DESC LIMIT 1),
           (SELECT recount_at FROM stored_mail
            WHERE worker_id = of_row AND state = _count_of(box) AND id BETWEEN drawn - 2 * _mailbox_limit() AND drawn ORDER BY id DESC LIMIT 1)
$$;

-- Whether a live replica holds the row's slot 0, or could claim it. A holder that drains may still answer, or the next one will.
CREATE OR REPLACE FUNCTION _is_served(of_row bigint, of_kind text, in_scope text, requires jsonb) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT _is_live(l) FROM lease l WHERE l.id = (SELECT lease_id FROM slot WHERE worker_id = of_row AND slot = 0)) IS TRUE
        OR EXISTS (SELECT FROM lease l WHERE _is_live(l) AND NOT _is_draining(l) AND _is_eligible(l.kinds, l.scope, l.labels, of_kind, in_scope, requires));
END $$;

CREATE OR REPLACE FUNCTION _live_or_retired_id(of_kind text, of_key text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT id FROM worker WHERE kind = of_kind COLLATE "C" AND key = of_key COLLATE "C"),
                    (SELECT id FROM retired_worker WHERE kind = of_kind COLLATE "C" AND key = of_key COLLATE "C"));
END $$;

-- Why a row cannot take this mail, or NULL.
CREATE OR REPLACE FUNCTION _mail_problem(
    of_row bigint, kind text, scope text, requires jsonb, target integer, suspended boolean, is_ask boolean, is_too_long boolean
) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN of_row IS NULL OR kind LIKE 'pgfleet.%' THEN 'no_row'
        WHEN target IS NULL THEN 'no_limit'
        WHEN is_too_long THEN 'too_long'
        WHEN is_ask AND suspended THEN 'suspended'
        WHEN is_ask AND (target = 0 OR NOT _is_served(of_row, kind, scope, requires)) THEN 'unserved' END
$$;

-- The word for the problem goes in the error's constraint name, where `_send_mail` finds it.
CREATE OR REPLACE FUNCTION _refuse_mail(problem text, kind text, key text) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RAISE USING CONSTRAINT = problem,
        ERRCODE = CASE problem WHEN 'no_row' THEN 'P0002' WHEN 'retired' THEN 'P0002' WHEN 'too_long' THEN '22001' WHEN 'key_reused' THEN 'PF005'
                               WHEN 'full' THEN 'PF004' WHEN 'delayed_full' THEN '54000' ELSE '55000' END,
        MESSAGE = format('pgfleet: ' || CASE problem
            WHEN 'no_row' THEN 'there is no row of %s'
            WHEN 'retired' THEN 'the row of %s is retired; declare it to bring it back'
            WHEN 'no_limit' THEN 'the row of %s has no limit, and so takes no mail; give it a target'
            WHEN 'too_long' THEN 'the body for the row of %s is over the limit of 1 MiB as Postgres writes it'
            WHEN 'key_reused' THEN 'the row of %s has had this idempotency key with another message'
            WHEN 'full' THEN 'the mailbox of %s is full, at %s messages; see whether the row is suspended, unserved or failing'
            WHEN 'delayed_full' THEN 'the row of %s has %s delayed messages, which is the limit'
            ELSE 'the row of %s is ' || problem END,
            format('kind %s with key %s', to_json(kind), to_json(key)), _mailbox_limit());
END $$;

-- Puts one mail in a row's mailbox, with its news, and returns its id. Its callers set the search path.
-- An app's `tell` that waits out a migration goes on to call this with the first four arguments.
CREATE OR REPLACE FUNCTION _store_mail(
    of_row bigint, new_body jsonb, from_asker bigint, new_deadline timestamptz, of_kind text DEFAULT NULL, of_key text DEFAULT NULL,
    due timestamptz DEFAULT NULL, of_timer text DEFAULT NULL, new_key text DEFAULT NULL, new_fingerprint bytea DEFAULT NULL,
    new_traceparent text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    box CONSTANT text := CASE WHEN due > clock_timestamp() THEN 'delayed' ELSE 'waiting' END;
    -- The lowest id that this transaction has drawn.
    lowest bigint := nullif(current_setting('pgfleet.lowest_mail', true), '');
    clock bigint;
    drawn bigint;
    mail_id bigint;
    replaced stored_mail;
BEGIN
    -- It goes round again if another transaction has just committed the same timer or the same key.
    LOOP
        IF of_timer IS NOT NULL THEN
            replaced := _lock_timer(of_row, of_timer);
        END IF;
        IF new_key IS NOT NULL AND (mail_id IS NOT NULL OR replaced.id IS NOT NULL) THEN
            mail_id := _take_repeat(of_kind, of_key, of_row, new_key, new_fingerprint, new_body, from_asker, new_deadline);
            EXIT WHEN mail_id IS NOT NULL;
        END IF;
        IF replaced.id IS NOT NULL THEN
            PERFORM _end_timer(replaced);
        END IF;
        clock := _row_id_from(0);
        drawn := nextval('mail_id');
        SELECT _mail_id(clock, drawn, highest) INTO mail_id FROM _mailbox_end(of_row, box, clock, drawn)
        WHERE CASE WHEN replaced.id IS NOT NULL THEN true ELSE _room_at_least(1, of_row, box, drawn, recount_at) > 0 END;
        IF NOT FOUND THEN
            PERFORM _refuse_mail(CASE box WHEN 'waiting' THEN 'full' ELSE 'delayed_full' END, of_kind, of_key);
        END IF;
        WITH stored AS (
            INSERT INTO stored_mail (worker_id, state, id, asker, deadline, body, deliver_at, timer, idempotency_key, fingerprint, traceparent, follows)
            VALUES (of_row, box, mail_id, from_asker, new_deadline, new_body, CASE box WHEN 'delayed' THEN due END, of_timer, new_key,
                    new_fingerprint, new_traceparent,
                    (SELECT id FROM stored_mail WHERE lowest IS NOT NULL AND worker_id = of_row AND state = 'waiting' AND id >= lowest AND sent_at = now()
                     ORDER BY id DESC LIMIT 1))
            ON CONFLICT DO NOTHING RETURNING id
        )
        INSERT INTO change (what, ids)
        SELECT CASE WHEN box = 'delayed' THEN box WHEN from_asker IS NULL THEN 'mail' ELSE 'ask' END,
               CASE box WHEN 'delayed' THEN ARRAY[(extract(epoch FROM due) * 1000000)::bigint] ELSE ARRAY[of_row, id] END
        FROM stored;
        IF FOUND THEN
            lowest := set_config('pgfleet.lowest_mail', least(lowest, mail_id)::text, true);
            EXIT;
        END IF;
    END LOOP;
    RETURN mail_id;
END $$;

-- Stores one tell or ask of any sort, or raises why it cannot. Its callers set the search path.
CREATE OR REPLACE FUNCTION _send_one(
    of_kind text, of_key text, new_body jsonb, from_asker bigint, new_deadline timestamptz, due timestamptz, of_timer text,
    new_key text, new_traceparent text, OUT row_id bigint, OUT mail_id bigint
) LANGUAGE plpgsql AS $$
DECLARE
    new_fingerprint CONSTANT bytea := _fingerprint(new_key, new_body, from_asker IS NOT NULL, of_timer);
    problem text;
BEGIN
    IF new_key IS NOT NULL THEN
        row_id := _live_or_retired_id(of_kind, of_key);
        mail_id := _take_repeat(of_kind, of_key, row_id, new_key, new_fingerprint, new_body, from_asker, new_deadline);
        IF mail_id IS NOT NULL THEN
            RETURN;
        END IF;
    END IF;
    PERFORM _summon_rows(ARRAY[of_kind], ARRAY[of_key]) WHERE EXISTS (SELECT FROM on_demand_kind WHERE kind = of_kind COLLATE "C");
    SELECT w.id, _mail_problem(w.id, kind, scope, requires, target, suspended, from_asker IS NOT NULL, _is_too_long(new_body))
    INTO row_id, problem
    FROM worker w WHERE w.kind = of_kind COLLATE "C" AND w.key = of_key COLLATE "C";
    IF NOT FOUND OR problem IS NOT NULL THEN
        PERFORM _refuse_mail(coalesce(problem, CASE WHEN _live_or_retired_id(of_kind, of_key) IS NULL THEN 'no_row' ELSE 'retired' END), of_kind, of_key);
    END IF;
    mail_id := _store_mail(row_id, new_body, from_asker, new_deadline, of_kind, of_key, due, of_timer, new_key, new_fingerprint, new_traceparent);
END $$;

-- Refuses a timer's name or an idempotency key that is past the limits. NULL stands for none.
CREATE OR REPLACE FUNCTION _check_name(what text, name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF octet_length(name) NOT BETWEEN 1 AND 512 THEN
        RAISE 'pgfleet: % is % bytes long; it must have 1 to 512', what, octet_length(name) USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION tell(
    kind text, key text, body jsonb,
    deliver_at timestamptz DEFAULT NULL, timer text DEFAULT NULL, idempotency_key text DEFAULT NULL, traceparent text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF body IS NULL THEN
        RAISE 'pgfleet: the body of mail cannot be NULL; for JSON''s null, write ''null''' USING ERRCODE = 'null_value_not_allowed';
    ELSIF deliver_at > statement_timestamp() + interval '100 years' THEN
        RAISE 'pgfleet: the mail is due more than 100 years from now, which is the limit' USING ERRCODE = 'datetime_field_overflow';
    ELSIF num_nonnulls(timer, idempotency_key) > 0 THEN
        PERFORM _check_name('the timer''s name', timer), _check_name('the idempotency key', idempotency_key);
    END IF;
    RETURN (_send_one(kind, key, body, NULL, NULL, deliver_at, timer, idempotency_key,
                      substring(traceparent FROM '^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$'))).mail_id;
END $$;
COMMENT ON FUNCTION tell IS 'Sends mail to a row''s worker once this transaction commits, or at deliver_at. Returns the mail''s id.';
