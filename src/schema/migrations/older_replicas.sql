-- Says which replicas keep a migration from running, or is NULL. It reads only what every version of the schema has.
SELECT format(
    CASE WHEN {drained_may_stay} THEN 'replicas of an older pgfleet have yet to hand their rows back: %s'
         ELSE 'replicas of an older pgfleet are running: %s; stop them all, or run `pgfleet migrate --drain` to stop their workers' END,
    array_to_string((array_agg(to_json(name)::text ORDER BY name))[:5], ', ')
        || CASE WHEN count(*) > 5 THEN format(' and %s more', count(*) - 5) ELSE '' END) AS older_replicas
FROM lease l
WHERE NOT ended AND expires_at > clock_timestamp() AND NOT EXISTS (SELECT FROM migration WHERE version >= {latest})
  AND NOT ({drained_may_stay} AND _is_draining(l) AND (SELECT instances FROM replica r WHERE r.id = l.id) = 0)
HAVING count(*) > 0
