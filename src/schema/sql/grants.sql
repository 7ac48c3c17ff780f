-- Who may call what. This does not rest on the migrating role's default privileges, so the grants
-- that a team has made on the tables go on sufficing when a version adds a function.
--
-- Most functions run with the caller's rights, and so give it no power. Those here that run as
-- their owner change nothing for a role that lacks a replica's grants, apart from drawing a row id.
-- `fire`, `withdraw_firings`, `cancel_timer`, `_remove_retired`, `_has_had_firing_key` and the functions of
-- asks.sql are the exceptions, and say whom they serve.
--
-- A team may have closed a public function on purpose, so those are opened only in a new schema, and
-- `wake` and `tell`, which run as their owner, not even there.

-- `script.rs` fills in the internal functions, apart from the triggers'.
GRANT EXECUTE ON FUNCTION {internal_functions} TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    fire, withdraw_firings, cancel_timer, retire, record_progress, rewind, pause_limit, set_aside_mail, move(text, text, text),
    resend_mail(text, text), resend_mail(text, text, bigint), drop_mail(text, text), drop_mail(text, text, bigint)
TO PUBLIC;

DO $$ BEGIN
    IF current_setting('pgfleet.upgrading', true) IS DISTINCT FROM 'on' THEN
        GRANT EXECUTE ON FUNCTION drain, fence, save_checkpoint, load_checkpoint, set_checkpoint TO PUBLIC;
        REVOKE EXECUTE ON FUNCTION wake, tell FROM PUBLIC;
    END IF;
END $$;

-- A trigger fires without this right, which would only let a role put it on a table of its own.
REVOKE EXECUTE ON FUNCTION
    _stamp_insert, _stamp_update, _check_years, _check_target, _note_removals, _forget_removal, _note_cursor_start, _log_rows, _notify, _hold_at_commit,
    _keep_retired, _find_retired, _note_forgotten, _stamp_limit, _announce_limit
FROM PUBLIC;
