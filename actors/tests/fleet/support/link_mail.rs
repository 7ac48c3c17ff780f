//! The calls for mail, over the same faulty [`Link`].

use async_trait::async_trait;
use pgfleet_actors::Error;
use pgfleet_actors::model::Token;
use pgfleet_actors::store::{
    Answered, Answering, AskerId, MailId, MailRange, MailStore, NewMail, Page, Read, Replies,
    SendProblem, SenderStore, SentMail, TryNote,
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

    async fn note_tries(&self, notes: &[(Token, TryNote)]) -> Result<Vec<bool>, Error> {
        let notes = notes.to_vec();
        self.send(Call::NoteTries, async move |store| store.note_tries(&notes).await).await
    }
}

#[async_trait(?Send)]
impl SenderStore for Link {
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error> {
        let mail = mail.to_vec();
        self.send(Call::SendMail, async move |store| store.send_mail(asker, &mail).await).await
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
    ) -> Result<Replies, Error> {
        let (awaited, ended) = (awaited.to_vec(), ended.to_vec());
        self.send(Call::CollectReplies, async move |store| {
            store.collect_replies(asker, &awaited, &ended).await
        })
        .await
    }
}
