//! The thread that renews the lease. It has its own runtime and connection, and waits for nothing
//! that the actors or the app do.

use std::cell::RefCell;
use std::rc::Rc;
use std::thread::{self, JoinHandle};

use pgfleet_actors::LeaseKeeper;
use tracing::dispatcher::{self, DefaultGuard};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Event, Metadata, Subscriber};

use super::host::SHUTDOWN_PATIENCE;
use crate::Error;
use crate::store::PgStore;

const NAME: &str = "pgfleet-lease";

/// Dropping it waits for the thread, which ends once the replica's Manager has been dropped.
pub(crate) struct LeaseThread(Option<JoinHandle<()>>);

impl LeaseThread {
    pub(crate) fn start(keeper: LeaseKeeper, store: &PgStore) -> Result<Self, Error> {
        let store = store.for_another_thread();
        // If this returns early or panics, the keeper is dropped, and the replica dies of that.
        let thread = thread::Builder::new().name(NAME.into()).spawn(move || {
            mute_this_thread();
            let runtime = tokio::runtime::Builder::new_current_thread()
                .on_thread_unpark(mute_this_thread)
                // The runtime's other threads look names up and read certificates for each connect.
                .thread_name(NAME)
                .on_thread_start(mute_this_thread)
                .on_thread_stop(unmute_this_thread)
                .enable_all()
                .build();
            let Ok(runtime) = runtime else { return };
            runtime.block_on(async {
                keeper.run(Rc::new(store())).await;
                // This lets the connection say goodbye to the server.
                tokio::task::yield_now().await;
            });
            runtime.shutdown_timeout(SHUTDOWN_PATIENCE);
            unmute_this_thread();
        });
        match thread {
            Ok(thread) => Ok(Self(Some(thread))),
            Err(error) => Err(Error::Died(format!("cannot start its lease's thread: {error}"))),
        }
    }
}

impl Drop for LeaseThread {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

thread_local! {
    static MUTED: RefCell<Option<DefaultGuard>> = const { RefCell::new(None) };
}

/// Keeps whatever is logged on this thread, as by the driver, from the app's subscriber.
///
/// It does nothing while the app has no subscriber, so it is called at every wake. Setting one
/// then would stop tracing from passing events on to the `log` crate, in the whole process.
fn mute_this_thread() {
    MUTED.with_borrow_mut(|muted| {
        if muted.is_none() && !dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
            *muted = Some(dispatcher::set_default(&Dispatch::new(Silence)));
        }
    });
}

fn unmute_this_thread() {
    MUTED.take();
}

/// A subscriber that wants nothing. `Dispatch::none()` would not do: a log statement that this
/// thread reached first would be switched off for all threads.
struct Silence;

impl Subscriber for Silence {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        false
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::OFF)
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
