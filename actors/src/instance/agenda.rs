//! What an instance has under way or still to do, apart from its regular ticks.
//!
//! Most instances only wait for their next tick. Their agenda is empty, and then takes no memory.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::{AcquireError, OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::job::Finished;
use crate::model::StopReason;
use crate::store::Mark;

pub(super) struct Agenda {
    pub(super) state: State,
    /// Where the running job's result arrives.
    pub(super) job: Option<oneshot::Receiver<Finished>>,
    /// The row's config, if that has changed since the worker was built.
    pub(super) new_config: Option<Arc<str>>,
    /// When to build the worker even if no tick is due, so that a bad config is noticed soon.
    pub(super) build_at: Option<Instant>,
    /// The wake request that the next tick will answer.
    pub(super) wake: Option<Wake>,
    /// From when mail needs a tick. That tick is timed as one for a wake request is.
    pub(super) mail_tick_at: Option<Instant>,
    /// When a schedule is due. That tick is timed in the same way.
    pub(super) due_tick_at: Option<Instant>,
    /// Why the worker must be replaced before the next tick.
    pub(super) rebuild: Option<StopReason>,
    /// Why the instance must stop.
    pub(super) stop: Option<StopReason>,
    /// When the running job is dropped, if it has not ended by then.
    pub(super) deadline: Option<Instant>,
}

impl Agenda {
    const EMPTY: Self = Self {
        state: State::Idle,
        job: None,
        new_config: None,
        build_at: None,
        wake: None,
        mail_tick_at: None,
        due_tick_at: None,
        rebuild: None,
        stop: None,
        deadline: None,
    };

    fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                state: State::Idle,
                job: None,
                new_config: None,
                build_at: None,
                wake: None,
                mail_tick_at: None,
                due_tick_at: None,
                rebuild: None,
                stop: None,
                deadline: None,
            }
        )
    }
}

const MOST_SPARE: usize = 1024;

thread_local! {
    /// Empty agendas for the next ticks. The allocator would give out memory that is not in the cache.
    #[allow(clippy::vec_box)]
    static SPARE: RefCell<Vec<Box<Agenda>>> = const { RefCell::new(Vec::new()) };
}

/// An [`Agenda`] that is allocated when it is first written to.
#[derive(Default)]
pub(super) struct LazyAgenda(Option<Box<Agenda>>);

impl LazyAgenda {
    pub(super) fn free_if_empty(&mut self) {
        if let Some(empty) = self.0.take_if(|agenda| agenda.is_empty()) {
            SPARE.with_borrow_mut(|spare| (spare.len() < MOST_SPARE).then(|| spare.push(empty)));
        }
    }

    /// The agenda, unless it is empty.
    pub(super) fn get_mut(&mut self) -> Option<&mut Agenda> {
        self.0.as_deref_mut()
    }
}

impl Deref for LazyAgenda {
    type Target = Agenda;

    fn deref(&self) -> &Agenda {
        static EMPTY: Agenda = Agenda::EMPTY;
        self.0.as_deref().unwrap_or(&EMPTY)
    }
}

impl DerefMut for LazyAgenda {
    fn deref_mut(&mut self) -> &mut Agenda {
        self.0.get_or_insert_with(|| {
            SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| Box::new(Agenda::EMPTY))
        })
    }
}

type SyncFuture<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

pub(super) enum State {
    /// No job is running.
    Idle,
    /// Waiting for a permit under the kind's concurrency limit.
    Queued(SyncFuture<Result<OwnedSemaphorePermit, AcquireError>>),
    /// The worker's constructor is running.
    Building(Building),
    /// A pass is running.
    Ticking(Ticking),
    /// The worker's stop hook is running.
    InStopHook,
    /// The pool has been told that the instance has stopped.
    Stopped,
}

pub(super) struct Building {
    pub(super) began: Instant,
    pub(super) purpose: BuildPurpose,
    /// It is passed on to the tick that follows, which would otherwise have to queue again.
    pub(super) permit: Option<OwnedSemaphorePermit>,
    /// When it is reported as overlong.
    pub(super) long_at: Option<Instant>,
}

pub(super) enum BuildPurpose {
    /// No tick was due when the build began.
    AheadOfTick,
    /// A tick is due. If the build fails, that is a failed pass, which answers this wake request.
    ForTick(Option<Wake>),
}

pub(super) struct Ticking {
    pub(super) began: Instant,
    /// The wake request that this pass answers.
    pub(super) wake: Option<Wake>,
    /// When the pass is reported as overlong or, if its kind is long-running, counts as a success.
    pub(super) long_at: Option<Instant>,
    /// Waits for the pass to say that it is healthy, if there is a streak or a trial to end. Only
    /// the first call is listened for, so a pass may say it as often as it likes.
    pub(super) says_healthy: Option<SyncFuture<()>>,
}

/// One or more wake requests, which a single tick answers.
pub(super) struct Wake {
    /// When the first of them reached the instance.
    pub(super) arrived: Instant,
    /// The mark of the last of them.
    pub(super) mark: Mark,
}
