-- What the constraints on `worker.requires` ask of it.

-- How many labels there are, and the lengths in bytes. NULLs if there are none, or it is no object.
CREATE OR REPLACE FUNCTION _measure_labels(
    labels jsonb, OUT how_many bigint, OUT shortest_name integer, OUT longest_name integer, OUT longest_value integer
) LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF jsonb_typeof(labels) = 'object' THEN
        SELECT count(*), min(octet_length(key)), max(octet_length(key)), max(octet_length(value))
        INTO how_many, shortest_name, longest_name, longest_value FROM jsonb_each_text(labels);
    END IF;
END $$;
