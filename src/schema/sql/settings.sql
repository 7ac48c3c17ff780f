-- The planner's settings for the functions that a replica or an app calls for their main work. The functions
-- that they call inherit them.
--
-- The tables can grow from nothing to 100,000 rows in a second, long before ANALYZE sees it. So the
-- statements are planned once, on the indexes, whatever the statistics say.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{
        _declare, _apply_differences, _act, _join, _renew, _renew_on_session, _claim_manager, _drain, _sweep, _give_back, _end_abandoned,
        _listing, _list_rows, _span_end, _audit, _read_slots, _claim_picks, _read_claims, _release, _members, _reweigh,
        _offer, "move(text, text, text)", _report, _tidy, tell, cancel_timer, _deliver_due,
        _read_mail, _answer_mails, _answer_batch, _note_tries, set_aside_mail, _read_bad_rows, _note_suspects, _stage_copies,
        _resend_mail, "drop_mail(text, text)", "drop_mail(text, text, bigint)",
        _send_mail, _withdraw_asks, _collect_replies,
        retire, _retire_rows, _retire_idle, _in_demand, _find_retired, _note_forgotten, _remove_retired, _summon_rows, _summon_by_id, _borrow
    }'::text[] LOOP
        EXECUTE 'ALTER FUNCTION ' || name || ' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off'
                                          || ' SET plan_cache_mode = force_generic_plan';
    END LOOP;
END $$;
