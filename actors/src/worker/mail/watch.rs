//! Finds the mail, or the cursor's row, that kills its process.
//!
//! | After crash | What was waiting | At the next crash |
//! | --- | --- | --- |
//! | 1 | is recorded before each try | all that was under way is a suspect |
//! | 2 | is tried alone if it is a suspect: the replica makes no other recorded try meanwhile | that one is the cause |
//! | 3 | is not tried again if it was the cause | |

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::MailClient;
use super::delivery::NoteRequest;
use crate::Error;
use crate::model::Token;
use crate::store::{MailId, TryNote};
use crate::worker::WorkerContext;

pub(super) const ALL_PERMITS: u32 = 1 << 28;

/// The error for what gets no further try.
pub const KILLS_HOLDERS: &str = "replicas have died while they handled it, so it waits until `pgfleet mail resend` is given its id";

/// After this long a try no longer keeps other rows waiting. It is then not recorded either, or their crashes would be its.
const LONGEST_TURN: Duration = Duration::from_secs(300);

/// A try that is recorded as under way, until this is dropped.
pub struct Watch {
    client: MailClient,
    token: Token,
    _ends_turn: oneshot::Sender<()>,
}

impl Watch {
    /// Waits for its turn, and records a try at this mail or at the cursor's suspect with this id.
    pub async fn begin(
        context: &WorkerContext,
        ids: Vec<MailId>,
        is_alone: bool,
    ) -> Result<Self, Error> {
        let (client, token) = (context.claim().mailbox.client.clone(), context.claim().token);
        let turn =
            client.0.watches.clone().acquire_many_owned(if is_alone { ALL_PERMITS } else { 1 });
        let turn = tokio::select! {
            biased;
            reason = context.cancelled() => return Err(Error::Cancelled(reason)),
            turn = turn => turn,
        };
        let (_ends_turn, ended) = oneshot::channel();
        let own = client.clone();
        tokio::spawn(async move {
            if timeout(LONGEST_TURN, ended).await.is_err() {
                drop(own.note(token, TryNote::UnderWay(Vec::new()), None));
            }
            drop(turn);
        });
        let watch = Self { client, token, _ends_turn };
        watch.client.note(token, TryNote::UnderWay(ids), None).await?;
        Ok(watch)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        drop(self.client.note(self.token, TryNote::UnderWay(Vec::new()), None));
    }
}

impl MailClient {
    /// Queues the note at once. The future gives its outcome.
    pub(super) fn note(
        &self,
        token: Token,
        note: TryNote,
        subject: Option<(WorkerContext, MailId)>,
    ) -> impl Future<Output = Result<bool, Error>> + Send + use<> {
        let (outcome, stored) = oneshot::channel();
        let _ = self.0.notes.send(NoteRequest { token, note, subject, outcome });
        async move { stored.await.unwrap_or(Err(Error::Stopped)) }
    }
}
