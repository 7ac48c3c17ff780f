    IF to_regclass('lease') IS NOT NULL AND to_regclass('migration') IS NOT NULL THEN
        RAISE 'pgfleet: this SQL creates a fleet, but schema % holds one already', quote_ident(current_setting('pgfleet.schema'))
        USING HINT = format('To upgrade it, apply the output of `pgfleet migrate --print --from %s`.', (SELECT max(version) FROM migration));
    END IF;
    -- CREATE SCHEMA IF NOT EXISTS needs a right on the database even when the schema exists.
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = current_setting('pgfleet.schema')) THEN
        EXECUTE format('CREATE SCHEMA %I', current_setting('pgfleet.schema'));
    END IF;
    EXECUTE $definitions$
{definitions}
    $definitions$;
