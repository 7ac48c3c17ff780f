-- Who may call what. This does not rest on the migrating role's default privileges, so the grants
-- that a team has made on the tables go on sufficing when a version adds a function.
--
-- Most functions run with the caller's rights, and so give it no power. Those here that run as
-- their owner change nothing for a role that lacks a replica's grants, apart from drawing a row id.
-- `fire` is the exception, and says whom it serves.
--
-- A team may have closed a public function on purpose, so those are opened only in a new schema, and
-- `wake`, which runs as its owner, not even there.

GRANT EXECUTE ON FUNCTION
    -- identity.sql
    _clock_micros, _is_replica, _require_replica, _next_row_id, _prepare_tokens, _prepare_lease_id, _server_run,
    _snapshot_in,
    -- labels.sql
    _measure_labels,
    -- encoding.sql
    _converts_to_utf8, _utf8_bytes, _config_text,
    -- rows.sql
    _id_is_taken, _in_chain, _is_eligible, _interval, _micros, _from_now,
    _declare(text[], text[], text[], bigint[], integer[], text[], boolean[], text, text[], integer[]), _take_turn,
    _act,
    -- feed.sql
    _sees_all, _news_since,
    -- schedules.sql
    _schedule_of, _has_room_to_fire, fire, _fire_rows,
    -- leases.sql
    _is_live_at, _is_live, _is_draining, _member_ids, _commit_durably, _lock_claims, _terminate, _free, _drain,
    _join(text, text, text[], text[], bigint, bigint, text, jsonb, integer, jsonb), _renew, _end_lease, _sweep,
    _give_back,
    -- placement.sql
    _offer_counts, _trial_is_due, _loads, _members, _reweigh, _holders, _recipients, _has_row, _offer,
    move(text, text, text),
    -- claims.sql
    _claimable, _unfilled, _vacancies, _admit, _make_claims, _claim_picks, _claims_page, _raise_epoch, _standing,
    _claim_manager,
    -- reports.sql
    _judge_health, _report, _release,
    -- fence.sql
    _claim_of, _changed_here, _is_named, _refuse_unnamed, _refused_lately, _note_refusal, _hold, _settle,
    -- checkpoints.sql
    _slot_of, _put_checkpoint, _save_checkpoint, _lock_checkpoint, _load_checkpoint, _suspend,
    -- progress.sql
    _table_epoch, _record_progress, record_progress,
    -- tidy.sql
    _round_is_due, _prune_changes, _merge_wakes, _sweep_removals, _sweep_placement, _restore_setting, _tidy,
    -- reconcile.sql
    _listing, _row_ids, _rows_by_id,
    -- for_0_1_0.sql
    _join(text, text, text[], text[], bigint, bigint), _sweep_leases, _leave, _rows, _members_by_count, _look,
    _find_free, _claim, _claims, _declare(text[], text[], text[], bigint[], integer[], text[], boolean[], text)
TO PUBLIC;

DO $$ BEGIN
    IF current_setting('pgfleet.upgrading', true) IS DISTINCT FROM 'on' THEN
        GRANT EXECUTE ON FUNCTION drain, fence, save_checkpoint, load_checkpoint, set_checkpoint TO PUBLIC;
    END IF;
END $$;

-- A trigger fires without this right, which would only let a role put it on a table of its own.
REVOKE EXECUTE ON FUNCTION
    _stamp_insert, _stamp_update, _note_removals, _forget_removal, _log_rows, _notify, _hold_at_commit
FROM PUBLIC;
