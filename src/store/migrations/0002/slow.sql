-- Migration 2, first part: what takes time on a large fleet. No renewal waits for any of it.
--
-- Restoring a dump of version 1 with --clean leaves this migration's new objects behind, hence the
-- IF NOT EXISTS.

CREATE TABLE IF NOT EXISTS worker_removal (id bigint PRIMARY KEY);
CREATE SEQUENCE IF NOT EXISTS fence_refused_at;

-- The new objects get the grants of their nearest kin, so that replicas and backups carry on.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s ON %I TO %s', acl.privilege_type, pair.added,
                      CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM (VALUES ('worker_removal', 'saved_checkpoint'), ('fence_refused_at', 'notified_at')) AS pair (added, model)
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
CREATE INDEX IF NOT EXISTS claim_lease_idx ON claim (lease_id, token) WHERE kind <> 'pgfleet.manager';
