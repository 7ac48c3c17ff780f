//! The statements for mail.

use async_trait::async_trait;
use pgfleet_actors::model::RowId;
use pgfleet_actors::store::{
    Answer, Answered, Answering, AskProblem, AskerId, Incoming, MailId, MailStore, NewAsk, Page,
    Read, Replies, SentAsk,
};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::{Fields, PgStore, duration, first, micros};
use crate::Error;

fn column<'a, T, V>(items: &'a [T], field: impl Fn(&'a T) -> V) -> Vec<V> {
    items.iter().map(field).collect()
}

#[async_trait(?Send)]
impl MailStore for PgStore {
    async fn read_mail(&self, reads: &[Read]) -> Result<Vec<Option<Page>>, Error> {
        // The arrays differ in length, so each travels as text.
        let taken =
            |read: &Read| format!("{{{}}}", column(&read.taken, |id| id.0.to_string()).join(","));
        let most = |read: &Read| i32::try_from(read.most).unwrap_or(i32::MAX - 1);
        let params = [
            (&column(reads, |read| read.token.0) as _, Type::INT8_ARRAY),
            (&column(reads, taken) as _, Type::TEXT_ARRAY),
            (&column(reads, most) as _, Type::INT4_ARRAY),
        ];
        let found = self.messages.query(&self.call("_read_mail($1, $2, $3)"), &params).await?;
        found.iter().map(page).collect()
    }

    async fn answer_mail(&self, answers: &[Answering]) -> Result<Vec<Answered>, Error> {
        let (replies, refusals): (Vec<_>, Vec<_>) = (answers.iter())
            .map(|one| match &one.answer {
                Answer::Reply(json) => (Some(&**json), None),
                Answer::Refusal(why) => (None, Some(&**why)),
            })
            .unzip();
        let params = [
            (&column(answers, |one| one.token.0) as _, Type::INT8_ARRAY),
            (&column(answers, |one| one.mail.0) as _, Type::INT8_ARRAY),
            (&replies as _, Type::TEXT_ARRAY),
            (&refusals as _, Type::TEXT_ARRAY),
        ];
        let stored =
            self.messages.query(&self.call("_answer_batch($1, $2, $3, $4)"), &params).await?;
        let outcome = |word| match word {
            "stored" => Answered::Stored,
            "gone" => Answered::Gone,
            "locked" => Answered::Locked,
            _ => Answered::ClaimLost,
        };
        Ok(first(&stored)?.field::<Vec<&str>>(0)?.into_iter().map(outcome).collect())
    }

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

fn page(row: &Row) -> Result<Option<Page>, Error> {
    if row.field("is_lost")? {
        return Ok(None);
    }
    let (ids, bodies): (Vec<i64>, Vec<Vec<u8>>) = (row.field("ids")?, row.field("bodies")?);
    let (ages, left): (Vec<i64>, Vec<Option<i64>>) = (row.field("ages")?, row.field("times_left")?);
    let incoming = |((id, body), (age, left)): (_, (_, Option<_>))| Incoming {
        id: MailId(id),
        body,
        age: duration(age),
        time_left: left.map(duration),
    };
    Ok(Some(Page {
        mail: ids.into_iter().zip(bodies).zip(ages.into_iter().zip(left)).map(incoming).collect(),
        unanswered: row.field::<Vec<i64>>("unanswered")?.into_iter().map(MailId).collect(),
        has_more: row.field("has_more")?,
    }))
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
