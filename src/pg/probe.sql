SELECT pg_catalog.current_setting('default_transaction_isolation') = 'read committed'
   AND pg_catalog.current_setting('statement_timeout')::interval NOT BETWEEN '1 ms' AND '10 s'
   AND coalesce(pg_catalog.current_setting('transaction_timeout', true), '0')::interval NOT BETWEEN '1 ms' AND '10 s',
       pg_catalog.pg_backend_pid()
