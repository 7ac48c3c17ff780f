//! The statements that send mail and fetch replies.

use async_trait::async_trait;
use pgfleet_actors::model::RowId;
use pgfleet_actors::store::{
    Answer, AskProblem, AskerId, MailId, NewAsk, Replies, SenderStore, SentAsk,
};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::{Fields, PgStore, column, micros};
use crate::Error;

#[async_trait(?Send)]
impl SenderStore for PgStore {
    async fn send_asks(
        &self,
        asker: AskerId,
        asks: &[NewAsk],
    ) -> Result<Vec<Result<SentAsk, AskProblem>>, Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(asks, |ask| &*ask.kind) as _, Type::TEXT_ARRAY),
            (&column(asks, |ask| &*ask.key) as _, Type::TEXT_ARRAY),
            (&column(asks, |ask| &*ask.body) as _, Type::TEXT_ARRAY),
            (&column(asks, |ask| micros(ask.timeout)) as _, Type::INT8_ARRAY),
        ];
        let sent =
            self.messages.query(&self.call("_send_asks($1, $2, $3, $4, $5)"), &params).await?;
        sent.iter().map(sent_ask).collect()
    }

    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentAsk]) -> Result<(), Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(asks, |ask| ask.row.0) as _, Type::INT8_ARRAY),
            (&column(asks, |ask| ask.mail.0) as _, Type::INT8_ARRAY),
        ];
        self.messages.query(&self.call("_withdraw_asks($1, $2, $3)"), &params).await.map(drop)
    }

    async fn collect_replies(&self, asker: AskerId, received: &[MailId]) -> Result<Replies, Error> {
        let params =
            [(&asker.0 as _, Type::INT8), (&column(received, |id| id.0) as _, Type::INT8_ARRAY)];
        let mut replies = Replies::default();
        for row in self.messages.query(&self.call("_collect_replies($1, $2)"), &params).await? {
            let text = String::from_utf8_lossy(row.field("text_bytes")?).into();
            let answer = if row.field("is_refusal")? { Answer::Refusal } else { Answer::Reply };
            replies.answers.push((MailId(row.field("mail_id")?), answer(text)));
            replies.may_have_more = row.field("may_have_more")?;
        }
        Ok(replies)
    }
}

fn sent_ask(row: &Row) -> Result<Result<SentAsk, AskProblem>, Error> {
    Ok(match row.field("problem")? {
        None => {
            Ok(SentAsk { row: RowId(row.field("row_id")?), mail: MailId(row.field("mail_id")?) })
        }
        Some("no_row") => Err(AskProblem::NoRow),
        Some("no_limit") => Err(AskProblem::NoLimit),
        Some("too_long") => Err(AskProblem::TooLong),
        Some("suspended") => Err(AskProblem::Suspended),
        Some("full") => Err(AskProblem::Full),
        Some(_) => Err(AskProblem::Unserved),
    })
}
