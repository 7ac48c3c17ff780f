-- Migration 3. The functions and triggers that it finds are those of version 1 or of version 2.

-- Only replicas that know this schema can take a lease.
ALTER TABLE lease ALTER version DROP DEFAULT, ADD COLUMN format integer NOT NULL DEFAULT 2;
ALTER TABLE lease ALTER format DROP DEFAULT, ADD CONSTRAINT live_replica_knows_this_schema CHECK (ended OR format = 3);

ALTER TABLE lease_load DROP COLUMN IF EXISTS plain_slots;
ALTER TABLE claim_placement DROP COLUMN IF EXISTS has_requires;
ALTER TABLE offer DROP COLUMN IF EXISTS has_requires;

-- The functions that are gone, or whose parameters or results have changed.
DROP FUNCTION IF EXISTS
    _join(text, text, text[], text[], bigint, bigint),
    _join(text, text, text[], text[], bigint, bigint, text, jsonb, integer, jsonb),
    _declare(text[], text[], text[], bigint[], integer[], text[], boolean[], text),
    _sweep_leases(), _leave(bigint), _rows(bigint, bigint[], bigint, bigint, bigint), _members_by_count(bigint),
    _look(bigint, text, boolean, boolean, bigint), _find_free(bigint, bigint, bigint[], boolean[], jsonb),
    _claim(bigint, bigint, bigint[], boolean[], jsonb), _claims(bigint, bigint, bigint, bigint),
    _claimable(bigint, bigint[]), _loads();
