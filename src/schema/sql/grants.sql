-- Who may call what. This does not rest on the migrating role's default privileges, so the grants
-- that a team has made on the tables go on sufficing when a version adds a function.
--
-- Most functions run with the caller's rights, and so give it no power. Those here that run as
-- their owner change nothing for a role that lacks a replica's grants, apart from drawing a row id.
-- `fire`, `withdraw_firings` and the functions of asks.sql are the exceptions, and say whom they serve.
--
-- A team may have closed a public function on purpose, so those are opened only in a new schema, and
-- `wake` and `tell`, which run as their owner, not even there.

GRANT EXECUTE ON FUNCTION
    -- identity.sql
    _clock_micros, _is_replica, _require_replica, _row_id_from, _next_row_id, _prepare_tokens, _prepare_lease_id, _server_run,
    _snapshot_in,
    -- labels.sql
    _measure_labels,
    -- encoding.sql
    _converts_to_utf8, _utf8_bytes, _config_text,
    -- rows.sql
    _id_is_taken, _in_chain, _is_eligible, _interval, _micros, _from_now,
    _declare, _take_turn,
    _act, _refuse_unknown_row,
    -- feed.sql
    _may_notify, _notify_period, _is_time_to_notify, _sees_all, _news_since,
    -- mail.sql
    _mailbox_limit, _is_too_long, _room_for_mail, _store_mail, _refuse_full_mailbox, _read_mail, _close_mail,
    _answer_mail, _answer_batch, _row_id, _require_mail_id, _resend_mail, resend_mail(text, text),
    resend_mail(text, text, bigint), drop_mail(text, text), drop_mail(text, text, bigint),
    -- asks.sql
    _require_sender, _send_asks, _lapse_asks, _withdraw_asks, _collect_replies, _sweep_asks,
    -- schedules.sql
    _schedule_of, _check_schedule_checkpoint, _has_room_to_fire, _require_right_to_fire, fire, _fire_rows, withdraw_firings,
    _take_request, _begin_firing,
    -- leases.sql
    _is_live_at, _is_live, _is_draining, _member_ids, _commit_durably, _lock_claims, _terminate, _free, _drain,
    _join, _renew, _end_lease, _sweep,
    _give_back,
    -- sessions.sql
    _session_key, _session_is_open, _renew_on_session, _sessions, _end_abandoned,
    -- placement.sql
    _offer_counts, _publish_health, _loads, _members, _reweigh, _holders, _recipients, _has_row, _offer,
    move(text, text, text),
    -- claims.sql
    _claimable, _may_claim, _unfilled, _vacancies, _admit, _make_claims, _claim_picks, _claims_page, _raise_epoch, _standing,
    _claim_manager, _without_first_slot,
    -- runs.sql
    _last_successes, _store_runs, _store_summary, _sweep_runs,
    -- reports.sql
    _report, _release,
    -- fence.sql
    _claim_of, _changed_here, _is_named, _refuse_unnamed, _refused_lately, _note_refusal, _hold, _settle,
    -- checkpoints.sql
    _slot_of, _put_checkpoint, _save_checkpoint, _lock_checkpoint, _load_checkpoint, _suspend,
    -- progress.sql
    _crash_witness, _table_epoch, _record_progress, record_progress, _sort_of,
    -- tidy.sql
    _round_is_due, _retention, _must_ask_for, _prune_changes, _merge_wakes, _sweep_removals, _sweep_placement, _restore_setting, _tidy,
    -- reconcile.sql
    _listing, _row_ids, _rows_by_id,
    -- audit.sql
    _row_versions, _claims_checksum,
    -- survey.sql
    _row_states, _count_rows, _find_rows, _may_survey_as_owner, _count_rows_as_owner, _find_rows_as_owner
TO PUBLIC;

DO $$ BEGIN
    IF current_setting('pgfleet.upgrading', true) IS DISTINCT FROM 'on' THEN
        GRANT EXECUTE ON FUNCTION drain, fence, save_checkpoint, load_checkpoint, set_checkpoint TO PUBLIC;
        REVOKE EXECUTE ON FUNCTION wake, tell FROM PUBLIC;
    END IF;
END $$;

-- A trigger fires without this right, which would only let a role put it on a table of its own.
REVOKE EXECUTE ON FUNCTION
    _stamp_insert, _stamp_update, _check_years, _check_target, _note_removals, _forget_removal, _note_cursor_start, _log_rows, _notify, _hold_at_commit
FROM PUBLIC;
