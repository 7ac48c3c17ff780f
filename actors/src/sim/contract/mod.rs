//! What every [`Store`] must do, as tests. [`store_contract!`](crate::store_contract) runs them.
//!
//! They hold in real time on a loaded machine as well as in virtual time.

pub mod audits;
mod backend;
pub mod claims;
pub mod commands;
pub mod leases;
pub mod limits;
pub mod listing;
pub mod loads;
pub mod locks;
pub mod mail;
pub mod offers;
pub mod reports;
pub mod retired;
pub mod sessions;
pub mod timers;
pub mod tries;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

pub use self::backend::{Backend, Reach};
use crate::messages::Declare;
use crate::model::{Labels, LeaseId, Row, RowId, StopReason};
use crate::planner::vacancy::Vacancy;
use crate::store::command::Command;
use crate::store::{
    Attempt, Candidate, Claim, Listing, Load, Mark, Member, Pick, Request, Slots, Standing, Store,
    TakenSlot,
};

/// Defines a test for each rule of the contract, given the test attribute and a [`Backend`].
#[macro_export]
macro_rules! store_contract {
    (#[$test:meta] $backend:ty) => {
        $crate::store_contract!(#[$test] $backend, leases:
            a_renewal_keeps_a_lease_past_its_ttl
            an_expired_lease_never_revives
            a_sweep_frees_the_claims_of_an_expired_lease
            a_standby_sweeps_before_it_tries_the_manager_row
            a_draining_lease_keeps_its_claims_and_gets_no_more
            a_new_lease_drains_the_one_that_it_replaces
            leaving_frees_everything_at_once
            the_manager_row_has_no_limit_until_it_gets_a_target
            a_removed_manager_row_comes_back
            a_suspended_manager_row_has_no_managers
            each_scope_has_its_own_manager_row
            a_replica_that_is_asked_to_drain_learns_it_from_its_standing
        );
        $crate::store_contract!(#[$test] $backend, sessions:
            a_recorded_session_is_seen_open_and_then_gone
            a_lease_ends_only_when_its_recorded_session_is_gone
            a_new_session_saves_the_lease
            a_late_renewal_does_not_put_an_earlier_session_back
            a_lease_whose_session_is_not_watched_is_never_ended
            a_last_look_from_elsewhere_ends_nothing
        );
        $crate::store_contract!(#[$test] $backend, locks:
            a_sweep_skips_a_locked_claim_and_frees_the_rest
            leaving_skips_a_locked_claim_and_frees_the_rest
            the_end_of_a_lease_ends_its_transactions
            a_release_returns_the_claims_that_are_locked
            two_transactions_can_lock_one_claim
        );
        $crate::store_contract!(#[$test] $backend, listing:
            a_listing_holds_the_chain_and_the_kinds_of_its_lease
            a_listing_names_each_change_once
            a_row_that_leaves_the_chain_is_changed_but_not_listed
            a_row_is_listed_again_on_request
            a_claim_of_one_row_is_named_and_notifies_nobody
            members_are_listed_when_they_or_their_claims_change
            changes_notify
            renewals_reports_and_declines_are_no_news
            a_claim_on_a_row_with_no_limit_has_weight_and_no_slot
        );
        $crate::store_contract!(#[$test] $backend, audits:
            the_total_of_freed_claims_rises_by_those_that_are_listed
            versions_are_of_the_eligible_rows_and_change_with_them
            an_audit_covers_the_claims_of_one_lease_and_what_waits_for_them
            a_look_up_tells_a_blocked_row_from_a_filled_one
        );
        $crate::store_contract!(#[$test] $backend, claims:
            the_lowest_free_slot_is_taken_with_a_higher_token
            the_holder_of_the_highest_slot_is_told_of_a_free_slot_0
            racing_claimants_never_exceed_a_target
            rows_that_should_not_run_are_declined
            surplus_claims_count_against_a_lower_target
            a_row_with_no_limit_has_a_claim_for_each_lease
            slotless_claims_count_against_a_new_target
            an_earlier_life_blocks_a_row_until_it_is_freed
            a_pick_limits_the_rows_that_are_taken
            rows_with_fewer_holders_come_first
            a_resync_reads_the_claims_and_voids_earlier_attempts
            a_late_release_changes_nothing
            a_row_that_is_taken_during_an_attempt_gives_way_to_the_next
            a_row_that_is_suspended_during_an_attempt_is_not_claimed
            a_lease_that_ends_during_an_attempt_gets_nothing
        );
        $crate::store_contract!(#[$test] $backend, reports:
            the_next_holder_of_a_slot_inherits_its_past
            a_record_keeps_the_last_run_unless_it_names_one
            a_late_or_overtaken_report_is_ignored
            a_slot_remembers_where_it_failed_until_it_succeeds
            nothing_is_inherited_by_a_new_life_or_without_a_limit
            a_wake_stands_until_a_report_covers_it
            a_listing_gives_the_mark_that_covers_its_wakes
            an_answer_to_a_wake_neither_overtakes_nor_is_overtaken
            a_claim_on_a_row_with_no_limit_has_a_record_of_its_own
        );
        $crate::store_contract!(#[$test] $backend, commands:
            a_declaration_sets_only_the_fields_that_it_names
            a_declaration_that_differs_in_nothing_changes_nothing
            declaring_exactly_retires_the_other_rows_of_the_kind
            an_action_counts_the_rows_that_it_changed
            an_unknown_row_is_an_error_unless_allowed_for
            resuming_can_go_by_the_reason
            only_a_schedule_with_room_can_be_fired
            a_requested_firing_wakes_each_new_holder
        );
        $crate::store_contract!(#[$test] $backend, retired:
            a_retired_row_comes_back_as_it_was
            removing_forgets_retired_rows
            a_claim_outlasts_its_rows_retirement
            mail_summons_an_on_demand_row_and_keeps_it
            only_the_holder_of_an_on_demand_row_retires_it
            a_kind_is_on_demand_until_the_live_leases_say_otherwise
        );
        $crate::store_contract!(#[$test] $backend, loads:
            a_member_is_listed_as_it_joined
            a_note_of_health_is_news_and_is_listed_as_it_was_published
            a_row_is_claimed_only_with_every_label_that_it_requires
            a_row_that_stops_suiting_during_an_attempt_is_not_claimed
            a_vacancy_names_the_holders_and_counts_the_open_slots
            a_load_is_the_sum_of_the_claims
            a_claim_counts_as_it_was_made_until_it_is_reweighed
            an_attempt_stops_at_the_first_row_over_the_ceiling
            a_ceiling_goes_by_the_weights_as_they_are
        );
        $crate::store_contract!(#[$test] $backend, offers:
            an_offer_counts_for_its_recipient_at_once
            only_the_recipient_can_claim_an_offered_slot
            an_offer_is_of_one_slot
            an_offer_lapses_after_two_seconds
            an_offer_is_dropped_if_its_giver_or_its_recipient_goes
            an_offer_is_accepted_only_for_a_member_that_can_take_the_row
            a_row_on_offer_counts_against_its_holders_ceiling
            offers_that_rest_on_old_news_are_not_made
            a_move_is_a_request_to_the_holder_of_the_lowest_slot
            a_move_without_a_name_leaves_the_choice_to_the_holder
            a_move_that_cannot_be_made_is_refused
        );
        $crate::store_contract!(#[$test] $backend, timers:
            a_reconcile_delivers_the_mail_that_is_due
            a_timer_begins_a_page_and_ends_with_its_name
            the_repeats_of_an_ask_get_its_answer
        );
        $crate::store_contract!(#[$test] $backend, limits:
            turns_follow_each_other_across_replicas
            a_pause_only_lengthens
            places_go_to_those_that_hold_fewest
        );
        $crate::store_contract!(#[$test] $backend, tries:
            failures_stay_with_their_mail_until_it_is_given_up
            an_expiry_is_a_crash_for_the_mail_that_was_under_way
        );
        $crate::store_contract!(#[$test] $backend, mail:
            mail_is_read_in_order_and_stays_until_it_is_answered
            only_a_standing_claim_on_slot_0_reads_and_answers
            mail_that_cannot_be_delivered_is_refused_on_sending
            an_answer_waits_until_its_asker_confirms_it
            an_ask_that_has_lapsed_is_not_read_but_can_be_answered
            a_notification_of_mail_names_whom_it_is_for
        );
    };
    (#[$test:meta] $backend:ty, $topic:ident: $($rule:ident)+) => {
        $(
            #[$test]
            async fn $rule() {
                let backend = <$backend as $crate::sim::contract::Backend>::fresh().await;
                $crate::sim::contract::$topic::$rule(&backend).await;
            }
        )+
    };
}

/// The kind that every client runs, and a second one.
const KIND: &str = "sync";
const OTHER: &str = "mail";

const HOUR: Duration = Duration::from_secs(3600);

/// The TTL of a lease that a test waits out. The test's few calls before then must fit in it.
const SHORT: Duration = Duration::from_secs(4);

fn candidate(scope: &str) -> Candidate {
    Candidate {
        name: "replica".into(),
        scope: scope.into(),
        kinds: vec![OTHER.into(), KIND.into()],
        pinned: vec![OTHER.into()],
        on_demand: Vec::new(),
        labels: Labels::new(),
        size: 1,
        ceilings: BTreeMap::new(),
        ttl: HOUR,
        replaces: None,
    }
}

fn request(lease: LeaseId, since: Option<Mark>) -> Request {
    Request {
        lease,
        since,
        again: Vec::new(),
        count_freed: false,
        members: false,
        sessions: false,
        history_retention: HOUR,
    }
}

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort();
    items
}

/// A lease, and the calls that a replica makes under it. A call that fails, fails the test.
struct Client {
    store: Rc<dyn Store>,
    lease: LeaseId,
    joined_at: Mark,
    /// The mark of the last [`list`](Self::list).
    since: Option<Mark>,
}

impl Client {
    /// A manager of the root scope.
    async fn new(backend: &impl Backend) -> Self {
        Self::managing(backend, candidate("")).await
    }

    /// A manager of the root scope whose lease [`expire`] waits out.
    async fn mortal(backend: &impl Backend) -> Self {
        Self::managing(backend, Candidate { ttl: SHORT, ..candidate("") }).await
    }

    async fn labelled(backend: &impl Backend, pairs: &[(&str, &str)]) -> Self {
        Self::managing(backend, Candidate { labels: labels(pairs), ..candidate("") }).await
    }

    async fn with_ceiling(backend: &impl Backend, weight: u64) -> Self {
        Self::managing(
            backend,
            Candidate { ceilings: [(KIND.into(), weight)].into(), ..candidate("") },
        )
        .await
    }

    async fn managing(backend: &impl Backend, candidate: Candidate) -> Self {
        let client = Self::joined(backend, candidate).await;
        assert_eq!(client.claim_manager().await, Standing::Managing);
        client
    }

    async fn joined(backend: &impl Backend, candidate: Candidate) -> Self {
        let store = backend.connect().await;
        let lease = store.join(&candidate).await.unwrap().id;
        let joined_at = store.reconcile(&request(lease, None)).await.unwrap().mark;
        Self { store, lease, joined_at, since: None }
    }

    async fn claim_manager(&self) -> Standing {
        self.store.claim_manager(self.lease).await.unwrap()
    }

    async fn apply(&self, command: impl Into<Command>) -> u64 {
        self.store.apply(&command.into()).await.unwrap()
    }

    fn request(&self) -> Request {
        request(self.lease, self.since.clone())
    }

    /// What changed since the last time.
    async fn list(&mut self) -> Listing {
        let listing = self.store.reconcile(&self.request()).await.unwrap();
        self.since = Some(listing.mark.clone());
        listing
    }

    /// Everything, without moving the mark.
    async fn look(&self) -> Listing {
        self.store.reconcile(&request(self.lease, None)).await.unwrap()
    }

    async fn members(&self) -> Vec<Member> {
        self.look().await.members.expect("a first listing has the members")
    }

    async fn member_leases(&self) -> Vec<LeaseId> {
        self.members().await.iter().map(|member| member.lease).collect()
    }

    /// Its own load in [`KIND`].
    async fn load(&self) -> Load {
        let own = self.members().await.into_iter().find(|member| member.lease == self.lease);
        own.expect("it is a member").load(KIND)
    }

    async fn holders(&self, row: RowId) -> Vec<LeaseId> {
        sorted(self.slots(&[row]).await.leases_with(row))
    }

    async fn keys(&self) -> Vec<String> {
        sorted(self.look().await.rows.iter().map(|row| row.key.to_string()))
    }

    async fn row(&self, key: &str) -> Row {
        self.look().await.rows.into_iter().find(|row| &*row.key == key).expect("the row is listed")
    }

    async fn declare(&self, key: &str, target: impl Into<crate::model::Target>) -> RowId {
        self.put(key, |row| row.target(target)).await
    }

    /// Declares a row of [`KIND`], or changes it.
    async fn put(&self, key: &str, shape: impl FnOnce(Declare) -> Declare) -> RowId {
        self.apply(shape(Declare::new(KIND, key))).await;
        self.row(key).await.id
    }

    async fn slots(&self, rows: &[RowId]) -> Slots {
        self.store.read_slots(rows, &[]).await.unwrap()
    }

    /// Those of the rows that its pool would find free.
    async fn find_free(&self, rows: &[RowId]) -> Vec<Vacancy> {
        let (listing, slots) = (self.look().await, self.slots(rows).await);
        let wanted = listing.rows.iter().filter(|row| rows.contains(&row.id) && !row.suspended);
        wanted.filter_map(|row| Vacancy::of(row.id, row.target, &slots, self.lease)).collect()
    }

    /// An attempt on `count` of the rows.
    fn attempt(&self, rows: &[RowId], count: usize) -> Attempt {
        let mark = self.since.clone().unwrap_or_else(|| self.joined_at.clone());
        Attempt {
            lease: self.lease,
            epoch: 0,
            mark,
            picks: vec![Pick { rows: rows.into(), count }],
        }
    }

    async fn send(&self, attempt: Attempt) -> Vec<Claim> {
        self.store.claim(&attempt).await.unwrap()
    }

    /// Claims up to `count` of the rows, and returns which.
    async fn take(&self, rows: &[RowId], count: usize) -> Vec<RowId> {
        sorted(self.send(self.attempt(rows, count)).await.iter().map(|claim| claim.row))
    }

    /// `None` if the row is declined. A row that is claimed must have looked free.
    async fn try_claim(&self, row: RowId) -> Option<Claim> {
        let slots = self.slots(&[row]).await;
        let claim = self.send(self.attempt(&[row], 1)).await.pop()?;
        let is_held = |taken: &TakenSlot| taken.slot == claim.slot && taken.holder.is_some();
        assert!(claim.slot.is_none() || !slots.taken(row).iter().any(is_held), "{slots:?}");
        assert!(!slots.is_blocked(row));
        Some(claim)
    }

    async fn claim(&self, row: RowId) -> Claim {
        self.try_claim(row).await.expect("the row is free")
    }

    async fn release(&self, claim: &Claim) {
        assert_eq!(self.store.release(&[(claim.token, StopReason::Drain)]).await.unwrap(), []);
    }

    /// The lease's claims, by ascending token.
    async fn claims(&self) -> Vec<Claim> {
        let mut claims = self.store.resync(self.lease, 0, None).await.unwrap();
        claims.sort_by_key(|claim| claim.token);
        claims
    }

    async fn held(&self) -> Vec<RowId> {
        sorted(self.claims().await.iter().map(|claim| claim.row))
    }
}

async fn clients<const N: usize>(backend: &impl Backend) -> [Client; N] {
    let mut clients = Vec::new();
    for _ in 0..N {
        clients.push(Client::new(backend).await);
    }
    clients.try_into().ok().expect("there are N")
}

async fn expire() {
    sleep(SHORT + Duration::from_millis(100)).await;
}
