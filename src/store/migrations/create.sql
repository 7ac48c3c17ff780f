    -- CREATE SCHEMA IF NOT EXISTS needs a right on the database even when the schema exists.
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = current_setting('pgfleet.schema')) THEN
        EXECUTE format('CREATE SCHEMA %I', current_setting('pgfleet.schema'));
    END IF;
    EXECUTE $definitions$
{definitions}
    $definitions$;
