//! The calls for mail, over the same faulty [`Link`].

use async_trait::async_trait;
use pgfleet_actors::Error;
use pgfleet_actors::store::{
    Answered, Answering, AskerId, MailId, MailRange, MailStore, NewMail, Page, Read, Replies,
    SendProblem, SenderStore, SentMail,
};

use super::link::{Call, Link};

#[async_trait(?Send)]
impl MailStore for Link {
    async fn read_mail(&self, reads: &[Read]) -> Result<Vec<Option<Page>>, Error> {
        let reads = reads.to_vec();
        self.send(Call::ReadMail, async move |store| store.read_mail(&reads).await).await
    }

    async fn answer_mail(&self, answers: &[Answering]) -> Result<Vec<Answered>, Error> {
        let answers = answers.to_vec();
        self.send(Call::AnswerMail, async move |store| store.answer_mail(&answers).await).await
    }
}

#[async_trait(?Send)]
impl SenderStore for Link {
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail<'_>],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error> {
        let own =
            |new: &NewMail<'_>| ([new.kind, new.key, new.body].map(String::from), new.timeout);
        let owned: Vec<_> = mail.iter().map(own).collect();
        self.send(Call::SendMail, async move |store| {
            let mail = (owned.iter()).map(|([kind, key, body], timeout)| NewMail {
                kind,
                key,
                body,
                timeout: *timeout,
            });
            store.send_mail(asker, &Vec::from_iter(mail)).await
        })
        .await
    }

    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentMail]) -> Result<(), Error> {
        let asks = asks.to_vec();
        self.send(Call::WithdrawAsks, async move |store| store.withdraw_asks(asker, &asks).await)
            .await
    }

    async fn collect_replies(
        &self,
        asker: AskerId,
        awaited: &[MailRange],
        ended: &[MailId],
        flush: bool,
    ) -> Result<Replies, Error> {
        let (awaited, ended) = (awaited.to_vec(), ended.to_vec());
        let call = if flush { Call::CollectAndFlush } else { Call::CollectReplies };
        self.send(call, async move |store| {
            store.collect_replies(asker, &awaited, &ended, flush).await
        })
        .await
    }
}
