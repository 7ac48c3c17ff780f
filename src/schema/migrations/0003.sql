-- Migration 3. The functions and triggers that it finds are those of version 1 or of version 2.

-- Only replicas that know this schema can take a lease.
ALTER TABLE lease ALTER version DROP DEFAULT, ADD COLUMN format integer NOT NULL DEFAULT 2;
ALTER TABLE lease ALTER format DROP DEFAULT, ADD CONSTRAINT live_replica_knows_this_schema CHECK (ended OR format = 3);
ALTER TABLE lease ADD COLUMN health jsonb NOT NULL DEFAULT '{}', ADD COLUMN active_since timestamptz,
    ADD COLUMN on_demand text[] NOT NULL DEFAULT '{}';

-- The rows that run an app's queries have kinds with the reserved prefix.
ALTER TABLE worker DROP CONSTRAINT kind_prefix_pgfleet_is_reserved, ADD CONSTRAINT kind_prefix_pgfleet_is_reserved
    CHECK (kind NOT LIKE 'pgfleet.%' OR kind = 'pgfleet.manager' OR starts_with(kind, 'pgfleet.rows_from.')) NOT VALID;

ALTER TABLE incident ADD COLUMN IF NOT EXISTS trace_id text;

-- The views read tables that go. Dropping a view would lose its grants, so each is blank until it is defined afresh.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('CREATE OR REPLACE VIEW %1$I %2$s AS SELECT (NULL::%1$I).*', relname, 'WITH (' || array_to_string(reloptions, ', ') || ')')
        FROM pg_class WHERE oid = ANY ('{replica, instance, history, worker_state}'::regclass[])
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- The internal functions that are gone, or whose parameters or results have changed.
DO $$
DECLARE
    signature regprocedure;
BEGIN
    FOR signature IN
        SELECT oid FROM pg_proc WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'lease'::regclass) AND proname = ANY ('{
            _admit, _begin_firing, _claim, _claim_of, _claim_picks, _claimable, _claims, _claims_checksum, _claims_page, _crash_witness,
            _declare, _end_lease, _find_free, _free, _from_now, _has_row, _hold, _holders, _join, _judge_health, _leave, _listing, _loads,
            _lock_claims, _look, _make_claims, _may_claim, _members, _members_by_count, _news_since, _offer_counts, _prepare_tokens,
            _put_checkpoint, _recipients, _report, _row_ids, _row_states, _row_versions, _rows, _rows_by_id, _slot_of, _store_runs,
            _sweep_leases, _sweep_placement, _sweep_runs, _table_epoch, _terminate, _trial_is_due, _unfilled, _vacancies,
            _is_named, _refuse_unnamed,
            _answer_mail, _close_mail, _collect_replies, _read_mail, _release, _send_asks, _store_mail,
            _could_be_claimed, _fire_rows, _mailbox_end, _refuse_full_mailbox, _room_at_least, _room_for_mail
        }')
    LOOP
        EXECUTE format('DROP FUNCTION %s', signature);
    END LOOP;
END $$;

-- A cursor's checkpoint had some fields as JSON in a comment after its table's name, and `ids_went_back`
-- was a flag. An app's own checkpoints stay as they are: a cursor's has these keys, and its kind follows a table.
-- An older process would overlook the new fields when it prunes, but it fails on a flag that is null.
UPDATE saved_checkpoint s
SET value = s.value || coalesce(jsonb_build_object('table', old.commented[1]) || old.commented[2]::jsonb, '{}')
         || jsonb_build_object('ids_went_back', CASE WHEN old.flag = 'true' THEN coalesce(
                nullif(greatest(s.value -> 'highest_id', s.value -> 'after_id'), 'null'), '0') END)
FROM (SELECT worker_id, value -> 'ids_went_back' AS flag,
             regexp_match(value ->> 'table', replace('^(.*) /\* (\{(?:"parts":\[(?:NUMBER(?:,NUMBER)*)?\](?:,(?=")|(?=\})))?'
                 '(?:"new_since":"[0-9:,]+"(?:,(?=")|(?=\})))?(?:"copies":\{"first":NUMBER,"last":NUMBER\})?\}) \*/$',
                 'NUMBER', '(?:0|[1-9][0-9]{0,19})')) AS commented
      FROM saved_checkpoint JOIN worker ON id = worker_id
      WHERE slot = 0 AND kind IN (SELECT kind FROM worker WHERE config ? 'follow')
        AND jsonb_typeof(value) = 'object' AND value ?& '{identity,after_id,highest_id,seen,window}') old
WHERE s.worker_id = old.worker_id AND s.slot = 0 AND (old.commented IS NOT NULL OR jsonb_typeof(old.flag) = 'boolean');

-- Errors that were stored may hold values and secrets. Each loses its URLs, and all that follows the first
-- place where a secret may begin.
DO $mask$
DECLARE
    secret_start text := $$((?:
        \\nDETAIL:\s | \(detail:\s | [?&#][\w-]+= | bearer\s | KEY----- | :\svalue\s(?=") | (?:literal|out\sof\srange):\s
        | (?:password|passwd|pwd|passphrase|secret|token|key|credentials?|signature|authorization|cookie)[\\"'\s]*[=:]
        | invalid\s(?:type|value):\s | invalid\sinput\s | unknown\svariant\s | \sdetail:\s(?=Some\()
        | (?:is\snot\svalid|read\sthe\sbody|handler's\stype):\s(?!missing\sfield)
        | \m(?=(?:eyJ|[sr]k[_-]|whsec_|gh[pos]_|github_pat_|glpat-|xox[bp]-|shpat_|A[KS]IA|AIza)[\w-]{12})
    )).*$$;
    place record;
    pages_at_once CONSTANT integer := 200;
    -- This can take minutes, and the client gives up on a migration that says nothing.
    next_warning timestamptz := clock_timestamp() + interval '1 second';
BEGIN
    FOR place IN VALUES ('track_record', 'last_error'), ('incident', 'error'), ('stored_mail', 'refusal') LOOP
        FOR page IN 0..pg_relation_size(place.column1) / current_setting('block_size')::integer BY pages_at_once LOOP
            EXECUTE format(
                $$WITH text_of AS MATERIALIZED (
                      SELECT %2$I AS stored, regexp_replace(regexp_replace(%2$I, '://[^[:space:]]+', '://***', 'g'), $1, $2, 'ix') AS masked
                      FROM %1$I WHERE ctid >= $3 AND ctid < $4 GROUP BY 1)
                  UPDATE %1$I SET %2$I = masked FROM text_of WHERE ctid >= $3 AND ctid < $4 AND %2$I = stored AND masked <> stored$$,
                place.column1, place.column2)
            USING secret_start, $$\1***$$, format('(%s,0)', page)::tid, format('(%s,0)', page + pages_at_once)::tid;
            IF clock_timestamp() >= next_warning THEN
                RAISE WARNING 'the migration is masking the errors that were stored' USING ERRCODE = '01PF1';
                next_warning := clock_timestamp() + interval '10 seconds';
            END IF;
        END LOOP;
    END LOOP;
END $mask$;

ALTER TABLE kind_summary ADD COLUMN IF NOT EXISTS idle_kinds jsonb, ADD COLUMN IF NOT EXISTS timed bigint,
    ADD COLUMN IF NOT EXISTS row_timed bigint[];

ALTER TABLE horizon ADD COLUMN IF NOT EXISTS longest_retention bigint NOT NULL DEFAULT 0,
    ADD COLUMN IF NOT EXISTS retention_asked_at timestamptz NOT NULL DEFAULT '-infinity',
    ADD COLUMN IF NOT EXISTS form_secret uuid NOT NULL DEFAULT gen_random_uuid();
COMMENT ON COLUMN worker.switched_at IS 'Internal. When the row was suspended or disabled, or else when its scope, required labels, target or suspension last changed.';

-- One table, `slot`, takes the place of the claims, the offers and the track records. Restoring an older dump
-- with --clean leaves it behind, with the functions that use it.
DROP TABLE IF EXISTS slot CASCADE;
CREATE TABLE slot (
    worker_id     bigint NOT NULL,
    slot          bigint NOT NULL,
    lease_id      bigint,
    token         bigint,
    claimed_at    timestamptz DEFAULT clock_timestamp(),
    freed_at      timestamptz,
    report        bigint NOT NULL DEFAULT 0,
    failures      bigint NOT NULL DEFAULT 0,
    failing_since timestamptz,
    last_error_at timestamptz,
    last_run_at   timestamptz,
    retry_at      timestamptz,
    next_tick_at  timestamptz,
    offered_by    bigint,
    offered_to    bigint,
    offer_ends    timestamptz,
    weight        integer NOT NULL DEFAULT 1,
    kind          text COLLATE "C" NOT NULL,
    move_reason   text,
    only_builds   boolean NOT NULL DEFAULT false,
    failed_on     bigint[],
    last_error    text,
    lost_at       timestamptz,
    losses        integer NOT NULL DEFAULT 0,
    under_way     bigint[]
) WITH (fillfactor = 45);
CREATE SEQUENCE IF NOT EXISTS last_token;
SELECT setval('last_token', greatest(nextval('last_token'), nextval('claim_token_seq')));

ALTER TABLE stored_mail ADD COLUMN IF NOT EXISTS follows bigint, ADD COLUMN IF NOT EXISTS deliver_at timestamptz,
    ADD COLUMN IF NOT EXISTS sent_as bigint, ADD COLUMN IF NOT EXISTS timer text COLLATE "C",
    ADD COLUMN IF NOT EXISTS idempotency_key text COLLATE "C", ADD COLUMN IF NOT EXISTS fingerprint bytea,
    ADD COLUMN IF NOT EXISTS repeat_askers bigint[], ADD COLUMN IF NOT EXISTS repeat_ids bigint[], ADD COLUMN IF NOT EXISTS traceparent text,
    ADD COLUMN IF NOT EXISTS failures integer NOT NULL DEFAULT 0, ADD COLUMN IF NOT EXISTS crashes integer NOT NULL DEFAULT 0,
    ADD COLUMN IF NOT EXISTS lane text COLLATE "C";
DROP INDEX stored_mail_set_aside_idx;
CREATE INDEX stored_mail_set_aside_idx ON stored_mail (worker_id, set_aside_at) WHERE state = 'set_aside';
CREATE INDEX IF NOT EXISTS stored_mail_due_idx ON stored_mail (deliver_at, id) WHERE state = 'delayed';
CREATE UNIQUE INDEX IF NOT EXISTS stored_mail_timer_idx ON stored_mail (worker_id, timer) WHERE timer IS NOT NULL;
CREATE UNIQUE INDEX IF NOT EXISTS stored_mail_key_idx ON stored_mail (worker_id, idempotency_key) WHERE idempotency_key IS NOT NULL;

-- `tell` and `fire` gain arguments, which makes them new functions. Each gets the grants of the old one, and the
-- app's functions that were bound to that are bound again.
DO $$
DECLARE
    replaced record;
    callers text[];
    statement text;
BEGIN
    FOR replaced IN
        SELECT oid, proname AS name, coalesce(proacl, acldefault('f', proowner)) AS grants,
               pg_get_function_arguments(oid) || added AS arguments, pg_get_function_result(oid) AS result
        FROM (VALUES ('tell(text, text, jsonb)', ', deliver_at timestamptz DEFAULT NULL, timer text DEFAULT NULL,
                                                    idempotency_key text DEFAULT NULL, traceparent text DEFAULT NULL'),
                     ('fire(text, text)', ', idempotency_key text DEFAULT NULL')) AS changed (signature, added)
        JOIN pg_proc ON oid = to_regprocedure(signature)
    LOOP
        callers := ARRAY(SELECT DISTINCT pg_get_functiondef(objid) FROM pg_depend
                         WHERE classid = 'pg_proc'::regclass AND refclassid = classid AND refobjid = replaced.oid);
        EXECUTE format('ALTER FUNCTION %s RENAME TO _replaced', replaced.oid::regprocedure);
        EXECUTE format('CREATE OR REPLACE FUNCTION %s(%s) RETURNS %3$s LANGUAGE sql RETURN NULL::%3$s', replaced.name, replaced.arguments, replaced.result);
        FOR statement IN
            SELECT format(action, replaced.name, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
            FROM (SELECT 1 AS step, 'REVOKE EXECUTE ON FUNCTION %s FROM %s' AS action, grantee
                  FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner))) WHERE oid = replaced.name::regproc
                  UNION ALL
                  SELECT 2, 'GRANT EXECUTE ON FUNCTION %s TO %s' || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END, grantee
                  FROM aclexplode(replaced.grants)) changes
            ORDER BY step
        LOOP
            EXECUTE statement;
        END LOOP;
        FOREACH statement IN ARRAY callers LOOP
            EXECUTE statement;
        END LOOP;
        DROP FUNCTION _replaced;
    END LOOP;
END $$;

ALTER TABLE claim_log ADD COLUMN claimed_at timestamptz;
DELETE FROM claim_log WHERE kind = 'pgfleet.manager';
INSERT INTO claim_log (token, slot, event, kind, key, replica, reason)
SELECT token, slot, 'expired', kind, key, l.name, 'upgrade'
FROM claim LEFT JOIN lease l ON l.id = lease_id WHERE kind <> 'pgfleet.manager';

INSERT INTO slot (worker_id, slot, kind, claimed_at, freed_at, failures, failing_since, last_error_at, last_run_at, retry_at, next_tick_at,
                  only_builds, failed_on, last_error)
SELECT w.id, coalesce(t.slot, 0), w.kind, NULL, h.at, coalesce(t.failures, 0), t.failing_since, t.last_error_at,
       t.last_run_at, t.retry_at, t.next_tick_at, t.only_builds IS TRUE, t.failed_on, t.last_error
FROM worker w
LEFT JOIN track_record t ON t.worker_id = w.id AND t.slot >= 0
LEFT JOIN (SELECT kind, key, max(at) AS at FROM claim_log GROUP BY kind, key) h USING (kind, key)
WHERE t.slot IS NOT NULL OR h.at IS NOT NULL ORDER BY w.id;
ALTER TABLE slot ADD PRIMARY KEY (worker_id, slot), ADD UNIQUE (token);
CREATE INDEX slot_offer_idx ON slot (offer_ends) WHERE offer_ends IS NOT NULL;
CREATE INDEX ON slot (claimed_at);
CREATE INDEX ON claim_log (claimed_at);
CREATE INDEX slot_beyond_first_idx ON slot (worker_id) WHERE slot <> 0;

-- Retired rows, and kinds on demand.
DROP TABLE IF EXISTS retired_worker, on_demand_kind, summons CASCADE;
CREATE TABLE retired_worker (
    kind             text COLLATE "C" NOT NULL,
    key              text COLLATE "C" NOT NULL,
    id               bigint NOT NULL UNIQUE,
    retired_at       timestamptz NOT NULL DEFAULT now(),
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
CREATE TABLE on_demand_kind (kind text COLLATE "C" PRIMARY KEY);
CREATE TABLE summons (worker_id bigint NOT NULL);
ALTER TABLE summons REPLICA IDENTITY FULL;
CREATE INDEX ON summons (worker_id);
CREATE VIEW retired AS SELECT kind, key FROM retired_worker;

-- Shared limits.
DROP TABLE IF EXISTS shared_limit, limit_budget, limit_share CASCADE;
CREATE TABLE shared_limit (
    name         text COLLATE "C" PRIMARY KEY CONSTRAINT name_is_1_to_128_bytes CHECK (octet_length(name) BETWEEN 1 AND 128),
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
CREATE TABLE limit_budget (
    name         text COLLATE "C" NOT NULL,
    key          text COLLATE "C" NOT NULL,
    rate_set_at  timestamptz NOT NULL,
    next_turn_at timestamptz,
    paused_until timestamptz,
    seen_at      timestamptz,
    needed_until timestamptz NOT NULL DEFAULT now(),
    period       bigint NOT NULL DEFAULT 0,
    lent         bigint NOT NULL DEFAULT 0,
    lent_before  bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (name, key)
) WITH (fillfactor = 80);
CREATE INDEX limit_budget_needed_until_idx ON limit_budget (needed_until);
CREATE TABLE limit_share (
    name          text COLLATE "C" NOT NULL,
    key           text COLLATE "C" NOT NULL,
    borrower      bigint NOT NULL,
    last_call     bigint NOT NULL,
    lease_id      bigint,
    places        integer NOT NULL,
    wanted        integer NOT NULL,
    rank          bigint,
    waiting       integer NOT NULL,
    waiting_until timestamptz NOT NULL,
    PRIMARY KEY (name, key, borrower)
) WITH (fillfactor = 80);
CREATE VIEW limit_use AS SELECT name FROM shared_limit;

-- The new objects get the grants of those that they replace, so that replicas and backups carry on.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s ON %I TO %s', acl.privilege_type, pair.added,
                      CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM (VALUES ('slot', 'claim'), ('slot', 'track_record'), ('worker_removal', 'claim'),
                     ('retired_worker', 'claim'), ('on_demand_kind', 'claim'), ('summons', 'claim'), ('retired', 'worker_state'),
                     ('shared_limit', 'claim'), ('limit_budget', 'claim'), ('limit_share', 'claim'), ('limit_use', 'worker_state'),
                     ('last_token', 'claim_token_seq')) AS pair (added, model)
        JOIN pg_class ON oid = pair.model::regclass, aclexplode(relacl) AS acl
        WHERE acl.grantee <> relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
DROP TABLE claim, claim_placement, offer, sickness, track_record;

DELETE FROM recent_success WHERE slot < 0;
TRUNCATE lease_load, move_request;
ALTER TABLE lease_load DROP COLUMN IF EXISTS plain_slots, ADD COLUMN IF NOT EXISTS claims bigint NOT NULL DEFAULT 0;
CREATE INDEX IF NOT EXISTS lease_load_kind_idx ON lease_load (kind);
ALTER TABLE change ADD COLUMN IF NOT EXISTS kinds text[];
ALTER TABLE worker_removal ADD COLUMN IF NOT EXISTS kind text COLLATE "C", ADD COLUMN IF NOT EXISTS key text COLLATE "C";
CREATE INDEX IF NOT EXISTS worker_removal_name_idx ON worker_removal (kind, key);

-- Schedules.
ALTER TABLE worker ADD COLUMN earlier_expressions jsonb;
COMMENT ON COLUMN worker.earlier_expressions IS 'Internal. A schedule''s last 16 expressions before this one, which may still be owed firings.';
ALTER TABLE recent_success ADD COLUMN IF NOT EXISTS firing_times timestamptz[], ADD COLUMN IF NOT EXISTS missed integer[];
UPDATE saved_checkpoint SET value = value || jsonb_build_object('due_at', floor(extract(epoch FROM due_at))::bigint)
WHERE isfinite(due_at);
ALTER TABLE saved_checkpoint DROP COLUMN due_at;

-- `wake` was open to every role that could use the schema. Those roles keep it, and later ones need a grant.
DO $$
DECLARE
    schema_user text;
BEGIN
    IF has_function_privilege('public', 'wake(text, text)', 'EXECUTE')
        AND NOT has_schema_privilege('public', current_schema(), 'USAGE') THEN
        REVOKE EXECUTE ON FUNCTION wake FROM PUBLIC;
        FOR schema_user IN
            SELECT grantee::regrole::text FROM pg_namespace, aclexplode(coalesce(nspacl, acldefault('n', nspowner)))
            WHERE nspname = current_schema() AND privilege_type = 'USAGE'
            -- This one may use every schema with no grant on it.
            UNION SELECT 'pg_write_all_data' FROM pg_auth_members WHERE roleid = 'pg_write_all_data'::regrole
        LOOP
            EXECUTE 'GRANT EXECUTE ON FUNCTION wake TO ' || schema_user;
        END LOOP;
    END IF;
END $$;
