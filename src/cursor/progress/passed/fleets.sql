-- The fleets of this database other than $1, for the table $2 and the tables $3 that share rows with it.
SELECT n.nspname::text, quote_ident(n.nspname),
       -- Whether it may have a cursor there. If no ordinary role can run it, a superuser does.
       (SELECT coalesce(bool_or(has_any_column_privilege(r.oid, related, 'SELECT')), true)
        FROM pg_roles r, unnest($3::oid[]) related
        WHERE NOT r.rolsuper AND r.rolname !~ '^pg_' AND has_table_privilege(r.oid, saved.oid, 'UPDATE')),
       -- The statements that it takes before this role may read its cursors.
       concat_ws(' ',
           CASE WHEN NOT (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(worker.oid, 'SELECT')
                          AND has_table_privilege(checkpoint.oid, 'SELECT'))
                THEN format('GRANT USAGE ON SCHEMA %1$I TO %2$I; GRANT SELECT ON %1$I.worker, %1$I.checkpoint TO %2$I;',
                            n.nspname, current_user) END,
           -- Reading a view can run its owner's code as this role. So the owner must be one who can do
           -- that anyway: through this fleet's views, or through a trigger on the table.
           (SELECT string_agg(DISTINCT format('GRANT TRIGGER ON %s TO %s;', $2::oid::regclass, owner::regrole), ' ')
            FROM unnest(ARRAY[n.nspowner, worker.relowner, checkpoint.relowner, retired.proowner]) owner
            WHERE NOT has_table_privilege(owner, $2::oid, 'TRIGGER') AND NOT pg_has_role(owner, own.relowner, 'MEMBER'))),
       -- A fleet of an older version has no retired rows.
       retired.oid IS NOT NULL
FROM pg_class saved JOIN pg_namespace n ON n.oid = saved.relnamespace
JOIN pg_class worker ON (worker.relname, worker.relnamespace) = ('worker', n.oid)
JOIN pg_class checkpoint ON (checkpoint.relname, checkpoint.relnamespace) = ('checkpoint', n.oid)
LEFT JOIN pg_proc retired ON (retired.proname, retired.pronamespace, retired.pronargs) = ('_retired_cursors', n.oid, 0)
JOIN pg_class own ON own.oid = format('%I.checkpoint', $1::text)::regclass
WHERE saved.relname = 'saved_checkpoint' AND saved.relpersistence = 'p' AND n.oid <> own.relnamespace
ORDER BY 1
