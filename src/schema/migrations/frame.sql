-- pgfleet's schema, version {latest}. Apply all of this in one transaction.
SET LOCAL pgfleet.schema = {schema};

DO $$ BEGIN
    PERFORM set_config('pgfleet.callers_settings', jsonb_strip_nulls(jsonb_object_agg(name, current_setting(name, true)))::text, true)
    FROM unnest('{role, search_path, statement_timeout, transaction_timeout, lock_timeout, client_min_messages}'::text[]) AS name;
    PERFORM set_config(name, '0', true) FROM pg_settings WHERE name IN ('statement_timeout', 'transaction_timeout');
    -- IF EXISTS gives notices that mean nothing to the reader.
    SET LOCAL client_min_messages = warning;
END $$;

-- All the work is this one statement, so a client that goes on after an error applies no part of it.
DO $migration$
BEGIN
    -- Outside a transaction, SET LOCAL has no effect.
    IF coalesce(current_setting('pgfleet.schema', true), '') = '' THEN
        RAISE 'pgfleet: this SQL must be applied in one transaction, so nothing was changed'
        USING ERRCODE = 'no_active_sql_transaction', HINT = 'With psql, pass --single-transaction.';
    END IF;
    -- Functions keep the search path that they were created under, so nothing below names the schema.
    PERFORM set_config('search_path', quote_ident(current_setting('pgfleet.schema')) || ', pg_temp', true);

{work}
    PERFORM set_config(key, value, true) FROM jsonb_each_text(current_setting('pgfleet.callers_settings')::jsonb);
END $migration$;
