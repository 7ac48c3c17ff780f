-- Shared limits: lending turns and places to replicas, and pauses.
--
-- A budget's turns follow each other at an even spacing, and `next_turn_at` is the first that nobody has. The
-- rate's permits take a little longer than its period. That *slack* pays for the time that each turn lasts,
-- so no period holds too many, whenever within their turns they are given.

CREATE OR REPLACE FUNCTION _stamp_limit() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF (NEW.rate, NEW.per, NEW.burst) IS DISTINCT FROM (OLD.rate, OLD.per, OLD.burst) THEN
        NEW.rate_set_at := clock_timestamp();
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER stamp BEFORE UPDATE ON shared_limit FOR EACH ROW EXECUTE FUNCTION _stamp_limit();

CREATE OR REPLACE FUNCTION _announce_limit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM pg_notify(TG_TABLE_SCHEMA, 'limits') WHERE _may_notify();
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE ON shared_limit FOR EACH ROW EXECUTE FUNCTION _announce_limit();

CREATE OR REPLACE FUNCTION _set_limit(of_name text, new_rate bigint, per_micros bigint, new_burst bigint, new_at_once bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO shared_limit AS l (name, rate, per, burst, at_once)
    VALUES (of_name, new_rate, coalesce(per_micros, 1000000) * interval '1 microsecond', new_burst, new_at_once)
    ON CONFLICT (name) DO UPDATE SET rate = excluded.rate, per = excluded.per, burst = excluded.burst, at_once = excluded.at_once
    WHERE (l.rate, l.per, l.burst, l.at_once) IS DISTINCT FROM (excluded.rate, excluded.per, excluded.burst, excluded.at_once);
    RETURN FOUND::integer;
END $$;

-- It writes the limit and no budget, so no replica waits for the caller's transaction.
CREATE OR REPLACE FUNCTION pause_limit(name text, duration interval) RETURNS timestamptz LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    until timestamptz;
BEGIN
    IF (duration >= interval '0') IS NOT TRUE THEN
        RAISE 'pgfleet: a pause needs a duration that is not negative' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    UPDATE shared_limit l SET paused_until = greatest(paused_until, clock_timestamp() + least(duration, interval '1 hour'))
    WHERE l.name = pause_limit.name RETURNING paused_until INTO until;
    IF NOT FOUND THEN
        RAISE 'pgfleet: there is no limit %', to_json(name) USING ERRCODE = 'no_data_found';
    END IF;
    RETURN until;
END $$;
COMMENT ON FUNCTION pause_limit IS 'Gives no permit of a limit, for any key, for this long and at most an hour. Returns when the pause ends.';

CREATE OR REPLACE FUNCTION _seconds(span interval) RETURNS double precision LANGUAGE sql IMMUTABLE RETURN date_part('epoch', span);

-- Numbers the periods of a limit, for counting its use.
CREATE OR REPLACE FUNCTION _periods(moment timestamptz, per interval) RETURNS double precision LANGUAGE sql STABLE
RETURN date_part('epoch', moment) / _seconds(per);

-- How many of the free places go to a borrower that holds `own` and wants more. Those that hold fewest come first, and
-- then those with the lowest `rank`, which rises with each place. The others whose places are left free are told.
CREATE OR REPLACE FUNCTION _deal_places(
    b limit_budget, at_once integer, me bigint, own integer, own_wanted integer, spare integer, address bigint,
    INOUT own_rank bigint, OUT dealt integer, OUT others_wait boolean
)
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    others limit_share[] := ARRAY(
        SELECT s FROM limit_share s WHERE s.name = b.name AND s.key = b.key AND s.borrower <> me AND (s.places > 0 OR s.wanted > 0)
           AND (SELECT _is_live(l) FROM lease l WHERE l.id = s.lease_id));
    free integer := (SELECT greatest(at_once - own - coalesce(sum(places), 0), 0) FROM unnest(others));
    heirs bigint[];
BEGIN
    -- A newcomer goes to the back, and nobody falls further behind than two rounds.
    SELECT count(*) > 0, coalesce(least(coalesce(own_rank, max(rank) + 1), min(rank) + 2 * at_once + count(*)), 0)
    INTO others_wait, own_rank FROM unnest(others) WHERE wanted > 0 AND waiting_until > b.seen_at;
    IF NOT others_wait THEN
        dealt := least(free, own_wanted + spare);
        RETURN;
    END IF;
    SELECT count(*) FILTER (WHERE borrower = me), array_agg(DISTINCT lease_id) FILTER (WHERE borrower <> me) INTO dealt, heirs
    FROM (SELECT borrower, lease_id
          FROM (SELECT borrower, lease_id, places, wanted, rank FROM unnest(others) WHERE waiting_until > b.seen_at
                UNION ALL SELECT me, NULL, own, own_wanted, own_rank) line,
               generate_series(places + 1, places + least(wanted, free)) AS level
          ORDER BY level, rank, borrower LIMIT free) served;
    PERFORM pg_notify(current_schema(), format('place %s %s', address, heir)) FROM unnest(heirs) AS heir WHERE _may_notify();
END $$;

-- Answers one request. `Demand` and `Lent` in actors/src/store/limit.rs describe the fields.
CREATE OR REPLACE FUNCTION _borrow_one(
    me bigint, call_number bigint, holder bigint, of_name text, of_key text, waiting integer, may_wait boolean, in_use integer,
    idle_places integer, turns_left integer, next_turn_in double precision, usual_turns integer, spare_places integer,
    margin double precision, pause double precision
) RETURNS json LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    address CONSTANT bigint := hashtextextended(of_key, hashtextextended(of_name, 0));
    -- A loan is about this many seconds of the rate.
    slice CONSTANT double precision := 0.05;
    l shared_limit;
    b limit_budget;
    s limit_share;
    moment timestamptz;
    resumes_at timestamptz;
    slack double precision;
    spacing double precision := 0;
    usual_length double precision := 0;
    turn_length double precision := 0;
    first_turn double precision := 0;
    begun integer := 0;
    in_slice integer;
    most integer := waiting;
    wanted integer := 0;
    places integer := 0;
    others_wait boolean := false;
    turns integer := 0;
    unserved integer;
    period bigint;
    leases bigint[];
BEGIN
    -- The terms are read under the lock, so that no loan goes by older ones than the last.
    LOOP
        SELECT * INTO b FROM limit_budget WHERE name = of_name AND key = of_key FOR NO KEY UPDATE;
        SELECT * INTO l FROM shared_limit WHERE name = of_name;
        IF NOT FOUND THEN
            UPDATE limit_share SET places = 0, wanted = 0, last_call = call_number
            WHERE name = of_name AND key = of_key AND borrower = me AND last_call < call_number;
            RETURN NULL;
        END IF;
        EXIT WHEN b.name IS NOT NULL;
        INSERT INTO limit_budget (name, key, rate_set_at) VALUES (of_name, of_key, l.rate_set_at) ON CONFLICT DO NOTHING;
    END LOOP;
    SELECT * INTO s FROM limit_share WHERE name = of_name AND key = of_key AND borrower = me;
    IF s.last_call >= call_number THEN
        RETURN NULL;
    END IF;
    moment := clock_timestamp();
    -- A clock that was set back must not hold anything up.
    IF b.seen_at > moment THEN
        b.next_turn_at := b.next_turn_at - (b.seen_at - moment);
        b.paused_until := b.paused_until - (b.seen_at - moment);
    END IF;
    b.seen_at := moment;
    IF pause > 0 AND (moment + make_interval(secs => pause) <= b.paused_until) IS NOT TRUE THEN
        b.paused_until := moment + make_interval(secs => least(pause, 3600));
        PERFORM pg_notify(current_schema(), 'paused ' || address) WHERE _may_notify();
    END IF;
    resumes_at := greatest(b.paused_until, l.paused_until);

    IF l.rate IS NOT NULL THEN
        slack := least(_seconds(l.per) / 20, greatest(_seconds(l.per) / 50, 0.05));
        spacing := (_seconds(l.per) + slack) / l.rate;
        -- The rest of the slack is for the way from a permit to its call.
        usual_length := slack * 0.7 + l.burst * spacing;
        turn_length := greatest(usual_length, margin);
        -- Turns from under another rate are void.
        IF b.rate_set_at <> l.rate_set_at THEN
            b.next_turn_at := CASE WHEN b.next_turn_at IS NOT NULL THEN least(b.next_turn_at, moment + make_interval(secs => spacing)) END;
            b.rate_set_at := l.rate_set_at;
            b.period := 0;
        END IF;
        -- After a quiet time the first turn has begun already, which makes up for a replica's round trips.
        first_turn := greatest(_seconds(b.next_turn_at - moment), _seconds(resumes_at - moment),
                               -least(slack * 0.3 + l.burst * spacing, turn_length - margin));
        begun := greatest(floor(-first_turn / spacing) + 1, 0);
        in_slice := least(greatest(floor(slice / spacing), 1), l.rate);
        most := CASE WHEN turns_left > 0 THEN turns_left WHEN may_wait THEN greatest(begun, in_slice) ELSE begun END;
    END IF;
    IF resumes_at > moment THEN
        most := 0;
    END IF;

    IF l.at_once IS NOT NULL AND holder IS NOT NULL THEN
        wanted := greatest(least(waiting, most) - idle_places, 0);
        SELECT * INTO s.rank, places, others_wait FROM _deal_places(
            b, CASE WHEN (SELECT _is_live(own) FROM lease own WHERE id = holder) THEN l.at_once ELSE 0 END,
            me, in_use + idle_places, wanted, CASE WHEN wanted > 0 THEN spare_places ELSE 0 END, address, CASE WHEN s.wanted > 0 THEN s.rank END);
        wanted := CASE WHEN may_wait THEN greatest(wanted - places, 0) ELSE 0 END;
    END IF;
    unserved := waiting;
    IF l.at_once IS NOT NULL THEN
        waiting := least(waiting, places + idle_places);
    END IF;
    IF l.rate IS NOT NULL AND turns_left = 0 AND waiting > 0 THEN
        turns := least(most, greatest(waiting, least(usual_turns, in_slice)));
    END IF;
    IF turns > 0 THEN
        -- Turns that last longer than the slack pays for hold the next ones back.
        b.next_turn_at := moment + make_interval(secs => first_turn + turns * spacing + turn_length - usual_length + 0.000001);
        period := floor(_periods(moment, l.per));
        b.lent_before := CASE b.period WHEN period THEN b.lent_before WHEN period - 1 THEN b.lent ELSE 0 END;
        b.lent := turns + CASE b.period WHEN period THEN b.lent ELSE 0 END;
        b.period := period;
    END IF;
    -- It changes at most once a minute, so that most updates write no index entry.
    b.needed_until := date_trunc('minute', greatest(moment, b.paused_until,
        b.next_turn_at + make_interval(secs => greatest(usual_length, _seconds(l.per))))) + interval '2 minutes';
    UPDATE limit_budget SET (rate_set_at, next_turn_at, paused_until, seen_at, needed_until, period, lent, lent_before)
        = (b.rate_set_at, b.next_turn_at, b.paused_until, b.seen_at, b.needed_until, b.period, b.lent, b.lent_before)
    WHERE name = of_name AND key = of_key;

    unserved := CASE WHEN NOT may_wait THEN 0
                     ELSE unserved - least(waiting, CASE WHEN l.rate IS NULL THEN most ELSE least(turns, begun) END) END;
    IF l.at_once IS NOT NULL OR unserved > 0 OR s.borrower IS NOT NULL THEN
        -- A newcomer clears away the processes that have gone.
        IF s.borrower IS NULL THEN
            IF holder IS NOT NULL THEN
                leases := ARRAY(SELECT id FROM lease);
            END IF;
            DELETE FROM limit_share gone WHERE name = of_name AND key = of_key AND waiting_until < moment - interval '10 minutes'
                                          AND (gone.places = 0 OR lease_id <> ALL (leases));
        END IF;
        INSERT INTO limit_share VALUES (
            of_name, of_key, me, call_number, holder, CASE WHEN l.at_once IS NULL THEN 0 ELSE in_use + idle_places + places END,
            wanted, s.rank + places, unserved,
            moment + make_interval(secs => 2 + least(10, greatest(0, _seconds(resumes_at - moment),
                CASE WHEN wanted > 0 THEN 0 WHEN turns > 0 THEN first_turn ELSE next_turn_in END))))
        ON CONFLICT (name, key, borrower) DO UPDATE SET (last_call, lease_id, places, wanted, rank, waiting, waiting_until)
            = (excluded.last_call, excluded.lease_id, excluded.places, excluded.wanted, excluded.rank, excluded.waiting, excluded.waiting_until);
    END IF;
    RETURN json_build_object(
        'address', address, 'rate_version', CASE WHEN l.rate IS NOT NULL THEN (extract(epoch FROM l.rate_set_at) * 1000000)::bigint END,
        'at_once', l.at_once, 'paused_for', least(greatest(_seconds(resumes_at - moment), 0), 3600),
        'places', places, 'is_in_line', wanted > 0, 'others_wait', others_wait,
        'turns', turns, 'first_turn_in', first_turn, 'spacing', spacing,
        'turn_lasts', turn_length + greatest(_seconds(moment - statement_timestamp()), 0));
END $$;

-- A loan that a crash could forget would be lent again.
CREATE OR REPLACE FUNCTION _borrow(me bigint, call_number bigint, holder bigint, names text[], keys text[], demands jsonb) RETURNS json[]
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM _commit_durably();
    RETURN ARRAY(
        SELECT _borrow_one(me, call_number, holder, name, key, waiting, may_wait, in_use, idle_places,
                           turns_left, next_turn_in, usual_turns, spare_places, margin, pause)
        FROM ROWS FROM (unnest(names), unnest(keys), jsonb_to_recordset(demands) AS (
            waiting integer, may_wait boolean, in_use integer, idle_places integer, turns_left integer, next_turn_in double precision,
            usual_turns integer, spare_places integer, margin double precision, pause double precision)) AS request (name, key));
END $$;

-- Deletes budgets that a new one would do as well as. Returns whether more may be left.
CREATE OR REPLACE FUNCTION _sweep_budgets(most integer) RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    idle tid[] := ARRAY(SELECT ctid FROM limit_budget WHERE needed_until < now() ORDER BY needed_until LIMIT most FOR UPDATE SKIP LOCKED);
BEGIN
    UPDATE limit_budget b SET needed_until = now() + interval '5 minutes'
    WHERE ctid = ANY (idle) AND (SELECT true FROM limit_share s JOIN lease l ON l.id = s.lease_id
                                 WHERE s.name = b.name AND s.key = b.key AND s.places > 0 AND _is_live(l) LIMIT 1);
    WITH gone AS (DELETE FROM limit_budget WHERE ctid = ANY (idle) AND needed_until < now() RETURNING name, key)
    DELETE FROM limit_share WHERE ctid = ANY (ARRAY(
        SELECT place FROM gone, LATERAL (SELECT ctid AS place FROM limit_share WHERE name = gone.name AND key = gone.key OFFSET 0) share));
    RETURN cardinality(idle) = most;
END $$;

CREATE OR REPLACE VIEW limit_use AS
SELECT l.name, b.key, l.rate::integer, l.per, l.burst, l.at_once,
       CASE WHEN l.rate IS NOT NULL THEN least(coalesce(round(CASE floor(_periods(now(), l.per)) - b.period
           WHEN 0 THEN b.lent + b.lent_before * (b.period + 1 - _periods(now(), l.per))
           WHEN 1 THEN b.lent * (b.period + 2 - _periods(now(), l.per)) END), 0), l.rate + l.burst)::bigint END AS used,
       CASE WHEN l.at_once IS NOT NULL THEN coalesce(shares.in_use, 0) END AS in_use,
       coalesce(shares.waiting, 0) AS waiting,
       nullif(greatest(l.paused_until, b.paused_until, now()), now()) AS paused_until
FROM shared_limit l
JOIN (SELECT name, key, paused_until, period, lent, lent_before FROM limit_budget WHERE key <> ''
      UNION ALL
      SELECT name, '' COLLATE "C", b.paused_until, period, lent, lent_before
      FROM shared_limit LEFT JOIN (SELECT * FROM limit_budget WHERE key = '') b USING (name)) b ON b.name = l.name
CROSS JOIN LATERAL (
    SELECT sum(s.places) FILTER (WHERE (SELECT _is_live(own) FROM lease own WHERE own.id = s.lease_id)) AS in_use,
           sum(s.waiting) FILTER (WHERE s.waiting_until > now()) AS waiting
    FROM limit_share s WHERE s.name = b.name AND s.key = b.key) shares;
COMMENT ON VIEW limit_use IS 'Each shared limit, and each of its keys that was used lately, with its use, its waiters and its pause.';
