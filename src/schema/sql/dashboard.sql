-- What the dashboard's actions need: the state that each is about, and a record of those that were taken.
-- All but the first take a replica's grants.

-- The tokens that a form may carry, today's first. They are NULL for a session that could take no action.
CREATE OR REPLACE FUNCTION _form_tokens() RETURNS text[] LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF NOT (has_table_privilege('stored_mail'::regclass, 'INSERT') AND has_table_privilege('worker'::regclass, 'UPDATE')
            AND has_table_privilege('horizon'::regclass, 'SELECT')) OR current_setting('transaction_read_only')::boolean THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(
        SELECT encode(sha256(uuid_send(coalesce((SELECT form_secret FROM horizon), gen_random_uuid()))
                             || int8send(date_part('epoch', now())::bigint / 86400 - age)), 'hex')
        FROM generate_series(0, 1) AS age ORDER BY age);
END $$;

-- An action that was taken is kept like an idempotency key, for 24 hours. Its row id is 0, which no row has.
CREATE OR REPLACE FUNCTION _key_of_form(form text) RETURNS text LANGUAGE sql STABLE
RETURN encode(sha256(convert_to(form, 'SQL_ASCII')), 'hex');

-- Waits for the other actions on `subject`. Then returns how many seconds ago this form took effect, or NULL.
CREATE OR REPLACE FUNCTION _begin_action(subject text, form text) RETURNS double precision
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('horizon'::regclass::oid::integer, hashtext(subject));
    RETURN (SELECT _seconds(now() - sent_at) FROM stored_mail WHERE worker_id = 0 AND idempotency_key = _key_of_form(form) COLLATE "C");
END $$;

CREATE OR REPLACE FUNCTION _record_action(form text, what jsonb) RETURNS bigint LANGUAGE sql SET search_path FROM CURRENT AS $$
    INSERT INTO stored_mail (worker_id, state, id, sent_at, deadline, body, idempotency_key)
    VALUES (0, 'answered', _row_id_from(nextval('mail_id')), clock_timestamp(), _key_ends(), what, _key_of_form(form)) RETURNING id
$$;

CREATE OR REPLACE FUNCTION _last_action(what jsonb) RETURNS timestamptz LANGUAGE sql STABLE SET search_path FROM CURRENT AS $$
    SELECT max(sent_at) FROM stored_mail WHERE worker_id = 0 AND state = 'answered' AND body = what
$$;

-- A row, retired or not, and its mail `of_mail` if that is given. See src/ui/action/subject.rs.
CREATE OR REPLACE FUNCTION _row_to_act_on(of_kind text, of_key text, of_mail bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    row_id CONSTANT bigint := _live_or_retired_id(of_kind, of_key);
    saved CONSTANT jsonb := (SELECT value FROM saved_checkpoint WHERE worker_id = row_id AND slot = 0);
    -- The error ends in the id of what the row fails on; see actors/src/worker/mail/blame.rs.
    blamed CONSTANT text := (SELECT substring(last_error FROM ' pgfleet mail set-aside .* (-?[0-9]+)$')
                             FROM slot WHERE worker_id = row_id AND slot = 0 AND failures > 0);
    w record;
    cursor_name text;
BEGIN
    SELECT * INTO w FROM (
        SELECT false AS is_retired, id, scope, poll_rate, target, weight, requires, suspended, suspended_reason, switched_at, config FROM worker
        UNION ALL
        SELECT true, id, scope, poll_rate, target, weight, requires, suspended, suspended_reason, switched_at, config FROM retired_worker
    ) either WHERE id = row_id;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    -- Only its checkpoint tells a cursor or a schedule from a plain worker whose config looks like theirs.
    IF _sort_of(w.config) = 'cursor' AND (saved ?| '{identity,after_id}' OR saved = '{}') THEN
        cursor_name := CASE WHEN of_key LIKE '%' || (w.config #>> '{shard,index}')
                            THEN regexp_replace(left(of_key, -length(w.config #>> '{shard,index}')), '/$', '') ELSE of_key END;
    END IF;
    RETURN jsonb_build_object(
        'is_retired', w.is_retired, 'poll_rate', _seconds(w.poll_rate), 'target', w.target, 'weight', w.weight,
        'suspended_at', CASE WHEN w.suspended THEN w.switched_at END, 'suspended_reason', w.suspended_reason,
        'is_from_query', EXISTS (SELECT FROM lease l WHERE _is_live(l) AND 'pgfleet.rows_from.' || of_kind = ANY (kinds)),
        'holder', (SELECT l.name FROM slot s JOIN lease l ON l.id = s.lease_id WHERE s.worker_id = row_id AND _is_live(l) ORDER BY s.slot LIMIT 1),
        'is_moving', EXISTS (SELECT FROM slot s WHERE worker_id = row_id
                               AND (offer_ends > now() OR EXISTS (SELECT FROM move_request q WHERE q.token = s.token))),
        'receivers', ARRAY(
            SELECT DISTINCT l.name FROM lease l LEFT JOIN lease_load d ON d.lease_id = l.id AND d.kind = of_kind COLLATE "C"
            WHERE l.id IN (SELECT _member_ids() EXCEPT SELECT _leases_with(row_id)) AND NOT _is_silent(l.expires_at, l.ttl)
              AND _is_eligible(l.kinds, l.scope, l.labels, of_kind, w.scope, w.requires)
              AND (coalesce(d.weight, 0) + w.weight > (l.ceilings -> of_kind)::numeric) IS NOT TRUE ORDER BY 1),
        'schedule', CASE WHEN jsonb_typeof(saved) = 'object' AND saved ? 'after' THEN _schedule_of(w.config) END,
        'fired_at', _last_action(jsonb_build_array('fire', of_kind, of_key)),
        'cursor', CASE WHEN cursor_name IS NOT NULL THEN jsonb_build_object(
            'name', cursor_name, 'shards', w.config #>> '{shard,of}', 'rewound_at', _last_action(jsonb_build_array('rewind', of_kind, cursor_name))) END,
        'blocker', (SELECT jsonb_build_object('id', blamed, 'is_table_row', state = 'suspect' OR lane IS NOT NULL) FROM stored_mail
                    WHERE blamed IS NOT NULL AND worker_id = row_id AND state IN ('suspect', 'waiting') AND refusal IS NULL
                      AND coalesce(sent_as, id)::text = blamed LIMIT 1),
        'mail', (SELECT jsonb_build_object('state', state, 'set_aside_at', set_aside_at, 'deliver_at', deliver_at, 'timer', timer,
                                           'reason', refusal, 'body', body::text,
                                           'waits_in_lane', lane IS NOT NULL AND refusal IS NOT DISTINCT FROM _waits_in_lane())
                 FROM stored_mail WHERE of_mail IS NOT NULL AND worker_id = row_id AND state IN ('delayed', 'set_aside', 'waiting')
                   AND coalesce(sent_as, id) = of_mail LIMIT 1),
        'set_aside', (SELECT jsonb_build_object('count', count(*), 'last_at', max(set_aside_at)) FROM (
            SELECT set_aside_at FROM stored_mail WHERE worker_id = row_id AND state = 'set_aside' AND (lane IS NULL OR refusal <> _waits_in_lane())
            ORDER BY id LIMIT _mailbox_limit()) first));
END $$;

-- The leases of this name that are yet to drain, and by kind, the rows that would then have no replica. Those are rows that
-- it holds, or could take from a replica that is draining. A standby of the same scope takes a drained replica's place.
-- If the others have too little room, any of a kind's rows may stop.
CREATE OR REPLACE FUNCTION _replica_to_drain(replica text) RETURNS jsonb
LANGUAGE sql STABLE SET search_path FROM CURRENT SET jit = off AS $$
    WITH live AS MATERIALIZED (
        SELECT *, _is_silent(l.expires_at, l.ttl) AS is_silent FROM lease l WHERE _is_live(l) AND NOT _is_draining(l)
    ), heirs AS MATERIALIZED (
        SELECT * FROM live WHERE name <> replica AND NOT is_silent
          AND (active_since IS NOT NULL OR scope IN (SELECT scope FROM live WHERE name = replica AND active_since IS NOT NULL))
    ), held AS (
        SELECT w.kind, w.scope, w.requires, count(*) AS rows,
               sum(sum(w.weight)) OVER (PARTITION BY w.kind, w.requires) AS weight, (array_agg(w.key ORDER BY w.key))[:5] AS keys
        FROM worker w WHERE id IN (SELECT worker_id FROM slot WHERE lease_id IN (SELECT id FROM lease l WHERE _is_live(l) AND (name = replica OR _is_draining(l))))
          AND NOT suspended AND target IS DISTINCT FROM 0 AND NOT starts_with(kind, 'pgfleet.')
          AND (target = 1 OR NOT EXISTS (SELECT FROM slot WHERE worker_id = w.id AND lease_id IN (SELECT id FROM heirs)))
        GROUP BY 1, 2, 3
    ), judged AS (
        SELECT held.*, takers > 0 AS lacks_room FROM held,
        LATERAL (SELECT count(*) AS takers, sum(greatest(coalesce((h.ceilings -> held.kind)::numeric, 1e18) - coalesce(d.weight, 0), 0)) AS room
                 FROM heirs h LEFT JOIN lease_load d ON d.lease_id = h.id AND d.kind = held.kind
                 WHERE _is_eligible(h.kinds, h.scope, h.labels, held.kind, held.scope, held.requires)) others
        WHERE (takers = 0 OR room < weight)
          AND EXISTS (SELECT FROM live WHERE name = replica AND _is_eligible(kinds, scope, labels, held.kind, held.scope, held.requires))
    )
    SELECT jsonb_build_object(
        'is_live', EXISTS (SELECT FROM lease l WHERE name = replica AND _is_live(l)),
        'started_at', (SELECT max(started_at) FROM live WHERE name = replica),
        'stopping', ARRAY(
            SELECT jsonb_build_object('kind', kind, 'lacks_room', lacks_room, 'rows', sum(rows),
                                      'keys', CASE count(*) WHEN 1 THEN min(keys) ELSE (array_agg(keys[1]))[:5] END)
            FROM judged GROUP BY kind, lacks_room ORDER BY lacks_room, kind))
$$;
