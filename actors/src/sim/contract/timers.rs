//! Delayed mail, timers and idempotency keys.

use std::time::Duration;

use tokio::time::sleep;

use super::mail::{ASKER, bodies, outgoing, reply};
use super::{Backend, Client, HOUR, KIND};
use crate::messages::{CancelTimer, Tell};
use crate::store::{Answered, NewMail, Outgoing, SendProblem};

/// The listing says when to come back, and the reconcile at that time names the mail.
pub async fn a_reconcile_delivers_the_mail_that_is_due(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let row = client.declare("a", 1).await;
    assert_eq!(client.list().await.due_in, None);
    client.apply(Tell::new(KIND, "a", 2).after(HOUR)).await;
    let listing = client.list().await;
    assert!(listing.mailed.is_empty() && listing.due_in.is_some_and(|wait| wait > HOUR / 2));

    let soon = Duration::from_millis(50);
    client.apply(Tell::new(KIND, "a", 1).after(soon)).await;
    let claim = client.claim(row).await;
    assert!(!claim.has_mail);
    sleep(soon).await;
    let (listing, page) = (client.list().await, client.read(&claim, &[], 9).await.unwrap());
    assert_eq!((listing.mailed, bodies(&page)), (vec![(row, Some(page.mail[0].id))], vec!["1"]));
    assert!(listing.due_in.is_some_and(|wait| wait > HOUR / 2));
}

/// It cannot be answered once it has been replaced or cancelled.
pub async fn a_timer_begins_a_page_and_ends_with_its_name(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let row = client.declare("a", 1).await;
    client.tell("a", 1).await;
    client.apply(Tell::new(KIND, "a", 2).timer("t")).await;
    client.tell("a", 3).await;
    let claim = client.claim(row).await;
    let first = client.read(&claim, &[], 9).await.unwrap();
    let second = client.read(&claim, &[first.mail[0].id], 9).await.unwrap();
    assert_eq!((bodies(&first), bodies(&second)), (vec!["1"], vec!["2", "3"]));
    assert_eq!(first.rest.map(|rest| rest.first), Some(second.mail[0].id));

    client.apply(Tell::new(KIND, "a", 4).timer("t").after(HOUR)).await;
    assert_eq!(client.answer_mail(&claim, second.mail[0].id, reply("null")).await, Answered::Gone);
    for cancelled in [1, 0] {
        assert_eq!(client.apply(CancelTimer::new(KIND, "a", "t")).await, cancelled);
    }
    assert_eq!(bodies(&client.read(&claim, &[], 9).await.unwrap()), ["1", "3"]);
}

/// Each gets it under an id of its own, before the answer or after it.
pub async fn the_repeats_of_an_ask_get_its_answer(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let row = client.declare("a", 1).await;
    let claim = client.claim(row).await;
    let ask = async |body| {
        let mail = Outgoing { idempotency_key: Some("k".into()), ..outgoing(KIND, "a", body) };
        let ask = NewMail { mail: mail.into(), timeout: Some(HOUR) };
        client.store.send_mail(ASKER, &[ask]).await.unwrap().remove(0)
    };
    let (first, second) = (ask("1").await.unwrap(), ask("1").await.unwrap());
    client.store.withdraw_asks(ASKER, &[first]).await.unwrap();
    assert_eq!(client.waiting(&claim).await, [first.mail]);
    client.answer_mail(&claim, first.mail, reply("7")).await;
    let third = ask("1").await.unwrap();
    assert_eq!(ask("2").await, Err(SendProblem::KeyReused));
    let answers = [first, second, third].map(|sent| (sent.mail, reply("7")));
    assert_eq!(client.collect(ASKER, &[]).await, answers);
}
