-- The functions that only replicas of version 0.1.0 call.

CREATE OR REPLACE FUNCTION _join(
    new_name text, new_scope text, new_kinds text[], new_pinned text[], ttl_micros bigint, replaces bigint,
    OUT new_id bigint, OUT new_tag text
) LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    SELECT * INTO new_id, new_tag FROM _join(new_name, new_scope, new_kinds, new_pinned, ttl_micros, replaces, '0.1.0');
END $$;

-- Each reconcile frees one batch, and the news of that brings the next reconcile forward.
CREATE OR REPLACE FUNCTION _sweep_leases() RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _sweep();
END $$;

-- The other replicas sweep what one batch leaves.
CREATE OR REPLACE FUNCTION _leave(holder bigint) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM _give_back(holder);
END $$;

-- A page of the lease's rows: those among `ids`, or with NULL for `ids`, the first `most` above `after`.
CREATE OR REPLACE FUNCTION _rows(holder bigint, ids bigint[], after bigint, most bigint, most_bytes bigint)
RETURNS TABLE (id bigint, kind text, key text, poll_rate bigint, target integer, suspended boolean, config text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    page record;
BEGIN
    IF ids IS NULL THEN
        ids := '{}';
        WHILE after IS NOT NULL AND cardinality(ids) < most LOOP
            page := _row_ids(holder, after, most);
            ids := (ids || page.ids)[:most];
            after := page.last_seen;
        END LOOP;
    END IF;
    RETURN QUERY SELECT * FROM _rows_by_id(holder, ids, most_bytes);
END $$;
