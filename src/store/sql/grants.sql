-- Who may call what. This does not rest on the migrating role's default privileges, so the grants
-- that a team has made on the tables go on sufficing when a version adds a function.
--
-- Most functions run with the caller's rights, and so give it no power. Of those here that run as
-- their owner, none changes a row, a lease or a claim. `wake` does change things, so it is left out,
-- and keeps whatever grants it has.

GRANT EXECUTE ON FUNCTION
    -- identity.sql
    _clock_micros, _next_row_id, _prepare_tokens, _prepare_lease_id, _server_run, _snapshot_in,
    -- rows.sql
    _in_chain, _interval, _micros, _from_now, _declare, _take_turn, _act,
    -- feed.sql
    _sees_all,
    -- leases.sql
    _is_live, _is_draining, _commit_durably, _lock_claims, _terminate, _count, _free, _drain, drain,
    _join(text, text, text[], text[], bigint, bigint, text), _renew, _end_lease, _sweep, _give_back,
    -- claims.sql
    _claimable, _find_free, _admit, _claim, _claims, _raise_epoch, _standing, _claim_manager, _report, _release,
    -- fence.sql
    _claim_of, _refused_lately, _note_refusal, _hold, fence, _settle,
    -- checkpoints.sql
    _slot_of, _put_checkpoint, _save_checkpoint, _lock_checkpoint, save_checkpoint, _load_checkpoint,
    load_checkpoint, set_checkpoint, _suspend,
    -- tidy.sql
    _round_is_due, _prune_changes, _merge_wakes, _sweep_removals, _restore_setting, _tidy,
    -- reconcile.sql
    _look, _row_ids, _rows_by_id, _converts_to_utf8, _utf8_bytes,
    -- for_0_1_0.sql
    _join(text, text, text[], text[], bigint, bigint), _sweep_leases, _leave, _rows
TO PUBLIC;

-- A trigger fires without this right, which would only let a role put it on a table of its own.
REVOKE EXECUTE ON FUNCTION
    _stamp_insert, _stamp_update, _note_removals, _forget_removal, _log_rows, _notify, _hold_at_commit
FROM PUBLIC;
