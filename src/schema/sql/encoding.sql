-- Text that is not UTF-8, which a database in another encoding can hold.

CREATE OR REPLACE FUNCTION _converts_to_utf8(value text) RETURNS boolean LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM convert_to(value, 'UTF8');
    RETURN true;
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
    RETURN false;
END $$;

-- Any text as bytes: UTF-8, but for the bytes that a SQL_ASCII database let in.
CREATE OR REPLACE FUNCTION _utf8_bytes(value text) RETURNS bytea LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF getdatabaseencoding() IN ('UTF8', 'SQL_ASCII') THEN
        RETURN convert_to(value, 'SQL_ASCII');
    ELSIF _converts_to_utf8(value) THEN
        RETURN convert_to(value, 'UTF8');
    END IF;
    -- The three bytes are U+FFFD, the replacement character.
    RETURN (SELECT string_agg(CASE WHEN _converts_to_utf8(letter) THEN convert_to(letter, 'UTF8') ELSE decode('efbfbd', 'hex') END,
                              '' ORDER BY place)
            FROM string_to_table(value, NULL) WITH ORDINALITY AS letters (letter, place));
END $$;

-- A row's config for its worker. If the row's text is not UTF-8 it is `!` and the reason instead, so
-- that this row alone fails.
CREATE OR REPLACE FUNCTION _config_text(key text, config jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN getdatabaseencoding() = 'UTF8' THEN config::text
                WHEN NOT _converts_to_utf8(key) THEN format(
                    '!the row''s key is not valid UTF-8: %s; change it with UPDATE', encode(convert_to(key, 'SQL_ASCII'), 'escape'))
                WHEN NOT _converts_to_utf8(config::text) THEN '!the row''s config is not valid UTF-8; set it again'
                ELSE config::text END
$$;
