//! Counting the tries at mail.

use super::{Backend, Client, expire};
use crate::store::{Claim, Tries, TryNote};

impl Client {
    async fn tries(&self, claim: &Claim) -> Vec<Tries> {
        self.read(claim, &[], 9).await.unwrap().mail.iter().map(|mail| mail.tries).collect()
    }

    async fn note(&self, claim: &Claim, note: TryNote) -> bool {
        self.store.note_tries(&[(claim.token, note)]).await.unwrap()[0]
    }
}

/// Only its holder counts them.
pub async fn failures_stay_with_their_mail_until_it_is_given_up(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let row = client.declare("a", 1).await;
    client.tell("a", 1).await;
    let old = client.claim(row).await;
    let mail = client.waiting(&old).await[0];
    let failed = |failures, why: Option<&str>| TryNote::Failed {
        mail,
        failures,
        give_up: why.map(Into::into),
    };
    assert!(!client.note(&old, failed(2, None)).await);
    client.release(&old).await;
    assert!(!client.note(&old, failed(3, Some("no"))).await);

    let claim = client.claim(row).await;
    assert_eq!(client.tries(&claim).await, [Tries { failures: 2, ..Tries::default() }]);
    assert!(client.note(&claim, failed(3, Some("no"))).await);
    assert_eq!(client.waiting(&claim).await, []);
}

/// A release counts as none, and a second one counts only for mail that was alone.
pub async fn an_expiry_is_a_crash_for_the_mail_that_was_under_way(backend: &impl Backend) {
    let mut heir = Client::new(backend).await;
    let row = heir.declare("a", 1).await;
    for body in 1..=3 {
        heir.tell("a", body).await;
    }
    for (under_way, crashes) in [(2, [1, 1, 0]), (3, [1, 1, 1]), (1, [2, 1, 1])] {
        let mortal = Client::mortal(backend).await;
        let claim = mortal.claim(row).await;
        let mail = mortal.waiting(&claim).await;
        mortal.note(&claim, TryNote::UnderWay(mail[..under_way].into())).await;
        expire().await;
        heir.list().await;

        let claim = heir.claim(row).await;
        let expected = crashes.map(|crashes| Tries { failures: 0, crashes, follows_crash: true });
        assert_eq!(heir.tries(&claim).await, expected);
        heir.note(&claim, TryNote::UnderWay(vec![mail[2]])).await;
        heir.release(&claim).await;
    }
}
