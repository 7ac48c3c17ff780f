-- Asks the replicas of an older version to drain. The last condition spares the new ones, if another process has just migrated.
WITH asked AS (
    INSERT INTO drain_request
    SELECT id FROM lease l
    WHERE _is_live(l) AND NOT _is_draining(l) AND NOT EXISTS (SELECT FROM migration WHERE version >= {latest})
    RETURNING lease_id
)
INSERT INTO change (what) SELECT 'members' WHERE EXISTS (SELECT FROM asked)
