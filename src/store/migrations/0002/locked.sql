-- Migration 2, second part: what needs the locks. Renewals wait for it, so it rewrites no table.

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

INSERT INTO worker_removal
SELECT id
FROM (SELECT current_setting('pgfleet.removals_seen')::pg_snapshot AS seen) first_part,
LATERAL (SELECT what, ids FROM change WHERE xid >= pg_snapshot_xmax(seen) AND xid < pg_snapshot_xmax(pg_current_snapshot())
         UNION ALL
         SELECT what, ids FROM change WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(seen)))) unseen,
unnest(unseen.ids) AS changed (id)
WHERE what = 'row' AND (SELECT true FROM worker w WHERE w.id = changed.id) IS NULL
ON CONFLICT DO NOTHING;

-- A claim or a release that began before this migration fails for lack of these, and is tried again.
DROP TABLE holding;
DROP FUNCTION _prune(pg_snapshot), _end_lease(bigint, text, text), _count(bigint, text[], integer),
              _free(bigint[], text, text), _claimable(bigint, bigint[], boolean[]);
