-- Migration 2, first part: what takes time on a large fleet. No renewal waits for any of it.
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

-- Removed rows whose checkpoints have not been swept yet. The second part adds those that are
-- removed after this snapshot.
SELECT set_config('pgfleet.removals_seen', pg_current_snapshot()::text, true);
INSERT INTO worker_removal
(SELECT worker_id FROM saved_checkpoint UNION ALL SELECT worker_id FROM track_record UNION ALL SELECT worker_id FROM claim)
EXCEPT SELECT id FROM worker
ON CONFLICT DO NOTHING;

-- A claim that waited for the index instead of this lock would have `lease` locked meanwhile.
SELECT _lock_claims();
CREATE INDEX IF NOT EXISTS claim_lease_idx ON claim (lease_id, token) WHERE NOT starts_with(kind, 'pgfleet.');

-- No claim changes from here to the commit, so these counts stay true.
LOCK claim IN SHARE MODE;
INSERT INTO lease_load
SELECT lease_id, kind, count(*), count(*) FILTER (WHERE slot >= 0), count(*) FILTER (WHERE slot >= 0), 0
FROM claim WHERE kind <> 'pgfleet.manager' GROUP BY lease_id, kind;
