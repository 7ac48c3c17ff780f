//! Puts many requests into one call to the store.

use crate::Error;

/// The most requests in one call.
pub(super) const BATCH: usize = 200;

/// A batch ends before its bodies pass this size.
pub(super) const BATCH_BYTES: usize = 4 << 20;

/// Makes the call, and returns an outcome for each request. If the database refuses the batch, each
/// request is sent alone, so that a bad one fails no other.
pub(super) async fn outcome_of_each<T, O>(
    requests: &[T],
    mut call: impl AsyncFnMut(&[T]) -> Result<Vec<O>, Error>,
) -> Vec<Result<O, Error>> {
    let error = match call(requests).await {
        Ok(outcomes) if outcomes.len() == requests.len() => {
            return outcomes.into_iter().map(Ok).collect();
        }
        Ok(_) => return requests.iter().map(|_| Err(short_answer())).collect(),
        Err(error) => error,
    };
    if requests.len() == 1 || error.is_retryable() {
        return requests.iter().map(|_| Err(error.clone())).collect();
    }
    let mut outcomes = Vec::new();
    for request in requests.chunks(1) {
        outcomes.push(call(request).await.and_then(|mut one| one.pop().ok_or_else(short_answer)));
    }
    outcomes
}

pub(super) fn short_answer() -> Error {
    Error::Schema("the schema left some mail out of its answer".into())
}
