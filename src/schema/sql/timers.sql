-- Delayed mail, and timers, which are mail with a name.
--
-- The feed has each due time. The oldest active replica reconciles at the earliest, and then calls `_deliver_due`.
-- Any other replica does so for mail that is a second overdue.

-- From microseconds since 1970, or else from now.
CREATE OR REPLACE FUNCTION _due_time(since_1970 bigint, from_now bigint) RETURNS timestamptz LANGUAGE sql STABLE
RETURN coalesce('epoch'::timestamptz + since_1970 * interval '1 microsecond', statement_timestamp() + from_now * interval '1 microsecond');

-- Returns the row's timer of this name, locked, or NULLs.
CREATE OR REPLACE FUNCTION _lock_timer(of_row bigint, name text) RETURNS stored_mail LANGUAGE plpgsql AS $$
DECLARE
    locked stored_mail;
BEGIN
    -- One that is replaced during the wait is gone, and only the next statement sees the new one.
    LOOP
        SELECT * INTO locked FROM stored_mail WHERE worker_id = of_row AND timer = name FOR UPDATE;
        EXIT WHEN FOUND OR NOT EXISTS (SELECT FROM stored_mail WHERE worker_id = of_row AND timer = name);
    END LOOP;
    RETURN locked;
END $$;

-- Ends a locked timer, so that it is not read again and cannot be answered.
CREATE OR REPLACE FUNCTION _end_timer(ended stored_mail) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _discard_mail(ARRAY(SELECT ctid FROM stored_mail WHERE worker_id = ended.worker_id AND state = ended.state AND id = ended.id));
    IF ended.state = 'waiting' THEN
        -- Passes may have been failing on it, so the mail behind it gets a tick.
        INSERT INTO change (what, ids) VALUES ('mail', ARRAY[ended.worker_id, ended.id + 1]);
        -- If this is a fenced transaction on the row's replica, its commit calls the next function.
        PERFORM set_config('pgfleet.ended_timers', concat(current_setting('pgfleet.ended_timers', true), ended.worker_id, ' ', ended.id, ','), true)
        FROM slot s JOIN lease l ON l.id = s.lease_id
        WHERE s.worker_id = ended.worker_id AND s.slot = 0 AND starts_with(current_setting('application_name'), l.tag);
    END IF;
END $$;

-- A pass may replace or cancel the timer that it is handling. That timer then lapses, and can still be answered once.
-- It is one that the transaction answers, or else `handled`, which is the first mail that the pass has yet to answer.
--
-- If another has replaced or cancelled `handled`, its handler must not bring it back.
CREATE OR REPLACE FUNCTION _spare_own_timers(of_token bigint, answered bigint[], handled bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own_row CONSTANT bigint := (_held_slot(of_token)).worker_id;
BEGIN
    INSERT INTO stored_mail (worker_id, state, id, deadline, body)
    SELECT own_row, 'lapsed', split_part(ended, ' ', 2)::bigint, now() + interval '1 hour', 'null'
    FROM string_to_table(current_setting('pgfleet.ended_timers', true), ',') AS ended
    WHERE ended IN (SELECT own_row || ' ' || unnest(answered || handled));
    IF handled IS NOT NULL AND (SELECT place FROM _find_mail(own_row, handled)) IS NULL THEN
        IF EXISTS (SELECT FROM stored_mail WHERE worker_id = own_row AND timer IS NOT NULL AND sent_at = now()) THEN
            RAISE 'pgfleet: the timer that this pass is handling had been replaced or cancelled already' USING ERRCODE = 'PF003';
        END IF;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION cancel_timer(kind text, key text, timer text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    mailbox bigint;
    cancelled stored_mail;
BEGIN
    PERFORM _require_sender(), _check_name('the timer''s name', coalesce(timer, ''));
    mailbox := _live_or_retired_id(kind, key);
    IF mailbox IS NULL THEN
        PERFORM _refuse_mail('no_row', kind, key) WHERE NOT EXISTS (SELECT FROM on_demand_kind k WHERE k.kind = $1);
    END IF;
    cancelled := _lock_timer(mailbox, timer);
    PERFORM _end_timer(cancelled) WHERE cancelled.id IS NOT NULL;
    RETURN cancelled.id IS NOT NULL;
END $$;
COMMENT ON FUNCTION cancel_timer IS 'Cancels a row''s timer, unless it has been answered. Returns whether there was one.';

-- Moves a batch of the mail that is due into its mailboxes, and returns how many. None is due before `since`.
-- It waits for no lock, and passes over mail that another transaction is changing.
--
-- Each mail gets a new id from its due time, which is its place in the mailbox. Users know it by the one in `sent_as`.
CREATE OR REPLACE FUNCTION _deliver_due(since timestamptz) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
DECLARE
    due record;
    places tid[];
    row_ids bigint[];
    mail_ids bigint[];
    followed bigint[];
    mailbox bigint;
    highest bigint;
BEGIN
    PERFORM _require_replica();
    -- Two callers could commit a row's mail out of order.
    IF NOT pg_try_advisory_xact_lock('stored_mail'::regclass::oid::integer, 0) THEN
        RETURN 0;
    END IF;
    FOR due IN
        WITH batch AS MATERIALIZED (
            SELECT ctid, worker_id, id, deliver_at, _micros(deliver_at - 'epoch') / 1000 * 1048576 AS clock FROM stored_mail
            WHERE state = 'delayed' AND deliver_at BETWEEN coalesce(since, '-infinity') AND statement_timestamp() ORDER BY deliver_at, id LIMIT 2000
            FOR UPDATE SKIP LOCKED
        )
        SELECT ctid, worker_id, clock,
               CASE WHEN worker_id IS DISTINCT FROM lag(worker_id) OVER in_order THEN (
                   SELECT m.id FROM stored_mail m WHERE m.worker_id = batch.worker_id AND m.state = 'waiting' AND m.id >= clock AND m.sent_as IS NOT NULL
                   ORDER BY m.id DESC LIMIT 1) END AS delivered_before
        FROM batch WINDOW in_order AS (ORDER BY worker_id, deliver_at, id) ORDER BY worker_id, deliver_at, id
    LOOP
        followed := followed || CASE due.worker_id WHEN mailbox THEN highest END;
        highest := _mail_id(due.clock, nextval('mail_id'), CASE due.worker_id WHEN mailbox THEN highest ELSE due.delivered_before END);
        mailbox := due.worker_id;
        places := places || due.ctid;
        row_ids := row_ids || mailbox;
        mail_ids := mail_ids || highest;
    END LOOP;
    IF places IS NULL THEN
        RETURN 0;
    END IF;
    UPDATE stored_mail m SET state = 'waiting', sent_as = m.id, id = moved.id, follows = moved.follows
    FROM unnest(places, mail_ids, followed) AS moved (place, id, follows) WHERE m.ctid = moved.place;
    INSERT INTO change (what, ids) VALUES ('mail', row_ids || mail_ids);
    PERFORM _summon_by_id(row_ids);
    RETURN cardinality(places);
END $$;

-- The replica that delivers due mail.
CREATE OR REPLACE FUNCTION _oldest_active_lease() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT min(id) FROM lease l WHERE _is_live(l) AND active_since IS NOT NULL AND NOT _is_draining(l));
END $$;
