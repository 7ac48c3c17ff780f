-- The table `migration` is empty in a schema that was dumped without its data. This is not.
CREATE OR REPLACE FUNCTION _schema_version(OUT version integer, OUT compatible_from integer)
LANGUAGE sql IMMUTABLE AS 'SELECT {latest}, {latest}';
GRANT EXECUTE ON FUNCTION _schema_version TO PUBLIC;
INSERT INTO migration (version, compatible_from) SELECT n, n FROM generate_series(1, {latest}) AS n ON CONFLICT DO NOTHING;
