-- Today's tables. A new schema is made from this file, and an older one gets here by migrations.
--
-- Public, and kept in later versions: the tables `worker` and `setting`, the views, and the
-- functions whose names do not begin with an underscore. Everything else is internal.

CREATE TABLE migration (
    version         integer PRIMARY KEY,
    -- A library that knows only versions below this one refuses to start.
    compatible_from integer NOT NULL,
    applied_at      timestamptz NOT NULL DEFAULT now()
);

-- The low bits of a row's id; see `_row_id_from`.
CREATE SEQUENCE row_id;

CREATE TABLE worker (
    kind             text COLLATE "C" NOT NULL,
    key              text COLLATE "C" NOT NULL,
    scope            text COLLATE "C" NOT NULL DEFAULT '',
    poll_rate        interval NOT NULL DEFAULT '1 second',
    target           integer DEFAULT 1,
    suspended        boolean NOT NULL DEFAULT false,
    suspended_reason text,
    config           jsonb NOT NULL DEFAULT '{}',
    id               bigint NOT NULL UNIQUE DEFAULT _next_row_id(),
    switched_at      timestamptz NOT NULL DEFAULT now(),
    configured_at    timestamptz NOT NULL DEFAULT statement_timestamp(),
    requires         jsonb NOT NULL DEFAULT '{}',
    weight           integer NOT NULL DEFAULT 1,
    expression_set_at timestamptz,
    earlier_expressions jsonb,
    PRIMARY KEY (kind, key),
    CONSTRAINT kind_is_1_to_128_bytes CHECK (octet_length(kind) BETWEEN 1 AND 128),
    CONSTRAINT key_is_at_most_512_bytes CHECK (octet_length(key) <= 512),
    CONSTRAINT scope_is_at_most_512_bytes CHECK (octet_length(scope) <= 512),
    CONSTRAINT scope_has_no_empty_part CHECK (scope = '' OR '/' || scope || '/' NOT LIKE '%//%'),
    CONSTRAINT poll_rate_is_1_ms_to_366_days CHECK (extract(epoch FROM poll_rate) BETWEEN 0.001 AND 31622400),
    CONSTRAINT target_is_0_to_10000 CHECK (target BETWEEN 0 AND 10000),
    CONSTRAINT config_is_at_most_1_mib CHECK (octet_length(config::text) <= 1048576)
);
-- These hold for every row. NOT VALID only spares the migration that adds them a scan of the table.
ALTER TABLE worker
    ADD CONSTRAINT kind_prefix_pgfleet_is_reserved
        CHECK (kind NOT LIKE 'pgfleet.%' OR kind = 'pgfleet.manager' OR starts_with(kind, 'pgfleet.rows_from.')) NOT VALID,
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
COMMENT ON TABLE worker IS 'One row for each worker that pgfleet keeps running.';
COMMENT ON COLUMN worker.target IS 'How many replicas run the row at once. NULL is one on every replica.';
COMMENT ON COLUMN worker.configured_at IS 'When the row was declared, or its config last changed.';
COMMENT ON COLUMN worker.requires IS 'The labels that its holder must have, as an object of strings.';
COMMENT ON COLUMN worker.weight IS 'Its cost against other rows of its kind.';
COMMENT ON COLUMN worker.expression_set_at IS 'Internal. When a schedule''s expression or zone was set, if that was before configured_at.';
COMMENT ON COLUMN worker.earlier_expressions IS 'Internal. A schedule''s last 16 expressions before this one, which may still be owed firings.';
COMMENT ON COLUMN worker.id IS 'Internal. Tells a row from an earlier one of the same kind and key.';
COMMENT ON COLUMN worker.switched_at IS 'Internal. When the row was suspended or disabled, or else when its scope, required labels, target or suspension last changed.';

-- Retired rows; see retired.sql. No name or id is both here and in `worker`.
CREATE TABLE retired_worker (
    kind             text COLLATE "C" NOT NULL,
    key              text COLLATE "C" NOT NULL,
    id               bigint NOT NULL UNIQUE,
    retired_at       timestamptz NOT NULL DEFAULT now(),
    -- The other columns of `worker`, as they were.
    scope            text COLLATE "C",
    poll_rate        interval,
    target           integer,
    suspended        boolean,
    suspended_reason text,
    config           jsonb,
    switched_at      timestamptz,
    configured_at    timestamptz,
    requires         jsonb,
    weight           integer,
    expression_set_at timestamptz,
    earlier_expressions jsonb,
    PRIMARY KEY (kind, key)
);
CREATE INDEX retired_cursor_idx ON retired_worker (id) WHERE config ? 'follow';

-- The kinds that are on demand. They are kept apart from the leases, so that senders know them while every replica is down.
CREATE TABLE on_demand_kind (kind text COLLATE "C" PRIMARY KEY);

-- On-demand rows that may be retired although they have mail; see on_demand.sql. It has no key, so no writer waits for another.
CREATE TABLE summons (worker_id bigint NOT NULL);
ALTER TABLE summons REPLICA IDENTITY FULL;
CREATE INDEX ON summons (worker_id);

-- Removed and retired rows, until their claims have ended and they have been swept. One that has no claim may lack its name.
CREATE TABLE worker_removal (id bigint PRIMARY KEY, kind text COLLATE "C", key text COLLATE "C");
CREATE INDEX worker_removal_name_idx ON worker_removal (kind, key);

-- The change feed; see feed.sql.
CREATE TABLE change (
    xid  xid8 NOT NULL DEFAULT pg_current_xact_id(),
    what text NOT NULL, -- row, move, claimed, freed, wake, mail, ask, delayed, loads, members, truncate or settled
    -- The ids of rows. For mail or asks, those of the mail follow; see `_mailed_rows`. For delayed mail, its due time in microseconds.
    ids  bigint[],
    -- The kinds in which loads have changed.
    kinds text[]
);
ALTER TABLE change ALTER ids SET STORAGE EXTERNAL;
-- Under a publication FOR ALL TABLES, a table with neither a key nor this refuses every DELETE.
ALTER TABLE change REPLICA IDENTITY FULL;
CREATE INDEX ON change (xid);

-- How far things have been tidied away. It has one row.
CREATE TABLE horizon (
    one           boolean PRIMARY KEY DEFAULT true CHECK (one),
    -- The entries that this snapshot sees are gone.
    pruned        pg_snapshot NOT NULL DEFAULT pg_current_snapshot(),
    -- Those that this one sees go next.
    marked        pg_snapshot NOT NULL DEFAULT pg_current_snapshot(),
    marked_at     timestamptz NOT NULL DEFAULT now(),
    -- No history is older. It keeps the sweep off dead rows that an old snapshot preserves.
    history_floor timestamptz NOT NULL DEFAULT '-infinity',
    -- Where this round of tidying goes on in each table. NULL once it has finished with that table.
    next_change   xid8,
    last_wake_id  bigint,
    last_wake_xid xid8,
    last_removal  bigint,
    asks_due_at   timestamptz,
    -- The longest `history_retention` among the replicas, in microseconds, and when one last asked for it.
    longest_retention  bigint NOT NULL DEFAULT 0,
    retention_asked_at timestamptz NOT NULL DEFAULT '-infinity',
    -- The dashboard's forms carry a token that is made from this.
    form_secret        uuid NOT NULL DEFAULT gen_random_uuid()
);
INSERT INTO horizon DEFAULT VALUES;

CREATE TABLE setting (
    one    boolean PRIMARY KEY DEFAULT true CHECK (one),
    notify boolean NOT NULL DEFAULT true
);
INSERT INTO setting DEFAULT VALUES;
COMMENT ON COLUMN setting.notify IS 'Whether changes send NOTIFY. Without it, replicas find them at their next reconcile.';

-- When the last NOTIFY to all went out; see `_notify`. A sequence is written without a lock.
CREATE SEQUENCE notified_at;

-- Which leases have had a NOTIFY of their own just now, and which row was woken last; see `_notify`.
CREATE SEQUENCE notified_leases;
CREATE SEQUENCE notified_wake;

-- The wakes that have not had their tick. Each caller's key is its own, so none waits for another.
CREATE TABLE wake_request (
    worker_id bigint NOT NULL,
    xid       xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (worker_id, xid)
);

-- The extra firings that were asked for. Each is deleted by the transaction that records its firing, or withdraws it.
CREATE TABLE fire_request (
    worker_id bigint NOT NULL,
    asked_at  timestamptz NOT NULL,
    PRIMARY KEY (worker_id, asked_at)
);

-- Mail that has not been answered; see mail.sql.
CREATE TABLE stored_mail (
    worker_id    bigint NOT NULL,
    id           bigint NOT NULL,
    sent_at      timestamptz NOT NULL DEFAULT now(),
    -- An ask has these two. In any state but `waiting`, the deadline is when the row is swept.
    asker        bigint,
    deadline     timestamptz,
    set_aside_at timestamptz,
    -- Of a row that is `counted`: the mailbox cannot be full before the sequence `mail_id` has reached this.
    recount_at   bigint NOT NULL DEFAULT 0,
    -- It is delayed, waiting, set_aside or lapsed. An ask lapses when it is withdrawn, or swept after its deadline.
    -- A row that is `counted` or `counted_delayed` is no mail but a count, and one that is `answered` or `requested` is a key.
    -- One that is `suspect` or `staged` is a cursor's; see copies.sql.
    state        text COLLATE "C" NOT NULL DEFAULT 'waiting',
    refusal      text,
    body         jsonb NOT NULL,
    -- The last mail that its transaction had sent to the same row. See `_read_mail`.
    follows      bigint,
    -- When delayed mail is or was due, and the id that it had until then; see timers.sql.
    deliver_at   timestamptz,
    sent_as      bigint,
    timer        text COLLATE "C",
    -- See keys.sql. The arrays have the later asks that wait for this one's answer.
    idempotency_key text COLLATE "C",
    fingerprint     bytea,
    repeat_askers   bigint[],
    repeat_ids      bigint[],
    traceparent     text,
    -- How many tries at it have failed, and how many have killed their holders; see tries.sql.
    failures        integer NOT NULL DEFAULT 0,
    crashes         integer NOT NULL DEFAULT 0,
    -- Only a cursor's copy of a row has this. Copies in one lane are replayed in order.
    lane            text COLLATE "C",
    PRIMARY KEY (worker_id, state, id)
);
CREATE INDEX stored_mail_deadline_idx ON stored_mail (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX stored_mail_set_aside_idx ON stored_mail (worker_id, set_aside_at) WHERE state = 'set_aside';
CREATE INDEX stored_mail_due_idx ON stored_mail (deliver_at, id) WHERE state = 'delayed';
CREATE UNIQUE INDEX stored_mail_timer_idx ON stored_mail (worker_id, timer) WHERE timer IS NOT NULL;
CREATE UNIQUE INDEX stored_mail_key_idx ON stored_mail (worker_id, idempotency_key) WHERE idempotency_key IS NOT NULL;

-- The low bits of a mail's id.
CREATE SEQUENCE mail_id;

-- The answers that their askers have not confirmed yet. Each has a refusal or a reply.
CREATE TABLE ask_reply (
    asker    bigint NOT NULL,
    id       bigint NOT NULL,
    deadline timestamptz NOT NULL,
    refusal  text,
    reply    jsonb,
    PRIMARY KEY (asker, id)
);
CREATE INDEX ask_reply_deadline_idx ON ask_reply (deadline);

CREATE TABLE lease (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name       text NOT NULL,
    scope      text COLLATE "C" NOT NULL,
    kinds      text[] NOT NULL,
    pinned     text[] NOT NULL,
    -- Begins the application_name of its fenced transactions.
    tag        text NOT NULL DEFAULT 'pgfleet:' || right(replace(gen_random_uuid()::text, '-', ''), 15),
    ttl        interval NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    renewals   bigint NOT NULL DEFAULT 0,
    -- Claim attempts from before this epoch are void.
    epoch      bigint NOT NULL DEFAULT 0,
    -- Set by the first sweep, so that not even a clock that goes back can revive it.
    ended      boolean NOT NULL DEFAULT false,
    draining   boolean NOT NULL DEFAULT false,
    -- The version of the replica's library.
    version    text NOT NULL,
    labels     jsonb NOT NULL DEFAULT '{}',
    size       integer NOT NULL DEFAULT 1,
    -- The most weight that it claims, by kind.
    ceilings   jsonb NOT NULL DEFAULT '{}',
    -- The number of its last session, and how long that may be gone. With no grace it is not watched; see sessions.sql.
    session     bigint NOT NULL DEFAULT 0,
    crash_grace interval,
    -- What the history says of its claims, if it was ended before its time.
    end_reason  text,
    -- The version of the schema that the replica's library knows. No other can take a lease.
    format      integer NOT NULL,
    -- What the replica tells the others of its failures. Only the array `sick_in` is read here.
    health      jsonb NOT NULL DEFAULT '{}',
    -- Since when it has had a place under its scope's manager row. NULL while it stands by or drains.
    active_since timestamptz,
    -- Those of its kinds that are on demand.
    on_demand  text[] NOT NULL DEFAULT '{}',
    CONSTRAINT live_replica_knows_this_schema CHECK (ended OR format = 3)
);

-- Leases that `drain` was called on. Its caller's transaction may stay open, so it locks no lease.
CREATE TABLE drain_request (lease_id bigint NOT NULL);
ALTER TABLE drain_request REPLICA IDENTITY FULL;

-- One slot of a row: who holds it, who is to get it, and how it is doing. Its first claim makes it.
--
-- It is updated in place, and the spare room keeps those updates on its page. The fence locks it FOR KEY
-- SHARE, which a report does not wait for. Whatever ends a claim must first lock it FOR UPDATE.
--
-- It has no foreign key to its row: removing the row revokes the claim, as `worker_id` then names
-- nothing, but the slot stays held until the instance has stopped.
CREATE TABLE slot (
    worker_id     bigint NOT NULL,
    -- On a row with no limit, minus the lease's id.
    slot          bigint NOT NULL,

    -- The claim. A free slot has no lease, and keeps the token and the weight of its last claim.
    lease_id      bigint,
    token         bigint UNIQUE,
    claimed_at    timestamptz DEFAULT clock_timestamp(),
    freed_at      timestamptz,

    -- The track record, for the next holder and for the views. `report` is the number of the claim's last report.
    report        bigint NOT NULL DEFAULT 0,
    failures      bigint NOT NULL DEFAULT 0,
    failing_since timestamptz,
    last_error_at timestamptz,
    last_run_at   timestamptz,
    retry_at      timestamptz,
    -- When the reporter meant to tick next. It is infinity for a long-running pass.
    next_tick_at  timestamptz,

    -- The offer; see moves.sql. `offer_ends` is NULL if there is none, and infinity until the giver releases the claim.
    offered_by    bigint,
    offered_to    bigint,
    offer_ends    timestamptz,

    -- How the claim counts in its lease's load.
    weight        integer NOT NULL DEFAULT 1,
    kind          text COLLATE "C" NOT NULL,
    -- Why it is on offer, or with no offer, why it came to its holder: rebalance, moved or failing.
    move_reason   text,
    -- Whether the failures were all of builds ahead of a tick.
    only_builds   boolean NOT NULL DEFAULT false,
    -- The leases that it has left because it failed there, since it last succeeded.
    failed_on     bigint[],
    last_error    text,

    -- When its holder last died, and how many have with at most ten minutes between them.
    lost_at       timestamptz,
    losses        integer NOT NULL DEFAULT 0,
    -- The ids in `stored_mail` at which the claim has recorded a try; see tries.sql.
    under_way     bigint[],
    PRIMARY KEY (worker_id, slot)
) WITH (fillfactor = 45);
CREATE INDEX slot_offer_idx ON slot (offer_ends) WHERE offer_ends IS NOT NULL;
-- For the views. Most rows have only slot 0, and so no entry in the second.
CREATE INDEX ON slot (claimed_at);
CREATE INDEX slot_beyond_first_idx ON slot (worker_id) WHERE slot <> 0;

-- The last token that was given out; see `_draw_tokens`.
CREATE SEQUENCE last_token;

-- The history. A claim gets one entry when it ends, which also says when it began. A migrated entry
-- may instead be for a claim's beginning or its end alone, and then has no `claimed_at`.
--
-- A replica's death is an entry for its manager row, with its last renewal as `claimed_at`.
CREATE TABLE claim_log (
    at         timestamptz NOT NULL DEFAULT clock_timestamp(),
    token      bigint NOT NULL,
    slot       bigint NOT NULL,
    event      text NOT NULL, -- claimed, released or expired
    kind       text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    replica    text,
    reason     text,
    claimed_at timestamptz
);
ALTER TABLE claim_log REPLICA IDENTITY FULL;
CREATE INDEX ON claim_log (at);
CREATE INDEX ON claim_log (claimed_at);
CREATE INDEX ON claim_log (kind, key);

-- A row's failures, recoveries and overlong jobs; see reports.sql.
CREATE TABLE incident (
    worker_id bigint NOT NULL,
    -- These two name the entry, so that a repeat or a report that is sent again replaces it.
    token     bigint NOT NULL,
    number    bigint NOT NULL,
    -- The report that wrote it, so that a late one cannot overwrite a newer.
    sequence  bigint NOT NULL,
    slot      bigint NOT NULL,
    count     bigint NOT NULL,
    first_at  timestamptz NOT NULL,
    at        timestamptz NOT NULL,
    -- NULL until an overlong job has ended.
    duration  interval,
    outcome   text NOT NULL, -- failed, recovered or stuck
    stuck_in  text,          -- pass or constructor
    replica   text,
    error     text,
    trace_id  text,
    PRIMARY KEY (worker_id, token, number)
);
CREATE INDEX incident_at_idx ON incident (at);
CREATE INDEX incident_unended_idx ON incident (worker_id) WHERE duration IS NULL;

-- The last successful runs of a slow row or a schedule, oldest first. They share one tuple, as a
-- million hourly rows would otherwise need twenty million.
CREATE TABLE recent_success (
    worker_id bigint NOT NULL,
    slot      bigint NOT NULL,
    -- The last run that was added, so that none is added twice.
    token     bigint NOT NULL,
    number    bigint NOT NULL,
    began     timestamptz[] NOT NULL,
    micros    bigint[] NOT NULL,
    replicas  text[] NOT NULL,
    -- Only a schedule has these: the time that each firing was for, and how many were passed over before it.
    firing_times timestamptz[],
    missed    integer[],
    PRIMARY KEY (worker_id, slot)
);

-- What the passes of one kind did on one replica in the `span` before `at`. Spans of time are in microseconds.
CREATE TABLE kind_summary (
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
    -- The same for its slowest and costliest rows.
    row_ids          bigint[] NOT NULL,
    row_passes       bigint[] NOT NULL,
    row_duration     bigint[] NOT NULL,
    row_max_duration bigint[] NOT NULL,
    row_polling      bigint[] NOT NULL,
    -- If set, the entry stands for all these kinds, in which nothing happened. The values are their `instances`.
    idle_kinds       jsonb,
    -- How many mails, firings, batches and other passes `duration` is the time of. Where it is NULL, those are the passes.
    timed            bigint,
    row_timed        bigint[]
);
ALTER TABLE kind_summary REPLICA IDENTITY FULL;
CREATE INDEX kind_summary_at_idx ON kind_summary (at);

-- What a lease holds of each kind. Apart from the lease, so that no claim delays a renewal.
CREATE TABLE lease_load (
    lease_id    bigint NOT NULL,
    kind        text COLLATE "C" NOT NULL,
    weight      bigint NOT NULL,
    -- Its claims on slots.
    slots       bigint NOT NULL,
    -- Rises with each claim, release and offer, but not with a changed weight.
    changes     bigint NOT NULL,
    -- How many of its claims have been freed. Replicas check the change feed against this.
    freed_claims bigint NOT NULL DEFAULT 0,
    -- Its claims, with those on rows that have no limit.
    claims      bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (lease_id, kind)
);
CREATE INDEX lease_load_kind_idx ON lease_load (kind);

-- Claims that `move` was called on. It has no key, as a replica must never wait for the caller's transaction.
CREATE TABLE move_request (
    token    bigint NOT NULL,
    -- 0 leaves the choice to the holder.
    to_lease bigint NOT NULL,
    weight   integer NOT NULL,
    asked_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind     text COLLATE "C" NOT NULL
);
ALTER TABLE move_request REPLICA IDENTITY FULL;
CREATE INDEX move_request_token_idx ON move_request (token);

CREATE TABLE saved_checkpoint (
    worker_id bigint NOT NULL,
    slot      bigint NOT NULL,
    saved_at  timestamptz NOT NULL DEFAULT now(),
    value     jsonb NOT NULL CONSTRAINT checkpoint_is_at_most_1_mib CHECK (octet_length(value::text) <= 1048576),
    PRIMARY KEY (worker_id, slot)
);

-- Always empty: inserting queues the trigger that fences the COMMIT.
CREATE UNLOGGED TABLE pending_fence (token bigint NOT NULL);

-- When a commit last waited in vain for its row to be unlocked, in seconds since 1970.
CREATE SEQUENCE fence_refused_at;

CREATE TABLE shared_limit (
    name         text COLLATE "C" PRIMARY KEY CONSTRAINT name_is_1_to_128_bytes CHECK (octet_length(name) BETWEEN 1 AND 128),
    -- An integer would round 0.5 up without a word.
    rate         numeric CONSTRAINT rate_is_a_whole_number_from_1_to_1_billion CHECK (rate BETWEEN 1 AND 1000000000 AND rate = trunc(rate)),
    per          interval NOT NULL DEFAULT '1 second' CONSTRAINT per_is_10_ms_to_31_days CHECK (per BETWEEN '10 ms' AND '31 days'),
    burst        integer NOT NULL DEFAULT 0 CONSTRAINT burst_is_0_to_1_million CHECK (burst BETWEEN 0 AND 1000000),
    at_once      integer CONSTRAINT at_once_is_1_to_1_million CHECK (at_once BETWEEN 1 AND 1000000),
    paused_until timestamptz CONSTRAINT pause_has_an_end CHECK (isfinite(paused_until)),
    rate_set_at  timestamptz NOT NULL DEFAULT clock_timestamp() CONSTRAINT rate_set_at_is_a_time CHECK (isfinite(rate_set_at)),
    CONSTRAINT limit_has_a_rate_or_an_at_once CHECK (rate IS NOT NULL OR at_once IS NOT NULL),
    CONSTRAINT burst_is_at_most_10_years_of_the_rate CHECK (burst * date_part('epoch', per) <= 315360000 * greatest(rate, 1)),
    CONSTRAINT burst_needs_a_rate CHECK (rate IS NOT NULL OR burst = 0)
);
COMMENT ON TABLE shared_limit IS 'The limits that the whole fleet shares: at most `rate` permits in any `per`, and `at_once` at one time.';

-- What has been lent of a limit, for one key. Whoever borrows locks this row.
CREATE TABLE limit_budget (
    name         text COLLATE "C" NOT NULL,
    key          text COLLATE "C" NOT NULL,
    rate_set_at  timestamptz NOT NULL,
    next_turn_at timestamptz,
    paused_until timestamptz,
    seen_at      timestamptz,
    needed_until timestamptz NOT NULL DEFAULT now(),
    -- The turns that were lent in this period and in the one before, for the view.
    period       bigint NOT NULL DEFAULT 0,
    lent         bigint NOT NULL DEFAULT 0,
    lent_before  bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (name, key)
) WITH (fillfactor = 80);
CREATE INDEX limit_budget_needed_until_idx ON limit_budget (needed_until);

-- What one process holds and wants of a budget. Its places count while its lease is live.
CREATE TABLE limit_share (
    name          text COLLATE "C" NOT NULL,
    key           text COLLATE "C" NOT NULL,
    borrower      bigint NOT NULL,
    last_call     bigint NOT NULL,
    lease_id      bigint,
    places        integer NOT NULL,
    wanted        integer NOT NULL,
    rank          bigint,
    -- Its callers that have no permit yet. This and `wanted` hold until it should have called again.
    waiting       integer NOT NULL,
    waiting_until timestamptz NOT NULL,
    PRIMARY KEY (name, key, borrower)
) WITH (fillfactor = 80);
