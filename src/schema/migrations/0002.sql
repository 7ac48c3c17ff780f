-- Migration 2: labels and weights, mail, requested firings, and the record of runs.
--
-- Restoring a dump of version 1 with --clean leaves this migration's new objects behind, hence the
-- IF NOT EXISTS.

CREATE TABLE IF NOT EXISTS worker_removal (id bigint PRIMARY KEY);
CREATE SEQUENCE IF NOT EXISTS fence_refused_at;

CREATE TABLE IF NOT EXISTS lease_load (
    lease_id    bigint NOT NULL,
    kind        text COLLATE "C" NOT NULL,
    weight      bigint NOT NULL,
    slots       bigint NOT NULL,
    plain_slots bigint NOT NULL,
    changes     bigint NOT NULL,
    freed_claims bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (lease_id, kind)
);

CREATE TABLE IF NOT EXISTS claim_placement (
    token        bigint PRIMARY KEY,
    weight       integer NOT NULL DEFAULT 1,
    has_requires boolean NOT NULL DEFAULT false,
    arrival      text -- moved or failing
);

CREATE TABLE IF NOT EXISTS offer (
    token        bigint PRIMARY KEY,
    worker_id    bigint NOT NULL,
    slot         bigint NOT NULL,
    from_lease   bigint NOT NULL,
    to_lease     bigint NOT NULL,
    expires_at   timestamptz,
    weight       integer NOT NULL,
    has_requires boolean NOT NULL,
    kind         text COLLATE "C" NOT NULL,
    reason       text NOT NULL -- rebalance, moved or failing
);
CREATE INDEX IF NOT EXISTS offer_worker_id_idx ON offer (worker_id);

CREATE TABLE IF NOT EXISTS move_request (
    token    bigint NOT NULL,
    to_lease bigint NOT NULL,
    weight   integer NOT NULL,
    asked_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind     text COLLATE "C" NOT NULL
);
ALTER TABLE move_request REPLICA IDENTITY FULL;
CREATE INDEX IF NOT EXISTS move_request_token_idx ON move_request (token);

CREATE TABLE IF NOT EXISTS sickness (
    lease_id      bigint NOT NULL,
    kind          text COLLATE "C" NOT NULL,
    since         timestamptz NOT NULL DEFAULT now(),
    trials        integer NOT NULL DEFAULT 0,
    next_trial_at timestamptz NOT NULL DEFAULT now() + interval '1 minute',
    trial_token   bigint,
    PRIMARY KEY (lease_id, kind)
);

CREATE TABLE IF NOT EXISTS fire_request (
    worker_id bigint NOT NULL,
    asked_at  timestamptz NOT NULL,
    PRIMARY KEY (worker_id, asked_at)
);

CREATE TABLE IF NOT EXISTS stored_mail (
    worker_id    bigint NOT NULL,
    id           bigint NOT NULL,
    sent_at      timestamptz NOT NULL DEFAULT now(),
    asker        bigint,
    deadline     timestamptz,
    set_aside_at timestamptz,
    recount_at   bigint NOT NULL DEFAULT 0,
    state        text COLLATE "C" NOT NULL DEFAULT 'waiting',
    refusal      text,
    body         jsonb NOT NULL,
    PRIMARY KEY (worker_id, state, id)
);
CREATE INDEX IF NOT EXISTS stored_mail_deadline_idx ON stored_mail (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX IF NOT EXISTS stored_mail_set_aside_idx ON stored_mail (set_aside_at) WHERE state = 'set_aside';

CREATE SEQUENCE IF NOT EXISTS mail_id;
CREATE SEQUENCE IF NOT EXISTS notified_leases;
CREATE SEQUENCE IF NOT EXISTS notified_wake;

CREATE TABLE IF NOT EXISTS ask_reply (
    asker    bigint NOT NULL,
    id       bigint NOT NULL,
    deadline timestamptz NOT NULL,
    refusal  text,
    reply    jsonb,
    PRIMARY KEY (asker, id)
);
CREATE INDEX IF NOT EXISTS ask_reply_deadline_idx ON ask_reply (deadline);

CREATE TABLE IF NOT EXISTS incident (
    worker_id bigint NOT NULL,
    token     bigint NOT NULL,
    number    bigint NOT NULL,
    sequence  bigint NOT NULL,
    slot      bigint NOT NULL,
    count     bigint NOT NULL,
    first_at  timestamptz NOT NULL,
    at        timestamptz NOT NULL,
    duration  interval,
    outcome   text NOT NULL,
    stuck_in  text,
    replica   text,
    error     text,
    PRIMARY KEY (worker_id, token, number)
);
CREATE INDEX IF NOT EXISTS incident_at_idx ON incident (at);
CREATE INDEX IF NOT EXISTS incident_unended_idx ON incident (worker_id) WHERE duration IS NULL;

CREATE TABLE IF NOT EXISTS recent_success (
    worker_id bigint NOT NULL,
    slot      bigint NOT NULL,
    token     bigint NOT NULL,
    number    bigint NOT NULL,
    began     timestamptz[] NOT NULL,
    micros    bigint[] NOT NULL,
    replicas  text[] NOT NULL,
    PRIMARY KEY (worker_id, slot)
);

CREATE TABLE IF NOT EXISTS kind_summary (
    at               timestamptz NOT NULL,
    lease_id         bigint NOT NULL,
    span             bigint NOT NULL,
    instances        bigint NOT NULL,
    claims           bigint NOT NULL,
    passes           bigint NOT NULL,
    failures         bigint NOT NULL,
    duration         bigint NOT NULL,
    max_duration     bigint NOT NULL,
    polling          bigint NOT NULL,
    lateness         bigint NOT NULL,
    max_lateness     bigint NOT NULL,
    kind             text COLLATE "C" NOT NULL,
    replica          text NOT NULL,
    row_ids          bigint[] NOT NULL,
    row_passes       bigint[] NOT NULL,
    row_duration     bigint[] NOT NULL,
    row_max_duration bigint[] NOT NULL,
    row_polling      bigint[] NOT NULL
);
ALTER TABLE kind_summary REPLICA IDENTITY FULL;
CREATE INDEX IF NOT EXISTS kind_summary_at_idx ON kind_summary (at);

TRUNCATE worker_removal, fire_request, stored_mail, ask_reply, lease_load, claim_placement, offer, move_request, sickness,
         incident, recent_success, kind_summary;

-- The new objects get the grants of their nearest kin, so that replicas and backups carry on.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s ON %I TO %s', acl.privilege_type, pair.added,
                      CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM (VALUES ('worker_removal', 'saved_checkpoint'), ('fence_refused_at', 'notified_at'),
                     ('lease_load', 'holding'), ('claim_placement', 'holding'), ('offer', 'holding'),
                     ('sickness', 'holding'), ('move_request', 'drain_request'),
                     ('fire_request', 'saved_checkpoint'), ('stored_mail', 'saved_checkpoint'),
                     ('incident', 'track_record'), ('recent_success', 'track_record'), ('kind_summary', 'track_record'),
                     ('ask_reply', 'saved_checkpoint'), ('mail_id', 'notified_at'),
                     ('notified_leases', 'notified_at'), ('notified_wake', 'notified_at')) AS pair (added, model)
        JOIN pg_class ON oid = pair.model::regclass, aclexplode(relacl) AS acl
        WHERE acl.grantee <> relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- Removed rows whose checkpoints have not been swept yet.
INSERT INTO worker_removal
(SELECT worker_id FROM saved_checkpoint UNION ALL SELECT worker_id FROM track_record UNION ALL SELECT worker_id FROM claim)
EXCEPT SELECT id FROM worker;

CREATE INDEX IF NOT EXISTS claim_lease_idx ON claim (lease_id, token) WHERE NOT starts_with(kind, 'pgfleet.');

ALTER TABLE worker
    ADD COLUMN requires jsonb NOT NULL DEFAULT '{}', ADD COLUMN weight integer NOT NULL DEFAULT 1,
    ADD COLUMN expression_set_at timestamptz,
    ADD CONSTRAINT weight_is_1_to_1000000 CHECK (weight BETWEEN 1 AND 1000000) NOT VALID,
    ADD CONSTRAINT requires_is_an_object_of_strings
        CHECK (requires = '{}' OR jsonb_typeof(requires) = 'object' AND NOT requires @? 'strict $.* ? (@.type() != "string")') NOT VALID,
    ADD CONSTRAINT requires_has_at_most_32_labels
        CHECK (requires = '{}' OR (_measure_labels(requires)).how_many <= 32) NOT VALID,
    ADD CONSTRAINT label_names_are_1_to_128_bytes
        CHECK (requires = '{}' OR (_measure_labels(requires)).shortest_name > 0 AND (_measure_labels(requires)).longest_name <= 128) NOT VALID,
    ADD CONSTRAINT label_values_are_at_most_512_bytes
        CHECK (requires = '{}' OR (_measure_labels(requires)).longest_value <= 512) NOT VALID,
    ADD CONSTRAINT manager_row_requires_no_labels CHECK (kind <> 'pgfleet.manager' OR requires = '{}') NOT VALID;
COMMENT ON COLUMN worker.requires IS 'The labels that its holder must have, as an object of strings.';
COMMENT ON COLUMN worker.weight IS 'Its cost against other rows of its kind.';
COMMENT ON COLUMN worker.expression_set_at IS 'Internal. When a schedule''s expression or zone was set, if that was before configured_at.';
COMMENT ON COLUMN worker.switched_at IS 'Internal. When the scope, required labels, target or suspension last changed.';
ALTER TABLE lease
    ADD COLUMN version text NOT NULL DEFAULT '0.1.0', ADD COLUMN labels jsonb NOT NULL DEFAULT '{}',
    ADD COLUMN size integer NOT NULL DEFAULT 1, ADD COLUMN ceilings jsonb NOT NULL DEFAULT '{}',
    ADD COLUMN session bigint NOT NULL DEFAULT 0, ADD COLUMN crash_grace interval, ADD COLUMN end_reason text;
ALTER TABLE track_record
    ADD COLUMN only_builds boolean NOT NULL DEFAULT false, ADD COLUMN failed_on bigint[], ADD COLUMN next_tick_at timestamptz;
ALTER TABLE saved_checkpoint ADD COLUMN due_at timestamptz;
ALTER TABLE horizon
    ADD COLUMN next_change xid8, ADD COLUMN last_wake_id bigint, ADD COLUMN last_wake_xid xid8,
    ADD COLUMN last_removal bigint, ADD COLUMN asks_due_at timestamptz;

DROP TABLE holding;
DROP FUNCTION _prune(pg_snapshot), _end_lease(bigint, text, text), _count(bigint, text[], integer),
              _free(bigint[], text, text), _claimable(bigint, bigint[], boolean[]);

-- These only carry their grants. Their definitions replace them once all migrations have run.
CREATE OR REPLACE FUNCTION tell(kind text, key text, body jsonb) RETURNS bigint LANGUAGE sql RETURN NULL::bigint;
CREATE VIEW mail AS SELECT;
CREATE VIEW run AS SELECT;
CREATE VIEW activity AS SELECT;
CREATE VIEW row_activity AS SELECT;

-- Mail goes to the replicas' roles alone, whatever the default privileges say, as they can write to the
-- mailboxes anyway. The other views go to whoever may read `worker_state`, with its options.
REVOKE EXECUTE ON FUNCTION tell(text, text, jsonb) FROM PUBLIC;
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format(action, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM (SELECT 1 AS step, 'REVOKE EXECUTE ON FUNCTION tell(text, text, jsonb) FROM %s' AS action, acl.grantee
              FROM pg_proc, aclexplode(proacl) AS acl WHERE oid = 'tell(text, text, jsonb)'::regprocedure
              UNION ALL
              SELECT 2, 'GRANT EXECUTE ON FUNCTION tell(text, text, jsonb) TO %1$s; GRANT SELECT ON mail TO %1$s', acl.grantee
              FROM pg_class, aclexplode(relacl) AS acl WHERE oid = 'claim'::regclass AND acl.privilege_type = 'INSERT'
              UNION ALL
              SELECT 2, 'GRANT SELECT ON run, activity, row_activity TO %s', acl.grantee
              FROM pg_class, aclexplode(relacl) AS acl WHERE oid = 'worker_state'::regclass AND acl.privilege_type = 'SELECT') changes
        WHERE grantee <> (SELECT relowner FROM pg_class WHERE oid = 'claim'::regclass)
        ORDER BY step
    LOOP
        EXECUTE statement;
    END LOOP;
    FOR statement IN
        SELECT format('ALTER VIEW %I SET (%s)', added, array_to_string(reloptions, ', '))
        FROM pg_class, unnest('{run, activity, row_activity}'::text[]) AS added
        WHERE oid = 'worker_state'::regclass AND reloptions IS NOT NULL
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
