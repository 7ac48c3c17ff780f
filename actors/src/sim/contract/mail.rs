//! Mailboxes and asks.

use std::time::Duration;

use tokio::time::sleep;

use super::listing::Listener;
use super::{Backend, Client, HOUR, KIND, clients};
use crate::Error;
use crate::messages::{Declare, Remove, Suspend, Tell};
use crate::model::Target;
use crate::store::{
    Answer, Answered, Answering, AskerId, Claim, MailId, MailRange, NewMail, Notification,
    Outgoing, Page, Read, SendProblem, SentMail,
};

pub(super) const ASKER: AskerId = AskerId(-77);

pub(super) fn reply(json: &str) -> Answer {
    Answer::Reply(json.into())
}

pub(super) fn bodies(page: &Page) -> Vec<&str> {
    page.mail.iter().map(|mail| str::from_utf8(&mail.body).unwrap()).collect()
}

pub(super) fn outgoing(kind: &str, key: &str, body: &str) -> Outgoing {
    Outgoing::new(kind.into(), key.into(), Ok(body.into()))
}

impl Client {
    pub(super) async fn tell(&self, key: &str, body: u32) {
        assert_eq!(self.apply(Tell::new(KIND, key, body)).await, 1);
    }

    async fn ask(&self, kind: &str, key: &str, timeout: Duration) -> Result<SentMail, SendProblem> {
        let ask = NewMail { mail: outgoing(kind, key, "7").into(), timeout: Some(timeout) };
        self.store.send_mail(ASKER, &[ask]).await.unwrap().remove(0)
    }

    pub(super) async fn read(&self, claim: &Claim, taken: &[MailId], most: usize) -> Option<Page> {
        let read = Read { token: claim.token, ids: MailRange::ALL, taken: taken.into(), most };
        self.store.read_mail(&[read]).await.unwrap().remove(0)
    }

    pub(super) async fn waiting(&self, claim: &Claim) -> Vec<MailId> {
        self.read(claim, &[], 100).await.unwrap().mail.iter().map(|mail| mail.id).collect()
    }

    pub(super) async fn answer_mail(
        &self,
        claim: &Claim,
        mail: MailId,
        answer: Answer,
    ) -> Answered {
        self.store.answer_mail(&[Answering { token: claim.token, mail, answer }]).await.unwrap()[0]
    }

    pub(super) async fn collect(
        &self,
        asker: AskerId,
        received: &[MailId],
    ) -> Vec<(MailId, Answer)> {
        self.store.collect_replies(asker, &[MailRange::ALL], received).await.unwrap().answers
    }
}

/// A read keeps to its range and leaves out taken mail, and an answer counts once.
pub async fn mail_is_read_in_order_and_stays_until_it_is_answered(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let row = client.declare("a", 1).await;
    client.list().await;
    for body in 1..=4 {
        client.tell("a", body).await;
    }
    let claim = client.claim(row).await;
    let ids = client.waiting(&claim).await;
    assert!(claim.has_mail);
    assert_eq!(client.list().await.mailed, Vec::from_iter(ids.iter().map(|&id| (row, Some(id)))));

    let page = client.read(&claim, &[], 2).await.unwrap();
    let rest = MailRange { first: ids[2], last: ids[3] };
    assert_eq!((bodies(&page), page.rest), (vec!["1", "2"], Some(rest)));
    let middle = MailRange { first: ids[1], last: ids[2] };
    let read = Read { token: claim.token, ids: middle, taken: Vec::new(), most: 1 };
    let page = client.store.read_mail(&[read]).await.unwrap().remove(0).unwrap();
    assert_eq!((bodies(&page), page.rest), (vec!["2"], Some(ids[2].into())));
    assert_eq!(client.answer_mail(&claim, ids[1], reply("null")).await, Answered::Stored);
    assert_eq!(client.answer_mail(&claim, ids[1], reply("null")).await, Answered::Gone);
    let page = client.read(&claim, &ids[..2], 2).await.unwrap();
    assert_eq!((bodies(&page), page.rest), (vec!["3", "4"], None));

    for id in [ids[0], ids[2], ids[3]] {
        assert_eq!(
            client.answer_mail(&claim, id, Answer::Refusal("no".into())).await,
            Answered::Stored
        );
        assert_eq!(client.answer_mail(&claim, id, reply("null")).await, Answered::Gone);
    }
    assert_eq!(client.waiting(&claim).await, []);
    assert!(!client.claims().await[0].has_mail);
}

/// A row that is declared again starts with an empty mailbox.
pub async fn only_a_standing_claim_on_slot_0_reads_and_answers(backend: &impl Backend) {
    let [first, second] = clients(backend).await;
    let row = first.declare("a", 2).await;
    first.tell("a", 1).await;
    let (on_0, on_1) = (first.claim(row).await, second.claim(row).await);
    assert_eq!((on_0.has_mail, on_1.has_mail), (true, false));
    assert!(second.read(&on_1, &[], 1).await.is_none());

    let id = first.waiting(&on_0).await[0];
    first.release(&on_0).await;
    assert!(first.read(&on_0, &[], 1).await.is_none());
    assert_eq!(first.answer_mail(&on_0, id, reply("null")).await, Answered::ClaimLost);

    let again = first.claim(row).await;
    assert_eq!(first.waiting(&again).await, [id]);
    first.apply(Remove::new(KIND, "a")).await;
    assert!(first.read(&again, &[], 1).await.is_none());
    assert_eq!(first.answer_mail(&again, id, reply("null")).await, Answered::ClaimLost);

    first.release(&again).await;
    second.release(&on_1).await;
    let new_life = first.claim(first.declare("a", 1).await).await;
    assert_eq!((new_life.has_mail, first.waiting(&new_life).await), (false, vec![]));
}

/// A tell is stored for a row that is suspended or unserved, but an ask is not.
pub async fn mail_that_cannot_be_delivered_is_refused_on_sending(backend: &impl Backend) {
    let client = Client::new(backend).await;
    client.declare("everywhere", Target::NoLimit).await;
    client.declare("disabled", 0).await;
    client.declare("suspended", 1).await;
    client.apply(Suspend::new(KIND, "suspended")).await;
    client.put("elsewhere", |row| row.requires([("region", "eu")])).await;
    client.apply(Declare::new("unknown", "a")).await;
    for (kind, key, problem) in [
        (KIND, "absent", SendProblem::NoRow),
        (crate::model::MANAGER_KIND, "", SendProblem::NoRow),
        (KIND, "everywhere", SendProblem::NoLimit),
        (KIND, "suspended", SendProblem::Suspended),
        (KIND, "disabled", SendProblem::Unserved),
        (KIND, "elsewhere", SendProblem::Unserved),
        ("unknown", "a", SendProblem::Unserved),
    ] {
        assert_eq!(client.ask(kind, key, HOUR).await, Err(problem), "{key}");
        let tell = NewMail { mail: outgoing(kind, key, "1").into(), timeout: None };
        let refusal = client.store.send_mail(ASKER, &[tell]).await.unwrap()[0].err();
        assert_eq!(
            refusal,
            matches!(problem, SendProblem::NoRow | SendProblem::NoLimit).then_some(problem)
        );
        let told = client.store.apply(&Tell::new(kind, key, 1).into()).await;
        match problem {
            SendProblem::NoRow => {
                assert!(matches!(told, Err(Error::UnknownRow { .. })), "{told:?}")
            }
            SendProblem::NoLimit => assert!(matches!(told, Err(Error::Invalid(_))), "{told:?}"),
            _ => assert_eq!(told, Ok(1)),
        }
    }

    // The only replica holds slot 1, and will move to slot 0.
    let (other, shared) = (Client::new(backend).await, client.declare("shared", 2).await);
    other.claim(shared).await;
    client.claim(shared).await;
    other.store.leave(other.lease).await.unwrap();
    assert!(client.ask(KIND, "shared", HOUR).await.is_ok());

    // A row is served while it is free, and while a draining replica still holds it.
    let row = client.declare("a", 1).await;
    assert!(client.ask(KIND, "a", HOUR).await.is_ok());
    let claim = client.claim(row).await;
    client.store.drain(client.lease).await.unwrap();
    assert!(client.ask(KIND, "a", HOUR).await.is_ok());
    client.release(&claim).await;
    assert_eq!(client.ask(KIND, "a", HOUR).await, Err(SendProblem::Unserved));
}

/// An answer whose collection was lost is collected again.
pub async fn an_answer_waits_until_its_asker_confirms_it(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let claim = client.claim(client.declare("a", 1).await).await;
    let mut answers = Vec::new();
    for answer in [reply("[1]"), Answer::Refusal("it's broken".into())] {
        let id = client.ask(KIND, "a", HOUR).await.unwrap().mail;
        assert_eq!(client.answer_mail(&claim, id, answer.clone()).await, Answered::Stored);
        answers.push((id, answer));
    }
    assert_eq!(client.collect(AskerId(5), &[answers[0].0]).await, []);
    assert_eq!(client.collect(ASKER, &[]).await, answers);
    let second = client.store.collect_replies(ASKER, &[answers[1].0.into()], &[]).await;
    assert_eq!(second.unwrap().answers, answers[1..]);
    assert_eq!(client.collect(ASKER, &[answers[0].0]).await, answers[1..]);
}

/// Its worker may have taken it in time, and must not fail because the caller has gone.
pub async fn an_ask_that_has_lapsed_is_not_read_but_can_be_answered(backend: &impl Backend) {
    let client = Client::new(backend).await;
    let claim = client.claim(client.declare("a", 1).await).await;
    let expired = client.ask(KIND, "a", Duration::from_millis(20)).await.unwrap();
    let withdrawn = client.ask(KIND, "a", HOUR).await.unwrap();
    client.store.withdraw_asks(AskerId(5), &[withdrawn]).await.unwrap();
    sleep(Duration::from_millis(40)).await;
    let page = client.read(&claim, &[], 10).await.unwrap();
    assert_eq!(Vec::from_iter(page.mail.iter().map(|mail| mail.id)), [withdrawn.mail]);
    assert!(page.mail[0].time_left.is_some_and(|left| HOUR / 2 < left && left < HOUR));

    client.store.withdraw_asks(ASKER, &[withdrawn]).await.unwrap();
    assert_eq!(client.waiting(&claim).await, []);
    assert!(!client.claims().await[0].has_mail);
    assert_eq!(client.answer_mail(&claim, withdrawn.mail, reply("1")).await, Answered::Stored);
    assert_eq!(client.answer_mail(&claim, withdrawn.mail, reply("1")).await, Answered::Gone);
    assert_eq!(client.collect(ASKER, &[]).await, []);
    assert_eq!(client.answer_mail(&claim, expired.mail, reply("1")).await, Answered::Stored);
}

/// So no other replica has to look.
pub async fn a_notification_of_mail_names_whom_it_is_for(backend: &impl Backend) {
    let [holder, other] = clients(backend).await;
    let row = holder.declare("a", 2).await;
    let claim = holder.claim(row).await;
    other.claim(row).await;
    let mut listener = Listener::new(&other).await;
    other.tell("a", 1).await;
    listener.hears_only(Notification::ForLease(holder.lease), "a tell").await;
    let id = other.ask(KIND, "a", HOUR).await.unwrap().mail;
    listener.hears_only(Notification::Ask(holder.lease), "an ask").await;
    holder.answer_mail(&claim, id, reply("1")).await;
    listener.hears_only(Notification::Reply(ASKER.address()), "a reply").await;
}
