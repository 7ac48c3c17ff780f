-- Migration 3. The functions and triggers that it finds are those of version 1 or of version 2.

-- Only replicas that know this schema can take a lease.
ALTER TABLE lease ALTER version DROP DEFAULT, ADD COLUMN format integer NOT NULL DEFAULT 2;
ALTER TABLE lease ALTER format DROP DEFAULT, ADD CONSTRAINT live_replica_knows_this_schema CHECK (ended OR format = 3);

ALTER TABLE lease ADD COLUMN health jsonb NOT NULL DEFAULT '{}';
-- The view reads the table. Dropping the view would lose its grants, so it is blank until it is defined afresh.
DO $$ BEGIN
    EXECUTE format('CREATE OR REPLACE VIEW replica %s AS SELECT (NULL::replica).*',
                   (SELECT 'WITH (' || array_to_string(reloptions, ', ') || ')' FROM pg_class WHERE oid = 'replica'::regclass));
END $$;
DROP TABLE IF EXISTS sickness;

ALTER TABLE lease_load DROP COLUMN IF EXISTS plain_slots;
ALTER TABLE claim_placement DROP COLUMN IF EXISTS has_requires;
ALTER TABLE offer DROP COLUMN IF EXISTS has_requires;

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

ALTER TABLE horizon ADD COLUMN IF NOT EXISTS longest_retention bigint NOT NULL DEFAULT 0,
    ADD COLUMN IF NOT EXISTS retention_asked_at timestamptz NOT NULL DEFAULT '-infinity';

-- The functions that are gone, or whose parameters or results have changed.
DROP FUNCTION IF EXISTS
    _join(text, text, text[], text[], bigint, bigint),
    _join(text, text, text[], text[], bigint, bigint, text, jsonb, integer, jsonb),
    _declare(text[], text[], text[], bigint[], integer[], text[], boolean[], text),
    _sweep_leases(), _leave(bigint), _rows(bigint, bigint[], bigint, bigint, bigint), _members_by_count(bigint),
    _look(bigint, text, boolean, boolean, bigint), _find_free(bigint, bigint, bigint[], boolean[], jsonb),
    _claim(bigint, bigint, bigint[], boolean[], jsonb), _claims(bigint, bigint, bigint, bigint),
    _claimable(bigint, bigint[]), _loads(), _trial_is_due(timestamptz, bigint), _judge_health(jsonb),
    _claims_page(bigint, bigint, bigint, bigint, bigint, bigint);

-- Schedules.
ALTER TABLE worker ADD COLUMN earlier_expressions jsonb;
COMMENT ON COLUMN worker.earlier_expressions IS 'Internal. A schedule''s last 16 expressions before this one, which may still be owed firings.';
ALTER TABLE recent_success ADD COLUMN IF NOT EXISTS firing_times timestamptz[], ADD COLUMN IF NOT EXISTS missed integer[];
UPDATE saved_checkpoint SET value = value || jsonb_build_object('due_at', floor(extract(epoch FROM due_at))::bigint)
WHERE isfinite(due_at);
-- The view reads the column. Dropping the view would lose its grants, so it is blank until it is defined afresh.
DO $$ BEGIN
    EXECUTE format('CREATE OR REPLACE VIEW worker_state %s AS SELECT (NULL::worker_state).*',
                   (SELECT 'WITH (' || array_to_string(reloptions, ', ') || ')' FROM pg_class WHERE oid = 'worker_state'::regclass));
END $$;
DROP FUNCTION IF EXISTS _put_checkpoint(bigint, bigint, jsonb), _begin_firing(bigint, jsonb, jsonb, timestamptz, timestamptz);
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
