//! Makes a mail's span the current one for as long as its pass holds that mail and no other.
//!
//! No future stands for the handling of one mail, so there is none to instrument. Instead the span
//! is entered when the mail is taken and left when it is dropped. It is also left at the end of each
//! poll of the pass and entered again at the next, so it never stays on a thread that runs another task.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::{Arc, Weak};

use tracing::Span;
use tracing::span::EnteredSpan;

thread_local! {
    /// The pass that this thread is polling.
    static POLLED: RefCell<Option<PolledPass>> = const { RefCell::new(None) };
}

struct PolledPass {
    mail: HeldMail,
    entered: Option<EnteredSpan>,
}

#[derive(Default)]
struct HeldMail {
    /// It has a strong reference for each mail that the pass holds.
    count: Weak<()>,
    /// The span of a mail that has been the only one since it was taken.
    only: Weak<Span>,
}

/// Runs a pass, each time under the span of the one mail that it holds then.
pub(super) fn follow_mail<F: Future + Unpin>(mut pass: F) -> impl Future<Output = F::Output> {
    let mut held = HeldMail::default();
    poll_fn(move |cx| {
        let entered = held.only.upgrade().map(|span| Span::clone(&span).entered());
        let outer = POLLED.replace(Some(PolledPass { mail: std::mem::take(&mut held), entered }));
        let _poll = OnePoll { outer, held: &mut held };
        std::pin::Pin::new(&mut pass).poll(cx)
    })
}

/// Leaves the thread as it was, also after a panic.
struct OnePoll<'a> {
    outer: Option<PolledPass>,
    held: &'a mut HeldMail,
}

impl Drop for OnePoll<'_> {
    fn drop(&mut self) {
        if let Some(pass) = POLLED.replace(self.outer.take()) {
            *self.held = pass.mail;
        }
    }
}

/// The span of a mail that is held. It ends when this is dropped.
pub(super) struct MailSpan {
    pub(super) span: Arc<Span>,
    _counted: Option<Arc<()>>,
}

impl MailSpan {
    /// In a task that the pass has spawned, the span is never entered.
    pub(super) fn new(make_span: impl FnOnce() -> Span) -> Self {
        let Some(PolledPass { mail, entered }) = POLLED.take() else {
            return Self { span: Arc::new(make_span()), _counted: None };
        };
        // One mail's span must not be made within another's.
        drop(entered);
        let (span, others) = (Arc::new(make_span()), mail.count.upgrade());
        let only = if others.is_none() { Arc::downgrade(&span) } else { Weak::new() };
        let entered = others.is_none().then(|| Span::clone(&span).entered());
        let counted = others.unwrap_or_default();
        let mail = HeldMail { count: Arc::downgrade(&counted), only };
        POLLED.set(Some(PolledPass { mail, entered }));
        Self { span, _counted: Some(counted) }
    }
}

impl Drop for MailSpan {
    fn drop(&mut self) {
        let is_own = |pass: &&mut PolledPass| pass.mail.only.as_ptr() == Arc::as_ptr(&self.span);
        let entered =
            POLLED.try_with(|pass| pass.borrow_mut().as_mut().filter(is_own)?.entered.take());
        // An exported span ends when it was last left.
        if !matches!(entered, Ok(Some(_))) {
            self.span.in_scope(|| {});
        }
    }
}
