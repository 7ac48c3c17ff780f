//! LISTEN, on a connection of its own.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use futures_util::stream::{self, LocalBoxStream, StreamExt};
use pgfleet_actors::model::LeaseId;
use pgfleet_actors::store::{LimitNews, Notification};
use tokio::time::{sleep, timeout};
use tokio_postgres::{AsyncMessage, Client};

use crate::pg::lane::ConnectionSource;
use crate::schema::Schema;

/// How often the connection is tested.
const PING: Duration = Duration::from_secs(10);

/// How long it has to answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// Yields when it begins to listen and at each notification, until the connection fails.
pub(super) fn notifications(
    source: Rc<ConnectionSource>,
    schema: Schema,
) -> LocalBoxStream<'static, Notification> {
    // It stays short, since the connection is read only while the stream is.
    let (signal, mut signals) = tokio::sync::mpsc::unbounded_channel();
    let listening = async move {
        let (client, mut connection) = match source.connector.connect("pgfleet listen").await {
            Ok(connected) => connected,
            Err(error) => return tracing::debug!(%error, "cannot listen; polling meanwhile"),
        };
        let receive = async {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if let AsyncMessage::Notification(notification) = message {
                    let _ =
                        signal.send(parse(notification.payload()).unwrap_or(Notification::Change));
                }
            }
        };
        let watch = async {
            if answers(&client, &format!("LISTEN {schema}")).await {
                let _ = signal.send(Notification::Change);
                while answers(&client, "").await {
                    sleep(PING).await;
                }
            }
        };
        tokio::select! {
            () = receive => {}
            () = watch => {}
            // A server that has turned read-only still answers, but has no more news.
            () = source.retired() => {}
        }
        tracing::debug!("no longer listening; polling meanwhile");
    };
    stream::poll_fn(move |cx| signals.poll_recv(cx)).take_until(listening).boxed_local()
}

/// Gives `None` for any payload that stands for [`Notification::Change`].
fn parse(payload: &str) -> Option<Notification> {
    match payload.split_once(' ').unwrap_or((payload, "")) {
        ("lone", _) => Some(Notification::LoneChange),
        ("ask", "") => Some(Notification::AskUnheld),
        ("lease", id) => Some(Notification::ForLease(LeaseId(id.parse().ok()?))),
        ("ask", id) => Some(Notification::Ask(LeaseId(id.parse().ok()?))),
        ("reply", address) => Some(Notification::Reply(address.parse().ok()?)),
        ("limits", _) => Some(Notification::Limit(LimitNews::Changed)),
        ("paused", address) => Some(Notification::Limit(LimitNews::Paused(address.parse().ok()?))),
        ("place", whose) => {
            let (address, lease) = whose.split_once(' ')?;
            Some(Notification::Limit(LimitNews::Place(
                address.parse().ok()?,
                LeaseId(lease.parse().ok()?),
            )))
        }
        _ => None,
    }
}

async fn answers(client: &Client, sql: &str) -> bool {
    matches!(timeout(PATIENCE, client.batch_execute(sql)).await, Ok(Ok(())))
}
