//! Retired rows, and kinds on demand.

use super::{Backend, Client, HOUR, KIND, candidate};
use crate::Error;
use crate::messages::{Declare, Remove, Retire, Suspend, Tell};
use crate::model::MANAGER_KIND;
use crate::store::Candidate;

fn unknown(key: &str) -> Result<u64, Error> {
    Err(Error::UnknownRow { kind: KIND.into(), key: key.into() })
}

async fn on_demand(backend: &impl Backend) -> Client {
    Client::managing(backend, Candidate { on_demand: vec![KIND.into()], ..candidate("") }).await
}

/// It has its id, its mail, its suspension and the fields that the declaration leaves out.
pub async fn a_retired_row_comes_back_as_it_was(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let id = client.put("a", |row| row.weight(5).target(2)).await;
    client.apply(Tell::new(KIND, "a", 1)).await;
    client.list().await;
    assert_eq!(client.apply(Retire::kind(KIND)).await, 1);
    assert_eq!((client.list().await.changed, client.keys().await), (vec![id], vec![]));
    assert_eq!(client.store.apply(&Tell::new(KIND, "a", 2).into()).await, unknown("a"));
    assert_eq!(client.store.apply(&Retire::new(KIND, "a").into()).await, unknown("a"));

    assert_eq!(client.apply(Declare::new(KIND, "a").target(3).poll_rate(HOUR)).await, 1);
    let row = client.row("a").await;
    assert_eq!((row.id, row.weight, row.target), (id, 5, Some(3)));
    assert!(client.list().await.changed.contains(&id) && client.claim(id).await.has_mail);

    client.apply(Suspend::new(KIND, "a")).await;
    client.apply(Declare::exactly(KIND, [])).await;
    assert_eq!(client.apply(Declare::new(KIND, "a").weight(9).if_absent()).await, 1);
    let row = client.row("a").await;
    assert_eq!((row.id, row.weight, row.suspended), (id, 5, true));
    assert_eq!(client.apply(Retire::new(MANAGER_KIND, "")).await, 0);
}

/// The row is then new when it is declared.
pub async fn removing_forgets_retired_rows(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let id = client.declare("a", 1).await;
    client.declare("b", 1).await;
    client.apply(Retire::kind(KIND)).await;
    assert_eq!(client.apply(Remove::new(KIND, "a")).await, 1);
    assert_eq!(client.store.apply(&Remove::new(KIND, "a").into()).await, unknown("a"));
    assert_ne!(client.declare("a", 1).await, id);
    assert_eq!(client.apply(Remove::kind(KIND)).await, 2);
}

/// So a row that comes back at once never has two holders.
pub async fn a_claim_outlasts_its_rows_retirement(backend: &impl Backend) {
    let (first, second) = (Client::new(backend).await, Client::new(backend).await);
    let id = first.declare("a", 1).await;
    let claim = first.claim(id).await;
    first.apply(Retire::new(KIND, "a")).await;
    first.declare("a", 1).await;
    assert!(second.try_claim(id).await.is_none());
    first.release(&claim).await;
    assert!(second.claim(id).await.token > claim.token);
}

/// Neither its holder nor a message retires it while it has mail.
pub async fn mail_summons_an_on_demand_row_and_keeps_it(backend: &impl Backend) {
    let client = on_demand(backend).await;
    let quiet = client.put("quiet", |row| row.weight(4)).await;
    client.apply(Tell::new(KIND, "busy", 1)).await;
    let busy = client.row("busy").await.id;
    let tokens = [client.claim(quiet).await.token, client.claim(busy).await.token];
    client.store.retire_idle(&tokens).await.unwrap();
    assert_eq!(client.apply(Retire::new(KIND, "busy")).await, 0);
    assert_eq!(client.keys().await, ["busy"]);
    client.apply(Tell::new(KIND, "quiet", 1)).await;
    let row = client.row("quiet").await;
    assert_eq!((row.id, row.weight), (quiet, 4));
}

/// A late call, or one for another kind, changes nothing.
pub async fn only_the_holder_of_an_on_demand_row_retires_it(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let claim = client.claim(client.declare("a", 1).await).await;
    client.store.retire_idle(&[claim.token]).await.unwrap();
    on_demand(backend).await;
    client.release(&claim).await;
    client.store.retire_idle(&[claim.token]).await.unwrap();
    assert_eq!(client.keys().await, ["a"]);
}

/// It stays so while every replica is down.
pub async fn a_kind_is_on_demand_until_the_live_leases_say_otherwise(backend: &impl Backend) {
    let first = on_demand(backend).await;
    first.store.leave(first.lease).await.unwrap();
    assert_eq!(first.apply(Tell::new(KIND, "a", 1)).await, 1);
    let (old, new) = (on_demand(backend).await, Client::new(backend).await);
    assert_eq!(new.apply(Tell::new(KIND, "b", 1)).await, 1);
    old.store.leave(old.lease).await.unwrap();
    assert_eq!(new.store.apply(&Tell::new(KIND, "c", 1).into()).await, unknown("c"));
}
