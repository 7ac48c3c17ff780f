//! LISTEN, on a connection of its own.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use futures_util::stream::{self, LocalBoxStream, StreamExt};
use tokio::time::{sleep, timeout};
use tokio_postgres::{AsyncMessage, Client};

use super::Schema;
use super::lane::Source;

/// How often the connection is tested.
const PING: Duration = Duration::from_secs(10);

/// How long it has to answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// Yields when it begins to listen and at each notification, until the connection fails.
pub(super) fn notifications(source: Rc<Source>, schema: Schema) -> LocalBoxStream<'static, ()> {
    // One pending signal stands for any number of notifications.
    let (signal, mut signals) = tokio::sync::mpsc::channel(1);
    let listening = async move {
        let (client, mut connection) = match source.connector.connect("pgfleet listen").await {
            Ok(connected) => connected,
            Err(error) => return tracing::debug!(%error, "cannot listen; polling meanwhile"),
        };
        let receive = async {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if matches!(message, AsyncMessage::Notification(_)) {
                    let _ = signal.try_send(());
                }
            }
        };
        let watch = async {
            if answers(&client, &format!("LISTEN {schema}")).await {
                let _ = signal.try_send(());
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

async fn answers(client: &Client, sql: &str) -> bool {
    matches!(timeout(PATIENCE, client.batch_execute(sql)).await, Ok(Ok(())))
}
