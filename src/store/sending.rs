//! The statements that send mail and fetch replies.

use async_trait::async_trait;
use pgfleet_actors::model::RowId;
use pgfleet_actors::store::{
    Answer, AskerId, MailId, MailRange, NewMail, Replies, SendProblem, SenderStore, SentMail,
};
use tokio_postgres::types::Type;

use super::{Fields, PgStore, column, first, list, micros};
use crate::Error;

#[async_trait(?Send)]
impl SenderStore for PgStore {
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail<'_>],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(mail, |one| one.kind) as _, Type::TEXT_ARRAY),
            (&column(mail, |one| one.key) as _, Type::TEXT_ARRAY),
            (&column(mail, |one| one.body) as _, Type::TEXT_ARRAY),
            (&column(mail, |one| one.timeout.map(micros)) as _, Type::INT8_ARRAY),
        ];
        let sent = self
            .messages
            .query(&self.call("_send_mail($1, $2, $3, $4::jsonb[], $5)"), &params)
            .await?;
        let sent = first(&sent)?;
        let ids = list(sent, "row_ids")?.into_iter().zip(list(sent, "mail_ids")?);
        Ok(ids.zip(list(sent, "problems")?).map(|(ids, problem)| outcome(ids, problem)).collect())
    }

    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentMail]) -> Result<(), Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(asks, |ask| ask.row.0) as _, Type::INT8_ARRAY),
            (&column(asks, |ask| ask.mail.0) as _, Type::INT8_ARRAY),
        ];
        self.messages.query(&self.call("_withdraw_asks($1, $2, $3)"), &params).await.map(drop)
    }

    async fn collect_replies(
        &self,
        asker: AskerId,
        awaited: &[MailRange],
        ended: &[MailId],
        flush: bool,
    ) -> Result<Replies, Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(awaited, |ids| ids.first.0) as _, Type::INT8_ARRAY),
            (&column(awaited, |ids| ids.last.0) as _, Type::INT8_ARRAY),
            (&column(ended, |id| id.0) as _, Type::INT8_ARRAY),
            (&flush as _, Type::BOOL),
        ];
        let mut replies = Replies::default();
        for row in
            self.messages.query(&self.call("_collect_replies($1, $2, $3, $4, $5)"), &params).await?
        {
            let text = String::from_utf8_lossy(row.field("text_bytes")?).into();
            let answer = if row.field("is_refusal")? { Answer::Refusal } else { Answer::Reply };
            replies.answers.push((MailId(row.field("mail_id")?), answer(text)));
            replies.may_have_more = row.field("may_have_more")?;
        }
        Ok(replies)
    }
}

fn outcome(
    ids: (Option<i64>, Option<i64>),
    problem: Option<&str>,
) -> Result<SentMail, SendProblem> {
    match (ids, problem) {
        ((Some(row), Some(mail)), _) => Ok(SentMail { row: RowId(row), mail: MailId(mail) }),
        (_, Some("no_row")) => Err(SendProblem::NoRow),
        (_, Some("no_limit")) => Err(SendProblem::NoLimit),
        (_, Some("too_long")) => Err(SendProblem::TooLong),
        (_, Some("suspended")) => Err(SendProblem::Suspended),
        (_, Some("full")) => Err(SendProblem::Full),
        _ => Err(SendProblem::Unserved),
    }
}
